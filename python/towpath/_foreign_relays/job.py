import asyncio
import concurrent.futures
import contextlib
import math
import time
from collections.abc import Callable, Coroutine, Iterator
from typing import Any

from towpath._errors import Cancelled, DeadlineExceeded, Error, from_code

DEFAULT_TIMEOUT = 30.0
Milestone = concurrent.futures.Future[None]


def _milestone() -> Milestone:
    future = Milestone()
    # Now a waiter that is cancelled cannot cancel it.
    future.set_running_or_notify_cancel()
    return future


class Job:
    """A put or a get, as a task of the relay's thread. Only that task touches its tensors."""

    def __init__(
        self, loop: asyncio.AbstractEventLoop, what: str, request: bytes, timeout: float | None
    ) -> None:
        self.request = request
        self.admitted, self.ended = _milestone(), _milestone()
        #: Completes its deadline's message.
        self.waiting_for = "its turn"
        self._loop, self._what = loop, what
        self._was_given_timeout = timeout is not None
        self._deadline = time.monotonic() + (DEFAULT_TIMEOUT if timeout is None else timeout)
        self._was_admitted = False
        self._task: asyncio.Task[None] | None = None
        self._timer: asyncio.TimerHandle | None = None
        self._failure: tuple[str, str] | None = None

    # For any thread.

    def cancel(self, why: str = "it was cancelled") -> None:
        self._soon(self.abort, Cancelled(f"the {self._what} has ended, as {why}"))

    def limit(self, timeout: float) -> None:
        """Replaces the default deadline. One that was given can only be shortened."""
        deadline = time.monotonic() + timeout
        self._deadline = min(deadline, self._deadline) if self._was_given_timeout else deadline
        self._was_given_timeout = True
        self._soon(self._set_timer)

    def block(self, milestone: Milestone) -> None:
        with self._ending_if_interrupted():
            milestone.result()
        self._check(milestone)

    async def until(self, milestone: Milestone) -> None:
        if not milestone.done():
            with self._ending_if_interrupted():
                await asyncio.wrap_future(milestone)
        self._check(milestone)

    def _check(self, milestone: Milestone) -> None:
        # A failure after admission is for whoever waits for the end.
        if self._failure and (milestone is self.ended or not self._was_admitted):
            raise from_code(*self._failure)

    @contextlib.contextmanager
    def _ending_if_interrupted(self) -> Iterator[None]:
        try:
            yield
        except BaseException:
            self.cancel()
            self.ended.result()
            raise

    def _soon(self, callback: Callable[..., None], *arguments: object) -> None:
        if not self.ended.done():
            # The loop closes only once all jobs have ended.
            with contextlib.suppress(RuntimeError):
                self._loop.call_soon_threadsafe(callback, *arguments)

    # For the relay's thread.

    def start(self, work: Coroutine[Any, Any, None], on_end: Callable[["Job"], None]) -> None:
        self._task = self._loop.create_task(work)
        self._task.add_done_callback(lambda task: self._end(task, on_end))
        self._set_timer()

    def admit(self) -> None:
        self._was_admitted = True
        self.admitted.set_result(None)

    def is_failing(self) -> bool:
        return self._failure is not None

    def abort(self, error: Error) -> None:
        if self._task and not self._task.done() and not self._failure:
            self._failure = error.code, str(error)
            self._task.cancel()

    def _set_timer(self) -> None:
        if self._timer:
            self._timer.cancel()
        if self._task and self._deadline != math.inf:
            self._timer = self._loop.call_at(self._deadline, self._expire)

    def _expire(self) -> None:
        self.abort(DeadlineExceeded(f"the {self._what} timed out waiting for {self.waiting_for}"))

    def _end(self, task: asyncio.Task[None], on_end: Callable[["Job"], None]) -> None:
        self._task = None
        self._set_timer()
        if not task.cancelled():
            # It may have succeeded just before an abort.
            problem = task.exception()
            self._failure = None
            if isinstance(problem, Error):
                self._failure = problem.code, str(problem)
            elif problem:
                self._failure = Error.code, f"the {self._what} failed: {problem!r}"
        on_end(self)
        self.ended.set_result(None)
        if not self.admitted.done():
            self.admitted.set_result(None)
