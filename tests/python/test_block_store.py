from itertools import compress

import numpy as np
import pytest
from towpath._block_runs import runs_of
from towpath._block_store import BlockStore

SIZES = [48, 80]


def scatter(random, kind):
    """Twenty blocks of two pieces each."""
    pools = [random.integers(0, 256, (64, size), np.uint8) for size in SIZES]
    orders = {
        "one pool": [order := random.permutation(64)[:20], order],
        "backwards": [range(40, 0, -2)] * 2,
        "unrelated": [random.permutation(64)[:20] for _ in SIZES],
    }[kind]
    return [
        [pool[page] for pool, page in zip(pools, pages, strict=True)]
        for pages in zip(*orders, strict=True)
    ]


def addresses(blocks):
    return [[piece.ctypes.data for piece in block] for block in blocks]


@pytest.mark.parametrize("seed", range(12))
def test_blocks_at_any_addresses_come_back_at_any_others(seed):
    random = np.random.default_rng(seed)
    kinds = ["one pool", "backwards", "unrelated"]
    source, target = scatter(random, kinds[seed % 3]), scatter(random, kinds[seed // 3 % 3])
    assert (len(runs_of(addresses(source), SIZES)) == 1) == (seed % 3 != 2)
    store = BlockStore({}, "test/blocks", SIZES, lambda: None, {"memory": "1MiB"})
    keys = [str(number) for number in range(20)]
    assert store.store(keys, addresses(source)) == 20
    assert store.load(keys, addresses(target)) == 20
    store.close()
    assert [np.concatenate(block).tolist() for block in target] == [
        np.concatenate(block).tolist() for block in source
    ]


@pytest.mark.parametrize("seed", range(12))
def test_any_forest_of_keys_is_answered_key_by_key(seed):
    random = np.random.default_rng(seed)
    kinds = ["one pool", "backwards", "unrelated"]
    source, target = scatter(random, kinds[seed % 3]), scatter(random, kinds[seed // 3 % 3])
    keys = [b"%d" % number for number in range(20)]
    parents = [None] + [
        [None, keys[at - 1], keys[at - 1], keys[random.integers(at)]][random.integers(4)]
        for at in range(1, 20)
    ]
    present = (random.random(20) < 0.7).tolist()
    some = [list(compress(each, present)) for each in (keys, addresses(source), parents)]
    store = BlockStore({}, "test/blocks", SIZES, lambda: None, {"memory": "1MiB"})
    assert store.store_each(*some) == ([True] * sum(present), sum(present))
    assert store.store_each(*some) == ([True] * sum(present), 0)
    assert store.lookup_each(keys) == store.pin_each(keys, parents) == present
    assert store.load_each(keys, addresses(target), parents) == present
    assert store.unpin(keys) == [key for key in keys if key not in some[0]]
    assert len(store.pins) == 0
    assert store.remove(keys) and not any(store.lookup_each(keys))
    store.close()
    for loaded, stored in compress(zip(target, source, strict=True), present):
        assert np.array_equal(np.concatenate(loaded), np.concatenate(stored))


def test_pinned_blocks_outlast_eviction_for_their_own_tenant_only():
    blocks = addresses(pieces := scatter(np.random.default_rng(1), "one pool"))[:4]
    store = BlockStore({}, "test/blocks", SIZES, lambda: None, {"memory": "4KiB", "policy": "lru"})
    alice, keys = store.for_tenant("alice"), list("abcd")

    def flood(name):
        for number in range(30):
            assert store.store([f"{name}{number}{key}" for key in keys], blocks) == 4

    assert alice.store(keys, blocks) == alice.pin(keys) == 4
    assert (store.lookup(keys), store.unpin(keys)) == (0, keys)
    flood("first")
    assert alice.load(keys, addresses(pieces)[4:8]) == 4
    assert alice.unpin(keys) == []
    flood("second")
    assert alice.lookup(keys) == 0
    store.close()
