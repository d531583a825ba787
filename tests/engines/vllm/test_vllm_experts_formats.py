"""The plugin for remote experts with quantised checkpoints, in the engine or only on the hosts."""

import json
import re
import shutil

import gguf
import pytest
import torch
import towpath
from safetensors.torch import load_file, save_file
from vllm_engines import Engine, generate, prompt
from vllm_hosts import Hosts, moe_checkpoint

pytestmark = pytest.mark.timeout(900)

EXPERT = re.compile(r"layers\.(\d+)\.mlp\.experts\.(\d+)\.(\w+)_proj\.weight")
SCALE, GROUP = 1 / 16, 64
INT4 = {"num_bits": 4, "type": "int", "symmetric": True, "strategy": "group", "group_size": GROUP}
OTHERS = ["self_attn", "shared_expert", "mlp.gate", "layers.1.mlp", "lm_head"]
CONFIGS = {
    "gptq": {"bits": 4, "group_size": GROUP, "sym": True, "desc_act": False},
    "awq": {"bits": 4, "group_size": GROUP, "zero_point": True, "modules_to_not_convert": OTHERS},
    "compressed-tensors": {
        "format": "pack-quantized",
        "config_groups": {"group_0": {"targets": ["Linear"], "weights": INT4}},
        "ignore": [f"re:.*{each}" for each in OTHERS],
    },
}


def answers(model, hosts, dtype="float32", **settings):
    options = {"additional_config": hosts.config(**settings)} if hosts else {}
    with Engine(model, dtype=dtype, num_gpu_blocks_override=100, **options) as engine:
        return engine.run(generate, [prompt(0), prompt(1, blocks=0)])


def pack(codes, order=range(8)):
    eights = codes.reshape(len(codes), -1, 8)[..., list(order)]
    return (eights << torch.arange(0, 32, 4)).sum(-1).int()


def tensors_of(method, codes):
    scales = torch.full((len(codes), codes.shape[1] // GROUP), SCALE, dtype=torch.bfloat16)
    zeros = torch.full(scales.T.shape, 8)
    if method == "gptq":
        return {"qweight": pack(codes).T, "qzeros": pack(zeros - 1), "scales": scales.T}
    if method == "awq":
        order = [0, 2, 4, 6, 1, 3, 5, 7]
        return {"qweight": pack(codes.T, order), "qzeros": pack(zeros), "scales": scales.T}
    return {"weight_packed": pack(codes), "weight_scale": scales}


@pytest.fixture(scope="module")
def floats(tmp_path_factory):
    """Its experts' values are those of 4-bit codes, so every format holds them exactly."""
    folder = moe_checkpoint(tmp_path_factory.mktemp("floats"), "qwen2_moe")
    stored = load_file(folder / "model.safetensors")
    for name in filter(EXPERT.search, list(stored)):
        stored[name] = torch.randint(-7, 8, stored[name].shape) * SCALE
        stored[name][:, ::32] = -8 * SCALE
    save_file(stored, folder / "model.safetensors")
    return folder


@pytest.mark.parametrize("method", CONFIGS)
def test_an_engine_starts_on_a_quantised_checkpoint(floats, tmp_path, method):
    packed = shutil.copytree(floats, tmp_path / "packed")
    stored = load_file(floats / "model.safetensors")
    for name in filter(EXPERT.search, list(stored)):
        parts = tensors_of(method, (stored.pop(name) / SCALE).long() + 8)
        stored |= {name.removesuffix("weight") + end: x.contiguous() for end, x in parts.items()}
    save_file(stored, packed / "model.safetensors")
    config = json.loads((packed / "config.json").read_text())
    config["quantization_config"] = {"quant_method": method} | CONFIGS[method]
    (packed / "config.json").write_text(json.dumps(config))
    with Hosts(tmp_path, packed) as hosts:
        assert answers(packed, hosts, "bfloat16") == answers(floats, hosts, "bfloat16")


def write_gguf(floats, path, kind):
    stacks = {}
    for name, values in sorted(load_file(floats / "model.safetensors").items()):
        if match := EXPERT.search(name):
            stacks.setdefault(f"blk.{match[1]}.ffn_{match[3]}_exps.weight", []).append(values)
    writer = gguf.GGUFWriter(path, "qwen2moe")
    writer.add_block_count(3)
    writer.add_embedding_length(128)
    writer.add_expert_feed_forward_length(64)
    writer.add_expert_count(8)
    for name, stack in stacks.items():
        writer.add_tensor(name, gguf.quantize(torch.stack(stack).numpy(), kind), raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return str(path)


def test_hosts_serve_a_gguf_file_while_the_engine_reads_safetensors(floats, tmp_path):
    kinds = gguf.GGMLQuantizationType
    served = write_gguf(floats, tmp_path / "q4.gguf", kinds.Q4_0)
    with Hosts(tmp_path, served) as hosts:
        assert answers(floats, hosts, verify=served) == answers(floats, None)
        with pytest.raises(towpath.InvalidArgument, match=r"cannot verify.*q8\.gguf"):
            answers(floats, hosts, verify=write_gguf(floats, tmp_path / "q8.gguf", kinds.Q8_0))
