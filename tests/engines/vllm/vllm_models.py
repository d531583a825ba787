"""Small random checkpoints that vLLM's CPU build can run."""

import torch
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers

SMALL = {
    "vocab_size": 256,
    "hidden_size": 128,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 512,
    # Large enough that the output depends on what the layers attend to.
    "initializer_range": 0.2,
}
# With tied embeddings, one token takes all the probability and a comparison shows nothing.
HYBRID = SMALL | {"max_position_embeddings": 2048, "tie_word_embeddings": False}
LINEAR = HYBRID | {
    "num_hidden_layers": 3,
    "layer_types": ["linear_attention", "linear_attention", "full_attention"],
    "head_dim": 128,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 2,
}
# With AVX-512, vLLM would keep linear attention's states in FP32, and so make its blocks longer.
BF16_STATES = {"mamba_ssm_cache_dtype": "bfloat16"}
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 128}

#: For each family, its configuration and the dtype that it runs in.
HYBRIDS = {
    "Qwen3.5": lambda: (transformers.Qwen3_5TextConfig(**LINEAR), "bfloat16"),
    "Qwen3-Next": lambda: (
        transformers.Qwen3NextConfig(**LINEAR, **EXPERTS, shared_expert_intermediate_size=128),
        "bfloat16",
    ),
    "Gemma 3": lambda: (
        transformers.Gemma3TextConfig(
            **HYBRID | {"num_hidden_layers": 6}, head_dim=32, sliding_window=64
        ),
        "float32",
    ),
    "gpt-oss": lambda: (
        transformers.GptOssConfig(
            **HYBRID, head_dim=64, sliding_window=64, num_local_experts=4, num_experts_per_tok=2
        ),
        "bfloat16",
    ),
    "LFM2": lambda: (
        transformers.Lfm2Config(
            **HYBRID | {"tie_word_embeddings": True},
            layer_types=["conv", "full_attention"],
            conv_dim=128,
            block_dim=128,
        ),
        "bfloat16",
    ),
}


def checkpoint(folder, config, kind=transformers.AutoModelForCausalLM):
    torch.manual_seed(0)
    kind.from_config(config).save_pretrained(folder)
    return folder


def word_tokenizer(**special):
    """Token `n` is "wn", unless `special` names it."""
    names = {number: name for name, number in special.items()}
    words = Tokenizer(models.WordLevel({names.get(n, f"w{n}"): n for n in range(256)}, "w0"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    return words


def with_tokenizer(folder):
    transformers.PreTrainedTokenizerFast(tokenizer_object=word_tokenizer()).save_pretrained(folder)
    return folder


def hybrid(folder, family):
    """Returns the folder and the dtype."""
    config, dtype = HYBRIDS[family]()
    return with_tokenizer(checkpoint(folder, config)), dtype
