"""The gets of a relay, and its control connections to their senders."""

import asyncio
import functools
import itertools
from typing import Any, NamedTuple

from towpath._errors import PeerLost, Unreachable, from_code
from towpath._foreign_relays import tensors, wire
from towpath._foreign_relays.job import Job
from towpath._foreign_relays.reads import BUFFER_BYTES, Reads


class Offer(NamedTuple):
    """What a put's metadata says."""

    address: str
    secret: str
    contents: str


class _Link:
    """One connection for all gets from one sender."""

    def __init__(self) -> None:
        self.writer: asyncio.StreamWriter | None = None
        self.connected = asyncio.Event()
        self.card = ""
        self.gets: dict[int, tuple[Job, asyncio.Queue[wire.Message]]] = {}
        self.task: asyncio.Task[None] | None = None

    def send(self, message: wire.Message) -> None:
        if self.writer:
            wire.send(self.writer, message)


def _unpack(pieces: list[Any], buffer: Any) -> None:
    for piece, place in tensors.packed(pieces, buffer):
        piece[...] = place


class Receiver:
    def __init__(self, reads: Reads, rank: int) -> None:
        self._reads, self._rank = reads, rank
        self._links: dict[str, _Link] = {}
        self._numbers = itertools.count()

    async def fetch(self, job: Job, offer: Offer, destinations: list[tensors.Tensor]) -> None:
        job.waiting_for = f"the sender at {offer.address}"
        link = self._link_to(offer.address)
        get = next(self._numbers)
        answers: asyncio.Queue[wire.Message] = asyncio.Queue()
        link.gets[get] = job, answers
        try:
            await link.connected.wait()
            claim = {"put": offer.secret, "contents": offer.contents, "rank": self._rank}
            link.send({"get": get, "do": "claim", **claim})
            start = (await answers.get()).get("address")
            if type(start) is not int or not link.card:
                raise PeerLost(f"the sender at {offer.address} sent a malformed answer")
            for offset, size, pieces in tensors.batches(destinations, BUFFER_BYTES):
                unpack = functools.partial(_unpack, pieces)
                await self._reads.read(link.card, start + offset, size, unpack)
            link.send({"get": get, "do": "finish"})
            await answers.get()
        except BaseException:
            link.send({"get": get, "do": "abandon"})
            raise
        finally:
            del link.gets[get]
            # A sender keeps a connection only once it has claimed a put.
            if not link.gets and not link.card and link.task:
                self._drop(offer.address, link)
                link.task.cancel()

    def _link_to(self, address: str) -> _Link:
        if address not in self._links:
            link = self._links[address] = _Link()
            link.task = asyncio.create_task(self._listen(address, link))
        return self._links[address]

    def _drop(self, address: str, link: _Link) -> None:
        if self._links.get(address) is link:
            del self._links[address]

    async def _listen(self, address: str, link: _Link) -> None:
        error: PeerLost | Unreachable = PeerLost(f"the sender at {address} has closed or died")
        try:
            reader, link.writer = await asyncio.open_connection(
                *wire.split_address("the address", address), limit=wire.LONGEST_LINE
            )
            wire.tune(link.writer)
            link.connected.set()
            while message := await wire.receive(reader):
                self._deliver(link, message)
                # A get takes its last answer before it hears that the sender has closed.
                await asyncio.sleep(0)
        except (OSError, ValueError) as problem:
            error = Unreachable(f"cannot connect to the sender at {address}: {problem}")
        finally:
            self._drop(address, link)
            if link.writer:
                link.writer.transport.abort()
            for job, _ in link.gets.values():
                job.abort(error)
            if link.card:
                self._reads.forget(link.card)

    @staticmethod
    def _deliver(link: _Link, message: wire.Message) -> None:
        if isinstance(message.get("card"), str):
            link.card = message["card"]
        if message["get"] in link.gets:
            job, answers = link.gets[message["get"]]
            if "error" in message:
                job.abort(from_code(str(message.get("code")), str(message["error"])))
            else:
                answers.put_nowait(message)
