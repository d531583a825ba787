"""Describes blocks at any addresses as paged tensors, so that few calls move them."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from types import SimpleNamespace

import numpy as np

from towpath import _arguments, _native

# For each block, where each of its pieces starts.
Addresses = Sequence[Sequence[int]]


@dataclass(frozen=True)
class Run:
    """Blocks `start` up to `end`. Piece `p` of one is at `origins[p] + page * strides[p]`."""

    start: int
    end: int
    origins: Sequence[int]
    strides: Sequence[int]
    pages: Sequence[int]

    def tensors(self, sizes: Sequence[int]) -> _native.KVTensors:
        count = max(self.pages) + 1
        halves = [
            half
            for origin, size, stride in zip(self.origins, sizes, self.strides, strict=True)
            for half in (_view(origin, count, size, stride), None)
        ]
        return _native.kv_pages(halves, self.pages)


def runs_of(addresses: Addresses, sizes: Sequence[int]) -> list[Run]:
    whole = _pages_of_one_pool(addresses, sizes)
    return [whole] if whole else list(_evenly_spaced(addresses, sizes))


def _pages_of_one_pool(addresses: Addresses, sizes: Sequence[int]) -> Run | None:
    if len(addresses) < 2:
        return None
    table = np.array(addresses, np.int64)
    origins = table.min(axis=0)
    offsets = table - origins
    strides = np.gcd.reduce(offsets, axis=0)
    if (strides < sizes).any():
        return None
    numbers = offsets // strides
    pages = numbers[:, 0].tolist()
    if (numbers != numbers[:, :1]).any() or len(set(pages)) != len(pages):
        return None
    return Run(0, len(pages), origins.tolist(), strides.tolist(), pages)


def _evenly_spaced(addresses: Addresses, sizes: Sequence[int]) -> Iterator[Run]:
    def steps(at: int) -> list[int]:
        return [b - a for a, b in zip(addresses[at - 1], addresses[at], strict=True)]

    start = 0
    while start < len(addresses):
        end = start + 1
        strides = steps(end) if end < len(addresses) else sizes
        if all(abs(stride) >= size for stride, size in zip(strides, sizes, strict=True)):
            while end < len(addresses) and steps(end) == strides:
                end += 1
        pages = list(range(end - start))
        yield Run(start, end, addresses[start], strides if end > start + 1 else sizes, pages)
        start = end


def _view(address: int, pages: int, size: int, stride: int) -> _native.Tensor:
    described = {
        "version": 3,
        "typestr": "|u1",
        "data": (address, False),
        "shape": (pages, 1, 1, size),
        "strides": (stride, 0, 0, 1),
    }
    array = np.asarray(SimpleNamespace(__array_interface__=described))
    return _arguments.tensor(array, writable=True)
