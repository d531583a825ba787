"""What `towpath serve --experts` makes of good and bad checkpoints."""

import json
import os
import re

import numpy as np
import pytest
from checkpoints import Checkpoint, write_safetensors
from processes import ROOT, assert_refused, towpath, towpath_json

DOWN = "model.layers.1.mlp.experts.2.down_proj.weight"


def serve(folder, *flags):
    return towpath("serve", "--listen", "127.0.0.1:0", "--experts", folder, *flags, timeout=60)


def test_a_host_takes_a_subset_shows_progress_and_changes_while_it_serves(tmp_path, start_node):
    folder = Checkpoint().save(tmp_path / "tiny moe")
    node = start_node("--experts", folder, "--experts-layers", 1, "--experts-ids", "0,2-3")
    assert "loaded 3 of 3 experts" in node.log()
    assert node.status()["experts"].items() >= {"model": "tiny moe", "count": 3}.items()
    assert "tiny moe" in towpath("status", "--node", node.address).stdout
    assert towpath_json("experts", "load", "--node", node.address, "--ids", "0-1") == {"loaded": 3}
    assert towpath_json("experts", "unload", "--node", node.address) == {"unloaded": 6}
    assert node.status()["experts"]["weight_bytes"] == 0


def test_a_node_without_experts_says_so(start_node):
    done = towpath("experts", "load", "--node", start_node().address)
    assert done.returncode != 0 and "--experts" in done.stderr


def test_a_setting_that_has_no_effect_is_a_warning(start_node):
    node = start_node("--experts-layers", 0, "--experts-replicas", 3)
    unused = [x for x in node.status()["warnings"] if x["kind"] == "experts_setting_unused"]
    assert [each["subject"] for each in unused] == ["experts", "experts_replicas"]
    assert "add --experts" in node.log()


@pytest.mark.parametrize(("quantize", "share"), [("int8", 0.54), ("int4", 0.29)])
def test_quantised_weights_stay_small(tmp_path, start_node, quantize, share):
    folder = Checkpoint(middle=128).save(tmp_path / "m")
    plain, small = (
        start_node("--experts", folder, *flags).status()["experts"]
        for flags in ([], ["--experts-quantize", quantize])
    )
    assert small["weight_bytes"] < share * plain["weight_bytes"]
    assert small["numerics"].endswith(quantize)


@pytest.mark.parametrize("keep", [0, 5, 100, -1])
def test_a_truncated_file_is_named(tmp_path, keep):
    shard = Checkpoint().save(tmp_path / "m") / "model-1.safetensors"
    os.truncate(shard, keep % shard.stat().st_size)
    assert_refused(serve(shard.parent), str(shard), "truncated", "tensor model.layers.")


def test_a_missing_shard_is_named(tmp_path):
    shard = Checkpoint().save(tmp_path / "m") / "model-1.safetensors"
    shard.unlink()
    assert_refused(serve(shard.parent), str(shard), "tensor model.layers.0.mlp.experts.1.gate_proj")
    shard.write_text("version https://git-lfs.github.com/spec/v1\n")
    assert_refused(serve(shard.parent), str(shard), "Git LFS")
    assert_refused(serve(tmp_path / "absent"), "absent/config.json")


@pytest.mark.parametrize(
    ("file", "words"),
    [
        ("pytorch_model.bin", "PyTorch pickle"),
        ("pytorch_model-00001-of-00002.bin", "PyTorch pickle"),
        ("model.fp16.safetensors", '"transformers_weights"'),
        ("model.safetensors.index.fp16.json", "variant"),
        ("model-00001-of-00002.safetensors", "without its index"),
        ("consolidated.safetensors", "Mistral"),
        ("adapter_model.safetensors", "PEFT adapter"),
    ],
)
def test_weights_in_another_format_are_refused_by_its_name(tmp_path, file, words):
    folder = Checkpoint().save(tmp_path / "m", shards=1)
    (folder / "model.safetensors").rename(folder / file)
    assert_refused(serve(folder), file, words)
    (folder / "config.json").unlink()
    assert_refused(serve(folder), "has no config.json", words)


def test_a_file_in_the_place_of_a_folder_is_refused_with_the_way_out(tmp_path):
    single = Checkpoint().save(tmp_path / "m", shards=1) / "model.safetensors"
    assert_refused(serve(single), "give the folder")


