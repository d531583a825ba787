"""Opaque blocks under an engine's own keys, for engines that treat any failure as a miss."""

import collections
import contextlib
import logging
import threading
import time
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from typing import Any

from towpath import _arguments, _native, _waiting
from towpath._block_runs import Addresses, Run, runs_of
from towpath._errors import Error, InvalidArgument
from towpath._kv_cache import KVCache, pack_extra
from towpath.backends import _submit

OPTIONS = ("node", "salt", "revision", "timeout", "credentials", "require", "tls")
DEFAULT_NODE = "127.0.0.1:7411"

_LOOKUP_SECONDS = 2.0
_LONGEST_PAUSE_SECONDS = 10.0
_CALLS_IN_FLIGHT = 64

_log = logging.getLogger("towpath")


def _counts(starts: Iterable[Callable[[], _native.Call]]) -> Generator[int, None, None]:
    """Runs calls side by side. Once this is closed, none of them touches memory any more."""
    calls: collections.deque[_native.Call] = collections.deque()

    def finish_oldest() -> int:
        _waiting.block(calls[0])
        return calls.popleft().count()

    try:
        for start in starts:
            calls.append(_submit(start))
            if len(calls) == _CALLS_IN_FLIGHT:
                yield finish_oldest()
        while calls:
            yield finish_oldest()
    finally:
        for call in calls:
            call.cancel()
        for call in calls:
            with contextlib.suppress(Error):
                _waiting.block(call)


class BlockStore:
    """Blocks that each consist of pieces of `sizes` bytes, copied in place. Keys form a chain.

    `scope` returns all else that shapes the bytes. With `settings`, the node is in this process.
    Only the constructor raises, and not for a node that is away.
    """

    def __init__(
        self,
        options: Mapping[str, Any],
        model: str,
        sizes: Sequence[int],
        scope: Callable[[], object],
        settings: Mapping[str, Any] | None = None,
    ) -> None:
        self.sizes = list(sizes)
        self._name = [model, str(options.get("revision") or "")]
        self._scope = scope
        self._salt = _arguments.raw("salt", options.get("salt"))
        self._timeout = _arguments.amount("timeout", options.get("timeout", 30.0))
        if not self._timeout:
            raise InvalidArgument("timeout must be above 0")
        self._open: Callable[[], KVCache] = lambda: KVCache(
            options.get("node", DEFAULT_NODE) if settings is None else None,
            model=f"{model}@{options['revision']}" if options.get("revision") else model,
            key_shapes=[(1, size) for size in sizes],
            value_shapes=[None] * len(sizes),
            dtype="uint8",
            block_tokens=1,
            settings=settings,
            **{
                name: options[name] for name in ("credentials", "require", "tls") if name in options
            },
        )
        self._has_disk = bool(settings and settings.get("disk"))
        self._opening = threading.Lock()
        self._cache: KVCache | None = None
        self._closed = False
        self._paused_until = 0.0
        self._problem: str | None = None
        began = time.monotonic()
        try:
            self._cache = self._open()
        except Error as problem:
            if settings is not None or not isinstance(problem, ConnectionError | TimeoutError):
                raise
            self._note(problem, began)

    def lookup(self, keys: Sequence[str]) -> int:
        """How many leading blocks are cached."""
        with self._attempt() as cache:
            if cache and keys:
                return sum(_counts([self._lookup(cache, keys)]))
        return 0

    def lookup_each(self, keys: Sequence[str]) -> list[bool]:
        with self._attempt() as cache:
            if cache:
                return [bool(n) for n in _counts(self._lookup(cache, [key]) for key in keys)]
        return [False] * len(keys)

    def load(self, keys: Sequence[str], addresses: Addresses) -> int:
        """How many leading blocks it filled. The others' contents are unspecified."""
        loaded = 0
        with self._attempt() as cache:
            if cache:
                runs = runs_of(addresses, self.sizes)
                starts = (self._copy(cache, cache.load, keys, None, run) for run in runs)
                with contextlib.closing(_counts(starts)) as counts:
                    for run, count in zip(runs, counts, strict=True):
                        loaded += count
                        if loaded < run.end:
                            break
        return loaded

    def store(self, keys: Sequence[str], addresses: Addresses, parent: str | None = None) -> int:
        """How many leading blocks the cache now has."""
        stored = 0
        with self._attempt() as cache:
            if not cache:
                return 0
            # One after another, since a parent counts only if it is cached.
            for run in runs_of(addresses, self.sizes):
                before = keys[run.start - 1] if run.start else parent
                count = self._store_run(cache, keys, before, run)
                # A parent stays in memory for its children. With a disk, it need not.
                if count < len(run.pages) and before is not None and self._has_disk:
                    count = self._store_run(cache, keys, None, run)
                stored += count
                if stored < run.end:
                    break
        return stored

    def close(self) -> None:
        with self._opening:
            self._closed = True
            if self._cache is not None:
                self._cache.close()

    def _store_run(
        self, cache: _native.Cache, keys: Sequence[str], parent: str | None, run: Run
    ) -> int:
        count = sum(_counts([self._copy(cache, cache.store, keys, parent, run)]))
        if count == len(run.pages):
            return count
        # A store counts neither the blocks that were there nor those that found no room.
        return sum(_counts([self._lookup(cache, keys[run.start : run.end])]))

    def _keys(self, cache: _native.Cache, keys: Sequence[str], parent: str | None) -> _native.Keys:
        return cache.engine_keys(
            [_arguments.raw("a key", key) for key in keys],
            None if parent is None else _arguments.raw("a key", parent),
            self._salt,
            pack_extra([self._name, self._scope()]),
        )

    def _lookup(self, cache: _native.Cache, keys: Sequence[str]) -> Callable[[], _native.Call]:
        made = self._keys(cache, keys, None)
        return lambda: cache.lookup(made, min(self._timeout, _LOOKUP_SECONDS))

    def _copy(
        self,
        cache: _native.Cache,
        start: Callable[[_native.Keys, _native.KVTensors, float], _native.Call],
        keys: Sequence[str],
        parent: str | None,
        run: Run,
    ) -> Callable[[], _native.Call]:
        made = self._keys(cache, keys[run.start : run.end], parent)
        return lambda: start(made, run.tensors(self.sizes), self._timeout)

    @contextlib.contextmanager
    def _attempt(self) -> Iterator[_native.Cache | None]:
        """Gives the cache unless the node is away, and turns a failure into a warning."""
        began = time.monotonic()
        cache = None if self._closed or began < self._paused_until else self._connected(began)
        try:
            yield cache
        except Error as problem:
            self._note(problem, began)
        else:
            if cache and self._problem:
                self._problem = None
                _log.warning("Towpath's cache works again")

    def _connected(self, began: float) -> _native.Cache | None:
        # Once connected, a cache reconnects by itself.
        if self._cache is None and self._opening.acquire(blocking=False):
            try:
                if self._cache is None and not self._closed:
                    self._cache = self._open()
            except Error as problem:
                self._note(problem, began)
            finally:
                self._opening.release()
        return self._cache._native if self._cache else None

    def _note(self, problem: Error, began: float) -> None:
        # A node that hangs costs each call its whole timeout, so it is left alone for a while.
        now = time.monotonic()
        self._paused_until = now + min(5 * (now - began), _LONGEST_PAUSE_SECONDS)
        if problem.code != self._problem and not self._closed:
            _log.warning("Towpath's cache fails, which counts as a miss: %s", problem)
        self._problem = problem.code
