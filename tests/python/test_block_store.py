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
