"""Remote experts against PyTorch: each family with random weights, and one real model."""

import functools
import subprocess
import sys

import pytest
import towpath
from processes import ROOT

REASON = "transformers is tested by `scripts/test engines`"
torch = pytest.importorskip("torch", reason=REASON)
transformers = pytest.importorskip("transformers", reason=REASON)
load_with_remote_experts = pytest.importorskip("towpath.transformers").load_with_remote_experts
PrefixCache = towpath.transformers.PrefixCache

REAL_MODEL = "ibm-granite/granite-3.1-1b-a400m-instruct"
SIZES = {
    "vocab_size": 128,
    "hidden_size": 96,
    "intermediate_size": 176,
    "num_hidden_layers": 3,
    "num_attention_heads": 4,
    "num_key_value_heads": 4,
    "num_experts_per_tok": 2,
    "initializer_range": 0.2,
    "pad_token_id": 0,
    "eos_token_id": None,
}
QWEN = {"num_experts": 8, "moe_intermediate_size": 40}
LATENT = {"kv_lora_rank": 24, "q_lora_rank": 16, "qk_rope_head_dim": 8, "qk_nope_head_dim": 16}
FAMILIES = {
    "mixtral": {"num_local_experts": 8},
    "qwen2_moe": {**QWEN, "shared_expert_intermediate_size": 32, "mlp_only_layers": [1]},
    "qwen3_moe": {**QWEN, "decoder_sparse_step": 2},
    "olmoe": {"num_experts": 8},
    "deepseek_v3": {
        **LATENT,
        "n_routed_experts": 8,
        "moe_intermediate_size": 40,
        "first_k_dense_replace": 1,
        "n_group": 2,
        "topk_group": 1,
    },
    "granitemoe": {"num_local_experts": 8},
    "gpt_oss": {"num_local_experts": 8, "head_dim": 16},
}
PROMPT = torch.randint(1, 128, (2, 12), generator=torch.Generator().manual_seed(1))
GREEDY = {"max_new_tokens": 16, "do_sample": False}


def make(family):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family, **SIZES, **FAMILIES[family])
    model = transformers.AutoModelForCausalLM.from_config(config).eval()
    for name, parameter in model.named_parameters():
        if name.endswith("_bias"):
            parameter.data.normal_()
    return model


@torch.no_grad()
def layer_errors(local, experts, prompt, dtype):
    """Each layer's relative error, on the activations and routing that the local model has."""
    errors = []

    def compare(layer, module, given):
        x, ids, weights = given
        out = torch.empty_like(x := x.to(dtype))
        experts.forward(layer, x, ids, weights, out)
        exact = module.forward(x.float(), ids, weights)
        errors.append(float((out.float() - exact).norm() / exact.norm()))

    hooks = [
        module.register_forward_pre_hook(functools.partial(compare, int(name.split(".")[2])))
        for name, module in local.named_modules()
        if name.endswith(".experts")
    ]
    local(prompt)
    for hook in hooks:
        hook.remove()
    return errors


@pytest.mark.parametrize("original", [True, False])
@pytest.mark.parametrize("family", FAMILIES)
def test_each_family_gives_the_local_tokens(tmp_path, start_node, family, original):
    local = make(family)
    local.save_pretrained(tmp_path, max_shard_size="500kB", save_original_format=original)
    with towpath.Experts(start_node("--experts", tmp_path).address) as experts:
        assert max(layer_errors(local, experts, PROMPT, torch.float32)) < 1e-4
        assert max(layer_errors(local, experts, PROMPT, torch.bfloat16)) < 1e-2
        remote = load_with_remote_experts(tmp_path, experts)
        assert not [name for name, _ in remote.named_parameters() if ".experts." in name]
        assert torch.equal(remote.generate(PROMPT, **GREEDY), local.generate(PROMPT, **GREEDY))


def test_hosts_of_another_model_are_refused(tmp_path, start_node):
    for family in ("mixtral", "qwen3_moe"):
        make(family).save_pretrained(tmp_path / family)
    host = start_node("--experts", tmp_path / "mixtral")
    with pytest.raises(ValueError, match="the hosts serve mixtral"):
        load_with_remote_experts(tmp_path / "qwen3_moe", host.address)


