"""The graph that llama.cpp runs for a Qwen3-MoE layer, from after its router."""

import ctypes
from collections.abc import Iterator
from typing import Any

import gguf
import torch

from peer_bench import moe_case
from peer_bench.contests import THREADS
from peer_bench.llama_cpp import ggml
from peer_bench.measuring import require
from peer_bench.moe import Layer
from peer_bench.moe_case import EXPERTS, HIDDEN, SHAPES, TOP_K

_F32, _I32 = ggml.TYPES["F32"], ggml.TYPES["I32"]


class LlamaCpp(Layer):
    """Each call has a graph that was built beforehand, on the call's own tensors."""

    package = "llama-cpp-python"
    id_type, activation_type = torch.int32, torch.float32

    def open(self, **options: Any) -> None:
        self.api = api = ggml.load()
        self.backend = api.backend_cpu_init()
        # This is more than ggml_threadpool_params needs.
        threads = ctypes.create_string_buffer(4096)
        api.threadpool_params_init(threads, THREADS)
        api.backend_cpu_set_threadpool(self.backend, api.threadpool_new(threads))
        api.backend_cpu_set_n_threads(self.backend, THREADS)
        self.matrices = {
            part: self._load(part, options["type"], options.get("repack", False)) for part in SHAPES
        }
        # The graphs run one after another, so they share the memory of their intermediate results.
        self.allocator = api.gallocr_new(api.backend_cpu_buffer_type())
        self.graphs = {each[0].data_ptr(): self._graph(*each) for each in self.calls}

    def forward(self, x: Any, ids: Any, weights: Any, out: Any) -> None:
        status = self.api.backend_graph_compute(self.backend, self.graphs[x.data_ptr()])
        require(status == 0, "ggml could not compute the graph")

    def _context(self) -> Any:
        return self.api.init(ggml.InitParams(mem_size=1 << 20, no_alloc=True))

    def _repacking_buffer_types(self) -> Iterator[int]:
        """In the order in which llama.cpp's loader tries them."""
        address = self.api.backend_reg_get_proc_address(
            self.api.backend_cpu_reg(), b"ggml_backend_dev_get_extra_bufts"
        )
        list_types = ctypes.CFUNCTYPE(ctypes.POINTER(ctypes.c_void_p), ctypes.c_void_p)(address)
        listed, index = list_types(self.api.backend_get_device(self.backend)), 0
        while listed and listed[index]:
            yield listed[index]
            index += 1

    def _allocate(self, part: str, kind: str, repack: bool) -> Any:
        """Like that loader, it takes the first buffer type that can multiply 512 tokens."""
        api, (rows, columns) = self.api, SHAPES[part]
        types = self._repacking_buffer_types() if repack else [api.backend_cpu_buffer_type()]
        for buffer_type in types:
            context = self._context()
            matrix = api.new_tensor_3d(context, ggml.TYPES[kind], columns, rows, EXPERTS)
            buffer = api.backend_alloc_ctx_tensors_from_buft(context, buffer_type)
            require(buffer, "ggml could not allocate the weights")
            x = api.new_tensor_3d(context, _F32, columns, TOP_K, 512)
            ids = api.new_tensor_2d(context, _I32, TOP_K, 512)
            product = api.mul_mat_id(context, matrix, x, ids)
            if api.backend_dev_supports_op(api.backend_get_device(self.backend), product):
                api.backend_buffer_set_usage(buffer, ggml.USAGE_WEIGHTS)
                return matrix
            api.backend_buffer_free(buffer)
        raise RuntimeError(f"it does not {'repack' if repack else 'run'} {kind} on this processor")

    def _load(self, part: str, kind: str, repack: bool) -> Any:
        if kind == "Q4_K":
            tensors = gguf.GGUFReader(moe_case.CHECKPOINTS[kind]).tensors
            (data,) = [each.data for each in tensors if each.name == moe_case.gguf_name(part)]
        else:
            stored = moe_case.stored_bf16()
            stack = torch.stack([stored[moe_case.tensor_name(at, part)] for at in range(EXPERTS)])
            data = (stack.half() if kind == "F16" else stack).view(torch.uint8).numpy()
        matrix = self._allocate(part, kind, repack)
        require(data.nbytes == self.api.nbytes(matrix), f"ggml's {kind} has another size")
        self.api.backend_tensor_set(matrix, data.ctypes.data, 0, data.nbytes)
        return matrix

    def _place(self, tensor: Any, memory: Any) -> Any:
        buffer = self.api.backend_cpu_buffer_from_ptr(memory.data_ptr(), memory.nbytes)
        self.api.backend_tensor_alloc(buffer, tensor, memory.data_ptr())
        return tensor

    def _graph(self, x: Any, ids: Any, weights: Any, out: Any) -> Any:
        api, context, tokens = self.api, self._context(), self.tokens
        graph = api.new_graph(context)
        x = self._place(api.new_tensor_3d(context, _F32, HIDDEN, 1, tokens), x)
        ids = self._place(api.new_tensor_2d(context, _I32, TOP_K, tokens), ids)
        weights = self._place(api.new_tensor_3d(context, _F32, 1, TOP_K, tokens), weights)
        up, gate = (api.mul_mat_id(context, self.matrices[each], x, ids) for each in ("up", "gate"))
        inner = api.swiglu_split(context, gate, up)
        rows = api.mul(context, api.mul_mat_id(context, self.matrices["down"], inner, ids), weights)
        row_bytes = HIDDEN * ctypes.sizeof(ctypes.c_float)
        choices = [
            api.view_2d(context, rows, HIDDEN, tokens, TOP_K * row_bytes, choice * row_bytes)
            for choice in range(TOP_K)
        ]
        # With the views first, the additions are neighbours in the graph, as they are in its own.
        for each in choices:
            api.build_forward_expand(graph, each)
        total = choices[0]
        for each in choices[1:]:
            total = api.add(context, total, each)
        api.build_forward_expand(graph, self._place(total, out))
        require(api.gallocr_alloc_graph(self.allocator, graph), "ggml could not allocate the graph")
        return graph
