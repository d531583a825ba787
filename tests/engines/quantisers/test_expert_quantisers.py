"""transformers' quantisers take the rest of a model, and leave its remote experts alone."""

import json
import re

import pytest
import towpath

REASON = "transformers is tested by `scripts/test engines`"
torch = pytest.importorskip("torch", reason=REASON)
transformers = pytest.importorskip("transformers", reason=REASON)
files = pytest.importorskip("safetensors.torch", reason=REASON)
tiny_models = pytest.importorskip("tiny_models")
load_with_remote_experts = pytest.importorskip("towpath.transformers").load_with_remote_experts

PROMPT = torch.randint(1, 100, (2, 9), generator=torch.Generator().manual_seed(1))
QUANTISED = re.compile(r"(self_attn|experts\.\d+)\.\w+_proj\.weight$")
GROUP, STEP = 32, 2.0**-6


def save_floats(folder, name, **more):
    """Its matrices are whole numbers from -7 to 7 times STEP, which every format holds exactly."""
    values = tiny_models.tiny_values(transformers.CONFIG_MAPPING[name](), more)
    config = tiny_models.config_of(values | {"moe_intermediate_size": 64, "intermediate_size": 64})
    model = tiny_models.tiny_model(config)
    for key, parameter in model.named_parameters():
        if re.search(r"(self_attn\.\w+_proj\.weight|experts\.\w+_proj)$", key):
            parameter.data = torch.randint(-7, 8, parameter.shape) * STEP
    model.save_pretrained(folder)
    return model


def save_quantised(floats, quantisation, convert, pattern=QUANTISED):
    """`convert` gives the tensors that stand for a matrix, by the ends of their names."""
    folder = floats.with_name("quantised")
    folder.mkdir()
    tensors = {}
    for name, tensor in files.load_file(floats / "model.safetensors").items():
        parts = convert((tensor / STEP).int()) if pattern.search(name) else None
        stem = name.removesuffix("weight")
        tensors |= (
            {stem + end: x.contiguous() for end, x in parts.items()} if parts else {name: tensor}
        )
    files.save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    config = json.loads((floats / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"quantization_config": quantisation}))
    return folder


def packed(nibbles, order=range(8)):
    """Eight to a word, along the last axis."""
    groups = nibbles.reshape(*nibbles.shape[:-1], -1, 8)[..., list(order)].long()
    return (groups << torch.arange(0, 32, 4)).sum(-1).int()


def load(folder, hosts, **arguments):
    remote, report = load_with_remote_experts(folder, hosts, output_loading_info=True, **arguments)
    assert not report["missing_keys"] and not report["unexpected_keys"]
    assert not [name for name in remote.state_dict() if ".experts." in name]
    return remote


@torch.no_grad()
def assert_close(remote, local, allowed=1e-4):
    got, expected = remote(PROMPT).logits.float(), local(PROMPT).logits.float()
    assert (got - expected).norm() < allowed * expected.norm()


def query_of(model):
    return model.model.layers[0].self_attn.q_proj


@pytest.fixture
def floats(tmp_path):
    return tmp_path / "floats"


@pytest.fixture
def host(cleanup):
    return lambda folder: cleanup.enter_context(towpath.Experts(None, settings={"experts": folder}))


