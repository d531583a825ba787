"""Threads that all exist before an engine depends on them."""

import contextlib
import threading
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor

from towpath._errors import from_code


@contextlib.contextmanager
def starting(name: str) -> Iterator[None]:
    """Names the error of a thread that cannot start."""
    try:
        yield
    except RuntimeError as problem:
        raise from_code(
            "overloaded",
            f"cannot start the thread {name}: {problem}; raise the limit on processes and threads",
        ) from None


def started_pool(threads: int, name: str) -> ThreadPoolExecutor:
    """A pool usually starts its threads as work arrives. If that fails, `submit` raises in the
    engine, and the work still runs later, on memory that the engine has taken back."""
    pool, all_started = ThreadPoolExecutor(threads, name), threading.Event()
    try:
        with starting(name):
            for _ in range(threads):
                pool.submit(all_started.wait)
    except BaseException:
        all_started.set()
        pool.shutdown()
        raise
    all_started.set()
    return pool
