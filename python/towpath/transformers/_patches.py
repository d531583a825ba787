"""Finds hooks, and code that has been put in the place of transformers' or PyTorch's own.

Such code can read anything, so no key can cover it.
"""

import functools
import sys
import types
from collections.abc import Iterable
from typing import Any

import torch
from transformers import PreTrainedModel
from transformers.masking_utils import ALL_MASK_ATTENTION_FUNCTIONS
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from towpath._block_bypasses import Bypass
from towpath.transformers._descriptions import KNOWN_PACKAGES, is_installed, package_of

# These put their own methods on a module, to run it on other kernels, devices or adapters.
_INTEGRATIONS = ("kernels.", "peft.", "transformers.distributed.", "transformers.integrations.")
_CODE = (types.FunctionType, functools.partial, functools.partialmethod)

# Libraries often wrap methods such as `to` and `save_pretrained`, which compute nothing.
_HOUSEKEEPING = set(dir(PreTrainedModel)) - {"__call__", "__init__", "_call_impl", "forward"}

# Beside a model's own file, these have the functions that it computes with.
_SHARED_CODE = (
    "torch.nn.functional",
    "transformers.integrations.sdpa_attention",
    "transformers.masking_utils",
)


def _bypass(what: str) -> Bypass:
    return Bypass(
        "patched_code",
        f"{what}; if that leaves the keys and values as they are, or `extra` describes it, "
        "pass trust_code=True",
    )


def _is_hub_kernel(function: Any) -> bool:
    return "/build/torch" in function.__code__.co_filename


def _is_known(function: Any) -> bool:
    function = getattr(function, "__func__", function)
    if isinstance(function, functools.partial | functools.partialmethod):
        return _is_known(function.func)
    if not isinstance(function, types.FunctionType):
        return isinstance(function, types.BuiltinFunctionType)
    wrapped = getattr(function, "__wrapped__", None)
    return (package_of(function) in KNOWN_PACKAGES or _is_hub_kernel(function)) and (
        not isinstance(wrapped, _CODE) or _is_known(wrapped)
    )


def check_hooks(module: Any) -> None:
    for hook in (*module._forward_pre_hooks.values(), *module._forward_hooks.values()):
        # With these, transformers collects hidden states and shards a model.
        if not (isinstance(hook, types.FunctionType) and package_of(hook) == "transformers"):
            raise _bypass(f"a {type(module).__name__} has a forward hook")


def check_method(module: Any, name: str, value: Any) -> None:
    """`value` is an attribute of the module that hides its class's method."""
    if name in _HOUSEKEEPING:
        return
    value = getattr(value, "_torchdynamo_orig_callable", value)
    hook = type(vars(module).get("_hf_hook")).__name__
    if hook == "AlignDevicesHook" and isinstance(value, functools.partial) and _is_known(value):
        value = module._old_forward
    function = getattr(value, "__func__", value)
    if function is getattr(type(module), name) and getattr(value, "__self__", None) is module:
        return
    if not isinstance(function, types.FunctionType) or not (
        str(function.__globals__.get("__name__")).startswith(_INTEGRATIONS)
        or _is_hub_kernel(function)
    ):
        raise _bypass(f"the method {name} of a {type(module).__name__} has been replaced")


def check_libraries(kinds: Iterable[type], attention: str | None) -> None:
    """Looks at the classes of a model's modules, and at the functions that those call."""
    hooks = torch.nn.modules.module
    if hooks._global_forward_hooks or hooks._global_forward_pre_hooks:
        raise _bypass("PyTorch has a global forward hook")
    known = {
        each
        for kind in kinds
        for each in kind.__mro__
        if each.__module__.startswith(("peft.", "torch.", "transformers."))
    }
    for kind in known:
        for name in vars(kind).keys() - _HOUSEKEEPING:
            value = vars(kind)[name]
            is_code = isinstance(value, (*_CODE, staticmethod, classmethod))
            if (is_code or name == "forward") and not _is_known(value):
                raise _bypass(f"{kind.__name__}.{name} has been replaced")
    own_files = {x.__module__ for x in known if x.__module__.startswith("transformers.models.")}
    for place in own_files.union(_SHARED_CODE):
        for name, value in vars(sys.modules[place]).items():
            if isinstance(value, _CODE) and not _is_known(value) and not _is_import(name, value):
                raise _bypass(f"{place}.{name} has been replaced")
    for key, function in [
        (attention, ALL_ATTENTION_FUNCTIONS.get(attention)),
        (attention, ALL_MASK_ATTENTION_FUNCTIONS.get(attention)),
        *ROPE_INIT_FUNCTIONS.items(),
    ]:
        if function is not None and not _is_known(function):
            raise _bypass(
                f"the function that transformers has registered as {key!r} is not its own"
            )


def _is_import(name: str, value: Any) -> bool:
    """Some models import kernels from other installed packages."""
    return (
        isinstance(value, types.FunctionType)
        and value.__name__ == name
        and is_installed(value)
        and not value.__module__.startswith(("torch.", "transformers."))
    )
