"""Towpath's relay inside sglang-omni.

`python -m towpath.sglang_omni ARGUMENTS` is `sgl-omni ARGUMENTS` with this relay.
"""

import asyncio
import contextlib
import importlib
import re
import uuid
import weakref
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import torch
from sglang_omni.relay.base import RELAY_REGISTRY, Relay, RelayOperation

import towpath
from towpath import _arguments
from towpath._omni_pages import PoolPages

__all__ = ["TowpathRelay", "install"]

# Newer stages read even what was aborted, and acknowledge every put. They stop for good if a put
# or a read fails, so an abort must leave those alone.
_STAGES_ACKNOWLEDGE = hasattr(RelayOperation, "mark_receiver_done")
_CHUNK_ID = re.compile(r"(.*):stream:.+:\d+", re.DOTALL)
_ABORTS_REMEMBERED = 4096
_REPLACEABLE = ("shm", "nixl", "mooncake", "nccl")
_KV_DESTINATION = "towpath_kv_destination"


def _request_of(name: str | None) -> str | None:
    """The request that a put belongs to. A chunk's name is REQUEST:stream:FROM:TO:NUMBER..."""
    chunk = _CHUNK_ID.fullmatch(name) if isinstance(name, str) else None
    return chunk[1] if chunk else name


def _page_numbers(name: str, given: Any) -> list[int]:
    listed = _arguments.integers(name, given, "a sequence of page numbers")
    return [_arguments.whole(name, each, -(2**63), 2**63 - 1) for each in listed]


def _current_task() -> object:
    with contextlib.suppress(RuntimeError):
        return asyncio.current_task()
    return None


class _Operation(RelayOperation):
    def __init__(self, operation: towpath.Operation, on_success: Callable[[], None]) -> None:
        self._operation = operation
        self._on_success = on_success
        self._metadata = operation.metadata
        self._acknowledged = False
        self._failure: BaseException | None = None

    @property
    def metadata(self) -> dict[str, Any]:
        return self._metadata

    async def wait_for_completion(self, timeout: float = 30.0) -> None:
        try:
            await self._operation.wait_for_completion(timeout)
        except towpath.Error:
            if not self._acknowledged:
                raise
        if self._failure is not None:
            raise self._failure
        self._on_success()

    def mark_receiver_done(self) -> None:
        self._acknowledge(None)

    def mark_receiver_failed(self, exc: BaseException) -> None:
        self._acknowledge(exc)

    def _acknowledge(self, failure: BaseException | None) -> None:
        """The receiver's word is the outcome, and it will not read after giving it."""
        if not self._acknowledged:
            self._acknowledged, self._failure = True, failure
            self._operation.cancel()


class _PagesGet(RelayOperation):
    """Writes to the pool only once all bytes have arrived, so a failure leaves it as it was."""

    def __init__(self, operation: towpath.Operation, pages: PoolPages, packed: Any) -> None:
        self._operation = operation
        self._pages = pages
        self._packed = packed

    @property
    def metadata(self) -> dict[str, Any]:
        return {}

    async def wait_for_completion(self, timeout: float = 30.0) -> None:
        try:
            await self._operation.wait_for_completion(timeout)
            if self._packed is not None:
                await self._pages.unpack(self._packed)
        finally:
            # An error's traceback keeps this object alive, and must not keep the copy too.
            self._packed = None


def _end_put(relay: towpath.Relay, name: str) -> None:
    # A relay that is closed has ended its puts already.
    with contextlib.suppress(towpath.Error):
        relay.cleanup(name)


