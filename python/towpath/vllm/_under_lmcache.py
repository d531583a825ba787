"""What LMCache's keys leave out of the vLLM that it runs in. They have the model's path."""

import dataclasses
from collections.abc import Callable
from typing import Any

from vllm.v1.worker.worker_base import WorkerBase

from towpath._block_bypasses import Bypass
from towpath._callers import calling, wrap_before
from towpath.vllm._departures import departures, departures_in, tunes_attention, weights_version
from towpath.vllm._identity import depends_on_length, digest

_UPDATES = ("reload_weights", "update_weights", "reset_weights", "apply_model")


def lmcache_scope(config: Any, has_revision: bool, on_update: Callable[..., None]) -> list[object]:
    """Empty for a named model that runs as its checkpoint says. Raises `Bypass` if it is unknown.

    Workers write into their copies of the model's configuration, so this takes only what the user
    gave. That is the same in the scheduler's process, which may look chunks up too.
    """
    model = config.model_config
    for flag, is_on in (
        ("--enable-lora", config.lora_config),
        ("--enable-prompt-embeds", model.enable_prompt_embeds),
    ):
        if is_on:
            raise Bypass(
                "unkeyed_input",
                f"vLLM runs with {flag}, but LMCache's keys cover only a request's tokens and "
                "media. Use TowpathConnector, whose keys cover adapters and embeddings.",
            )
    if worker := calling(WorkerBase):
        for method in (each for each in _UPDATES if hasattr(worker, each)):
            wrap_before(worker, method, on_update)
        wrap_before(worker.get_model(), "load_weights", on_update)
    found = departures(config) | departures_in(model, "multimodal_config") | _given(config)
    found.pop("attn_temperature_tuning", None)
    version = weights_version(config, has_revision=has_revision)
    return [digest(found, version)] if found or version else []


def _given(config: Any) -> dict[str, Any]:
    model, cache, draft = config.model_config, config.cache_config, config.speculative_config
    media, overrides = model.multimodal_config, model.hf_overrides
    is_stored_quantized = bool(getattr(model.hf_config, "quantization_config", None))
    recipe = getattr(model, "quantization_config", None)
    given = {
        # A function has no lasting name, so its result stands for it.
        "hf_overrides": model.hf_config.to_dict() if callable(overrides) else overrides,
        "hf_config_path": model.hf_config_path and model.hf_config.to_dict(),
        "max_model_len": depends_on_length(model) and model.max_model_len,
        "quantization": not is_stored_quantized and model.quantization,
        "quantization_config": recipe and dataclasses.asdict(recipe),
        "untuned_attention": tunes_attention(model) is False,
        "disable_sliding_window": model.disable_sliding_window,
        # LMCache sees all quantised caches as bytes.
        "cache_dtype": cache.cache_dtype != "auto" and [cache.cache_dtype, model.dtype],
        "skipped_layers": cache.kv_cache_dtype_skip_layers,
        "mm_processor_kwargs": media and media.mm_processor_kwargs,
        "video_pruning_rate": media and media.video_pruning_rate,
        "draft": draft and draft.use_eagle() and [draft.method, draft.model],
    }
    return {name: value for name, value in given.items() if value}