@pytest.fixture
def folders(tmp_path):
    """Two checkpoints that differ only in their experts' gate and up matrices."""
    model = make("mixtral")
    model.save_pretrained(tmp_path / "base")
    model.model.layers[0].mlp.experts.gate_up_proj.data.neg_()
    model.save_pretrained(tmp_path / "tuned")
    return tmp_path / "base", tmp_path / "tuned"


def test_hosts_of_another_checkpoint_are_refused_naming_both(folders, start_node):
    base, tuned = folders
    host = start_node("--experts", tuned)
    with pytest.raises(ValueError, match=f"the hosts serve tuned at {host.address}.*{base}"):
        load_with_remote_experts(base, host.address)
    with pytest.raises(ValueError, match="gelu"):
        load_with_remote_experts(tuned, host.address, hidden_act="gelu")


def test_verify_names_the_checkpoint_that_the_hosts_should_have(folders, start_node, tmp_path):
    base, tuned = folders
    host = start_node("--experts", tuned)
    expected = transformers.AutoModelForCausalLM.from_pretrained(tuned).generate(PROMPT, **GREEDY)
    for verify in (tuned, str(tuned), False):
        model = load_with_remote_experts(base, host.address, verify=verify)
        assert torch.equal(model.generate(PROMPT, **GREEDY), expected)
    with pytest.raises(ValueError, match=f"the hosts serve tuned.*{base}"):
        load_with_remote_experts(tuned, host.address, verify=base)
    with pytest.raises(ValueError, match="the hosts serve tuned"):
        load_with_remote_experts(base, host.address, verify=tuned, hidden_act="relu")
    with pytest.raises(towpath.Error, match="absent"):
        load_with_remote_experts(base, host.address, verify=tmp_path / "absent")
    with pytest.raises(ValueError, match="verify must be"):
        load_with_remote_experts(base, host.address, verify=None)


def test_hosts_that_are_swapped_under_a_model_are_refused(folders, start_node):
    base, tuned = folders
    host = start_node("--experts", base)
    with towpath.Experts(host.address) as experts:
        model = load_with_remote_experts(base, experts)
        host.kill()
        start_node("--experts", tuned, listen=host.address)
        experts.reconnect(host.address)
        with pytest.raises(towpath.Unreachable, match=f'"tuned" has other weights.*{base}'):
            model(PROMPT)
        experts.reset()
        load_with_remote_experts(tuned, experts)(PROMPT)
        with pytest.raises(ValueError, match=f"the hosts serve tuned.*{base}"):
            model(PROMPT)


def test_the_files_that_the_engine_took_are_the_ones_compared(folders, start_node, caplog):
    base, tuned = folders
    host = start_node("--experts", tuned)
    (tuned / "model.safetensors").rename(base / "model.v2.safetensors")
    load_with_remote_experts(base.parent, host.address, subfolder="base", variant="v2")
    assert "not known" not in caplog.text
    tensors = pytest.importorskip("safetensors.torch").load_file(base / "model.safetensors")
    torch.save(tensors, tuned / "pytorch_model.bin")
    load_with_remote_experts(tuned, host.address)
    assert "it is not known whether the hosts have this model's experts" in caplog.text


def test_the_layers_that_no_host_has_are_named(folders, start_node, caplog):
    host = start_node("--experts", folders[0], "--experts-layers", 0)
    load_with_remote_experts(folders[0], host.address)
    assert "no host has the experts 0-7 of layers 1-2" in caplog.text


def test_a_host_takes_the_same_files_as_transformers(tmp_path, start_node):
    """An old index stays beside a newer file, and a later shard repeats an earlier one's tensor."""
    files = pytest.importorskip("safetensors.torch")
    make("mixtral").save_pretrained(tmp_path, max_shard_size="500kB")
    shards = sorted(tmp_path.glob("model-*.safetensors"))
    tensors = {name: each for shard in shards for name, each in files.load_file(shard).items()}
    repeated = {name: -each for name, each in tensors.items() if ".layers.0." in name}
    files.save_file(files.load_file(shards[-1]) | repeated, shards[-1])
    for _ in range(2):
        local = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
        with towpath.Experts(start_node("--experts", tmp_path).address) as experts:
            assert max(layer_errors(local, experts, PROMPT, torch.float32)) < 1e-4
        files.save_file({k: 2 * v for k, v in tensors.items()}, tmp_path / "model.safetensors")


