"""SGLang's settings that shape a page's bytes, where they depart from their defaults.

An engine with no departure has the keys that the first release gave it.
"""

import fnmatch
import functools
import os
from typing import Any

import msgspec
from sglang.srt.arg_groups.arg_utils import namespace_of
from sglang.srt.runtime_context import get_context, get_model
from sglang.srt.server_args import ServerArgs

# In these groups every setting counts that is not listed, so a new one costs at worst a miss.
_NEUTRAL = {
    "model": """model_path revision quantization quantization_param_path json_model_override_args
        decrypted_draft_config_file dtype kv_cache_dtype load_format model_loader_extra_config
        trust_remote_code context_length disable_normalize_embedding *tool_call* *_save_path
        *_export_path startup_weight_load_mode custom_weight_loader *weight_loader_* download_dir
        engine_info_bootstrap_port modelexpress_config model_checksum delete_ckpt_after_loading
        checkpoint_engine_* weight_cache_*""",
    "lora": """enable_lora* max_* lora_paths *_policy lora_backend lora_strict_loading
        lora_use_virtual_experts lora_drain_wait_threshold""",
    "mm": """*able_multimodal *attention_backend *broadcast* *cache* mm_enable_dp_encoder
        *_worker_num allow* media_url_* limit_* mm_feature_transport trust_mm_content_hashes""",
    "exec.dllm": "dllm_fdfo",
}
# The other groups under "exec" are mostly about kernels, graphs and communication. There, a setting
# counts if its name speaks of a number format or an approximation.
_LOSSY = """*dtype* *quant_* enable_*fp4* enable_*fp8* enable_*int8* *precis* *bounded_replay
    kt_weight_path kt_method kt_num_gpu_experts kt_max_deferred_* enable_mis"""
# A state pool's geometry has this one.
_IN_GEOMETRY = "mamba_ssm_dtype"
_VARIABLES = (
    "SGLANG_EXTERNAL_MODEL_PACKAGE",
    "SGLANG_EXTERNAL_MM_PROCESSOR_PACKAGE",
    "SGLANG_SIMULATE_UNIFORM_EXPERTS",
    "SGLANG_SIMULATE_ROUND_ROBIN_EXPERTS",
)


def departures() -> dict[str, Any]:
    found, model = {}, get_model()
    for group, defaults in _counted().items():
        top, *inner = group.split(".")
        settings = functools.reduce(getattr, inner, get_context().config_bag(top))
        for name, default in defaults.items():
            # SGLang turns many a None into False, or into an empty collection, as it starts.
            if (value := getattr(settings, name)) != default and (value or default):
                found[name] = sorted(value) if isinstance(value, set | frozenset) else value
    if model.load_format == "dummy":
        found["load_format"] = "dummy"
    # A page's geometry has the dtype of its tensors. That is the model's only if the cache has none
    # of its own, and it is the same for all FP4 recipes.
    if model.kv_cache_dtype != "auto" and model.dtype != "auto":
        found["dtype"] = model.dtype
    if "fp4" in model.kv_cache_dtype or "mx" in model.kv_cache_dtype:
        found["kv_cache_dtype"] = model.kv_cache_dtype
    return found | {name: os.environ[name] for name in _VARIABLES if os.environ.get(name)}


@functools.cache
def _counted() -> dict[str, dict[str, Any]]:
    """For each group, the defaults of the settings that count."""
    counted: dict[str, dict[str, Any]] = {}
    groups = namespace_of(ServerArgs)
    for field in msgspec.structs.fields(ServerArgs):
        name, group = field.name, groups.get(field.name, "")
        if group in _NEUTRAL:
            counts = not _matches(name, _NEUTRAL[group])
        else:
            counts = group.startswith("exec.") and _matches(name, _LOSSY) and name != _IN_GEOMETRY
        if counts:
            has_factory = field.default_factory is not msgspec.NODEFAULT
            default = field.default_factory() if has_factory else field.default
            counted.setdefault(group, {})[name] = default
    return counted


def _matches(name: str, patterns: str) -> bool:
    return any(fnmatch.fnmatchcase(name, each) for each in patterns.split())
