"""Opaque blocks under an engine's own keys, for engines that treat any failure as a miss."""

import contextlib
import copy
import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

from towpath import _arguments, _native, _rdma
from towpath._block_batches import Batch, batches_of
from towpath._block_bypasses import Bypasses
from towpath._block_link import BlockLink, Start, counted, result_of, side_by_side
from towpath._block_pins import Key, Pin, Pins
from towpath._block_runs import Addresses, Run, runs_of
from towpath._errors import InvalidArgument
from towpath._kv_arguments import pack_extra
from towpath._kv_cache import KVCache
from towpath._leading import count_leading

_CONNECTION_OPTIONS = ("credentials", "require", "tls", *_rdma.NAMES)
OPTIONS = ("node", "salt", "revision", "timeout", *_CONNECTION_OPTIONS)
DEFAULT_NODE = "127.0.0.1:7411"

_LOOKUP_SECONDS = 2.0
_SHORT_PIN = (
    "a hit was cut short, since the node could not pin all of its blocks. They were just evicted, "
    "or its memory is too small for all that is pinned."
)
_NO_ROOM = (
    "the node did not take all the blocks of a store. Its memory is too small for the prompt, or "
    "is all pinned, or the tenant's quota is used up."
)


def check_option_names(names: Iterable[str], known: Sequence[str], prefix: str = "") -> None:
    for name in names:
        if name not in known:
            raise InvalidArgument(f"{prefix}{name} is not a setting; there are {', '.join(known)}")


