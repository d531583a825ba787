"""One MoE layer's step: routing, the call, and this rank's own work while the hosts compute.

The step is one torch operator, which the compiler cannot see into and CUDA graphs are split at. It
writes into tensors that it is given, because the next graph expects them at fixed addresses.
"""

from collections.abc import Sequence
from typing import Any

import torch
from vllm.compilation.breakable_cudagraph import eager_break_during_capture
from vllm.distributed import get_tensor_model_parallel_rank
from vllm.forward_context import get_forward_context
from vllm.model_executor.layers.fused_moe.runner.moe_runner import (
    _layer_name_type,
    _resolve_layer_name,
    get_layer_from_name,
)
from vllm.utils.torch_utils import direct_register_custom_op

from towpath._errors import Unsupported
from towpath.vllm._experts import KEY
from towpath.vllm._experts.hosts import Hosts


class RemoteLayer:
    """Takes over the part of a `MoERunner` between its input's padding and its all-reduce."""

    def __init__(self, runner: Any, number: int, hosts: Hosts, local_ids: Sequence[int]) -> None:
        self._runner, self._number, self._hosts = runner, number, hosts
        self._routed, moe = runner.routed_experts, runner.moe_config
        self._hidden_size = moe.hidden_dim_unpadded
        self._shared = runner.shared_experts and runner.shared_experts._layer
        # Where the ranks have the same tokens, vLLM sums their outputs. Then one rank sends all the
        # tokens, so that a host reads each expert once, and the others add zeros.
        is_summed = not moe.is_sequence_parallel and (moe.tp_size > 1 or moe.ep_size > 1)
        self.calls_hosts = not is_summed or get_tensor_model_parallel_rank() == 0
        #: For each expert, its position among the local ones, or -1. The last is for the id -1.
        self._positions = None
        if local_ids:
            self._positions = torch.full(
                (hosts.router.model.experts_a_layer + 1,), -1, device="cpu"
            )
            self._positions[list(local_ids)] = torch.arange(len(local_ids), device="cpu")
        setattr(runner, KEY, self)
        runner._forward_entry = _enter_with_shared if self._shared else _enter
        runner._forward_impl = _refuse_other_entry

    def run(
        self, x: Any, logits: Any, shared_input: Any, input_ids: Any, out: Any, shared_out: Any
    ) -> None:
        if x.is_cuda and torch.cuda.is_current_stream_capturing():
            raise Unsupported(
                f"{KEY} cannot split this model's CUDA graph; pass -cc.cudagraph_mode=NONE"
            )
        runner, routed = self._runner, self._routed
        if runner.gate is not None:
            logits, _ = runner.gate(x)
        weights, ids = runner.router.select_experts(
            hidden_states=x,
            router_logits=logits,
            topk_indices_dtype=routed.quant_method.topk_indices_dtype,
            input_ids=input_ids,
        )
        # This is how vLLM's attention knows a run that only measures or warms up, too.
        is_dummy = get_forward_context().attn_metadata is None
        remote_ids, positions = ids.cpu(), None
        if self._positions is not None:
            remote_ids = remote_ids.long()
            positions = self._positions[remote_ids]
            remote_ids = remote_ids.masked_fill(positions >= 0, -1)
            if is_dummy:
                # vLLM sizes its workspaces by this run, so it has to be the largest.
                positions = torch.zeros_like(positions[:, :1])
        local: list[tuple[Any, Any]] | None = None

        def own_work() -> None:
            nonlocal local
            if local is None:
                if self._shared:
                    shared_out.copy_(self._shared(shared_input))
                local = [] if positions is None else self._run_local(x, weights, positions, ids)

        if self.calls_hosts and not is_dummy:
            self._call(x, remote_ids, weights, out, own_work)
        else:
            out.zero_()
            own_work()
        for tokens, rows in local or ():
            out[:, : self._hidden_size].index_add_(0, tokens, rows[:, : self._hidden_size])

    def _call(self, x: Any, ids: Any, weights: Any, out: Any, meanwhile: Any) -> None:
        if x.shape[1] != self._hidden_size:
            # The local experts' kernel has had the rows padded.
            x, out = x[:, : self._hidden_size], out.zero_()[:, : self._hidden_size]
        if self._routed.apply_router_weight_on_input:
            if ids.shape[1] != 1:
                raise Unsupported(f"{KEY} weights an expert's input only with one expert a token")
            x, weights = x * weights.to(x.dtype), torch.ones_like(weights)
        # torch's copies are ordered on the current stream, on any kind of device.
        staged = out if out.is_cpu else torch.empty(out.shape, dtype=out.dtype, device="cpu")
        self._hosts.forward(self._number, (x.cpu(), ids, weights.cpu(), staged), meanwhile)
        if staged is not out:
            out.copy_(staged)

    def _run_local(self, x: Any, weights: Any, positions: Any, ids: Any) -> list[tuple[Any, Any]]:
        """Gives tokens and their weighted rows. Each local choice goes in as a token of its own,
        since not every kernel can skip the other choices."""
        self._routed._ensure_moe_quant_config_init()
        results = []
        for slots in (positions >= 0).nonzero().split(self._routed.moe_config.max_num_tokens):
            if len(slots):
                chosen = positions[slots[:, 0], slots[:, 1], None].to(ids)
                tokens, choices = slots.to(x.device).unbind(1)
                rows = self._routed.forward_modular(
                    x[tokens], weights[tokens, choices, None], chosen
                )
                results.append((tokens, rows))
        return results


@eager_break_during_capture
def _run(
    x: torch.Tensor,
    logits: torch.Tensor,
    shared_input: torch.Tensor | None,
    input_ids: torch.Tensor | None,
    out: torch.Tensor,
    shared_out: torch.Tensor | None,
    layer_name: _layer_name_type,
) -> None:
    runner = get_layer_from_name(_resolve_layer_name(layer_name))
    getattr(runner, KEY).run(x, logits, shared_input, input_ids, out, shared_out)


direct_register_custom_op(
    KEY, _run, mutates_args=["out", "shared_out"], fake_impl=lambda *_, **__: None
)
_OPERATOR = getattr(torch.ops.vllm, KEY).default


def _enter(x: Any, logits: Any, _: Any, input_ids: Any, layer_name: Any, __: int) -> Any:
    out = x.new_empty(x.shape)
    _OPERATOR(x, logits, None, input_ids, out, None, layer_name)
    return out


def _enter_with_shared(
    x: Any, logits: Any, shared_input: Any, input_ids: Any, layer_name: Any, _: int
) -> tuple[Any, Any]:
    out, shared_out = x.new_empty(x.shape), shared_input.new_empty(shared_input.shape)
    _OPERATOR(x, logits, shared_input, input_ids, out, shared_out, layer_name)
    return shared_out, out


def _refuse_other_entry(*_: Any, **__: Any) -> None:
    raise Unsupported(f"{KEY} does not work with a model that fuses its experts with later steps")
