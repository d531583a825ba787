"""The settings of vLLM that shape keys and values, and that `computation` does not name.

A setting counts unless it is listed here as neutral, so one that a later vLLM or a fork adds costs
at worst a miss. It counts only where it departs from its default. An engine with no departure
therefore has the keys that the first release gave it.

Neutral are the settings that `computation` or a page's format already covers, those that act before
the embeddings or after the last layer, and those that only choose between kernels.
"""

import dataclasses
import fnmatch
from typing import Any

from vllm import envs
from vllm.platforms import current_platform

from towpath._block_bypasses import Bypass
from towpath._checkpoint_files import NAME_THEM, checkpoint_version, is_commit
from towpath.vllm._experts import KEY
from towpath.vllm._experts.settings import ExpertSettings
from towpath.vllm._identity import depends_on_length

_NEUTRAL = {
    "model_config": """model model_weights served_model_name revision hf_config_path hf_overrides
        hf_token config_format trust_remote_code dtype quantization quantization_config model_impl
        max_model_len spec_target_max_model_len disable_sliding_window multimodal_config runner
        convert seed *tokenizer* allowed_*media* allow_deprecated_quantization enforce_eager
        *logprobs* return_sampling_mask use_fp64_gumbel enable_trace_replay disable_cascade_attn
        enable_prompt_embeds *generation_config *sleep* enable_nccl_comm_suspend
        enable_cumem_allocator logits_processors io_processor_plugin renderer_num_workers
        pooler_config""",
    "cache_config": """*block_size *page_size_padded prefix_* enable_prefix_caching cache_dtype
        kv_cache_dtype_skip_layers gpu_memory_utilization kv_cache_memory_bytes is_attention_free
        num_gpu_blocks_override sliding_window mamba_cache_* mamba_ssm_cache_dtype *replayssm*
        enable_mamba_shared_prefix_checkpoint kv_sharing_fast_prefill kv_offloading_*""",
    "attention_config": """*backend backend_per_kind flash_attn_* flex_attn_* *split*
        use_trtllm_attention disable_flashinfer_q_quantization hisparse_config sparse_mla_*""",
    "load_config": """load_format model_loader_extra_config download_dir safetensors_* device
        use_tqdm_on_load pt_load_map_location""",
    "multimodal_config": """mm_processor_kwargs media_io_kwargs video_pruning_rate
        language_model_only limit_per_prompt *mm_embed* mm_device_do_normalize *_cache_*
        mm_hasher_algorithm mm_encoder_only mm_encoder_tp_mode *backend *_save_* *ipc*
        interleave_mm_strings skip_mm_profiling""",
    "lora_config": """lora_dtype target_modules enable_tower_connector_lora max_* default_mm_loras
        fully_sharded_loras specialize_active_lora""",
}

# Most of vLLM's variables are about addresses and kernels. These, with their defaults, change what
# a model computes, its precision, or the order of a page's bytes.
_VARIABLES = {
    "VLLM_MOE_ROUTING_SIMULATION_STRATEGY": "",
    "VLLM_ROCM_SHUFFLE_KV_CACHE_LAYOUT": False,
    "VLLM_ROCM_QUICK_REDUCE_QUANTIZATION": "NONE",
    "VLLM_ROCM_USE_AITER_MOE_A4W4_DSV4": None,
    "VLLM_MARLIN_INPUT_DTYPE": None,
    "VLLM_HUMMING_ONLINE_QUANT_CONFIG": None,
    "VLLM_HUMMING_INPUT_QUANT_CONFIG": None,
    "VLLM_CPU_INT4_W4A8": True,
    "VLLM_USE_DEEP_GEMM_E8M0": True,
    "VLLM_B12X_MOE_FP4_FORCE_A16": False,
    "VLLM_DEEPEPLL_NVFP4_DISPATCH": False,
    "VLLM_FLASHINFER_MOE_A2A_LOW_PRECISION_COMBINE": False,
    "VLLM_KIMI_K3_AUX_ATTN_RES_STREAM": False,
}
_FORMATS_OF_FILES = {
    *("auto", "hf", "safetensors", "fastsafetensors", "instanttensor", "pt", "npcache", "mistral"),
    *("gguf", "bitsandbytes", "runai_streamer", "runai_streamer_sharded", "sharded_state"),
}
_DRAFT_SETTINGS = ("revision", "code_revision", "quantization", "parallel_drafting")


