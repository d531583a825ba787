"""SGLang's real cache controller and host pools, on the CPU."""

import threading

import torch
from sglang.srt.mem_cache.allocator import TokenToKVPoolAllocator
from sglang.srt.mem_cache.base_prefix_cache import CacheRequestHandle
from sglang.srt.mem_cache.hicache_storage import PoolName, PoolTransfer
from sglang.srt.mem_cache.hybrid_cache.hybrid_cache_controller import HybridCacheController
from sglang.srt.mem_cache.memory_pool import MHATokenToKVPool, MLATokenToKVPool
from sglang.srt.mem_cache.pool_host.group import HostPoolGroup, PoolEntry
from sglang.srt.mem_cache.pool_host.mamba import MambaPoolHost, MambaStateBufferInfo
from sglang.srt.mem_cache.pool_host.mha import get_mha_host_pool_cls
from sglang.srt.mem_cache.pool_host.mla import MLATokenToKVPoolHost
from sglang.srt.mem_cache.utils import get_storage_hash_str

LOADER = {
    "backend_name": "towpath",
    "module_path": "towpath.sglang",
    "class_name": "TowpathStorage",
}
SLOTS, LAYERS = 512, 3
KEYS = [f"page {number}" for number in range(8)]


def make_pools(
    kind="mha", layout="page_first", page_size=4, dtype=torch.bfloat16, heads=2, head_size=32
):
    common = {"size": SLOTS, "page_size": page_size, "dtype": dtype, "layer_num": LAYERS}
    common |= {"device": "cpu", "enable_memory_saver": False}
    host = {"pin_memory": False, "device_capacity_tokens": SLOTS}
    host |= {"start_layer": 0, "end_layer": LAYERS - 1}
    if kind == "mla":
        device = MLATokenToKVPool(kv_lora_rank=48, qk_rope_head_dim=16, **common)
        host["target_layer_num"] = LAYERS
    else:
        values = head_size // 2 if kind == "narrow_values" else None
        device = MHATokenToKVPool(
            head_num=heads, head_dim=head_size, v_head_dim=values, enable_alt_stream=False, **common
        )
    info = device.get_device_pool_infos()[0].buffer_info
    host_class = MLATokenToKVPoolHost if kind == "mla" else get_mha_host_pool_cls(info)
    return device, host_class(info, 2.0, 0, page_size, layout, **host)


def make_state_pool():
    info = MambaStateBufferInfo(
        temporal=torch.zeros(2, 8, 4, 16), conv=(torch.zeros(2, 8, 24, 3, dtype=torch.bfloat16),)
    )
    return MambaPoolHost(info, 2.0, 0, device_capacity=8, pin_memory=False, layout="page_first")


def page_bytes(pool, indices):
    """Through the pool's own copying interface, which shares nothing with its addresses."""
    starts = indices[:: pool.page_size].tolist()
    return [pool.get_data_page(at).view(torch.uint8).numpy().tobytes() for at in starts]


def fill(pool, indices):
    for start in indices[:: pool.page_size].tolist():
        page = pool.get_dummy_flat_data_page()
        page.view(torch.uint8).random_(0, 120)
        pool.set_from_flat_data_page(start, page)
    return page_bytes(pool, indices)


def store(backend, keys=KEYS):
    indices = torch.arange(len(keys) * backend.mem_pool_host.page_size)
    assert all(backend.batch_set_v1(keys, indices))


def store_sidecar(backend, name, keys):
    indices = torch.arange(len(keys) * backend.registered_pools[name].page_size)
    assert all(backend.batch_set_v2([PoolTransfer(name, indices, keys=keys)])[name])


class Engine:
    """Plays the scheduler's part."""

    def __init__(self, options, sidecars=None, **shape):
        device, self.pool = make_pools(**shape)
        entries = [PoolEntry(PoolName.KV, self.pool, device, int, is_primary_index_anchor=True)]
        entries += [PoolEntry(name, pool, None, int) for name, pool in (sidecars or {}).items()]
        self.controller = HybridCacheController(
            TokenToKVPoolAllocator(SLOTS, device.dtype, "cpu", device, False),
            HostPoolGroup(entries),
            self.pool.page_size,
            tp_group=None,
            load_cache_event=threading.Event(),
            io_backend="direct",
            storage_backend="dynamic",
            model_name="org/model",
            storage_backend_extra_config=LOADER | options,
        )
        self.backend = self.controller.storage_backend

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.controller.detach_storage_backend()

    def keys(self, tokens):
        return get_storage_hash_str(tokens, None, page_size=self.pool.page_size)

    def back_up(self, tokens, extra_pools=None, first_page=0):
        """Returns the pages that count as stored."""
        keys, tokens = self.keys(tokens), tokens[first_page * self.pool.page_size :]
        indices = self.pool.alloc(len(tokens))
        pages = fill(self.pool, indices)
        before, keys = keys[:first_page], keys[first_page:]
        self.controller.write_storage(indices, tokens, keys, before, extra_pools)
        done = self.controller.ack_backup_queue.get(timeout=60)
        self.pool.free(indices)
        return pages[: done.completed_tokens // self.pool.page_size]

    def prefetch(self, tokens, extra_pools=None, after_lookup=None):
        """Returns the pages that count as loaded."""
        self.controller.prefetch(CacheRequestHandle("r", 0), tokens, extra_pools=extra_pools)
        found = self.controller.prefetch_hit_queue.get(timeout=60)
        if not found.storage_hit_count:
            return []
        if after_lookup:
            after_lookup()
        found.host_indices = self.pool.alloc(found.storage_hit_count)
        fill(self.pool, found.host_indices)
        self.controller.prefetch_buffer.put(found)
        loaded = 0
        while not (ack := self.controller.ack_prefetch_queue.get(timeout=60)).completed_req:
            loaded = ack.completed_tokens or loaded
        pages = page_bytes(self.pool, found.host_indices[:loaded])
        self.pool.free(found.host_indices)
        return pages
