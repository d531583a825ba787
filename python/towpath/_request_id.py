import contextlib
import contextvars
from collections.abc import Iterator

from towpath import _arguments

_name: contextvars.ContextVar[bytes] = contextvars.ContextVar("towpath.request_id", default=b"")
#: The bindings call this.
current = _name.get


@contextlib.contextmanager
def request_id(name: str) -> Iterator[None]:
    """Names the KV and expert calls of this thread or task in the logs of every node they reach."""
    token = _name.set(_arguments.raw("the name of a request id", name))
    try:
        yield
    finally:
        _name.reset(token)
