"""The part of ggml's C API that an MoE layer needs."""

import ctypes
import sys
from ctypes import c_bool, c_char_p, c_int, c_int64, c_size_t
from ctypes import c_void_p as pointer
from pathlib import Path
from types import SimpleNamespace

TYPES = {"F32": 0, "F16": 1, "Q4_K": 12, "I32": 26, "BF16": 30}
USAGE_WEIGHTS = 1
LIBRARIES = Path(sys.prefix) / "ggml/bin"


class InitParams(ctypes.Structure):
    _fields_ = (("mem_size", c_size_t), ("mem_buffer", pointer), ("no_alloc", c_bool))


# Each has its result's type, and then its arguments'.
_SIGNATURES: dict[str, list[type | None]] = {
    "init": [pointer, InitParams],
    "nbytes": [c_size_t, pointer],
    "new_tensor_2d": [pointer, pointer, c_int, c_int64, c_int64],
    "new_tensor_3d": [pointer, pointer, c_int, c_int64, c_int64, c_int64],
    "view_2d": [pointer, pointer, pointer, c_int64, c_int64, c_size_t, c_size_t],
    "mul_mat_id": [pointer, pointer, pointer, pointer, pointer],
    "swiglu_split": [pointer, pointer, pointer, pointer],
    "mul": [pointer, pointer, pointer, pointer],
    "add": [pointer, pointer, pointer, pointer],
    "new_graph": [pointer, pointer],
    "build_forward_expand": [None, pointer, pointer],
    "gallocr_new": [pointer, pointer],
    "gallocr_alloc_graph": [c_bool, pointer, pointer],
    "threadpool_params_init": [None, pointer, c_int],
    "threadpool_new": [pointer, pointer],
    "backend_cpu_init": [pointer],
    "backend_cpu_reg": [pointer],
    "backend_cpu_set_n_threads": [None, pointer, c_int],
    "backend_cpu_set_threadpool": [None, pointer, pointer],
    "backend_cpu_buffer_type": [pointer],
    "backend_cpu_buffer_from_ptr": [pointer, pointer, c_size_t],
    "backend_get_device": [pointer, pointer],
    "backend_reg_get_proc_address": [pointer, pointer, c_char_p],
    "backend_dev_supports_op": [c_bool, pointer, pointer],
    "backend_alloc_ctx_tensors_from_buft": [pointer, pointer, pointer],
    "backend_buffer_set_usage": [None, pointer, c_int],
    "backend_buffer_free": [None, pointer],
    "backend_tensor_alloc": [c_int, pointer, pointer, pointer],
    "backend_tensor_set": [None, pointer, pointer, c_size_t, c_size_t],
    "backend_graph_compute": [c_int, pointer, pointer],
}


def load() -> SimpleNamespace:
    """The functions, without the prefix ggml_."""
    library = ctypes.CDLL(str(LIBRARIES / "libggml-cpu.so"))
    functions = {name: getattr(library, f"ggml_{name}") for name in _SIGNATURES}
    for name, function in functions.items():
        function.restype, *function.argtypes = _SIGNATURES[name]
    return SimpleNamespace(**functions)
