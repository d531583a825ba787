"""The layout of LMCache's objects. It is part of their keys, so a lookup has to know it too."""

import ctypes
import time
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch

from towpath._block_bypasses import Bypasses
from towpath._block_store import BlockStore

# The objects of one model, object group and world size all have the same layout.
Family = tuple[str, int, int]
Tensors = tuple[tuple[tuple[int, ...], str], ...]

_SIZES_MODEL = "lmcache-object-sizes"
_RECORD_EVERY_SECONDS = 5.0


class Layout(NamedTuple):
    tensors: Tensors
    size: int
    #: For plain bytes, the tensors that they were made from.
    source: Tensors = ()


def family_of(key: Any) -> Family:
    identity = key.identity
    return identity.model_name, identity.object_group_id, key.WorldSizeFromKVRank(identity.kv_rank)


def _layout(shapes: Sequence[Any], dtypes: Sequence[Any]) -> Layout:
    pairs = list(zip(shapes, dtypes, strict=True))
    return Layout(
        tuple((tuple(shape), str(dtype)) for shape, dtype in pairs),
        sum(torch.Size(shape).numel() * dtype.itemsize for shape, dtype in pairs),
    )


def _plain_bytes(size: int, source: Tensors) -> Layout:
    tensors = (((size,), str(torch.uint8)),)
    return Layout(tensors, size, () if source == tensors else source)


class Layouts:
    """A lookup comes with the layout of the engine's tensors, and that is usually what is stored.

    But a serde stores plain bytes of another size, and `lmcache bench l2` names no layout. Then the
    size is learned from the objects, and recorded in the node for the next process's lookups.
    """

    def __init__(self, options: Mapping[str, Any], bypasses: Bypasses) -> None:
        sizes = [ctypes.sizeof(ctypes.c_uint64)]
        self.records = BlockStore(options, _SIZES_MODEL, sizes, list, bypasses=bypasses)
        self._announced: dict[Family, Tensors] = {}
        self._seen: dict[Family, Layout] = {}
        self._recorded: dict[Family, tuple[Layout, float]] = {}

    def of_lookup(self, family: Family, hint: Any) -> Layout | None:
        """None if nothing that the lookup could find has been stored, or the node is away."""
        announced = _layout(hint.shapes, hint.dtypes) if hint else _layout([], [])
        before = self._announced.get(family)
        self._announced[family] = announced.tensors
        seen = self._seen.get(family)
        if seen and (before == announced.tensors or not announced.size):
            return seen
        self._seen.pop(family, None)
        size, name = ctypes.c_uint64(), [repr((family, announced.tensors))]
        # Most layouts have no record, and a `lookup` would count that as a miss on the node.
        (is_recorded,) = self.records.lookup_each(name)
        if is_recorded and self.records.load(name, [[ctypes.addressof(size)]]):
            return _plain_bytes(size.value, announced.tensors)
        return announced if announced.size and not self.records.problem else None

    def of_object(self, family: Family, shapes: Sequence[Any], dtypes: Sequence[Any]) -> Layout:
        layout, announced = _layout(shapes, dtypes), self._announced.get(family, ())
        if layout == _plain_bytes(layout.size, ()):
            layout = _plain_bytes(layout.size, announced)
        elif announced and layout.tensors != announced:
            # It is from an engine that has since been replaced, so it says nothing about lookups.
            return layout
        self._seen[family] = layout
        return layout

    def record(self, family: Family, layout: Layout) -> None:
        """For a store. It writes the record again now and then, since the node may evict it."""
        before, when = self._recorded.get(family, (None, 0.0))
        if layout != _plain_bytes(layout.size, layout.source) or (
            layout == before and time.monotonic() < when + _RECORD_EVERY_SECONDS
        ):
            return
        size, name = ctypes.c_uint64(layout.size), [repr((family, layout.source))]
        if layout != before and not self.records.remove(name):
            return
        if self.records.store(name, [[ctypes.addressof(size)]]):
            self._recorded[family] = layout, time.monotonic()