def departures(config: Any) -> dict[str, Any]:
    """Those that affect every block."""
    found: dict[str, Any] = {}
    for section in ("model_config", "cache_config", "attention_config", "load_config"):
        found |= departures_in(config, section)
    for name, default in _VARIABLES.items():
        if (value := getattr(envs, name, default)) != default:
            found[name] = value
    if draft := config.speculative_config:
        found |= {f"draft.{n}": value for n in _DRAFT_SETTINGS if (value := getattr(draft, n))}
    return found | _additional(config.additional_config) | _implied(config)


def departures_in(owner: Any, section: str) -> dict[str, Any]:
    settings, neutral = getattr(owner, section), _NEUTRAL[section].split()
    return {
        f"{section}.{field.name}": value
        for field in (dataclasses.fields(settings) if settings else ())
        if field.init
        and not any(fnmatch.fnmatchcase(field.name, each) for each in neutral)
        and (value := getattr(settings, field.name)) != _default(field)
    }


def draft_version(config: Any) -> str | None:
    """Of a draft with a checkpoint of its own. Its layers' keys and values are in every block."""
    draft = config.speculative_config and config.speculative_config.draft_model_config
    if not draft or draft.model == config.model_config.model:
        return None
    return _version_of(draft, config.load_config)


def weights_version(config: Any, *, has_revision: bool) -> list[Any]:
    """For those who cannot see the loaded weights. Raises `Bypass` if the files do not tell."""
    model, loading = config.model_config, config.load_config
    if ExpertSettings.within(config.additional_config) and not has_revision:
        raise Bypass(
            "unknown_weights",
            f"under {KEY}, only TowpathConnector can see which weights and quantisation the "
            'experts\' hosts have. Use it, or give a "revision" that changes with them too.',
        )
    if loading.load_format == "dummy":
        return ["dummy"]
    if has_revision:
        return []
    if loading.load_format not in _FORMATS_OF_FILES:
        why = f"weights loaded as {loading.load_format} need not be those of the model's files"
    elif (version := _version_of(model, loading)) or is_commit(model.revision):
        return [version or model.revision, loading.load_format, draft_version(config)]
    else:
        why = f"neither the files nor the commit of {model.model!r} can be found"
    raise Bypass("unknown_weights", f"{why}. {NAME_THEM}")


def tunes_attention(model: Any) -> bool | None:
    """Whether Llama 4 scales its queries by their position. None for any other model."""
    if model.hf_text_config.model_type != "llama4_text":
        return None
    given = model.try_get_generation_config() | model.override_generation_config
    return bool(given.get("attn_temperature_tuning", model.max_model_len > 32768))


def _version_of(model: Any, loading: Any) -> str | None:
    # For a model in object storage, `model` is a folder with only its configuration.
    return getattr(model.revision, "resolved", None) or checkpoint_version(
        model.model_weights or model.model, model.revision, loading.download_dir
    )


def _default(field: Any) -> Any:
    if hasattr(field.default, "get_default"):
        return field.default.get_default(call_default_factory=True)
    has_factory = field.default_factory is not dataclasses.MISSING
    return field.default_factory() if has_factory else field.default


def _additional(given: Any) -> dict[str, Any]:
    """The settings of a platform's plugin. vLLM itself keeps only its choice of kernels there."""
    if not isinstance(given, dict):
        return {"additional_config": given.compute_hash()}
    own = {name: value for name, value in given.items() if not name.startswith(("gdn_", "kda_"))}
    # What the hosts compute is part of the weights' fingerprint, wherever they are.
    if settings := ExpertSettings.within(given):
        own[KEY] = [settings.local_layers, settings.local_ids]
    return {"additional_config": own} if own else {}


def _implied(config: Any) -> dict[str, Any]:
    """What vLLM derives from neutral settings, or from the machine."""
    model, found = config.model_config, dict[str, Any]()
    # AMD's MI300 encodes FP8 otherwise, under the same name and backends.
    if config.cache_config.cache_dtype.startswith("fp8") and current_platform.is_fp8_fnuz():
        found["fp8"] = "fnuz"
    # The frequencies were picked before vLLM shortened the length to fit its memory.
    if model.original_max_model_len == -1 and depends_on_length(model):
        found["max_model_len"] = "fitted"
    # Llama 4 writes this into the configuration, but only into its workers' copies.
    tunes = tunes_attention(model)
    if tunes is not None and tunes != bool(model.hf_text_config.attn_temperature_tuning):
        found["attn_temperature_tuning"] = tunes
    return found
