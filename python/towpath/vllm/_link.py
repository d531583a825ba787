"""A connection that is left alone while its node fails, and comes back by itself."""

import threading
from collections.abc import Callable
from typing import Generic, TypeVar

from vllm.logger import init_logger

from towpath._errors import Error
from towpath._kv_cache import KVCache

# Under vLLM's name, so that it goes where the engine's log goes.
log = init_logger("vllm.towpath")

_RETRY_SECONDS = 0.5

Cache = TypeVar("Cache", bound=KVCache)


class Link(Generic[Cache]):
    """Only the first request waits for a frozen node. Then a thread asks until it answers."""

    def __init__(self, connect: Callable[[], Cache], timeout: float) -> None:
        self._connect, self._timeout = connect, timeout
        self._cache: Cache | None = None
        self._closed = threading.Event()
        self._recovery: threading.Thread | None = None
        try:
            self._cache = connect()
        except Error as problem:
            if isinstance(problem, ValueError):
                raise
            self.on_failure(problem)

    @property
    def cache(self) -> Cache | None:
        """None while the node is failing."""
        failing = self._recovery is not None and self._recovery.is_alive()
        return None if failing or self._closed.is_set() else self._cache

    def on_failure(self, problem: Error) -> None:
        if not self._closed.is_set() and not (self._recovery and self._recovery.is_alive()):
            log.warning("Going on without Towpath until its node answers: %s", problem)
            self._recovery = threading.Thread(target=self._recover, name="towpath", daemon=True)
            self._recovery.start()

    def close(self) -> None:
        self._closed.set()
        if self._recovery is not None:
            self._recovery.join()
        if self._cache is not None:
            self._cache.close()

    def _recover(self) -> None:
        while not self._closed.is_set():
            try:
                self._cache = self._cache or self._connect()
                self._cache.lookup([0] * self._cache.block_tokens, timeout=self._timeout)
            except Error:
                self._closed.wait(_RETRY_SECONDS)
            else:
                log.info("Towpath's node answers again")
                return
