import atexit
import copy
import secrets
import weakref
from collections.abc import Mapping, Sequence
from typing import Any, NoReturn

from towpath import _arguments
from towpath._errors import InvalidArgument, NoCapableBackend, Unsupported
from towpath._foreign_relays import tensors, wire
from towpath._foreign_relays.engine import Engine
from towpath._foreign_relays.job import Job
from towpath._foreign_relays.receiver import Offer
from towpath._foreign_relays.sender import Put
from towpath._foreign_relays.stage import Stage
from towpath._relay import Metadata, _limit, _request, _timeout

Ranks = int | Sequence[int] | None

_stages: weakref.WeakSet[Stage] = weakref.WeakSet()


@atexit.register
def _close_all() -> None:
    for stage in list(_stages):
        stage.close(wait=True)


def _described(tensor: object) -> dict[str, Any]:
    match tensor:
        case {"dtype": str(dtype), "shape": [*shape]} if all(type(n) is int for n in shape):
            return {"dtype": dtype, "shape": shape}
    raise InvalidArgument("the metadata is malformed: a tensor lacks its dtype or shape")


def _parse(kind: str, metadata: object) -> tuple[Offer, list[dict[str, Any]]]:
    match metadata:
        case {
            "relay": given,
            "version": wire.VERSION,
            "address": str(address),
            "put": str(secret),
            "transfer_info": {"size": int(size)},
            "tensors": [*listed],
        } if given == kind and len(secret) == 32:
            wire.split_address("the metadata's address", address)
            described = [_described(each) for each in listed]
            return Offer(address, secret, wire.digest(described, size)), described
    raise InvalidArgument(f"the metadata is malformed: it is not from a put of the type {kind}")


class ForeignOperation:
    """As `towpath.Operation`. A staged put has no job left to wait for."""

    def __init__(self, relay: "ForeignRelay", job: Job | None, metadata: dict[str, Any]) -> None:
        self._relay, self._job, self._metadata = relay, job, metadata

    @property
    def metadata(self) -> dict[str, Any]:
        return copy.deepcopy(self._metadata)

    def done(self) -> bool:
        return self._job is None or self._job.ended.done()

    def cancel(self) -> None:
        self._relay._stage.check_process()
        if self._job:
            self._job.cancel()

    async def wait_for_completion(self, timeout: float | None = 30.0) -> None:
        if job := self._limit(timeout):
            await job.until(job.ended)

    def wait(self, timeout: float | None = 30.0) -> None:
        if job := self._limit(timeout):
            job.block(job.ended)

    def _limit(self, timeout: float | None) -> Job | None:
        self._relay._stage.check_process()
        seconds = _limit(timeout)
        if self._job:
            self._job.limit(seconds)
        return self._job


