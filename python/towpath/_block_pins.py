"""Engines pin and unpin single keys, but a node's lease covers a run of them."""

import contextlib
import threading
import time
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from towpath import _native
from towpath._errors import Error

Key = str | bytes


@dataclass(eq=False, slots=True)
class Pin:
    lease: _native.Lease
    keys: list[Key]
    #: Whether it got all the blocks that it asked for. A load from it needs room for all of those.
    is_whole: bool
    taken_at: float
    #: One for each of its keys that is still pinned, and one for each load that uses it.
    claims: int


class Pins:
    """Counts pins by tenant and key. A lease goes back once none of its keys is pinned.

    A key has one claim for each time that it was pinned, each on a lease that covers it. Unpinning
    drops the oldest, so that a prefix in constant use keeps no old lease alive.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._claims: dict[tuple[str, Key], list[Pin]] = {}

    def __len__(self) -> int:
        return len(self._claims)

    def add(self, tenant: str, keys: list[Key], lease: _native.Lease, is_whole: bool) -> None:
        pin = Pin(lease, keys, is_whole, time.monotonic(), len(keys) + 1)
        with self._lock:
            for key in keys:
                self._claims.setdefault((tenant, key), []).append(pin)
        self.give_back([pin])

    def has(self, tenant: str, key: Key) -> bool:
        return (tenant, key) in self._claims

    def drop(self, tenant: str, keys: Iterable[Key]) -> list[Key]:
        """Takes one pin off each key, and returns the keys that had none."""
        dropped, unknown = [], []
        with self._lock:
            for key in keys:
                if claims := self._claims.get((tenant, key)):
                    dropped.append(claims.pop(0))
                    if not claims:
                        del self._claims[tenant, key]
                else:
                    unknown.append(key)
        self.give_back(dropped)
        return unknown

    def drop_older(self, seconds: float) -> int:
        """Drops the pins that were taken longer ago than that, and returns how many."""
        oldest, dropped = time.monotonic() - seconds, []
        with self._lock:
            for name, claims in list(self._claims.items()):
                while claims and claims[0].taken_at < oldest:
                    dropped.append(claims.pop(0))
                if not claims:
                    del self._claims[name]
        self.give_back(dropped)
        return len(dropped)

    def borrow(self, tenant: str, keys: list[Key]) -> Pin | None:
        """A pin of exactly these keys, whose lease lasts until `give_back`."""
        with self._lock:
            for pin in reversed(self._claims.get((tenant, keys[0]), ())):
                if pin.is_whole and pin.keys == keys:
                    pin.claims += 1
                    return pin
        return None

    def give_back(self, pins: Sequence[Pin]) -> None:
        unused = []
        with self._lock:
            for pin in pins:
                pin.claims -= 1
                if not pin.claims:
                    unused.append(pin)
        for pin in unused:
            # A lease that cannot be released has already ended with its node or its cache.
            with contextlib.suppress(Error):
                pin.lease.release()
