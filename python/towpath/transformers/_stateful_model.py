"""Takes apart and rebuilds the cache of a model with state-space or linear-attention layers."""

import copy
import inspect
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from transformers import DynamicCache, cache_utils

from towpath._errors import Unsupported

# A subclass may keep more than is copied here, so layers go by their exact names.
_KNOWN_LAYERS = {
    "DummyLayer",
    "DynamicLayer",
    "LinearAttentionAndFullAttentionLayer",
    "LinearAttentionLayer",
}

# Stored blocks need the old tokens that a sliding window drops. The mask still applies the window.
_WITHOUT_WINDOW = {
    "DynamicSlidingWindowLayer": "DynamicLayer",
    "LinearAttentionAndSlidingWindowAttentionLayer": "LinearAttentionAndFullAttentionLayer",
}


def named_states(past: Any) -> Iterator[tuple[str, torch.Tensor]]:
    """Every tensor in the cache but the keys and values, in a fixed order, with its role."""
    for layer in past.layers:
        for name, value in sorted(vars(layer).items()):
            if name in ("keys", "values"):
                continue
            for index, each in value.items() if isinstance(value, dict) else [(0, value)]:
                if isinstance(each, torch.Tensor):
                    yield f"{name}[{index}]", each


def states_of(past: Any) -> list[torch.Tensor]:
    return [tensor for _, tensor in named_states(past)]


def attention_layers(past: Any) -> list[Any]:
    return [layer for layer in past.layers if getattr(layer, "keys", None) is not None]


def forget_images(model: Any) -> None:
    """Qwen's vision models shift the positions after a cache by the last request's images."""
    for module in model.modules():
        if getattr(module, "rope_deltas", None) is not None:
            module.rope_deltas = None


class StatefulModel:
    """Runs `model` on a cache, and moves that cache's contents to and from plain tensors."""

    def __init__(self, model: Any, cache_argument: str) -> None:
        self.model = model
        self.cache_argument = cache_argument
        self._inputs = inspect.signature(model.forward).parameters
        if "cache_params" in self._inputs and cache_argument not in self._inputs:
            raise Unsupported("it takes them as cache_params; upgrade to transformers 5.27")
        # No configuration says reliably what each layer keeps, so a short run shows it.
        self._template = self.new_cache()
        self.forward([0, 0], 0, self._template)
        if not any(each.is_floating_point() for each in states_of(self._template)):
            raise Unsupported("it keeps its states outside the cache that it is given")
        #: The bytes of each state tensor.
        self.state_sizes = [each.nbytes for each in states_of(self._template)]
        pairs = [(layer.keys, layer.values) for layer in attention_layers(self._template)]
        #: The (heads, size) of each attention layer's keys and values.
        self.shapes = [[(half.shape[1], half.shape[3]) for half in pair] for pair in pairs]
        self.dtype = pairs[0][0].dtype if pairs else torch.uint8

    def new_cache(self) -> Any:
        past: Any = DynamicCache(config=self.model.config)
        for index, layer in enumerate(past.layers):
            name = type(layer).__name__
            if name in _WITHOUT_WINDOW:
                count = getattr(layer, "number_of_states", None)
                options = {} if count is None else {"number_of_states": count}
                past.layers[index] = getattr(cache_utils, _WITHOUT_WINDOW[name])(**options)
            elif name not in _KNOWN_LAYERS:
                raise Unsupported(f"layer {index} keeps its state in a {name}")
        return past

    def forward(self, tokens: Sequence[int], start: int, past: Any, *, logits: int = 1) -> Any:
        """Adds `tokens` to `past`, which has `start` tokens. Returns the last rows of logits."""
        device = self.model.device
        # Some models, such as Bamba, count from zero unless they are told the positions.
        optional = {
            "position_ids": torch.arange(start, start + len(tokens), device=device)[None],
            "logits_to_keep": logits,
        }
        with torch.no_grad():
            output = self.model(
                torch.tensor([tokens], device=device),
                use_cache=True,
                **{self.cache_argument: past},
                **{name: value for name, value in optional.items() if name in self._inputs},
            )
        return output.logits[0, -logits:]

    def empty_states(self) -> list[torch.Tensor]:
        return [torch.empty(each.shape, dtype=each.dtype) for each in states_of(self._template)]

    @staticmethod
    def copy_states(past: Any) -> list[torch.Tensor]:
        """The model overwrites its states in place, so these are copies."""
        return [
            each.detach().to("cpu", copy=True, memory_format=torch.contiguous_format)
            for each in states_of(past)
        ]

    @staticmethod
    def keys_and_values(past: Any, tokens: int) -> list[list[torch.Tensor]]:
        return [
            [half[0, :, :tokens].cpu() for half in (layer.keys, layer.values)]
            for layer in attention_layers(past)
        ]

    def restore(
        self, kv: Sequence[Sequence[torch.Tensor]], states: Sequence[torch.Tensor], tokens: int
    ) -> Any:
        """A cache that has the first `tokens` of `kv`, and the states after them."""
        past = copy.deepcopy(self._template)
        for own, given in zip(states_of(past), states, strict=True):
            own.copy_(given)
        for layer, pair in zip(attention_layers(past), kv, strict=True):
            device = layer.keys.device
            layer.keys, layer.values = (half[None, :, :tokens].to(device) for half in pair)
        return past
