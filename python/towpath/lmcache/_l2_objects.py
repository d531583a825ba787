"""The objects of LMCache's multiprocess server, as blocks."""

import collections
import contextlib
import ctypes
import itertools
import threading
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, TypeVar

from lmcache.v1.distributed.storage_manager import StorageManager

from towpath._block_bypasses import Bypasses
from towpath._block_store import BlockStore
from towpath._callers import calling
from towpath._errors import Cancelled, Unsupported
from towpath.lmcache._l2_layouts import Family, Layout, Layouts, family_of
from towpath.lmcache._l2_parents import names_of
from towpath.lmcache._models import ServedModel

_T = TypeVar("_T")
Names = Sequence[bytes]
ParentNames = Sequence[bytes | None]


def _pick(values: Sequence[_T], places: Sequence[int]) -> list[_T]:
    return [values[place] for place in places]


def _by_family(keys: Sequence[Any]) -> dict[tuple[Family, str], list[int]]:
    """The places of the keys of each family and salt."""
    places = collections.defaultdict(list)
    for place, key in enumerate(keys):
        places[family_of(key), key.identity.cache_salt].append(place)
    return places


def _address(obj: Any, size: int, *, storing: bool) -> list[int]:
    memory, used = obj.raw_tensor, obj.get_size()
    if memory is None or not memory.is_cpu:
        raise Unsupported("Towpath's L2 adapter needs an L1 in CPU memory")
    if not used <= size <= memory.nbytes:
        raise Unsupported(f"an object has {used} bytes, but its shapes and dtypes make {size}")
    address = memory.data_ptr()
    if storing and used < size:
        # A serde left this part unused, so it still holds what another tenant had there.
        ctypes.memset(address + used, 0, size - used)
    return [address]


class Objects:
    """Keeps a `BlockStore`, and so a connection, for each model and layout. Thread-safe."""

    def __init__(self, options: Mapping[str, Any]) -> None:
        self._options = options
        self.bypasses = Bypasses()
        self._layouts = Layouts(options, self.bypasses)
        self._in_server = calling(StorageManager) is not None
        self._models: dict[str, ServedModel] = {}
        self._opening = threading.Lock()
        self._closed = False
        self._stores: dict[tuple[str, Layout], BlockStore] = {}
        self._latest = self._layouts.records

    @property
    def problem(self) -> str | None:
        """Why the latest call to the node failed, or None if it worked."""
        return self._latest.problem

    def pinned_keys(self) -> int:
        return sum(len(blocks.pins) for blocks in list(self._stores.values()))

    @contextlib.contextmanager
    def pinning(
        self, keys: Sequence[Any], names: Names, parents: ParentNames, hints: Mapping[int, Any]
    ) -> Iterator[list[bool]]:
        """Gives which keys it pinned. They stay pinned, unless something raises."""
        pinned = [False] * len(keys)
        try:
            for (family, salt), places in _by_family(keys).items():
                layout = self._layouts.of_lookup(family, hints.get(family[1]))
                if layout is None:
                    self._latest = self._layouts.records
                    continue
                blocks = self._blocks(family[0], layout, salt)
                self._models[family[0]].check_files()
                flags = blocks.pin_each(_pick(names, places), _pick(parents, places))
                for place, flag in zip(places, flags, strict=True):
                    pinned[place] = flag
            yield pinned
        except BaseException:
            self.unpin(list(itertools.compress(keys, pinned)))
            raise

    def unpin(self, keys: Sequence[Any]) -> None:
        for (family, salt), places in _by_family(keys).items():
            left: Sequence[str | bytes] = names_of(_pick(keys, places))
            for blocks in self._opened_for(family[0], salt):
                left = blocks.unpin(left)

    def load(
        self, keys: Sequence[Any], names: Names, parents: ParentNames, objs: Sequence[Any]
    ) -> list[bool]:
        loaded = [False] * len(keys)
        for family, salt, layout, places in self._by_layout(keys, objs):
            addresses = [_address(objs[place], layout.size, storing=False) for place in places]
            blocks = self._blocks(family[0], layout, salt)
            flags = blocks.load_each(_pick(names, places), addresses, _pick(parents, places))
            for place, flag in zip(places, flags, strict=True):
                loaded[place] = flag
        return loaded

    def store(
        self, keys: Sequence[Any], names: Names, parents: ParentNames, objs: Sequence[Any]
    ) -> tuple[list[int], int]:
        """Each object's size in the cache, or 0 if it is not there, and the bytes it copied."""
        sizes, copied = [0] * len(keys), 0
        for family, salt, layout, places in self._by_layout(keys, objs):
            addresses = [_address(objs[place], layout.size, storing=True) for place in places]
            blocks = self._blocks(family[0], layout, salt)
            flags, new = blocks.store_each(_pick(names, places), addresses, _pick(parents, places))
            copied += new * layout.size
            for place, flag in zip(places, flags, strict=True):
                sizes[place] = layout.size if flag else 0
            if any(flags):
                self._layouts.record(family, layout)
        return sizes, copied

    def remove(self, keys: Sequence[Any]) -> list[Any]:
        """Spares the pinned keys, and returns those that are now gone."""
        gone: list[Any] = []
        for (family, salt), places in _by_family(keys).items():
            stores, wanted = self._opened_for(family[0], salt), _pick(keys, places)
            unpinned = {
                name: key
                for name, key in zip(names_of(wanted), wanted, strict=True)
                if not any(blocks.pins.has(salt, name) for blocks in stores)
            }
            if not stores:
                why = f"this server has not used {family[0]!r} yet, so it cannot name its chunks"
                self.bypasses.note("not_removed", f"{why}; use towpath purge --model")
            elif all(blocks.remove(list(unpinned)) for blocks in stores):
                gone += unpinned.values()
        return gone

    def close(self) -> None:
        with self._opening:
            self._closed = True
        for blocks in (*self._stores.values(), self._layouts.records):
            blocks.close()

    def _by_layout(
        self, keys: Sequence[Any], objs: Sequence[Any]
    ) -> Iterator[tuple[Family, str, Layout, list[int]]]:
        for (family, salt), places in _by_family(keys).items():
            alike = collections.defaultdict(list)
            for place in places:
                meta = objs[place].meta
                shapes, dtypes = meta.shapes or [meta.shape], meta.dtypes or [meta.dtype]
                alike[tuple(shapes), tuple(dtypes)].append(place)
            for described, same in alike.items():
                yield family, salt, self._layouts.of_object(family, *described), same

    def _opened_for(self, model: str, salt: str) -> list[BlockStore]:
        opened = list(self._stores.items())
        return [blocks.for_tenant(salt) for (name, _), blocks in opened if name == model]

    def _blocks(self, model: str, layout: Layout, salt: str) -> BlockStore:
        if (model, layout) not in self._stores:
            with self._opening:
                if self._closed:
                    raise Cancelled("the adapter was closed")
                if (model, layout) not in self._stores:
                    scope: list[object] = ["lmcache-l2", layout.tensors, layout.source]
                    if model not in self._models:
                        self._models[model] = ServedModel(
                            model, bool(self._options.get("revision")), self._in_server
                        )
                    served = self._models[model]
                    self._stores[model, layout] = BlockStore(
                        self._options,
                        model,
                        [layout.size],
                        lambda: scope + served.scope(),
                        bypasses=self.bypasses,
                    )
        self._latest = self._stores[model, layout]
        return self._stores[model, layout].for_tenant(salt)
