import functools
import os
import time
import weakref
from collections.abc import Mapping, Sequence
from typing import Any

from towpath import _arguments, _loans, _native, _torch, _waiting
from towpath._errors import Error, InvalidArgument
from towpath.backends import _submit

Metadata = Mapping[str, Any]

# What all relays of this process have in flight. A put's token is its secret, so that a get can
# find its sources.
_calls: _waiting.HeldCalls = {}
os.register_at_fork(after_in_child=_calls.clear)


def _contains(given: Any, expected: Any) -> bool:
    """Equality that allows for added keys, and for lists that a serializer has made tuples."""
    if isinstance(expected, dict):
        return isinstance(given, Mapping) and all(
            _contains(given.get(key), value) for key, value in expected.items()
        )
    if isinstance(expected, list):
        return (
            isinstance(given, list | tuple)
            and len(given) == len(expected)
            and all(map(_contains, given, expected))
        )
    return type(given) is type(expected) and bool(given == expected)


def _request(request_id: object) -> bytes:
    if request_id is None:
        return b""
    return _arguments.raw("request_id", _arguments.label("request_id", request_id))


def _ranks(dst_rank: Any) -> list[int]:
    if isinstance(dst_rank, int) or not isinstance(dst_rank, Sequence):
        return [_arguments.whole("dst_rank", dst_rank)]
    named = _arguments.items("dst_rank", dst_rank, "a rank or a list of ranks")
    return [_arguments.whole("dst_rank", rank) for rank in named]


def _destinations(dest_tensor: Any, metadata: _native.Metadata) -> list[_native.Tensor]:
    views = _arguments.tensors(dest_tensor, writable=True, name="dest_tensor")
    if (put := _calls.get(metadata.secret)) and not put[0].reached(True):
        _native.check_apart(views, put[1])
    return views


def _timeout(seconds: float | None) -> float | None:
    return None if seconds is None else _arguments.amount("timeout", seconds)


def _limit(seconds: float | None) -> float:
    return float("inf") if seconds is None else _arguments.amount("timeout", seconds)


def _shut(native: _native.Relay, in_flight: _waiting.InFlight, owner: int) -> None:
    if os.getpid() == owner:
        native.close()
        in_flight.prune()
        _loans.release()


def _hold_storages(call: _native.Call, views: list[_native.Tensor]) -> object:
    for each in views:
        if each.storage is not None:
            return _torch.StorageHold(views, functools.partial(call.reached, True))
    return None


class Operation:
    """A put or a get in flight. It goes on whether or not anyone waits for it."""

    def __init__(self, relay: "Relay", call: _native.Call, *, is_put: bool) -> None:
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
        self._call.set_timeout(_limit(timeout))
        try:
            await _waiting.until(self._call)
        finally:
            self._relay._in_flight.prune()

    def wait(self, timeout: float | None = 30.0) -> None:
        """The blocking form of `wait_for_completion`."""
        self._call.set_timeout(_limit(timeout))
        try:
            _waiting.block(self._call)
        finally:
            self._relay._in_flight.prune()


