"""A connection that is left alone while its node fails, and comes back by itself."""

import math
import threading
import time
from collections.abc import Callable

from towpath._block_threads import starting
from towpath._errors import Error
from towpath.vllm._client import Client, Connection
from towpath.vllm._log import log
from towpath.vllm._stats import Recorder

_RETRY_SECONDS = 0.5


class Link:
    """Only the first request waits for a frozen node. Then a thread asks until it answers."""

    def __init__(self, connect: Callable[[], Client], timeout: float, stats: Recorder) -> None:
        self._connect, self._timeout, self._stats = connect, timeout, stats
        self._client: Client | None = None
        self._closed = threading.Event()
        # The scheduler and the thread of the KV events may both find that the node has failed.
        self._failing = threading.Lock()
        self._dialing: threading.Thread | None = None
        self._works = False
        self._first_try_until = 0.0
        #: When to try again to start the thread that dials, after that has failed.
        self._redial_at = math.inf
        #: The last one that worked.
        self.connection: Connection | None = None

    def open(self) -> None:
        """Raises for a bad setting, but not for a node that is away."""
        try:
            self._client = self._connect()
        except Error as problem:
            if isinstance(problem, ValueError):
                raise
            self._dial(problem)
        else:
            self._works = True
            self.note_connection()

    def open_in_background(self) -> None:
        self._first_try_until = time.monotonic() + self._timeout
        self._dial(None)

    @property
    def is_opening(self) -> bool:
        return not self._works and time.monotonic() < self._first_try_until

    @property
    def client(self) -> Client | None:
        """None while the node is failing."""
        if not self._works and time.monotonic() >= self._redial_at:
            with self._failing:
                if time.monotonic() >= self._redial_at:
                    self._start_dialing(reported=True)
        return self._client if self._works else None

    def on_failure(self, problem: Error) -> None:
        with self._failing:
            if self._works:
                self._works = False
                self._dial(problem)

    def note_connection(self) -> None:
        """The client moves between its nodes by itself, so this looks where it is now."""
        now = self._client and self._client.connection()
        before, self.connection = self.connection, now or self.connection
        if not (before and now) or (now.address, now.transport) == before[:2]:
            return
        self._stats.count("failovers")
        log.warning(
            "Towpath has moved from node %s over %s to node %s over %s, which is now the first of "
            "its nodes that answers",
            *before[:2],
            *now[:2],
        )

    def close(self) -> None:
        self._closed.set()
        self._redial_at = math.inf
        if self._dialing is not None:
            self._dialing.join()
        self._works = False
        if self._client is not None:
            self._client.close()

    def _dial(self, problem: Error | None) -> None:
        if problem is not None:
            self._report(problem)
        self._start_dialing(reported=problem is not None)

    def _start_dialing(self, *, reported: bool) -> None:
        thread = threading.Thread(
            target=self._keep_trying, args=[reported], name="towpath", daemon=True
        )
        self._redial_at = math.inf
        try:
            with starting(thread.name):
                thread.start()
        except Error as problem:
            self._redial_at = time.monotonic() + _RETRY_SECONDS
            self._stats.warn_once("Towpath cannot reconnect yet", str(problem))
            if not reported:
                self._report(problem)
        else:
            self._dialing = thread

    def _report(self, problem: Exception) -> None:
        self._first_try_until = 0.0
        self._stats.count("outages")
        log.warning("Going on without Towpath until its node answers: %s", problem)

    def _keep_trying(self, reported: bool) -> None:
        while not self._closed.is_set():
            try:
                self._client = self._client or self._connect()
                self._client.ping(self._timeout)
                self.note_connection()
            # If this thread ended, the engine would go without the cache for good.
            except Exception as problem:
                if not reported:
                    self._report(problem)
                reported = True
                self._closed.wait(_RETRY_SECONDS)
                continue
            if reported and self.connection:
                log.info("Towpath's node %s answers again, over %s", *self.connection[:2])
            self._first_try_until, self._works = 0.0, True
            return
