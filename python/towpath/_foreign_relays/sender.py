"""The puts of a relay, and the control connections of their receivers."""

import asyncio
import contextlib
from dataclasses import dataclass, field
from typing import Any

from towpath._errors import Cancelled, Error, InvalidArgument, PeerLost, StaleHandle
from towpath._foreign_relays import tensors, wire
from towpath._foreign_relays.job import Job
from towpath._foreign_relays.pool import Pool

MAX_RECEIVERS = 256
# Other jobs and deadlines get their turn after each of these.
_COPY_BYTES = 1 << 20
# For a connection to show that it knows a put.
_GRACE_SECONDS = 5.0


@dataclass(eq=False)
class Put:
    job: Job
    secret: str
    contents: str
    #: Those who have yet to claim it, or None if any may.
    ranks: set[int] | None
    unclaimed: int
    address: int = 0
    readers: set[tuple["_Receiver", int]] = field(default_factory=set)
    settled: asyncio.Event = field(default_factory=asyncio.Event)
    failure: Error | None = None

    def settle(self, failure: Error | None) -> None:
        """After each receiver's outcome. One that fails does not spoil it for the others."""
        self.failure = self.failure or failure
        if not self.unclaimed and not self.readers:
            self.settled.set()


@dataclass(eq=False)
class _Receiver:
    writer: asyncio.StreamWriter
    #: Known once it has claimed a put.
    rank: int | None = None
    reading: dict[int, Put] = field(default_factory=dict)

    def end_read(self, get: int, failure: Error | None) -> None:
        put = self.reading.pop(get)
        put.readers.remove((self, get))
        put.settle(failure)

    def refuse(self, get: int, error: Error) -> None:
        wire.send(self.writer, {"get": get, "code": error.code, "error": str(error)})


class Sender:
    def __init__(self, memory: Any, card: str) -> None:
        self.pool = Pool(len(memory))
        self._memory, self._card = memory, card
        self._puts: dict[str, Put] = {}
        self._receivers: set[_Receiver] = set()

    async def publish(self, put: Put, sources: list[tensors.Tensor]) -> None:
        """Empties `sources` once it has copied them."""
        size = tensors.size_of(sources)
        put.job.waiting_for = f"{size} bytes of the relay's pool"
        async with self.pool.lease(size) as start:
            await self._stage(sources, start)
            sources.clear()
            put.address = self._memory.ctypes.data + start
            put.job.waiting_for = "a receiver"
            self._puts[put.secret] = put
            try:
                put.job.admit()
                await put.settled.wait()
            except asyncio.CancelledError:
                if not put.settled.is_set():
                    raise
            finally:
                del self._puts[put.secret]
                for receiver, get in put.readers:
                    del receiver.reading[get]
                    receiver.refuse(get, StaleHandle("the put ended while it was being read"))
        if put.failure:
            raise put.failure

    async def _stage(self, sources: list[tensors.Tensor], start: int) -> None:
        for offset, _, pieces in tensors.batches(sources, _COPY_BYTES):
            if offset:
                await asyncio.sleep(0)
            for piece, place in tensors.packed(pieces, self._memory[start + offset :]):
                place[...] = piece

    async def serve(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        receiver = _Receiver(writer)
        self._receivers.add(receiver)
        try:
            # The relay cancels this when it closes.
            with contextlib.suppress(OSError, asyncio.CancelledError):
                wire.tune(writer)
                async with asyncio.timeout(_GRACE_SECONDS) as grace:
                    while len(self._receivers) <= MAX_RECEIVERS or receiver.rank is not None:
                        message = await wire.receive(reader)
                        if message is None or not self._answer(receiver, message):
                            break
                        if receiver.rank is not None:
                            grace.reschedule(None)
                        await writer.drain()
        finally:
            writer.transport.abort()
            self._receivers.remove(receiver)
            self._lose(receiver)

    def _lose(self, receiver: _Receiver) -> None:
        for get in list(receiver.reading):
            receiver.end_read(get, PeerLost("the receiver went away while it was reading the put"))
        rank = receiver.rank
        if rank is not None and all(other.rank != rank for other in self._receivers):
            for put in self._puts.values():
                if put.ranks and rank in put.ranks:
                    put.ranks.remove(rank)
                    put.unclaimed -= 1
                    put.settle(PeerLost(f"rank {rank}, which the put was for, went away"))

    def _answer(self, receiver: _Receiver, message: wire.Message) -> bool:
        """False if the message is malformed."""
        get = message["get"]
        match message:
            case {"do": "claim", "put": str(secret), "contents": str(contents), "rank": int(rank)}:
                if get in receiver.reading:
                    return False
                try:
                    self._claim(receiver, get, secret, contents, rank)
                except Error as error:
                    receiver.refuse(get, error)
            # Without a claim, it has been told already that the put has ended.
            case {"do": "finish"}:
                if get in receiver.reading and not receiver.reading[get].job.is_failing():
                    wire.send(receiver.writer, {"get": get})
                    receiver.end_read(get, None)
            case {"do": "abandon"}:
                if get in receiver.reading:
                    receiver.end_read(get, Cancelled("the receiver gave up before it had the data"))
            case _:
                return False
        return True

    def _claim(self, receiver: _Receiver, get: int, secret: str, contents: str, rank: int) -> None:
        put = self._puts.get(secret)
        if put is None:
            raise StaleHandle("the put has ended, or its sender has restarted")
        if contents != put.contents:
            raise InvalidArgument("the metadata is malformed: its fields were altered")
        if put.ranks is not None and rank not in put.ranks:
            raise InvalidArgument(f"the put is not for rank {rank}, or that rank has got it")
        if not put.unclaimed:
            raise StaleHandle("the put has had all of its receivers")
        put.unclaimed -= 1
        if put.ranks is not None:
            put.ranks.remove(rank)
        put.readers.add((receiver, get))
        receiver.reading[get] = put
        card = {"card": self._card} if receiver.rank is None else {}
        receiver.rank = rank
        wire.send(receiver.writer, {"get": get, "address": put.address, **card})
