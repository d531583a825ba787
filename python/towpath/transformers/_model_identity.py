"""All that shapes a model's keys and values, apart from the prompt.

A model that is as transformers builds it from its configuration is known by that configuration and
its `state_dict`. For any other, the key also has the differences. To find them, a second model is
built from the same configuration, with no memory behind its weights, and the two are compared
module by module: classes, attributes, and the buffers that a `state_dict` leaves out.
"""

import copy
import hashlib
import inspect
import json
from typing import Any, NamedTuple

import torch
from transformers import PreTrainedModel

from towpath._block_bypasses import Bypass
from towpath.transformers import _patches
from towpath.transformers._descriptions import SCALARS, Describer, relevant
from towpath.transformers._remote_experts import RemoteExperts
from towpath.transformers._weights import Weights

_NO_EFFECT = frozenset(vars(torch.nn.Module())) | {
    "_compiled_call_impl",
    "_hf_hook",
    "_is_hf_initialized",
    "_old_forward",
    "all_tied_weights_keys",
    "generation_config",
    "gradient_checkpointing",
    "hf_device_map",
    "hf_quantizer",
    "name_or_path",
    "padding_idx",
    "rope_deltas",
    "warnings_issued",
}

# A configuration's `quantization_config` says all about the modules that these put in.
_QUANTISERS = (
    "aqlm",
    "auto_round",
    "awq",
    "bitsandbytes",
    "compressed_tensors",
    "gptqmodel",
    "hqq",
    "optimum",
    "transformers.integrations",
)

_ABSENT = "(absent)"


class Identity(NamedTuple):
    #: For the cache's key.
    text: str
    #: If this too is the same before and after a computation, then `text` held for all of it.
    stamps: list[int]


def _rope_regimes(config: Any, prompt_tokens: int) -> list[bool]:
    """For each long RoPE, whether the prompt is past its threshold."""
    found = getattr(config, "rope_parameters", None) or {}
    regimes = []
    for rope in [found, *(each for each in found.values() if isinstance(each, dict))]:
        kind = rope.get("rope_type", "")
        # Past its threshold, every length of prompt has frequencies of its own.
        if "dynamic" in kind and prompt_tokens >= config.max_position_embeddings:
            raise Bypass("rope_threshold", "the prompt is past the threshold of dynamic RoPE")
        if kind == "longrope":
            regimes.append(prompt_tokens > rope["original_max_position_embeddings"])
    return regimes


def _follows_the_prompt(module: Any, name: str) -> bool:
    """Whether RoPE will work out this attribute anew from its original frequencies."""
    kinds = str(vars(module).get("rope_type"))
    if name.endswith("original_inv_freq"):
        return False
    if "longrope" in kinds:
        return name.endswith("inv_freq")
    lengths = [v for k, v in vars(module).items() if k.endswith("max_seq_len_cached")]
    return (
        "dynamic" in kinds
        and max(lengths, default=0) > module.original_max_seq_len
        and name.endswith(("inv_freq", "max_seq_len_cached", "attention_scaling"))
    )


def _holdings(module: Any) -> dict[str, Any]:
    """What it has beside its `state_dict` and its submodules."""
    own = vars(module)
    held = {name: own[name] for name in own.keys() - _NO_EFFECT}
    if isinstance(module, PreTrainedModel):
        # Its private attributes are notes on how to load, save and shard it.
        held = {k: v for k, v in held.items() if not k.startswith("_") or inspect.isroutine(v)}
    for name in module._non_persistent_buffers_set:
        held[name] = module._buffers.get(name)
    return held


def _is_random_in_training(module: Any) -> bool:
    nn = torch.nn
    if isinstance(module, nn.modules.dropout._DropoutNd):
        return bool(module.p > 0)
    plain = (
        nn.Linear,
        nn.Embedding,
        nn.Identity,
        nn.LayerNorm,
        nn.ModuleDict,
        nn.ModuleList,
        nn.ParameterDict,
        nn.Sequential,
    )
    return type(module) not in plain