def save_fp8(floats):
    def convert(codes):
        scales = torch.full([size // GROUP for size in codes.shape], STEP)
        return {"weight": codes.to(torch.float8_e4m3fn), "weight_scale_inv": scales}

    return save_quantised(floats, {"quant_method": "fp8", "weight_block_size": [32, 32]}, convert)


def test_fp8_as_a_cpu_loads_it(floats, host):
    local = save_floats(floats, "qwen3_moe")
    folder = save_fp8(floats)
    assert_close(load(folder, host(folder), dtype=torch.float32), local)


def test_fp8_as_a_gpu_loads_it(floats, host, monkeypatch):
    """Only its check for a GPU is skipped. Its own layers cannot run here, but the experts can."""
    local = save_floats(floats, "qwen3_moe")
    quantiser = transformers.quantizers.quantizer_finegrained_fp8.FineGrainedFP8HfQuantizer
    monkeypatch.setattr(quantiser, "validate_environment", lambda *given, **named: None)
    folder = save_fp8(floats)
    remote = load(folder, host(folder), dtype=torch.float32)
    assert type(query_of(remote)).__name__ == "FP8Linear"
    x = torch.randn(1, 5, tiny_models.HIDDEN)
    with torch.no_grad():
        torch.testing.assert_close(remote.model.layers[1].mlp(x), local.model.layers[1].mlp(x))


def test_mxfp4(floats, host):
    def convert(codes):
        nibbles = codes.mT.abs() | (codes.mT < 0) * 8
        blocks = (nibbles[..., ::2] | nibbles[..., 1::2] << 4).byte().unflatten(-1, (-1, 16))
        return {"_blocks": blocks, "_scales": torch.full(blocks.shape[:-1], 122).byte()}

    local = save_floats(floats, "gpt_oss")
    asked = load(floats, host(floats), quantization_config=transformers.Mxfp4Config())
    assert_close(asked, local)
    folder = save_quantised(floats, {"quant_method": "mxfp4"}, convert, re.compile("_proj$"))
    plain = {"quantization_config": transformers.Mxfp4Config(dequantize=True)}
    local = transformers.AutoModelForCausalLM.from_pretrained(folder, **plain).float()
    assert_close(load(folder, host(folder), dtype=torch.float32), local)


@pytest.mark.parametrize("dequantize", [False, True])
@pytest.mark.parametrize("name", ["qwen3_moe", "llama4_text"])
def test_compressed_tensors(floats, host, name, dequantize):
    """For Llama 4 it would put a module for each expert in the experts' place."""
    pytest.importorskip("compressed_tensors", reason=REASON)

    def convert(codes):
        return {
            "weight_packed": packed(codes + 8),
            "weight_scale": torch.full((len(codes), codes.shape[1] // GROUP), STEP),
            "weight_shape": torch.tensor(codes.shape),
        }

    local = save_floats(floats, name)
    weights = {"num_bits": 4, "type": "int", "strategy": "group", "group_size": GROUP}
    quantisation = {
        "quant_method": "compressed-tensors",
        "format": "pack-quantized",
        "quantization_status": "compressed",
        "config_groups": {"all": {"targets": ["Linear"], "weights": weights}},
        "ignore": ["lm_head", "re:.*(router|shared_expert).*"],
        "dequantize": dequantize,
    }
    folder = save_quantised(floats, quantisation, convert)
    assert_close(load(folder, host(floats), verify=floats), local)


def test_gptq(floats, host):
    pytest.importorskip("gptqmodel", reason=REASON)

    def convert(codes):
        outputs, inputs = codes.shape
        return {
            "qweight": packed(codes + 8).T,
            "qzeros": packed(torch.full((inputs // GROUP, outputs), 7)),
            "scales": torch.full((inputs // GROUP, outputs), STEP).half(),
            "g_idx": torch.arange(inputs).int() // GROUP,
        }

    local = save_floats(floats, "qwen3_moe")
    quantisation = {"quant_method": "gptq", "bits": 4, "group_size": GROUP, "desc_act": False}
    remote = load(
        save_quantised(floats, quantisation, convert), host(floats), verify=floats, device_map="cpu"
    )
    assert not isinstance(query_of(remote), torch.nn.Linear)
    assert_close(remote, local, 0.05)


def test_awq(floats, host):
    pytest.importorskip("gptqmodel", reason=REASON)

    def convert(codes):
        outputs, inputs = codes.shape
        return {
            "qweight": packed(codes.T + 8, (0, 2, 4, 6, 1, 3, 5, 7)),
            "qzeros": packed(torch.full((inputs // GROUP, outputs), 8)),
            "scales": torch.full((inputs // GROUP, outputs), STEP).half(),
        }

    local = save_floats(floats, "qwen3_moe")
    quantisation = {"quant_method": "awq", "bits": 4, "group_size": GROUP, "version": "gemm"}
    remote = load(
        save_quantised(floats, quantisation, convert), host(floats), verify=floats, device_map="cpu"
    )
    assert not isinstance(query_of(remote), torch.nn.Linear)
    assert_close(remote, local, 0.05)


def test_bitsandbytes(floats, host):
    pytest.importorskip("bitsandbytes", reason=REASON)
    save_floats(floats, "qwen3_moe")
    asked = {"quantization_config": transformers.BitsAndBytesConfig(load_in_4bit=True)}
    remote = load(floats, host(floats), **asked)
    assert type(query_of(remote)).__name__ == "Linear4bit"
    assert_close(remote, transformers.AutoModelForCausalLM.from_pretrained(floats, **asked), 1e-2)


def test_a_quantiser_that_brings_its_own_experts_is_refused(floats, host, monkeypatch):
    local = save_floats(floats, "qwen3_moe")
    quantiser = transformers.quantizers.quantizer_finegrained_fp8.FineGrainedFP8HfQuantizer

    def replace(self, model, **named):
        model.model.layers[0].mlp = type(local.model.layers[0].mlp)(model.config)

    monkeypatch.setattr(quantiser, "_process_model_before_weight_loading", replace)
    with pytest.raises(towpath.Unsupported, match=r"layers\.0\.mlp was replaced"):
        load_with_remote_experts(save_fp8(floats), host(floats))