class BlockStore:
    """Blocks that each consist of pieces of `sizes` bytes, copied in place. Thread-safe.

    `scope` returns all else that shapes the bytes, or raises `Bypass` while that is not known. With
    `settings`, the node is in this process. Only the constructor raises, and not for a node that is
    away. Each call that falls short for another reason than a miss is noted in `bypasses`.

    `lookup`, `pin`, `load` and `store` take a chain of keys, and count its leading blocks. Their
    `_each` forms take any keys, with the parent of each or None, and answer for every key.
    """

    def __init__(
        self,
        options: Mapping[str, Any],
        model: str,
        sizes: Sequence[int],
        scope: Callable[[], object],
        settings: Mapping[str, Any] | None = None,
        bypasses: Bypasses | None = None,
    ) -> None:
        self.bypasses = bypasses or Bypasses()
        self.sizes = list(sizes)
        self.pins = Pins()
        self._name = [model, str(options.get("revision") or "")]
        self._scope = scope
        self._salt = _arguments.raw("salt", options.get("salt"))
        self._tenant = ""
        self._timeout = _arguments.amount("timeout", options.get("timeout", 30.0))
        if not self._timeout:
            raise InvalidArgument("timeout must be above 0")
        self._has_disk = bool(settings and settings.get("disk"))

        def connect() -> KVCache:
            return KVCache(
                options.get("node", DEFAULT_NODE) if settings is None else None,
                model=f"{model}@{options['revision']}" if options.get("revision") else model,
                key_shapes=[(1, size) for size in sizes],
                value_shapes=[None] * len(sizes),
                dtype="uint8",
                block_tokens=1,
                settings=settings,
                **{key: options[key] for key in _CONNECTION_OPTIONS if key in options},
            )

        self._link = BlockLink(connect, self.bypasses, may_be_away=settings is None)

    @property
    def problem(self) -> str | None:
        """Why the latest call failed, or None if it worked."""
        return self._link.problem

    def for_tenant(self, tenant: str) -> "BlockStore":
        """A request's own tenant's blocks, over the same connection. An empty name is no tenant."""
        if tenant == self._tenant:
            return self
        view = copy.copy(self)
        view._tenant = tenant
        return view

    def lookup(self, keys: Sequence[Key]) -> int:
        """How many leading blocks are cached."""
        with self._link.attempt() as cache:
            if cache and keys:
                return int(result_of(self._lookup(cache, keys, Batch(range(len(keys))))))
        return 0

    def lookup_each(self, keys: Sequence[Key], *, counts_misses: bool = False) -> list[bool]:
        """The node counts none of the keys in its hit rate until they are pinned or loaded. With
        `counts_misses` it counts the absent ones, which takes another round trip."""
        with self._link.attempt() as cache:
            if cache and keys:
                found: list[bool] = result_of(self._contains(cache, keys))
                if counts_misses and not all(found):
                    absent = [at for at, is_there in enumerate(found) if not is_there]
                    result_of(self._lookup(cache, keys, Batch(absent, chained=False)))
                return found
        return [False] * len(keys)

    def pin(self, keys: Sequence[Key]) -> int:
        """Keeps the leading cached blocks in the node's memory until `unpin`. Returns how many."""
        return sum(self._pin(keys, [Batch(range(self.lookup(keys)))]))

    def pin_each(self, keys: Sequence[Key], parents: Sequence[Key | None]) -> list[bool]:
        present = itertools.compress(range(len(keys)), self.lookup_each(keys, counts_misses=True))
        return self._pin(keys, batches_of(keys, parents, present))

    def unpin(self, keys: Iterable[Key]) -> list[Key]:
        """Undoes one pin of each key without waiting. Returns the keys that were not pinned."""
        return self.pins.drop(self._tenant, keys)

    def load(self, keys: Sequence[Key], addresses: Addresses) -> int:
        """How many leading blocks it filled. The others' contents are unspecified."""
        loaded = 0
        with self._attempt_load(keys) as cache:
            if cache:
                parts = self._parts(keys, addresses, [Batch(range(len(keys)))])
                with self._loading(cache, keys, parts) as counts:
                    for (_, run), count in zip(parts, counts, strict=True):
                        loaded += count
                        if loaded < run.end:
                            break
        return loaded

    def load_each(
        self, keys: Sequence[Key], addresses: Addresses, parents: Sequence[Key | None]
    ) -> list[bool]:
        loaded = [False] * len(keys)

        def load(cache: _native.Cache, places: Iterable[int]) -> None:
            parts = self._parts(keys, addresses, batches_of(keys, parents, places))
            with self._loading(cache, keys, parts) as counts:
                for (batch, _), count in zip(parts, counts, strict=True):
                    for place in batch.places[:count]:
                        loaded[place] = True

        with self._attempt_load(keys) as cache:
            if cache:
                load(cache, range(len(keys)))
                # A load stops at its first miss, but there may be blocks beyond it.
                if not all(loaded):
                    present = result_of(self._contains(cache, keys))
                    load(
                        cache, [at for at, there in enumerate(present) if there and not loaded[at]]
                    )
        return loaded

    def store(self, keys: Sequence[Key], addresses: Addresses, parent: Key | None = None) -> int:
        """How many leading blocks the cache now has."""
        stored = 0
        with self._link.attempt() as cache:
            if cache:
                batch = Batch(range(len(keys)), True, parent)
                for count, _ in self._store(cache, keys, addresses, batch):
                    stored += count
        return stored

    def store_each(
        self, keys: Sequence[Key], addresses: Addresses, parents: Sequence[Key | None]
    ) -> tuple[list[bool], int]:
        """Which blocks the cache now has, and how many of them it lacked before."""
        cached, written = [False] * len(keys), 0
        with self._link.attempt() as cache:
            if cache:
                for batch in batches_of(keys, parents, range(len(keys))):
                    done = 0
                    for count, new in self._store(cache, keys, addresses, batch):
                        for place in batch.places[done : done + count]:
                            cached[place] = True
                        done, written = done + count, written + new
        return cached, written

    def remove(self, keys: Sequence[Key]) -> bool:
        """Whether the blocks are now gone."""
        with self._link.attempt() as cache:
            if cache:
                made = self._keys(cache, keys, Batch(range(len(keys))))
                result_of(lambda: counted(cache.remove(made, self._lookup_timeout())))
                return True
        return False

    def close(self) -> None:
        self.pins.drop_older(0)
        self._link.close()

    def _pin(self, keys: Sequence[Key], batches: list[Batch]) -> list[bool]:
        """Pins the leading blocks of each batch, which a lookup has just found.

        A pin may have to wait for a slow tier, so it has the whole timeout. The lookup shows much
        sooner that a node hangs.
        """
        pinned = [False] * len(keys)
        if not any(batch.places for batch in batches):
            return pinned

        def start(cache: _native.Cache, batch: Batch) -> Start:
            return lambda: cache.pin(self._keys(cache, keys, batch), self._timeout)

        with self._link.attempt() as cache:
            if cache:
                with side_by_side(start(cache, batch) for batch in batches) as leases:
                    for batch, lease in zip(batches, leases, strict=True):
                        taken = batch.places[: lease.blocks]
                        is_whole = len(taken) == len(batch.places)
                        self.pins.add(self._tenant, [keys[at] for at in taken], lease, is_whole)
                        for place in taken:
                            pinned[place] = True
                        if not is_whole:
                            self.bypasses.note("short_pin", _SHORT_PIN)
        return pinned

    def _attempt_load(
        self, keys: Sequence[Key]
    ) -> contextlib.AbstractContextManager[_native.Cache | None]:
        # A store that timed out behind the pins must not make the pinned blocks miss.
        return self._link.attempt(
            even_if_paused=bool(keys) and self.pins.has(self._tenant, keys[0])
        )

    @contextlib.contextmanager
    def _loading(
        self, cache: _native.Cache, keys: Sequence[Key], parts: list[tuple[Batch, Run]]
    ) -> Iterator[Iterator[int]]:
        borrowed: list[Pin] = []

        def start(batch: Batch, run: Run) -> Start:
            tensors = run.tensors(self.sizes)
            # A load from a lease needs no round trip, and the node counts its hit only once.
            if pin := self.pins.borrow(self._tenant, [keys[place] for place in batch.places]):
                borrowed.append(pin)
                return lambda: counted(cache.load_pinned(pin.lease, tensors, self._timeout))
            made = self._keys(cache, keys, batch)
            return lambda: counted(cache.load(made, tensors, self._timeout))

        try:
            with side_by_side(start(*part) for part in parts) as counts:
                yield counts
        finally:
            self.pins.give_back(borrowed)

    def _store(
        self, cache: _native.Cache, keys: Sequence[Key], addresses: Addresses, whole: Batch
    ) -> Iterator[tuple[int, int]]:
        """For each run, how many leading blocks are now cached, and how many are new."""

        def store(batch: Batch, run: Run) -> tuple[int, int]:
            made, tensors = self._keys(cache, keys, batch), run.tensors(self.sizes)
            new = result_of(lambda: counted(cache.store(made, tensors, self._timeout)))
            if new == len(run.pages):
                return new, new
            # A store counts neither the blocks that were there nor those that found no room. A
            # lookup would tell, but the node would count it in its hit rate.
            own = [keys[place] for place in batch.places]
            return count_leading(result_of(self._contains(cache, own))), new

        # One after another, since a parent counts only if it is cached.
        for batch, run in self._parts(keys, addresses, [whole]):
            count, new = store(batch, run)
            # A parent stays in memory for its children. With a disk, it need not.
            if count < len(run.pages) and batch.parent is not None and self._has_disk:
                count, more = store(batch._replace(parent=None), run)
                new += more
            yield count, new
            if count < len(run.pages):
                self.bypasses.note("no_room", _NO_ROOM)
                return

    def _parts(
        self, keys: Sequence[Key], addresses: Addresses, batches: Iterable[Batch]
    ) -> list[tuple[Batch, Run]]:
        """Splits the batches wherever one call cannot describe their addresses."""
        return [
            (batch.part(keys, run.start, run.end), run)
            for batch in batches
            for run in runs_of([addresses[place] for place in batch.places], self.sizes)
        ]

    def _keys(self, cache: _native.Cache, keys: Sequence[Key], batch: Batch) -> _native.Keys:
        salt, extra = self._salt, pack_extra([self._name, self._scope()])
        if self._tenant:
            # The tenant takes the salt's place, so the salt must keep deployments apart from here.
            salt, extra = _arguments.raw("salt", self._tenant), [*extra, self._salt]
        made = cache.engine_keys(
            [_arguments.raw("a key", keys[place]) for place in batch.places],
            None if batch.parent is None else _arguments.raw("a key", batch.parent),
            salt,
            extra,
        )
        return made if batch.chained else made.unchained()

    def _lookup(self, cache: _native.Cache, keys: Sequence[Key], batch: Batch) -> Start:
        made = self._keys(cache, keys, batch)
        return lambda: counted(cache.lookup(made, self._lookup_timeout()))

    def _contains(self, cache: _native.Cache, keys: Sequence[Key]) -> Start:
        made = self._keys(cache, keys, Batch(range(len(keys))))
        return lambda: cache.contains(made, self._lookup_timeout())

    def _lookup_timeout(self) -> float:
        return min(self._timeout, _LOOKUP_SECONDS)
