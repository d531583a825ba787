"""KV events when nodes change and fail, under vLLM's real scheduler and ZMQ publisher."""

import array
import random
import threading

import msgspec
import pytest
import towpath
from processes import wait_until
from towpath.vllm._announcer import Announcer
from towpath.vllm._event_blocks import Blocks
from towpath.vllm._event_chains import Chain, Origin
from vllm.config import KVEventsConfig
from vllm_engines import Store
from vllm_router import Router
from vllm_scheduling import BLOCK, MODELS, continuation, text


@pytest.fixture
def watched(start, cleanup):
    """Starts an engine and its router."""

    def watched(*arguments, **options):
        router = cleanup.enter_context(Router())
        engine = start(*arguments, kv_events_config=KVEventsConfig(**router.config), **options)
        router.wait_for_engine(lambda: engine([10]))
        return engine, router

    return watched


def blocks_of(seed, count=3):
    return text(seed, count * BLOCK + 1)


def has_feed():
    return any(each.name == "towpath-events" for each in threading.enumerate())


@pytest.mark.parametrize("seed", range(4))
def test_a_router_predicts_every_hit_after_a_mixed_workload(watched, start, tmp_path, seed):
    draw, policy = random.Random(seed), ["lru", "learned"][seed % 2]
    with Store(tmp_path, "--policy", policy, memory="32KiB") as store:
        engine, router = watched("dense", store, asynchronous=seed < 2, pages=40)
        known = [text(seed, 50)]
        for turn in range(80):
            tokens = draw.choice(known)[: draw.randrange(200)] + text(f"{seed} {turn}", 40)
            known.append(tokens + continuation(tokens, 30))
            engine.submit(tokens, 30)
            for _ in range(draw.randrange(25)):
                engine.step()
            if draw.random() < 0.1:
                engine.drain()
                engine.forget()
            if turn == 40:
                store.purge()
        engine.drain()
        engine([10])
        wait_until(lambda: router.blocks() == router.announced() == store.blocks() > 0)
        assert store.status()["counters"]["evicted_blocks"] > 0
        reader = start("dense", store, role="kv_consumer")
        assert [router.match(each) for each in known] == [reader([*each, 10]) for each in known]


def test_blocks_that_a_request_finds_or_another_engine_stores_are_announced(watched, start, store):
    other, (engine, router) = start(), watched(role="kv_consumer")
    other(blocks_of(0))
    other.forget()
    assert engine(blocks_of(0) + text(1, 2 * BLOCK)) == 3 * BLOCK
    wait_until(lambda: router.match(blocks_of(0)) == 3 * BLOCK)
    assert router.announced() == 3
    other(blocks_of(0) + text(1, 2 * BLOCK))
    wait_until(lambda: router.blocks() == 5)
    router.assert_described_as_by_vllm()


def test_blocks_move_between_memory_and_storage_and_outlast_a_restart(watched, tmp_path):
    disk = ("--disk", tmp_path / "disk", "--disk-size", "64MiB", "--policy", "lru")
    with Store(tmp_path, *disk, memory="64KiB") as store:
        engine, router = watched("dense", store, pages=40)
        prompts = [blocks_of(seed, 20) for seed in range(10)]
        for count, tokens in enumerate(prompts, 1):
            engine(tokens, forget=False)
            wait_until(lambda: store.status()["tiers"][1]["blocks"] == 20 * count)  # noqa: B023
        wait_until(lambda: router.blocks() == store.blocks() == 200 - router.blocks("STORAGE"))
        assert router.match(prompts[0], ["STORAGE"]) == 20 * BLOCK
        assert engine(prompts[0], forget=False) == 20 * BLOCK
        wait_until(lambda: router.match(prompts[0], ["CPU"]) == 20 * BLOCK)
        assert router.match(prompts[0], ["STORAGE"]) == 0
        store.node.stop()
        wait_until(lambda: router.announced() == router.announced("STORAGE") == 0)
        store.restart()
        wait_until(lambda: router.blocks("STORAGE") == 200)
        assert router.announced() == 0


def test_after_a_failover_the_events_are_of_the_new_node(watched, start, store, tmp_path):
    with Store(tmp_path, memory="16MiB") as second:
        start(store=second)(blocks_of(0, 2))
        engine, router = watched(settings={"node": [store.node.address, second.node.address]})
        engine(blocks_of(0, 5))
        wait_until(lambda: router.blocks() == 5)
        store.node.kill()
        wait_until(lambda: router.announced() == 2)
        assert router.match(blocks_of(0, 5)) == 2 * BLOCK


def test_a_frozen_node_holds_up_no_step_and_its_blocks_are_withdrawn(watched, store):
    engine, router = watched(settings={"timeout": 2})
    engine(blocks_of(0))
    wait_until(lambda: router.blocks() == 3)
    store.node.freeze()
    wait_until(lambda: router.announced() == 0)
    assert engine(blocks_of(1)) == 0
    store.node.thaw()
    wait_until(lambda: router.match(blocks_of(0)) == 3 * BLOCK)


