"""What shapes the bytes of SGLang's pages. Its own keys cover only the served name."""

from sglang.srt.runtime_context import get_model, get_serving, get_spec
from sglang.srt.speculative.spec_info import SpeculativeAlgorithm

# Settings that only choose or verify tokens are left out, since a page holds accepted tokens.
_DRAFT_SETTINGS = (
    "speculative_algorithm",
    "speculative_draft_model_path",
    "speculative_draft_model_revision",
    "speculative_draft_model_quantization",
    "speculative_draft_load_format",
    "speculative_draft_kv_cache_dtype",
    "speculative_draft_window_size",
    "speculative_draft_sink_size",
    "speculative_dflash_draft_kv_ring",
    "speculative_enable_w4a4_mxfp4_megamoe",
    "enable_multi_layer_eagle",
)


def describe_weights() -> list[str]:
    """Call this for each use, since the answer changes when weights are updated."""
    model = get_model()
    described = (
        model.model_path,
        model.revision,
        model.quantization,
        model.quantization_param_path,
        model.json_model_override_args,
        get_serving().weight_version,
    )
    return [str(each) for each in (*described, *_draft())]


def _draft() -> list[object]:
    """Empty without a draft model, so that such an engine finds what earlier releases stored.

    It goes into the keys of every pool, because SGLang packs some drafts' layers into the
    target's own pages.
    """
    spec = get_spec()
    if not SpeculativeAlgorithm.from_string(spec.speculative_algorithm).has_draft_model():
        return []
    settings = [getattr(spec, name) for name in _DRAFT_SETTINGS]
    # A multi-layer draft runs one layer for each step, and each has its own KV.
    layers = spec.speculative_num_steps if spec.enable_multi_layer_eagle else None
    return [*settings, layers, get_model().decrypted_draft_config_file]
