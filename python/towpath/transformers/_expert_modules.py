"""The modules that stand in for a transformers model's experts, and where they go."""

import re
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from transformers import PreTrainedModel

from towpath._errors import Unsupported
from towpath._experts import ExpertProof, Experts

_LAYER = re.compile(r"(?:^|\.)(?:layers|blocks?)\.(\d+)\.")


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


class _Adapter(torch.nn.Module):  # type: ignore[misc]
    """Takes the arguments that one family gives to its experts."""

    def __init__(self, remote: RemoteExperts) -> None:
        super().__init__()
        self.remote = remote

    def _unweighted(self, rows: Any, ids: Any) -> Any:
        return self.remote(rows, ids[:, None], torch.ones(len(rows), 1))


class _WeightedInputs(_Adapter):
    """Llama 4 gives each expert every token, times a weight that is zero if it was not chosen."""

    def forward(self, hidden_states: Any) -> Any:
        # With no biases, a row of zeros gives zeros, and so need not be sent.
        chosen = hidden_states.any(dim=-1).nonzero()[:, 0]
        tokens = len(hidden_states) // self.remote.count
        out = torch.zeros_like(hidden_states)
        if len(chosen):
            out[chosen] = self._unweighted(hidden_states[chosen], chosen // tokens)
        return out


class _OneExpert(_Adapter):
    """Switch Transformers and NLLB call each expert by itself."""

    def __init__(self, remote: RemoteExperts, index: int) -> None:
        super().__init__(remote)
        self.index = index

    def forward(self, hidden_states: Any) -> Any:
        return self._unweighted(hidden_states, torch.full((len(hidden_states),), self.index))


class _SortedRows(_Adapter):
    """JetMoE sorts the rows by expert, and has the router and the experts in one module."""

    def __init__(self, remote: RemoteExperts, block: Any) -> None:
        super().__init__(remote)
        self.router, self.bias = block.router, block.bias

    def forward(self, hidden_states: Any) -> Any:
        x = hidden_states.reshape(-1, hidden_states.shape[-1])
        _, tokens, weights, counts, _ = self.router(x)
        ids = torch.repeat_interleave(torch.tensor(counts))
        rows = self.remote(x[tokens], ids[:, None], weights[:, None])
        return (torch.zeros_like(x).index_add(0, tokens, rows) + self.bias).view(
            hidden_states.shape
        )


class Place(NamedTuple):
    """Where a model has one layer's experts."""

    layer: int
    num_experts: int
    #: The name of the module whose children `weights` have the experts' weights.
    owner: str
    weights: list[str]
    #: Puts the stand-in there, once the model is loaded.
    fill: Callable[[RemoteExperts], None]


def _place(model: Any, name: str, module: Any, layer: int) -> Place:
    if hasattr(module, "post_expert_norm"):
        raise Unsupported(f"a norm follows each expert of {name}, and a host applies none")
    if isinstance(module, torch.nn.ModuleDict):
        keys = [f"expert_{index}" for index in range(module.num_experts)]

        def fill_each(remote: RemoteExperts) -> None:
            module.update({key: _OneExpert(remote, at) for at, key in enumerate(keys)})

        return Place(layer, len(keys), name, keys, fill_each)

    def replace_by(make: Callable[[RemoteExperts], Any]) -> Callable[[RemoteExperts], None]:
        def fill(remote: RemoteExperts) -> None:
            parent, _, key = name.rpartition(".")
            setattr(model.get_submodule(parent), key, make(remote))

        return fill

    kind = type(module).__name__
    if kind == "JetMoeMoE":
        fill = replace_by(lambda remote: _SortedRows(remote, module))
        linears = ["input_linear", "output_linear"]
        return Place(layer, module.input_linear.num_experts, name, linears, fill)
    fill = replace_by(_WeightedInputs if kind == "Llama4TextExperts" else lambda remote: remote)
    return Place(layer, module.num_experts, name.rpartition(".")[0], ["experts"], fill)


def language_config(config: Any) -> Any:
    # For a config with no nested one, an encoder-decoder's get_text_config would rename its keys.
    return config.get_text_config() if config.sub_configs else config


def places_in(model: Any) -> Iterator[Place]:
    """Those of the language model. The experts of a vision tower or of a talker are left out."""
    text = language_config(model.config)
    others = tuple(
        f"{name}."
        for name, module in model.named_modules()
        if isinstance(module, PreTrainedModel)
        and language_config(module.config).model_type != text.model_type
    )
    for name, module in list(model.named_modules()):
        kind, number = type(module).__name__, _LAYER.search(name)
        # JetMoE's attention has a module `experts` too.
        is_experts = kind == "JetMoeMoE" or (name.endswith(".experts") and kind != "JetMoeMoA")
        if not (is_experts and number) or name.startswith(others):
            continue
        # Hosts number a decoder's layers after its encoder's.
        follows = getattr(text, "is_encoder_decoder", False) and "decoder" in name.split(".")
        first = text.num_hidden_layers if follows else 0
        yield _place(model, name, module, first + int(number[1]))
