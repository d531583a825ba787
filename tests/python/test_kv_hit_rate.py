"""What Python's calls add to a node's hit rate, and its hints for eviction."""

import numpy as np
import pytest
import towpath
from state_data import ATTENTION, BLOCK, STATES, Prompt
from towpath._block_store import BlockStore

TOKENS = list(range(10 * BLOCK))


def counted(node):
    lookups = node.status()["lookups"]
    return lookups["asked_blocks"], lookups["found_blocks"]


def test_an_adapters_stores_and_probes_do_not_count_and_its_misses_do(start_node, cleanup):
    node, pool, keys = start_node(), np.ones((5, 64), np.uint8), list("abcde")
    addresses, parents = [[row.ctypes.data] for row in pool], [None, *keys[:-1]]
    store = BlockStore({"node": node.address}, "test/blocks", [64], lambda: None)
    cleanup.callback(store.close)
    for _ in range(2):
        assert store.store(keys[:3], addresses[:3]) == 3
    assert store.lookup_each(keys) == [True] * 3 + [False] * 2
    assert counted(node) == (0, 0)
    assert store.pin_each(keys, parents) == [True] * 3 + [False] * 2
    assert store.load_each(keys[:3], addresses[:3], parents[:3]) == [True] * 3
    assert counted(node) == (5, 3)


def test_the_blocks_after_a_hybrids_last_state_count_as_misses(start_node):
    node = start_node(memory="1MiB")
    with towpath.KVCache(node.address, **STATES, **ATTENTION) as cache:
        assert (cache.lookup(TOKENS), counted(node)) == (0, (10, 0))
        Prompt(TOKENS[: 6 * BLOCK]).store(cache)
        assert cache.holders(TOKENS) == [(node.address, 6 * BLOCK)]
        assert cache._lookup_blocks(TOKENS, salt=None, extra=None) == 6 * BLOCK
        assert counted(node) == (10, 0)
        assert (cache.lookup(TOKENS), counted(node)) == (6 * BLOCK, (20, 6))


def test_a_stop_is_noted_without_a_node_too_and_needs_a_known_reason(start_node):
    node = start_node(memory="1MiB")
    with towpath.KVCache(node.address, **STATES, **ATTENTION) as cache:
        Prompt(TOKENS).store(cache)
        for reason in ("end_of_turn", "tool_call", "length", "aborted"):
            cache.note_stop(TOKENS, reason)
        cache.note_stop([], "length", salt="tenant", extra="adapter")
        assert cache.lookup(TOKENS) == len(TOKENS)
        for reason in ("stop", 1, None, ["length"]):
            with pytest.raises(towpath.InvalidArgument, match="one of end_of_turn, tool_call"):
                cache.note_stop(TOKENS, reason)
        node.kill()
        for _ in range(3):
            cache.note_stop(TOKENS, "tool_call")