class TowpathRelay(Relay):
    """For `Stage(relay=...)`. `options` are those of `towpath.create_relay`."""

    def __init__(
        self,
        engine_id: str,
        slot_size_mb: float = 64,
        credits: int = 2,
        device: str = "cpu",
        **options: Any,
    ) -> None:
        self.engine_id = engine_id
        self.device = _arguments.label("device", device)
        self._relay = towpath.create_relay(
            "auto",
            engine_id=engine_id,
            slot_size_mb=slot_size_mb,
            credits=credits,
            device=self.device,
            **options,
        )
        self._aborted: dict[str | None, None] = {}
        self._just_completed: tuple[object, str | None] | None = None
        self._kv_pools: dict[str, Any] = {}
        self._packing = asyncio.Lock()

    async def put_async(
        self,
        tensor: Any,
        request_id: str | None = None,
        dst_rank: int | None = None,
        receiver_id: str | None = None,
    ) -> Any:
        request_id = None if request_id is None else _arguments.label("request_id", request_id)
        request = _request_of(request_id)
        if not isinstance(tensor, torch.Tensor):
            raise _arguments.refusal("tensor", "a torch tensor", tensor)
        if request in self._aborted:
            raise towpath.Cancelled(f"the request {request!r} was aborted")
        # A payload is packed for this put alone, but a chunk is still the model's own tensor.
        is_chunk = request != request_id
        source = tensor.detach().to(self.device, copy=is_chunk)
        return self._wrap(await self._relay.put_async(source, request), request_id)

    async def get_async(
        self, metadata: Mapping[str, Any], dest_tensor: Any, request_id: str | None = None
    ) -> Any:
        get = await self._relay.get_async(metadata, dest_tensor, _request_of(request_id))
        return self._wrap(get, request_id)

    def register_kv_pool(self, pool: Any) -> None:
        self._kv_pools[pool.pool_id] = pool

    def prepare_kv_destination(self, pool_id: str) -> dict[str, Any]:
        """The `destination_ref` for the sender. It holds nothing, since the receiver reads."""
        return {_KV_DESTINATION: self._kv_pool(pool_id).pool_id}

    async def put_kv_pages(
        self,
        *,
        source_pool_id: str,
        source_page_indices: Sequence[int],
        destination_ref: Mapping[str, Any] | None,
        transfer_id: str | None = None,
    ) -> Any:
        """Publishes a copy of the pages. The put ends if the caller drops what this returns."""
        if _KV_DESTINATION not in _arguments.mapping("destination_ref", destination_ref):
            raise towpath.InvalidArgument(
                "the stage that is to receive these KV pages has another relay; "
                "give both stages a TowpathRelay"
            )
        sources = _page_numbers("source_page_indices", source_page_indices)
        pages = PoolPages(self._kv_pool(source_pool_id), sources)
        name = f"{transfer_id}:{uuid.uuid4().hex}"
        # However many transfers wait for credit, only the first of them has made its copy.
        async with self._packing:
            put = self._wrap(await self._relay.put_async(pages.pack(), name), name)
        # If the request was aborted meanwhile, the stage drops the put and tells nobody.
        weakref.finalize(put, _end_put, self._relay, name)
        return put

    async def get_kv_pages(
        self,
        metadata: Mapping[str, Any],
        *,
        destination_pool_id: str,
        source_page_indices: Sequence[int],
        destination_page_indices: Sequence[int],
        request_id: str,
        transfer_id: str | None = None,
    ) -> Any:
        """The pages are in the pool once the wait for the result has succeeded."""
        sources = _page_numbers("source_page_indices", source_page_indices)
        destinations = _page_numbers("destination_page_indices", destination_page_indices)
        if len(set(destinations)) != len(destinations):
            raise towpath.InvalidArgument("destination_page_indices names a page twice")
        pages = PoolPages(self._kv_pool(destination_pool_id), destinations)
        info = _arguments.mapping("metadata", metadata).get("transfer_info")
        sent = _arguments.mapping("transfer_info in metadata", info).get("size")
        if (len(sources), sent) != (len(destinations), pages.nbytes):
            raise towpath.InvalidArgument(
                f"{len(sources)} pages of {sent} bytes in all were sent, but the "
                f"{len(destinations)} pages of the KV pool {destination_pool_id!r} "
                f"have {pages.nbytes}"
            )
        packed = pages.empty()
        return _PagesGet(await self._relay.get_async(metadata, packed, request_id), pages, packed)

    def cleanup(self, request_id: str) -> None:
        """Frees what an aborted request's receivers will never read, its chunks included."""
        # Stages also call this straight after a transfer, while the request has others under way.
        if self._just_completed == (_current_task(), request_id):
            self._just_completed = None
        elif not _STAGES_ACKNOWLEDGE:
            self._aborted[request_id] = None
            if len(self._aborted) > _ABORTS_REMEMBERED:
                del self._aborted[next(iter(self._aborted))]
            self._relay.cleanup(request_id)

    def health(self) -> dict[str, Any]:
        try:
            return {"status": "ok", **self._relay.stats()}
        except towpath.Error as problem:
            return {"status": "error", "error": str(problem)}

    def close(self) -> None:
        self._relay.close(timeout=1.0)
        self._kv_pools.clear()

    def _kv_pool(self, pool_id: str) -> Any:
        if not isinstance(pool_id, Hashable) or pool_id not in self._kv_pools:
            raise towpath.InvalidArgument(f"the KV pool {pool_id!r} is not registered")
        return self._kv_pools[pool_id]

    def _wrap(self, operation: towpath.Operation, request_id: str | None) -> _Operation:
        def note_success() -> None:
            self._just_completed = (_current_task(), request_id)

        return _Operation(operation, note_success)


def install(*names: str, **options: Any) -> None:
    """Takes the place of sglang-omni's relays of these `names`, or else of "shm".

    Its configuration accepts no other names. Every stage's process must have called this.
    `options` are those of `towpath.create_relay`.
    """

    class Installed(TowpathRelay):
        def __init__(
            self,
            engine_id: str,
            slot_size_mb: float = 64,
            credits: int = 2,
            device: str = "cpu",
            hostname: str | None = None,
            device_name: str = "",
        ) -> None:
            # sglang-omni drops, without a word, whatever of its configuration is not a parameter.
            for setting, value, instead in (
                ("mooncake_hostname", hostname, "listen"),
                ("mooncake_device_name", device_name, "rdma_device"),
            ):
                if value and instead not in options:
                    _arguments.warn(
                        f"Towpath's relay ignores {setting}; give install() the option {instead}"
                    )
            sizes: dict[str, Any] = {
                "slot_size_mb": slot_size_mb,
                "credits": credits,
                "device": device,
            }
            super().__init__(engine_id, **(sizes | options))

    for name in names:
        if _arguments.text("a name", name) not in _REPLACEABLE:
            raise towpath.InvalidArgument(f"the relay must be one of {_REPLACEABLE}, not {name!r}")
    for name in names or ["shm"]:
        # Imported later, it would take its name back.
        importlib.import_module(f"sglang_omni.relay.{name}")
        RELAY_REGISTRY[name] = Installed


# Stages are spawned processes, which run the main module again under the second name.
if __name__ in ("__main__", "__mp_main__"):
    install()
if __name__ == "__main__":
    importlib.import_module("sglang_omni.cli").app(prog_name="sgl-omni")
