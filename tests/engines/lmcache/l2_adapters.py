"""The L2 adapter, made by LMCache's own factory, and called as its controllers call it."""

import os
import select

import torch
from lmcache.v1.distributed.api import MemoryLayoutDesc, ObjectKey
from lmcache.v1.distributed.l2_adapters import create_l2_adapter
from lmcache.v1.distributed.l2_adapters.plugin_l2_adapter import PluginL2AdapterConfig
from lmcache.v1.memory_management import MemoryFormat, MemoryObjMetadata, TensorMemoryObj

os.environ["LMCACHE_TRACK_USAGE"] = "false"


def layout_of(shape, dtype=torch.bfloat16):
    return MemoryLayoutDesc([torch.Size(shape)], [dtype])


# An object has 64 KiB, so a node of 1 MiB holds 16.
LAYOUT, SIZE = layout_of([2, 4, 16, 256]), 65536


def spec_of(**params):
    loader = {"module_path": "towpath.lmcache", "class_name": "TowpathL2Adapter"}
    return {"type": "plugin", **loader, "adapter_params": params}


def keys_of(prompt, count=4, **fields):
    fields = {"model_name": "org/model", "kv_rank": ObjectKey.ComputeKVRank(2, 0, 2, 0)} | fields
    return [ObjectKey(chunk_hash=b"%d-%d" % (prompt, at), **fields) for at in range(count)]


def objects_of(count, layout=LAYOUT):
    """Random objects, in one pool but not in order."""
    (shape,), (dtype,) = layout.shapes, layout.dtypes
    size = shape.numel() * dtype.itemsize
    pool = torch.randint(1, 256, (count, size), dtype=torch.uint8)
    fields = {"shape": shape, "dtype": dtype, "shapes": [shape], "dtypes": [dtype]}
    fields |= {"address": 0, "phy_size": size, "ref_count": 1, "fmt": MemoryFormat.KV_2LTD}
    rows = torch.randperm(count)
    return [TensorMemoryObj(pool[row], MemoryObjMetadata(**fields), None) for row in rows]


def contents(objects):
    return [hash(bytes(each.byte_array)) for each in objects]


def wait_for(descriptor, query):
    """Like LMCache, it asks only after the descriptor has been signalled."""
    while True:
        assert select.select([descriptor], [], [], 30)[0], "the task never ended"
        os.eventfd_read(descriptor)
        if (result := query()) is not None:
            return result


def flags_of(bitmap):
    return [int(bitmap.test(at)) for at in range(len(bitmap))]


class Adapter:
    def __init__(self, **params):
        self.real = create_l2_adapter(PluginL2AdapterConfig.from_dict(spec_of(**params)))

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.real.close()

    def try_store(self, keys, objects):
        task = self.real.submit_store_task(keys, objects)
        descriptor = self.real.get_store_event_fd()
        return wait_for(descriptor, lambda: self.real.pop_completed_store_tasks().get(task))

    def store(self, keys, layout=LAYOUT):
        objects = objects_of(len(keys), layout)
        assert self.try_store(keys, objects).is_successful()
        return contents(objects)

    def lock(self, keys, layouts=None):
        task = self.real.submit_lookup_and_lock_task(keys, layouts or {0: LAYOUT})
        descriptor = self.real.get_lookup_and_lock_event_fd()
        return flags_of(wait_for(descriptor, lambda: self.real.query_lookup_and_lock_result(task)))

    def look_up(self, keys, layouts=None):
        found = self.lock(keys, layouts)
        self.real.submit_unlock([key for key, flag in zip(keys, found, strict=True) if flag])
        return found

    def load(self, keys, layout=LAYOUT, objects=None):
        """The contents of each object, or None for a miss."""
        objects = objects or objects_of(len(keys), layout)
        task = self.real.submit_load_task(keys, objects)
        loaded = wait_for(self.real.get_load_event_fd(), lambda: self.real.query_load_result(task))
        pairs = zip(contents(objects), flags_of(loaded), strict=True)
        return [each if flag else None for each, flag in pairs]
