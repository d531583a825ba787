"""A host reads from each format the values that the format's own library reads."""

import json

import numpy as np
import pytest
import torch
import towpath
from checkpoints import EXPERTS, Checkpoint
from expert_load import assert_serves
from processes import assert_refused
from processes import towpath as run
from quantisers import Awq, Compressed, Gptq, ModelOptNvfp4
from safetensors.torch import save_file

PACKED, FLOAT = "pack-quantized", "float-quantized"
# With the bits that each weight may take in memory.
FORMATS = {
    "gptq": (Gptq, 4.2),
    "gptq with zero points": (lambda: Gptq(group=32, symmetric=False), 4.8),
    "gptq by activation order": (lambda: Gptq(group=64, symmetric=False, by_activation=True), 4.6),
    "gptq v2": (lambda: Gptq(symmetric=False, version="gptq_v2"), 4.2),
    "gptq by row": (lambda: Gptq(group=-1), 4.1),
    "gptq of 8 bits": (lambda: Gptq(8, symmetric=False), 8.2),
    "awq": (Awq, 4.2),
    "int4": (lambda: Compressed(PACKED, "W4A16"), 4.2),
    "int4 as Kimi has it": (lambda: Compressed(PACKED, "W4A16", group_size=32), 4.5),
    "int4 with zero points": (lambda: Compressed(PACKED, "W4A16_ASYM", torch.float32), 4.4),
    "int8 packed": (lambda: Compressed(PACKED, "W8A16"), 8.2),
    "int8": (lambda: Compressed("int-quantized", "W8A8"), 8.1),
    "fp8 by tensor": (lambda: Compressed(FLOAT, "FP8", torch.float32), 8.2),
    "fp8 by row": (lambda: Compressed(FLOAT, "FP8_DYNAMIC"), 8.1),
    "fp8 by block": (lambda: Compressed(FLOAT, "FP8_BLOCK"), 8.2),
    "mxfp4": (lambda: Compressed("mxfp4-pack-quantized", "MXFP4A16"), 4.3),
    "nvfp4": (lambda: Compressed("nvfp4-pack-quantized", "NVFP4A16", torch.float32), 4.7),
    "nvfp4 of ModelOpt": (ModelOptNvfp4, 4.7),
}


def quantise(folder, quantisers, *, hidden=256, middle=384, change=None):
    """The matrices take turns among `quantisers`, where None leaves one as it is.

    Returns a `Checkpoint` with the values that the libraries read.
    """
    torch.manual_seed(0)
    model, stored = Checkpoint(kind="F32", hidden=hidden, middle=middle), {}
    for at, (layer, expert, matrix) in enumerate(np.ndindex(2, EXPERTS, 3)):
        stem = f"model.layers.{layer}.mlp.experts.{expert}.{('gate', 'up', 'down')[matrix]}_proj."
        weight = torch.from_numpy(model.tensors[stem + "weight"])
        # A group of one sign has its zero point at an end of the range.
        weight[0], weight[3] = weight[0].abs(), -weight[3].abs()
        quantiser = quantisers[at % len(quantisers)]
        tensors, values = quantiser.store(weight) if quantiser else ({"weight": weight}, weight)
        assert (values - weight).norm() < 0.9 * weight.norm()
        stored |= {stem + end: each.contiguous() for end, each in tensors.items()}
        model.exact[layer][matrix][expert] = values.double().numpy()
        model.tensors[stem + "weight"] = values.numpy()
    config = model.config | {"quantization_config": quantisers[0].config}
    if change:
        change(config["quantization_config"], stored)
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(config))
    save_file(stored, folder / "model.safetensors")
    return model


@pytest.mark.parametrize("name", FORMATS)
def test_a_format_keeps_its_values_and_its_size(tmp_path, start_node, name):
    make, bits = FORMATS[name]
    model = quantise(tmp_path / "m", [make()])
    host = start_node("--experts", tmp_path / "m")
    assert host.status()["experts"]["weight_bytes"] <= 2 * EXPERTS * 3 * 256 * 384 * bits / 8
    with towpath.Experts(host.address) as experts:
        assert_serves(experts, model, rounded=0.03)
        # This compares every value by its bits. Of NVFP4's libraries one divides where a host
        # multiplies, and the other drops the sign of zero.
        if "nvfp4" not in name:
            assert experts.verify(model.save(tmp_path / "floats")).compared == 2 * EXPERTS


