import functools
import weakref
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from towpath import _arguments, _gpu, _native, _waiting
from towpath._errors import InvalidArgument
from towpath._kv_arguments import key_list, pack_extra
from towpath._kv_cache import KVCache
from towpath._kv_states import (
    STATE_GROUP,
    StateCall,
    StateSizes,
    Steps,
    check_boundary,
    run,
    run_async,
    state_after,
)

_STATES_LAYOUT = "states"
_DEFAULT_PAGE_SIZE = 16


@dataclass(frozen=True)
class KVPool:
    """Paged tensors of an engine's own: one for each layer, or one for all.

    `layout` may be left out only if a single layout fits the shapes. With the layout "states",
    there is a tensor for each of the model's `state_sizes`, whose first axis counts the states.
    """

    tensors: Any
    num_blocks: int
    layout: str | None = None


def _describe(
    name: str, pool: KVPool, states: StateSizes
) -> tuple[str, list[_native.Tensor], int, str, int]:
    name = _arguments.text("a name in pools", name)
    if not all(hasattr(pool, field) for field in ("tensors", "num_blocks", "layout")):
        raise _arguments.refusal(f"pools[{name!r}]", "a KVPool", pool)
    layout = _arguments.optional_text("layout", pool.layout)
    blocks = _arguments.whole("num_blocks", pool.num_blocks, 1)
    if layout != _STATES_LAYOUT:
        tensors = _arguments.tensors(pool.tensors, writable=True, name=f'pool "{name}": tensors')
        return name, tensors, blocks, layout, 0
    try:
        tensors = states.views(pool.tensors, writable=True, is_pool=True)
    except InvalidArgument as problem:
        raise InvalidArgument(f'pool "{name}": {problem}') from None
    # To the native worker, a state is a page of one token with no values.
    return name, tensors, blocks, "page_token_latent", STATE_GROUP


def _stop(worker: _native.Worker, cache: _native.Cache, _tensors: object) -> None:
    """Holds the tensors until all transfers have ended."""
    worker.close()
    cache.close()
    _native.drop_ended()


class KVTransfer:
    """A transfer in flight. It goes on whether or not anyone keeps this."""

    def __init__(self, native: _native.Transfer, call: _native.Call) -> None:
        self._native = native
        self._call = call

    @property
    def done(self) -> bool:
        return self._call.reached(True)

    @property
    def layers_done(self) -> int:
        """How many leading layers of all the blocks have been copied."""
        return self._native.layers_done()

    def wait(self) -> int:
        """Returns how many leading blocks the destination now has."""
        self._call.block()
        return self._call.count()

    async def wait_async(self) -> int:
        await _waiting.until(self._call)
        return self._call.count()

    def wait_for_layer(self, layer: int) -> None:
        """Compute can start on it, but only `wait` says which blocks were found and right."""
        reached = self._native.layer(_arguments.whole("layer", layer))
        with _waiting.ending_if_interrupted(self._call):
            _waiting.block(reached)
        self._raise_failure()

    async def wait_for_layer_async(self, layer: int) -> None:
        reached = self._native.layer(_arguments.whole("layer", layer))
        with _waiting.ending_if_interrupted(self._call):
            await _waiting.until(reached)
        self._raise_failure()

    def cancel(self) -> None:
        """Asks it to end soon. It may still succeed, so wait for the outcome."""
        self._call.cancel()

    def _raise_failure(self) -> None:
        if self._native.has_ended():
            self._call.count()


