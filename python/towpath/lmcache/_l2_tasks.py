"""Background tasks of one kind, whose ends LMCache learns of through a descriptor."""

import itertools
import logging
import os
from collections.abc import Callable
from typing import Any

from towpath._block_threads import started_pool
from towpath._errors import Cancelled, from_code

_log = logging.getLogger("towpath")


class Tasks:
    """Each kind has threads of its own, so that stores which wait for room hold up no load."""

    def __init__(self, kind: str, threads: int) -> None:
        self._kind = kind
        self._threads = started_pool(threads, f"towpath-{kind}")
        try:
            self.descriptor = os.eventfd(0, os.EFD_NONBLOCK | os.EFD_CLOEXEC)
        except OSError as problem:
            self._threads.shutdown()
            raise from_code("io", f"cannot open a descriptor for {kind} tasks: {problem}") from None
        self._numbers = itertools.count()
        self._results: dict[int, Any] = {}
        self._latest_error = ""

    def submit(self, work: Callable[[], Any], failure: Any) -> int:
        """The task's result is `failure` if it raises, since LMCache would wait for ever."""
        number = next(self._numbers)
        self._threads.submit(self._run, number, work, failure)
        return number

    def take(self, number: int) -> Any:
        return self._results.pop(number, None)

    def take_all(self) -> dict[int, Any]:
        return {number: self._results.pop(number) for number in list(self._results)}

    def close(self) -> None:
        self._threads.shutdown()
        os.close(self.descriptor)

    def _run(self, number: int, work: Callable[[], Any], result: Any) -> None:
        try:
            result = work()
        except Exception as problem:
            if str(problem) != self._latest_error and not isinstance(problem, Cancelled):
                _log.exception("A %s task of Towpath's L2 adapter failed", self._kind)
            self._latest_error = str(problem)
        self._results[number] = result
        os.eventfd_write(self.descriptor, 1)
