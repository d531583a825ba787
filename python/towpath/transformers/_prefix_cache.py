"""Prefix reuse for the causal language models of transformers 5."""

import contextlib
import inspect
import logging
from collections.abc import Sequence
from typing import Any

import torch
from transformers import DynamicCache, PreTrainedModel

from towpath import _arguments
from towpath._block_bypasses import Bypass, Bypasses
from towpath._errors import Error, InvalidArgument, PeerLost, Unsupported
from towpath._kv_cache import KVCache
from towpath.transformers._checkpoints import checkpoints, is_worth_stepping
from towpath.transformers._generate_arguments import check_is_plain
from towpath.transformers._model_identity import Identity, ModelIdentity
from towpath.transformers._state_probe import as_when_serving, probe
from towpath.transformers._stateful_model import StatefulModel, forget_images

_log = logging.getLogger("towpath")

_PER_TOKEN_LAYERS = {"full_attention", "sliding_attention", "chunked_attention"}

_CHANGED = "the model or its experts changed while the prompt was computed"


def _scope_of(identity: Identity | None, salt: str | None, extra: Any) -> dict[str, Any] | None:
    """All that shapes the bytes besides the tokens, or None if nothing can be shared."""
    if identity is None:
        return None
    given = [] if extra is None else extra if isinstance(extra, list | tuple) else [extra]
    return {"salt": salt, "extra": [identity.text, *given]}


