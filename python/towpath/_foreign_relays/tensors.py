"""Sees any tensor as a NumPy array of opaque elements, so that NumPy does the strided copies."""

import ctypes
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from towpath import _arguments
from towpath._errors import InvalidArgument, NoCapableBackend

MAX_TENSORS, MAX_DIMENSIONS = 4096, 16
_DLPACK_KINDS = {0: "int", 1: "uint", 2: "float", 4: "bfloat", 5: "complex"}
_DLPACK_NAMES = {6: "bool", 10: "float8_e4m3fn", 12: "float8_e5m2"}
_CPU, _CUDA_HOST = 1, 3

_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class _DLTensor(ctypes.Structure):
    _fields_ = (
        ("data", ctypes.c_void_p),
        ("device_type", ctypes.c_int32),
        ("device_id", ctypes.c_int32),
        ("ndim", ctypes.c_int32),
        ("code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
        ("lanes", ctypes.c_uint16),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("strides", ctypes.POINTER(ctypes.c_int64)),
        ("byte_offset", ctypes.c_uint64),
    )


class Tensor(NamedTuple):
    dtype: str
    elements: Any


class _Exported:
    """Shows NumPy a DLPack tensor of any dtype; its own `from_dlpack` refuses bf16 and fp8."""

    def __init__(self, value: Any) -> None:
        self._capsule = value.__dlpack__()
        found = _DLTensor.from_address(_capsule_pointer(self._capsule, b"dltensor"))
        if found.device_type not in (_CPU, _CUDA_HOST):
            raise NoCapableBackend("the tensor is not in CPU memory")
        width = found.bits // 8
        self.dtype = _DLPACK_NAMES.get(found.code) or f"{_DLPACK_KINDS[found.code]}{found.bits}"
        strides = found.strides[: found.ndim] if found.strides else None
        self.__array_interface__ = {
            "version": 3,
            # An empty tensor may have no address, which NumPy refuses.
            "data": ((found.data or 1) + found.byte_offset, False),
            "typestr": f"|V{width}",
            "shape": tuple(found.shape[: found.ndim]) if found.ndim else (),
            "strides": tuple(each * width for each in strides) if strides else None,
        }


def _view(value: Any, *, writable: bool) -> Tensor:
    # Refuses what the other relay types refuse, in their words.
    _arguments.tensor(value, writable=writable)
    if getattr(value, "requires_grad", False):
        value = value.detach()
    if hasattr(value, "__dlpack__") and not isinstance(value, np.ndarray):
        exported = _Exported(value)
        dtype, array = exported.dtype, np.asarray(exported)
    else:
        array = np.asarray(value if isinstance(value, np.ndarray) else memoryview(value))
        dtype = array.dtype.name
    if array.ndim > MAX_DIMENSIONS:
        raise InvalidArgument(f"a tensor has {array.ndim} dimensions, over {MAX_DIMENSIONS}")
    steps = zip(array.shape, array.strides, strict=True)
    if writable and array.size and any(size > 1 and stride == 0 for size, stride in steps):
        raise InvalidArgument("the destination's elements overlap")
    return Tensor(dtype, array.view(f"u{array.itemsize}" if array.itemsize <= 8 else "V16"))


def views(value: Any, *, writable: bool) -> list[Tensor]:
    values = value if isinstance(value, list | tuple) else [value]
    if len(values) > MAX_TENSORS:
        raise InvalidArgument(f"an operation has {len(values)} tensors, over {MAX_TENSORS}")
    return [_view(each, writable=writable) for each in values]


def describe(tensors: Sequence[Tensor]) -> list[dict[str, Any]]:
    return [{"dtype": each.dtype, "shape": list(each.elements.shape)} for each in tensors]


def size_of(tensors: Sequence[Tensor]) -> int:
    return sum(each.elements.nbytes for each in tensors)


def check_fit(sources: Sequence[dict[str, Any]], destinations: Sequence[Tensor]) -> None:
    if len(sources) != len(destinations):
        raise InvalidArgument(f"cannot get {len(sources)} tensors into {len(destinations)}")
    for source, into in zip(sources, describe(destinations), strict=True):
        shapes = source["shape"], into["shape"]
        flat = 1 in map(len, shapes) and math.prod(shapes[0]) == math.prod(shapes[1])
        if source["dtype"] != into["dtype"] or not (flat or shapes[0] == shapes[1]):
            raise InvalidArgument(
                f"cannot get {source['dtype']} {shapes[0]} into {into['dtype']} {shapes[1]}"
            )


def _pieces(array: Any, limit: int) -> Iterator[Any]:
    if array.nbytes <= limit:
        yield array
    elif rows := limit // (array.nbytes // len(array)):
        yield from (array[start : start + rows] for start in range(0, len(array), rows))
    else:
        for row in array:
            yield from _pieces(row, limit)


def batches(tensors: Sequence[Tensor], limit: int) -> Iterator[tuple[int, int, list[Any]]]:
    """Cuts the tensors' packed bytes into runs of at most `limit`: offset, size and pieces."""
    offset = size = 0
    batch: list[Any] = []
    for tensor in tensors:
        for piece in _pieces(tensor.elements, limit):
            if size + piece.nbytes > limit:
                yield offset, size, batch
                offset, size, batch = offset + size, 0, []
            batch.append(piece)
            size += piece.nbytes
    if size:
        yield offset, size, batch


def packed(pieces: Sequence[Any], memory: Any) -> Iterator[tuple[Any, Any]]:
    """Each piece, with its place in `memory`."""
    offset = 0
    for piece in pieces:
        yield piece, np.ndarray(piece.shape, piece.dtype, memory, offset)
        offset += piece.nbytes
