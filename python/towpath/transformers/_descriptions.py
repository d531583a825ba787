"""Turns what a module holds into plain data for a key, or says that it cannot be known."""

import enum
import functools
import hashlib
import logging
import sys
import types
from collections.abc import Iterator
from typing import Any

import torch
from transformers import PreTrainedConfig

from towpath._block_bypasses import Bypass
from towpath._weight_sums import top_bit_sums, weight_sums

SCALARS = frozenset({type(None), bool, int, float, str})

# Where the model was loaded from, and by what, does not shape its keys and values.
_IRRELEVANT_CONFIG = {"_name_or_path", "transformers_version", "_commit_hash"}

#: Their code does what the configuration and the modules' attributes say.
KNOWN_PACKAGES = sys.stdlib_module_names | {
    "accelerate",
    "huggingface_hub",
    "kernels",
    "peft",
    "torch",
    "towpath",
    "transformers",
    "typing_extensions",
}

_MAX_DEPTH = 8
_HEAP_TYPE = 1 << 9
_NAMED = (type, types.ModuleType, types.BuiltinFunctionType)
_PRINTED = (enum.Enum, bytes, complex, range, slice, torch.dtype, torch.qscheme)


def relevant(config: Any) -> dict[str, Any]:
    return {k: v for k, v in config.to_dict().items() if k not in _IRRELEVANT_CONFIG}


def plain_tensors(tensor: Any) -> Iterator[Any]:
    """A quantised or sharded tensor may be only a wrapper around others."""
    if hasattr(type(tensor), "__tensor_flatten__"):
        for name in tensor.__tensor_flatten__()[0]:
            if isinstance(inner := getattr(tensor, name), torch.Tensor):
                yield from plain_tensors(inner)
    else:
        yield tensor


def add_tensor(digest: Any, signs: Any, name: str, tensor: Any) -> None:
    """`signs` takes what the sums in `digest` can lose. They may be the same hash."""
    digest.update(f"{name} {tensor.dtype} {tuple(tensor.shape)}".encode())
    for each in plain_tensors(tensor):
        if each.is_meta:
            raise Bypass(
                "offloaded_weights", f"{name} is offloaded, so the weights cannot be fingerprinted"
            )
        values = each.dequantize() if each.is_quantized else each.to_dense()
        for part in weight_sums(values):
            digest.update(part)
        signs.update(top_bit_sums(values))


def package_of(function: Any) -> str:
    """By where its code is, since a wrapper takes on the `__module__` of what it wraps."""
    return str(function.__globals__.get("__name__")).partition(".")[0]


def is_installed(function: Any) -> bool:
    return "-packages/" in function.__code__.co_filename or package_of(function) in KNOWN_PACKAGES


def _names_and_code(code: types.CodeType) -> tuple[set[str], list[Any]]:
    """The global names that it may read, and all that it does apart from its place in a file."""
    names, parts = set(code.co_names), [code.co_code.hex(), code.co_names]
    for each in code.co_consts:
        if isinstance(each, types.CodeType):
            inner_names, inner = _names_and_code(each)
            names |= inner_names
            parts.append(inner)
        else:
            parts.append(repr(sorted(map(repr, each)) if isinstance(each, frozenset) else each))
    return names, parts


class Describer:
    """For one look at a model, during which no value changes."""

    def __init__(self, config: Any, names: dict[int, str]) -> None:
        """`config` is in the key already, and `names` has the model's modules and weights by id."""
        self._names = names
        self._configs: set[int] = set()
        waiting = [config]
        while waiting:
            self._configs.add(id(each := waiting.pop()))
            waiting += [x for x in vars(each).values() if isinstance(x, PreTrainedConfig)]
        # Each is spelled out only where it is first met, which also ends any recursion.
        self._code_seen: dict[Any, int] = {}

    def __call__(self, value: Any, depth: int = 0) -> Any:
        if type(value) in SCALARS:
            return value
        if isinstance(value, PreTrainedConfig):
            return self._config(value)
        if id(value) in self._names:
            return self._names[id(value)]
        if isinstance(value, torch.Tensor):
            digest = hashlib.blake2b(digest_size=16)
            add_tensor(digest, digest, "a buffer", value)
            return digest.hexdigest()
        if isinstance(value, _NAMED):
            return f"{getattr(value, '__module__', '')}.{value.__name__}"
        if isinstance(value, _PRINTED):
            return repr(value)
        if isinstance(value, torch.device | logging.Logger):
            return None
        if hasattr(value, "__array_interface__"):
            return [str(value.dtype), value.tobytes().hex()]
        if depth == _MAX_DEPTH:
            raise Bypass(
                "unknown_value", f"the model holds a {type(value).__name__} too deep to compare"
            )
        return self._parts(value, functools.partial(self, depth=depth + 1))

    def _config(self, config: Any) -> Any:
        # `to_dict` leaves these out, and two implementations can differ by more than rounding.
        chosen = [config._attn_implementation, getattr(config, "_experts_implementation", None)]
        if id(config) in self._configs:
            return chosen
        return [chosen, repr({**relevant(config), "dtype": None})]

    def _parts(self, value: Any, describe: Any) -> Any:
        if isinstance(value, list | tuple):
            return [describe(each) for each in value]
        if isinstance(value, set | frozenset):
            return sorted(repr(describe(each)) for each in value)
        if isinstance(value, dict):
            return [[describe(key), describe(each)] for key, each in value.items()]
        if isinstance(value, types.FunctionType):
            return self._function(value, describe)
        if isinstance(value, types.MethodType):
            return describe([value.__func__, value.__self__])
        if isinstance(value, functools.partial):
            return describe([value.func, value.args, value.keywords])
        # Only a class written in Python keeps all of its state in its `__dict__`.
        kinds = type(value).__mro__[:-1]
        if isinstance(value, types.SimpleNamespace) or (
            hasattr(value, "__dict__")
            and not isinstance(value, torch.ScriptObject)
            and all(
                kind.__flags__ & _HEAP_TYPE and not vars(kind).get("__slots__") for kind in kinds
            )
        ):
            return [self.code_of(type(value)), describe(vars(value))]
        raise Bypass(
            "unknown_value",
            f"the model holds a {type(value).__name__}, whose value cannot be compared",
        )

    def _function(self, function: Any, describe: Any) -> Any:
        """Its code and the variables that it reads. An installed package's goes by its name."""
        if function in self._code_seen:
            return self._code_seen[function]
        closure = [cell.cell_contents for cell in function.__closure__ or ()]
        if is_installed(function):
            wrapped = describe(getattr(function, "__wrapped__", None))
            constants = [each for each in closure if type(each) in SCALARS]
            return [function.__module__, function.__qualname__, wrapped, constants]
        self._code_seen[function] = len(self._code_seen)
        names, code = _names_and_code(function.__code__)
        read = {x: function.__globals__[x] for x in sorted(names & function.__globals__.keys())}
        return [code, self([closure, read, function.__defaults__, function.__kwdefaults__])]

    def code_of(self, kind: type) -> Any:
        """A class by its name, and by its methods and constants unless it is installed."""
        found: list[Any] = [self(kind)]
        for each in kind.__mro__:
            file = getattr(sys.modules.get(each.__module__), "__file__", None) or ""
            if "-packages/" in file or each.__module__.partition(".")[0] in KNOWN_PACKAGES:
                continue
            for name, value in vars(each).items():
                inner = getattr(value, "fget", getattr(value, "__func__", value))
                if not name.startswith(("__", "_abc_")) or name == "__call__":
                    found.append([name, self(inner, 1)])
        return found
