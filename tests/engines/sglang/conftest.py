import os
import sys
from pathlib import Path

import pytest
import torch
from hicache_engine import LOADER, Engine, make_pools
from sglang.srt.mem_cache.hicache_storage import HiCacheStorageConfig
from sglang.srt.mem_cache.storage import StorageBackendFactory
from sglang.srt.runtime_context import get_context, get_parallel


@pytest.fixture(autouse=True)
def server_arguments(cleanup, monkeypatch):
    # SGLang builds its hash function with ninja, on first use.
    monkeypatch.setenv("PATH", f"{Path(sys.executable).parent}:{os.environ['PATH']}")
    # SGLang makes no host pool, however small, unless 10 GiB stay free beside it.
    monkeypatch.setattr("sglang.srt.mem_cache.pool_host.base.HICACHE_HOST_MEMORY_RESERVE_BYTES", 0)
    named = {"served_model_name": "org/model", "model_path": "/models/a", "device": "cpu"}
    cleanup.enter_context(get_context().override_server_args(**named))
    cleanup.enter_context(get_parallel().override(tp_rank=0, pp_rank=0, attn_dcp_rank=0))
    torch.manual_seed(1)


@pytest.fixture
def node(start_node):
    return start_node(memory="32MiB")


@pytest.fixture
def start_engine(cleanup, node):
    def start(options=None, **shape):
        options = {"node": node.address, "interface_v1": 1} | (options or {})
        return cleanup.enter_context(Engine(options, **shape))

    return start


@pytest.fixture
def open_backend(cleanup, node):
    """A backend from SGLang's loader, with no controller, so that it can be any rank."""

    def opened(pool=None, options=None, sidecars=None, **fields):
        config = {"tp_rank": 0, "tp_size": 2, "pp_rank": 0, "pp_size": 2, "attn_cp_rank": 0}
        config |= {"attn_cp_size": 2, "is_mla_model": False, "enable_storage_metrics": False}
        config |= {"is_page_first_layout": True, "model_name": "org/model-dtype_bfloat16"}
        extra = LOADER | {"node": node.address, "interface_v1": 1} | (options or {})
        pool = pool or make_pools()[1]
        described = HiCacheStorageConfig(**config | fields, extra_config=extra)
        backend = StorageBackendFactory.create_backend("dynamic", described, pool)
        cleanup.callback(backend.close)
        backend.register_mem_pool_host(pool)
        for name, sidecar in (sidecars or {}).items():
            backend.register_mem_host_pool_v2(sidecar, name)
        return backend

    return opened