def test_only_the_own_members_blocks_are_announced_and_a_late_parent_is_made_up_for(
    watched, start, store, tmp_path
):
    tokens = blocks_of(0, 5)
    with Store(tmp_path, "--join", store.node.address, memory="16MiB") as member:
        wait_until(lambda: len(store.status()["members"]) == 2)
        other = start(store=member)
        other(tokens[: 2 * BLOCK + 1])
        other.forget()
        engine, router = watched()
        assert engine(tokens) == 2 * BLOCK
        wait_until(lambda: router.blocks() == store.blocks() == 3)
        # Once vLLM's own blocks are gone, the router cannot place these three.
        engine([10])
        wait_until(lambda: (router.announced(), router.blocks()) == (3, 0))
    wait_until(lambda: len(store.status()["members"]) == 1)
    start()(tokens[: 2 * BLOCK + 1])
    wait_until(lambda: router.match(tokens) == 5 * BLOCK)
    assert router.announced() == 5


@pytest.mark.parametrize("name", ["two full groups", "two block sizes", "states and full"])
def test_a_hybrid_announces_its_full_attention(watched, store, name):
    engine, router = watched(name)
    engine(blocks_of(0, 6))
    wait_until(lambda: router.blocks() == 6 * MODELS[name].count("full"))
    assert router.match(blocks_of(0, 6)) == 6 * BLOCK
    router.assert_described_as_by_vllm()
    store.purge()
    wait_until(lambda: router.announced() == 0)


def test_what_is_forgotten_is_published_as_removed(watched, store):
    engine, router = watched(settings={"max_event_blocks": 12})
    for seed in range(10):
        engine(blocks_of(seed), forget=False)
        wait_until(lambda: router.match(blocks_of(seed)) == 3 * BLOCK)  # noqa: B023
        assert router.announced() <= 12
    assert [router.match(blocks_of(seed)) // BLOCK for seed in range(10)] == [0] * 6 + [3] * 4
    assert store.blocks() == 30
    engine(blocks_of(0), forget=False)
    wait_until(lambda: router.match(blocks_of(0)) == 3 * BLOCK)


def test_changes_that_were_missed_are_made_up_for(watched, store, monkeypatch):
    engine, router = watched()
    engine(blocks_of(0))
    wait_until(lambda: router.blocks() == 3)
    changes = towpath._native.Cache.changes

    def overflowing(*given):
        call, outcome = changes(*given)
        return call, lambda: (*outcome()[:2], not outcome()[3], b"", b"")

    monkeypatch.setattr(towpath._native.Cache, "changes", overflowing)
    store.purge()
    wait_until(lambda: router.announced() == 0)


def test_a_node_that_lists_no_changes_is_reported_once(watched, said, monkeypatch):
    def refuse(*_):
        asked.append(None)
        raise towpath.Unsupported("the node is too old")

    asked = []
    monkeypatch.setattr(towpath._native.Cache, "changes", refuse)
    monkeypatch.setattr("towpath.vllm._event_feed._OLD_NODE_SECONDS", 0)
    engine, router = watched()
    assert (engine(blocks_of(0)), engine(blocks_of(0))) == (0, 3 * BLOCK)
    asked.clear()
    wait_until(lambda: len(asked) > 2)
    assert len(said("publishes no KV events")) == 1 and router.announced() == 0
    assert not engine.counts["outages:"]


def test_an_engine_with_nothing_to_announce_has_no_thread_for_it(watched, start, said):
    start()(blocks_of(0))
    watched(role="kv_producer")
    watched(settings={"max_event_blocks": 0})
    watched("sliding")
    assert not has_feed() and len(said("publishes no KV events")) == 1
    watched()
    assert has_feed()


@pytest.mark.parametrize("seed", range(10))
def test_changes_in_any_order_leave_a_router_with_every_whole_prefix(seed):
    """The blocks form a binary tree, in which block `n` is the parent of `2n` and `2n + 1`."""
    draw, blocks, node = random.Random(seed), Blocks(24), {}
    announcer, origin = Announcer(blocks), Origin(0, 1, "full_attention", None, None, None, None)
    with Router() as router:
        for _ in range(400):
            leaf = draw.randrange(16, 32)
            path = [leaf >> up for up in (4, 3, 2, 1, 0)]
            keys, tokens = [bytes([each]) for each in path], array.array("I", path)
            blocks.learn(Chain(origin, None, 0, None, path, keys, tokens, [None] * 5))
            changes = [(draw.randrange(1, 32), draw.randrange(4)) for _ in range(6)]
            node.update(changes)
            blocks.apply(changes)
            if draw.random() < 0.05:
                router.on_AllBlocksCleared(None)
                announcer.on_cleared()
            for block in blocks.take_unasked(1000):
                blocks.locate(block, block.key[0], node.get(block.key[0], 0))
            blocks.trim()
            router.apply(msgspec.to_builtins(announcer.take_events()))
            held = {own for _, own in blocks.all if node.get(own)}
            media = {own: "CPU" if node[own] == 1 else "STORAGE" for own in held}
            assert set(+router.counts) == {(media[own], 0, own) for own in held}
            for own in held:
                if all(own >> up in held for up in range(own.bit_length())):
                    assert router.places[own] == {(media[own], 0)}
