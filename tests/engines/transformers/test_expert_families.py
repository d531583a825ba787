"""Every model type of transformers that has experts is served exactly, or refused by name."""

import json
import re

import pytest
import towpath
from processes import ROOT

REASON = "transformers is tested by `scripts/test engines`"
torch = pytest.importorskip("torch", reason=REASON)
transformers = pytest.importorskip("transformers", reason=REASON)
tiny_models = pytest.importorskip("tiny_models")
load_with_remote_experts = pytest.importorskip("towpath.transformers").load_with_remote_experts

REFUSED = {
    "doge": "embeddings",
    "dots3_note_vision_encoder": "beside a language model",
    "ergo": "a norm follows",
    "ernie4_5_vl_moe": "two sizes",
    "ernie4_5_vl_moe_text": "two sizes",
    "muse_spark": "a norm follows",
    "muse_spark_text": "a norm follows",
    "qwen3_omni_moe_talker_text": "beside a language model",
    "vitpose": "single matrices",
    "vitpose_backbone": "single matrices",
}
TYPES = tiny_models.types_with_experts()
PROMPT = torch.randint(1, 100, (2, 9), generator=torch.Generator().manual_seed(1))

# Every key by which some family chooses its layers or its activation, with a value that is no
# family's default. All families get all of them, and must follow just those that their code reads.
UNUSUAL = {
    "first_k_dense_replace": 2,
    "num_dense_layers": 3,
    "dense_mlp_idx": 2,
    "decoder_sparse_step": 2,
    "mlp_only_layers": [1],
    "moe_layer_start_index": 2,
    "moe_layer_end_index": 3,
    "moe_layer_interval": 2,
    "moe_layers_enum": "1,4",
    "interleave_moe_layer_step": 2,
    "expert_layer_period": 3,
    "expert_layer_offset": 0,
    "encoder_sparse_step": 3,
    "swiglu_alpha": 1.3,
    "swiglu_limit": 2.5,
    "mlp_gate_softcap": 2.0,
    "mlp_up_softcap": 3.0,
    **dict.fromkeys(["hidden_activation", "mlp_hidden_act", "dense_act_fn"], "gelu_new"),
    "activation_function": "relu2",
}
EVERY_OTHER = {"first_k_dense_replace": 1, "moe_layer_freq": 2}
LIMITS = [0, 1.5, 0, 3.0, 2.0]
MORE_UNUSUAL = {
    "axk1": EVERY_OTHER,
    "axk2": EVERY_OTHER,
    "bailing_hybrid": {"expert_swiglu_limit_list": LIMITS},
    "dots3_note_text": {"moe_layer_freq": [1, 1, 1, 0, 1]},
    "inkling_text": {"dense_intermediate_size": 32},
    "llama4_text": {"num_experts_per_tok": 1, "moe_layers": [0, 3]},
    "minimax_m3_vl_text": {"moe_layer_freq": [0, 1, 1, 0, 1]},
    "nemotron_h": {"moe_latent_size": 24},
    "step3p5": {"swiglu_limits": LIMITS},
}


def values_for(name, unusual=False):
    default = transformers.CONFIG_MAPPING[name]()
    text = default.get_text_config().model_type if default.sub_configs else name
    return tiny_models.tiny_values(default, UNUSUAL | MORE_UNUSUAL.get(text, {}) if unusual else {})


def with_config(saved, values):
    """A folder with the same weights, and with `values` as its whole config."""
    folder = saved.with_name("served")
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(values))
    if not (folder / "model.safetensors").exists():
        (folder / "model.safetensors").symlink_to(saved / "model.safetensors")
    return folder


def host_of(folder):
    return towpath.Experts(None, settings={"experts": folder})


@torch.no_grad()
def outputs(model):
    """The model's own output, and then that of each call of its experts."""
    model = getattr(model, "thinker", model)
    found = []
    for name, module in model.named_modules():
        if name.endswith(".experts" if model.config.model_type != "jetmoe" else ".mlp"):
            module.register_forward_hook(lambda _, given, out: found.append(out.clone()))
    torch.manual_seed(0)
    more = {"decoder_input_ids": PROMPT} if model.config.is_encoder_decoder else {}
    return [model(input_ids=PROMPT, **more)[0], *found]


def assert_same(remote, local):
    got, expected = outputs(remote), outputs(local)
    assert len(got) == len(expected) > 1
    for left, right in zip(got, expected, strict=True):
        assert (left - right).norm() < 1e-4 * right.norm()


def assert_serves(folder, values, original=True):
    """The host reads `values`, as the hub has them, and the engine what save_pretrained writes."""
    local = tiny_models.tiny_model(tiny_models.config_of(values))
    local.save_pretrained(saved := folder / "saved", save_original_format=original)
    with host_of(with_config(saved, values)) as experts:
        remote, report = load_with_remote_experts(saved, experts, output_loading_info=True)
        assert type(remote) is type(local)
        assert not report["missing_keys"] and not report["unexpected_keys"]
        served = experts.model
        saving = local.num_parameters() - remote.num_parameters()
        assert saving >= len(served.layers) * served.experts_a_layer * served.hidden_size * 2 * 40
        assert_same(remote, local)


