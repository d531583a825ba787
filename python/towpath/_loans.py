"""Keeps tensors on a GPU allocated while a receiver has their memory open, after their put.

A caching allocator gives unused blocks back to the driver whenever it likes, and CUDA leaves it
undefined what that does to a process that has them open.
"""

import itertools
import os
import select
import threading

from towpath import _native
from towpath._errors import from_code


class _Keeper:
    def __init__(self) -> None:
        self.returned = _native.Notifier()
        self.tensors: dict[int, object] = {}
        self._releasing = threading.RLock()
        events = select.poll()
        events.register(self.returned.fileno(), select.POLLIN)
        # Without a thread, the memory would stay allocated until the program next used a relay.
        try:
            threading.Thread(
                target=self._run, args=(events,), name="towpath-loans", daemon=True
            ).start()
        except RuntimeError as problem:
            raise from_code("overloaded", f"cannot start a thread: {problem}") from None

    def release(self) -> None:
        with self._releasing:
            for token in self.returned.take():
                del self.tensors[token]
        # The tensors of an ended put are also held until a relay is next used.
        _native.drop_ended()

    def _run(self, events: "select.poll") -> None:
        while events.poll():
            self.release()


# By process. A forked child leaves its parent's tensors alone, since it cannot use their GPU.
_keepers: dict[int, _Keeper] = {}
_tokens = itertools.count()


def keep(tensors: object) -> _native.Claim:
    """Holds `tensors` until the claim, or the put that has taken it over, lets go."""
    process = os.getpid()
    keeper = _keepers.get(process) or _keepers.setdefault(process, _Keeper())
    token = next(_tokens)
    keeper.tensors[token] = tensors
    return keeper.returned.claim(token)


def release() -> None:
    """Drops now what the thread would drop in a moment."""
    if keeper := _keepers.get(os.getpid()):
        keeper.release()
