"""Packs pages of one of sglang-omni's KV pools into one tensor, and unpacks them.

A request has a page for each token in each of the pool's buffers. That is far more pieces than
one put takes, and the sender is not told where they will lie at the receiver.
"""

import asyncio
import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from towpath._errors import InvalidArgument


class PoolPages:
    """Some pages of a `KVPool`, in the order given. Packed, they lie buffer after buffer."""

    def __init__(self, pool: Any, indices: Sequence[int]) -> None:
        # On a GPU, an index out of range would end every later call of the process.
        capacity = min(buffer.page_count for buffer in pool.buffers)
        if not indices or min(indices) < 0 or max(indices) >= capacity:
            raise InvalidArgument(
                f"a transfer needs one or more pages of the KV pool {pool.pool_id!r}, "
                f"each from 0 to {capacity - 1}"
            )
        self._pool = pool
        self._indices = torch.tensor(indices, dtype=torch.int64, device=pool.device)
        self.nbytes: int = len(indices) * sum(buffer.bytes_per_page for buffer in pool.buffers)

    def empty(self) -> Any:
        return torch.empty(self.nbytes, dtype=torch.uint8, device=self._pool.device)

    def pack(self) -> Any:
        packed = self.empty()
        for table, rows in self._tables_and_rows(packed):
            torch.index_select(table, 0, self._indices, out=rows)
        return packed

    async def unpack(self, packed: Any) -> None:
        """However this returns or raises, nothing writes to the pages any more."""
        # Only in this mode may one write to a pool that was made in it.
        with torch.inference_mode():
            for table, rows in self._tables_and_rows(packed):
                table.index_copy_(0, self._indices, rows)
        if packed.is_cuda:
            copied = torch.cuda.current_stream(packed.device).record_event()
            try:
                # Where no thread can start, the loop itself waits below.
                with contextlib.suppress(RuntimeError):
                    await asyncio.to_thread(copied.synchronize)
            finally:
                copied.synchronize()

    def _tables_and_rows(self, packed: Any) -> Iterator[tuple[Any, Any]]:
        """Each buffer with a row for each page, and its part of `packed` in the same form."""
        buffers, count = self._pool.buffers, len(self._indices)
        # torch copies element by element, so wide elements are faster.
        aligned = all(
            each.bytes_per_page % 8 == 0 and each.byte_view().storage_offset() % 8 == 0
            for each in buffers
        )
        word = torch.int64 if aligned else torch.uint8
        parts = packed.split([count * buffer.bytes_per_page for buffer in buffers])
        for buffer, part in zip(buffers, parts, strict=True):
            table = buffer.byte_view().view(word).view(buffer.page_count, -1)
            yield table, part.view(word).view(count, -1)
