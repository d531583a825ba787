"""The registry of relay types, transports, tiers, eviction policies and kernels."""

import contextlib
import contextvars
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

from towpath import _arguments, _foreign_relays, _gpu_probe, _native, _request_id

__all__ = [
    "Backend",
    "constraints",
    "disable",
    "enable",
    "list_backends",
    "load_plugin",
    "mark_unavailable",
    "select",
    "set_priority",
    "use",
]

# Listing the backends probes each, which is too slow for every `use`.
_KINDS = ("copy", "experts", "policy", "relay", "tier", "transport")
_T = TypeVar("_T")
_overrides: contextvars.ContextVar[Mapping[str, str] | None] = contextvars.ContextVar(
    "towpath.backends", default=None
)
#: The bindings call this.
_current_overrides = _overrides.get


class Backend(NamedTuple):
    kind: str
    name: str
    available: bool
    reason: str
    priority: int
    capabilities: list[str]
    operations: list[str]


def list_backends(kind: str | None = None) -> list[Backend]:
    """By kind, and then in order of priority. It does not start CUDA in this process."""
    kind = None if kind is None else _arguments.text("kind", kind)
    _foreign_relays.register()
    listed = _list(kind, probe_gpus=False)
    unprobed = [(each.kind, each.name) for each in listed if each.reason == _native.GPU_NOT_PROBED]
    if not unprobed:
        return listed
    if not _gpu_probe.would_start_cuda():
        return _list(kind, probe_gpus=True)
    reasons = dict(zip(unprobed, _gpu_probe.reasons(unprobed), strict=True))
    for at, each in enumerate(listed):
        if (reason := reasons.get((each.kind, each.name))) is not None:
            listed[at] = each._replace(available=not reason, reason=reason)
    return listed


def _list(kind: str | None, *, probe_gpus: bool) -> list[Backend]:
    return [Backend(*row) for row in _native.list_backends(probe_gpus) if kind in (None, row[0])]


def load_plugin(path: str | os.PathLike[str]) -> None:
    """Adds the transports and tiers of a shared library to this process, for good."""
    _native.load_plugin(_arguments.path("path", path))


def enable(kind: str, name: str) -> None:
    _foreign_relays.register()
    _native.set_enabled(*_named(kind, name), True)


def disable(kind: str, name: str) -> None:
    _foreign_relays.register()
    _native.set_enabled(*_named(kind, name), False)


def mark_unavailable(kind: str, name: str, reason: str) -> None:
    """An empty reason makes it available again."""
    _foreign_relays.register()
    if not isinstance(reason, str):
        raise _arguments.refusal("reason", "text", reason)
    # It is often an exception's message, with line breaks and whatever else.
    _native.set_unavailable(*_named(kind, name), reason.encode(errors="replace").decode())


def set_priority(kind: str, names: Sequence[str]) -> None:
    """Puts `names` ahead of the other backends of `kind`, in this order."""
    _foreign_relays.register()
    listed = _arguments.items("names", names, "a list of names")
    _native.set_priority(
        _arguments.text("kind", kind), [_arguments.text("names", each) for each in listed]
    )


def constraints(kind: str, name: str, operation: str) -> dict[str, Any]:
    _foreign_relays.register()
    return _native.constraints(*_named(kind, name), _arguments.text("operation", operation))


def select(kind: str, operation: str, *, name: str = "", **tensors: Any) -> str:
    """The backend that would serve a call, which is not made. With `name`, validates that one."""
    asked = *_named(kind, name), _arguments.text("operation", operation)
    views = {
        _arguments.text("a tensor's name", key): _arguments.tensor(value, writable=False, name=key)
        for key, value in tensors.items()
    }
    _foreign_relays.register()
    return _submit(lambda: _native.select_backend(*asked, views, False))


@contextlib.contextmanager
def use(kind: str, name: str) -> Iterator[None]:
    """Asks for a backend in this thread or task. If it cannot serve, calls fail."""
    kind, name = _named(kind, name)
    if kind not in _KINDS:
        kinds = [*_KINDS, *(each.kind for each in _list(None, probe_gpus=False))]
        _arguments.warn_if_unknown("no backend has the kind", kind, kinds)
    token = _overrides.set({**(_overrides.get() or {}), kind: name})
    try:
        yield
    finally:
        _overrides.reset(token)


def _named(kind: Any, name: Any) -> tuple[str, str]:
    return _arguments.text("kind", kind), _arguments.text("name", name)


def _submit(work: Callable[[], _T]) -> _T:
    if _overrides.get() or _request_id.current():
        return _native.in_caller_context(work)
    return work()
