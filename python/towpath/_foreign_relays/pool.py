import asyncio
import bisect
import collections
import contextlib
from collections.abc import AsyncIterator

STEP = 256


class Pool:
    """Lends ranges of a fixed budget in order of arrival, so a large request cannot starve."""

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self.used = 0
        self._free = [(0, capacity)]
        self._waiting: collections.deque[tuple[int, asyncio.Future[int]]] = collections.deque()

    @contextlib.asynccontextmanager
    async def lease(self, size: int) -> AsyncIterator[int]:
        """Gives the offset of `size` bytes, which must not be more than the capacity."""
        size = max(-(-size // STEP), 1) * STEP
        granted: asyncio.Future[int] = asyncio.get_running_loop().create_future()
        self._waiting.append((size, granted))
        self._grant()
        try:
            yield await granted
        finally:
            if not granted.cancelled():
                self._release(granted.result(), size)
            self._grant()

    def _grant(self) -> None:
        while self._waiting:
            size, granted = self._waiting[0]
            if not granted.cancelled():
                offset = self._take(size)
                if offset is None:
                    return
                granted.set_result(offset)
            self._waiting.popleft()

    def _take(self, size: int) -> int | None:
        for index, (start, end) in enumerate(self._free):
            if end - start >= size:
                self._free[index : index + 1] = [(start + size, end)] if end - start > size else []
                self.used += size
                return start
        return None

    def _release(self, start: int, size: int) -> None:
        self.used -= size
        end = start + size
        index = bisect.bisect(self._free, (start, end))
        if index < len(self._free) and self._free[index][0] == end:
            end = self._free.pop(index)[1]
        if index and self._free[index - 1][1] == start:
            index -= 1
            start = self._free.pop(index)[0]
        self._free.insert(index, (start, end))
