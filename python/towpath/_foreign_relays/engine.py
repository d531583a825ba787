import os
import threading
import time
import weakref
from collections.abc import Callable
from typing import Protocol

_LONGEST_SLEEP_SECONDS = 0.05

# A thread that returns from a library while the interpreter exits can abort the process. So the
# exit takes this lock for good. Finalizers run newest first, and so all relays have closed by then.
_polling = threading.RLock()
weakref.finalize(_polling, _polling.acquire)
os.register_at_fork(
    before=_polling.acquire, after_in_parent=_polling.release, after_in_child=_polling.release
)


class Engine(Protocol):
    """What a library must do, as `transports/byte_mover.hpp` describes. Any thread may call it."""

    def register_memory(self, address: int, size: int) -> None: ...

    def describe(self) -> bytes: ...

    def read(self, peer: bytes, remote: int, local: int, size: int) -> None:
        """Returns or raises only when nothing writes to `local` any more."""

    def drop(self, peer: bytes) -> None: ...

    def close(self) -> None:
        """No read is in flight. The registered memory is freed afterwards."""


def poll_until(has_ended: Callable[[], bool]) -> None:
    """Sleeps between polls for a tenth of the time so far, so a read that hangs costs no core."""
    started = time.monotonic()
    while True:
        with _polling:
            if has_ended():
                return
        time.sleep(min((time.monotonic() - started) / 10, _LONGEST_SLEEP_SECONDS))
