import asyncio
import collections
import contextlib
import logging
import threading
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from typing import Any

from towpath import _arguments
from towpath._block_bypasses import Bypasses
from towpath._block_store import OPTIONS, check_option_names
from towpath._block_threads import started_pool, starting
from towpath._errors import Error, InvalidArgument, Unsupported
from towpath.lmcache import _nixl_settings
from towpath.lmcache._chunks import Chunks, block_sizes, layout_of
from towpath.lmcache._models import EngineModel

try:
    from lmcache.inprocess.v1.storage_backend.abstract_backend import StoragePluginInterface
except ImportError:  # Before LMCache 0.5.7.
    from lmcache.v1.storage_backend.abstract_backend import StoragePluginInterface

_PREFIX = "towpath."
_MAX_REPLICAS = 64
_PIN_SECONDS = 300.0

_log = logging.getLogger("towpath")


def _options_in(extra: Mapping[str, Any]) -> dict[str, Any]:
    options = {
        key.removeprefix(_PREFIX): value
        for key, value in extra.items()
        if str(key).startswith(_PREFIX) and value is not None
    }
    check_option_names(options, (*OPTIONS, "settings", "pin_timeout"), _PREFIX)
    if not isinstance(options.get("settings", {}), Mapping):
        raise InvalidArgument("towpath.settings must map a node's settings to their values")
    return options


def _release_unclaimed(load: Future[list[Any]]) -> None:
    if not load.cancelled() and load.exception() is None:
        for chunk in load.result():
            chunk.ref_count_down()


