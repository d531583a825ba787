"""Prefix reuse for the causal language models of transformers 5."""

import contextlib
import hashlib
import inspect
import json
import logging
from collections.abc import Sequence
from typing import Any

import torch
from transformers import DynamicCache

from towpath import _arguments
from towpath._errors import Error, InvalidArgument, PeerLost, Unsupported
from towpath._kv_cache import KVCache
from towpath._weight_sums import weight_sums
from towpath.transformers._checkpoints import checkpoints, is_worth_stepping
from towpath.transformers._state_probe import probe
from towpath.transformers._stateful_model import StatefulModel, forget_images

_log = logging.getLogger("towpath")

_PER_TOKEN_LAYERS = {"full_attention", "sliding_attention", "chunked_attention"}

# Where the model was loaded from, and by what, does not shape its keys and values.
_IRRELEVANT_CONFIG = {"_name_or_path", "transformers_version", "_commit_hash"}

# With any of these, generation does not keep one cache that starts with the prompt.
_OTHER_DECODING = (
    "assistant_model",
    "cache_implementation",
    "custom_generate",
    "guidance_scale",
    "penalty_alpha",
    "prompt_lookup_num_tokens",
    "token_healing",
)
_GENERATE_ONLY = {"generation_config", "logits_processor", "stopping_criteria", "streamer"}


def _rope_parameters(config: Any) -> list[dict[str, Any]]:
    found = getattr(config, "rope_parameters", None) or {}
    return [found, *(each for each in found.values() if isinstance(each, dict))]


