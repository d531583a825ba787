"""An engine stores blocks from its paged tensors, and loads them into other pages by layer."""

import tempfile

import numpy as np
import towpath

LAYERS, BLOCKS, PAGE, HEADS, SIZE = 4, 32, 16, 8, 64
pages = [np.random.rand(2, BLOCKS, PAGE, HEADS, SIZE).astype("float16") for _ in range(LAYERS)]
model = {"model": "org/name", "layers": LAYERS, "kv_heads": HEADS, "head_size": SIZE}
tokens = list(range(3 * PAGE))

with tempfile.TemporaryDirectory() as directory:
    node = {"memory": "64MiB", "settings": {"disk": directory, "disk_size": "64MiB"}}
    shape = {"num_blocks": BLOCKS, "page_size": PAGE, "layout": "kv_page_token_head"}
    worker = towpath.KVWorker(None, pages, dtype="float16", **shape, **model, **node)
    worker.transfer("device", "disk", tokens=tokens, src_blocks=[4, 9, 2]).wait()
    load = worker.transfer(None, "device", tokens=tokens, dst_blocks=[20, 21, 22])
    for layer in range(LAYERS):
        load.wait_for_layer(layer)
        assert (pages[layer][:, 20:23] == pages[layer][:, [4, 9, 2]]).all()
    print("blocks loaded:", load.wait())
    worker.close()
