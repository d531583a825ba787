"""Finds out which backends can use the GPU, without starting CUDA in this process.

A process that has called `cuInit` can no longer fork a child that uses CUDA, and engines fork
their workers. So the package's program is asked instead.
"""

import ctypes
import functools
import json
import os
import re
import subprocess
from pathlib import Path

_NOT_INITIALIZED = 3
_SECONDS = 60


def would_start_cuda() -> bool:
    """False if there is no driver, or if it has been started already."""
    try:
        count_gpus = ctypes.CDLL("libcuda.so.1").cuDeviceGetCount
    except (OSError, AttributeError):
        return False
    return bool(count_gpus(ctypes.byref(ctypes.c_int())) == _NOT_INITIALIZED)


def reasons(backends: list[tuple[str, str]]) -> list[str]:
    """Why each kind and name cannot be used. It is empty for one that can."""
    try:
        known = _ask(os.environ.get("CUDA_VISIBLE_DEVICES"), _library_path())
    except (OSError, ValueError, subprocess.SubprocessError) as problem:
        return [f"cannot probe the GPU in another process: {problem}"] * len(backends)
    # Every other backend for a GPU needs at least what the device does.
    return [known.get(each, known["device", "cuda"]) for each in backends]


def _library_path() -> str:
    """PyTorch loads NVIDIA's libraries from its wheels, where the program would not find them."""
    maps = Path("/proc/self/maps").read_text(errors="replace")
    loaded = re.findall(r" (/.*)/lib(?:nccl|cublasLt|cufile)\.so", maps)
    return ":".join(filter(None, dict.fromkeys([*loaded, os.environ.get("LD_LIBRARY_PATH")])))


@functools.cache
def _ask(_visible_devices: str | None, library_path: str) -> dict[tuple[str, str], str]:
    program = Path(__file__).with_name("towpath")
    done = subprocess.run(
        [program, "backends", "--json"],
        env=os.environ | {"LD_LIBRARY_PATH": library_path},
        stdin=subprocess.DEVNULL,
        capture_output=True,
        check=True,
        timeout=_SECONDS,
    )
    return {(each["kind"], each["name"]): each["reason"] for each in json.loads(done.stdout)}
