"""A host reads from a GGUF file the values that the `gguf` package reads."""

import os

import gguf
import numpy as np
import processes
import pytest
import towpath
from checkpoints import EXPERTS, relative_error
from expert_load import assert_loads, assert_serves, forward
from gguf_files import GgufModel

KINDS = ["F32", "F16", "BF16", "Q8_0", "Q6_K", "Q5_K", "Q4_K", "Q4_0", "MXFP4"]


def silu(x):
    return x / (1 + np.exp(-x))


def assert_refused(location, *words):
    done = processes.towpath("serve", "--listen", "127.0.0.1:0", "--experts", location)
    processes.assert_refused(done, *words)


@pytest.mark.parametrize("kind", KINDS)
def test_a_type_keeps_its_values_and_its_size(tmp_path, start_node, kind):
    model = GgufModel(kind)
    host = start_node("--experts", *model.write(tmp_path / "tiny moe.gguf"))
    status = host.status()["experts"]
    assert status["model"] == "tiny moe"
    assert status["weight_bytes"] < 1.03 * sum(each.nbytes for each, _ in model.stored.values())
    with towpath.Experts(host.address) as experts:
        assert_serves(experts, model, rounded=0.03)
        assert experts.verify(tmp_path / "tiny moe.gguf").compared == 2 * EXPERTS
        # This compares every value by its bits, and the package drops the sign of MXFP4's zero.
        if kind != "MXFP4":
            assert experts.verify(model.save(tmp_path / "floats")).compared == 2 * EXPERTS


@pytest.mark.parametrize("seed", range(3))
def test_types_may_differ_by_matrix_in_files_of_any_layout(tmp_path, seed):
    model = GgufModel(*np.random.default_rng(seed).permutation(KINDS), fused=seed == 1)
    options = [{"alignment": 256}, {}, {"split_max_tensors": 2, "small_first_shard": True}][seed]
    files = model.write(tmp_path / "m.gguf", **options)
    assert_loads(files[-1], model, rounded=0.03)
    assert_loads(tmp_path, model, 0.03, experts_quantize="int8")


def test_gpt_oss_has_its_biases_and_clamps(tmp_path):
    model = GgufModel("MXFP4", architecture="gpt-oss", hidden=96, middle=160)
    assert_refused(*model.write(tmp_path / "m.gguf"), "blk.0.ffn_gate_exps.bias")
    for layer in model.layers:
        both, down = (model.random.normal(0, 4, (EXPERTS, x)).astype("f4") for x in (320, 96))
        model.exact[layer] += [both, down]
        for part, bias in [("gate", both[:, ::2]), ("up", both[:, 1::2]), ("down", down)]:
            model.stored[f"blk.{layer}.ffn_{part}_exps.bias"] = bias.copy(), "F32"
    assert_loads(*model.write(tmp_path / "m.gguf"), model, rounded=0.03)


@pytest.mark.parametrize(
    ("architecture", "limits", "activate"),
    [
        (
            "gemma4",
            None,
            lambda gate, up, _: (
                up * gate / 2 * (1 + np.tanh(0.7978845608 * (gate + 0.044715 * gate**3)))
            ),
        ),
        ("nemotron_h_moe", None, lambda _, up, __: np.maximum(up, 0) ** 2),
        ("deepseek4", [0.5, 0.5], lambda gate, up, x: up.clip(-x, x) * silu(np.minimum(gate, x))),
        ("step35", [0.0, 0.5], lambda gate, up, x: up.clip(-x, x) * np.minimum(silu(gate), x)),
    ],
)
def test_an_architecture_has_its_activation(tmp_path, architecture, limits, activate):
    model = GgufModel("Q8_0", architecture=architecture, hidden=32, middle=96)
    model.metadata |= {"swiglu_clamp_exp": limits} if limits else {}
    x, _, weights = model.batch(top_k=1)
    with towpath.Experts(
        None, settings={"experts": model.write(tmp_path / "m.gguf")[0]}
    ) as experts:
        for layer, limit in enumerate(limits or [0, 0]):
            gate, up, down = (each[2] for each in model.exact[layer])
            expected = weights * activate(x @ gate.T, x @ up.T, limit or np.inf) @ down.T
            found = forward(experts, layer, x, np.full(weights.shape, 2), weights)
            assert relative_error(found, expected) < 1e-5


