"""The relay rows: tensors go to a second process one by one, each until its source is free again.

The sender announces each tensor on a Unix socket, which stands for a pipeline's control plane.
"""

import os
import pickle
import socket
import traceback
from typing import Any

import numpy as np

from peer_bench.contests import MIB
from peer_bench.measuring import Versioned, fill, pages, require, timed, verify
from peer_bench.rounds import Timing


class Stages(Versioned):
    """Forks into a sender, which returns, and a receiver, which serves it."""

    def __init__(self, size: int, count: int, **options: Any) -> None:
        self.size, self.count = size, count
        ends = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        self.sending = os.fork() != 0
        self._control = ends[self.sending]
        ends[not self.sending].close()
        self.buffers = pages(count, size)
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

    def tell(self, message: object) -> None:
        self._control.send(pickle.dumps(message))

    def hear(self) -> Any:
        message = pickle.loads(self._control.recv(1 << 16))
        if isinstance(message, Exception):
            raise message
        return message

    def trial(self, seed: int) -> dict[str, Timing]:
        fill(self.buffers, seed)
        self.tell(seed)
        self.hear()
        timing = timed(self.send_all, self.count, self.count * self.size)
        self.tell("verify")
        self.hear()
        return {"relay": timing}

    def _serve(self) -> None:
        while True:
            seed = self.hear()
            self.tell("ready")
            self.receive_all()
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

    def send_all(self) -> None:
        for source in self.buffers:
            put = self.relay.put(source)
            self.tell(put.metadata)
            put.wait()

    def receive_all(self) -> None:
        for destination in self.buffers:
            metadata = self.hear()
            self.relay.get(metadata, destination)
        used = self.relay.explain(metadata)["transport"]
        require(used == self.transport, f"it used {used} instead of {self.transport}")
