"""What changes a model's output and is not in its `state_dict` is a miss, or a counted bypass."""

import contextlib
import copy
import hashlib
import json
import random
import sys

import pytest
import test_transformers_states as stateful
import towpath
from test_transformers import FAMILIES, PROMPT, PrefixCache, make, reused, torch, transformers
from towpath._weight_sums import weight_sums
from towpath.transformers._weights import Weights


@pytest.fixture
def node(start_node):
    return start_node(memory="16MiB")


def first(model):
    return model.model.layers[0]


class Scaled(torch.nn.Module):
    def __init__(self, inner, by):
        super().__init__()
        self.inner, self.settings = inner, {"by": by}

    def forward(self, x):
        return self.inner(x) * self.settings["by"] * STRENGTH


STRENGTH = 1.0


def with_own_config(model):
    attention = first(model).self_attn
    attention.config = copy.deepcopy(model.config)
    attention.config._attn_implementation = "eager"


CHANGES = {
    "a buffer": lambda m: m.model.rotary_emb.inv_freq.mul_(0.5),
    "a buffer's data": lambda m: m.model.rotary_emb.inv_freq.data.mul_(0.5),
    "eps": lambda m: setattr(first(m).input_layernorm, "variance_epsilon", 0.5),
    "scaling": lambda m: setattr(first(m).self_attn, "scaling", 1.0),
    "rope's scaling": lambda m: setattr(m.model.rotary_emb, "attention_scaling", 2.0),
    "an activation": lambda m: setattr(first(m).mlp, "act_fn", torch.nn.Tanh().eval()),
    "attention": lambda m: m.set_attn_implementation("eager"),
    "a layer's config": with_own_config,
    "data": lambda m: first(m).self_attn.k_proj.weight.data[3, 5].add_(1),
    "a large tensor's data": lambda m: first(m).mlp.up_proj.weight.data.mul_(2),
    "one value of a large tensor": lambda m: first(m).mlp.up_proj.weight.data[301, 2].add_(1),
    "a neuron": lambda m: first(m).mlp.down_proj.weight.data[:, 300].zero_(),
    "dtype": lambda m: m.double(),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_misses_whether_it_comes_before_or_after_the_cache_is_made(node, change):
    model, other = make(intermediate_size=512), make(intermediate_size=512)
    with PrefixCache(model, node.address) as cache:
        assert reused(cache, 50) == 0
        CHANGES[change](model)
        assert [reused(cache, 50), reused(cache, 50)] == [0, 48]
        assert not cache.bypasses
    CHANGES[change](other)
    assert reused(PrefixCache(other, node.address), 50) == 48


def test_negating_an_input_channel_misses_although_the_sums_stay_the_same(node):
    cache = PrefixCache(make(), node.address)
    weight = first(cache.model).self_attn.q_proj.weight.data
    sums = list(weight_sums(weight))
    reused(cache, 50)
    weight[:, 1].neg_()
    assert list(weight_sums(weight)) == sums
    assert [reused(cache, 50), reused(cache, 50)] == [0, 48]


def test_a_checkpoint_with_a_negated_channel_misses_in_a_later_process(node, monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    twin = make()
    first(twin).self_attn.q_proj.weight.data[:, 1].neg_()
    for expected in (0, 48):
        for model in (make(), twin):
            monkeypatch.setattr("towpath._weight_sums._first_signs", {})
            assert reused(PrefixCache(model, node.address), 50) == expected


@pytest.mark.parametrize("seed", range(20))
def test_a_write_to_any_row_or_column_of_a_large_matrix_is_seen(seed):
    choose = random.Random(seed)
    shape = [
        choose.choice([choose.randrange(130, 3000), 2 ** choose.randrange(8, 12)]) for _ in "rc"
    ]
    model = torch.nn.Module()
    matrix = torch.zeros(shape, dtype=torch.bfloat16)
    model.register_buffer("matrix", matrix.T if seed % 2 else matrix)
    weights, digests = Weights(model, reads_all=False), set()
    for lines in (matrix.data, matrix.data.T):
        for line in (0, choose.randrange(1, len(lines) - 1), -1):
            lines[line] += 1
            digests.add(weights.digest([model.matrix]))
    assert len(digests) == 6


@pytest.mark.parametrize("seed", range(20))
def test_a_write_to_a_few_values_of_a_large_tensor_is_seen(seed):
    choose = random.Random(seed)
    torch.manual_seed(seed)
    dtype = choose.choice([torch.bfloat16, torch.float32])
    matrix = torch.randn(choose.randrange(300, 900), choose.randrange(300, 900), dtype=dtype)
    model = torch.nn.Module()
    model.register_buffer("matrix", choose.choice([matrix, matrix.T, matrix[:, 1:]]))
    weights = Weights(model, reads_all=True)
    digests = {weights.digest([model.matrix])}
    for _ in range(5):
        start = choose.randrange(1, matrix.shape[1])
        matrix.data[choose.randrange(len(matrix)), start : start + choose.randrange(1, 9)].neg_()
        digests.add(weights.digest([model.matrix]))
    assert len(digests) == 6


def test_trusted_weights_are_not_read_again_until_a_refresh(node):
    cache = PrefixCache(make(intermediate_size=512), node.address, trust_weights=True)
    reused(cache, 50)
    CHANGES["one value of a large tensor"](cache.model)
    assert cache.load(PROMPT[:, :50]).get_seq_length() == 48
    cache.refresh()
    assert reused(cache, 50) == 0
    assert reused(PrefixCache(cache.model, node.address), 50) == 48


def test_a_config_that_is_changed_too_late_is_not_the_model_that_it_describes(node):
    late = make()
    late.config.rms_norm_eps = 0.5
    for model in (make(rms_norm_eps=0.5), late):
        assert reused(PrefixCache(model, node.address), 50) == 0


def test_weights_made_in_inference_mode_and_persistent_buffers_are_watched(node):
    with torch.inference_mode():
        model = make(
            "deepseek_v3",
            **FAMILIES["deepseek_v3"],
            first_k_dense_replace=0,
            n_routed_experts=8,
            moe_intermediate_size=16,
            n_group=1,
            topk_group=1,
            num_experts_per_tok=2,
        )
        cache = PrefixCache(model, node.address)
        reused(cache, 50)
        for tensor in (first(model).mlp.gate.e_score_correction_bias, first(model).mlp.gate.weight):
            tensor.normal_()
            assert [reused(cache, 50), reused(cache, 50)] == [0, 48]


def test_a_module_of_ones_own_goes_by_its_code_and_what_that_reads(node, monkeypatch):
    model = make()
    wrapper = first(model).self_attn.k_proj = Scaled(first(model).self_attn.k_proj, 2.0).eval()
    cache = PrefixCache(model, node.address)
    assert [reused(cache, 50), reused(cache, 50)] == [0, 48]
    wrapper.settings["by"] = 3.0
    assert reused(cache, 50) == 0
    monkeypatch.setattr(sys.modules[__name__], "STRENGTH", 0.5)
    assert reused(cache, 50) == 0
    monkeypatch.setattr(Scaled, "forward", lambda self, x: -self.inner(x))
    assert [reused(cache, 50), reused(cache, 50)] == [0, 48]
    wrapper.source = iter(range(5))
    assert reused(cache, 50) == 0 and cache.bypasses == {"unknown_value": 1}


def doubled(function):
    return lambda *given, **named: 2 * function(*given, **named)


def register_attention(model, patch, _):
    plain = transformers.integrations.sdpa_attention.sdpa_attention_forward
    registered = transformers.AttentionInterface._global_mapping
    patch.setitem(registered, "sdpa", lambda m, q, *rest, **named: plain(m, 2 * q, *rest, **named))


def hook_all(model, _, undo):
    def hook(module, _, out):
        return 2 * out if module is first(model).mlp else None

    undo.enter_context(torch.nn.modules.module.register_module_forward_hook(hook))


def train_a_layer(model, patch, _):
    patch.setattr(first(model).self_attn, "training", True)


def wrap(place, name):
    return lambda m, patch, _: patch.setattr(place(m), name, doubled(getattr(place(m), name)))


UNKNOWABLE = {
    "has a forward hook": lambda m, _, undo: undo.enter_context(
        first(m).mlp.register_forward_hook(lambda _, __, out: 2 * out)
    ),
    "global forward hook": hook_all,
    "method forward of a LlamaMLP": wrap(lambda m: first(m).mlp, "forward"),
    "LlamaMLP.forward": wrap(lambda m: type(first(m).mlp), "forward"),
    "rotate_half": wrap(lambda m: sys.modules[type(m).__module__], "rotate_half"),
    "scaled_dot_product": wrap(lambda _: torch.nn.functional, "scaled_dot_product_attention"),
    "registered as 'sdpa'": register_attention,
    "LlamaAttention is in training mode": train_a_layer,
    "autocast": lambda _, __, undo: undo.enter_context(torch.autocast("cpu")),
    "not causal": lambda m, patch, _: patch.setattr(m.config, "is_causal", False, raising=False),
}


@pytest.mark.parametrize("reason", UNKNOWABLE)
def test_what_no_key_can_cover_is_bypassed_logged_once_and_counted(node, caplog, reason):
    model = make()
    with PrefixCache(model, node.address) as cache:
        reused(cache, 40)
        with pytest.MonkeyPatch.context() as patch, contextlib.ExitStack() as undo:
            UNKNOWABLE[reason](model, patch, undo)
            assert [reused(cache, 90), reused(cache, 90)] == [0, 0]
        assert list(cache.bypasses.values()) == [2]
        assert caplog.text.count("cache is bypassed") == 1 and reason in caplog.text
        assert reused(cache, 90) == 32


def test_hooks_that_the_user_answers_for_keep_the_cache(node):
    model = make()
    first(model).register_forward_hook(lambda *_: None)
    cache = PrefixCache(model, node.address, trust_code=True)
    assert [reused(cache, 50), reused(cache, 50)] == [0, 48]


def test_hidden_states_are_whole_and_the_hooks_that_collect_them_cost_no_hit(node):
    cache = PrefixCache(make(), node.address)
    reused(cache, 50)
    settings = {"max_new_tokens": 1, "output_hidden_states": True, "return_dict_in_generate": True}
    assert cache.generate(PROMPT[:, :50], **settings).hidden_states[0][0].shape[1] == 50
    assert reused(cache, 50) == 48


def test_inputs_beside_the_prompt_are_bypassed(node):
    model = make()
    cache = PrefixCache(model, node.address)
    reused(cache, 100)
    for reason, count, name, value in [
        ("other_inputs", 1, "position_ids", 2 * torch.arange(100)[None]),
        ("other_inputs", 2, "inputs_embeds", -model.get_input_embeddings()(PROMPT)),
        ("padding", 1, "attention_mask", torch.full_like(PROMPT, 2)),
    ]:
        cache.generate(PROMPT, max_new_tokens=1, **{name: value})
        assert cache.reused_tokens == 0 and cache.bypasses[reason] == count
    model.generation_config.num_beams = 2
    cache.generate(PROMPT, generation_config=transformers.GenerationConfig(max_new_tokens=1))
    assert cache.bypasses["other_decoding"] == 1


def test_a_loop_of_ones_own_stores_nothing_that_another_model_computed(node):
    model = make()
    cache, attention = PrefixCache(model, node.address), first(model).self_attn
    usual, attention.scaling = attention.scaling, 1.0
    past = cache.load(PROMPT)
    with torch.no_grad():
        model(PROMPT, **{cache._cache_argument: past})
    attention.scaling = usual
    cache.store(PROMPT, past)
    assert reused(cache, 100) == 0 and cache.bypasses == {"model_changed": 1}


def test_a_model_with_states_has_the_same_checks(node):
    model = stateful.make("lfm2")
    cache, prompt = PrefixCache(model, node.address), stateful.PROMPT[:, :50]
    stateful.reused(cache, prompt)
    first(model).operator_norm.variance_epsilon = 0.5
    assert [stateful.reused(cache, prompt) for _ in range(2)] == [0, 48]
    first(model).feed_forward.register_forward_hook(lambda _, __, out: 2 * out)
    assert stateful.reused(cache, prompt) == 0


def test_weights_that_the_state_dict_hides_or_lacks_are_not_shared(node):
    model = torch.ao.quantization.quantize_dynamic(make(), {torch.nn.Linear}).eval()
    cache = PrefixCache(model, node.address)
    assert [reused(cache, 50), reused(cache, 50)] == [0, 0]
    assert cache.bypasses == {"unknown_value": 2}
    offloaded = make()
    first(offloaded).mlp.to("meta")
    with pytest.raises(towpath.Unsupported, match="offloaded"):
        PrefixCache(offloaded, node.address)


def test_lora_adapters_that_are_switched_scaled_or_disabled(node):
    peft = pytest.importorskip("peft")
    lora = peft.LoraConfig(target_modules=["k_proj"], init_lora_weights=False)
    model = peft.get_peft_model(make(), lora)
    model.add_adapter("other", copy.deepcopy(lora))
    cache = PrefixCache(model.eval(), node.address)
    assert [reused(cache, 50), reused(cache, 50)] == [0, 48]
    for change in (model.disable_adapter(), peft.helpers.rescale_adapter_scale(model, 0.5)):
        with change:
            assert [reused(cache, 50), reused(cache, 50)] == [0, 48]
    assert reused(cache, 50) == 48
    for change in (lambda: model.set_adapter("other"), model.merge_adapter):
        change()
        assert [reused(cache, 50), reused(cache, 50)] == [0, 48]
    assert not cache.bypasses


def released_key(model):
    """The text that the first release put in its keys."""
    digest = hashlib.blake2b(digest_size=16)
    for name, tensor in model.state_dict().items():
        digest.update(f"{name} {tensor.dtype} {tuple(tensor.shape)}".encode())
        digest.update(b"".join(weight_sums(tensor)))
    left_out = {"_name_or_path", "transformers_version", "_commit_hash"}
    config = {k: v for k, v in model.config.to_dict().items() if k not in left_out}
    return json.dumps([digest.hexdigest(), config, [], []], sort_keys=True, default=str)


@pytest.mark.parametrize("family", [*FAMILIES, *stateful.FAMILIES])
def test_a_model_as_transformers_makes_it_keeps_the_key_of_the_first_release(tmp_path, family):
    made = make(family, **FAMILIES[family]) if family in FAMILIES else stateful.make(family)
    made.save_pretrained(tmp_path)
    loaded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, dtype=torch.bfloat16)
    loaded.config.pad_token_id = 1
    made.generate(PROMPT[:, :4], max_new_tokens=2)
    for model in (made, loaded, copy.deepcopy(made).to(torch.bfloat16)):
        identity = towpath.transformers._model_identity.ModelIdentity(model, trust_code=False)
        assert identity.now(20, in_pieces=False).text == released_key(model)


def test_an_argument_of_the_wrong_type_is_named(node):
    cache = PrefixCache(make(), node.address)
    for name, call in [
        ("model", lambda: PrefixCache("llama", node.address)),
        ("name", lambda: PrefixCache(cache.model, node.address, name=5)),
        ("input_ids", lambda: cache.generate([1, 2])),
        ("input_ids", lambda: cache.load("text")),
        ("past", lambda: cache.store(PROMPT, 5)),
        ("checkpoint", lambda: towpath.transformers.load_with_remote_experts(5, node.address)),
        ("experts", lambda: towpath.transformers.load_with_remote_experts("m", 5)),
    ]:
        with pytest.raises(towpath.InvalidArgument, match=name):
            call()
