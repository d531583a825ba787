"""Finds the memory of whatever is passed as a tensor, or says why it has none to use."""

import functools
import sys
from collections.abc import Callable
from typing import Any

from towpath import _gpu, _native, _torch
from towpath._errors import InvalidArgument

Importer = Callable[[Any, bool], _native.Tensor]


def _numpy(value: Any, writable: bool) -> _native.Tensor:
    dtype = value.dtype
    if not dtype.isnative:
        raise InvalidArgument("its bytes are swapped; pass its astype(dtype.newbyteorder('='))")
    # NumPy exports the dtypes of ml_dtypes by neither protocol.
    if dtype.type.__module__ == "ml_dtypes":
        integers = value.view(f"u{dtype.itemsize}")
        return _native.import_tensor(integers, writable, dtype.type.__name__)
    try:
        return _native.import_tensor(value, writable, None)
    except InvalidArgument:
        if dtype.kind not in "biufc" or dtype.char in "gG":
            raise InvalidArgument(f"its dtype {dtype} is not supported; view it as bytes") from None
        if any(stride % dtype.itemsize for stride in value.strides):
            raise InvalidArgument("its strides are not whole elements; pass a copy") from None
        raise


def _masked(value: Any, writable: bool) -> _native.Tensor:
    if sys.modules["numpy.ma"].is_masked(value):
        raise InvalidArgument("its mask would be lost; pass its data and its mask as two tensors")
    return _numpy(value.data, writable)


def _dlpack(value: Any, writable: bool) -> _native.Tensor:
    if _gpu.holds(value):
        return _native.import_gpu_tensor(*_gpu.export(value), None)
    made = _native.import_tensor(value, writable, None)
    made.check_mapped()
    return made


def _buffer(value: Any, writable: bool) -> _native.Tensor:
    try:
        # This fills in the strides, which ctypes leaves out.
        view = memoryview(value)
    except TypeError:
        return _dlpack(value, writable)
    return _native.import_tensor(view, writable, None)


def _introduce(kind: type) -> None:
    """Has the bindings read plain tensors of this type themselves from now on, if they can."""
    torch = sys.modules.get("torch")
    parameter = getattr(sys.modules.get("torch.nn.parameter"), "Parameter", None)
    if kind is getattr(sys.modules.get("numpy"), "ndarray", None):
        _native.set_array_type(kind)
    elif kind is getattr(torch, "Tensor", None) or kind is parameter:
        _native.add_torch_type(kind, getattr(kind, "__dlpack_c_exchange_api__", None))


@functools.lru_cache(256)
def importer_for(kind: type) -> Importer:
    _introduce(kind)
    known: list[tuple[str, str, Importer]] = [
        ("torch", "Tensor", _torch.tensor),
        ("numpy.ma", "MaskedArray", _masked),
        ("numpy", "ndarray", _numpy),
        ("numpy", "generic", _numpy),
    ]
    for module, name, importer in known:
        if issubclass(kind, getattr(sys.modules.get(module), name, ())):
            return importer
    return _dlpack if hasattr(kind, "__dlpack__") else _buffer
