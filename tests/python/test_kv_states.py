"""Models that keep opaque states, through KVCache and KVWorker."""

import asyncio
import sys

import ml_dtypes
import numpy as np
import pytest
import towpath
from processes import ROOT, run
from state_data import ATTENTION, BLOCK, STATES, Prompt, kv_of, states_of

HYBRID = {**STATES, **ATTENTION}
TOKENS = list(range(10 * BLOCK))


@pytest.fixture
def cache():
    with towpath.KVCache(None, memory="1MiB", **HYBRID) as made:
        yield made


def test_a_hit_ends_at_the_last_state_that_the_prompt_shares(cache):
    for blocks in (3, 6, 10):
        assert Prompt(TOKENS[: blocks * BLOCK]).store(cache) == blocks * BLOCK
    assert Prompt(TOKENS).store(cache) == 0
    for shared, expected in [(2, 0), (3, 3), (5, 3), (9, 6), (10, 10)]:
        prompt = Prompt([*TOKENS[: shared * BLOCK], *[999] * 9])
        assert cache.lookup(prompt.tokens) == prompt.load(cache) == expected * BLOCK
    assert cache.lookup(TOKENS, salt="other") == cache.lookup(TOKENS, extra="adapter") == 0
    assert cache.lookup([]) == Prompt([]).load(cache) == Prompt([]).store(cache) == 0


@pytest.mark.parametrize("model", [HYBRID, STATES], ids=["hybrid", "no attention"])
def test_the_asyncio_forms_and_holders_agree(start_node, model):
    node = start_node()
    stored = TOKENS[: 4 * BLOCK]
    kv, states = kv_of([0] * len(TOKENS)), states_of([])
    if model is STATES:
        kv = ()

    async def use(cache):
        assert await cache.holders_async(TOKENS) == []
        count = await cache.store_async(stored, kv and kv_of(stored), states=states_of(stored))
        assert await cache.lookup_async(TOKENS) == count == len(stored)
        assert await cache.holders_async(TOKENS) == [(node.address, count)]
        assert await cache.load_async(TOKENS, kv, states=states) == count

    with towpath.KVCache(node.address, **model) as cache:
        asyncio.run(use(cache))
    assert all(map(np.array_equal, states, states_of(stored)))


def test_states_may_have_any_dtype():
    def make(fill):
        return [np.full((2, 3), fill, ml_dtypes.bfloat16), np.array(fill), bytearray([fill] * 5)]

    with towpath.KVCache(None, model="m", dtype="uint8", state_sizes=[12, 8, 5]) as cache:
        assert cache.store(range(16), states=make(7)) == 16
        loaded = make(0)
        assert cache.load(range(20), states=loaded) == 16
    assert all(map(np.array_equal, loaded, make(7)))


def test_a_state_is_not_stored_without_its_blocks():
    with towpath.KVCache(None, memory="16KiB", **HYBRID) as cache:
        prompt = Prompt(list(range(40 * BLOCK)))
        assert prompt.store(cache) == 0
        assert not any(prompt.cached_states(cache))


def test_a_load_falls_back_to_the_last_state_whose_blocks_are_there(cache):
    for blocks in (3, 10):
        Prompt(TOKENS[: blocks * BLOCK]).store(cache)
    fifth = cache._keys(TOKENS[: 5 * BLOCK], None, None)
    cache._finish(cache._native.remove(fifth, 30.0))
    Prompt(TOKENS[: 3 * BLOCK]).store(cache)
    assert Prompt(TOKENS).cached_states(cache)[9]
    assert cache.lookup(TOKENS) == Prompt(TOKENS).load(cache) == 3 * BLOCK


