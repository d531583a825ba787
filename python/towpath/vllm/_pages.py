"""Describes one rank's paged tensors as pools of bytes.

Backends pack and quantise pages in ways of their own, which their shapes do not show. So the
backend is part of the key. Where it can, a page travels head by head, which lets engines of other
tensor-parallel sizes share it.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from vllm import envs
from vllm.model_executor.layers.linear import QKVParallelLinear
from vllm.v1.kv_cache_interface import MambaSpec

from towpath._errors import Unsupported


class Shape(NamedTuple):
    """Of one tensor on one rank. `shards` ranks have different heads, and the rest have copies."""

    heads: int
    key_size: int
    value_size: int
    shards: int
    #: vLLM's specification of the layer says how many shards it has.
    is_declared: bool = False


@dataclass(frozen=True)
class Pool:
    """One group's tensors."""

    tensors: list[Any]
    layout: str
    shapes: list[Shape]
    tokens: int


def _layout_of(name: str, shape: tuple[int, ...], blocks: int) -> tuple[str, int, int, int]:
    """The layout's name, and which axes count pages, heads (if any) and tokens."""
    if len(shape) == 3:
        return "page_token_latent", 0, -1, 1
    if len(shape) == 4:
        return "page_head_token_kv", 0, 1, 2
    if len(shape) == 5 and shape[:2] != (2, 2):
        if shape[0] == 2 and shape[1] % blocks == 0:
            return "kv_page_token_head", 1, 3, 2
        if shape[1] == 2 and shape[0] % blocks == 0:
            return "page_kv_token_head", 0, 3, 2
    raise Unsupported(f"no single layout makes {blocks} blocks of {name}, of shape {list(shape)}")


def _axes(name: str, cache: Any, spec: Any, blocks: int) -> tuple[str, int, int, int]:
    layout, page_axis, head_axis, token_axis = _layout_of(name, tuple(cache.shape), blocks)
    a_block = 1 if isinstance(spec, MambaSpec) else spec.block_size
    if cache.shape[page_axis] * cache.shape[token_axis] != blocks * a_block:
        raise Unsupported(
            f"{name}, of shape {list(cache.shape)}, does not hold {blocks} blocks of "
            f"{spec.block_size} tokens"
        )
    return layout, page_axis, head_axis, token_axis


def by_head(
    caches: dict[str, Any], specs: dict[str, Any], blocks: int, shards: dict[str, int]
) -> Pool:
    tensors, shapes, kinds = [], [], set()
    for name, spec in specs.items():
        cache = caches[name].view(torch.uint8)
        layout, page_axis, head_axis, token_axis = _axes(name, cache, spec, blocks)
        kinds.add((layout, cache.shape[token_axis]))
        heads, size = 1 if head_axis < 0 else cache.shape[head_axis], cache.shape[-1]
        key_size = size // 2 if layout == "page_head_token_kv" else size
        value_size = 0 if layout == "page_token_latent" else key_size
        # Where the kernel splits a block into several pages, each counts as a layer.
        for part in cache.unflatten(page_axis, (blocks, -1)).unbind(page_axis + 1):
            tensors.append(part)
            shapes.append(
                Shape(heads, key_size, value_size, shards[name], bool(spec.max_tp_shards))
            )
    if len(kinds) != 1:
        raise Unsupported(f"the layers differ in layout or page size: {sorted(kinds)}")
    ((layout, tokens),) = kinds
    return Pool(tensors, layout, shapes, tokens)


def opaque(caches: dict[str, Any], specs: dict[str, Any], blocks: int, ranks: int) -> Pool:
    """Each stretch of a page that is contiguous in memory counts as a layer."""
    tensors = []
    for name, spec in specs.items():
        cache = caches[name].view(torch.uint8)
        page_axis = _axes(name, cache, spec, blocks)[1]
        cache = cache.movedim(page_axis, 0).unflatten(0, (blocks, -1))
        by_stride = sorted(range(1, cache.dim()), key=cache.stride, reverse=True)
        parts = [cache.permute(0, *by_stride)]
        while not parts[0][0].is_contiguous():
            parts = [piece for part in parts for piece in part.unbind(1)]
        tensors += [part.view(blocks, 1, -1) for part in parts]
    shapes = [Shape(1, each.shape[-1], 0, ranks) for each in tensors]
    return Pool(tensors, "page_token_latent", shapes, 1)


def count_shards(config: Any, model: Any, specs: dict[str, Any], ranks: int) -> dict[str, int]:
    """For each layer, how many ranks have different heads of it.

    With more ranks than heads, the projection beside a layer says which ranks have copies. Where
    nothing says so, storing each rank's own is always right.
    """
    layers = config.compilation_config.static_forward_context
    beside = {
        id(child): [each for each in parent.modules() if isinstance(each, QKVParallelLinear)]
        for parent in model.modules()
        for child in parent.children()
        if getattr(child, "layer_name", None) in specs
    }
    counts = dict.fromkeys(specs, ranks)
    for name, spec in specs.items():
        projections = beside.get(id(layers[name]), [])
        if spec.num_heads != 1:
            continue
        if spec.max_tp_shards:
            counts[name] = min(ranks, spec.max_tp_shards)
        elif len(projections) == 1 and spec.num_head_slots is None:
            (only,) = projections
            if only.total_num_kv_heads * only.num_kv_head_replicas == ranks:
                counts[name] = only.total_num_kv_heads
    return counts


def page_format(config: Any, specs: dict[str, Any], pool: Pool) -> str:
    layers = config.compilation_config.static_forward_context
    ranks = config.parallel_config.tensor_parallel_size

    def of_state(name: str, spec: Any) -> tuple[Any, ...]:
        device = pool.tensors[0].device.type
        kernels = torch.backends.cpu.get_cpu_capability() if device == "cpu" else device
        order = envs.VLLM_SSM_CONV_STATE_LAYOUT
        return name, spec.mamba_type.name, spec.shapes, spec.dtypes, order, kernels

    def of_tokens(name: str, spec: Any) -> tuple[Any, ...]:
        return (
            name,
            layers[name].get_attn_backend().get_name(),
            # The CPU backend packs pages for the instruction set.
            getattr(layers[name], "isa", None),
            str(spec.dtype),
            spec.kv_quant_mode.name,
            # Slots that are not heads do not line up between engines of other sizes.
            ranks if spec.num_head_slots is not None else None,
        )

    return repr(
        [pool.layout, config.cache_config.kv_cache_layout]
        + [
            (of_state if isinstance(spec, MambaSpec) else of_tokens)(name, spec)
            for name, spec in specs.items()
        ]
    )