class Relay:
    """Hands tensors to other stages. `create_relay` makes one.

    A tensor is anything with DLPack or the buffer protocol, and a list of them is one operation.
    """

    def __init__(self, native: _native.Relay, engine_id: str, device: str) -> None:
        self.engine_id = engine_id
        self.device = device
        self._native = native
        self._in_flight = _waiting.InFlight(_calls)
        # Also at exit, and before the tensors in flight are freed.
        self._finalizer = weakref.finalize(self, _shut, native, self._in_flight, os.getpid())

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
        views = self._sources(tensor)
        call = self._start_put(views, request_id, dst_rank, timeout, receivers, stage)
        await _waiting.until(call, ended=False)
        return Operation(self, call, is_put=True)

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
        views = self._sources(tensor)
        call = self._start_put(views, request_id, dst_rank, timeout, receivers, stage)
        _waiting.block(call, ended=False)
        return Operation(self, call, is_put=True)

    async def get_async(
        self,
        metadata: Metadata,
        dest_tensor: Any,
        request_id: str | None = None,
        timeout: float | None = None,
    ) -> Operation:
        """Starts to fill a tensor of the put's dtype and shape. Either may be flat instead."""
        return self._start_get(metadata, dest_tensor, request_id, timeout)

    def get(
        self,
        metadata: Metadata,
        dest_tensor: Any,
        request_id: str | None = None,
        timeout: float | None = 30.0,
    ) -> None:
        """Fills a tensor, and returns when it is full."""
        parsed = self._parse(metadata)
        views = _destinations(dest_tensor, parsed)
        request, seconds = _request(request_id), _limit(timeout)
        first_wait = _waiting.SLICE_SECONDS
        _waiting.block(
            _submit(lambda: self._native.get_now(parsed, views, request, seconds, first_wait))
        )

    async def borrow_async(
        self, metadata: Metadata, request_id: str | None = None, timeout: float | None = None
    ) -> list[Any]:
        """Read-only DLPack views of the sender's pool. The put completes when all are dropped.

        torch writes to them all the same, which changes only this borrower's copy of the page.
        """
        call = self._native.get(
            self._parse(metadata), None, _request(request_id), _timeout(timeout)
        )
        await _waiting.until(call)
        return call.take_tensors(False)

    def borrow(
        self, metadata: Metadata, request_id: str | None = None, timeout: float | None = None
    ) -> list[Any]:
        call = self._native.get(
            self._parse(metadata), None, _request(request_id), _timeout(timeout)
        )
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
        self._native.cleanup(_request(request_id))
        self._in_flight.prune()

    def close(self, timeout: float = 5.0) -> None:
        """Gives what is in flight `timeout` seconds to end, and aborts the rest."""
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
        transport, reasons = self._native.explain(self._parse(metadata))
        return {"transport": transport, "reasons": reasons}

    def stats(self) -> dict[str, int]:
        names = ("pool_bytes", "used_bytes", "quarantined_bytes", "operations", "staging_fallbacks")
        return dict(zip(names, self._native.stats(), strict=True))

    def __enter__(self) -> "Relay":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _sources(self, tensor: Any) -> list[_native.Tensor]:
        return _arguments.tensors(tensor, writable=False)

    def _describe(self, put: _native.Call) -> dict[str, Any]:
        return put.metadata()

    def _parse(self, metadata: Metadata) -> _native.Metadata:
        handle = metadata.get("towpath") if isinstance(metadata, Mapping) else None
        if not isinstance(handle, str):
            raise InvalidArgument("the metadata is malformed: it is not from a Towpath put")
        parsed = _native.parse_metadata(_arguments.raw("metadata", handle))
        # Receivers size their tensors by these fields, so they must not lie.
        if metadata != (expected := parsed.describe()) and not _contains(metadata, expected):
            raise InvalidArgument("the metadata is malformed: its fields were altered")
        return parsed

    def _start_put(
        self,
        views: list[_native.Tensor],
        request_id: object,
        dst_rank: Any,
        timeout: float | None,
        receivers: int,
        stage: bool,
    ) -> _native.Call:
        ranks = [] if dst_rank is None else _ranks(dst_rank)
        count = _arguments.whole("receivers", receivers, 1)
        if ranks and count not in (1, len(ranks)):
            _arguments.warn("receivers is ignored, since dst_rank names the receivers")
        stage = stage is not False and _arguments.flag("stage", stage)
        # Only a relay that has a GPU shares its memory.
        lends = self.device != "cpu" and not stage and any(each.on_gpu for each in views)
        claim = _loans.keep(views, self._in_flight) if lends else None
        call = _submit(
            lambda: self._native.put(
                views, _request(request_id), ranks, count, stage, _timeout(timeout), claim
            )
        )
        if stage:
            # The caller holds the views until it has ended.
            return call
        return self._in_flight.add(call, views, _hold_storages(call, views), call.secret())

    def _start_get(
        self, metadata: Metadata, destination: Any, request_id: object, timeout: float | None
    ) -> Operation:
        parsed = self._parse(metadata)
        views = _destinations(destination, parsed)
        call = _submit(
            lambda: self._native.get(parsed, views, _request(request_id), _timeout(timeout))
        )
        self._in_flight.add(call, views, _hold_storages(call, views))
        try:
            call.check()
        except InvalidArgument:
            raise
        except Error:
            # Not the caller's mistake, so it is reported by waiting, however soon it came.
            pass
        return Operation(self, call, is_put=False)

    def _start_allocation(self, shape: Sequence[int], dtype: Any, timeout: float) -> _native.Call:
        listed = _arguments.items("shape", shape, "a list of sizes")
        sizes = [_arguments.whole("a size in shape", size, 0, 2**62) for size in listed]
        return self._native.allocate(
            _arguments.dtype(dtype), sizes, _arguments.amount("timeout", timeout)
        )
