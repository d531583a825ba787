"""Prefix reuse, on small models with random weights, and the example on a real one."""

import re
import subprocess
import sys

import pytest
from processes import ROOT

REASON = "transformers is tested by `scripts/test engines`"
torch = pytest.importorskip("torch", reason=REASON)
transformers = pytest.importorskip("transformers", reason=REASON)
PrefixCache = pytest.importorskip("towpath.transformers").PrefixCache

SIZES = {
    "vocab_size": 128,
    "hidden_size": 64,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "initializer_range": 0.3,
    "pad_token_id": 0,
    "eos_token_id": None,
}
WINDOW = {
    "sliding_window": 8,
    "layer_types": ["sliding_attention", "full_attention"],
    "head_dim": 16,
}
LATENT = {"kv_lora_rank": 24, "q_lora_rank": 16, "qk_rope_head_dim": 8, "qk_nope_head_dim": 16}
LONG_ROPE = {"rope_type": "longrope", "short_factor": [1.0] * 8, "long_factor": [4.0] * 8}
FAMILIES = {
    "llama": {},
    "gemma3_text": WINDOW,
    "gpt_oss": {**WINDOW, "num_local_experts": 4, "num_experts_per_tok": 2},
    "deepseek_v3": {**LATENT, "v_head_dim": 12, "num_key_value_heads": 4},
}
PROMPT = torch.randint(1, 128, (1, 100), generator=torch.Generator().manual_seed(1))


def make(family="llama", seed=0, **settings):
    torch.manual_seed(seed)
    config = transformers.AutoConfig.for_model(family, **{**SIZES, **settings})
    return transformers.AutoModelForCausalLM.from_config(config).eval()


def reused(cache, length, **options):
    """Generates with and without the cache, and checks that all logits agree."""
    settings = {"max_new_tokens": 6, "output_logits": True, "return_dict_in_generate": True}
    expected = cache.model.generate(PROMPT[:, :length], do_sample=False, **settings)
    output = cache.generate(PROMPT[:, :length], do_sample=False, **settings, **options)
    assert torch.equal(output.sequences, expected.sequences)
    torch.testing.assert_close(output.logits, expected.logits, atol=1e-3, rtol=1e-3)
    return cache.reused_tokens


@pytest.fixture
def node(start_node):
    return start_node(memory="16MiB")


@pytest.mark.parametrize("family", FAMILIES)
def test_a_prefix_is_reused_and_one_token_is_left_to_compute(node, family):
    with PrefixCache(make(family, **FAMILIES[family]), node.address) as cache:
        assert [reused(cache, length) for length in (50, 90, 80, 5)] == [0, 48, 64, 0]
        assert reused(cache, 90, salt="other") == reused(cache, 90, extra="adapter") == 0


def test_long_rope_shares_nothing_across_its_threshold(node):
    limits = {"original_max_position_embeddings": 64, "max_position_embeddings": 256}
    with PrefixCache(make("phi3", rope_parameters=LONG_ROPE, **limits), node.address) as cache:
        assert [reused(cache, n) for n in (40, 64, 100, 90, 50)] == [0, 32, 0, 80, 48]


def test_a_hit_that_phi_would_drop_is_not_used_and_the_rest_is_stored(node):
    limits = {"original_max_position_embeddings": 64, "max_position_embeddings": 256}
    with PrefixCache(make("phi3", rope_parameters=LONG_ROPE, **limits), node.address) as cache:
        assert [reused(cache, n) for n in (70, 65, 100, 100)] == [0, 0, 0, 96]


def test_dynamic_rope_bypasses_the_cache_past_its_threshold(node):
    rope = {"rope_type": "dynamic", "factor": 2.0}
    model = make(rope_parameters=rope, max_position_embeddings=64)
    with PrefixCache(model, node.address) as cache:
        assert reused(cache, 40) == 0
        for length in (100, 100, 90):
            cache.generate(PROMPT[:, :length], max_new_tokens=1)
            assert cache.reused_tokens == 0
        assert reused(cache, 56) == 32


def test_other_weights_dtypes_or_scaling_miss_under_one_name(node):
    yarn = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32}
    models = [make(), make(seed=1), make(rope_parameters=yarn), make().double(), make()]
    assert [reused(PrefixCache(each, node.address), 50) for each in models] == [0, 0, 0, 0, 48]
    cache = PrefixCache(models[0], node.address)
    with torch.no_grad():
        models[0].model.layers[0].self_attn.k_proj.weight[3, 5] += 1
    assert [reused(cache, 50), reused(cache, 50)] == [0, 48]


def test_batches_padding_and_beams_bypass_the_cache(node):
    model = make()
    cache = PrefixCache(model, node.address)
    reused(cache, 100)
    padded = (torch.arange(100) >= 3)[None].long()
    for ids, options in [
        (PROMPT.repeat(2, 1), {}),
        (PROMPT, {"attention_mask": padded}),
        (PROMPT, {"num_beams": 2}),
    ]:
        output = cache.generate(ids, max_new_tokens=4, **options)
        assert torch.equal(output, model.generate(ids, max_new_tokens=4, **options))
        assert cache.reused_tokens == 0


def test_a_lost_node_costs_only_the_reuse_and_a_new_one_is_used(node, start_node):
    cache = PrefixCache(make(), node.address)
    reused(cache, 50)
    node.kill()
    assert reused(cache, 50) == 0
    start_node(memory="16MiB", listen=node.address)
    assert [reused(cache, 50), reused(cache, 50)] == [0, 48]


def test_the_example_reuses_a_real_models_prefix_after_a_restart():
    output = subprocess.check_output([sys.executable, ROOT / "examples/prefix_reuse.py"], text=True)
    assert re.findall(r"reused (\d+) of", output) == ["0", "992"]