@pytest.mark.parametrize(
    "names",
    [
        ["int4", "fp8 by row", "nvfp4", None, "int8 packed", "int4 as Kimi has it", "mxfp4"],
        ["gptq", "gptq of 8 bits", "gptq by activation order", None],
    ],
)
def test_formats_may_differ_by_layer_and_by_matrix(tmp_path, names):
    model = quantise(tmp_path / "m", [name and FORMATS[name][0]() for name in names])
    for kernel in ("", "reference"):
        settings = {"experts": tmp_path / "m"} | ({"experts_kernel": kernel} if kernel else {})
        with towpath.Experts(None, settings=settings) as experts:
            assert_serves(experts, model, rounded=0.03)


@pytest.mark.parametrize(
    "name", ["gptq", "gptq by activation order", "fp8 by block", "int8 packed"]
)
def test_the_last_group_of_a_row_may_be_short(tmp_path, name):
    quantiser = FORMATS[name][0]()
    if name == "int8 packed":
        quantiser = Compressed(PACKED, "W8A16", strategy="channel", group_size=None)
    model = quantise(tmp_path / "m", [quantiser], hidden=192, middle=160)
    with towpath.Experts(None, settings={"experts": tmp_path / "m"}) as experts:
        assert_serves(experts, model, rounded=0.03)


@pytest.mark.parametrize("name", ["gptq by activation order", "awq"])
def test_a_matrix_that_is_read_in_several_slabs_keeps_its_values(tmp_path, name):
    quantiser = FORMATS[name][0]()
    weight = torch.randn(1408, 1664) / 40
    stored, floats = {}, {}
    for part, each in [("gate", weight), ("up", weight.flip(0)), ("down", weight.T.contiguous())]:
        stem = f"model.layers.0.mlp.experts.0.{part}_proj."
        tensors, values = quantiser.store(each)
        stored |= {stem + end: tensor.contiguous() for end, tensor in tensors.items()}
        floats[stem + "weight"] = values.contiguous()
    config = Checkpoint(hidden=32).config | {"hidden_size": 1664, "intermediate_size": 1408}
    config |= {"num_hidden_layers": 1, "num_experts": 1, "quantization_config": quantiser.config}
    for folder, tensors in [(tmp_path / "m", stored), (tmp_path / "floats", floats)]:
        folder.mkdir()
        (folder / "config.json").write_text(json.dumps(config))
        save_file(tensors, folder / "model.safetensors")
    with towpath.Experts(None, settings={"experts": tmp_path / "m"}) as experts:
        assert experts.verify(tmp_path / "floats").compared == 1


STEM = "model.layers.1.mlp.experts.2.down_proj."
ROTATION = {"config_groups": {"u": {"apply": [{"targets": ["Linear"], "location": "input"}]}}}


@pytest.mark.parametrize(
    ("make", "change", "words"),
    [
        (lambda: Gptq(3, version="gptq_v2"), None, ["gptq", "3 bits"]),
        (lambda: Gptq(2), None, ["gptq", "2 bits"]),
        (lambda: Gptq(group=16), None, ["gptq", "each 16 inputs"]),
        (lambda: Compressed(PACKED, "W4A16", num_bits=3), None, ["compressed-tensors", "3 bits"]),
        (Gptq, lambda config, _: config.update(checkpoint_format="marlin"), ['"gptq marlin"']),
        (Gptq, lambda config, _: config.clear(), ["GPTQ, AWQ", "names neither"]),
        (Gptq, lambda _, tensors: tensors[STEM + "g_idx"][:1].fill_(1), ["g_idx", "its share"]),
        (Awq, lambda config, _: config.update(version="gemv"), ['"awq gemv"']),
        (
            FORMATS["int4"][0],
            lambda config, _: config.update(transform_config=ROTATION),
            ["rotations"],
        ),
        (
            ModelOptNvfp4,
            lambda _, tensors: tensors.update({STEM + "pre_quant_scale": torch.ones(384)}),
            ["NVFP4", "pre_quant_scale"],
        ),
    ],
)
def test_a_variant_that_a_host_does_not_compute_is_refused_by_name(tmp_path, make, change, words):
    quantise(tmp_path / "m", [make()], change=change)
    assert_refused(run("serve", "--listen", "127.0.0.1:0", "--experts", tmp_path / "m"), *words)
