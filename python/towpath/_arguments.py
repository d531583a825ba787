"""Turns what users pass into what the native module takes, or says what is wrong with it."""

import math
import operator
import os
from collections.abc import Mapping
from typing import Any

from towpath import _gpu, _native
from towpath._errors import InvalidArgument

# NumPy holds these through ml_dtypes, and exports them by neither protocol.
_HIDDEN_DTYPES = {"bfloat16": "u2", "float8_e4m3fn": "u1", "float8_e5m2": "u1"}


def tensor(value: Any, *, writable: bool) -> _native.Tensor:
    if getattr(value, "requires_grad", False):
        value = value.detach()
    if hasattr(value, "is_neg") and (value.is_neg() or value.is_conj()):
        raise InvalidArgument(
            "the tensor's memory differs from its values; resolve_neg or resolve_conj it"
        )
    if _gpu.holds(value):
        return _native.import_gpu_tensor(*_gpu.export(value))
    hidden = getattr(getattr(getattr(value, "dtype", None), "type", None), "__name__", None)
    if hidden in _HIDDEN_DTYPES:
        return _native.import_tensor(value.view(_HIDDEN_DTYPES[hidden]), writable, hidden)
    return _native.import_tensor(value, writable, None)


def tensors(value: Any, *, writable: bool) -> list[_native.Tensor]:
    values = value if isinstance(value, list | tuple) else [value]
    return [tensor(each, writable=writable) for each in values]


def dtype(value: Any) -> str:
    """The name of a dtype, given as a name or as NumPy's or torch's."""
    return text("dtype", str(getattr(value, "__name__", value)).removeprefix("torch."))


def whole(name: str, value: Any, least: int = 0, most: int = 2**31 - 1) -> int:
    try:
        number = operator.index(value)
    except TypeError:
        raise InvalidArgument(f"{name} must be an integer, not {value!r}") from None
    if not least <= number <= most:
        raise InvalidArgument(f"{name} must be from {least} to {most}, not {number}")
    return number


def amount(name: str, value: Any) -> float:
    if not hasattr(value, "__float__") or math.isnan(value) or value < 0:
        raise InvalidArgument(f"{name} must be a number that is not negative, not {value!r}")
    return float(value)


def text(name: str, value: Any) -> str:
    if not isinstance(value, str) or not value.isprintable():
        raise InvalidArgument(f"{name} must be printable text, not {value!r}")
    return value


def path(name: str, value: Any) -> str:
    return text(name, os.fspath(value) if isinstance(value, os.PathLike) else value)


def raw(name: str, value: Any) -> bytes:
    """Any string as bytes, one to one. None is empty."""
    if isinstance(value, str):
        return value.encode(errors="surrogatepass")
    if value is None or isinstance(value, bytes):
        return value or b""
    raise InvalidArgument(f"{name} must be a string, not {type(value).__name__}")


def _assignments(key: str, value: Any) -> list[str]:
    """KEY=VALUE for each value of a table, with the keys of tables and lists joined by dots."""
    if isinstance(value, list | tuple):
        value = dict(enumerate(value))
    if not isinstance(value, Mapping):
        return [f"{key}={str(value).lower() if isinstance(value, bool) else value}"]
    if not value:
        raise InvalidArgument(f"the setting {key} is empty")
    return [each for name, inner in value.items() for each in _assignments(f"{key}.{name}", inner)]


def _items(value: Any) -> list[Any]:
    if isinstance(value, Mapping):
        return [each for name, inner in value.items() for each in _assignments(str(name), inner)]
    return list(value) if isinstance(value, list | tuple) else [value]


def table(name: str, value: Any) -> dict[str, str]:
    """Flattens a dictionary of settings as a node does."""
    if not isinstance(value, Mapping):
        raise InvalidArgument(f"{name} must be a dictionary, not {value!r}")
    pairs = (text(name, each).partition("=") for each in _items(value))
    return {key: setting for key, _, setting in pairs}


def node_settings(settings: Mapping[str, Any]) -> list[tuple[str, list[str]]]:
    return [
        (text("a setting's name", key), [text(key, str(each)) for each in _items(value)])
        for key, value in settings.items()
    ]