@pytest.mark.parametrize(
    ("file", "start", "words"),
    [
        ("model.safetensors", b"GGUF\3\0\0\0", "GGUF"),
        ("model.safetensors", b"PK\3\4\0\0\10\10", "PyTorch pickle"),
        ("model.safetensors", b"<!DOCTYPE html>", "web page"),
        ("model.safetensors", bytes(8), "unfinished download"),
        ("config.json", b"version https://git-lfs.github.com/spec/v1", "git lfs pull"),
    ],
)
def test_a_file_that_is_not_what_its_name_says_is_named(tmp_path, file, start, words):
    folder = Checkpoint().save(tmp_path / "m", shards=1)
    (folder / file).write_bytes(start + bytes(100))
    assert_refused(serve(folder), file, words)


@pytest.mark.parametrize(
    ("config", "name", "beside", "words"),
    [
        ({"quant_method": "gptq"}, "qweight", "scales", '"gptq"'),
        ({"quant_method": "awq"}, "qweight", "qzeros", '"awq"'),
        ({"load_in_4bit": True}, "weight", "weight.absmax", '"bitsandbytes"'),
        ({"quant_method": "modelopt", "quant_algo": "NVFP4"}, "weight", "weight_scale", "NVFP4"),
        ({"quant_method": "compressed-tensors"}, "weight_packed", "weight_scale", "compressed-t"),
        # These keep floats, which are not the weights.
        ({"quant_method": "fp_quant"}, None, "forward_hadamard_matrix", '"fp_quant"'),
        ({"quant_method": "fp8"}, None, "weight_scale_inv", "beside it"),
    ],
)
def test_another_quantisation_is_refused_by_its_name(tmp_path, config, name, beside, words):
    model = Checkpoint()
    model.config["quantization_config"] = config
    stem = DOWN.removesuffix("weight")
    if name:
        del model.tensors[DOWN]
        model.tensors[stem + name] = np.zeros((64, 88), "u1")
    model.tensors[stem + beside] = np.ones((1, 1), "f4")
    assert_refused(serve(model.save(tmp_path / "m")), words)


def test_an_adapter_beside_the_weights_is_refused_only_if_it_changes_experts(tmp_path, start_node):
    folder = Checkpoint().save(tmp_path / "m")
    (folder / "adapter_config.json").write_text('{"peft_type": "LORA"}')
    assert_refused(serve(folder), "adapter_config.json", "may change experts")
    name = "base_model.model.model.layers.0.{}.lora_A.weight"
    adapter, values = folder / "adapter_model.safetensors", np.ones((2, 64), "f4")
    write_safetensors(adapter, {name.format("mlp.experts"): values})
    assert_refused(serve(folder), "PEFT adapter that changes experts", "merge_and_unload")
    write_safetensors(adapter, {name.format("self_attn.q_proj"): values})
    assert start_node("--experts", folder).status()["experts"]["count"] == 8


def test_a_name_is_served_from_the_hubs_cache(tmp_path, monkeypatch, start_node):
    for variable in ("HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE"):
        monkeypatch.delenv(variable, raising=False)
    monkeypatch.setenv("HF_HOME", str(tmp_path))
    assert_refused(serve("acme/tiny"), "hub's cache", "hf download acme/tiny")
    repository = tmp_path / "hub/models--acme--tiny"
    snapshot = repository / "snapshots/0a1b"
    snapshot.mkdir(parents=True)
    for file in Checkpoint().save(repository / "blobs", shards=1).iterdir():
        (snapshot / file.name).symlink_to(f"../../blobs/{file.name}")
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text("0a1b")
    for location in ("acme/tiny", repository, snapshot):
        status = start_node("--experts", location).status()["experts"]
        assert (status["model"], status["count"]) == ("acme/tiny", 8)
    (repository / "blobs/model.safetensors").unlink()
    assert_refused(serve(snapshot), "model.safetensors is a link", "blobs")


