"""A connection to a node that may be away, and calls that run on it side by side."""

import collections
import contextlib
import logging
import threading
import time
from collections.abc import Callable, Generator, Iterable, Iterator
from typing import Any

from towpath import _native, _waiting
from towpath._block_bypasses import Bypass, Bypasses
from towpath._errors import Error, from_code
from towpath._kv_cache import KVCache
from towpath.backends import _submit

# Starts a call, and returns it with a function that gives its result once it has ended.
Start = Callable[[], tuple[_native.Call, Callable[[], Any]]]

_LONGEST_PAUSE_SECONDS = 10.0
_CALLS_IN_FLIGHT = 64

_log = logging.getLogger("towpath")


def counted(call: _native.Call) -> tuple[_native.Call, Callable[[], int]]:
    return call, call.count


def _results(starts: Iterable[Start]) -> Generator[Any, None, None]:
    calls: collections.deque[tuple[_native.Call, Callable[[], Any]]] = collections.deque()

    def finish_oldest() -> Any:
        _waiting.block(calls[0][0])
        return calls.popleft()[1]()

    try:
        for start in starts:
            calls.append(_submit(start))
            if len(calls) == _CALLS_IN_FLIGHT:
                yield finish_oldest()
        while calls:
            yield finish_oldest()
    finally:
        for index in range(len(calls)):
            calls[index][0].cancel()
        # A pin that nobody took ends with its call, so no traceback may keep the calls alive.
        while calls:
            with contextlib.suppress(Error):
                _waiting.block(calls.popleft()[0])


def side_by_side(starts: Iterable[Start]) -> contextlib.closing[Generator[Any, None, None]]:
    """Gives the calls' results in order. After the `with` block, none of them touches memory."""
    return contextlib.closing(_results(starts))


def result_of(start: Start) -> Any:
    with side_by_side([start]) as results:
        return next(results)


class BlockLink:
    """Connects when it can, and turns a node's failures into one warning.

    The constructor raises for bad settings, and for any failure unless `may_be_away`.
    """

    def __init__(
        self, connect: Callable[[], KVCache], bypasses: Bypasses, *, may_be_away: bool
    ) -> None:
        self._connect, self._bypasses = connect, bypasses
        self._opening = threading.Lock()
        self._cache: KVCache | None = None
        self._closed = False
        self._paused_until = 0.0
        self._problem_code: str | None = None
        #: Why the latest call failed, or None if it worked.
        self.problem: str | None = None
        began = time.monotonic()
        try:
            self._cache = connect()
        except Error as problem:
            if not may_be_away or not isinstance(problem, ConnectionError | TimeoutError):
                raise
            self._note(problem, began)

    @contextlib.contextmanager
    def attempt(self, *, even_if_paused: bool = False) -> Iterator[_native.Cache | None]:
        """Gives the cache unless the node is away, and turns a failure into a warning."""
        began = time.monotonic()
        paused = began < self._paused_until
        cache = None if self._closed or (paused and not even_if_paused) else self._connected(began)
        if cache is None:
            self._bypasses.note("closed" if self._closed else "node_away")
        try:
            yield cache
        except Bypass as bypass:
            self._bypasses.note(bypass.reason, bypass.why)
        except Error as problem:
            self._bypasses.note("failed")
            self._note(problem, began)
        except MemoryError:
            self._bypasses.note("failed")
            self._note(from_code("out_of_memory", "this process is out of memory"), began)
        else:
            if cache and self.problem and time.monotonic() >= self._paused_until:
                self.problem = self._problem_code = None
                _log.warning("Towpath's cache works again")

    def close(self) -> None:
        with self._opening:
            self._closed = True
            if self._cache is not None:
                self._cache.close()

    def _connected(self, began: float) -> _native.Cache | None:
        # Once connected, a cache reconnects by itself.
        if self._cache is None and self._opening.acquire(blocking=False):
            try:
                if self._cache is None and not self._closed:
                    self._cache = self._connect()
            except Error as problem:
                self._note(problem, began)
            finally:
                self._opening.release()
        return self._cache._native if self._cache else None

    def _note(self, problem: Error, began: float) -> None:
        # A node that hangs costs each call its whole timeout, so it is left alone for a while.
        now = time.monotonic()
        self._paused_until = now + min(5 * (now - began), _LONGEST_PAUSE_SECONDS)
        if problem.code != self._problem_code and not self._closed:
            _log.warning("Towpath's cache fails, which counts as a miss: %s", problem)
        self._problem_code, self.problem = problem.code, str(problem)
