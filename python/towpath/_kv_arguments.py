"""The KV cache's own converters. The bindings call them for all but the plainest arguments."""

import array
import json
from collections.abc import Sequence
from typing import Any

from towpath import _arguments, _native
from towpath._errors import InvalidArgument


def token_array(tokens: Any) -> "array.array[int]":
    wanted = "a flat sequence of integers from 0 to 2**32 - 1"
    listed = tokens if type(tokens) is list else _arguments.integers("tokens", tokens, wanted)
    try:
        return array.array("I", listed)
    except Exception as problem:
        raise InvalidArgument(f"tokens must be {wanted}: {problem}") from None


def pack_tokens(tokens: Any) -> bytes:
    return token_array(tokens).tobytes()


def halves(kv: Any, writable: bool) -> list[_native.Tensor | None]:
    layers = _arguments.items("kv", kv, "a (keys, values) pair for each layer")
    try:
        listed = [half for keys, values in layers for half in (keys, values)]
    except Exception:
        raise InvalidArgument("kv must have a (keys, values) pair for each layer") from None
    return [
        None if half is None else _arguments.tensor(half, writable=writable, name="kv")
        for half in listed
    ]


def _tag_bytes(value: object) -> list[str]:
    if not isinstance(value, bytes):
        raise TypeError(f"{type(value).__name__} has no form that is the same in every process")
    return ["\0bytes", value.hex()]


def pack_extra(extra: Any) -> list[bytes]:
    """A string stands as itself, as in C++. Anything else is JSON, after a byte that text lacks."""
    values = [] if extra is None else extra if isinstance(extra, list | tuple) else [extra]
    try:
        return [
            _arguments.raw("extra", each)
            if isinstance(each, str)
            else b"\xff" + json.dumps(each, sort_keys=True, default=_tag_bytes).encode()
            for each in values
        ]
    except Exception as problem:
        raise InvalidArgument(f"extra cannot be part of a key: {problem}") from None


def block_ids(name: str, ids: Any) -> list[int]:
    listed = _arguments.integers(name, ids, "a sequence of block ids")
    entry = f"a block id in {name}"
    return [_arguments.whole(entry, each, 0, 2**63 - 1) for each in listed]


def key_list(keys: Any) -> Sequence[Any]:
    if isinstance(keys, str | bytes):
        raise InvalidArgument("give either tokens, or a sequence of keys")
    return _arguments.items("keys", keys, "a sequence of keys", 2**24)
