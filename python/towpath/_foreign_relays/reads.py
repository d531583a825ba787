"""The engine's reads, into buffers that are no user's."""

import asyncio
import collections
import contextlib
import threading
import time
from collections.abc import Callable
from typing import Any

from towpath._errors import Error, PeerLost
from towpath._foreign_relays.engine import Engine

BUFFERS, BUFFER_BYTES = 16, 4 << 20
# So that a sender that hangs cannot take them all.
BUFFERS_A_SENDER = 4


class Reads:
    """A read cannot be cancelled, so its buffer is quarantined until it ends."""

    def __init__(self, kind: str, engine: Engine, memory: Any) -> None:
        self.quarantined = 0
        self._kind, self._engine = kind, engine
        self._free = list(memory.reshape(BUFFERS, BUFFER_BYTES))
        self._held: collections.Counter[str] = collections.Counter()
        self._returned = asyncio.Event()
        self._gone: set[str] = set()
        self._threads: list[threading.Thread] = []

    async def read(self, card: str, remote: int, size: int, use: Callable[[Any], None]) -> None:
        """Calls `use` with the bytes, unless it is cancelled first."""
        while not self._free or self._held[card] >= BUFFERS_A_SENDER:
            self._returned.clear()
            await self._returned.wait()
        buffer = self._free.pop()
        self._held[card] += 1
        self._gone.discard(card)
        loop = asyncio.get_running_loop()
        outcome: asyncio.Future[str] = loop.create_future()

        def abandoned(_: object) -> None:
            self.quarantined -= BUFFER_BYTES
            self._give_back(card, buffer)

        def run() -> None:
            problem = self._read_blocking(card, remote, buffer.ctypes.data, size)
            with contextlib.suppress(RuntimeError):
                loop.call_soon_threadsafe(outcome.set_result, problem)

        thread = threading.Thread(target=run, name=f"towpath-{self._kind}-read", daemon=True)
        try:
            thread.start()
        except RuntimeError as problem:
            self._give_back(card, buffer)
            raise Error(f"cannot start a read: {problem}") from None
        self._threads = [thread, *(each for each in self._threads if each.is_alive())]
        try:
            if problem_text := await asyncio.shield(outcome):
                raise PeerLost(f"{self._kind} could not read from the sender: {problem_text}")
            use(buffer)
        finally:
            if outcome.done():
                self._give_back(card, buffer)
            else:
                self.quarantined += BUFFER_BYTES
                outcome.add_done_callback(abandoned)

    def _read_blocking(self, card: str, remote: int, local: int, size: int) -> str:
        started = time.monotonic()
        try:
            has_ended = self._engine.start_read(card, remote, local, size)
            while not has_ended():
                time.sleep(min((time.monotonic() - started) / 10, 0.05))
        except Exception as problem:
            return str(problem) or type(problem).__name__
        return ""

    def _give_back(self, card: str, buffer: Any) -> None:
        self._free.append(buffer)
        self._returned.set()
        self._held[card] -= 1
        if not self._held[card]:
            del self._held[card]
            if card in self._gone:
                self.forget(card)

    def forget(self, card: str) -> None:
        """Now, or when the reads from that sender have ended."""
        if card in self._held:
            self._gone.add(card)
        else:
            self._gone.discard(card)
            self._engine.forget(card)

    def close(self) -> None:
        """Blocks until all reads have ended."""
        for thread in self._threads:
            thread.join()
        self._engine.close()
