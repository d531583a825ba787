import itertools
import logging
import os
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch
from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, AutoConfig
from transformers.utils import cached_file

from towpath import _arguments
from towpath._errors import InvalidArgument, Unsupported
from towpath._experts import ExpertProof, Experts

_log = logging.getLogger("towpath")

_EXPERTS_MODULE = re.compile(r"(?:.*\.)?layers\.(\d+)\.\w+\.experts")
_EXPERT_WEIGHTS = [r"\.experts\.", r"\.(in|out)put_linear\.weight$"]

# What a caller can change of how the experts compute, or of which files have them.
_EXPERT_CONFIG = ("hidden_act", "swiglu_alpha", "swiglu_limit", "transformers_weights")
_WHERE = ("revision", "cache_dir", "token", "subfolder", "local_files_only")


class RemoteExperts(torch.nn.Module):  # type: ignore[misc]
    """Stands in for one layer's experts, and has no weights."""

    def __init__(self, experts: Experts, layer: int, timeout: float) -> None:
        super().__init__()
        self.experts, self.layer, self.timeout = experts, layer, timeout
        self.count = experts.model.experts_a_layer
        self.proof: ExpertProof | None = None

    def forward(self, hidden_states: Any, top_k_index: Any, top_k_weights: Any) -> Any:
        if self.training and torch.is_grad_enabled():
            raise Unsupported("remote experts have no gradients")
        x = hidden_states.reshape(-1, hidden_states.shape[-1]).cpu()
        ids, weights = top_k_index.cpu(), top_k_weights.cpu()
        # To transformers, an id past the last means no expert.
        ids = ids.masked_fill(ids >= self.count, -1)
        out = torch.empty(x.shape, dtype=x.dtype)
        self.experts.forward(self.layer, x, ids, weights, out, timeout=self.timeout)
        if self.proof is not None:
            self.experts._verify_if_reset(self.proof)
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


def _verify(
    model: Any, experts: Experts, checkpoint: str | os.PathLike[str], arguments: dict[str, Any]
) -> ExpertProof | None:
    where = {key: arguments[key] for key in _WHERE if key in arguments}
    if os.path.isdir(checkpoint):
        folder = os.path.join(checkpoint, where.get("subfolder") or "")
    else:
        # The model has just been loaded from there, so this downloads nothing.
        where["revision"] = getattr(model.config, "_commit_hash", None) or where.get("revision")
        where["local_files_only"] = True
        folder = os.path.dirname(cached_file(checkpoint, "config.json", **where) or "")
    changes = {
        key: getattr(model.config, key) for key in _EXPERT_CONFIG if hasattr(model.config, key)
    }
    if (variant := arguments.get("variant")) and not changes.get("transformers_weights"):
        single = f"model.{variant}.safetensors"
        index = f"model.safetensors.index.{variant}.json"
        changes["transformers_weights"] = single if os.path.isfile(f"{folder}/{single}") else index
    try:
        if arguments.get("use_safetensors") is False or arguments.get("gguf_file"):
            raise Unsupported(f"{folder} was not loaded from its safetensors")
        proof = experts.verify(folder, config=changes)
    except Unsupported as problem:
        _log.warning("it is not known whether the hosts have this model's experts: %s", problem)
        return None
    if not experts.identity().digest:
        _log.warning("it is not known whether the gRPC workers have exactly this model's experts")
    if proof.compared < proof.experts:
        _log.warning(
            "%d of the hosts' %d experts were compared whole with %s, and the others by a sample; "
            "Experts.verify with max_bytes=None reads them all",
            proof.compared,
            proof.experts,
            folder,
        )
    return proof


def _ranges(numbers: Iterable[int]) -> str:
    """As `towpath experts load` takes them."""
    runs = itertools.groupby(enumerate(numbers), lambda each: each[1] - each[0])
    parts = ([number for _, number in run] for _, run in runs)
    return ",".join(f"{x[0]}-{x[-1]}" if len(x) > 1 else f"{x[0]}" for x in parts)


def _report_missing(experts: Experts) -> None:
    """It is no error, since hosts may still be starting."""
    layers_by_ids: dict[str, list[int]] = {}
    for layer, ids in experts.missing().items():
        layers_by_ids.setdefault(_ranges(ids), []).append(layer)
    if layers_by_ids:
        _log.warning(
            "no host has the experts %s; calls that need them fail until one does",
            ", or ".join(f"{ids} of layers {_ranges(x)}" for ids, x in layers_by_ids.items()),
        )


def load_with_remote_experts(
    checkpoint: str | os.PathLike[str],
    experts: Experts | str | Sequence[str],
    *,
    timeout: float = 30.0,
    **arguments: Any,
) -> Any:
    """As `AutoModelForCausalLM.from_pretrained`, but the experts' weights are never loaded.

    `experts` is an `Experts`, or the hosts to make one of. `timeout` is for one layer's call.
    Hosts whose experts are not those of `checkpoint` are refused, now and for as long as the model
    lives.
    """
    if not isinstance(checkpoint, str | os.PathLike):
        raise InvalidArgument(f"checkpoint must be a folder or a name, not {checkpoint!r}")
    if not isinstance(experts, Experts | Sequence | Mapping):
        raise InvalidArgument(f"experts must be an Experts, or its hosts, not {experts!r}")
    timeout = _arguments.amount("timeout", timeout)
    router = experts if isinstance(experts, Experts) else Experts(experts)
    config = arguments.get("config") or AutoConfig.from_pretrained(
        checkpoint, **{key: arguments[key] for key in _WHERE if key in arguments}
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
    loaded = without_experts.from_pretrained(checkpoint, **arguments)
    model = loaded[0] if isinstance(loaded, tuple) else loaded
    model.__class__ = base
    proof = _verify(model, router, checkpoint, arguments)
    for module in model.modules():
        if isinstance(module, RemoteExperts):
            module.proof = proof
    _report_missing(router)
    return loaded
