import os
import time
import weakref
from collections.abc import Mapping, Sequence
from typing import Any

from towpath import _arguments, _loans, _native, _waiting

Metadata = Mapping[str, Any]


def _shut(native: _native.Relay, owner: int) -> None:
    if os.getpid() == owner:
        native.close()
        _loans.release()


class Operation:
    """A put or a get in flight. It goes on whether or not anyone waits for it."""

    def __init__(self, relay: "Relay", call: _native.Call, is_put: bool) -> None:
        self._relay = relay
        self._call = call
        self._is_put = is_put

    @property
    def metadata(self) -> dict[str, Any]:
        """What a put's receivers need; JSON, msgpack and pickle can carry it. Empty for a get."""
        return self._relay._describe(self._call) if self._is_put else {}

    def done(self) -> bool:
        return self._call.reached(True)

    def cancel(self) -> None:
        """Asks it to end soon. It may still succeed, so wait for the outcome."""
        self._call.cancel()

    async def wait_for_completion(self, timeout: float | None = 30.0) -> None:
        """However this returns or raises, the operation has ended and the tensors are yours."""
        if not self._call.has_succeeded(True, timeout):
            self._call.set_timeout(timeout)
            await _waiting.until(self._call)

    def wait(self, timeout: float | None = 30.0) -> None:
        """The blocking form of `wait_for_completion`."""
        self._call.finish(timeout)


class Relay:
    """Hands tensors to other stages. `create_relay` makes one.

    A tensor is anything with DLPack or the buffer protocol, and a list of them is one operation.
    """

    def __init__(self, native: _native.Relay, engine_id: str, device: str) -> None:
        self.engine_id = engine_id
        self.device = device
        self._native = native
        # Only a relay that has a GPU shares its memory.
        self._lends = device != "cpu"
        self._owner = os.getpid()
        # Also at exit, and before the tensors in flight are freed.
        self._finalizer = weakref.finalize(self, _shut, native, self._owner)

    async def put_async(
        self,
        tensor: Any,
        request_id: str | None = None,
        dst_rank: int | Sequence[int] | None = None,
        timeout: float | None = None,
        *,
        receivers: int = 1,
        stage: bool = False,
    ) -> Operation:
        """Publishes a tensor, once the pool has credit. It must not change until the put ends.

        With `stage`, it is copied into the pool, and the put has ended when this returns.
        """
        call = self._native.put(
            self._sources(tensor),
            request_id,
            dst_rank,
            timeout,
            receivers,
            stage,
            self._lends,
            False,
        )
        if not call.has_succeeded(False, None):
            await _waiting.until(call, ended=False)
        return Operation(self, call, True)

    def put(
        self,
        tensor: Any,
        request_id: str | None = None,
        dst_rank: int | Sequence[int] | None = None,
        timeout: float | None = None,
        *,
        receivers: int = 1,
        stage: bool = False,
    ) -> Operation:
        """The blocking form of `put_async`. It too returns before a receiver has the data."""
        call = self._native.put(
            self._sources(tensor),
            request_id,
            dst_rank,
            timeout,
            receivers,
            stage,
            self._lends,
            True,
        )
        return Operation(self, call, True)

    async def get_async(
        self,
        metadata: Metadata,
        dest_tensor: Any,
        request_id: str | None = None,
        timeout: float | None = None,
    ) -> Operation:
        """Starts to fill a tensor of the put's dtype and shape. Either may be flat instead."""
        call = self._native.start_get(self._received(metadata), dest_tensor, request_id, timeout)
        return Operation(self, call, False)

    def get(
        self,
        metadata: Metadata,
        dest_tensor: Any,
        request_id: str | None = None,
        timeout: float | None = 30.0,
    ) -> None:
        """Fills a tensor, and returns when it is full."""
        self._native.get(self._received(metadata), dest_tensor, request_id, timeout)

    async def borrow_async(
        self, metadata: Metadata, request_id: str | None = None, timeout: float | None = None
    ) -> list[Any]:
        """Read-only DLPack views of the sender's pool. The put completes when all are dropped.

        torch writes to them all the same, which changes only this borrower's copy of the page.
        """
        call = self._native.borrow(self._received(metadata), request_id, timeout)
        await _waiting.until(call)
        return call.take_tensors(False)

    def borrow(
        self, metadata: Metadata, request_id: str | None = None, timeout: float | None = None
    ) -> list[Any]:
        call = self._native.borrow(self._received(metadata), request_id, timeout)
        _waiting.block(call)
        return call.take_tensors(False)

    async def allocate_async(self, shape: Sequence[int], dtype: Any, timeout: float = 30.0) -> Any:
        """A DLPack tensor in the pool, which is the fastest to relay. It returns when dropped."""
        call = self._start_allocation(shape, dtype, timeout)
        await _waiting.until(call)
        return call.take_tensors(True)[0]

    def allocate(self, shape: Sequence[int], dtype: Any, timeout: float = 30.0) -> Any:
        call = self._start_allocation(shape, dtype, timeout)
        _waiting.block(call)
        return call.take_tensors(True)[0]

    def cleanup(self, request_id: str) -> None:
        """Aborts all of a request's operations, and returns once they have ended."""
        self._native.cleanup(request_id)

    def close(self, timeout: float = 5.0) -> None:
        """Gives what is in flight `timeout` seconds to end, and aborts the rest.

        In a forked child it does nothing, and the parent's relay goes on.
        """
        if os.getpid() != self._owner:
            return
        deadline = time.monotonic() + _arguments.amount("timeout", timeout)
        try:
            while self.stats()["operations"] and time.monotonic() < deadline:
                time.sleep(0.002)
        finally:
            self._finalizer()

    def explain(self, metadata: Metadata) -> dict[str, Any]:
        """The `transport` to a put's sender, and the `reasons` against better ways. After a get.

        If this put had to be staged, the last reason says why.
        """
        transport, reasons = self._native.explain(self._received(metadata))
        return {"transport": transport, "reasons": reasons}

    def stats(self) -> dict[str, int]:
        names = ("pool_bytes", "used_bytes", "quarantined_bytes", "operations", "staging_fallbacks")
        return dict(zip(names, self._native.stats(), strict=True))

    def __enter__(self) -> "Relay":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    # The relay types of other libraries override these three.

    def _sources(self, tensor: Any) -> Any:
        return tensor

    def _describe(self, put: _native.Call) -> dict[str, Any]:
        return put.metadata()

    def _received(self, metadata: Metadata) -> Metadata:
        return metadata

    def _start_allocation(self, shape: Sequence[int], dtype: Any, timeout: float) -> _native.Call:
        listed = _arguments.items("shape", shape, "a list of sizes")
        sizes = [_arguments.whole("a size in shape", size, 0, 2**62) for size in listed]
        return self._native.allocate(
            _arguments.dtype(dtype), sizes, _arguments.amount("timeout", timeout)
        )