class TowpathBackend(StoragePluginInterface):
    """Keeps LMCache's chunks in a Towpath node. While that is away, every chunk is a miss."""

    def __init__(
        self,
        dst_device: str = "cpu",
        config: Any = None,
        metadata: Any = None,
        local_cpu_backend: Any = None,
        loop: asyncio.AbstractEventLoop | None = None,
    ) -> None:
        super().__init__(dst_device, config, metadata, local_cpu_backend, loop)
        self._extra = config.extra_config or {}
        self._options = _options_in(self._extra)
        self._embeds = "settings" in self._options or self._extra.get("nixl_backend") is not None
        if config.use_layerwise:
            raise Unsupported(
                "with use_layerwise, LMCache takes a chunk that has gone since its lookup for "
                "loaded; turn it off"
            )
        if self._embeds and "node" in self._options:
            raise InvalidArgument(
                "nixl_backend and towpath.settings describe a node inside this process; "
                "leave out either them or towpath.node"
            )
        if metadata.role == "scheduler" and self._embeds:
            raise Unsupported("a scheduler cannot see its workers' own nodes; set towpath.node")
        if metadata.role != "scheduler" and local_cpu_backend is None:
            raise InvalidArgument("chunks pass through CPU memory; set max_local_cpu_size above 0")
        self._pin_seconds = _arguments.amount(
            "towpath.pin_timeout", self._options.get("pin_timeout", _PIN_SECONDS)
        )
        if not self._pin_seconds:
            raise InvalidArgument("towpath.pin_timeout must be above 0")
        # LMCache unpins only in its workers, so nothing would end a scheduler's pins.
        self._holds_pins = metadata.role != "scheduler"
        self._pinned_prefetches: collections.Counter[str] = collections.Counter()
        self._lock = threading.Lock()
        self._closed = threading.Event()
        self._being_put: collections.Counter[Any] = collections.Counter()
        self._layout = layout_of(metadata)
        self._bypasses = Bypasses()
        self._model = EngineModel(metadata.model_name, bool(self._options.get("revision")))
        with contextlib.ExitStack() as opened:
            self._opened = self._open()
            opened.callback(self._opened.blocks.close)
            # One thread, so that a prompt's chunks arrive in order.
            self._writer = opened.enter_context(started_pool(1, "towpath-put"))
            self._readers = opened.enter_context(started_pool(4, "towpath-get"))
            self._lookups = opened.enter_context(started_pool(4, "towpath-lookup"))
            with starting("towpath-pins"):
                threading.Thread(target=self._expire_pins, name="towpath-pins", daemon=True).start()
            opened.pop_all()

    def __str__(self) -> str:
        return type(self).__name__

    def contains(self, key: Any, pin: bool = False) -> bool:
        return self.batched_contains([key], pin) == 1

    def batched_contains(self, keys: Sequence[Any], pin: bool = False) -> int:
        chunks = self._chunks()
        return chunks.pin(keys) if pin and self._holds_pins else chunks.lookup(keys)

    async def batched_async_contains(
        self, lookup_id: str, keys: Sequence[Any], pin: bool = False
    ) -> int:
        count = await asyncio.wrap_future(self._lookups.submit(self.batched_contains, keys, pin))
        if pin and count:
            self._pinned_prefetches[lookup_id] += 1
        return count

    def exists_in_put_tasks(self, key: Any) -> bool:
        return key in self._being_put

    def batched_submit_put_task(
        self,
        keys: Sequence[Any],
        objs: Sequence[Any],
        transfer_spec: Any = None,
        on_complete_callback: Callable[[Any], None] | None = None,
    ) -> list[Future[None]] | None:
        chunks = self._chunks()
        taken = [(key, obj) for key, obj in zip(keys, objs, strict=True) if chunks.fits(obj)]
        if len(taken) < len(keys):
            why = "only KV chunks in CPU memory are stored, with the engine's shapes and dtypes"
            self._bypasses.note("other_object", why)
        with self._lock:
            if self._closed.is_set() or not taken:
                return None
            for key, obj in taken:
                obj.ref_count_up()
                self._being_put[key] += 1
            return [self._writer.submit(self._put, chunks, taken, on_complete_callback)]

    async def async_batched_submit_put_task(
        self,
        keys: Sequence[Any],
        objs: Sequence[Any],
        transfer_spec: Any = None,
        on_complete_callback: Callable[[Any], None] | None = None,
    ) -> None:
        for put in self.batched_submit_put_task(keys, objs, None, on_complete_callback) or []:
            await asyncio.shield(asyncio.wrap_future(put))

    def get_blocking(self, key: Any) -> Any:
        return self.batched_get_blocking([key])[0]

    def get_non_blocking(self, key: Any, location: str | None = None) -> Future[Any] | None:
        return self._readers.submit(self.get_blocking, key) if self.contains(key) else None

    def batched_get_blocking(self, keys: Sequence[Any]) -> list[Any]:
        loaded = self._load(keys)
        return loaded + [None] * (len(keys) - len(loaded))

    async def batched_get_non_blocking(
        self, lookup_id: str, keys: Sequence[Any], transfer_spec: Any = None
    ) -> list[Any]:
        load = self._readers.submit(self._load, keys)
        # LMCache never unpins after an asynchronous lookup. It leaves that to the load.
        if lookup_id in self._pinned_prefetches:
            self._pinned_prefetches -= collections.Counter([lookup_id])
            load.add_done_callback(lambda _: self._opened.unpin(keys))
        try:
            return await asyncio.wrap_future(load)
        except asyncio.CancelledError:
            load.add_done_callback(_release_unclaimed)
            raise

    def pin(self, key: Any) -> bool:
        """Holds a lease on the chunk, until it has been unpinned as often as pinned."""
        return self.contains(key, pin=True)

    def unpin(self, key: Any) -> bool:
        return self._opened.unpin([key]) or not self._holds_pins

    def remove(self, key: Any, force: bool = True) -> bool:
        """Other engines may use the chunk, so the node alone decides when it goes."""
        why = "LMCache asked to remove a chunk that other engines may use; use towpath purge"
        self._bypasses.note("not_removed", why)
        return False

    def touch_cache(self) -> None:
        """The node sees the loads themselves."""

    def get_allocator_backend(self) -> Any:
        return self.local_cpu_backend

    def close(self) -> None:
        """Finishes the puts. A node inside this process then writes out what is only in memory."""
        with self._lock:
            self._closed.set()
        self._writer.shutdown()
        self._readers.shutdown()
        self._lookups.shutdown()
        self._opened.blocks.close()
        self._bypasses.log_totals()

    def _expire_pins(self) -> None:
        """LMCache loses track of a request's pins if it is looked up twice, or aborted early."""
        warned = False
        while not self._closed.wait(min(self._pin_seconds / 4, 10.0)):
            if self._opened.blocks.pins.drop_older(self._pin_seconds) and not warned:
                warned = True
                _log.warning(
                    "LMCache has not unpinned some chunks within towpath.pin_timeout, %g s. "
                    "The node may now evict them.",
                    self._pin_seconds,
                )

    def _open(self, replica: int = 0) -> Chunks:
        own = self._options.get("settings")
        if self._extra.get("nixl_backend") is None:
            return self._chunks_with(own)
        size = sum(block_sizes(self.metadata))
        mapped = _nixl_settings.node_settings(self.config, self.metadata, size, replica)
        try:
            with _nixl_settings.s3_keys(self._extra):
                return self._chunks_with({**mapped, **(own or {})})
        except Error as problem:
            # Engines may share a nixl_path, but nodes cannot share a folder.
            if "in use by another node" not in str(problem) or replica == _MAX_REPLICAS:
                raise
        return self._open(replica + 1)

    def _chunks_with(self, settings: Mapping[str, Any] | None) -> Chunks:
        return Chunks(self._options, self.metadata, settings, self._model, self._bypasses)

    def _chunks(self) -> Chunks:
        """An engine may tell LMCache its true layers only after the backends were made."""
        layout = layout_of(self.metadata)
        with self._lock:
            if layout != self._layout and not self._closed.is_set():
                self._layout = layout
                self._opened.blocks.close()
                try:
                    self._opened = self._open()
                except Error as problem:
                    _log.error("Towpath's cache stays closed, so all is a miss: %s", problem)
            return self._opened

    def _load(self, keys: Sequence[Any]) -> list[Any]:
        if self.local_cpu_backend is None:
            return []
        return self._chunks().load(keys, self.local_cpu_backend)

    def _put(
        self,
        chunks: Chunks,
        taken: Sequence[tuple[Any, Any]],
        on_complete: Callable[[Any], None] | None,
    ) -> None:
        keys, objs = zip(*taken, strict=True)
        try:
            count = chunks.store(keys, objs)
        except Exception as problem:
            # LMCache never looks at a put's future.
            self._bypasses.note("failed_put", f"a put raised {problem!r}")
            raise
        finally:
            for obj in objs:
                obj.ref_count_down()
            with self._lock:
                self._being_put -= collections.Counter(keys)
        for key in keys[:count]:
            try:
                if on_complete:
                    on_complete(key)
            except Exception:
                _log.exception("The callback for the chunk %s failed", key)
