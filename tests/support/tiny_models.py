"""Finds the model types of transformers that have experts, and makes a tiny model of each."""

import copy
import dataclasses
import functools
import importlib
import re
from pathlib import Path

import torch
import transformers
from huggingface_hub.errors import StrictDataclassError
from transformers import CONFIG_MAPPING, PreTrainedConfig

HIDDEN, WIDTH, EXPERTS, LAYERS = 64, 40, 4, 5

# A config gets those of these values that it has keys for.
SMALL = {
    HIDDEN: "hidden_size d_model out_hidden_size text_hidden_size output_dim vision_output_dim "
    "projector_input_dim projector_output_dim projector_hidden_size projection_hidden_size "
    "embed_dim linear_output_size audio_hidden_size vision_hidden_size downsample_hidden_size "
    "adapter_in_dim adapter_out_dim adapter_input_size projection_hidden_dim decoder_dim "
    "thinker_hidden_size codebook_dim",
    48: "intermediate_size d_ff encoder_ffn_dim decoder_ffn_dim ffn_hidden_size mlp_dim "
    "intermediate_size_mlp dense_intermediate_size shared_intermediate_size share_expert_dim "
    "shared_expert_intermediate_size moe_shared_expert_intermediate_size "
    "shared_experts_intermediate_size mlp_only_intermediate_size",
    WIDTH: "moe_intermediate_size expert_ffn_hidden_size",
    EXPERTS: "num_experts num_local_experts n_routed_experts moe_num_experts",
    LAYERS: "num_hidden_layers num_layers n_layers encoder_layers decoder_layers "
    "num_decoder_layers",
    2: "num_attention_heads num_key_value_heads num_heads n_heads kv_n_heads "
    "encoder_attention_heads decoder_attention_heads num_experts_per_tok moe_k moe_topk moe_top_k "
    "top_k_experts num_experts_per_token zero_expert_num linear_num_key_heads "
    "linear_num_value_heads linear_num_heads index_n_heads mamba_n_heads mamba_num_heads "
    "swa_num_attention_heads swa_num_key_value_heads o_groups",
    1: "n_group topk_group n_groups",
    32: "head_dim d_kv kv_lora_rank q_lora_rank o_lora_rank v_head_dim index_head_dim "
    "linear_key_head_dim linear_value_head_dim linear_head_dim mamba_head_dim swa_head_dim",
    16: "qk_rope_head_dim qk_nope_head_dim mamba_d_state ssm_state_size mamba_chunk_size "
    "chunk_size",
    128: "vocab_size vocab_size_per_layer_input unpadded_vocab_size position_embedding_size "
    "codebook_size",
    0: "pad_token_id blank_token_id",
    None: "eos_token_id bos_token_id",
}
SMALL = {key: value for value, keys in SMALL.items() for key in keys.split()}

# What is beside the language model is never run, and only has to be small.
TOWER = SMALL | dict.fromkeys(["depth", "num_hidden_layers", "num_layers", "encoder_layers"], 1)

# What a type needs besides, or instead.
MIXED = ["linear_attention", "full_attention"] * 2 + ["full_attention"]
MROPE = {"rope_type": "default", "mrope_section": [2, 3, 3]}
OWN = {
    "bailing_hybrid": {"layer_types": MIXED},
    "dbrx": {"attn_config": {"kv_n_heads": 2, "rope_theta": 1e4, "clip_qkv": 8.0}},
    "deepseek_ocr2_text": {"mlp_layer_types": ["dense"] + ["sparse"] * 4},
    "dots1": {"n_shared_experts": 1},
    "dots3_note_text": {"per_layer_config": {}, "layer_types": ["indexed_attention"] * LAYERS},
    "dots3_note_vision_encoder": {"num_hidden_layers": 2, "pyramid_num_routed": [0, 2]},
    "gemma4_text": {"enable_moe_block": True},
    "glm4v_moe_text": {"rope_parameters": MROPE},
    "glm5_next_text": {"qk_rope_head_dim": 0},
    "granitemoehybrid": {"layer_types": MIXED, "mamba_d_head": 64},
    "hy_v4_vl_text": {"rope_parameters": MROPE},
    "kolibri1_1": {"index_num_heads": 1},
    "lfm2_moe": {"layer_types": ["conv"] + ["full_attention"] * 4},
    "longcat_flash": {"head_dim": 16},
    "mimo_v2_flash": {"num_key_value_heads": 1},
    "nemotron_h": {"hybrid_override_pattern": "ME*E-"},
    "qwen3_omni_moe_talker_text": {"shared_expert_intermediate_size": 48},
    "qwen4_exp_text": {
        "indexer_n_heads": 2,
        "indexer_kv_heads": 1,
        "indexer_head_dim": 32,
        "indexer_budget": 16,
        "indexer_compress_ratio": 4,
    },
    "radio": {"video_temporal_patch_size": 2, "max_img_size": 224},
    "step3p5": {"sliding_window": 16},
    "zaya": {"num_experts_per_tok": 1},
}