def test_dense_layers_and_those_that_predict_further_tokens_are_left_out(tmp_path):
    model = GgufModel("Q8_0", architecture="glm4moe", hidden=32, middle=32)
    model.stored |= {
        x.replace("blk.0", "blk.2"): model.stored.pop(x) for x in list(model.stored)[:3]
    }
    model.metadata |= {"block_count": 3, "nextn_predict_layers": 1}
    with towpath.Experts(
        None, settings={"experts": model.write(tmp_path / "m.gguf")[0]}
    ) as experts:
        assert experts.model.layers == [1]


def test_a_name_and_a_tag_choose_a_model_in_the_hubs_cache(tmp_path, monkeypatch, start_node):
    monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path))
    snapshot = tmp_path / "models--acme--tiny-GGUF/snapshots/0a1b"
    GgufModel("Q8_0", hidden=32, middle=32).write(snapshot / "tiny-Q8_0.gguf")
    (snapshot / "mmproj-F16.gguf").touch()
    (snapshot / "config.json").write_text("{}")
    (snapshot.parents[1] / "refs").mkdir()
    (snapshot.parents[1] / "refs/main").write_text("0a1b")
    assert start_node("--experts", "acme/tiny-GGUF").status()["experts"]["numerics"].endswith("/q8")
    GgufModel("Q4_K").write(snapshot / "Q4_K_M/tiny-Q4_K_M.gguf", split_max_tensors=3)
    for name in ("acme/tiny-GGUF", "acme/tiny-GGUF:Q2_K"):
        assert_refused(name, "Q4_K_M/tiny-Q4_K_M, tiny-Q8_0", "ORG/NAME:Q4_K_M")
    status = start_node("--experts", "acme/tiny-GGUF:q4_k_m").status()["experts"]
    assert (status["model"], status["numerics"][-5:]) == ("acme/tiny-GGUF", "/q4_k")


@pytest.mark.parametrize("kind", ["Q5_0", "Q4_1", "Q2_K", "TQ1_0"])
def test_another_type_is_refused_by_its_name(tmp_path, kind):
    (path,) = GgufModel("Q4_K", "Q4_K", kind, middle=256).write(tmp_path / "m.gguf")
    assert_refused(path, "blk.0.ffn_down_exps.weight", f"it is {kind}", "Q4_K")


def test_a_model_that_cannot_be_served_is_named(tmp_path):
    def write(architecture="qwen3moe", options=None, stored=None, **metadata):
        model = GgufModel("F32", architecture=architecture, hidden=32, middle=32)
        model.metadata = {key: x for key, x in (model.metadata | metadata).items() if x is not None}
        model.stored |= stored or {}
        return model.write(tmp_path / "m.gguf", **options or {})[0]

    assert_refused(write("grok"), '"grok" is no known family')
    assert_refused(write("llama", expert_count=None), "no llama.expert_count")
    assert_refused(write(expert_count=5), "[4, 32, 32]", "[5, 32, 32]")
    assert_refused(write(embedding_length=2**31), "embedding_length must be")
    assert_refused(write(options={"endianess": gguf.GGUFEndian.BIG}), "big-endian")
    assert_refused(
        write(stored={"blk.1.ffn_up_exps.scale": (np.ones(4, "f4"), "F32")}), "exps.scale"
    )


def test_a_damaged_or_missing_file_is_named(tmp_path):
    model = GgufModel("Q8_0", hidden=32, middle=32)
    (path,) = model.write(tmp_path / "m.gguf")
    for keep in (path.stat().st_size - 40, 300_000, 20, 0):
        os.truncate(path, keep)
        assert_refused(path, str(path), "truncated")
    path.write_text("version https://git-lfs.github.com/spec/v1\n")
    assert_refused(path, "no GGUF file", "git lfs pull")
    assert_refused(tmp_path / "absent.gguf", "cannot open", "absent.gguf")

    first, second = model.write(tmp_path / "split/m.gguf", split_max_tensors=3)
    os.link(first, tmp_path / "renamed.gguf")
    assert_refused(tmp_path / "renamed.gguf", "part of a split model")
    second.write_bytes(first.read_bytes())
    assert_refused(first, "is not part 2 of 2")
    first.unlink()
    assert_refused(second, first.name, "needs the first part")