def test_no_type_with_experts_is_missed():
    folders = {transformers.CONFIG_MAPPING[name].__module__.split(".")[2] for name in TYPES}
    assert tiny_models.folders_with_experts() <= folders
    assert set(REFUSED) < set(TYPES)
    page = (ROOT / "docs/expert-models.md").read_text()
    assert set(TYPES) <= set(re.findall(r"`([\w-]+)`", page))


@pytest.mark.parametrize("name", TYPES)
def test_a_type_matches_the_local_model_or_is_refused_by_name(tmp_path, caplog, name):
    if name in REFUSED:
        transformers.CONFIG_MAPPING[name]().save_pretrained(tmp_path)
        with pytest.raises(ValueError, match=f'"{name}" is not supported: .*{REFUSED[name]}'):
            host_of(tmp_path)
        return
    assert_serves(tmp_path / "usual", values_for(name))
    assert_serves(tmp_path / "unusual", values_for(name, unusual=True), original=False)
    assert "it is not known whether" not in caplog.text


@pytest.mark.parametrize(
    "function",
    ["swish", "quick_gelu", "gelu_pytorch_tanh", "gelu_new", "gelu_fast", "relu", "relu2"],
)
def test_each_named_function_is_that_of_transformers(tmp_path, function):
    assert_serves(tmp_path, values_for("qwen3_moe") | {"hidden_act": function})


@pytest.mark.parametrize(("outer", "inner"), [("mistral3", "mistral4"), ("internvl", "qwen3_moe")])
def test_a_model_that_takes_any_language_model(tmp_path, outer, inner):
    assert_serves(tmp_path, values_for(outer) | {"text_config": values_for(inner)})


@pytest.mark.parametrize(
    ("name", "change"),
    [
        ("deepseek_v3", {"model_type": "kimi_k2"}),
        ("longcat_flash", {"architectures": ["LongcatFlashForCausalLM"]}),
    ],
)
def test_a_config_that_transformers_does_not_recognise(tmp_path, name, change):
    values = values_for(name)
    local = tiny_models.tiny_model(tiny_models.config_of(values))
    local.save_pretrained(tmp_path / "saved")
    del values["model_type"]
    folder = with_config(tmp_path / "saved", values | change)
    with host_of(folder) as experts:
        assert_same(load_with_remote_experts(folder, experts), local)
        with_config(tmp_path / "saved", values | {"model_type": "kimi_k3"})
        with pytest.raises(towpath.Unsupported, match="kimi_k3"):
            load_with_remote_experts(folder, experts)


@pytest.mark.parametrize(
    ("name", "change"),
    [
        ("qwen3_5_moe", {"hidden_act": "relu"}),
        ("gemma4", {"hidden_activation": "silu"}),
        ("nemotron_h", {"mlp_hidden_act": "relu"}),
        ("deepseek_v4", {"swiglu_limit": 9.0}),
        ("bailing_hybrid", {"swiglu_limits": LIMITS}),
        ("step3p7", {"swiglu_limits": LIMITS}),
        ("inkling2_text", {"mlp_up_softcap": 9.0}),
    ],
)
def test_hosts_are_refused_if_the_engine_changes_the_activation(tmp_path, name, change):
    config = tiny_models.config_of(values_for(name))
    tiny_models.tiny_model(config).save_pretrained(tmp_path)
    config.get_text_config().update(change)
    with host_of(tmp_path) as experts, pytest.raises(ValueError, match="the hosts serve"):
        load_with_remote_experts(tmp_path, experts, config=config)


def test_a_norm_after_each_expert_is_refused_even_unverified(tmp_path):
    same = {"first_k_dense_replace": 1}
    for name in ("ergo", "deepseek_v3"):
        config = tiny_models.config_of(
            values_for(name) | same | {"first_dense_intermediate_size": 8}
        )
        tiny_models.tiny_model(config).save_pretrained(tmp_path / name)
    refused = pytest.raises(towpath.Unsupported, match="a norm follows")
    with host_of(tmp_path / "deepseek_v3") as experts, refused:
        load_with_remote_experts(tmp_path / "ergo", experts, verify=False)


@pytest.mark.parametrize("name", ["llama4_text", "jetmoe"])
def test_a_prefix_cache_takes_a_model_with_an_adapter(tmp_path, name):
    local = tiny_models.tiny_model(tiny_models.config_of(values_for(name)))
    local.save_pretrained(tmp_path)
    prompt, greedy = PROMPT.reshape(1, -1).repeat(1, 4), {"max_new_tokens": 4, "do_sample": False}
    with host_of(tmp_path) as experts:
        remote = load_with_remote_experts(tmp_path, experts)
        with towpath.transformers.PrefixCache(remote, memory="16MiB") as cache:
            for _ in range(2):
                assert torch.equal(
                    cache.generate(prompt, **greedy), local.generate(prompt, **greedy)
                )
            assert cache.reused_tokens > 0