def has_experts(config):
    nested = (getattr(config, key, None) for key in config.sub_configs)
    return any("expert" in key and not key.startswith("_") for key in vars(config)) or any(
        has_experts(each) for each in nested if isinstance(each, PreTrainedConfig)
    )


@functools.cache
def types_with_experts():
    """Those whose default config has a key about experts, or holds a config that has."""
    found = []
    for name in CONFIG_MAPPING:
        try:
            config = CONFIG_MAPPING[name]()
        except StrictDataclassError:
            # Its defaults are not valid. `folders_with_experts` checks that none is missed so.
            continue
        if has_experts(config):
            found.append(name)
    return found


def folders_with_experts():
    """The same by another way: the folders of transformers whose code has a class of experts."""
    files = Path(transformers.__file__).parent.glob("models/*/modeling_*.py")
    pattern = re.compile(r"^class \w*(Experts|Moe|MoE)\w*\(", re.MULTILINE)
    return {file.parent.name for file in files if pattern.search(file.read_text())}


def tiny_values(default, more, is_language=True):
    """The values of a config.json that has only what differs from the type's defaults."""
    keys = {field.name for field in dataclasses.fields(default)}
    values = {key: value for key, value in (SMALL if is_language else TOWER).items() if key in keys}
    if default.model_type:
        values["model_type"] = default.model_type
    is_wrapper = False
    for key in default.sub_configs:
        if isinstance(nested := getattr(default, key, None), PreTrainedConfig):
            holds_text = is_language and key in ("text_config", "thinker_config")
            values[key] = tiny_values(nested, more, holds_text)
            is_wrapper = is_wrapper or holds_text
    if type(default).__name__ == "Qwen3OmniMoeTalkerConfig":
        values["spatial_merge_size"] = 2
    values |= OWN.get(default.model_type, {})
    return values | more if is_language and not is_wrapper else values


def config_of(values):
    return CONFIG_MAPPING[values["model_type"]].from_dict(copy.deepcopy(values))


def class_of(config):
    tasks = "IMAGE_TEXT_TO_TEXT MULTIMODAL_LM CAUSAL_LM SEQ_TO_SEQ_CAUSAL_LM TOKEN_CLASSIFICATION"
    for task in tasks.split():
        if type(config) in (classes := getattr(transformers, f"MODEL_FOR_{task}_MAPPING")):
            return classes[type(config)]
    # The language model within a multimodal one has no task of its own.
    code = importlib.import_module(type(config).__module__.replace("configuration_", "modeling_"))
    return next(
        kind
        for name, kind in vars(code).items()
        if name.endswith("TextModel") and kind.config_class is type(config)
    )


def tiny_model(config):
    """Its gates and ups are large enough to reach the usual clamps, and its biases are not zero."""
    kind = class_of(config)
    with torch.device("meta"):
        size = sum(each.numel() for each in kind(copy.deepcopy(config)).parameters())
    assert size < 30e6, f"{size} parameters are too many"
    torch.manual_seed(0)
    model = kind(config).eval()
    for name, parameter in model.named_parameters():
        if re.search(r"\.experts\.|mlp\.(in|out)put_linear", name):
            is_down = re.search(r"down_proj|w2|wo\.|fc2|output_linear", name)
            parameter.data.normal_(0, 0.01 if is_down else 0.75)
        elif re.search(r"\.(gate|router)\.", name) and not parameter.any():
            parameter.data.normal_(0, 0.1)
    return model
