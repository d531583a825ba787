import os
from collections.abc import Iterable, Mapping, Sequence
from numbers import Integral
from typing import Any, Literal

from towpath import _arguments, _kv_arguments, _native, _rdma, _waiting
from towpath._errors import InvalidArgument
from towpath._kv_arguments import pack_extra, token_array
from towpath._kv_states import StateCall, StateSizes, Steps, check_boundary, run, run_async
from towpath._leading import count_leading
from towpath._stop_reasons import StopReason
from towpath.backends import _submit

Shape = tuple[int, int]
Layers = Iterable[Sequence[Any]]


_DEFAULT_MEMORY = "1GiB"
_STOP_REASONS = {each.name.lower(): each.value for each in StopReason if each}


def _shapes(name: str, given: Any, *, optional: bool) -> list[Shape | None]:
    shapes: list[Shape | None] = []
    for index, each in enumerate(_arguments.items(name, given, "a list of (heads, size)")):
        entry = f"{name}[{index}]"
        pair = () if optional and each is None else _arguments.items(entry, each, "(heads, size)")
        if len(pair) == 2:
            shapes.append((_arguments.whole(entry, pair[0]), _arguments.whole(entry, pair[1])))
        elif optional and not pair:
            shapes.append(None)
        else:
            raise _arguments.refusal(entry, "(heads, size)", each)
    return shapes


def _is_given(size: Any) -> bool:
    return not (size is None or (isinstance(size, Integral | list | tuple) and not size))


def _layer_shapes(
    layers: Any,
    kv_heads: Any,
    head_size: Any,
    key_shapes: Sequence[Shape] | None,
    value_shapes: Sequence[Shape | None] | None,
) -> list[tuple[int, int, int, bool, int, int]]:
    if key_shapes is None:
        shape = (
            _arguments.whole("kv_heads", kv_heads, 1),
            _arguments.whole("head_size", head_size, 1),
        )
        key_shapes = [shape] * _arguments.whole("layers", layers, 1, 4096)
    keys = [each for each in _shapes("key_shapes", key_shapes, optional=False) if each]
    values = keys if value_shapes is None else _shapes("value_shapes", value_shapes, optional=True)
    if len(values) != len(keys):
        raise InvalidArgument(
            f"{len(keys)} key_shapes need as many value_shapes, not {len(values)}"
        )
    for name, given, found in (
        ("layers", layers, {len(keys)}),
        ("kv_heads", kv_heads, {heads for heads, _ in keys}),
        ("head_size", head_size, {size for _, size in keys}),
    ):
        if given is not None and _arguments.whole(name, given) not in found:
            _arguments.warn(f"{name} is ignored, since key_shapes says otherwise")
    shapes = []
    for index, (key, value) in enumerate(zip(keys, values, strict=True)):
        if value and key[0] != value[0]:
            raise InvalidArgument(
                f"layer {index} needs (heads, size) with equal heads in key_shapes and "
                f"value_shapes, not {key} and {value}"
            )
        shapes.append((*key, value[1] if value else 0, False, 0, 0))
    return shapes


