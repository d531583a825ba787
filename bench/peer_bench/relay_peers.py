"""The peers of the relay rows. NIXL and Mooncake get both sides' buffers registered beforehand."""

import asyncio
import collections
import itertools
from typing import Any

from peer_bench.measuring import require
from peer_bench.relay import Stages


class SglangOmni(Stages):
    package = "sglang-omni"

    def open(self, **options: Any) -> None:
        import torch
        from sglang_omni.relay.shm import ShmRelay

        self.relay = ShmRelay("stage", slot_size_mb=64, credits=max(4, self.window))
        self.tensors = list(torch.from_numpy(self.buffers))

    def send_all(self) -> None:
        self.loop.run_until_complete(self.send_all_async())

    def receive_all(self) -> None:
        self.loop.run_until_complete(self.receive_all_async())

    async def send_all_async(self) -> None:
        in_flight: collections.deque[Any] = collections.deque()
        for source in self.tensors:
            in_flight.append(put := await self.relay.put_async(source, request_id="request"))
            self.tell(put.metadata)
            if len(in_flight) == self.window:
                await self._finish(in_flight.popleft())
        for put in in_flight:
            await self._finish(put)

    async def _finish(self, put: Any) -> None:
        await self._hear()
        put.mark_receiver_done()
        await put.wait_for_completion()

    async def receive_all_async(self) -> None:
        for destination in self.tensors:
            get = await self.relay.get_async(await self._hear(), destination)
            await get.wait_for_completion()
            self.tell("done")

    async def _hear(self) -> Any:
        return await self.hear_async() if self.awaited else self.hear()


class OneSided(Stages):
    """Either the receiver reads, or with `push` it names a destination and the sender writes."""

    def meet(self, name: object, push: bool) -> Any:
        self.push = push
        self.addresses = [each.ctypes.data for each in self.buffers]
        self.tell(name)
        return self.hear()

    def move(self, local: int, remote: int) -> None:
        """Transfers a tensor, and lets the other side know."""
        raise NotImplementedError

    def await_move(self) -> None:
        raise NotImplementedError

    async def await_move_async(self) -> None:
        raise NotImplementedError

    def send_all(self) -> None:
        in_flight: collections.deque[int] = collections.deque()
        for source in self.addresses:
            in_flight.append(source)
            self.tell(source)
            if len(in_flight) == self.window:
                oldest = in_flight.popleft()
                self.move(oldest, self.hear()) if self.push else self.await_move()
        for oldest in in_flight:
            self.move(oldest, self.hear()) if self.push else self.await_move()

    def receive_all(self) -> None:
        for started, destination in enumerate(self.addresses, 1):
            source = self.hear()
            if not self.push:
                self.move(destination, source)
                continue
            self.tell(destination)
            if started >= self.window:
                self.await_move()
        for _ in range(self.window - 1 if self.push else 0):
            self.await_move()

    async def send_all_async(self) -> None:
        for source in self.addresses:
            self.tell(source)
            if self.push:
                self.move(source, await self.hear_async())
            else:
                await self.await_move_async()

    async def receive_all_async(self) -> None:
        for destination in self.addresses:
            source = await self.hear_async()
            if self.push:
                self.tell(destination)
                await self.await_move_async()
            else:
                self.move(destination, source)


class Nixl(OneSided):
    """Both sides poll, which is faster than its progress thread."""

    package = "nixl"

    def open(self, **options: Any) -> None:
        from nixl import nixl_agent, nixl_agent_config

        config = nixl_agent_config(enable_prog_thread=False, backends=[])
        self.agent = nixl_agent("sender" if self.sending else "receiver", config)
        # UCX passes over its shared memory queues while it must report failed peers.
        settings = {"ucx_error_handling_mode": "none"}
        self.pieces = options.get("threads", 1)
        if self.pieces > 1:
            settings |= {"num_threads": str(self.pieces), "split_batch_size": "1"}
        self.agent.create_backend("UCX", settings)
        self.agent.register_memory([(self.buffers.ctypes.data, self.buffers.nbytes, 0, "")], "DRAM")
        other = self.meet(self.agent.get_agent_metadata(), options.get("push", False))
        self.other = self.agent.add_remote_agent(other)
        self.notices = 0
        self.prepared: dict[tuple[int, int], Any] = {}

    def _describe(self, address: int) -> Any:
        edges = [self.size * index // self.pieces for index in range(self.pieces + 1)]
        pieces = [(address + a, b - a, 0) for a, b in itertools.pairwise(edges)]
        return self.agent.get_xfer_descs(pieces, "DRAM")

    def move(self, local: int, remote: int) -> None:
        handle = self.prepared.get((local, remote))
        if handle is None:
            handle = self.prepared[local, remote] = self.agent.initialize_xfer(
                "WRITE" if self.push else "READ",
                self._describe(local),
                self._describe(remote),
                self.other,
                b"done",
            )
        state = self.agent.transfer(handle, b"done")
        while state == "PROC":
            state = self.agent.check_xfer_state(handle)
        require(state == "DONE", "a transfer failed")

    def await_move(self) -> None:
        while not self.notices:
            if news := self.agent.get_new_notifs():
                self.notices = len(news.popitem()[1])
        self.notices -= 1

    async def await_move_async(self) -> None:
        while not self.agent.get_new_notifs():
            await asyncio.sleep(0)


class Mooncake(OneSided):
    package = "mooncake-transfer-engine-non-cuda"

    def open(self, **options: Any) -> None:
        from mooncake.engine import TransferEngine

        self.engine = engine = TransferEngine()
        require(engine.initialize("127.0.0.1", "P2PHANDSHAKE", "tcp", "") == 0, "it did not start")
        registered = engine.register_memory(self.buffers.ctypes.data, self.buffers.nbytes)
        require(registered == 0, "it did not register the buffers")
        self.other = self.meet(f"127.0.0.1:{engine.get_rpc_port()}", options.get("push", False))
        self.transfer = engine.transfer_sync_write if self.push else engine.transfer_sync_read

    def move(self, local: int, remote: int) -> None:
        require(self.transfer(self.other, local, remote, self.size) == 0, "a transfer failed")
        self.tell("done")

    def await_move(self) -> None:
        self.hear()

    async def await_move_async(self) -> None:
        await self.hear_async()
