"""KV pages from a prefill stage to a decode stage, through sglang-omni's real stages."""

import asyncio
import contextlib
import gc
import queue
import random
import tempfile
import types

import pytest
import torch
import towpath
from omni_cases import is_idle, small_relay, until

pytest.importorskip("sglang_omni.comm", reason="this sglang-omni transfers no KV pages")

from sglang_omni.comm.data_ref import TransportKind
from sglang_omni.comm.kv_transfer import KVBufferRegion, KVPageDestination, KVPageTransfer, KVPool
from sglang_omni.pipeline.control_plane import ControlPlaneContext, StageControlPlane
from sglang_omni.pipeline.coordinator import Coordinator
from sglang_omni.pipeline.stage.runtime import Stage
from sglang_omni.platforms import current_platform
from sglang_omni.scheduling.message import OutgoingMessage
from torch.multiprocessing.reductions import StorageWeakRef
from towpath._omni_pages import PoolPages

PAGES = 4096
_storages = []


def make_pool(name, widths=(256, 128, 256, 128)):
    with torch.inference_mode():
        tensors = [torch.randn(PAGES, width, dtype=torch.bfloat16) for width in widths]
    buffers = [KVBufferRegion(str(n), each, each[0].nbytes) for n, each in enumerate(tensors)]
    return KVPool(name, "test", 1, tuple(buffers))


def contents(pool):
    return torch.cat([each.tensor for each in pool.buffers], dim=1)


class Scheduler:
    """Stands for a model and its page allocator, and records what becomes of each request."""

    def __init__(self, pool):
        self.inbox, self.outbox = queue.Queue(), queue.Queue()
        self.start = self.stop = self.warm_up_serving_thread = self.abort = lambda *_: None
        self.pool, self.free = pool, random.Random(1).sample(range(PAGES), PAGES)
        self.reserved, self.outcomes, self.released = {}, {}, []
        receiver = types.SimpleNamespace(
            reserve=self.reserve,
            commit=lambda request, *_: self.outcomes.update({request.request_id: "committed"}),
            abort=lambda request, *_: self.outcomes.update({request.request_id: "aborted"}),
        )
        self.kv_registrations = [(pool, receiver)]

    def reserve(self, request):
        pages = [self.free.pop() for _ in request.source_page_indices]
        self.reserved[request.request_id] = pages
        return KVPageDestination(self.pool.pool_id, tuple(pages))


class Run:
    def __init__(self, coordinator, stages, relays):
        self.coordinator, self.stages, self.relays = coordinator, stages, relays
        self.a, self.b = (stage.scheduler for stage in stages.values())

    async def send(self, request, pages):
        await self.coordinator.submit_request(request, "prompt")
        await asyncio.to_thread(self.a.inbox.get, timeout=15)
        lease = types.SimpleNamespace(release=lambda: self.a.released.append(request))
        transfer = KVPageTransfer(request, f"{request}:kv", "a", "b", tuple(pages), "b", {}, lease)
        self.a.outbox.put(OutgoingMessage(request, "kv_transfer", transfer))

    async def outcome(self, request):
        await until(lambda: request in self.a.released and request in self.b.outcomes)
        return self.b.outcomes[request]

    async def assert_arrives(self, request, pages):
        assert await self.outcome(request) == "committed"
        arrived = contents(self.b.pool)[self.b.reserved[request]]
        assert torch.equal(arrived, contents(self.a.pool)[list(pages)])

    def hold_reads(self):
        """The receiver then reads nothing until the event is set."""
        comm, go = self.stages["b"].comm, asyncio.Event()
        receive = comm.receive_rank_kv

        async def receive_later(message):
            await go.wait()
            await receive(message)

        comm.receive_rank_kv = receive_later
        return go

    def puts(self):
        return self.relays["a"].health()["operations"]


