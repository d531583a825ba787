"""Checkpoints as people have them give the results that transformers would."""

import json
import os

import ml_dtypes
import numpy as np
import processes
import pytest
import towpath
from checkpoints import EXPERTS, Checkpoint, write_safetensors
from expert_load import assert_loads, assert_serves, forward

UP = "model.layers.1.mlp.experts.2.up_proj.weight"


def retrained(model):
    for layer in model.layers:
        for expert in range(EXPERTS):
            model.redo(layer, expert, 1, model.kind)
    return model


def test_a_single_file_comes_before_an_old_index(tmp_path):
    model = Checkpoint()
    folder = model.save(tmp_path / "m")
    retrained(model).save(folder, shards=1)
    assert_loads(folder, model)
    (folder / "model-0.safetensors").unlink()
    assert_loads(folder, model)


def test_the_config_can_name_the_file(tmp_path):
    model = Checkpoint()
    model.config["transformers_weights"] = "new/model.fp16.safetensors"
    folder = model.save(tmp_path / "m", shards=1)
    (folder / "new").mkdir()
    write_safetensors(folder / model.config["transformers_weights"], retrained(model).tensors)
    assert_loads(folder, model)


def test_a_tensor_comes_from_the_last_shard_that_has_it_wherever_the_index_puts_it(tmp_path):
    model = Checkpoint()
    index = model.save(tmp_path / "m") / "model.safetensors.index.json"
    model.redo(1, 2, 1, "BF16")
    (index.parent / "patch").mkdir()
    write_safetensors(index.parent / "patch/a.safetensors", {UP: model.tensors[UP]})
    files = json.loads(index.read_text())["weight_map"]
    files |= {"lm_head.weight": "patch/a.safetensors", "model.norm.weight": "absent.safetensors"}
    index.write_text(json.dumps({"weight_map": files}))
    assert_loads(index.parent, model)


def test_fp8_with_one_layer_in_bfloat16_is_served_and_keeps_its_size(tmp_path, start_node):
    model = Checkpoint(kind="F8_E4M3", hidden=128, middle=128)
    for expert in range(EXPERTS):
        for matrix in range(3):
            model.redo(0, expert, matrix, "BF16")
    host = start_node("--experts", model.save(tmp_path / "m"))
    with towpath.Experts(host.address) as experts:
        assert_serves(experts, model)
    status = host.status()["experts"]
    assert status["numerics"].endswith("/bf16+fp8")
    assert status["weight_bytes"] == pytest.approx(EXPERTS * 3 * 128 * 128 * (2 + 1), rel=0.02)


@pytest.mark.parametrize("seed", range(4))
def test_each_matrix_may_have_a_format_and_scales_of_its_own(tmp_path, seed):
    model, random = Checkpoint(hidden=128, middle=192), np.random.default_rng(seed)
    for layer, expert, matrix in np.ndindex(2, EXPERTS, 3):
        rows, columns = (128, 192) if matrix == 2 else (192, 128)
        kind = random.choice(["F32", "F16", "BF16", "F8_E4M3", "F8_E4M3", "F8_E4M3"])
        grids = [(), (1,), (rows, 1), (rows, columns // 32), (4, 1)]
        powers = np.array(random.integers(117, 120, grids[random.integers(5)]), "u1")
        forms = [powers, powers.view(ml_dtypes.float8_e8m0fnu), np.array(powers / 5e4, "f4"), None]
        model.redo(layer, expert, matrix, kind, forms[random.integers(4)] if "8" in kind else None)
    folder = model.save(tmp_path / "m")
    assert_loads(folder, model)
    assert_loads(folder, model, experts_kernel="reference")
    assert_loads(folder, model, 0.03, experts_quantize="int8")


@pytest.mark.parametrize(
    ("family", "more"),
    [
        ("qwen3_moe", {"a": [float("inf"), -float("inf"), float("nan")], "b": '"NaN\\'}),
        ("qwen3_moe", {"quantization_config": {"quant_method": "bitsandbytes"}}),
        ("qwen3_moe", {"first_k_dense_replace": 1}),
        ("mixtral", {"moe_intermediate_size": 8, "decoder_sparse_step": 2, "mlp_only_layers": [1]}),
    ],
)
def test_what_transformers_passes_over_in_a_config_changes_nothing(tmp_path, family, more):
    model = Checkpoint(family)
    model.config |= more
    assert_loads(model.save(tmp_path / "m"), model)


@pytest.mark.parametrize("limit", [float("inf"), {"__float__": "Infinity"}])
def test_a_clamp_can_be_infinite(tmp_path, limit):
    model = Checkpoint("gpt_oss")
    batch, found = model.batch(), []
    for model.config["swiglu_limit"] in (limit, 1e9, 7):
        with towpath.Experts(None, settings={"experts": model.save(tmp_path / "m")}) as experts:
            found.append(forward(experts, 0, *batch).tobytes())
    assert found[0] == found[1] != found[2]


def test_a_running_host_never_mixes_in_the_weights_of_newer_files(tmp_path, start_node):
    old = Checkpoint()
    folder = old.save(tmp_path / "m", shards=1)
    host = start_node("--experts", folder, "--experts-layers", 0)
    newer = retrained(Checkpoint())
    os.replace(
        newer.save(tmp_path / "new", shards=1) / "model.safetensors", folder / "model.safetensors"
    )
    assert processes.towpath_json("experts", "load", "--node", host.address) == {"loaded": 4}
    with towpath.Experts(host.address) as experts:
        assert_serves(experts, old)

    host = start_node("--experts", folder, "--experts-layers", 0)
    old.save(folder, shards=1)
    done = processes.towpath("experts", "load", "--node", host.address)
    processes.assert_refused(done, "has been written to since it was opened", "restart the host")
    assert host.status()["experts"]["count"] == 4
