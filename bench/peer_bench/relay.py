"""The relay rows: tensors go to a second process, and each is timed until its source is free again.

The sender announces each tensor on a Unix socket, which stands for a pipeline's control plane.
"""

import asyncio
import collections
import os
import pickle
import socket
import traceback
from typing import Any

import numpy as np

from peer_bench.contests import MIB
from peer_bench.measuring import Versioned, fill, pages, require, timed, verify
from peer_bench.rounds import Timing


def _unpack(packet: bytes) -> Any:
    message = pickle.loads(packet)
    if isinstance(message, Exception):
        raise message
    return message


class Stages(Versioned):
    """Forks into a sender, which returns, and a receiver, which serves it.

    The sender has up to `window` tensors in flight. With `awaited`, both sides run in an event
    loop, which they must not block while they wait for each other.
    """

    def __init__(
        self, size: int, count: int, window: int = 1, awaited: bool = False, **options: Any
    ) -> None:
        self.size, self.count, self.window, self.awaited = size, count, window, awaited
        ends = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        self.sending = os.fork() != 0
        self._control = ends[self.sending]
        ends[not self.sending].close()
        self.buffers = pages(count, size)
        self.loop = asyncio.new_event_loop()
        if self.sending:
            self.open(**options)
            return
        try:
            self.open(**options)
            self._serve()
        except BaseException as problem:
            traceback.print_exc()
            self.tell(RuntimeError(f"the receiver: {problem!r}"))
        finally:
            os._exit(1)

    def open(self, **options: Any) -> None:
        raise NotImplementedError

    def send_all(self) -> None:
        raise NotImplementedError

    def receive_all(self) -> None:
        raise NotImplementedError

    async def send_all_async(self) -> None:
        raise NotImplementedError

    async def receive_all_async(self) -> None:
        raise NotImplementedError

    def tell(self, message: object) -> None:
        self._control.send(pickle.dumps(message))

    def hear(self) -> Any:
        return _unpack(self._control.recv(1 << 16))

    async def hear_async(self) -> Any:
        return _unpack(await self.loop.sock_recv(self._control, 1 << 16))

    def _run(self) -> None:
        if not self.awaited:
            return self.send_all() if self.sending else self.receive_all()
        self._control.setblocking(False)
        work = self.send_all_async if self.sending else self.receive_all_async
        try:
            self.loop.run_until_complete(work())
        finally:
            self._control.setblocking(True)

    def trial(self, seed: int) -> dict[str, Timing]:
        fill(self.buffers, seed)
        self.tell(seed)
        self.hear()
        timing = timed(self._run, self.count, self.count * self.size)
        self.tell("verify")
        self.hear()
        return {"relay": timing}

    def _serve(self) -> None:
        while True:
            seed = self.hear()
            self.tell("ready")
            self._run()
            self.hear()
            verify(self.buffers, seed)
            self.tell("verified")


class Towpath(Stages):
    package = "towpath"

    def open(self, **options: Any) -> None:
        import towpath

        self.transport = options.get("transport", "shm")
        pool = self.count * self.size / MIB + 1 if self.sending else 1
        self.relay = towpath.create_relay(self.transport, credits=1, slot_size_mb=pool)
        if self.sending and options.get("pooled"):
            self.buffers = [
                np.from_dlpack(self.relay.allocate([self.size], "uint8")) for _ in self.buffers
            ]
        # The peers' addresses are listed beforehand too.
        self.tensors = list(self.buffers)

    def send_all(self) -> None:
        in_flight: collections.deque[Any] = collections.deque()
        for source in self.tensors:
            in_flight.append(put := self.relay.put(source))
            self.tell(put.metadata)
            if len(in_flight) == self.window:
                in_flight.popleft().wait()
        for put in in_flight:
            put.wait()

    def receive_all(self) -> None:
        for destination in self.tensors:
            metadata = self.hear()
            self.relay.get(metadata, destination)
        self._check_transport(metadata)

    async def send_all_async(self) -> None:
        for source in self.tensors:
            put = await self.relay.put_async(source)
            self.tell(put.metadata)
            await put.wait_for_completion()

    async def receive_all_async(self) -> None:
        for destination in self.tensors:
            metadata = await self.hear_async()
            get = await self.relay.get_async(metadata, destination)
            await get.wait_for_completion()
        self._check_transport(metadata)

    def _check_transport(self, metadata: dict[str, Any]) -> None:
        used = self.relay.explain(metadata)["transport"]
        require(used == self.transport, f"it used {used} instead of {self.transport}")
