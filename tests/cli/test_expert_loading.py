"""What `towpath serve --experts` makes of good and bad checkpoints."""

import json
import os

import numpy as np
import pytest
from checkpoints import Checkpoint
from processes import assert_refused, towpath, towpath_json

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
    ("tensor", "words"),
    [
        (np.zeros((64, 175), "f2"), "[64, 175]"),
        (np.zeros((64, 176), "i8"), "I64"),
        (np.zeros((64, 176), "f4"), "the first expert is bf16"),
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
    ],
)
def test_a_config_that_cannot_be_served_is_named(tmp_path, change, words):
    model = Checkpoint()
    model.config |= change
    assert_refused(serve(model.save(tmp_path / "m")), "config.json", words)


def test_a_config_that_is_no_json_is_refused_with_its_line(tmp_path):
    config = Checkpoint().save(tmp_path / "m") / "config.json"
    config.write_text('{\n"hidden_size": 64,\n}')
    assert_refused(serve(config.parent), "config.json: not valid JSON", "line 3")


def test_an_index_cannot_point_outside_its_folder(tmp_path):
    index = Checkpoint().save(tmp_path / "m") / "model.safetensors.index.json"
    index.write_text(json.dumps({"weight_map": {DOWN: "../other.safetensors"}}))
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
