import asyncio
import copy
import gc
import subprocess
import sys
import weakref

import numpy as np
import pytest
import towpath
from processes import BUILD, ROOT, Node

MODEL = {"model": "m", "layers": 2, "kv_heads": 4, "head_size": 8, "dtype": "float32"}
TOKENS = list(range(32))


def pages(heads=4):
    return [np.random.rand(2, 5, 16, heads, 8).astype("float32") for _ in range(2)]


def embedded(tensors, **options):
    return towpath.KVWorker(None, tensors, num_blocks=5, memory="1MiB", **MODEL, **options)


def test_two_ranks_store_and_one_loads_under_another_layout(start_node):
    address = start_node().address
    whole = pages()
    ranks = [
        towpath.KVWorker(
            address,
            [layer[:, :, :, 2 * rank : 2 * rank + 2] for layer in whole],
            num_blocks=5,
            rank=rank,
            world_size=2,
            wait=rank == 1,
            **MODEL,
        )
        for rank in range(2)
    ]
    ranks[0].wait_until_ready()
    for worker in ranks:
        assert worker.ready and worker.lookup(TOKENS) == 0
        assert worker.transfer("device", None, tokens=TOKENS, src_blocks=[3, 1]).wait() == 2

    flat = np.zeros((3, 2, 2, 16, 32), "float32")
    with towpath.KVWorker(address, flat, num_blocks=3, layout="fully_contiguous", **MODEL) as one:

        async def load():
            transfer = one.transfer("memory", "device", tokens=TOKENS, dst_blocks=np.array([2, 0]))
            await transfer.wait_for_layer_async(1)
            return await transfer.wait_async(), transfer.layers_done

        assert asyncio.run(load()) == (2, 2)
    assert (flat[2, 1] == whole[1][:, 3].reshape(2, 16, 32)).all()


def test_a_dropped_transfer_is_flushed_and_found_after_a_restart(tmp_path):
    settings = {"disk": [tmp_path], "disk_size": "1MiB"}
    given = copy.deepcopy(settings)
    source, loaded = pages(), pages()
    with embedded(source, settings=settings) as worker:
        worker.transfer("device", None, keys=[b"\0a", "b"], src_blocks=[0, 1])
        worker.flush()
    host = towpath.KVPool(loaded, 5)
    with embedded(source, settings=settings, pools={"host": host}) as worker:
        assert worker.transfer("disk", "host", keys=[b"\0a", "b"], dst_blocks=[0, 1]).wait() == 2
    assert (loaded[1][:, :2] == source[1][:, :2]).all() and settings == given


def test_a_plugins_tier_is_named_by_transfers_with_and_without_the_plugin(tmp_path):
    plugin = BUILD / "examples/libown_tier_plugin.so"
    settings = {"plugin": plugin, "tier": {"folder": {"size": "1MiB", "path": tmp_path}}}
    source, loaded = pages(), pages()
    loaded[1][:] = 0
    flags = "--tier", "folder.size=1MiB", "--tier", f"folder.path={tmp_path}"
    with Node("--listen", "127.0.0.1:0", "--memory", "1MiB", "--plugin", plugin, *flags) as node:
        worker = towpath.KVWorker(node.address, source, num_blocks=5, **MODEL)
        assert worker.transfer("device", "folder", keys=["a", "b"], src_blocks=[0, 1]).wait() == 2
        worker.close()
    with embedded(loaded, settings=settings) as worker:
        assert worker.transfer("folder", "device", keys=["a", "b"], dst_blocks=[0, 1]).wait() == 2
    assert (loaded[1][:, :2] == source[1][:, :2]).all()


def test_the_tensors_live_until_the_worker_is_closed():
    tensors = pages()
    watched = weakref.ref(tensors[0])
    worker = embedded(tensors)
    del tensors
    gc.collect()
    assert watched() is not None
    worker.close()
    assert watched() is None
    with pytest.raises(towpath.Cancelled):
        worker.transfer("device", None, tokens=TOKENS, src_blocks=[0, 1])


def test_mistakes_are_named():
    with pytest.raises(ValueError, match="known: kv_page_token_head"):
        embedded(pages(), layout="nhd")
    with pytest.raises(ValueError, match=r"pool \"device\".*the model needs"):
        embedded(pages(heads=3), layout="kv_page_token_head")
    with pytest.raises(ValueError, match='did you mean "disk_size"'):
        embedded(pages(), settings={"disc_size": "1GiB"})
    with pytest.raises(ValueError, match="is empty"):
        embedded(pages(), settings={"s3_endpoints": []})
    with pytest.raises(TimeoutError, match="waits for rank 1"):
        embedded(pages(heads=2), world_size=2, group_timeout=2)
    with embedded(pages()) as worker:
        transfer = worker.transfer("device", "disk", tokens=TOKENS, src_blocks=[0, 1])
        with pytest.raises(towpath.NotFound, match="it has: memory"):
            transfer.wait_for_layer(0)
        with pytest.raises(ValueError, match="no layer 2"):
            transfer.wait_for_layer(2)


def test_the_example_runs():
    output = subprocess.check_output([sys.executable, ROOT / "examples/kv_worker.py"], text=True)
    assert output == "blocks loaded: 3\n"
