"""Waiting for native calls, from threads and from asyncio."""

import asyncio
import contextlib
import itertools
import os
import weakref
from collections.abc import Iterator

from towpath import _native

# A forked child lets go of what its parent has in flight.
os.register_at_fork(after_in_child=_native.drop_ended)


def checkpoint() -> None:
    """A native wait calls this now and then, since Python raises what is pending on any call."""


@contextlib.contextmanager
def ending_if_interrupted(call: _native.Call) -> Iterator[None]:
    """Ctrl-C and a cancelled task end the call too, so its tensors are the caller's again."""
    try:
        yield
    except BaseException:
        call.end()
        raise


def block(call: _native.Call) -> None:
    """Returns when the call has ended. Raises its error."""
    call.block()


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


async def _sleep(call: _native.Call, ended: bool) -> None:
    loop = asyncio.get_running_loop()
    waker = _wakers.get(loop) or _wakers.setdefault(loop, _LoopWaker(loop))
    token = next(_tokens)
    future = waker.futures[token] = loop.create_future()
    call.notify(ended, waker.notifier, token)
    await future


async def until(call: _native.Call, *, ended: bool = True) -> None:
    """Returns when the call has ended, or else has been admitted. Raises its error."""
    # Setting up can fail too, as when no descriptor is left for the waker. This is not
    # `ending_if_interrupted`, which would cost a small transfer several microseconds.
    try:
        if not call.linger(ended):
            # Being woken is costly, and what the call waits for may be on this very loop.
            await asyncio.sleep(0)
            if not call.linger(ended):
                await _sleep(call, ended)
    except BaseException:
        call.end()
        raise
    call.check()
