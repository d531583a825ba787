"""Finds the memory of a torch tensor, which DLPack alone reports even where there is none."""

import functools
import sys
from typing import Any

from towpath import _gpu, _native
from towpath._errors import Error, InvalidArgument

# Every version of torch exports these through DLPack. The others pass as integers of their size.
_EXPORTED = ("float16", "float32", "float64", "bfloat16", "complex64", "complex128")
_INTEGERS = {1: "uint8", 2: "int16", 4: "int32", 8: "int64"}


@functools.cache
def _describe(dtype: Any) -> tuple[str, Any]:
    """The dtype's name, and the integers that DLPack is to see instead, if any."""
    name = str(dtype).removeprefix("torch.")
    size = _native.dtype_size(name)
    # Only these cannot be conjugated lazily, which the bindings do not look for.
    if not dtype.is_complex:
        _native.add_torch_dtype(dtype, name)
    if name in _EXPORTED or name in _INTEGERS.values():
        return name, None
    return name, getattr(sys.modules["torch"], _INTEGERS[size])


def _unwrap(value: Any) -> Any:
    """What a subclass of `torch.Tensor` stands for, if that is only a matter of waiting."""
    collectives = sys.modules.get("torch.distributed._functional_collectives")
    if collectives and isinstance(value, collectives.AsyncCollectiveTensor):
        return value.trigger_wait()
    # torch warns of any look at a fake tensor's address.
    if value.untyped_storage().device.type == "meta":
        raise InvalidArgument("it has no storage")
    return value


def _export(torch: Any, value: Any) -> _native.Tensor:
    if type(value) is not torch.Tensor:
        value = _unwrap(value)
    if value.is_neg() or value.is_conj():
        raise InvalidArgument("its memory differs from its values; resolve_neg or resolve_conj it")
    storage = value.untyped_storage()
    address = storage.data_ptr()
    if value.is_quantized or value.is_nested:
        raise InvalidArgument("its storage does not hold all of it")
    name, integers = _describe(value.dtype)
    if integers is not None:
        value = value.view(integers)
    if value.is_cuda:
        made = _native.import_gpu_tensor(*_gpu.export(value.detach()), name)
    else:
        made = _native.import_tensor(torch.utils.dlpack.to_dlpack(value), False, name)
    made.hold_storage(storage, address, storage.nbytes())
    return made


def _advice(torch: Any, value: Any) -> str | None:
    """For the kinds of tensor that are known to have no plain memory."""
    kind = type(value).__name__
    if hasattr(value, "to_local"):
        return f"a {kind} has no memory of its own; pass its to_local() or full_tensor()"
    if torch.nn.parameter.is_lazy(value):
        return f"an {kind} has no memory until its module has run"
    if value.is_nested:
        return "a nested tensor has no one shape; pass the list from its unbind()"
    if value.is_quantized:
        return "a quantized tensor's scales lie elsewhere; pass its dequantize() or int_repr()"
    if value.layout != torch.strided:
        return f"its layout is {value.layout}; pass its to_dense()"
    if value.device.type not in ("cpu", "cuda"):
        return f"it is on the device {value.device.type}, not on the CPU or CUDA"
    if type(value).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
        return f"a {kind} has no memory of its own; pass a plain tensor"
    return None


def tensor(value: Any, _writable: bool) -> _native.Tensor:
    torch = sys.modules["torch"]
    try:
        return _export(torch, value)
    except Exception as problem:
        if advice := _advice(torch, value):
            raise InvalidArgument(advice) from None
        if isinstance(problem, Error):
            raise
        raise InvalidArgument(
            f"torch gives no access to its memory, as within vmap or a trace: {problem}"
        ) from None
