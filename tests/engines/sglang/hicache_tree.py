"""SGLang's real radix tree, which reads the user's configuration and decides what is stored."""

import json

import torch
from hicache_engine import LOADER, SLOTS, fill, make_pools
from sglang.srt.mem_cache.allocator import PagedTokenToKVPoolAllocator
from sglang.srt.mem_cache.base_prefix_cache import InsertParams, MatchPrefixParams
from sglang.srt.mem_cache.cache_init_params import CacheInitParams
from sglang.srt.mem_cache.kv.plan import TREE_TOKEN, TreeSlot
from sglang.srt.mem_cache.memory_pool import ReqToTokenPool
from sglang.srt.mem_cache.radix_cache import RadixKey
from sglang.srt.mem_cache.unified_radix_cache import UnifiedRadixCache
from sglang.srt.runtime_context import get_context, get_server_args

PAGE_SIZE = 4


class Tree:
    """Plays the scheduler's part, and the GPU's, which copies pages to the host pool."""

    def __init__(self, options, attach_later=False):
        device = make_pools(page_size=PAGE_SIZE)[0]
        params = CacheInitParams(
            disable=False,
            req_to_token_pool=ReqToTokenPool(4, SLOTS, "cpu", False),
            token_to_kv_pool_allocator=PagedTokenToKVPoolAllocator(
                SLOTS, PAGE_SIZE, device.dtype, "cpu", device, False
            ),
            page_size=PAGE_SIZE,
            tree_slots=(TreeSlot(component="FULL", family=TREE_TOKEN),),
        )
        extra_config = json.dumps(LOADER | options)
        get_context().override(
            "test",
            hicache_storage_backend=None if attach_later else "dynamic",
            hicache_storage_backend_extra_config=extra_config,
            # The other policies copy from the GPU as soon as a node is inserted.
            hicache_write_policy="write_back",
            hicache_io_backend="direct",
            hicache_mem_layout="page_first_direct",
            hicache_ratio=2.0,
        )
        self.cache = UnifiedRadixCache(params)
        self.cache.init_hicache(get_server_args(), params)
        if attach_later:
            attached, why = self.cache.attach_storage_backend("dynamic", extra_config, "org/model")
            assert attached, why
        self.controller = self.cache.cache_controller

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.cache.shutdown()

    def extend(self, tokens):
        """Stores the pages that the tree lacks, as one node. Returns their keys."""
        key = RadixKey(tokens)
        self.cache.insert(InsertParams(key=key, value=torch.arange(len(tokens)) + PAGE_SIZE))
        node = self.cache.match_prefix(MatchPrefixParams(key=key)).last_device_node
        keys = self.cache.tree_core.get_hash_values(node)
        pool = self.controller.storage_host_pool
        slots = pool.alloc(len(keys) * PAGE_SIZE)
        fill(pool, slots)
        self.cache.tree_core.commit_backup(node, slots, {})
        self.cache.write_backup_storage(node)
        assert self.controller.ack_backup_queue.get(timeout=60).completed_tokens == len(slots)
        return keys