@pytest.mark.parametrize(
    ("tensor", "words"),
    [
        (np.zeros((64, 175), "f2"), "[64, 175]"),
        (np.zeros((64, 176), "i8"), "I64"),
        (None, "no tensor"),
    ],
)
def test_a_wrong_tensor_is_named_with_its_file(tmp_path, tensor, words):
    model = Checkpoint()
    model.tensors[DOWN] = tensor
    if tensor is None:
        del model.tensors[DOWN]
    assert_refused(serve(model.save(tmp_path / "m", shards=1)), "model.safetensors", DOWN, words)


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"model_type": "llama"}, '"llama" is no known family'),
        ({"hidden_size": "64"}, "hidden_size"),
        ({"hidden_size": 2**40}, "hidden_size"),
        ({"num_experts": None}, "is missing"),
        ({"hidden_act": "gelu"}, "gelu"),
        ({"model_type": "ergo"}, "a norm follows"),
        (
            {"model_type": "kimi_k3", "text_config": {"model_type": "kimi_linear"}},
            '"kimi_k3" is no',
        ),
        ({"model_type": "mistral3"}, 'needs a "text_config"'),
        ({"model_type": "mistral3", "text_config": {"model_type": "mistral"}}, '"mistral" is no'),
        ({"model_type": "gemma4_text"}, "has 0 experts"),
        ({"model_type": "lfm2_moe", "hidden_act": "relu"}, "only silu"),
        ({"model_type": "exaone_moe", "swiglu_limits": [0, 7]}, "vLLM applies it"),
        ({"model_type": "minimax_m3_vl_text", "swiglu_beta": 0.5}, "vLLM applies it"),
        ({"model_type": "step3p5", "swiglu_limits": [7]}, "an entry for each layer"),
        ({"model_type": "deepseek_v4", "swiglu_limit": -1}, "positive number"),
        ({"model_type": "laguna", "mlp_layer_types": ["sparse"]}, "each of the 2 layers"),
        ({"model_type": "laguna", "mlp_layer_types": ["sparse", "moe"]}, 'only "sparse"'),
        ({"model_type": "nllb-moe", "decoder_ffn_dim": 8}, "one size"),
    ],
)
def test_a_config_that_cannot_be_served_is_named(tmp_path, change, words):
    model = Checkpoint()
    model.config |= change
    assert_refused(serve(model.save(tmp_path / "m")), "config.json", words)


def test_the_docs_list_the_types_that_the_code_knows():
    code = (ROOT / "experts/checkpoint/families.cpp").read_text()
    rows = re.findall(r'^    (?:row\(|\{)((?:"[\w -]+"\s*)+),', code, re.MULTILINE)
    page = (ROOT / "docs/expert-models.md").read_text()
    refusals = code[code.index("to_array<refusal>") :]

    def listed(heading, columns):
        table = page.split(f"## {heading}\n")[1].split("| --- |", 1)[1].split("\n\n")[0]
        cells = (line.split("|")[1 : 1 + columns] for line in table.splitlines()[1:])
        return set(re.findall(r"`([\w-]+)`", " ".join(" ".join(each) for each in cells)))

    def named(refused):
        return {
            x for row in rows if (row in refusals) == refused for x in re.findall(r"[\w-]+", row)
        }

    assert listed("Served", 2) == named(refused=False)
    assert listed("Refused", 1) == named(refused=True)


def test_a_config_that_is_no_json_is_refused_with_its_line(tmp_path):
    config = Checkpoint().save(tmp_path / "m") / "config.json"
    config.write_text('{\n"hidden_size": 64,\n}')
    assert_refused(serve(config.parent), "config.json: not valid JSON", "line 3")


def test_an_index_cannot_point_outside_its_folder(tmp_path):
    index = Checkpoint().save(tmp_path / "m") / "model.safetensors.index.json"
    for outside in ("../other.safetensors", "a/../../b.safetensors", str(tmp_path / "c")):
        index.write_text(json.dumps({"weight_map": {DOWN: outside}}))
        assert_refused(serve(index.parent), DOWN, "not in a file of this folder")


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_config_reads_as_editors_save_it(tmp_path, start_node, encoding):
    config = Checkpoint().save(tmp_path / "m") / "config.json"
    config.write_text(f"\n{config.read_text()}\n\n", encoding, newline="\r\n")
    assert start_node("--experts", config.parent).status()["experts"]["count"] == 8


@pytest.mark.parametrize(
    ("flag", "value", "words"),
    [
        ("layers", "2", "from 0 to 1"),
        ("ids", "3-1", "like 0-11,20"),
        ("quantize", "int2", "int8, int4"),
        ("kernel", "fastest", "reference"),
    ],
)
def test_a_bad_setting_is_refused(tmp_path, flag, value, words):
    assert_refused(serve(Checkpoint().save(tmp_path / "m"), f"--experts-{flag}", value), words)


def test_backends_says_which_kernel_serves_and_why_not_the_others():
    kernels = [each for each in towpath_json("backends") if each["kind"] == "experts"]
    assert sum(each["serves"] for each in kernels) == 1
    assert all(each["serves"] or each["reason"] or each["note"] for each in kernels)
