import contextlib
import contextvars
from collections.abc import Iterator

from towpath import _arguments

current: contextvars.ContextVar[bytes] = contextvars.ContextVar("towpath.request_id", default=b"")


@contextlib.contextmanager
def request_id(name: str) -> Iterator[None]:
    """Names the KV and expert calls of this thread or task in the logs of every node they reach."""
    token = current.set(_arguments.raw("the name of a request id", name))
    try:
        yield
    finally:
        current.reset(token)