def test_a_load_does_not_count_a_state_that_is_damaged_on_disk(tmp_path):
    options = {"memory": "1MiB", "settings": {"disk": [tmp_path], "disk_size": "1MiB"}, **HYBRID}
    with towpath.KVCache(None, **options) as cache:
        for blocks in (3, 10):
            Prompt(TOKENS[: blocks * BLOCK]).store(cache)
    pool = tmp_path / "towpath-0.pool"
    content = bytearray(pool.read_bytes())
    content[content.index(states_of(TOKENS)[0].tobytes())] ^= 1
    pool.write_bytes(content)
    with towpath.KVCache(None, **options) as cache:
        assert cache.lookup(TOKENS) == 10 * BLOCK
        assert Prompt(TOKENS).load(cache) == 3 * BLOCK


def test_a_frozen_node_is_a_timeout_error(start_node):
    node = start_node()
    with towpath.KVCache(node.address, **HYBRID) as cache, pytest.raises(TimeoutError):
        node.freeze()
        cache.load(TOKENS, kv_of(TOKENS), states=states_of([]), timeout=0.05)


def test_mistakes_are_named(cache):
    kv, (first, second) = kv_of(TOKENS), states_of(TOKENS)
    for states, words in [
        (None, "needs states"),
        ([first], "1 state tensors were given, but the model has 2"),
        ([first, second[:3]], "state tensor 1: .* has 6 bytes, but its size is 24"),
        ([first.T, second], "state tensor 0: a state must be contiguous"),
        ([first, np.zeros(25, "u1")[1:]], "start at a multiple of 4 bytes"),
    ]:
        for call in (cache.store, cache.load):
            with pytest.raises(towpath.InvalidArgument, match=words):
                call(TOKENS, kv, states=states)
    with pytest.raises(ValueError, match="read-only"):
        cache.load(TOKENS, kv, states=[first, bytes(24)])
    with pytest.raises(ValueError, match="kv has 0 layers, but the model has 2"):
        cache.load(TOKENS, states=[first, second])
    with pytest.raises(ValueError, match="not after 6; give the first 4 tokens"):
        cache.store(range(6), kv, states=[first, second])
    with pytest.raises(ValueError, match="no attention layers"):
        towpath.KVCache(None, memory="1MiB", **STATES).store(TOKENS, kv, states=[first, second])
    for sizes, words in [(8, "list of byte counts"), ([0], "from 1"), ([6], "multiple of 4")]:
        with pytest.raises(ValueError, match=words):
            towpath.KVCache(None, **{**HYBRID, "state_sizes": sizes})
    with pytest.raises(ValueError, match="no state_sizes"):
        dense = towpath.KVCache(None, memory="1MiB", **{**HYBRID, "state_sizes": None})
        dense.load(TOKENS, kv, states=[first, second])


