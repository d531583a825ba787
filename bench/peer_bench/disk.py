"""The disk rows: blocks of 2 MiB are read into a cache's memory, or on into an engine's tensors.

There are two sets of blocks, which take turns in a memory that holds only one.
"""

import asyncio
import os
import resource
import select
import threading
from collections.abc import Callable
from typing import Any

import numpy as np

from peer_bench.kv import (
    BLOCK,
    HEAD_SIZE,
    HEADS,
    LAYERS,
    TOKENS,
    keys_of,
    open_worker,
    transfer_all,
)
from peer_bench.measuring import Versioned, fill, pages, require, timed, verify
from peer_bench.rounds import Timing

READ_SET, LOAD_SET = 1, 2
# The threads only wait for the disk, so LMCache may have more than there are cores.
DEPTH = 16


class Disk(Versioned):
    def __init__(self, blocks: int) -> None:
        self.count, self.blocks = blocks, pages(blocks, BLOCK)
        self.open()
        for seed in (READ_SET, LOAD_SET):
            fill(self.blocks, seed)
            self.write(seed)
        os.sync()

    def open(self) -> None:
        raise NotImplementedError

    def write(self, seed: int) -> None:
        raise NotImplementedError

    def read(self, seed: int) -> None:
        """From disk into its memory."""
        raise NotImplementedError

    def deliver(self, seed: int) -> None:
        """From its memory into `blocks`."""
        raise NotImplementedError

    def load(self, seed: int) -> None:
        self.read(seed)
        self.deliver(seed)

    def _cold(self, work: Callable[[], None]) -> Timing:
        self.blocks[...] = 0
        before = resource.getrusage(resource.RUSAGE_SELF).ru_inblock
        timing = timed(work, self.count, self.blocks.nbytes)
        read = 512 * (resource.getrusage(resource.RUSAGE_SELF).ru_inblock - before)
        require(read >= timing.size, f"only {read} of {timing.size} bytes came from a disk")
        return timing

    def trial(self, _seed: int) -> dict[str, Timing]:
        read = self._cold(lambda: self.read(READ_SET))
        self.deliver(READ_SET)
        verify(self.blocks, READ_SET)
        loaded = self._cold(lambda: self.load(LOAD_SET))
        verify(self.blocks, LOAD_SET)
        return {"read": read, "load": loaded}


class Towpath(Disk):
    package = "towpath"

    def open(self) -> None:
        size = self.blocks.nbytes
        settings = {"disk": "blocks", "disk_size": size * 9 // 4, "policy": "lru"}
        self.worker = open_worker(None, self.blocks, memory=size, settings=settings)

    def write(self, seed: int) -> None:
        transfer_all(self.worker, "device", "disk", keys_of(seed, self.count))
        self.worker.flush()

    def read(self, seed: int) -> None:
        transfer_all(self.worker, "disk", "memory", keys_of(seed, self.count))

    def deliver(self, seed: int) -> None:
        transfer_all(self.worker, "memory", "device", keys_of(seed, self.count))

    def load(self, seed: int) -> None:
        transfer_all(self.worker, None, "device", keys_of(seed, self.count))


class LocalDisk(Disk):
    """The backend of LMCache inside an engine. PyTorch copies its blocks on, with all threads."""

    package = "lmcache"

    def open(self) -> None:
        import torch
        from lmcache.inprocess.v1.config import LMCacheEngineConfig
        from lmcache.inprocess.v1.metadata import LMCacheMetadata
        from lmcache.inprocess.v1.storage_backend.local_cpu_backend import LocalCPUBackend
        from lmcache.inprocess.v1.storage_backend.local_disk_backend import LocalDiskBackend

        gibibytes = self.blocks.nbytes / 2**30
        config = LMCacheEngineConfig.from_defaults(
            chunk_size=TOKENS,
            local_cpu=False,
            max_local_cpu_size=gibibytes,
            local_disk="blocks",
            max_local_disk_size=3 * gibibytes,
            extra_config={
                "use_odirect": True,
                "disk_io_threads": DEPTH,
                "local_cpu.pinned_align_bytes": 4096,
            },
        )
        loop = asyncio.new_event_loop()
        threading.Thread(target=loop.run_forever, daemon=True).start()
        model = LMCacheMetadata(
            "peers", 1, 1, 0, 0, torch.float16, (LAYERS, 2, TOKENS, HEADS, HEAD_SIZE)
        )
        self.memory = LocalCPUBackend(config, model, dst_device="cpu")
        self.backend = LocalDiskBackend(config, loop, self.memory, dst_device="cpu")
        shape = (self.count, 2, LAYERS, TOKENS, HEADS * HEAD_SIZE)
        self.tensors = list(torch.from_numpy(self.blocks.view(np.float16).reshape(shape)))

    def _keys(self, seed: int) -> list[Any]:
        from lmcache.utils import CacheEngineKey

        dtype = self.tensors[0].dtype
        return [CacheEngineKey("peers", 1, 0, seed << 32 | at, dtype) for at in range(self.count)]

    def write(self, seed: int) -> None:
        from lmcache.v1.memory_management import MemoryFormat

        written = threading.Semaphore(0)
        for key, tensor in zip(self._keys(seed), self.tensors, strict=True):
            held = self.memory.allocate(tensor.shape, tensor.dtype, MemoryFormat.KV_2LTD)
            held.tensor.copy_(tensor)
            self.backend.submit_put_task(key, held, lambda _: written.release())
            held.ref_count_down()
        require(all(written.acquire(timeout=30) for _ in self.tensors), "a write did not end")

    def read(self, seed: int) -> None:
        self.held = self.backend.batched_get_blocking(self._keys(seed))

    def deliver(self, seed: int) -> None:
        for tensor, held in zip(self.tensors, self.held, strict=True):
            tensor.copy_(held.tensor)
            held.ref_count_down()


class NativeFiles(Disk):
    """The C++ connector behind LMCache's `fs_native` adapter, without that adapter's overhead."""

    package = "lmcache"

    def open(self) -> None:
        from lmcache.lmcache_fs import LMCacheFSClient

        self.memory = pages(self.count, BLOCK)
        self.client = LMCacheFSClient(os.path.abspath("blocks"), DEPTH, "", True, 0, 256, 0)

    def _run(self, submit: Any, seed: int, blocks: Any) -> None:
        keys = [f"peers@00000000@0@{seed:04x}{at:04x}" for at in range(self.count)]
        submit(keys, [memoryview(each) for each in blocks])
        while not (ended := self.client.drain_completions()):
            select.select([self.client.event_fd()], [], [])
        require(ended[0][1], ended[0][2])

    def write(self, seed: int) -> None:
        self._run(self.client.submit_batch_set, seed, self.blocks)

    def read(self, seed: int) -> None:
        self._run(self.client.submit_batch_get, seed, self.memory)

    def deliver(self, seed: int) -> None:
        import torch

        torch.from_numpy(self.blocks).copy_(torch.from_numpy(self.memory))
