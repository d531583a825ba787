import ctypes
import struct
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from lmcache.v1.memory_management import MemoryFormat

from towpath._block_bypasses import Bypasses
from towpath._block_store import BlockStore
from towpath.lmcache._models import EngineModel

# Follows a chunk's bytes: its number of tokens, and the name of its format.
_TRAILER = struct.Struct("<Q56s")
_TOKEN_AXIS = 2


def layout_of(metadata: Any) -> list[tuple[list[int], str]]:
    return [
        (list(shape), str(dtype))
        for shape, dtype in zip(metadata.get_shapes(), metadata.get_dtypes(), strict=True)
    ]


def block_sizes(metadata: Any) -> list[int]:
    groups = zip(metadata.get_shapes(), metadata.get_dtypes(), strict=True)
    return [sum(shape.numel() * dtype.itemsize for shape, dtype in groups), _TRAILER.size]


def _names(keys: Sequence[Any]) -> list[str]:
    # The string alone joins the tags without escaping them.
    return [repr((key.to_string(), key.tags or None)) for key in keys]


class Chunks:
    """LMCache's chunks of one layout, as blocks. A short chunk is padded to a whole one."""

    def __init__(
        self,
        options: Mapping[str, Any],
        metadata: Any,
        settings: Mapping[str, Any] | None,
        model: EngineModel,
        bypasses: Bypasses,
    ) -> None:
        self._shapes, self._dtypes = metadata.get_shapes(), metadata.get_dtypes()
        self._tokens = self._shapes[0][_TOKEN_AXIS]
        scope: list[object] = [
            "lmcache",
            layout_of(metadata),
            list(metadata.kv_shape),
            bool(metadata.use_mla),
        ]
        self.blocks = BlockStore(
            options,
            metadata.model_name,
            block_sizes(metadata),
            lambda: scope + model.scope(),
            settings,
            bypasses,
        )

    def lookup(self, keys: Sequence[Any]) -> int:
        return self.blocks.lookup(_names(keys))

    def pin(self, keys: Sequence[Any]) -> int:
        return self.blocks.pin(_names(keys))

    def unpin(self, keys: Sequence[Any]) -> bool:
        """Whether all were pinned."""
        return not self.blocks.unpin(_names(keys))

    def fits(self, chunk: Any) -> bool:
        """LMCache also stores other things than KV, such as hidden states."""
        shapes = list(chunk.get_shapes() or [])
        tokens = shapes[0][_TOKEN_AXIS] if shapes and len(shapes[0]) > _TOKEN_AXIS else 0
        return bool(
            0 < tokens <= self._tokens
            and shapes == self._shapes_of(tokens)
            and list(chunk.get_dtypes()) == self._dtypes
            and chunk.raw_tensor.is_cpu
        )

    def store(self, keys: Sequence[Any], chunks: Sequence[Any]) -> int:
        """How many leading chunks are now cached. They must all fit."""
        trailers = ctypes.create_string_buffer(len(keys) * _TRAILER.size)
        padded, addresses = [], []
        for index, chunk in enumerate(chunks):
            tokens, at = chunk.get_shapes()[0][_TOKEN_AXIS], index * _TRAILER.size
            _TRAILER.pack_into(trailers, at, tokens, chunk.get_memory_format().name.encode())
            address = chunk.data_ptr
            if tokens < self._tokens:
                padded.append(torch.zeros(self.blocks.sizes[0], dtype=torch.uint8, device="cpu"))
                address = padded[-1].data_ptr()
                ctypes.memmove(address, chunk.data_ptr, chunk.get_size())
            addresses.append([address, ctypes.addressof(trailers) + at])
        return self.blocks.store(_names(keys), addresses)

    def load(self, keys: Sequence[Any], allocator: Any) -> list[Any]:
        """The leading chunks that are cached and for which the allocator has room."""
        chunks: list[Any] = []
        loaded: list[Any] = []
        try:
            while len(chunks) < len(keys) and (chunk := self._allocate(allocator, self._tokens)):
                chunks.append(chunk)
            trailers = ctypes.create_string_buffer(len(chunks) * _TRAILER.size)
            addresses = [
                [chunk.data_ptr, ctypes.addressof(trailers) + index * _TRAILER.size]
                for index, chunk in enumerate(chunks)
            ]
            count = self.blocks.load(_names(keys[: len(chunks)]), addresses)
            for chunk, (tokens, form) in zip(
                chunks[:count], _TRAILER.iter_unpack(trailers), strict=False
            ):
                if tokens == self._tokens:
                    chunk.ref_count_up()
                elif short := self._allocate(allocator, tokens):
                    ctypes.memmove(short.data_ptr, chunk.data_ptr, short.get_size())
                    chunk = short
                else:
                    break
                chunk.metadata.fmt = MemoryFormat[form.rstrip(b"\0").decode()]
                loaded.append(chunk)
            return loaded
        finally:
            for chunk in chunks:
                chunk.ref_count_down()

    def _shapes_of(self, tokens: int) -> list[Any]:
        return [
            torch.Size([*shape[:_TOKEN_AXIS], tokens, *shape[_TOKEN_AXIS + 1 :]])
            for shape in self._shapes
        ]

    def _allocate(self, allocator: Any, tokens: int) -> Any:
        # Waiting for room could be waiting for this very load.
        chunk = allocator.allocate(self._shapes_of(tokens), self._dtypes, busy_loop=False)
        if chunk is None:
            why = "LMCache's CPU pool had no room for a hit; raise max_local_cpu_size"
            self.blocks.bypasses.note("no_cpu_memory", why)
        return chunk
