"""Set-ups of ranks that cannot work are reported."""

import numpy as np
import pytest
import towpath
from processes import wait_until

MODEL = {"model": "m", "layers": 1, "kv_heads": 2, "head_size": 8, "block_tokens": 4}


def warnings(node):
    return [each["kind"] for each in node.status()["warnings"]]


def store_as(rank, node):
    half = np.ones((1, 8, 8), np.float16)
    with towpath.KVCache(node.address, dtype="float16", rank=rank, world_size=2, **MODEL) as cache:
        cache.store(range(8), [(half, half)])


def test_ranks_that_store_on_different_nodes_are_reported(start_node):
    together, first = start_node(), start_node()
    second = start_node("--join", first.address)
    for rank, node in ((0, together), (1, together), (0, first), (1, second)):
        store_as(rank, node)
    for node in (first, second):
        assert node.status()["tiers"][0]["incomplete_blocks"] == 2
        wait_until(lambda node=node: "incomplete_blocks" in warnings(node))
        assert "must store on the same node" in node.log()
    assert not warnings(together)


def test_a_group_that_never_forms_is_reported_by_its_node(start_node):
    node, pages = start_node(), [np.zeros((2, 5, 4, 1, 8), np.float16)]
    options = {"dtype": "float16", "world_size": 2, "group_timeout": 1, **MODEL}
    with pytest.raises(TimeoutError, match="must use the same node"):
        towpath.KVWorker(node.address, pages, num_blocks=5, **options)
    assert warnings(node) == ["group_not_formed"]
