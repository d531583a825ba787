"""The MoE rows' work: one layer of Qwen3-30B-A3B's shape, with random weights and routing."""

import ctypes
import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors.torch import load_file, save_file
from torch.nn.functional import silu

EXPERTS, TOP_K, HIDDEN, INTERMEDIATE = 128, 8, 2048, 768
SHAPES = {
    "gate": (INTERMEDIATE, HIDDEN),
    "up": (INTERMEDIATE, HIDDEN),
    "down": (HIDDEN, INTERMEDIATE),
}
_SIZE = HIDDEN * INTERMEDIATE
# All entrants share these.
CHECKPOINTS = {"BF16": Path("../checkpoint"), "Q4_K": Path("../checkpoint.gguf")}
_CASE = Path("../case.safetensors")

#: Gives the values of an expert's gate, up or down matrix. Each is a window on one run of
#: noise, which is much quicker to make than a whole layer.
Values = Callable[[int, str], Any]


def tensor_name(expert: int, part: str) -> str:
    return f"model.layers.0.mlp.experts.{expert}.{part}_proj.weight"


def gguf_name(part: str) -> str:
    return f"blk.0.ffn_{part}_exps.weight"


def stored_bf16() -> dict[str, Any]:
    tensors: dict[str, Any] = load_file(CHECKPOINTS["BF16"] / "model.safetensors")
    return tensors


def _write_bf16() -> Values:
    noise = (0.02 * torch.randn(2 * _SIZE)).bfloat16()
    tensors = {
        tensor_name(expert, part): noise[at : at + _SIZE].clone().view(shape)
        for expert in range(EXPERTS)
        for (part, shape), at in zip(SHAPES.items(), torch.randint(_SIZE, [3]), strict=True)
    }
    config = {
        "model_type": "qwen3_moe",
        "num_hidden_layers": 1,
        "hidden_size": HIDDEN,
        "moe_intermediate_size": INTERMEDIATE,
        "num_experts": EXPERTS,
        "num_experts_per_tok": TOP_K,
        "hidden_act": "silu",
    }
    folder = CHECKPOINTS["BF16"]
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(config))
    save_file(tensors, folder / "model.safetensors")
    return lambda expert, part: tensors[tensor_name(expert, part)]


def _write_q4_k() -> Values:
    import gguf

    kind, random = gguf.GGMLQuantizationType.Q4_K, np.random.default_rng(1)
    block_values, block_bytes = gguf.GGML_QUANT_SIZES[kind]
    count = _SIZE // block_values
    # Any bytes are a valid block. Its first two halves scale the values and the offsets, and these
    # give the weights a mean of 0 and a deviation near 0.02, as in the BF16 rows.
    blocks = random.integers(0, 256, (2 * count, block_bytes), np.uint8)
    blocks.view(np.float16)[:, :2] = random.uniform(7e-5, 9e-5, (2 * count, 1)) * [1, 7.5]
    noise = torch.from_numpy(gguf.dequantize(blocks, kind))
    starts = {part: random.integers(0, count, EXPERTS) for part in SHAPES}
    writer = gguf.GGUFWriter(CHECKPOINTS["Q4_K"], "qwen3moe")
    writer.add_block_count(1)
    writer.add_embedding_length(HIDDEN)
    writer.add_expert_feed_forward_length(INTERMEDIATE)
    writer.add_expert_count(EXPERTS)
    writer.add_expert_used_count(TOP_K)
    for part, (rows, _) in SHAPES.items():
        stacked = np.stack([blocks[at : at + count] for at in starts[part]])
        writer.add_tensor(gguf_name(part), stacked.reshape(EXPERTS, rows, -1), raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return lambda expert, part: noise[starts[part][expert] :][:count]


def _write(tokens: int, stored: str) -> None:
    torch.manual_seed(1)
    x = torch.randn(tokens, HIDDEN).bfloat16()
    weights, ids = torch.randn(tokens, EXPERTS).softmax(-1).topk(TOP_K)
    weights /= weights.sum(-1, keepdim=True)
    values = {"BF16": _write_bf16, "Q4_K": _write_q4_k}[stored]()
    expected = torch.zeros(tokens, HIDDEN)
    for expert in range(EXPERTS):
        gate, up, down = (values(expert, part).float().view(SHAPES[part]) for part in SHAPES)
        rows, places = torch.where(ids == expert)
        given = x[rows].float()
        inner = silu(given @ gate.T) * (given @ up.T)
        expected[rows] += inner @ down.T * weights[rows, places, None]
    save_file({"x": x, "ids": ids, "weights": weights, "expected": expected}, _CASE)


def load(tokens: int, stored: str) -> dict[str, Any]:
    """The inputs, and the outputs in FP32. The first entrant writes them and the checkpoint."""
    if not _CASE.exists():
        _write(tokens, stored)
        # Otherwise the allocator keeps the gigabyte of the matrices that were written.
        ctypes.CDLL(None).malloc_trim(0)
    # Copies are aligned, which the file's tensors need not be.
    return {name: tensor.clone() for name, tensor in load_file(_CASE).items()}
