"""The hub's own types, nestings and prefixes, which save_pretrained does not write."""

import numpy as np
import pytest
import towpath
from checkpoints import EXPERTS, Checkpoint, relative_error
from expert_load import forward


def assert_loads(folder, model):
    with towpath.Experts(None, settings={"experts": model.save(folder)}) as experts:
        assert experts.model.layers == list(model.layers)
        batch = model.batch(top_k=EXPERTS)
        assert relative_error(forward(experts, 1, *batch), model.expected(1, *batch)) < 1e-5


@pytest.mark.parametrize(
    ("outer", "key", "inner", "prefix"),
    [
        (None, None, "kimi_k2", "model."),
        (None, None, "deepseek", "model."),
        ("kimi_k25", "text_config", "kimi_k2", "language_model.model."),
        ("kimi_vl", "text_config", None, "language_model.model."),
        ("deepseek_vl_v2", "language_config", None, "language.model."),
        ("deepseek_vl_v2", "language_config", None, "model."),
        ("internvl_chat", "llm_config", "deepseek_v3", "language_model.model."),
        ("glm4v_moe", None, None, "model.language_model."),
    ],
)
def test_a_language_model_is_found_within_another(tmp_path, outer, key, inner, prefix):
    model = Checkpoint("deepseek_v3", "F8_E4M3", hidden=128, middle=128)
    model.tensors = {prefix + name.removeprefix("model."): x for name, x in model.tensors.items()}
    model.config["model_type"] = inner or outer
    if key:
        model.config = {"model_type": outer, "hidden_size": 7, key: model.config}
    assert_loads(tmp_path / "m", model)


def test_the_language_model_can_have_the_quantisation_config(tmp_path):
    model = Checkpoint("deepseek_v3")
    model.config["quantization_config"] = {"quant_method": "fp8", "weight_block_size": [1]}
    model.config = {"model_type": "kimi_k25", "text_config": model.config}
    with pytest.raises(ValueError, match="weight_block_size"):
        assert_loads(tmp_path / "m", model)


def test_longcat_is_known_by_its_class(tmp_path):
    model = Checkpoint()
    model.config = {
        "architectures": ["LongcatFlashForCausalLM"],
        "hidden_size": 64,
        "expert_ffn_hidden_size": 176,
        "num_layers": 2,
        "n_routed_experts": EXPERTS,
    }
    assert_loads(tmp_path / "m", model)


def test_step_3_has_a_stacked_tensor_for_each_matrix(tmp_path):
    model = Checkpoint("deepseek_v3")
    model.tensors = {
        f"model.layers.1.moe.{part}_proj.weight": np.float32(values)
        for part, values in zip(("gate", "up", "down"), model.exact[1], strict=True)
    }
    model.config = {
        "model_type": "step3_vl",
        "text_config": model.config | {"moe_layers_enum": "1"},
    }
    assert_loads(tmp_path / "m", model)


@pytest.mark.parametrize("middle", [176, 32, 64])
def test_qwen3_vl_is_transposed_unless_a_square_matrix_leaves_it_open(tmp_path, middle):
    model = Checkpoint("qwen3_vl_moe_text", middle=middle, stacked=True)
    assert_loads(tmp_path / "plain", model)
    model.tensors = {name: each.swapaxes(1, 2) for name, each in model.tensors.items()}
    if middle == 176:
        assert_loads(tmp_path / "m", model)
    else:
        with pytest.raises(ValueError, match="is square"):
            assert_loads(tmp_path / "m", model)