def test_cached_prefixes_miss_when_other_experts_or_int4_serve(folders, start_node):
    node, (base, tuned) = start_node(memory="16MiB"), folders
    prompt = PROMPT.reshape(1, -1).repeat(1, 3)
    settings = {**GREEDY, "output_logits": True, "return_dict_in_generate": True}

    def reused(model):
        with PrefixCache(model, node.address, name="m") as cache:
            found = cache.generate(prompt, **settings).logits
        torch.testing.assert_close(
            found, model.generate(prompt, **settings).logits, atol=0.1, rtol=0
        )
        return cache.reused_tokens

    host = start_node("--experts", base)
    with towpath.Experts(host.address) as experts:
        model = load_with_remote_experts(base, experts)
        assert [reused(model), reused(model)] == [0, 64]
        host.kill()
        start_node("--experts", base, "--experts-quantize", "int4", listen=host.address)
        experts.reconnect(host.address)
        assert [reused(model), reused(model)] == [0, 64]
    for folder, expected in [(tuned, 0), (base, 64)]:
        model = load_with_remote_experts(folder, start_node("--experts", folder).address)
        assert reused(model) == expected


def test_nothing_is_stored_if_a_last_resort_computed_some_of_it(folders, start_node):
    usual = start_node("--experts", folders[0])
    other = start_node("--experts", folders[0], "--experts-quantize", "int4")
    model = load_with_remote_experts(folders[0], [usual.address, other.address])
    prompt = PROMPT.reshape(1, -1)
    with PrefixCache(model, memory="4MiB") as cache:
        usual.freeze()
        cache.generate(prompt, max_new_tokens=1)
        usual.thaw()
        assert cache.bypasses == {"model_changed": 1}
        assert cache.load(prompt).get_seq_length() == 0


@pytest.fixture(scope="module")
def real_folder():
    hub = pytest.importorskip("huggingface_hub")
    try:
        return hub.snapshot_download(
            REAL_MODEL, allow_patterns=["*.json", "*.txt", "*.safetensors"]
        )
    except OSError as error:
        pytest.skip(f"{REAL_MODEL} cannot be had: {error}")


@pytest.mark.timeout(900)
def test_a_real_model_gives_the_local_tokens(real_folder):
    local = transformers.AutoModelForCausalLM.from_pretrained(real_folder, dtype=torch.float32)
    tokenizer = transformers.AutoTokenizer.from_pretrained(real_folder)
    prompt = tokenizer((ROOT / "LICENSE").read_text()[-1000:], return_tensors="pt").input_ids
    for quantize, dtype, allowed in [
        ("none", torch.float32, 1e-4),
        ("none", torch.bfloat16, 1e-2),
        ("int8", torch.float32, 0.04),
        ("int4", torch.float32, 0.4),
    ]:
        settings = {"experts": real_folder, "experts_quantize": quantize}
        with towpath.Experts(None, settings=settings) as experts:
            errors = layer_errors(local, experts, prompt, dtype)
            print(quantize, dtype, f"mean {sum(errors) / len(errors):.2g}, most {max(errors):.2g}")
            assert max(errors) < allowed
            if allowed == 1e-4:
                remote = load_with_remote_experts(real_folder, experts, dtype=dtype)
                expected = local.generate(prompt, **GREEDY)
                assert torch.equal(remote.generate(prompt, **GREEDY), expected)


@pytest.mark.timeout(900)
def test_the_example_outlives_a_host(real_folder):
    command = [sys.executable, ROOT / "examples/remote_experts.py", real_folder]
    done = subprocess.run(command, capture_output=True, text=True)
    assert "the same with a host killed" in done.stdout, done.stderr