class KVCache:
    """A node's KV cache, for one model. Counts are in tokens, and always whole blocks.

    `node` is "HOST:PORT" or the path of a node's socket, or a list of those, of which it uses the
    first that answers; it reconnects by itself. None is a node of `memory` inside this process,
    whose other `settings` are the keys of a configuration file. Layers that differ
    take `key_shapes` and `value_shapes`: one (heads, size) each, or None for no values.

    A model with state-space or linear-attention layers gives `state_sizes`, the bytes of each of
    this rank's state tensors. The other sizes then cover only its attention layers, if it has any.
    """

    def __init__(
        self,
        node: str | Sequence[str] | None = None,
        *,
        model: str,
        layers: int | None = None,
        kv_heads: int | None = None,
        head_size: int | None = None,
        key_shapes: Sequence[Shape] | None = None,
        value_shapes: Sequence[Shape | None] | None = None,
        state_sizes: Sequence[int] | None = None,
        dtype: Any = "bfloat16",
        block_tokens: int = 16,
        rank: int = 0,
        world_size: int = 1,
        require: str | None = None,
        tls: bool = False,
        credentials: str | os.PathLike[str] | None = None,
        memory: int | str = _DEFAULT_MEMORY,
        settings: Mapping[str, Any] | None = None,
        rdma_device: str | Sequence[str] | None = None,
        rdma_port: int | None = None,
        rdma_gid_index: int | None = None,
        rdma_traffic_class: int | None = None,
        rdma_service_level: int | None = None,
        rdma_pkey_index: int | None = None,
    ) -> None:
        rdma = _rdma.native(locals())
        self.block_tokens = _arguments.whole("block_tokens", block_tokens, 1)
        name, _, revision = _arguments.raw("model", model).partition(b"@")
        self._states = StateSizes(state_sizes, _arguments.dtype(dtype))
        attention = (layers, kv_heads, head_size, key_shapes, value_shapes)
        has_attention = not self._states or any(map(_is_given, attention))
        shapes = _layer_shapes(*attention) if has_attention else []
        self._attention_layers = len(shapes)
        if self._states:
            shapes += self._states.layers(_arguments.whole("world_size", world_size, 1))
        described = _native.make_model(
            name, revision, _arguments.dtype(dtype), self.block_tokens, shapes
        )
        options = (
            _arguments.optional_path("credentials", credentials),
            _arguments.optional_text("require", require),
            _arguments.whole("rank", rank),
            _arguments.whole("world_size", world_size),
            0,
            _arguments.flag("tls", tls),
            rdma,
        )
        addresses = None if node is None else ",".join(_arguments.addresses("node", node))
        settings = _arguments.mapping("settings", settings)
        if settings and node is not None:
            raise InvalidArgument("settings are for a node inside this process; pass None as node")
        embedded = _arguments.node_settings({"memory": memory, "worker_id": options[2], **settings})
        if node is not None and embedded[0][1] != [_DEFAULT_MEMORY]:
            _arguments.warn(
                "memory is ignored: it is for a node inside this process, with node=None"
            )
        self._native = _submit(lambda: _native.open_cache(addresses, embedded, described, *options))

    def holders(
        self, tokens: Any, *, salt: str | None = None, extra: Any = None, timeout: float = 30.0
    ) -> list[tuple[str, int]]:
        """The nodes that have leading tokens themselves, with how many. The longest is first."""
        return run(self._find_holders(tokens, salt, extra, timeout))

    async def holders_async(
        self, tokens: Any, *, salt: str | None = None, extra: Any = None, timeout: float = 30.0
    ) -> list[tuple[str, int]]:
        return await run_async(self._find_holders(tokens, salt, extra, timeout))

    def lookup(
        self, tokens: Any, *, salt: str | None = None, extra: Any = None, timeout: float = 30.0
    ) -> int:
        """How many leading tokens are cached, together with their states if the model has any."""
        if self._states:
            return run(self._state_call(tokens, salt, extra, timeout).lookup()) * self.block_tokens
        return self._native.lookup_tokens(tokens, salt, extra, timeout) * self.block_tokens

    async def lookup_async(
        self, tokens: Any, *, salt: str | None = None, extra: Any = None, timeout: float = 30.0
    ) -> int:
        if self._states:
            steps = self._state_call(tokens, salt, extra, timeout).lookup()
            return await run_async(steps) * self.block_tokens
        return await self._finish_async(
            self._native.start_lookup_tokens(tokens, salt, extra, timeout)
        )

    def load(
        self,
        tokens: Any,
        kv: Layers = (),
        *,
        states: Any = None,
        salt: str | None = None,
        extra: Any = None,
        timeout: float = 30.0,
    ) -> int:
        """Fills the first n token positions of `kv`, and returns n.

        `kv` has a (keys, values) pair for each layer, each [kv_heads, tokens, size]. `states`
        gets the states after those n tokens, and its contents are unspecified if n is 0.
        """
        if self._states or states is not None:
            return run(self._copy_states(tokens, kv, states, salt, extra, timeout, loading=True))
        return self._native.load_tokens(tokens, kv, salt, extra, timeout) * self.block_tokens

    async def load_async(
        self,
        tokens: Any,
        kv: Layers = (),
        *,
        states: Any = None,
        salt: str | None = None,
        extra: Any = None,
        timeout: float = 30.0,
    ) -> int:
        if self._states or states is not None:
            return await run_async(
                self._copy_states(tokens, kv, states, salt, extra, timeout, loading=True)
            )
        return await self._finish_async(
            self._native.start_load_tokens(tokens, kv, salt, extra, timeout)
        )

    def store(
        self,
        tokens: Any,
        kv: Layers = (),
        *,
        states: Any = None,
        salt: str | None = None,
        extra: Any = None,
        timeout: float = 30.0,
    ) -> int:
        """Stores the whole blocks that are missing and fit. Returns their number of tokens.

        `states` are those after all of `tokens`, which must then be whole blocks. The result is
        then the number of `tokens` if the states were stored, and 0 if they were there already or
        did not fit.
        """
        if self._states or states is not None:
            return run(self._copy_states(tokens, kv, states, salt, extra, timeout, loading=False))
        return self._native.store_tokens(tokens, kv, salt, extra, timeout) * self.block_tokens

    async def store_async(
        self,
        tokens: Any,
        kv: Layers = (),
        *,
        states: Any = None,
        salt: str | None = None,
        extra: Any = None,
        timeout: float = 30.0,
    ) -> int:
        if self._states or states is not None:
            return await run_async(
                self._copy_states(tokens, kv, states, salt, extra, timeout, loading=False)
            )
        return await self._finish_async(
            self._native.start_store_tokens(tokens, kv, salt, extra, timeout)
        )

    def note_stop(
        self,
        tokens: Any,
        reason: Literal["end_of_turn", "tool_call", "length", "aborted"],
        *,
        salt: str | None = None,
        extra: Any = None,
    ) -> None:
        """Tells the node why an answer stopped, so that it learns how soon such prompts return.

        Call it after the last `store`, with the same tokens. It does not wait, and does nothing
        if the node is away or of an older release.
        """
        if not isinstance(reason, str) or reason not in _STOP_REASONS:
            raise _arguments.refusal("reason", f"one of {', '.join(_STOP_REASONS)}", reason)
        keys = self._keys(tokens, salt, extra)
        _submit(lambda: self._native.note_stop(keys, _STOP_REASONS[reason]))

    def set_revision(self, revision: str) -> None:
        """For after a weight update. Calls under way keep the old revision."""
        self._native.set_revision(_arguments.raw("revision", revision))

    def flush(self, timeout: float = 600.0) -> None:
        """Returns once what was stored has reached the slower tiers. Raises if one has failed."""
        self._finish(self._native.flush(_arguments.amount("timeout", timeout)))

    async def flush_async(self, timeout: float = 600.0) -> None:
        await self._finish_async(self._native.flush(_arguments.amount("timeout", timeout)))

    def close(self) -> None:
        """Cancels what is in flight, and stops an embedded node."""
        self._native.close()

    def __enter__(self) -> "KVCache":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _keys(self, tokens: Any, salt: str | None, extra: Any) -> _native.Keys:
        return self._native.keys_of_tokens(tokens, salt, extra)

    def _lookup_blocks(self, tokens: Any, *, salt: str | None, extra: Any) -> int:
        """How many leading tokens have their keys and values, with or without a state. The node
        does not count this in its hit rate."""
        keys = self._keys(tokens, salt, extra)
        call, flags = _submit(lambda: self._native.contains(keys, 30.0))
        _waiting.block(call)
        return count_leading(flags()) * self.block_tokens

    def _find_holders(
        self, tokens: Any, salt: str | None, extra: Any, timeout: float
    ) -> Steps[list[tuple[str, int]]]:
        if self._states:
            found = yield from self._state_call(tokens, salt, extra, timeout).holders()
        else:
            keys, seconds = self._keys(tokens, salt, extra), _arguments.amount("timeout", timeout)
            call, outcome = _submit(lambda: self._native.holders(keys, seconds))
            yield call
            found = outcome()
        return [(address, blocks * self.block_tokens) for address, blocks in found]

    def _state_call(self, tokens: Any, salt: str | None, extra: Any, timeout: float) -> StateCall:
        ids = token_array(tokens)
        scope = _arguments.raw("salt", salt), pack_extra(extra)

        def prefix(blocks: int | None) -> _native.Keys:
            leading = ids if blocks is None else ids[: blocks * self.block_tokens]
            return self._native.keys(leading.tobytes(), *scope)

        return StateCall(self._native, prefix, self._attention_layers > 0, timeout)

    def _copy_states(
        self,
        tokens: Any,
        kv: Layers,
        states: Any,
        salt: str | None,
        extra: Any,
        timeout: float,
        *,
        loading: bool,
    ) -> Steps[int]:
        views = self._states.views(states, writable=loading)
        halves = _kv_arguments.halves(kv, loading)
        if len(halves) != 2 * self._attention_layers:
            raise InvalidArgument(
                f"kv has {len(halves) // 2} layers, but the model has "
                f"{self._attention_layers or 'no'} attention layers"
            )
        ids = token_array(tokens)
        if loading:
            _native.check_apart([*views, *(each for each in halves if each is not None)])
        else:
            check_boundary(len(ids), self.block_tokens)
        call = self._state_call(ids, salt, extra, timeout)
        blocks = yield from (call.load if loading else call.store)(halves, views)
        return blocks * self.block_tokens

    def _finish(self, call: _native.Call) -> int:
        _waiting.block(call)
        return call.count() * self.block_tokens

    async def _finish_async(self, call: _native.Call) -> int:
        await _waiting.until(call)
        return call.count() * self.block_tokens
