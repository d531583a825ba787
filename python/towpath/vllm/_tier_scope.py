"""What shapes the bytes of vLLM's offloaded chunks, besides the tokens that its own keys cover."""

import inspect
import logging
from pathlib import Path
from typing import Any

import vllm
from vllm.config import VllmConfig

from towpath.vllm._identity import computation, digest

_WEIGHT_SUFFIXES = {".safetensors", ".bin", ".pt", ".pth", ".gguf", ".tensors"}

_log = logging.getLogger("towpath")


def chunk_scope(config: Any, *, has_revision: bool) -> str:
    """A digest of it all. `config` is the OffloadingConfig. A revision stands for the weights."""
    engine = _engine_config()
    if engine is None and not has_revision:
        _log.warning(
            "Towpath's tier cannot see vLLM's configuration, so it knows the model only as %r. "
            'Give it a "revision" that changes with the weights, quantisation and RoPE settings.',
            config.model.name,
        )
    parts = [
        _chunk_layout(config),
        engine and _computation(engine),
        None if has_revision or engine is None else _weights(engine.model_config),
    ]
    return digest(parts)


def _chunk_layout(config: Any) -> list[Any]:
    # A chunk has every rank's part, so the rank and the data-parallel replica are left out.
    parallel = config.parallel
    return [
        vllm.__version__,
        [config.model.dtype, config.worker_kv_bytes_per_block],
        [config.cache.tokens_per_hash, config.cache.blocks_per_chunk],
        [[group.group_id, group.tokens_per_block, group.layer_names] for group in config.groups],
        [parallel.world_size, parallel.tp_size, parallel.pp_size],
        [parallel.pcp_size, parallel.dcp_size],
        [config.replicated_layout, config.canonical_layout, config.kv_cache_layout],
    ]


def _engine_config() -> Any:
    """vLLM tells a tier only the model's name, but the scheduler that makes it has the rest."""
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        if isinstance(found := frame.f_locals.get("vllm_config"), VllmConfig):
            return found
    return None


def _computation(engine: Any) -> list[Any]:
    cache, draft = engine.cache_config, engine.speculative_config
    return [
        *computation(engine),
        [engine.attention_config.backend, engine.use_v2_model_runner],
        [cache.mamba_cache_dtype, cache.mamba_ssm_cache_dtype],
        draft and draft.revision,
    ]


def _weights(model: Any) -> Any:
    """The hub's commit, or the files of a local checkpoint by their sizes and times."""
    path = Path(model.model)
    if not path.exists():
        return getattr(model.revision, "resolved", None) or model.revision
    files = sorted(path.iterdir()) if path.is_dir() else [path]
    return [
        (file.name, file.stat().st_size, file.stat().st_mtime_ns)
        for file in files
        if file.suffix in _WEIGHT_SUFFIXES
    ]
