"""How an adapter says that it went without the cache."""

import collections
import logging
import threading

_log = logging.getLogger("towpath")


class Bypass(Exception):
    """A key cannot be made, because something that shapes the bytes is not known."""

    def __init__(self, reason: str, why: str) -> None:
        super().__init__(reason, why)
        self.reason, self.why = reason, why


class Bypasses:
    """Logs each reason once, and counts every call that it affects. Thread-safe."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._counts: collections.Counter[str] = collections.Counter()

    def note(self, reason: str, why: str | None = None) -> None:
        """Without `why`, the caller has logged the cause."""
        with self._lock:
            is_first = reason not in self._counts
            self._counts[reason] += 1
        if is_first and why:
            _log.warning("Towpath's cache is bypassed (%s): %s", reason, why)

    def counts(self) -> dict[str, int]:
        with self._lock:
            return dict(self._counts)

    def log_totals(self) -> None:
        if counts := self.counts():
            listed = ", ".join(f"{count} for {reason}" for reason, count in counts.items())
            _log.warning("Calls that went without Towpath's cache: %s", listed)
