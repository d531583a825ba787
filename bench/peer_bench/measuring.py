"""What all entrants share: memory, contents that can be verified, and the clock."""

import contextlib
import importlib.metadata
import mmap
import os
import socket
import time
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from peer_bench.rounds import Timing

_NOISE = np.random.default_rng(1).integers(0, 2**64, 1 << 15, np.uint64)


class Versioned:
    package: str

    def version(self) -> str:
        return importlib.metadata.version(self.package)


def pages(count: int, size: int) -> Any:
    """`count` buffers of `size` bytes, in huge pages where NumPy's own would be, but aligned."""
    memory = mmap.mmap(-1, count * size, flags=mmap.MAP_PRIVATE)
    with contextlib.suppress(OSError):
        memory.madvise(mmap.MADV_HUGEPAGE)
    buffers = np.frombuffer(memory, np.uint8).reshape(count, size)
    buffers[...] = 0
    return buffers


def _pieces(buffers: Any, seed: int) -> Iterator[tuple[Any, Any]]:
    for index, buffer in enumerate(buffers):
        words = buffer.view(np.uint64)
        for start in range(0, len(words), len(_NOISE)):
            piece = words[start : start + len(_NOISE)]
            yield piece, _NOISE[: len(piece)] + np.uint64(seed << 48 | index << 32 | start)


def fill(buffers: Any, seed: int) -> None:
    """Contents that differ for each seed, buffer and position."""
    for piece, contents in _pieces(buffers, seed):
        piece[...] = contents


def verify(buffers: Any, seed: int) -> None:
    require(all(np.array_equal(*pair) for pair in _pieces(buffers, seed)), "wrong bytes arrived")


def require(holds: bool, problem: str) -> None:
    if not holds:
        raise RuntimeError(problem)


def _cpu_seconds() -> float:
    """Of this process, and of the servers and receivers that it has started."""
    total = 0.0
    for process in map(int, filter(str.isdigit, os.listdir("/proc"))):
        with contextlib.suppress(OSError):
            if os.getpgid(process) == os.getpgrp():
                # The id that clock_getcpuclockid would give.
                total += time.clock_gettime(~process << 3 | 2)
    return total


def timed(work: Callable[[], object], operations: int, size: int = 0) -> Timing:
    cpu, start = _cpu_seconds(), time.perf_counter()
    work()
    return Timing(time.perf_counter() - start, _cpu_seconds() - cpu, operations, size)


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return int(probe.getsockname()[1])


def wait_for_port(port: int) -> None:
    for _ in range(600):
        with contextlib.suppress(ConnectionError), socket.create_connection(("127.0.0.1", port)):
            return
        time.sleep(0.05)
    raise RuntimeError("its server did not start in 30 s")
