"""LMCache's real engine, configured by a YAML file, with CPU tensors in place of the GPU's."""

import os
import tempfile

import torch
import yaml
from lmcache.inprocess.v1.cache_engine import LMCacheEngine
from lmcache.inprocess.v1.config import LMCacheEngineConfig
from lmcache.inprocess.v1.gpu_connector.mock_gpu_connector import MockGPUConnector
from lmcache.inprocess.v1.metadata import LMCacheMetadata
from lmcache.inprocess.v1.token_database import ChunkedTokenDatabase
from processes import wait_until

os.environ["LMCACHE_TRACK_USAGE"] = "false"

CHUNK = 16
LOADER = {
    "storage_plugin.towpath.module_path": "towpath.lmcache",
    "storage_plugin.towpath.class_name": "TowpathBackend",
}


def make_config(extra, **fields):
    given = {"chunk_size": CHUNK, "local_cpu": False, "max_local_cpu_size": 0.02}
    given |= {"storage_plugins": ["towpath"], "extra_config": LOADER | extra} | fields
    with tempfile.NamedTemporaryFile("w", suffix=".yaml") as file:
        yaml.safe_dump(given, file)
        file.flush()
        return LMCacheEngineConfig.from_file(file.name)


def make_metadata(**fields):
    given = {"model_name": "org/model", "world_size": 2, "local_world_size": 2, "worker_id": 0}
    given |= {"local_worker_id": 0, "kv_dtype": torch.bfloat16, "kv_shape": (4, 2, CHUNK, 4, 64)}
    return LMCacheMetadata(**given | {"role": "worker", "chunk_size": CHUNK} | fields)


class CPUConnector(MockGPUConnector):
    def batched_from_gpu(self, memory_objs, starts, ends, *, kv, **_):
        for chunk, start, end in zip(memory_objs, starts, ends, strict=True):
            chunk.tensor.copy_(kv[:, :, start:end])

    def batched_to_gpu(self, memory_objs, starts, ends, *, kv, **_):
        self.formats = [chunk.metadata.fmt for chunk in memory_objs]
        for chunk, start, end in zip(memory_objs, starts, ends, strict=True):
            kv[:, :, start:end] = chunk.tensor


class Engine:
    def __init__(self, extra, metadata=None, lookup_server=None, **fields):
        self.config, self.metadata = make_config(extra, **fields), make_metadata(**metadata or {})
        tokens = ChunkedTokenDatabase(self.config, self.metadata)
        self.connector = CPUConnector(self.metadata.kv_shape)
        self.real = LMCacheEngine(self.config, self.metadata, tokens, self.connector, None, None)
        self.real.post_init(async_lookup_server=lookup_server)
        backends = self.real.storage_manager.storage_backends
        self.plugin, self.cpu = backends.get("towpath"), backends["LocalCPUBackend"]

    def __enter__(self):
        assert self.plugin is not None, "LMCache's loader has logged why"
        return self

    def __exit__(self, *_):
        self.close()

    def close(self):
        if self.real is not None:
            self.real.close()
            self.real = None

    def keys(self, tokens):
        return [key for _, _, key in self.real.token_database.process_tokens(tokens)]

    def chunks_held(self):
        return self.cpu.memory_allocator.pin_allocator.num_active_allocations

    def random_kv(self, tokens):
        return torch.randn(self.metadata.get_shapes(len(tokens))[0]).to(self.metadata.kv_dtype)

    def store(self, tokens, **options):
        kv = self.random_kv(tokens)
        self.real.store(tokens, kv=kv, **options)
        wait_until(lambda: not self.chunks_held())
        return kv

    def retrieve(self, tokens, **options):
        """The KV of the tokens that count as loaded."""
        kv = self.random_kv(tokens)
        found = self.real.retrieve(tokens, kv=kv, **options)
        assert self.chunks_held() == 0
        return kv[:, :, found]
