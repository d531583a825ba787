"""A relay's memory, engine and thread."""

import asyncio
import concurrent.futures
import mmap
import os
import socket
import threading
from collections.abc import Callable, Coroutine, Mapping
from typing import Any

import numpy as np

from towpath import _arguments
from towpath._errors import Cancelled, Error, InvalidArgument, StaleHandle, from_code
from towpath._foreign_relays import wire
from towpath._foreign_relays.engine import Engine
from towpath._foreign_relays.job import Job
from towpath._foreign_relays.pool import STEP
from towpath._foreign_relays.reads import BUFFER_BYTES, BUFFERS, Reads
from towpath._foreign_relays.receiver import Receiver
from towpath._foreign_relays.sender import Sender

MAX_OPERATIONS = 65536
# How long `close` waits for the library. Reads from a sender that hangs keep it going for longer.
_DRAIN_SECONDS = 2.0


def _take_memory(options: Mapping[str, Any]) -> Any:
    """The buffers for reads, and then the pool."""
    credits = _arguments.whole("credits", options.get("credits", 4), 1)
    slot = _arguments.amount("slot_size_mb", options.get("slot_size_mb", 64))
    pool = credits * slot * 2**20
    if pool < STEP:
        raise InvalidArgument(f"slot_size_mb of {slot} leaves the relay no pool")
    try:
        size = BUFFERS * BUFFER_BYTES + int(pool) // STEP * STEP
        memory = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE | mmap.MAP_POPULATE)
    except (OSError, OverflowError) as problem:
        advice = "lower credits or slot_size_mb"
        message = f"cannot take a pool of {credits * slot:g} MiB: {problem}; {advice}"
        raise from_code("out_of_memory", message) from None
    return np.frombuffer(memory, np.uint8)


def _listen(options: Mapping[str, Any]) -> socket.socket:
    address = _arguments.text("listen", options.get("listen", "127.0.0.1:0"))
    host, port = wire.split_address("listen", address)
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        return socket.create_server((host, port), family=family)
    except OSError as problem:
        raise from_code("io", f"cannot listen on {address}: {problem}") from None


def _advertised(listener: socket.socket, options: Mapping[str, Any]) -> tuple[str, int]:
    host, port = listener.getsockname()[:2]
    if given := _arguments.text("advertise", options.get("advertise", "")):
        return wire.split_address("advertise", given, port)
    if host in ("0.0.0.0", "::"):
        raise InvalidArgument(f"a relay that listens on {host} needs advertise")
    return host, port


class Stage:
    def __init__(
        self, kind: str, engine_type: type[Engine], rank: int, options: Mapping[str, Any]
    ) -> None:
        memory = _take_memory(options)
        listener = _listen(options)
        try:
            host, port = _advertised(listener, options)
            engine = engine_type(host, memory.ctypes.data, len(memory), options)
        except Exception as problem:
            listener.close()
            if isinstance(problem, Error):
                raise
            raise from_code("io", f"{kind} did not start: {problem}") from None
        self.address = wire.join_address(host, port)
        self.reads = Reads(kind, engine, memory[: BUFFERS * BUFFER_BYTES])
        self.sender = Sender(memory[BUFFERS * BUFFER_BYTES :], engine.card)
        self.receiver = Receiver(self.reads, rank)
        self.loop = asyncio.new_event_loop()
        self._owner = os.getpid()
        # A finalizer may close a relay wherever Python collects garbage.
        self._lock = threading.RLock()
        self._jobs: dict[bytes, set[Job]] = {}
        self.operations = 0
        self._closed = False
        self._stop = asyncio.Event()
        self._thread = threading.Thread(
            target=self._run, args=[listener], name=f"towpath-{kind}", daemon=True
        )
        self._thread.start()

    def _run(self, listener: socket.socket) -> None:
        with asyncio.Runner(loop_factory=lambda: self.loop) as runner:
            runner.run(self._serve(listener))
        self.reads.close()
        del self.sender, self.receiver, self.reads

    async def _serve(self, listener: socket.socket) -> None:
        server = await asyncio.start_server(
            self.sender.serve, sock=listener, limit=wire.LONGEST_LINE
        )
        await self._stop.wait()
        server.close()
        while self.operations:
            await asyncio.sleep(0)

    def check_process(self) -> None:
        if os.getpid() != self._owner:
            raise StaleHandle("the relay belongs to the process that this one was forked from")

    def submit(self, job: Job, work: Callable[["Stage"], Coroutine[Any, Any, None]]) -> None:
        self.check_process()
        with self._lock:
            if self._closed:
                raise Cancelled("the relay is closed")
            if self.operations >= MAX_OPERATIONS:
                raise from_code("overloaded", f"the relay has {MAX_OPERATIONS} operations")
            self.loop.call_soon_threadsafe(lambda: job.start(work(self), self._remove))
            self._jobs.setdefault(job.request, set()).add(job)
            self.operations += 1

    def _remove(self, job: Job) -> None:
        with self._lock:
            self.operations -= 1
            self._jobs[job.request].remove(job)
            if not self._jobs[job.request]:
                del self._jobs[job.request]

    def _in_flight(self, request: bytes | None) -> list[Job]:
        with self._lock:
            groups = self._jobs.values() if request is None else [self._jobs.get(request, set())]
            return [job for group in groups for job in group]

    def abort(self, request: bytes) -> None:
        self.check_process()
        jobs = self._in_flight(request)
        for job in jobs:
            job.cancel("its request was cleaned up")
        concurrent.futures.wait([job.ended for job in jobs])

    def drain(self, timeout: float) -> None:
        if os.getpid() == self._owner:
            ends = [job.ended for job in self._in_flight(None)]
            concurrent.futures.wait(ends, min(timeout, threading.TIMEOUT_MAX))

    def close(self, *, wait: bool) -> None:
        if os.getpid() != self._owner:
            return
        with self._lock:
            jobs = self._in_flight(None)
            if not self._closed:
                self._closed = True
                for job in jobs:
                    job.cancel("the relay was closed")
                self.loop.call_soon_threadsafe(self._stop.set)
        if wait:
            concurrent.futures.wait([job.ended for job in jobs])
            self._thread.join(_DRAIN_SECONDS)