def _names_in(modules: list[tuple[str, Any]]) -> dict[int, str]:
    names = {id(module): name for name, module in modules}
    for name, module in modules:
        for key, parameter in module._parameters.items():
            names[id(parameter)] = f"{name}.{key}"
    return names


def _as_built(model: Any) -> dict[str, tuple[type, dict[str, Any]]]:
    """The class and the holdings of each module, in a model fresh from its configuration."""
    config = copy.deepcopy(model.config)
    config._attn_implementation = config._experts_implementation = None
    loaded_as = config.dtype or torch.float32
    kind: Any = next(x for x in type(model).__mro__ if x.__module__.startswith("transformers"))
    with torch.random.fork_rng(devices=[]), torch.no_grad():
        with torch.device("meta"):
            fresh = kind._from_config(config, dtype=loaded_as)
        # As `from_pretrained` does, this fills in the buffers that no checkpoint has.
        for module in fresh.modules():
            module._is_hf_initialized = not (module._modules or module._non_persistent_buffers_set)
            for name in module._non_persistent_buffers_set:
                if (buffer := module._buffers[name]) is not None:
                    module._buffers[name] = torch.zeros_like(buffer, device="cpu")
        fresh.initialize_weights()
    if model.dtype != fresh.dtype:
        fresh.to(model.dtype)
    modules = list(fresh.named_modules(remove_duplicate=False))
    describe = Describer(config, _names_in(modules))

    def described(value: Any) -> Any:
        try:
            return describe(value)
        except Bypass:
            return _ABSENT

    return {
        name: (type(module), {key: described(value) for key, value in _holdings(module).items()})
        for name, module in modules
    }


