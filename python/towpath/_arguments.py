"""Turns what users pass into what the native module takes, or says what is wrong with it.

Every public argument goes through one of these, before anything else looks at it. They raise only
`InvalidArgument`, with the name that they are given. For the frequent calls, the bindings take
the plainest good values as they are, and call these for all others.
"""

import contextlib
import itertools
import numbers
import operator
import os
import reprlib
import sys
import warnings
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from towpath import _native, _tensors
from towpath._errors import Error, InvalidArgument

_YES, _NO = ("true", "yes", "on", "1"), ("false", "no", "off", "0", "")
_MAX_SETTING_DEPTH = 16
_brief = reprlib.Repr()
_brief.maxstring = _brief.maxother = 200


def refusal(name: str, wanted: str, value: Any) -> InvalidArgument:
    try:
        shown = _brief.repr(value)
    except Exception:
        # Python refuses to print an integer of thousands of digits.
        shown = f"this {type(value).__name__}"
    return InvalidArgument(f"{name} must be {wanted}, not {shown}")


def warn(message: str) -> None:
    """Says that an argument has no effect, at the line that passed it."""
    frame, level = sys._getframe(), 1
    while frame.f_back and frame.f_globals.get("__name__", "").startswith("towpath."):
        frame, level = frame.f_back, level + 1
    # That is what printing raises if the program has closed `sys.stderr`.
    with contextlib.suppress(ValueError):
        warnings.warn(message, stacklevel=level)


def warn_if_unknown(what: str, name: str, known: Iterable[str]) -> None:
    if name not in (names := sorted(set(known))):
        import difflib

        close = difflib.get_close_matches(name.lower(), names, 1)
        hint = f"did you mean {close[0]!r}?" if close else f"known: {', '.join(names)}"
        warn(f"{what} {name!r}, so it is ignored; {hint}")


def tensor(value: Any, *, writable: bool, name: str = "tensor") -> _native.Tensor:
    return _native.tensor_from(name, value, writable)


def unusual_tensor(name: str, value: Any, writable: bool) -> _native.Tensor:
    try:
        return _tensors.importer_for(value.__class__)(value, writable)
    except Exception as problem:
        if isinstance(problem, Error) and not isinstance(problem, InvalidArgument):
            raise
        raise InvalidArgument(f"{name}: {problem}") from None


def tensors(value: Any, *, writable: bool, name: str = "tensor") -> list[_native.Tensor]:
    if isinstance(value, (list, tuple)):
        return [tensor(each, writable=writable, name=name) for each in value]
    return [tensor(value, writable=writable, name=name)]


def dtype(value: Any) -> str:
    """The name of a dtype, given as a name or as NumPy's or torch's."""
    name = label("dtype", getattr(value, "__name__", value)).removeprefix("torch.")
    _native.dtype_size(text("dtype", name))
    return name


def whole(name: str, value: Any, least: int = 0, most: int = 2**31 - 1) -> int:
    try:
        number = operator.index(value)
    except Exception:
        raise refusal(name, "an integer", value) from None
    if not least <= number <= most:
        raise refusal(name, f"from {least} to {most}", number)
    return number


def amount(name: str, value: Any) -> float:
    try:
        # `float` would also read text.
        if value >= 0:
            return float(value)
    except OverflowError:
        raise refusal(name, "a number that a float can hold", value) from None
    except Exception:
        pass
    raise refusal(name, "a number that is not negative", value)


def flag(name: str, value: Any) -> bool:
    """Text is read, since "false" from a file or the environment is true to Python."""
    if value is True or value is False or value is None:
        return bool(value)
    if isinstance(value, str):
        if value.lower() in _YES + _NO:
            return value.lower() in _YES
    elif hasattr(value, "__float__"):
        with contextlib.suppress(Exception):
            return bool(int(value))
    raise refusal(name, "True or False", value)


def text(name: str, value: Any) -> str:
    if not isinstance(value, str) or not value.isprintable():
        raise refusal(name, "printable text", value)
    return value


def optional_text(name: str, value: Any) -> str:
    """None is empty."""
    return "" if value is None or value is False else text(name, value)


def path(name: str, value: Any) -> str:
    try:
        given = os.fsdecode(value)
    except Exception:
        raise refusal(name, "a path", value) from None
    return text(name, given)


