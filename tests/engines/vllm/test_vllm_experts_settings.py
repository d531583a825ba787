"""What the plugin for remote experts does before any worker starts."""

import sys

import pytest
import towpath
import vllm_engines  # noqa: F401  It sets vLLM's variables for this machine.
from processes import run
from towpath.vllm._experts.engine import OPERATOR, _split_graphs
from towpath.vllm._experts.tensors import local_part
from vllm import EngineArgs
from vllm.config import CompilationConfig, CUDAGraphMode
from vllm_hosts import moe_checkpoint

NODE = {"node": "127.0.0.1:7411"}
UNUSED = """
import sys, threading
from vllm import EngineArgs
EngineArgs(sys.argv[1], skip_tokenizer_init=True).create_engine_config()
print(*sorted(name for name in sys.modules if name.startswith("towpath.vllm")))
"""


@pytest.fixture(scope="module")
def configure(tmp_path_factory):
    folder = str(moe_checkpoint(tmp_path_factory.mktemp("model"), "qwen2_moe"))

    def make(settings, **options):
        additional = {} if settings is None else {"towpath_experts": settings}
        given = EngineArgs(
            folder, skip_tokenizer_init=True, additional_config=additional, **options
        )
        return given.create_engine_config()

    make.folder = folder
    return make


def test_without_its_key_the_plugin_imports_nothing_more(configure):
    loaded = run(sys.executable, "-c", UNUSED, configure.folder).splitlines()[-1]
    assert loaded == "towpath.vllm towpath.vllm._experts towpath.vllm._plugin"


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ("127.0.0.1:7411", 'must be like {"node"'),
        ({}, "node must be a host's"),
        ({"node": [7411]}, "node must be"),
        (NODE | {"local_layer": "0"}, "no setting 'local_layer'; known: node, local_layers"),
        (NODE | {"local_layers": "5-2"}, "local_layers must be numbers and ranges"),
        (NODE | {"local_ids": [1, 2]}, "local_ids must be numbers and ranges"),
        (NODE | {"verify": 1}, "verify must be true, false or"),
        (NODE | {"timeout": 0}, "timeout must be more than 0"),
        (NODE | {"tls": "no"}, "tls must be true or false"),
    ],
)
def test_bad_settings_are_refused_with_the_cause(configure, settings, cause):
    with pytest.raises(ValueError, match=f"towpath_experts: .*{cause}"):
        configure(settings)


def test_what_moves_or_splits_experts_is_refused_by_its_flag(configure):
    split = {"tensor_parallel_size": 2, "enable_expert_parallel": True}
    with pytest.raises(
        towpath.Unsupported, match="--enable-expert-parallel together with local_ids"
    ):
        configure(NODE | {"local_ids": 1}, **split)
    # vLLM's CPU build refuses EPLB by itself, so it is turned on afterwards.
    config = configure(NODE, **split)
    config.parallel_config.enable_eplb = True
    with pytest.raises(towpath.Unsupported, match="--enable-eplb"):
        config.__post_init__()


@pytest.mark.parametrize(
    ("given", "mode"),
    [
        ({"mode": 3, "cudagraph_mode": "FULL_AND_PIECEWISE"}, "PIECEWISE"),
        ({"mode": 3, "cudagraph_mode": "FULL", "splitting_ops": []}, "NONE"),
        ({"mode": 0, "cudagraph_mode": "FULL_DECODE_ONLY"}, "NONE"),
    ],
)
def test_no_cuda_graph_is_to_hold_the_call(given, mode):
    compilation = CompilationConfig(**given)
    compilation.set_splitting_ops_for_v1("allgather_reducescatter")
    for _ in range(2):
        _split_graphs(compilation)
    assert compilation.cudagraph_mode == CUDAGraphMode[mode]
    assert compilation.splitting_ops.count(OPERATOR) == (mode == "PIECEWISE")


def test_only_the_language_models_routed_experts_are_dropped():
    dropped = [
        "model.layers.1.mlp.experts.3.down_proj.qweight",
        "model.language_model.layers.1.mlp.experts.gate_up_proj",
        "language_model.model.layers.1.feed_forward.experts.down_proj",
        "model.layers.1.mlp.experts.gate_up_proj_blocks",
        "model.layers.1.block_sparse_moe.input_linear.weight",
        "model.layers.1.moe.gate_proj.weight",
        "backbone.layers.1.mixer.experts.0.up_proj.weight_scale",
        "transformer.blocks.1.ffn.experts.mlp.v1",
    ]
    kept = [
        "model.layers.0.mlp.experts.3.down_proj.weight",
        "model.layers.1.mlp.shared_experts.down_proj.weight",
        "model.layers.1.shared_mlp.input_linear.weight",
        "model.layers.1.mlp.experts.e_score_correction_bias",
        "model.layers.1.moe.gate.weight",
        "model.visual.blocks.1.mlp.experts.0.fc1.weight",
    ]
    left = local_part([(name, None) for name in dropped + kept], [0], [], 8)
    assert [name for name, _ in left] == kept