@pytest.fixture(autouse=True)
def as_on_gpus(monkeypatch):
    """sglang-omni sends pages only where it would use CUDA IPC, whatever the relay."""
    monkeypatch.setattr(
        type(current_platform), "get_intra_node_transport", lambda _: TransportKind.CUDA_IPC
    )
    # A dropped put must end at once, and not at the next collection.
    gc.disable()
    yield
    gc.enable()


@contextlib.asynccontextmanager
async def pipeline(**shape):
    with tempfile.TemporaryDirectory() as folder:
        at = {name: f"ipc://{folder}/{name}" for name in ("a", "b", "done", "abort")}
        coordinator = Coordinator(at["done"], at["abort"], "a", ["b"])
        stages, relays = {}, {name: small_relay(name) for name in "ab"}
        for name, relay in relays.items():
            coordinator.register_stage(name, at[name])
            stages[name] = Stage(
                name,
                "single",
                lambda *_: None,
                None,
                at,
                StageControlPlane(name, at[name], at["done"], at["abort"]),
                rank_endpoints={each: (f"{at[each]}-rank",) for each in "ab"},
                scheduler=Scheduler(make_pool(name, **shape)),
                relay=relay,
                gpu_stage_names={"a", "b"},
            )
            stages[name].comm.router.gpu_id = 0
        await coordinator.start()
        listening = asyncio.create_task(coordinator.run_completion_loop())
        running = [asyncio.create_task(stage.run()) for stage in stages.values()]
        try:
            run = Run(coordinator, stages, relays)
            yield run
            await until(lambda: all(map(is_idle, relays.values())))
            for stage in stages.values():
                comm = stage.comm
                assert not (comm.pending or comm.inbound_kv or comm.retained_pending_kv_transfers)
            assert not packed_copies()
            assert len(set(run.a.released)) == len(run.a.released)
            assert not any(task.done() for task in running)
        finally:
            await coordinator.shutdown_stages()
            await asyncio.gather(*running)
            listening.cancel()
            await coordinator.stop()
            ControlPlaneContext.close()


@pytest.fixture(autouse=True)
def watch_packed_copies(monkeypatch):
    empty = PoolPages.empty

    def watched(pages):
        packed = empty(pages)
        _storages.append(StorageWeakRef(packed.untyped_storage()))
        return packed

    _storages.clear()
    monkeypatch.setattr(PoolPages, "empty", watched)


def packed_copies():
    return sum(not each.expired() for each in _storages)


# 3,000 pages are more than the relay's pool, and more pieces than one put takes.
@pytest.mark.parametrize("count", [1, 100, 3000])
@pytest.mark.parametrize("shape", [{}, {"widths": (3, 512)}], ids=str)
def test_scattered_pages_arrive_and_no_others_change(count, shape):
    async def scenario():
        async with pipeline(**shape) as run:
            expected, pages = contents(run.b.pool), random.Random(2).sample(range(PAGES), count)
            await run.send("r1", pages)
            assert await run.outcome("r1") == "committed"
            expected[run.b.reserved["r1"]] = contents(run.a.pool)[pages]
            assert torch.equal(contents(run.b.pool), expected)

    asyncio.run(scenario())


def test_transfers_wait_for_credit_without_a_copy_each():
    async def scenario():
        async with pipeline() as run:
            go = run.hold_reads()
            requests = {f"r{n}": range(n, n + 600) for n in range(6)}
            for request, pages in requests.items():
                await run.send(request, pages)
            await until(lambda: len(run.b.reserved) == 6 and run.puts() == 3)
            await asyncio.sleep(0.1)
            # Two fit the pool, and the third is first in line.
            assert packed_copies() == 3
            go.set()
            for request, pages in requests.items():
                await run.assert_arrives(request, pages)

    asyncio.run(scenario())


