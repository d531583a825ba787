"""Tensors on the GPUs of the stand-in for the CUDA driver, which export themselves by DLPack."""

import contextlib
import ctypes
import functools
from ctypes import byref, c_char_p, c_int, c_int64, c_size_t, c_uint32, c_uint64, c_void_p

import numpy as np

GRANULE = 2 << 20
DLPACK_CUDA = 2

driver = ctypes.CDLL("libcuda.so.1")
driver.cuStandInCount.restype = c_uint64
new_capsule = ctypes.PYFUNCTYPE(ctypes.py_object, c_void_p, c_char_p, c_void_p)(
    ("PyCapsule_New", ctypes.pythonapi)
)
exported = []


class ManagedTensor(ctypes.Structure):
    _fields_ = (
        ("data", c_void_p),
        ("device", c_int * 2),
        ("axes", c_int),
        ("type", ctypes.c_uint8 * 4),
        ("shape", ctypes.POINTER(c_int64)),
        ("strides", ctypes.POINTER(c_int64)),
        ("offset", c_uint64),
        ("context", c_void_p),
        ("deleter", c_void_p),
    )


def count(name):
    return driver.cuStandInCount(name.encode())


def call(function, *arguments):
    outcome = getattr(driver, function)(*arguments)
    assert outcome == 0, f"{function} failed with {outcome}"


def make(function, *arguments):
    made = c_void_p()
    call(function, byref(made), *arguments)
    return made


@functools.cache
def make_stream(gpu):
    return make("cuStreamCreate", 1)


def current_stream(gpu=0):
    """This engine's one stream on a GPU, whose context it makes current."""
    call("cuInit", 0)
    if make("cuCtxGetCurrent"):
        make("cuCtxPopCurrent_v2")
    call("cuCtxPushCurrent_v2", make("cuDevicePrimaryCtxRetain", gpu))
    return make_stream(gpu)


@contextlib.contextmanager
def stream_held():
    """What is queued on the current stream within this block runs only after it."""
    stream = current_stream()
    word = c_uint32.from_address(make("cuMemHostAlloc", c_size_t(4), 0).value)
    word.value = 0
    call("cuStreamWaitValue32_v2", stream, byref(word), 1, 0)
    try:
        yield
    finally:
        word.value = 1


def map_memory(size):
    """As PyTorch's expandable segments do."""
    size = c_size_t(-(-size // GRANULE) * GRANULE)
    none = c_uint64(0)
    start = make("cuMemAddressReserve", size, none, none, none)
    pinned_on_first_gpu = (c_int * 8)(1, 0, 1, 0)
    piece = make("cuMemCreate", size, pinned_on_first_gpu, none)
    call("cuMemMap", start, size, none, piece, none)
    first_gpu_reads_and_writes = (c_int * 3)(1, 0, 3)
    call("cuMemSetAccess", start, size, first_gpu_reads_and_writes, c_size_t(1))
    return start


class Tensor:
    """A copy of a NumPy array, which is queued on the current stream."""

    def __init__(self, array, mapped=False, gpu=0):
        current_stream(gpu)
        self.gpu = gpu
        self.shape, self.dtype, self.size = array.shape, array.dtype, c_size_t(array.nbytes)
        self.start = map_memory(array.nbytes) if mapped else make("cuMemAlloc_v2", self.size)
        self.managed = ManagedTensor(
            self.start,
            self.__dlpack_device__(),
            array.ndim,
            ("iuf".index(array.dtype.kind), 8 * array.itemsize, 1, 0),
            (c_int64 * array.ndim)(*array.shape),
        )
        self.write(array)

    def write(self, array):
        array = np.ascontiguousarray(array)
        call(
            "cuMemcpyAsync",
            self.start,
            c_void_p(array.ctypes.data),
            self.size,
            current_stream(self.gpu),
        )

    def read(self):
        array = np.empty(self.shape, self.dtype)
        call(
            "cuMemcpyAsync",
            c_void_p(array.ctypes.data),
            self.start,
            self.size,
            current_stream(self.gpu),
        )
        return array

    def __dlpack_device__(self):
        return DLPACK_CUDA, self.gpu

    def __dlpack__(self, *, stream=None, **_):
        own = current_stream(self.gpu)
        event = make("cuEventCreate", 0)
        call("cuEventRecord", event, own)
        call("cuStreamWaitEvent", c_void_p(stream), event, 0)
        call("cuEventDestroy_v2", event)
        # The capsule has no deleter, and its user may outlive the caller's reference.
        exported.append(self)
        return new_capsule(ctypes.addressof(self.managed), b"dltensor", None)
