"""Seeded conversations of a hybrid model, against real nodes."""

import random

import pytest
import towpath
from processes import wait_until
from state_data import ATTENTION, BLOCK, STATES, Prompt

HYBRID = {**STATES, **ATTENTION}
SEEDS = range(3)


def conversations(seed, count):
    """Each prompt is new, repeats or continues an earlier one, or leaves one midway."""
    choose = random.Random(seed)
    earlier = []
    for _ in range(count):
        base = choose.choice(earlier[-12:]) if earlier and choose.random() < 0.7 else []
        kept = len(base) if choose.random() < 0.6 else choose.randint(0, len(base))
        blocks = min(max(-(-kept // BLOCK) + choose.randint(0, 4), 1), 12)
        earlier.append(
            base[:kept] + [choose.randrange(2**20) for _ in range(blocks * BLOCK - kept)]
        )
        yield Prompt(earlier[-1])


def longest_stored(prompt, stored):
    ends = range(len(prompt.tokens), 0, -BLOCK)
    return next((end for end in ends if tuple(prompt.tokens[:end]) in stored), 0)


def survey(cache, prompts):
    """The prefixes whose last block is cached, and those that have a state."""
    blocks, states = set(), set()
    for prompt in prompts:
        for found, flags in [
            (blocks, prompt.cached_blocks(cache)),
            (states, prompt.cached_states(cache)),
        ]:
            found.update(
                tuple(prompt.tokens[: (at + 1) * BLOCK]) for at, flag in enumerate(flags) if flag
            )
    return blocks, states


def prefixes_of(tokens):
    return {tokens[:end] for end in range(BLOCK, len(tokens) + 1, BLOCK)}


def check_nothing_is_useless(blocks, states):
    needed = set().union(*map(prefixes_of, states))
    assert needed <= blocks, "a state has lost some of its blocks"
    useless = blocks - needed
    assert useless <= prefixes_of(max(useless, key=len, default=())), "two chains have no state"


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("nodes", [1, 2])
def test_with_room_a_hit_is_the_longest_prefix_that_was_stored(start_node, cleanup, nodes, seed):
    first = start_node(memory="4MiB")
    cluster = [first, *(start_node("--join", first.address) for _ in range(nodes - 1))]
    wait_until(lambda: all(len(each.members()) == nodes for each in cluster))
    caches = [cleanup.enter_context(towpath.KVCache(each.address, **HYBRID)) for each in cluster]
    choose, stored = random.Random(seed), set()
    for prompt in conversations(seed, 50):
        expected = longest_stored(prompt, stored)
        for cache in caches:
            assert cache.lookup(prompt.tokens) == prompt.load(cache) == expected
        count = prompt.store(choose.choice(caches))
        assert count == (0 if expected == len(prompt.tokens) else len(prompt.tokens))
        stored.add(tuple(prompt.tokens))


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("policy", ["lru", "learned"])
@pytest.mark.parametrize("tier", ["memory", "disk"])
def test_eviction_keeps_nothing_that_is_useless_without_what_it_took(
    start_node, tmp_path, tier, policy, seed
):
    disk = ("--disk", tmp_path, "--disk-size", "1MiB") if tier == "disk" else ()
    node = start_node("--policy", policy, *disk, memory="64KiB")
    prompts, hits = [], 0
    with towpath.KVCache(node.address, **HYBRID) as cache:
        states = set()
        for prompt in conversations(seed, 150):
            expected = longest_stored(prompt, states)
            assert cache.lookup(prompt.tokens) == prompt.load(cache) == expected
            hits += expected != 0
            prompt.store(cache)
            cache.flush()
            prompts.append(prompt)
            blocks, states = survey(cache, prompts)
            assert tuple(prompt.tokens) in states
            check_nothing_is_useless(blocks, states)
            # A prompt with nothing left cannot come back without being stored again.
            prompts = [each for each in prompts if tuple(each.tokens[:BLOCK]) in blocks]
    assert hits > 20
    status = node.status()
    assert status["counters"]["evicted_blocks"] > 50
    assert all(each["evicted_blocks"] > 50 for each in status["tiers"][1:])


@pytest.mark.parametrize("seed", SEEDS)
def test_a_cluster_under_pressure_gives_right_bytes_for_all_that_it_reports(
    start_node, cleanup, seed
):
    first = start_node(memory="48KiB")
    cluster = [first, start_node("--join", first.address, memory="48KiB")]
    wait_until(lambda: all(len(each.members()) == 2 for each in cluster))
    caches = [cleanup.enter_context(towpath.KVCache(each.address, **HYBRID)) for each in cluster]
    choose, stored, short_hits, hits = random.Random(seed), set(), 0, 0
    for prompt in conversations(seed, 150):
        count = prompt.load(choose.choice(caches))
        assert count == 0 or tuple(prompt.tokens[:count]) in stored
        hits += count != 0
        short_hits += count < longest_stored(prompt, stored)
        prompt.store(choose.choice(caches))
        stored.add(tuple(prompt.tokens))
    assert hits > 20 and short_hits > 0
