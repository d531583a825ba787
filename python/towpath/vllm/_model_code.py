"""What decides a loaded model's output besides its `state_dict`: code, hooks and attributes."""

import functools
import hashlib
import inspect
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

# vLLM's own layers come from these. Its version is in every key, and stands for theirs.
_LIBRARIES = {
    *("vllm", "torch", "transformers", "compressed_tensors", "timm", "einops", "typing_extensions"),
    *("flashinfer", "aiter", "triton_kernels", *sys.stdlib_module_names),
}
# Some of vLLM's layers keep a step's scratch values, or the experts' placement, in attributes.
_BOOKKEEPING = ("num_tokens", "_populated", "physical_experts", "redundant_experts")
# transformers imports a checkpoint's own code under this name.
_CHECKPOINTS_CODE = "transformers_modules"


class UnknownModel(Exception):
    """No key can describe what the model computes."""


def code_digests(model: Any, *, with_checkpoints: bool) -> list[str]:
    """Of the source files of all layers that no library defines, as they were when first seen."""
    _refuse_hooks(model)
    names = set()
    for kind in {type(each) for each in model.modules()}:
        names |= {_home(inspect.getattr_static(kind, "forward", kind)), kind.__module__}
    if not with_checkpoints:
        names = {name for name in names if _package(name) != _CHECKPOINTS_CODE}
    return sorted(_source_digest(name) for name in names if _package(name) not in _LIBRARIES)


def attributes(model: Any) -> dict[str, object]:
    """The layers' plain settings, such as a norm's epsilon or a router's top k."""
    found: dict[str, object] = {}
    for path, module in model.named_modules():
        # An attention layer's backend has its own copy of the scale and the soft cap.
        backend = getattr(vars(module).get("impl"), "__dict__", {})
        found |= {f"{path}.impl.{n}": value for n, value in backend.items() if type(value) is float}
        for name, value in vars(module).items():
            is_setting = name[0] != "_" and not name.endswith(_BOOKKEEPING)
            if type(value) is float or (type(value) in (bool, int) and is_setting):
                found[f"{path}.{name}"] = value
    return found


def constants(model: Any) -> Iterator[tuple[str, Any]]:
    """Rotary tables and scalar factors outside the `state_dict`. Other buffers are workspaces."""
    for path, module in model.named_modules():
        for name, buffer in module.named_buffers(recurse=False):
            is_factor = buffer.numel() == 1 and buffer.is_floating_point()
            is_constant = is_factor or name.endswith(("cos_sin_cache", "inv_freq"))
            if is_constant and name in module._non_persistent_buffers_set and not buffer.is_meta:
                yield f"{path}.{name}", buffer


def _refuse_hooks(model: Any) -> None:
    """A hook's effect depends on whatever it has captured, so its source does not describe it."""
    everywhere = torch.nn.modules.module
    hooked = [("every layer", everywhere._global_forward_hooks.values())]
    hooked += [("every layer", everywhere._global_forward_pre_hooks.values())]
    for path, module in model.named_modules():
        replaced = [vars(module)["forward"]] if "forward" in vars(module) else []
        hooks = [*module._forward_pre_hooks.values(), *module._forward_hooks.values(), *replaced]
        hooked.append((path or "the model", hooks))
    for where, functions in hooked:
        for home in map(_home, functions):
            if _package(home) not in _LIBRARIES:
                raise UnknownModel(f"{where} has a hook or a forward method from {home}")


def _home(function: Any) -> str:
    """The module that defines it. `functools.wraps` makes `__module__` name another."""
    while isinstance(function, functools.partial):
        function = function.func
    named = getattr(function, "__globals__", {}).get("__name__")
    return str(named or getattr(function, "__module__", type(function).__module__))


def _package(name: str) -> str:
    return name.partition(".")[0]


@functools.cache
def _source_digest(name: str) -> str:
    try:
        file = Path(inspect.getfile(sys.modules[name]))
        # A checkpoint's code is several files, which transformers copies into one folder.
        files = sorted(file.parent.glob("*.py")) if _package(name) == _CHECKPOINTS_CODE else [file]
        return hashlib.sha256(b"\0".join(each.read_bytes() for each in files)).hexdigest()
    except (KeyError, TypeError, OSError):
        raise UnknownModel(f"it has code from {name}, whose source cannot be read") from None
