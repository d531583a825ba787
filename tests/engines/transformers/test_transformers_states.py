"""Prefix reuse for models with state-space, convolution or linear-attention layers."""

import pytest
import towpath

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
    "initializer_range": 0.2,
    "tie_word_embeddings": False,
    "pad_token_id": 0,
    "eos_token_id": None,
}
LINEAR = {
    "layer_types": ["linear_attention", "full_attention"],
    "head_dim": 16,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 16,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
}
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
MAMBA2 = {"mamba_n_heads": 8, "mamba_d_head": 16, "mamba_d_state": 8, "mamba_chunk_size": 16}
IN_PIECES = {
    "qwen3_5_text": LINEAR,
    "qwen3_next": {**LINEAR, **EXPERTS, "shared_expert_intermediate_size": 32},
    "olmo_hybrid": LINEAR,
    "lfm2": {"layer_types": ["conv", "full_attention"]},
    "granitemoehybrid": {**MAMBA2, "layer_types": ["mamba", "attention"], "num_local_experts": 4},
    "falcon_h1": {**MAMBA2, "mamba_d_ssm": 128, "head_dim": 16},
    "bamba": {**MAMBA2, "attn_layer_indices": [1]},
    "mamba2": {"num_heads": 8, "head_dim": 16, "n_groups": 1, "state_size": 8, "chunk_size": 16},
    "zamba2": {"layers_block_type": ["mamba", "hybrid"], "mamba_d_state": 8, "chunk_size": 16},
    "zaya": {
        "layer_types": ["hybrid", "hybrid_sliding"],
        "sliding_window": 8,
        "head_dim": 16,
        "num_experts": 4,
        "moe_intermediate_size": 32,
    },
    "nemotron_h": {
        "layers_block_type": ["mamba", "mlp", "attention"],
        "num_hidden_layers": 3,
        "mamba_num_heads": 8,
        "mamba_head_dim": 16,
        "n_groups": 1,
        "ssm_state_size": 8,
        "chunk_size": 16,
    },
}
# These ignore their recurrent state in a pass over several tokens.
IN_STEPS = {
    "mamba": {},
    "falcon_mamba": {},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1, "num_experts": 2},
}
FAMILIES = {**IN_PIECES, **IN_STEPS}
PROMPT, OTHER = torch.randint(1, 128, (2, 1, 300), generator=torch.Generator().manual_seed(1))


def make(family, **settings):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(
        family, **{**SIZES, **FAMILIES.get(family, {}), **settings}
    )
    return transformers.AutoModelForCausalLM.from_config(config).eval()


def leaving(shared, length, offset=0):
    """A prompt that has only its first `shared` tokens in common with PROMPT."""
    return torch.cat([PROMPT[:, :shared], OTHER[:, offset : offset + length - shared]], dim=1)


def reused(cache, prompt, **options):
    """Generates with and without the cache, and checks that all logits agree."""
    settings = {"max_new_tokens": 4, "output_logits": True, "return_dict_in_generate": True}
    output = cache.generate(prompt, do_sample=False, **settings, **options)
    expected = cache.model.generate(prompt, do_sample=False, **settings)
    assert torch.equal(output.sequences, expected.sequences)
    torch.testing.assert_close(output.logits, expected.logits, atol=2e-4, rtol=2e-4)
    return cache.reused_tokens


@pytest.fixture
def node(start_node):
    return start_node(memory="16MiB")


@pytest.mark.parametrize("family", FAMILIES)
def test_hits_have_the_logits_of_a_recompute_after_a_restart(start_node, tmp_path, family):
    disk = ("--disk", tmp_path, "--disk-size", "32MiB")
    first = start_node(*disk, memory="16MiB")
    with PrefixCache(make(family), first.address, state_interval=32) as cache:
        assert reused(cache, PROMPT[:, :90]) == 0
    first.stop()
    address = start_node(*disk, memory="16MiB").address
    with PrefixCache(make(family), address, state_interval=32) as cache:
        assert reused(cache, PROMPT[:, :90]) == 80
        assert reused(cache, PROMPT[:, :120]) == 80
        assert reused(cache, PROMPT[:, :125]) == 112
        assert reused(cache, leaving(60, 75)) == 32
        assert reused(cache, PROMPT[:, :82]) == 80
        assert reused(cache, PROMPT[:, :81]) == (80 if family in IN_STEPS else 64)
        assert reused(cache, PROMPT[:, :1]) == reused(cache, PROMPT[:, :90], salt="other") == 0


def test_a_state_is_kept_where_a_prompt_leaves_a_stored_one(node):
    with PrefixCache(make("qwen3_5_text"), node.address) as cache:
        prompts = [PROMPT[:, :150], leaving(100, 150), leaving(100, 150, offset=7)]
        assert [reused(cache, each) for each in prompts] == [0, 0, 96]


def test_a_long_prompt_keeps_a_bounded_number_of_states(node):
    with PrefixCache(make("mamba2"), node.address, block_tokens=4, state_interval=3) as cache:
        assert reused(cache, PROMPT) == 0
        assert node.status()["namespaces"][0]["blocks"] == 10
        assert reused(cache, leaving(70, 80)) == 64