class PrefixCache:
    """Generates with `model`, and keeps the keys and values of its prompts on a node.

    `node` and `options` are as for `KVCache`. `name` is what `towpath purge --model` takes, and is
    the model's own by default. A node that fails costs only the reuse.

    The states of state-space and linear-attention layers are kept at the end of each prompt, and
    about every `state_interval` tokens within it. A hit ends at one of those positions.

    A model with forward hooks or patched code bypasses the cache. `trust_code` promises that those
    leave the keys and values as they are, or that `extra` describes them.

    Each call reads all the weights, to notice writes that PyTorch does not count. `trust_weights`
    saves that, and promises a `refresh` after such a write.
    """

    def __init__(
        self,
        model: Any,
        node: str | Sequence[str] | None = None,
        *,
        name: str | None = None,
        state_interval: int = 256,
        trust_code: bool = False,
        trust_weights: bool = False,
        **options: Any,
    ) -> None:
        if not isinstance(model, torch.nn.Module) or not hasattr(model, "config"):
            raise InvalidArgument(f"model must be a transformers model, not {type(model).__name__}")
        _arguments.raw("name", name)
        self._trust = {"trust_code": trust_code, "trust_weights": trust_weights}
        for option, value in self._trust.items():
            if not isinstance(value, bool):
                raise InvalidArgument(f"{option} must be True or False, not {value!r}")
        self.model = model
        #: How many prompt tokens the last call did not have to compute.
        self.reused_tokens = 0
        self._bypasses = Bypasses()
        if model.config.is_encoder_decoder:
            raise Unsupported(f"{type(model).__name__} has an encoder, whose state is not cached")
        self._name = name or model.config.name_or_path or type(model).__name__
        self._node, self._options = node, options
        self._block_tokens = _arguments.whole("block_tokens", options.get("block_tokens", 16), 1)
        interval = _arguments.whole("state_interval", state_interval, 1)
        self._state_interval = interval + -interval % self._block_tokens
        self._cache: KVCache | None = None
        self._identity = ModelIdentity(model, **self._trust)
        self.refresh()
        self._measure()
        self._connected()

    @property
    def bypasses(self) -> dict[str, int]:
        """How many calls went without the cache, for each reason."""
        return self._bypasses.counts()

    def generate(
        self, input_ids: Any, *, salt: str | None = None, extra: Any = None, **arguments: Any
    ) -> Any:
        """`model.generate`, for one prompt with no padding. Anything else bypasses the cache."""
        self.reused_tokens = 0
        if not isinstance(input_ids, torch.Tensor | None):
            raise InvalidArgument(f"input_ids must be a tensor, not {type(input_ids).__name__}")
        try:
            check_is_plain(self.model, input_ids, arguments)
            identity = self._identify(len(self._tokens(input_ids)))
        except Bypass as bypass:
            self._bypasses.note(bypass.reason, bypass.why)
            identity = None
        scope = _scope_of(identity, salt, extra)
        if scope is None:
            return self.model.generate(input_ids, **arguments)
        if arguments.get("attention_mask") is None:
            arguments["attention_mask"] = torch.ones_like(input_ids)
        tokens = self._tokens(input_ids)
        forget_images(self.model)
        if self._stateful:
            past, saved = self._compute_in_pieces(self._stateful, tokens, scope)
        else:
            past = self._load_blocks(tokens, scope)
        output = self.model.generate(input_ids, **arguments, **{self._cache_argument: past})
        if (now := self._identify(len(tokens))) != identity:
            if now is not None:
                self._bypasses.note("model_changed", _CHANGED)
        elif self._stateful:
            self._store_states(self._stateful, tokens, past, saved, scope)
        else:
            self._store_blocks(tokens, past, scope)
        return output

    def load(self, input_ids: Any, *, salt: str | None = None, extra: Any = None) -> Any:
        """A `DynamicCache` with the prompt's cached prefix, which leaves at least one token.

        For a model that ignores its states in a pass over several tokens, it computes all but the
        last token after a hit. Either way, `reused_tokens` is the length of the result.
        """
        tokens = self._tokens(input_ids)
        self.reused_tokens = 0
        forget_images(self.model)
        identity = self._identify(len(tokens))
        scope = _scope_of(identity, salt, extra)
        if self._stateful:
            past, start = self._load_states(self._stateful, tokens, scope)
            if self._needs_steps and start:
                self._advance(self._stateful, past, tokens, start, len(tokens) - 1)
                start = len(tokens) - 1
            self.reused_tokens = start
        else:
            past = self._load_blocks(tokens, scope)
        past._towpath_identity = identity
        return past

    def store(
        self, input_ids: Any, past: Any, *, salt: str | None = None, extra: Any = None
    ) -> None:
        """Stores the prompt's part of `past`, which `load` made and the model has filled.

        States cannot be wound back, so with those `past` must have exactly the tokens of
        `input_ids`, and they must be whole blocks.
        """
        tokens = self._tokens(input_ids)
        if not hasattr(past, "get_seq_length"):
            raise InvalidArgument(f"past must be the cache that load returns, not {past!r}")
        identity = self._identify(len(tokens))
        loaded_as = getattr(past, "_towpath_identity", identity)
        scope = _scope_of(identity, salt, extra)
        if scope is None or loaded_as is None:
            return
        if loaded_as != identity:
            self._bypasses.note("model_changed", _CHANGED)
        elif self._stateful:
            if (length := int(past.get_seq_length())) != len(tokens):
                raise InvalidArgument(
                    f"the cache has the states after {length} tokens, not after these {len(tokens)}"
                )
            saved = {length: self._stateful.copy_states(past)}
            self._store_states(self._stateful, tokens, past, saved, scope)
        else:
            self._store_blocks(tokens, past, scope)

    def refresh(self) -> None:
        """Reads the weights again.

        With `trust_weights`, call it after a write through `.data`, or to a tensor that was made in
        inference mode.
        """
        try:
            self._identity.refresh()
        except Bypass as bypass:
            raise Unsupported(bypass.why) from None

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

    @property
    def _config(self) -> Any:
        return self.model.config.get_text_config(decoder=True)

    def _outline(self) -> list[Any]:
        """What the layout of the model's cache follows."""
        layers = getattr(self._config, "num_hidden_layers", None)
        return [id(self.model), self.model.dtype, self.model.device, layers]

    def _measure(self) -> None:
        """Finds out what the model's layers keep."""
        # A wrapper, such as PEFT's, passes on what it does not know.
        inner = next(
            (x for x in self.model.modules() if isinstance(x, PreTrainedModel)), self.model
        )
        inputs = inspect.signature(type(inner).forward).parameters
        self._cache_argument = "cache" if "cache" in inputs else "past_key_values"
        self._stateful: StatefulModel | None = None
        self._needs_steps = False
        kinds = set(getattr(self._config, "layer_types", None) or ()) - _PER_TOKEN_LAYERS
        if kinds or getattr(self.model, "_is_stateful", False):
            self._stateful, self._needs_steps = probe(self.model, self._cache_argument)
            self._shapes, self._dtype = self._stateful.shapes, self._stateful.dtype
        else:
            self._shapes, self._dtype = self._probe()
        # Some models with states treat a single token as a decoding step, with other arithmetic.
        self._tokens_left = 2 if self._stateful and not self._needs_steps else 1
        self._measured = self._outline()

    def _identify(self, prompt_tokens: int) -> Identity | None:
        """None if the cache must be bypassed, which it has then counted."""
        if self.model is not self._identity.model:
            self._identity = ModelIdentity(self.model, **self._trust)
        try:
            identity = self._identity.now(prompt_tokens, in_pieces=self._stateful is not None)
        except Bypass as bypass:
            self._bypasses.note(bypass.reason, bypass.why)
            return None
        if self._outline() != self._measured:
            self.close()
            self._cache = None
            self._measure()
        return identity

    def _load_blocks(self, tokens: list[int], scope: dict[str, Any] | None) -> Any:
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

    def _store_blocks(self, tokens: list[int], past: Any, scope: dict[str, Any]) -> None:
        if past.get_seq_length() < len(tokens):
            self._bypasses.note(
                "short_cache", "the model's cache has fewer tokens than the prompt to store"
            )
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

    def _compute_in_pieces(
        self, stateful: StatefulModel, tokens: list[int], scope: dict[str, Any]
    ) -> tuple[Any, dict[int, list[Any]]]:
        """Returns the cache, and copies of the states, which exist only between two passes."""
        past, position = self._load_states(stateful, tokens, scope)
        self.reused_tokens = position
        saved = {}
        for end in self._plan(tokens, position, scope):
            self._advance(stateful, past, tokens, position, end)
            saved[end], position = stateful.copy_states(past), end
        if self._needs_steps and position:
            self._advance(stateful, past, tokens, position, len(tokens) - 1)
        return past, saved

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
        with torch.no_grad(), as_when_serving(self.model):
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
        self._bypasses.note("node_failed")
        if isinstance(problem, PeerLost):
            self.close()
            self._cache = None

    @staticmethod
    def _tokens(input_ids: Any) -> list[int]:
        try:
            ids = torch.as_tensor(input_ids)
        except (RuntimeError, TypeError, ValueError) as problem:
            raise InvalidArgument(f"input_ids must be token ids: {problem}") from None
        if ids.dim() not in (1, 2) or ids.numel() != ids.shape[-1]:
            raise InvalidArgument(f"input_ids must be one prompt, not {list(ids.shape)}")
        return list(ids.reshape(-1).tolist())
