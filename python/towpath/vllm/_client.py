"""A connection to a node, for the blocks of one layout."""

import threading
from dataclasses import replace
from typing import Any, NamedTuple

from towpath import _arguments, _gpu, _native, _rdma, _waiting
from towpath._kv_arguments import pack_extra
from towpath.vllm._messages import Layout, Scope
from towpath.vllm._settings import Settings


class Connection(NamedTuple):
    address: str
    transport: str
    node: int


class Client:
    """Groups go by Towpath's numbers here."""

    def __init__(
        self, settings: Settings, layout: Layout, stage: int = 0, rank: int = 0, ranks: int = 1
    ) -> None:
        name = _arguments.raw("model", settings.model).partition(b"@")[0]
        self.cache = _native.open_cache(
            ",".join(settings.addresses),
            [],
            _native.make_model(name, b"", "uint8", layout.block_tokens, layout.layers),
            settings.credentials or "",
            settings.require or "",
            rank,
            ranks,
            stage,
            settings.tls,
            _rdma.native(vars(settings)),
        )
        self._extra = pack_extra(layout.ranks and [layout.ranks])
        # The cache has one revision at a time, and the thread of the KV events makes keys too.
        self._making_keys = threading.Lock()
        self._worker: _native.Worker | None = None
        self._tensors: object = None
        self._on_gpu: Any = None
        self.legacy: Client | None = None
        if layout.legacy_layers:
            older = replace(layout, layers=layout.legacy_layers, legacy_layers=None)
            self.legacy = Client(settings, older, stage, rank, ranks)

    def register(self, pools: dict[int, tuple[list[Any], str]], blocks: int) -> None:
        """Takes each group's tensors and their layout."""
        described = [
            (f"group {group}", _arguments.tensors(tensors, writable=True), blocks, layout, group)
            for group, (tensors, layout) in pools.items()
        ]
        self._tensors, self._on_gpu = described, _gpu.sample(next(iter(pools.values()))[0])
        self._worker, self.cache = _native.start_worker(self.cache, described, b"", 60.0)
        if self.legacy:
            self.legacy.register(pools, blocks)

    def connection(self) -> Connection | None:
        found = self.cache.connection()
        return Connection(*found) if found else None

    def keys(self, scope: Scope, group: int, keys: list[bytes]) -> _native.Keys:
        return self.keys_of(scope.revision, scope.salt, group, keys)

    def keys_of(
        self, revision: str, salt: str | None, group: int, keys: list[bytes]
    ) -> _native.Keys:
        with self._making_keys:
            self.cache.set_revision(_arguments.raw("revision", revision))
            made = self.cache.engine_keys(keys, None, _arguments.raw("salt", salt), self._extra)
        return made.of_group(group, 0, len(keys)) if group else made

    def copy(
        self, keys: _native.Keys, group: int, pages: list[int], timeout: float, *, saving: bool
    ) -> _native.Call:
        """Starts a save or a load, which is cancelled if nobody keeps the call."""
        assert self._worker is not None
        pool, stream = f"group {group}", _gpu.follow([self._on_gpu])
        if saving:
            return self._worker.transfer(pool, "", keys, pages, [], timeout, False, stream).whole()
        return self._worker.transfer("", pool, keys, [], pages, timeout, False, stream).whole()

    def ping(self, timeout: float) -> None:
        """Raises unless the node answers. A lookup would count as a miss in the node's hit rate."""
        call, outcome = self.cache.contains(self.cache.engine_keys([b""], None, b"", []), timeout)
        _waiting.block(call)
        outcome()
        if self.legacy:
            self.legacy.ping(timeout)

    def close(self) -> None:
        """Ends all transfers, and only then lets go of the tensors."""
        if self.legacy:
            self.legacy.close()
        if self._worker is not None:
            self._worker.close()
        self.cache.close()
        self._tensors = self._on_gpu = None
