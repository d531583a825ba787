"""The calls of a model that keeps opaque states, beside its keys and values or instead of them.

A prefix is usable only where it has all its blocks and the state after them, so each call takes
several round trips. They are generators that yield a native call and go on once it has ended, so
the blocking and the asyncio forms share them.
"""

import time
from collections.abc import Callable, Generator, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

from towpath import _arguments, _native, _waiting
from towpath._errors import InvalidArgument
from towpath._leading import count_leading
from towpath.backends import _submit

_T = TypeVar("_T")
Steps = Generator[_native.Call, None, _T]

#: Makes the keys of a request's first blocks, or of all of them for None.
Prefix = Callable[[int | None], _native.Keys]

STATE_GROUP = 1


def run(steps: Steps[_T]) -> _T:
    try:
        while True:
            _waiting.block(next(steps))
    except StopIteration as end:
        outcome: _T = end.value
        return outcome


async def run_async(steps: Steps[_T]) -> _T:
    try:
        while True:
            await _waiting.until(next(steps))
    except StopIteration as end:
        outcome: _T = end.value
        return outcome


def state_after(keys: _native.Keys, blocks: int) -> _native.Keys:
    return keys.of_group(STATE_GROUP, blocks - 1, blocks)


def check_boundary(tokens: int, block_tokens: int) -> None:
    """A state cannot be wound back, so one from within a block would be kept under a wrong key."""
    if tokens % block_tokens != 0:
        raise InvalidArgument(
            f"states are kept after whole blocks of {block_tokens} tokens, not after {tokens}; "
            f"give the first {tokens - tokens % block_tokens} tokens and the states after those"
        )


class StateSizes:
    """The bytes of each of one rank's state tensors."""

    def __init__(self, sizes: Sequence[int] | None, dtype: str) -> None:
        listed = (
            () if sizes is None else _arguments.items("state_sizes", sizes, "a list of byte counts")
        )
        self._sizes = [
            _arguments.whole("a state's size in state_sizes", each, 1) for each in listed
        ]
        self._dtype = dtype
        self._element = _native.dtype_size(dtype) if self._sizes else 1
        for size in self._sizes:
            if size % self._element != 0:
                raise InvalidArgument(
                    f"a state's size must be a multiple of {self._element} bytes, the size of "
                    f"{dtype}, not {size}"
                )

    def __len__(self) -> int:
        return len(self._sizes)

    def layers(self, world_size: int) -> list[tuple[int, int, int, bool, int, int]]:
        """Opaque bytes cannot be split another way, so each rank's share counts as one head."""
        return [
            (world_size, size // self._element, 0, True, STATE_GROUP, 0) for size in self._sizes
        ]

    def views(self, states: Any, *, writable: bool, is_pool: bool = False) -> list[_native.Tensor]:
        if not self._sizes:
            raise InvalidArgument("states were given, but the model has no state_sizes")
        if states is None:
            raise InvalidArgument("the model has state_sizes, so the call needs states")
        given = _arguments.tensors(
            states, writable=writable, name="tensors" if is_pool else "states"
        )
        if len(given) != len(self._sizes):
            raise InvalidArgument(
                f"{len(given)} state tensors were given, but the model has {len(self._sizes)}"
            )
        views = []
        for index, (tensor, size) in enumerate(zip(given, self._sizes, strict=True)):
            try:
                views.append(_native.view_as_states(tensor, self._dtype, size, is_pool))
            except InvalidArgument as problem:
                raise InvalidArgument(f"state tensor {index}: {problem}") from None
        return views


def _as_layers(states: Sequence[_native.Tensor]) -> _native.KVTensors:
    return _native.kv_tensors([half for each in states for half in (each, None)])


@dataclass
class StateCall:
    """One call on a model with states. Counts are in blocks."""

    cache: _native.Cache
    prefix: Prefix
    has_attention: bool
    timeout: float

    def __post_init__(self) -> None:
        self._deadline = time.monotonic() + _arguments.amount("timeout", self.timeout)

    def lookup(self) -> Steps[int]:
        keys, positions = yield from self._find_states()
        if positions and self.has_attention:
            yield (call := self._start(self.cache.lookup, keys))
            positions = [each for each in positions if each <= call.count()]
        if self.has_attention:
            yield from self._count_misses(len(keys))
        return max(positions, default=0)

    def holders(self) -> Steps[list[tuple[str, int]]]:
        keys, positions = yield from self._find_states()
        # A router's question is no lookup, and must not count in the node's hit rate.
        if positions and self.has_attention:
            call, flags = self._start(self.cache.contains, keys)
            yield call
            leading = count_leading(flags())
            positions = [each for each in positions if each <= leading]
        if (blocks := max(positions, default=0)) == 0:
            return []
        keys = self.prefix(blocks)
        call, found = self._start(
            self.cache.holders, keys if self.has_attention else state_after(keys, blocks)
        )
        yield call
        return found() if self.has_attention else [(address, blocks) for address, _ in found()]

    def load(
        self, kv: Sequence[_native.Tensor | None], states: Sequence[_native.Tensor]
    ) -> Steps[int]:
        keys, positions = yield from self._find_states()
        # The blocks come first, so that a state that is read from disk finds its parent in memory.
        if self.has_attention:
            yield (call := self._start(self.cache.load, keys, _native.kv_tensors(kv)))
            positions = [each for each in positions if each <= call.count()]
        # A state may have been evicted since it was found, or turn out to be damaged.
        for blocks in reversed(positions):
            call = self._start(self.cache.load, state_after(keys, blocks), _as_layers(states))
            yield call
            if call.count() == 1:
                return blocks
        return 0

    def store(
        self, kv: Sequence[_native.Tensor | None], states: Sequence[_native.Tensor]
    ) -> Steps[int]:
        keys = self.prefix(None)
        if self.has_attention:
            call, all_fit = self._start(self.cache.store_all, keys, _native.kv_tensors(kv))
            yield call
            if not all_fit():
                return 0
        if len(keys) == 0:
            return 0
        call = self._start(self.cache.store, state_after(keys, len(keys)), _as_layers(states))
        yield call
        return len(keys) * call.count()

    def _count_misses(self, first: int) -> Steps[None]:
        """The blocks after the last state are of no use, whether or not they are there. A lookup
        of their states, which are all absent, has the node count them as misses."""
        keys = self.prefix(None)
        if first < len(keys):
            yield self._start(self.cache.lookup, keys.of_group(STATE_GROUP, first, len(keys)))

    def _find_states(self) -> Steps[tuple[_native.Keys, list[int]]]:
        """The keys up to the last state, and after how many blocks each of the states comes."""
        keys = self.prefix(None)
        call, flags = self._start(self.cache.contains, keys.of_group(STATE_GROUP, 0, len(keys)))
        yield call
        positions = [at + 1 for at, is_there in enumerate(flags()) if is_there]
        last = max(positions, default=0)
        return keys if last == len(keys) else self.prefix(last), positions

    def _start(self, method: Callable[..., _T], *arguments: object) -> _T:
        left = max(self._deadline - time.monotonic(), 0.0)
        return _submit(lambda: method(*arguments, left))