def test_a_model_that_needs_steps_recomputes_when_that_is_faster(node):
    with PrefixCache(make("mamba"), node.address) as cache:
        assert [reused(cache, PROMPT[:, :n]) for n in (40, 200, 210)] == [0, 0, 192]


@pytest.mark.parametrize("family", ["lfm2", "mamba2", "jamba"])
def test_a_loop_of_ones_own_stores_at_a_block_boundary_and_continues(node, family):
    model = make(family)
    with PrefixCache(model, node.address) as cache, torch.no_grad():
        past = cache.load(PROMPT[:, :48])
        model(PROMPT[:, :48], cache=past, use_cache=True)
        with pytest.raises(towpath.InvalidArgument, match="after 48 tokens, not after these 32"):
            cache.store(PROMPT[:, :32], past)
        cache.store(PROMPT[:, :48], past)

        past = cache.load(PROMPT[:, :60])
        assert cache.reused_tokens == past.get_seq_length() == (59 if family in IN_STEPS else 48)
        logits = model(PROMPT[:, cache.reused_tokens : 60], cache=past, use_cache=True).logits
        torch.testing.assert_close(
            logits[:, -1], model(PROMPT[:, :60]).logits[:, -1], atol=2e-4, rtol=2e-4
        )
        with pytest.raises(towpath.InvalidArgument, match="whole blocks of 16"):
            cache.store(PROMPT[:, :60], past)


@pytest.mark.parametrize("family", ["qwen3_next", "granitemoehybrid", "jamba"])
def test_in_bfloat16_a_hit_repeats_the_miss_exactly(node, family):
    settings = {"max_new_tokens": 4, "output_logits": True, "return_dict_in_generate": True}
    with PrefixCache(make(family, dtype="bfloat16"), node.address) as cache:
        miss, hit = (cache.generate(PROMPT[:, :90], **settings).logits for _ in range(2))
        assert cache.reused_tokens == 80
        assert torch.equal(torch.stack(miss), torch.stack(hit))


def test_an_ignored_state_is_noticed_even_where_it_hardly_changes_the_logits(node):
    model = make("mamba", initializer_range=0.01, dtype="bfloat16")
    with PrefixCache(model, node.address) as cache:
        cache.generate(PROMPT[:, :40], max_new_tokens=1)
        assert cache.load(PROMPT[:, :45]).get_seq_length() == 44


def test_an_earlier_requests_images_do_not_shift_the_positions_after_a_hit(node):
    rope = {"rope_type": "default", "partial_rotary_factor": 0.5, "mrope_section": [2, 1, 1]}
    config = transformers.Qwen3_5Config(
        text_config={**SIZES, **LINEAR, "rope_parameters": rope},
        vision_config={"depth": 1, "hidden_size": 32, "num_heads": 2, "out_hidden_size": 64},
    )
    model = transformers.Qwen3_5ForConditionalGeneration(config).eval()
    with PrefixCache(model, node.address) as cache:
        assert reused(cache, PROMPT[:, :40]) == 0
        model.model.rope_deltas = torch.tensor([[-9]])
        assert reused(cache, PROMPT[:, :45]) == 32


def test_long_rope_bypasses_the_cache_past_its_threshold(node):
    rope = {
        "rope_type": "longrope",
        "short_factor": [1.0] * 8,
        "long_factor": [4.0] * 8,
        "original_max_position_embeddings": 64,
    }
    model = make("lfm2", rope_parameters=rope, max_position_embeddings=256)
    with PrefixCache(model, node.address, state_interval=32) as cache:
        assert [reused(cache, PROMPT[:, :n]) for n in (40, 45, 100, 100)] == [0, 32, 0, 0]


def test_a_lost_node_costs_only_the_reuse(node):
    with PrefixCache(make("falcon_h1"), node.address) as cache:
        reused(cache, PROMPT[:, :50])
        node.kill()
        assert reused(cache, PROMPT[:, :50]) == 0


def test_the_probe_leaves_a_model_in_training():
    model = make("lfm2").train()
    with PrefixCache(model, memory="1MiB"):
        assert all(module.training for module in model.modules())


@pytest.mark.parametrize("family", ["recurrent_gemma", "rwkv", "minimax"])
def test_a_model_that_keeps_its_states_elsewhere_is_refused_by_name(family):
    model = make(family, num_hidden_layers=3)
    with pytest.raises(towpath.Unsupported, match=type(model).__name__):
        PrefixCache(model, memory="1MiB")


def test_a_model_that_does_not_continue_from_its_state_is_refused_by_name():
    def halve_state(_, __, arguments):
        if arguments["cache"].has_previous_state(0):
            arguments["cache"].layers[0].recurrent_states[0].mul_(0.5)

    model = make("mamba2")
    model.register_forward_pre_hook(halve_state, with_kwargs=True)
    with pytest.raises(towpath.Unsupported, match=r"Mamba2ForCausalLM.*not those of a recompute"):
        PrefixCache(model, memory="1MiB")