class ModelIdentity:
    def __init__(self, model: Any, trust_code: bool, trust_weights: bool = False) -> None:
        self.model = model
        self._trust_code = trust_code
        self._weights = Weights(model, reads_all=not trust_weights)
        self._built_for: Any = None
        self._built: dict[str, tuple[type, dict[str, Any]]] = {}

    def refresh(self) -> None:
        self._weights.forget()
        self._weights_digest(list(self.model.named_modules(remove_duplicate=False)))

    def now(self, prompt_tokens: int, *, in_pieces: bool) -> Identity:
        """Raises `Bypass` if nothing can be shared. `in_pieces` is how the prompt is computed."""
        model = self.model
        text_config = model.config.get_text_config(decoder=True)
        self._check_mode(text_config)
        regimes = _rope_regimes(text_config, prompt_tokens)
        # A long prompt's first pieces would be computed with the frequencies of a short one.
        if in_pieces and any(regimes):
            raise Bypass("rope_threshold", "the prompt is past the threshold of long RoPE")
        modules = list(model.named_modules(remove_duplicate=False))
        if not self._trust_code:
            _patches.check_libraries(
                {type(x) for _, x in modules}, text_config._attn_implementation
            )
        adapters = [
            (module.active_adapters, module.disable_adapters)
            for _, module in modules
            if hasattr(type(module), "disable_adapters") or "disable_adapters" in vars(module)
            if isinstance(getattr(module, "disable_adapters", None), bool)
        ]
        config = relevant(model.config)
        # Stored caches depend on these four, in this form.
        parts = [self._weights_digest(modules), config, regimes, adapters]
        routers = {id(x.experts): x.experts for _, x in modules if isinstance(x, RemoteExperts)}
        remote = [each.identity() for each in routers.values()]
        if not all(each.digest for each in remote):
            raise Bypass(
                "grpc_worker", "a gRPC worker serves some experts, and its weights cannot be known"
            )
        others = [*self._differences(modules, config), *(each.digest for each in remote)]
        backend = torch.backends.cuda if model.device.type == "cuda" else torch.backends.mkldnn
        precision = getattr(getattr(backend, "matmul", None), "fp32_precision", "none")
        if model.dtype == torch.float32 and precision not in ("none", "ieee"):
            others.append(precision)
        if others:
            parts.append(hashlib.blake2b(repr(others).encode(), digest_size=16).hexdigest())
        text = json.dumps(parts, sort_keys=True, default=str)
        return Identity(text, [each.stamp for each in remote])

    def _check_mode(self, config: Any) -> None:
        if self.model.training:
            raise Bypass("training", "the model is in training mode; call eval()")
        if torch.is_autocast_enabled(self.model.device.type):
            raise Bypass("autocast", "autocast is on")
        both_ways = getattr(config, "use_bidirectional_attention", None) in (True, "all")
        if both_ways or getattr(config, "is_causal", True) is False:
            raise Bypass(
                "not_causal", "attention is not causal, so a prefix depends on the tokens after it"
            )
        for each in getattr(self.model, "peft_config", {}).values():
            if each.is_prompt_learning or getattr(each, "alora_invocation_tokens", None):
                raise Bypass(
                    "prompt_adapter",
                    "a PEFT adapter adds tokens, or depends on those after a prefix",
                )

    def _weights_digest(self, modules: list[tuple[str, Any]]) -> str:
        tensors = []
        for _, module in modules:
            tensors += module._parameters.values()
            for name, buffer in module._buffers.items():
                if name not in module._non_persistent_buffers_set:
                    tensors.append(buffer)
        distinct = {id(each): each for each in tensors if each is not None}
        return self._weights.digest(list(distinct.values()))

    def _differences(self, modules: list[tuple[str, Any]], config: dict[str, Any]) -> list[Any]:
        # PEFT and torch.compile wrap the model in modules of their own.
        prefix, inner = next(
            ((name, x) for name, x in modules if isinstance(x, PreTrainedModel)), modules[0]
        )
        if (wanted := (config, type(inner), inner.dtype)) != self._built_for:
            try:
                self._built = _as_built(inner)
            except Exception:
                # A model's own code may raise anything. Then all of it counts as a difference.
                self._built = {}
            self._built_for = wanted
        if prefix:
            modules = [
                (name.removeprefix(prefix)[1:] if name.startswith(prefix) else f"/{name}", module)
                for name, module in modules
                if not type(module).__module__.startswith("torch._dynamo")
            ]
        describe = Describer(inner.config, _names_in(modules))
        found: list[Any] = []
        for name, module in modules:
            if module.training and _is_random_in_training(module):
                raise Bypass(
                    "training", f"a {type(module).__name__} is in training mode; call eval()"
                )
            if not self._trust_code and (module._forward_hooks or module._forward_pre_hooks):
                _patches.check_hooks(module)
            if different := self._compare(name, module, describe, "quantization_config" in config):
                found.append([name, different])
        return found

    def _compare(self, name: str, module: Any, describe: Describer, quantised: bool) -> list[Any]:
        kind = type(module)
        built_kind, built = self._built.get(name, (None, {}))
        held = _holdings(module)
        for key in held.keys() - built.keys():
            if callable(getattr(kind, key, None)) and callable(held[key]):
                method = held.pop(key)
                if not self._trust_code:
                    _patches.check_method(module, key, method)
        if kind is RemoteExperts:
            return [module.layer]
        if quantised and kind.__module__.startswith(_QUANTISERS):
            return []
        if kind is not built_kind or not kind.__module__.startswith(("torch.", "transformers.")):
            return [describe.code_of(kind), *([key, describe(held[key])] for key in sorted(held))]
        different = []
        for key, expected in built.items():
            value = held.get(key, _ABSENT)
            value = value if type(value) in SCALARS else describe(value)
            if value != expected and not _follows_the_prompt(module, key):
                different.append([key, value])
        return sorted(different, key=lambda each: each[0])