class ForeignRelay:
    """As `towpath.Relay`, without `allocate` and `borrow`."""

    def __init__(self, kind: str, engine_type: type[Engine], options: Mapping[str, Any]) -> None:
        self.engine_id = str(options.get("engine_id", ""))
        self.device = str(options.get("device") or "cpu")
        if self.device.partition(":")[0] != "cpu":
            raise NoCapableBackend(
                f"the relay type {kind} takes only CPU memory, not {self.device}"
            )
        self._kind = kind
        self._world_size = _arguments.whole("world_size", options.get("world_size", 0))
        rank = self._rank("rank", options.get("rank", 0))
        self._stage = Stage(kind, engine_type, rank, options)
        self._pool = self._stage.sender.pool
        _stages.add(self._stage)
        weakref.finalize(self, self._stage.close, wait=False)

    async def put_async(
        self,
        tensor: Any,
        request_id: str | None = None,
        dst_rank: Ranks = None,
        timeout: float | None = None,
        *,
        receivers: int = 1,
        stage: bool = False,
    ) -> ForeignOperation:
        job, metadata = self._start_put(tensor, request_id, dst_rank, timeout, receivers)
        await job.until(job.admitted)
        return ForeignOperation(self, None if stage else job, metadata)

    def put(
        self,
        tensor: Any,
        request_id: str | None = None,
        dst_rank: Ranks = None,
        timeout: float | None = None,
        *,
        receivers: int = 1,
        stage: bool = False,
    ) -> ForeignOperation:
        job, metadata = self._start_put(tensor, request_id, dst_rank, timeout, receivers)
        job.block(job.admitted)
        return ForeignOperation(self, None if stage else job, metadata)

    async def get_async(
        self,
        metadata: Metadata,
        dest_tensor: Any,
        request_id: str | None = None,
        timeout: float | None = None,
    ) -> ForeignOperation:
        return self._start_get(metadata, dest_tensor, request_id, timeout)

    def get(
        self,
        metadata: Metadata,
        dest_tensor: Any,
        request_id: str | None = None,
        timeout: float | None = 30.0,
    ) -> None:
        _timeout(timeout)
        self._start_get(metadata, dest_tensor, request_id, None).wait(timeout)

    def allocate(self, *_: object, **__: object) -> NoReturn:
        raise Unsupported(f"the relay type {self._kind} has no allocate or borrow")

    borrow = allocate_async = borrow_async = allocate

    def cleanup(self, request_id: str) -> None:
        if request := _request(request_id):
            self._stage.abort(request)

    def close(self, timeout: float = 5.0) -> None:
        seconds = _arguments.amount("timeout", timeout)
        try:
            self._stage.drain(seconds)
        finally:
            self._stage.close(wait=True)

    def explain(self, metadata: Metadata) -> dict[str, Any]:
        _parse(self._kind, metadata)
        return {"transport": self._kind, "reasons": []}

    def stats(self) -> dict[str, int]:
        self._stage.check_process()
        reads = getattr(self._stage, "reads", None)
        return {
            "pool_bytes": self._pool.capacity,
            "used_bytes": self._pool.used,
            "quarantined_bytes": reads.quarantined if reads else 0,
            "operations": self._stage.operations,
        }

    def __enter__(self) -> "ForeignRelay":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _rank(self, name: str, value: object) -> int:
        return _arguments.whole(name, value, 0, (self._world_size or 2**31) - 1)

    def _start_put(
        self,
        tensor: Any,
        request_id: object,
        dst_rank: Ranks,
        timeout: float | None,
        receivers: int,
    ) -> tuple[Job, dict[str, Any]]:
        sources = tensors.views(tensor, writable=False)
        named = [] if dst_rank is None else dst_rank
        listed = named if isinstance(named, Sequence) else [named]
        ranks = {self._rank("dst_rank", each) for each in listed}
        if len(ranks) != len(listed):
            raise InvalidArgument(f"dst_rank must name each rank once, unlike {dst_rank!r}")
        any_receivers = _arguments.whole("receivers", receivers, 1)
        count = len(ranks) or any_receivers
        size, described = tensors.size_of(sources), tensors.describe(sources)
        if size > self._pool.capacity:
            raise InvalidArgument(
                f"a put of {size} bytes does not fit the relay's pool of {self._pool.capacity};"
                " raise credits or slot_size_mb"
            )
        job = Job(self._stage.loop, "put", _request(request_id), _timeout(timeout))
        put = Put(job, secrets.token_hex(16), wire.digest(described, size), ranks or None, count)
        self._stage.submit(job, lambda stage: stage.sender.publish(put, sources))
        return job, {
            "relay": self._kind,
            "version": wire.VERSION,
            "address": self._stage.address,
            "put": put.secret,
            "transfer_info": {"size": size},
            "tensors": described,
        }

    def _start_get(
        self, metadata: Metadata, destination: Any, request_id: object, timeout: float | None
    ) -> ForeignOperation:
        offer, described = _parse(self._kind, metadata)
        destinations = tensors.views(destination, writable=True)
        tensors.check_fit(described, destinations)
        job = Job(self._stage.loop, "get", _request(request_id), _timeout(timeout))
        self._stage.submit(job, lambda stage: stage.receiver.fetch(job, offer, destinations))
        return ForeignOperation(self, job, {})