class KVWorker(KVCache):
    """One rank of an engine, which registers its paged tensors as the pool "device".

    It keeps them alive until it is closed. `pools` names further ones, and `options` are those of
    `KVCache`. The ranks of one engine share a `group`; with `wait`, this returns once all of them
    have joined and acknowledged.
    """

    def __init__(
        self,
        node: str | Sequence[str] | None,
        tensors: Any,
        *,
        num_blocks: int,
        page_size: int = _DEFAULT_PAGE_SIZE,
        layout: str | None = None,
        pools: Mapping[str, KVPool] | None = None,
        group: str | None = None,
        wait: bool = True,
        group_timeout: float = 120.0,
        **options: Any,
    ) -> None:
        page_size = _arguments.whole("page_size", page_size, 1)
        block_tokens = _arguments.whole(
            "block_tokens", options.setdefault("block_tokens", page_size), 1
        )
        if page_size not in (_DEFAULT_PAGE_SIZE, block_tokens):
            _arguments.warn("page_size is ignored, since block_tokens says otherwise")
        joining = _arguments.raw("group", group), _arguments.amount("group_timeout", group_timeout)
        wait = _arguments.flag("wait", wait)
        registered = [
            ("device", KVPool(tensors, num_blocks, layout)),
            *_arguments.mapping("pools", pools).items(),
        ]
        states = StateSizes(
            options.get("state_sizes"), _arguments.dtype(options.get("dtype", "bfloat16"))
        )
        described = [_describe(name, pool, states) for name, pool in registered]
        self._state_pools = {name for name, pool in registered if pool.layout == _STATES_LAYOUT}
        self._on_gpu = {name: _gpu.sample(pool.tensors) for name, pool in registered}
        self._is_plain = not self._state_pools and all(on is None for on in self._on_gpu.values())
        super().__init__(node, **options)
        self._worker, self._native = _native.start_worker(self._native, described, *joining)
        self._startup = self._worker.startup()
        hold = _native.StorageHold([each for pool in described for each in pool[1]])
        self._close = weakref.finalize(self, _stop, self._worker, self._native, (described, hold))
        if wait:
            try:
                self.wait_until_ready()
            except BaseException:
                self.close()
                raise

    @property
    def ready(self) -> bool:
        """Whether every rank of the group has joined and acknowledged. Raises if that failed."""
        return self._startup.reached(True) and self._startup.count() > 0

    def wait_until_ready(self) -> None:
        self._finish(self._startup)

    async def wait_until_ready_async(self) -> None:
        await self._finish_async(self._startup)

    def lookup_keys(
        self,
        keys: Sequence[str | bytes],
        *,
        salt: str | None = None,
        extra: Any = None,
        timeout: float = 30.0,
    ) -> int:
        """A `lookup` by the engine's own keys, which counts in blocks."""
        if self._states:
            return run(self._lookup_with_states(keys, salt, extra, timeout))
        return self._native.lookup_keys(keys, salt, extra, timeout)

    async def lookup_keys_async(
        self,
        keys: Sequence[str | bytes],
        *,
        salt: str | None = None,
        extra: Any = None,
        timeout: float = 30.0,
    ) -> int:
        if self._states:
            return await run_async(self._lookup_with_states(keys, salt, extra, timeout))
        await _waiting.until(call := self._native.start_lookup_keys(keys, salt, extra, timeout))
        return call.count()

    def transfer(
        self,
        source: str | None,
        destination: str | None,
        *,
        tokens: Any = None,
        keys: Sequence[str | bytes] | None = None,
        parent: str | bytes | None = None,
        src_blocks: Any = None,
        dst_blocks: Any = None,
        salt: str | None = None,
        extra: Any = None,
        states: bool = False,
        by_layer: bool = True,
        timeout: float = 30.0,
    ) -> KVTransfer:
        """Starts to copy blocks between two pools or tiers of the node.

        A pool's blocks go by id, and a tier's by `tokens` or by the engine's own `keys`. A `source`
        of None is whichever tier has them; a `destination` of None is memory.

        Between a tier and a pool of states, it copies the one state that follows the last of those
        blocks. `states` asks for the same between two tiers.
        """
        if keys is not None and tokens is not None:
            raise InvalidArgument("give either tokens, or a sequence of keys")
        if keys is None and parent is not None and _arguments.raw("parent", parent):
            _arguments.warn("parent is ignored without keys; give all the leading tokens")
        adjust = None
        if states is not False or not self._is_plain:
            adjust = functools.partial(self._adjust, _arguments.flag("states", states))
        blocks = tokens, keys, parent, src_blocks, dst_blocks, salt, extra
        native, call = self._worker.start_transfer(
            source, destination, *blocks, by_layer, timeout, adjust
        )
        return KVTransfer(native, call)

    def close(self) -> None:
        """Ends the transfers, leaves the group, and lets go of the tensors."""
        self._close()
        self._on_gpu.clear()

    def __enter__(self) -> "KVWorker":
        return self

    def _adjust(
        self,
        states: bool,
        source: str,
        destination: str,
        keys: _native.Keys,
        tokens: int,
        block_ids: int,
    ) -> tuple[_native.Keys, int]:
        """A transfer's keys, which differ for a state, and the GPU's stream that it follows."""
        between_pools = source in self._on_gpu and destination in self._on_gpu
        if not between_pools and (states or self._state_pools & {source, destination}):
            check_boundary(tokens, self.block_tokens)
            keys = self._state_key(keys, block_ids)
        return keys, _gpu.follow([self._on_gpu.get(name) for name in (source, destination)])

    def _state_key(self, keys: _native.Keys, block_ids: int) -> _native.Keys:
        if not self._states:
            raise InvalidArgument("the transfer is of a state, but the model has no state_sizes")
        if len(keys) == 0:
            raise InvalidArgument("a state goes by the tokens or keys before it; none were given")
        if block_ids > 1:
            raise InvalidArgument(
                f"a transfer has the one state after its last block, but {block_ids} ids were given"
            )
        return state_after(keys, len(keys))

    def _lookup_with_states(
        self, keys: Sequence[str | bytes], salt: str | None, extra: Any, timeout: float
    ) -> Steps[int]:
        names = [_arguments.raw("a key in keys", each) for each in key_list(keys)]
        scope = _arguments.raw("salt", salt), pack_extra(extra)

        def prefix(blocks: int | None) -> _native.Keys:
            return self._native.engine_keys(names[:blocks], None, *scope)

        return StateCall(self._native, prefix, self._attention_layers > 0, timeout).lookup()
