#!/usr/bin/env python3
"""Runs every GPU suite, the PyTorch tests and the benchmark on this machine's GPU.

This is the GPU bundle's `run`. It installs nothing. A step that fails, skips anything or runs out
of time does not stop the others, but makes the status 1.
"""

import argparse
import contextlib
import os
import re
import shutil
import signal
import subprocess
import sys
import sysconfig
import tempfile
import time
from pathlib import Path

HERE = Path(__file__).resolve().parent
# A step that hangs has to be ended within nine minutes too.
ALL_SECONDS = 530


def steps(root, programs):
    def suite(name, *variant):
        return [programs / "gpu_tests", "-t", f"gpu_{name}_test", "-t", "!@double", "--", *variant]

    yield "libraries", [programs / "cuda_tests"]
    for name in ("copy", "bus", "arena", "kv", "experts", "path"):
        yield name, suite(name)
    for variant in ("cuda", "nccl", "shm", "tcp"):
        yield f"transport/{variant}", [programs / "transport_tests", "--", variant]
        yield f"relay/{variant}", suite("relay", variant)
    for variant in ("cuda", "nccl"):
        yield f"processes/{variant}", suite("process", variant)
    for name, file in (("streams", "test_torch_gpu.py"), ("memory", "test_torch_memory.py")):
        yield f"torch/{name}", [sys.executable, "-m", "pytest", "-q", root / "tests/gpu" / file]
    yield "bench", [programs / "towpath", "bench", "gpu"]
    sanitizer = shutil.which("compute-sanitizer") or "/usr/local/cuda/bin/compute-sanitizer"
    # Between them, these two suites launch every kernel.
    flags = ["--error-exitcode=1", "--report-api-errors=no"]
    yield "sanitizer", [sanitizer, *flags, *suite("copy_test,gpu_experts")]


def environment(root, programs):
    """PyTorch's wheels bring NCCL, cuBLAS and cuFile, to folders that the loader does not know."""
    libraries = sorted(Path(sysconfig.get_path("purelib")).glob("nvidia/*/lib"))
    searched = filter(None, [os.environ.get("LD_LIBRARY_PATH"), *map(str, libraries)])
    return os.environ | {
        "LD_LIBRARY_PATH": ":".join(searched),
        "PYTHONPATH": str(root / "site-packages"),
        "PYTHONDONTWRITEBYTECODE": "1",
        "TOWPATH_BUILD": str(programs.parent),
        "TOWPATH_TEST_GPU": "1",
    }


def run_step(command, variables, seconds):
    """Returns the verdict. Output goes through a file, which a stray child cannot hold open."""
    if seconds <= 0:
        return "FAILED: no time was left"
    with tempfile.TemporaryDirectory() as folder, open(f"{folder}/output", "a+b") as output:
        try:
            step = subprocess.Popen(
                command,
                cwd=folder,
                env=variables,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                start_new_session=True,
            )
        except OSError as error:
            return f"FAILED: {error.strerror}: {command[0]}"
        try:
            status = step.wait(seconds)
        except subprocess.TimeoutExpired:
            status = None
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(step.pid, signal.SIGKILL)
        output.seek(0)
        said = output.read().decode(errors="replace")
    print(said, end="", flush=True)
    if status is None:
        return "FAILED: it ran out of time"
    if re.search(r"\bskipped\b", said, re.IGNORECASE) and status in (0, 77):
        return "FAILED: something was skipped"
    return "ok" if status == 0 else f"FAILED: status {status}"


def main(unpacked):
    deadline = time.monotonic() + ALL_SECONDS
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="STEP", help="only the steps that start so")
    parser.add_argument("--build", type=Path, help="a checkout's build, in place of the bundle")
    parser.add_argument("--step-seconds", type=float, default=90, help="the limit of one step")
    given = parser.parse_args()
    if given.build:
        root, programs = HERE.parents[1], given.build.resolve() / "bin"
    else:
        subprocess.run(["tar", "-xzf", HERE / "contents.tar.gz", "-C", unpacked], check=True)
        root, programs = unpacked, unpacked / "bin"
    every = dict(steps(root, programs))
    for name in given.names:
        if not any(each.startswith(name) for each in every):
            parser.error(f"no step starts with {name!r}; they are: {', '.join(every)}")

    rows = []
    for name, command in every.items():
        if name.startswith(tuple(given.names) or ""):
            print(f"== {name}", flush=True)
            start = time.monotonic()
            seconds = min(given.step_seconds, deadline - start)
            verdict = run_step(command, environment(root, programs), seconds)
            rows.append((name, time.monotonic() - start, verdict))
    print(f"\n{'step':16}{'seconds':>8}  result")
    for name, seconds, verdict in rows:
        print(f"{name:16}{seconds:8.1f}  {verdict}")
    return 0 if all(verdict == "ok" for *_, verdict in rows) else 1


if __name__ == "__main__":
    with tempfile.TemporaryDirectory(prefix="towpath-gpu-") as scratch:
        sys.exit(main(Path(scratch)))
