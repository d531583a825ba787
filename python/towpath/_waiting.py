"""Waiting for native calls, from threads and from asyncio."""

import asyncio
import contextlib
import itertools
import os
import threading
import weakref
from collections.abc import Iterator
from typing import Any

from towpath import _native
from towpath._errors import StaleHandle

# How long Ctrl-C can go unnoticed.
SLICE_SECONDS = 0.05


def _end(call: _native.Call) -> None:
    # A forked child that drops its parent's coroutine has nothing to end.
    with contextlib.suppress(StaleHandle):
        call.cancel()
        while not call.wait(True, SLICE_SECONDS):
            pass


@contextlib.contextmanager
def ending_if_interrupted(call: _native.Call) -> Iterator[None]:
    """Ctrl-C and a cancelled task end the call too, so its tensors are the caller's again."""
    try:
        yield
    except BaseException:
        _end(call)
        raise


def block(call: _native.Call, *, ended: bool = True) -> None:
    """Returns when the call has ended, or else has been admitted. Raises its error."""
    # Not `ending_if_interrupted`, which would cost a small transfer several microseconds.
    try:
        while not call.wait(ended, SLICE_SECONDS):
            pass
    except BaseException:
        _end(call)
        raise
    call.check()


class _LoopWaker:
    """Wakes one event loop's futures, through one descriptor."""

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self.notifier = _native.Notifier()
        self.futures: weakref.WeakValueDictionary[int, asyncio.Future[None]] = (
            weakref.WeakValueDictionary()
        )
        loop.add_reader(self.notifier.fileno(), self._wake)

    def _wake(self) -> None:
        for token in self.notifier.take():
            future = self.futures.pop(token, None)
            if future is not None and not future.done():
                future.set_result(None)


# A loop owns its waker, through the reader, so both go when the loop is closed.
_wakers: weakref.WeakValueDictionary[asyncio.AbstractEventLoop, _LoopWaker] = (
    weakref.WeakValueDictionary()
)
_tokens = itertools.count()
os.register_at_fork(after_in_child=_wakers.clear)


async def until(call: _native.Call, *, ended: bool = True) -> None:
    """As `block`, for a coroutine."""
    if not call.reached(ended):
        # Setting up can fail too, as when no descriptor is left for the waker.
        with ending_if_interrupted(call):
            loop = asyncio.get_running_loop()
            waker = _wakers.get(loop) or _wakers.setdefault(loop, _LoopWaker(loop))
            token = next(_tokens)
            future = waker.futures[token] = loop.create_future()
            call.notify(ended, waker.notifier, token)
            await future
    call.check()


#: A call, its tensors, and whatever else must last as long, by a token.
HeldCalls = dict[int, tuple[_native.Call, Any, object]]


class InFlight:
    """Keeps calls and their tensors alive until they have ended, whether or not anyone waits."""

    def __init__(self, calls: HeldCalls | None = None) -> None:
        self._ended = _native.Notifier()
        self._lock = threading.RLock()
        self._calls = {} if calls is None else calls

    def add(
        self, call: _native.Call, tensors: object, hold: object = None, token: int | None = None
    ) -> _native.Call:
        token = next(_tokens) if token is None else token
        with self._lock:
            self._calls[token] = (call, tensors, hold)
        call.notify(True, self._ended, token)
        self.prune()
        return call

    def prune(self) -> None:
        with self._lock:
            for token in self._ended.take():
                del self._calls[token]