@pytest.mark.parametrize("aborting", ["a", "b", "ab"])
def test_an_abort_before_the_read_frees_everything(aborting):
    async def scenario():
        async with pipeline() as run:
            go = run.hold_reads()
            await run.send("r1", range(500))
            await until(lambda: run.stages["a"].comm.pending)
            for name in aborting:
                run.stages[name].on_abort("r1")
            go.set()
            assert await run.outcome("r1") == ("aborted" if "b" in aborting else "committed")
            await run.send("r2", range(7, 1000))
            await run.assert_arrives("r2", range(7, 1000))

    asyncio.run(scenario())


def test_an_abort_during_the_read_frees_everything():
    async def scenario():
        async with pipeline() as run:
            get = run.relays["b"].get_kv_pages

            async def get_and_abort(*arguments, **named):
                started = await get(*arguments, **named)
                for stage in run.stages.values():
                    stage.on_abort("r1")
                return started

            run.relays["b"].get_kv_pages = get_and_abort
            await run.send("r1", range(1000))
            assert await run.outcome("r1") == "aborted"

    asyncio.run(scenario())


def test_a_put_that_was_aborted_while_it_waited_for_credit_ends_at_once():
    async def scenario():
        async with pipeline() as run:
            go = run.hold_reads()
            await run.send("r1", range(1000))
            await run.send("r2", range(1000))
            await until(lambda: run.puts() == 2)
            assert await run.coordinator.abort("r2")
            await until(lambda: all("r2" in stage.aborted for stage in run.stages.values()))
            go.set()
            await run.assert_arrives("r1", range(1000))
            assert await run.outcome("r2") == "aborted"

    asyncio.run(scenario())


def test_a_sender_that_is_gone_leaves_the_receivers_pages_alone():
    async def scenario():
        async with pipeline() as run:
            go, before = run.hold_reads(), contents(run.b.pool)
            await run.send("r1", range(500))
            await until(lambda: run.stages["a"].comm.pending)
            run.relays.pop("a").close()
            go.set()
            assert await run.outcome("r1") == "aborted"
            assert torch.equal(contents(run.b.pool), before)

    asyncio.run(scenario())


def test_mistakes_are_refused_by_name(cleanup):
    async def scenario(a, b):
        a.register_kv_pool(make_pool("a"))
        b.register_kv_pool(make_pool("b", widths=(8,)))
        good = {"source_pool_id": "a", "source_page_indices": (1, 2)}
        good["destination_ref"] = b.prepare_kv_destination("b")
        for mistake, named in [
            ({"source_pool_id": "c"}, "'c' is not registered"),
            ({"source_page_indices": ()}, "one or more pages"),
            ({"source_page_indices": (-1,)}, "from 0 to 4095"),
            ({"source_page_indices": (PAGES,)}, "from 0 to 4095"),
            ({"source_page_indices": (1.5,)}, "source_page_indices must be an integer"),
            ({"destination_ref": 5}, "destination_ref must be"),
            ({"destination_ref": {"cuda_ipc_kv_destination": {}}}, "another relay"),
        ]:
            with pytest.raises(towpath.InvalidArgument, match=named):
                await a.put_kv_pages(**good | mistake)
        assert is_idle(a)
        put = await a.put_kv_pages(**good)
        pages = {"source_page_indices": (1, 2), "destination_page_indices": (3, 4)}
        with pytest.raises(towpath.InvalidArgument, match=r"3072 bytes .* have 32"):
            await b.get_kv_pages(put.metadata, destination_pool_id="b", request_id="r1", **pages)
        pages["destination_page_indices"] = (3, 3)
        with pytest.raises(towpath.InvalidArgument, match="a page twice"):
            await a.get_kv_pages(put.metadata, destination_pool_id="a", request_id="r1", **pages)
        with pytest.raises(towpath.InvalidArgument, match="tensor must be"):
            await a.put_async(5)

    relays = [cleanup.enter_context(contextlib.closing(small_relay(name))) for name in "ab"]
    asyncio.run(scenario(*relays))