def optional_path(name: str, value: Any) -> str:
    return "" if value is None or value is False else path(name, value)


def label(name: str, value: Any) -> str:
    """For an argument that may be anything with a text, such as a number or a UUID."""
    try:
        return str(value)
    except Exception:
        raise refusal(name, "text", value) from None


def raw(name: str, value: Any) -> bytes:
    """Any string as bytes, one to one. None is empty."""
    if isinstance(value, str):
        return value.encode(errors="surrogatepass")
    if value is None or isinstance(value, bytes):
        return value or b""
    raise InvalidArgument(f"{name} must be a string, not {type(value).__name__}")


def items(name: str, value: Any, wanted: str, most: int = 2**16) -> Sequence[Any]:
    """The items of anything but text. `most` is where an iterator counts as endless."""
    if isinstance(value, (list, tuple)):
        return value
    if isinstance(value, str):
        raise refusal(name, wanted, value)
    try:
        too_long = operator.length_hint(value) > most
        listed = [] if too_long else list(itertools.islice(value, most + 1))
    except Exception as problem:
        raise refusal(name, wanted, value) from problem
    if too_long or len(listed) > most:
        raise InvalidArgument(f"{name} has more than {most} items")
    return listed


def integers(name: str, value: Any, wanted: str) -> Sequence[Any]:
    """As `items`, but quick for a tensor. The caller checks that they are integers."""
    if hasattr(value, "tolist"):
        try:
            value = value.tolist()
        except Exception as problem:
            raise InvalidArgument(f"{name} must be {wanted}: {problem}") from None
    return items(name, value, wanted, 2**24)


def mapping(name: str, value: Any) -> Mapping[Any, Any]:
    """None is empty."""
    if value is None or (isinstance(value, list | tuple) and not value):
        return {}
    if not isinstance(value, Mapping):
        raise refusal(name, "a dictionary", value)
    return value


def addresses(name: str, value: Any) -> list[str]:
    """One or more, each "HOST:PORT" or the path of a socket."""
    listed = [value] if isinstance(value, str | bytes | os.PathLike) else value
    wanted = '"HOST:PORT", a list of those, or None'
    if not isinstance(listed, Sequence | Mapping) or not (listed := items(name, listed, wanted)):
        raise refusal(name, wanted, value)
    return [path(name, each) for each in listed]


def _setting(name: str, value: Any) -> str:
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, bytes | os.PathLike):
        return path(name, value)
    # Anything else would pass as its `repr`, and `disk=None` would make a folder named None.
    has_text = any("__str__" in vars(kind) for kind in type(value).__mro__[:-1])
    if not isinstance(value, numbers.Real) and not has_text:
        raise refusal(name, "text, a number or a boolean", value)
    return text(name, label(name, value))


def _assignments(name: str, key: str, value: Any, depth: int = 0) -> list[str]:
    """KEY=VALUE for each value of a table, with the keys of tables and lists joined by dots."""
    if isinstance(value, list | tuple):
        value = dict(enumerate(value))
    if not isinstance(value, Mapping):
        return [f"{key}={_setting(f'{key} in {name}', value)}"]
    if not value:
        raise InvalidArgument(f"the setting {key} is empty")
    if depth == _MAX_SETTING_DEPTH:
        raise InvalidArgument(f"{name} is nested more than {depth} deep")
    return [
        each
        for part, inner in value.items()
        for each in _assignments(name, f"{key}.{_setting(name, part)}", inner, depth + 1)
    ]


def _values(name: str, value: Any) -> list[str]:
    if isinstance(value, Mapping):
        return [
            each
            for key, inner in value.items()
            for each in _assignments(name, _setting(name, key), inner)
        ]
    return [
        _setting(name, each) for each in (value if isinstance(value, list | tuple) else [value])
    ]


def table(name: str, value: Any) -> dict[str, str]:
    """Flattens a dictionary of settings as a node does."""
    pairs = (each.partition("=") for each in _values(name, mapping(name, value)))
    return {key: setting for key, _, setting in pairs}


def node_settings(settings: Any) -> list[tuple[str, list[str]]]:
    return [
        (text("a key of settings", key), _values(f"{key} in settings", value))
        for key, value in mapping("settings", settings).items()
    ]
