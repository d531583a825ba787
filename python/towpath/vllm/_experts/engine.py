"""What remote experts need of the engine as a whole. This runs before any worker starts."""

from typing import Any

from vllm import envs
from vllm.config import CompilationMode, CUDAGraphMode

from towpath._errors import Unsupported
from towpath.vllm._experts import KEY
from towpath.vllm._experts.settings import ExpertSettings
from towpath.vllm._internals import require_modules
from towpath.vllm._log import log

#: The call's name among torch's operators.
OPERATOR = f"vllm::{KEY}"

_MOE = "model_executor.layers.fused_moe"
_NEEDED = {
    "compilation.breakable_cudagraph": {"eager_break_during_capture": ""},
    f"{_MOE}.fused_moe_method_base": {"FusedMoEMethodBase": "is_monolithic topk_indices_dtype"},
    f"{_MOE}.routed_experts": {
        "RoutedExperts": "_ensure_moe_quant_config_init _get_quant_method forward_modular "
        "apply_router_weight_on_input expert_map_manager"
    },
    f"{_MOE}.runner.moe_runner": {
        "MoERunner": "_forward_entry _forward_impl _fse_fuse_gate gate router shared_experts",
        "_layer_name_type": "",
        "_resolve_layer_name": "",
        "get_layer_from_name": "",
    },
    f"{_MOE}.runner.shared_experts": {"SharedExperts": "_layer"},
    "model_executor.model_loader.base_loader": {"BaseModelLoader": "create_model"},
    "utils.torch_utils": {"direct_register_custom_op": ""},
}


def require_internals() -> None:
    require_modules(KEY, _NEEDED)


def configure(config: Any) -> None:
    """vLLM copies its configuration now and then, so this may run on its own result."""
    settings = ExpertSettings.within(config.additional_config)
    assert settings is not None
    _refuse_conflicts(config, settings)
    _split_graphs(config.compilation_config)


def _refuse_conflicts(config: Any, settings: ExpertSettings) -> None:
    parallel, lora = config.parallel_config, config.lora_config
    moves = "it moves experts between vLLM's ranks, and the hosts have them"
    whole = "with local_ids, which only tensor parallelism can split; use local_layers"
    conflicts = [
        (parallel.enable_eplb, f"--enable-eplb: {moves}"),
        (parallel.enable_elastic_ep, f"--enable-elastic-ep: {moves}"),
        (parallel.use_ubatching, "--enable-dbo or --ubatch-size: a call blocks every microbatch"),
        (parallel.prefill_context_parallel_size > 1, "--prefill-context-parallel-size"),
        (
            settings.local_ids and parallel.enable_expert_parallel,
            f"--enable-expert-parallel together {whole}",
        ),
        (
            settings.local_ids and parallel.data_parallel_size > 1,
            f"--data-parallel-size together {whole}",
        ),
        (
            lora and any("experts" in each for each in lora.target_modules or ["experts"]),
            "LoRA adapters for experts; name only other modules in --lora-target-modules",
        ),
    ]
    for is_on, what in conflicts:
        if is_on:
            raise Unsupported(f"{KEY} does not work with {what}")


def _split_graphs(compilation: Any) -> None:
    """A CUDA graph cannot wait for the hosts, so the call has to lie between two graphs."""
    is_split = compilation.is_attention_compiled_piecewise()
    if compilation.mode == CompilationMode.VLLM_COMPILE and is_split:
        compilation.splitting_ops = list(dict.fromkeys([*compilation.splitting_ops, OPERATOR]))
    if compilation.cudagraph_mode.has_full_cudagraphs():
        has_pieces = is_split or envs.VLLM_USE_BREAKABLE_CUDAGRAPH
        mode = CUDAGraphMode.PIECEWISE if has_pieces else CUDAGraphMode.NONE
        log.info("%s changes cudagraph_mode to %s, since no graph can hold its call", KEY, mode)
        compilation.cudagraph_mode = mode