class PrefixCache:
    """Generates with `model`, and keeps the keys and values of its prompts on a node.

    `node` and `options` are as for `KVCache`. `name` is what `towpath purge --model` takes, and is
    the model's own by default. A node that fails costs only the reuse.

    The states of state-space and linear-attention layers are kept at the end of each prompt, and
    about every `state_interval` tokens within it. A hit ends at one of those positions.
    """

    def __init__(
        self,
        model: Any,
        node: str | Sequence[str] | None = None,
        *,
        name: str | None = None,
        state_interval: int = 256,
        **options: Any,
    ) -> None:
        self.model = model
        #: How many prompt tokens the last call did not have to compute.
        self.reused_tokens = 0
        self._config = model.config.get_text_config(decoder=True)
        if model.config.is_encoder_decoder:
            raise Unsupported(f"{type(model).__name__} has an encoder, whose state is not cached")
        inputs = inspect.signature(model.forward).parameters
        self._cache_argument = "cache" if "cache" in inputs else "past_key_values"
        self._name = name or model.config.name_or_path or type(model).__name__
        self._node, self._options = node, options
        self._block_tokens = _arguments.whole("block_tokens", options.get("block_tokens", 16), 1)
        interval = _arguments.whole("state_interval", state_interval, 1)
        self._state_interval = interval + -interval % self._block_tokens
        self._stateful: StatefulModel | None = None
        self._needs_steps = False
        kinds = set(getattr(self._config, "layer_types", None) or ()) - _PER_TOKEN_LAYERS
        if kinds or getattr(model, "_is_stateful", False):
            self._stateful, self._needs_steps = probe(model, self._cache_argument)
            self._shapes, self._dtype = self._stateful.shapes, self._stateful.dtype
        else:
            self._shapes, self._dtype = self._probe()
        # Some models with states treat a single token as a decoding step, with other arithmetic.
        self._tokens_left = 2 if self._stateful and not self._needs_steps else 1
        self._cache: KVCache | None = None
        self.refresh()
        self._connected()

    def generate(
        self, input_ids: Any, *, salt: str | None = None, extra: Any = None, **arguments: Any
    ) -> Any:
        """`model.generate`, for one prompt with no padding. Anything else bypasses the cache."""
        self.reused_tokens = 0
        if not self._is_plain(input_ids, arguments):
            return self.model.generate(input_ids, **arguments)
        if arguments.get("attention_mask") is None:
            arguments["attention_mask"] = torch.ones_like(input_ids)
        if self._stateful:
            return self._generate_with_states(self._stateful, input_ids, salt, extra, arguments)
        past = self.load(input_ids, salt=salt, extra=extra)
        output = self.model.generate(input_ids, **arguments, **{self._cache_argument: past})
        self.store(input_ids, past, salt=salt, extra=extra)
        return output

    def load(self, input_ids: Any, *, salt: str | None = None, extra: Any = None) -> Any:
        """A `DynamicCache` with the prompt's cached prefix, which leaves at least one token.

        For a model that ignores its states in a pass over several tokens, it computes all but the
        last token after a hit. Either way, `reused_tokens` is the length of the result.
        """
        tokens = self._tokens(input_ids)
        self.reused_tokens = 0
        forget_images(self.model)
        scope = self._scope(len(tokens), salt, extra)
        if self._stateful:
            past, start = self._load_states(self._stateful, tokens, scope)
            if self._needs_steps and start:
                self._advance(self._stateful, past, tokens, start, len(tokens) - 1)
                start = len(tokens) - 1
            self.reused_tokens = start
            return past
        # With no configuration, sliding-window layers keep the old tokens that a store needs.
        past = DynamicCache()
        count, kv = self._fetch(tokens, scope)
        for index, pair in enumerate(kv if count else []):
            keys, values = (half[None, :, :count].to(self._devices[index]) for half in pair)
            # An update would copy them, so it only makes the layer.
            past.update(keys[:, :, :0], values[:, :, :0], index)
            past.layers[index].keys, past.layers[index].values = keys, values
        self.reused_tokens = count
        return past

    def store(
        self, input_ids: Any, past: Any, *, salt: str | None = None, extra: Any = None
    ) -> None:
        """Stores the prompt's part of `past`, which `load` made and the model has filled.

        States cannot be wound back, so with those `past` must have exactly the tokens of
        `input_ids`, and they must be whole blocks.
        """
        tokens = self._tokens(input_ids)
        scope = self._scope(len(tokens), salt, extra)
        if self._stateful and scope is not None:
            if (length := int(past.get_seq_length())) != len(tokens):
                raise InvalidArgument(
                    f"the cache has the states after {length} tokens, not after these {len(tokens)}"
                )
            saved = {length: self._stateful.copy_states(past)}
            self._store_states(self._stateful, tokens, past, saved, scope)
            return
        if scope is None or past.get_seq_length() < len(tokens):
            return
        if any(getattr(layer, "is_sliding", False) for layer in past.layers):
            raise InvalidArgument("this cache drops old tokens; use the one that load returns")
        kv = [
            [half[0, :, : len(tokens)].cpu() for half in (layer.keys, layer.values)]
            for layer in past.layers
        ]
        try:
            self._connected().store(tokens, kv, **scope)
        except Error as problem:
            self._carry_on(problem)

    def refresh(self) -> None:
        """Reads the weights again. Only a change made through `.data` goes unnoticed without it."""
        digest = hashlib.blake2b(digest_size=16)
        for name, tensor in self.model.state_dict().items():
            if not isinstance(tensor, torch.Tensor):
                continue
            if tensor.is_meta:
                raise Unsupported(f"{name} is offloaded, so the weights cannot be fingerprinted")
            digest.update(f"{name} {tensor.dtype} {tuple(tensor.shape)}".encode())
            for part in weight_sums(tensor):
                digest.update(part)
        self._weights = digest.hexdigest()
        self._weights_seen = self._weight_versions()

    def flush(self) -> None:
        """Returns once what was stored has reached the node's slower tiers."""
        self._connected().flush()

    def close(self) -> None:
        if self._cache is not None:
            self._cache.close()

    def __enter__(self) -> "PrefixCache":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _fetch(
        self, tokens: list[int], scope: dict[str, Any] | None, states: Any = None
    ) -> tuple[int, list[list[Any]]]:
        """Returns how many tokens it loaded, and their keys and values. Also fills `states`."""
        if scope is None:
            return 0, []
        try:
            cache = self._connected()
            found = cache.lookup(tokens[: -self._tokens_left], **scope)
            if found == 0 or not self._is_useful(found, len(tokens)):
                return 0, []
            kv = [
                [torch.empty(heads, found, size, dtype=self._dtype) for heads, size in layer]
                for layer in self._shapes
            ]
            count = cache.load(tokens[:found], kv, states=states, **scope)
        except Error as problem:
            self._carry_on(problem)
            return 0, []
        return (count, kv) if self._is_useful(count, len(tokens)) else (0, [])

    def _is_useful(self, cached: int, total: int) -> bool:
        # Phi's models drop a cache that stops short of a threshold which the prompt passes. In
        # transformers 5.19 they then compute the remaining tokens alone, which gives wrong logits.
        threshold = getattr(self._config, "original_max_position_embeddings", None)
        if threshold and cached <= threshold < total:
            return False
        return not self._needs_steps or is_worth_stepping(cached, total)

    def _load_states(
        self, stateful: StatefulModel, tokens: list[int], scope: dict[str, Any] | None
    ) -> tuple[Any, int]:
        states = stateful.empty_states()
        count, kv = self._fetch(tokens, scope, states)
        return stateful.restore(kv, states, count) if count else stateful.new_cache(), count

    def _generate_with_states(
        self,
        stateful: StatefulModel,
        input_ids: Any,
        salt: str | None,
        extra: Any,
        arguments: dict[str, Any],
    ) -> Any:
        """Computes the prompt in pieces, since a state exists only between two passes."""
        tokens = self._tokens(input_ids)
        scope = self._scope(len(tokens), salt, extra)
        if scope is None:
            return self.model.generate(input_ids, **arguments)
        forget_images(self.model)
        past, position = self._load_states(stateful, tokens, scope)
        self.reused_tokens = position
        saved = {}
        for end in self._plan(tokens, position, scope):
            self._advance(stateful, past, tokens, position, end)
            saved[end], position = stateful.copy_states(past), end
        if self._needs_steps and position:
            self._advance(stateful, past, tokens, position, len(tokens) - 1)
        output = self.model.generate(input_ids, **arguments, **{self._cache_argument: past})
        self._store_states(stateful, tokens, past, saved, scope)
        return output

    def _plan(self, tokens: list[int], start: int, scope: dict[str, Any]) -> list[int]:
        """After how many tokens to copy the states."""
        end = (len(tokens) - self._tokens_left) // self._block_tokens * self._block_tokens
        shared = 0
        if end - start > self._block_tokens and self._shapes and self._cache is not None:
            # The node's failure has been logged by the load, or will be by the store.
            with contextlib.suppress(Error):
                shared = self._cache._lookup_blocks(tokens[:end], **scope)
        planned = checkpoints(start, end, self._state_interval, shared)
        if self._needs_steps and start == 0:
            # All that follows the first checkpoint goes token by token.
            return [each for each in planned if each == end or is_worth_stepping(each, len(tokens))]
        return planned

    def _advance(
        self, stateful: StatefulModel, past: Any, tokens: list[int], start: int, end: int
    ) -> None:
        step = 1 if self._needs_steps and start else end - start
        for at in range(start, end, step):
            stateful.forward(tokens[at : at + step], at, past)

    def _store_states(
        self,
        stateful: StatefulModel,
        tokens: list[int],
        past: Any,
        saved: dict[int, list[Any]],
        scope: dict[str, Any],
    ) -> None:
        kv = stateful.keys_and_values(past, max(saved, default=0))
        try:
            for end, states in saved.items():
                self._connected().store(tokens[:end], kv, states=states, **scope)
        except Error as problem:
            self._carry_on(problem)

    def _probe(self) -> tuple[list[list[tuple[int, int]]], Any]:
        """Runs one token, since no configuration says reliably what each layer keeps."""
        past = DynamicCache()
        token = torch.zeros(1, 1, dtype=torch.long, device=self.model.device)
        with torch.no_grad():
            self.model(token, use_cache=True, **{self._cache_argument: past})
        pairs = [(layer.keys, layer.values) for layer in past.layers]
        if not pairs or any(half is None or half.dim() != 4 for pair in pairs for half in pair):
            raise Unsupported(
                f"{type(self.model).__name__} keeps no keys and values in some layers"
            )
        self._devices = [keys.device for keys, _ in pairs]
        shapes = [[(half.shape[1], half.shape[3]) for half in pair] for pair in pairs]
        return shapes, pairs[0][0].dtype

    def _connected(self) -> KVCache:
        if self._cache is None:
            self._cache = KVCache(
                self._node,
                model=self._name,
                key_shapes=[keys for keys, _ in self._shapes],
                value_shapes=[values for _, values in self._shapes],
                state_sizes=self._stateful.state_sizes if self._stateful else None,
                dtype=self._dtype,
                **self._options,
            )
        return self._cache

    def _carry_on(self, problem: Error) -> None:
        if isinstance(problem, ValueError):
            raise problem
        _log.warning("going on without the KV cache: %s", problem)
        if isinstance(problem, PeerLost):
            self.close()
            self._cache = None

    @staticmethod
    def _tokens(input_ids: Any) -> list[int]:
        ids = torch.as_tensor(input_ids)
        if ids.dim() not in (1, 2) or ids.numel() != ids.shape[-1]:
            raise InvalidArgument(f"input_ids must be one prompt, not {list(ids.shape)}")
        return list(ids.reshape(-1).tolist())

    def _is_plain(self, input_ids: Any, arguments: dict[str, Any]) -> bool:
        settings = arguments.get("generation_config") or self.model.generation_config

        def setting(name: str) -> Any:
            return arguments.get(name, getattr(settings, name, None))

        mask = arguments.get("attention_mask")
        # With no mask, transformers takes pad tokens in the prompt for padding.
        pad = setting("pad_token_id")
        padded = (
            not mask.all() if mask is not None else pad is not None and (input_ids == pad).any()
        )
        inputs = set(arguments) - _GENERATE_ONLY - {"attention_mask", "tokenizer"}
        return bool(
            input_ids.shape[0] == 1
            and not padded
            and all(hasattr(settings, name) for name in inputs)
            and not any(setting(name) for name in _OTHER_DECODING)
            and (setting("num_beams") or 1) == (setting("num_return_sequences") or 1) == 1
            and setting("use_cache") is not False
        )

    def _weight_versions(self) -> list[tuple[int, int]]:
        return [
            (each.data_ptr(), 0 if each.is_inference() else each._version)
            for each in self.model.parameters()
        ]

    def _scope(self, prompt_tokens: int, salt: str | None, extra: Any) -> dict[str, Any] | None:
        """All that shapes the bytes besides the tokens, or None if nothing can be shared."""
        if self.model.training or torch.is_autocast_enabled(self.model.device.type):
            return None
        regimes = []
        for rope in _rope_parameters(self._config):
            kind = rope.get("rope_type", "")
            # Past its threshold, every length of prompt has frequencies of its own.
            if "dynamic" in kind and prompt_tokens >= self._config.max_position_embeddings:
                return None
            if kind == "longrope":
                regimes.append(prompt_tokens > rope["original_max_position_embeddings"])
        # A long prompt's first pieces would be computed with the frequencies of a short one.
        if self._stateful and any(regimes):
            return None
        if self._weight_versions() != self._weights_seen:
            self.refresh()
        config = {
            k: v for k, v in self.model.config.to_dict().items() if k not in _IRRELEVANT_CONFIG
        }
        adapters = [
            (module.active_adapters, module.disable_adapters)
            for module in self.model.modules()
            if isinstance(getattr(module, "disable_adapters", None), bool)
        ]
        state = json.dumps([self._weights, config, regimes, adapters], sort_keys=True, default=str)
        given = [] if extra is None else extra if isinstance(extra, list | tuple) else [extra]
        return {"salt": salt, "extra": [state, *given]}
