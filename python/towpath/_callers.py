"""Reaches the parts of an engine that it hands to no adapter, and that have no hook."""

import functools
import inspect
from collections.abc import Callable
from typing import Any


def callers_local(name: str, accepts: Callable[[Any], bool]) -> Any:
    """The nearest caller's variable of this name that is accepted, or None."""
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        if name in frame.f_code.co_varnames + frame.f_code.co_cellvars:
            found = frame.f_locals.get(name)
            if found is not None and accepts(found):
                return found
    return None


def calling(kind: type) -> Any:
    """The nearest caller of this type, or None."""
    return callers_local("self", lambda caller: isinstance(caller, kind))


def wrap_before(owner: Any, method: str, action: Callable[..., None]) -> None:
    """Has `action` run first, with the same arguments, whenever the method is called."""
    original = getattr(owner, method)

    @functools.wraps(original)
    def wrapped(*arguments: Any, **options: Any) -> Any:
        action(*arguments, **options)
        return original(*arguments, **options)

    setattr(owner, method, wrapped)


def wrap_after(owner: Any, method: str, action: Callable[..., None]) -> None:
    """Has `action` run with the same arguments, whenever the method has returned."""
    original = getattr(owner, method)

    @functools.wraps(original)
    def wrapped(*arguments: Any, **options: Any) -> Any:
        result = original(*arguments, **options)
        action(*arguments, **options)
        return result

    setattr(owner, method, wrapped)
