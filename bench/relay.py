"""The 64 MiB rows of `towpath bench relay`, from Python.

Usage: python bench/relay.py        with the towpath wheel and NumPy installed

Prints JSON as `towpath bench` does. The baseline is the same row from C++, in the same run: rounds
of the two alternate, and the ratio is that of their medians.
"""

import asyncio
import json
import math
import mmap
import multiprocessing
import statistics
import subprocess
import sys
import time
from multiprocessing.connection import Connection
from typing import Any

import numpy as np
import towpath

WORDS = (64 << 20) // 8
TENSORS = 8
RUN = 512
ROUNDS = 4
TRIALS = 9
ROWS = {
    "relay.shm.arena": ("shm", "arena"),
    "relay.shm": ("shm", "ordinary"),
    "relay.shm.strided": ("shm", "strided"),
    "relay.tcp": ("tcp", "ordinary"),
}


def whole_pages(*shape: int) -> Any:
    """Memory like that of the C++ rows. NumPy's own starts 16 bytes into a page."""
    memory = mmap.mmap(-1, 8 * math.prod(shape), flags=mmap.MAP_PRIVATE)
    return np.frombuffer(memory, np.uint64).reshape(shape)


async def send(pipe: Connection) -> None:
    relay = towpath.create_relay("auto", credits=TENSORS + 1)
    sources: dict[tuple[str, int], Any] = {}
    for index in range(TENSORS):
        sources["arena", index] = np.from_dlpack(relay.allocate([WORDS], "uint64"))
        sources["ordinary", index] = whole_pages(WORDS)
        sources["strided", index] = whole_pages(WORDS // RUN, 2 * RUN)[:, :RUN]
    for (_, index), source in sources.items():
        source[...] = index + 1
    while wanted := pipe.recv():
        put = await relay.put_async(sources[wanted])
        pipe.send(put.metadata)
        await put.wait_for_completion()
        pipe.send(None)


async def measure(pipe: Connection, relay_type: str, kind: str) -> list[float]:
    """GB/s for each trial but the first, which warms up."""
    destinations = whole_pages(TENSORS, WORDS)
    rates = []
    with towpath.create_relay(relay_type, credits=1, slot_size_mb=1) as relay:
        for _ in range(TRIALS + 1):
            start = time.perf_counter()
            for index, destination in enumerate(destinations):
                pipe.send((kind, index))
                get = await relay.get_async(pipe.recv(), destination)
                await get.wait_for_completion()
                pipe.recv()
            rates.append(destinations.nbytes / (time.perf_counter() - start) / 1e9)
    if not all((row == index + 1).all() for index, row in enumerate(destinations)):
        sys.exit("error: the relay delivered the wrong bytes")
    return rates[1:]


def main() -> None:
    here, there = multiprocessing.Pipe()
    sender = multiprocessing.get_context("fork").Process(
        target=lambda: asyncio.run(send(there)), daemon=True
    )
    sender.start()
    ours: dict[str, list[float]] = {name: [] for name in ROWS}
    native: dict[str, list[float]] = {name: [] for name in ROWS}
    for _ in range(ROUNDS):
        for name, row in ROWS.items():
            ours[name] += asyncio.run(measure(here, *row))
        for each in json.loads(
            subprocess.check_output([sys.executable, "-m", "towpath", "bench", "relay", "--json"])
        ):
            native.get(each["name"], []).append(each["value"])
    here.send(None)
    rows = []
    for name in ROWS:
        value, baseline = statistics.median(ours[name]), statistics.median(native[name])
        rows.append(
            {
                "name": f"{name}.python",
                "value": value,
                "unit": "GB/s",
                "baseline": "the same from C++",
                "baseline_value": baseline,
                "ratio": value / baseline,
            }
        )
    print(json.dumps(rows, indent=2))


if __name__ == "__main__":
    main()
