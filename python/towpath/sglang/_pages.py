from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from sglang.srt.mem_cache.hicache_storage import l3_page_span

from towpath._block_bypasses import Bypasses
from towpath._block_runs import Addresses
from towpath._block_store import BlockStore
from towpath._errors import InvalidArgument

# Whichever of these a host pool has say how its bytes are arranged.
_GEOMETRY = (
    "layout",
    "storage_format_tag",
    "page_size",
    "dtype",
    "start_layer",
    "layer_num",
    "head_num",
    "head_dim",
    "v_head_dim",
    "kv_cache_dim",
    "temporal_dtype",
    "temporal_state_shape",
    "conv_state_shapes",
)


def _flatten(values: Sequence[Any]) -> Iterator[int]:
    for each in values:
        yield from each if isinstance(each, list | tuple) else [each]


class Pages:
    """The pages of one of SGLang's host pools, as blocks.

    With `in_place`, and a pool that says where a page's pieces lie, they are copied from and to
    there. Otherwise they go through flat tensors.
    """

    def __init__(
        self,
        pool: Any,
        options: Mapping[str, Any],
        model: str,
        scope: Callable[[], object],
        bypasses: Bypasses,
        *,
        in_place: bool,
    ) -> None:
        self.pool = pool
        self.span = l3_page_span(pool)
        sizes = self._piece_sizes() if in_place else []
        self._in_place = bool(sizes)
        self._flat_bytes = 0 if sizes else pool.get_dummy_flat_data_page().nbytes
        geometry = [self._in_place, self.span, type(pool).__name__]
        geometry += [str(getattr(pool, name, None)) for name in _GEOMETRY]
        # A pool that only hands out slots has empty pages, for which one byte stands.
        self.blocks = BlockStore(
            options,
            model,
            sizes or [self._flat_bytes or 1],
            lambda: [scope(), geometry],
            bypasses=bypasses,
        )

    def load(self, keys: Sequence[str], indices: Any) -> int:
        starts = self._page_starts(keys, indices)
        if self._in_place:
            return self.blocks.load(keys, self._addresses(indices))
        pages = [self.pool.get_dummy_flat_data_page() for _ in keys]
        count = self.load_flat(keys, pages)
        for start, page in zip(starts[:count], pages, strict=False):
            self.pool.set_from_flat_data_page(start, page)
        return count

    def store(self, keys: Sequence[str], indices: Any, parent: str | None) -> int:
        starts = self._page_starts(keys, indices)
        if self._in_place:
            return self.blocks.store(keys, self._addresses(indices), parent)
        return self.store_flat(keys, [self.pool.get_data_page(start) for start in starts], parent)

    def load_flat(self, keys: Sequence[str], pages: Sequence[Any]) -> int:
        pages = self._checked(keys, pages)
        return self.blocks.load(keys, [[page.data_ptr()] for page in pages])

    def store_flat(self, keys: Sequence[str], pages: Sequence[Any], parent: str | None) -> int:
        pages = self._checked(keys, [page.contiguous() for page in pages])
        return self.blocks.store(keys, [[page.data_ptr()] for page in pages], parent)

    def _piece_sizes(self) -> list[int]:
        try:
            described = self.pool.get_page_buffer_meta(torch.arange(self.span))
        except (AttributeError, NotImplementedError, ValueError):
            return []
        sizes = list(_flatten(described[1])) if described else []
        return sizes if all(sizes) else []

    def _addresses(self, indices: Any) -> Addresses:
        if not len(indices):
            return []
        addresses = list(_flatten(self.pool.get_page_buffer_meta(indices)[0]))
        pieces = len(self.blocks.sizes)
        return [addresses[at : at + pieces] for at in range(0, len(addresses), pieces)]

    def _page_starts(self, keys: Sequence[str], indices: Any) -> list[int]:
        """Checked, since the pool turns any index into an address."""
        if len(indices) != len(keys) * self.span:
            raise InvalidArgument(
                f"{len(keys)} pages of {self.span} slots do not match {len(indices)} host indices"
            )
        starts: list[int] = indices[:: self.span].tolist()
        slots = getattr(self.pool, "logical_size", self.pool.size)
        for start in starts:
            if not 0 <= start <= slots - self.span:
                raise InvalidArgument(f"no page starts at {start} in a host pool of {slots} slots")
        return starts

    def _checked(self, keys: Sequence[str], pages: Sequence[Any]) -> Sequence[Any]:
        if self._in_place:
            raise InvalidArgument("with interface_v1, pages go by host indices and not by tensors")
        if len(pages) != len(keys) or not all(
            page.is_cpu and page.is_contiguous() and page.nbytes == self._flat_bytes
            for page in pages
        ):
            raise InvalidArgument(
                f"each key needs a contiguous CPU tensor of {self._flat_bytes} bytes"
            )
        return pages if self._flat_bytes else torch.zeros(len(keys), 1, dtype=torch.uint8).unbind()