class Rank:
    """An engine rank with 6 pages and 3 states, in which the two state tensors share a buffer."""

    def __init__(self, node, seed, world_size=1, **options):
        random = np.random.default_rng(seed)
        self.pages = [random.random((2, 6, BLOCK, 2 // world_size, 16), "f") for _ in range(2)]
        self.slots, self.host = random.integers(256, size=(2, 3, 2048), dtype="u1")
        pools = {
            name: towpath.KVPool([raw[:, :1024].view("f"), raw[:, 1024:1048]], 3, "states")
            for name, raw in (("states", self.slots), ("host", self.host))
        }
        self.worker = towpath.KVWorker(
            node, self.pages, num_blocks=6, pools=pools, world_size=world_size, **HYBRID, **options
        )


@pytest.mark.parametrize("names", [{"tokens": TOKENS[: 2 * BLOCK]}, {"keys": ["a", b"b"]}])
def test_a_prefix_hits_once_every_rank_has_stored_its_blocks_and_its_state(start_node, names):
    address = start_node().address
    ranks = [Rank(address, rank, 2, rank=rank, wait=False) for rank in range(2)]

    def cached(worker):
        if "keys" in names:
            return worker.lookup_keys(["a", "b", "c"])
        return worker.lookup(TOKENS) // BLOCK

    for each in ranks:
        assert each.worker.transfer("device", None, src_blocks=[4, 1], **names).wait() == 2
    for each in ranks:
        assert cached(each.worker) == 0
        assert each.worker.transfer("states", None, src_blocks=[2], **names).wait() == 1
    for each in ranks:
        assert cached(each.worker) == 2
        untouched = each.slots[0, 1048:].copy()
        assert each.worker.transfer(None, "states", dst_blocks=[0], **names).wait() == 1
        assert np.array_equal(each.slots[0, :1048], each.slots[2, :1048])
        assert np.array_equal(each.slots[0, 1048:], untouched)
    assert cached(Rank(address, 2).worker) == 0


def test_states_move_between_pools_and_between_tiers(tmp_path):
    rank = Rank(None, 1, memory="1MiB", settings={"disk": [tmp_path], "disk_size": "1MiB"})
    with rank.worker as worker:
        assert worker.transfer("states", "host", src_blocks=[0, 1], dst_blocks=[2, 0]).wait() == 2
        assert np.array_equal(rank.host[[2, 0], :1048], rank.slots[:2, :1048])
        assert worker.transfer("host", None, keys=["a", "b"], src_blocks=[2]).wait() == 1
        assert worker.transfer("memory", "disk", keys=["a", "b"]).wait() == 0
        assert worker.transfer("memory", "disk", keys=["a", "b"], states=True).wait() == 1
        assert worker.transfer("disk", "states", keys=["b"], dst_blocks=[2]).wait() == 1
        assert np.array_equal(rank.slots[2, :1048], rank.slots[0, :1048])


def test_a_worker_without_attention_shares_states_with_a_cache(start_node):
    address = start_node().address
    slots = [np.stack([each, np.zeros_like(each)]) for each in states_of(TOKENS)]
    with towpath.KVWorker(address, slots, num_blocks=2, layout="states", **STATES) as worker:
        assert worker.transfer("device", None, tokens=TOKENS, src_blocks=[0]).wait() == 1
    loaded = states_of([])
    with towpath.KVCache(address, **STATES) as cache:
        assert cache.load([*TOKENS, 1], states=loaded) == len(TOKENS)
    assert all(map(np.array_equal, loaded, states_of(TOKENS)))


def test_a_dense_worker_looks_up_its_own_keys_and_has_no_states():
    pages = [np.zeros((2, 6, BLOCK, 2, 16), "f")] * 2
    dense = {**HYBRID, "state_sizes": None, "num_blocks": 6, "memory": "1MiB"}
    with towpath.KVWorker(None, pages, **dense) as worker:
        worker.transfer("device", None, keys=["a", "b"], src_blocks=[0, 1]).wait()
        assert asyncio.run(worker.lookup_keys_async(["a", "b", "c"])) == 2
        with pytest.raises(ValueError, match="no state_sizes"):
            worker.transfer("memory", "disk", keys=["a"], states=True)
    with pytest.raises(ValueError, match=r'pool "device".*no state_sizes'):
        towpath.KVWorker(None, pages, layout="states", **dense)


def test_mistaken_transfers_of_states_are_named():
    with Rank(None, 1, memory="1MiB").worker as worker:
        for destination, arguments, words in [
            (None, {"tokens": range(6), "src_blocks": [0]}, "whole blocks of 4"),
            (None, {"tokens": range(8), "src_blocks": [0, 1]}, "2 ids were given"),
            (None, {"tokens": range(8)}, "only 0 source block ids"),
            (None, {"tokens": range(8), "src_blocks": [3]}, "3"),
            (None, {"src_blocks": [0]}, "none were given"),
            ("device", {"src_blocks": [0], "dst_blocks": [0]}, "holds group 0"),
        ]:
            with pytest.raises(towpath.InvalidArgument, match=words):
                worker.transfer("states", destination, **arguments).wait()


def test_the_example_runs():
    assert run(sys.executable, ROOT / "examples/hybrid_states.py") == "tokens reused: 32\n"
