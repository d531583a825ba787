import os
import re
from collections.abc import Sequence
from typing import Any

import torch
from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, AutoConfig

from towpath._errors import InvalidArgument, Unsupported
from towpath._experts import Experts

_EXPERTS_MODULE = re.compile(r"(?:.*\.)?layers\.(\d+)\.\w+\.experts")
_EXPERT_WEIGHTS = [r"\.experts\.", r"\.(in|out)put_linear\.weight$"]


class RemoteExperts(torch.nn.Module):  # type: ignore[misc]
    """Stands in for one layer's experts, and has no weights."""

    def __init__(self, experts: Experts, layer: int, timeout: float) -> None:
        super().__init__()
        self.experts, self.layer, self.timeout = experts, layer, timeout
        self.count = experts.model.experts_a_layer

    def forward(self, hidden_states: Any, top_k_index: Any, top_k_weights: Any) -> Any:
        if self.training and torch.is_grad_enabled():
            raise Unsupported("remote experts have no gradients")
        x = hidden_states.reshape(-1, hidden_states.shape[-1]).cpu()
        ids, weights = top_k_index.cpu(), top_k_weights.cpu()
        # To transformers, an id past the last means no expert.
        if (absent := ids >= self.count).any():
            ids, weights = ids.masked_fill(absent, 0), weights.masked_fill(absent, 0)
        out = torch.empty(x.shape, dtype=x.dtype)
        self.experts.forward(self.layer, x, ids, weights, out, timeout=self.timeout)
        return out.view(hidden_states.shape).to(hidden_states.device)


def _replace_experts(model: Any, experts: Experts, timeout: float) -> None:
    served = experts.model
    found = {
        int(match[1]): (name, module)
        for name, module in model.named_modules()
        if (match := _EXPERTS_MODULE.fullmatch(name))
    }
    if not found:
        raise Unsupported(f"{type(model).__name__} has no experts")
    sizes = (model.config.hidden_size, next(iter(found.values()))[1].num_experts, sorted(found))
    if sizes != served[1:]:
        raise InvalidArgument(
            f"the hosts serve {served.name}, whose hidden size, experts and layers are "
            f"{served[1:]}; this model's are {sizes}"
        )
    for layer, (name, _) in found.items():
        model.set_submodule(name, RemoteExperts(experts, layer, timeout))


def load_with_remote_experts(
    checkpoint: str | os.PathLike[str],
    experts: Experts | str | Sequence[str],
    *,
    timeout: float = 30.0,
    **arguments: Any,
) -> Any:
    """As `AutoModelForCausalLM.from_pretrained`, but the experts' weights are never loaded.

    `experts` is an `Experts`, or the hosts to make one of. `timeout` is for one layer's call.
    """
    router = experts if isinstance(experts, Experts) else Experts(experts)
    where = ("revision", "cache_dir", "token", "subfolder", "local_files_only")
    config = arguments.get("config") or AutoConfig.from_pretrained(
        checkpoint, **{key: arguments[key] for key in where if key in arguments}
    )
    base = MODEL_FOR_CAUSAL_LM_MAPPING[type(config)]

    # The model is built with no memory behind it, so the experts are gone before any is given.
    def build(self: Any, *given: Any, **named: Any) -> None:
        base.__init__(self, *given, **named)
        _replace_experts(self, router, timeout)

    ignored = [*(base._keys_to_ignore_on_load_unexpected or ()), *_EXPERT_WEIGHTS]
    members = {
        "__init__": build,
        "__module__": base.__module__,
        "_keys_to_ignore_on_load_unexpected": ignored,
    }
    without_experts: Any = type(base.__name__, (base,), members)
    return without_experts.from_pretrained(checkpoint, **arguments)
