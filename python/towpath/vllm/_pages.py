"""Describes vLLM's paged tensors to a KVWorker.

Pages travel as bytes, a head at a time: backends pack and quantise them in ways of their own, which
their shapes do not show. So the backend is part of the key.
"""

from dataclasses import dataclass
from typing import Any

import torch

from towpath._errors import Unsupported
from towpath.vllm._messages import Geometry


@dataclass(frozen=True)
class Pages:
    tensors: list[Any]
    layout: str
    geometry: Geometry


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


def describe(caches: dict[str, Any], specs: dict[str, Any], blocks: int, ranks: int) -> Pages:
    tensors, keys, values, kinds = [], [], [], set()
    for name, spec in specs.items():
        cache = caches[name].view(torch.uint8)
        layout, page_axis, head_axis, token_axis = _layout_of(name, tuple(cache.shape), blocks)
        tokens, size = cache.shape[token_axis], cache.shape[-1]
        if cache.shape[page_axis] * tokens != blocks * spec.block_size:
            raise Unsupported(
                f"{name}, of shape {list(cache.shape)}, does not hold {blocks} blocks of "
                f"{spec.block_size} tokens"
            )
        kinds.add((layout, tokens))
        heads = 1 if head_axis < 0 else cache.shape[head_axis]
        # Ranks with one head may hold copies of it. Storing each rank's own is always right.
        shards = min(ranks, spec.max_tp_shards or ranks) if heads == 1 else ranks
        key_size = size // 2 if layout == "page_head_token_kv" else size
        value_size = 0 if layout == "page_token_latent" else key_size
        # Where the kernel splits a block into several pages, each counts as a layer.
        for part in cache.unflatten(page_axis, (blocks, -1)).unbind(page_axis + 1):
            tensors.append(part)
            keys.append((heads * shards, key_size))
            values.append((heads * shards, value_size))
    if len(kinds) != 1:
        raise Unsupported(f"the layers differ in layout or page size: {sorted(kinds)}")
    ((layout, tokens),) = kinds
    return Pages(tensors, layout, Geometry(keys, values, tokens))


def page_format(config: Any, specs: dict[str, Any], layout: str) -> str:
    layers = config.compilation_config.static_forward_context
    ranks = config.parallel_config.tensor_parallel_size
    return repr(
        [layout, config.cache_config.kv_cache_layout]
        + [
            (
                name,
                layers[name].get_attn_backend().get_name(),
                # The CPU backend packs pages for the instruction set.
                getattr(layers[name], "isa", None),
                str(spec.dtype),
                spec.kv_quant_mode.name,
                # Slots that are not heads do not line up between engines of other sizes.
                ranks if spec.num_head_slots is not None else None,
            )
            for name, spec in specs.items()
        ]
    )
