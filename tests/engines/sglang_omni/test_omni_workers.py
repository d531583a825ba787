"""The relay between sglang-omni's older stages, whose workers wait for each put themselves."""

import asyncio
import contextlib
import tempfile
import types

import pytest
import torch
from omni_cases import assert_is_chunk, chunk, is_idle, small_relay, until

pytest.importorskip(
    "sglang_omni.pipeline.worker", reason="no release of sglang-omni on PyPI has its Worker"
)

import towpath.sglang_omni
from sglang_omni.executors.interface import Executor
from sglang_omni.pipeline import Coordinator, Stage, Worker
from sglang_omni.pipeline.control_plane import ControlPlaneContext
from sglang_omni.pipeline.stage.stream_queue import StreamQueue
from sglang_omni.relay.base import RELAY_REGISTRY


class Model(Executor):
    """The test takes its requests and gives its results."""

    def __init__(self):
        self.requests, self.results = asyncio.Queue(), asyncio.Queue()

    async def add_request(self, payload):
        self.requests.put_nowait(payload)

    async def get_result(self):
        return await self.results.get()

    async def abort(self, request_id):
        pass

    async def take(self):
        return await asyncio.wait_for(self.requests.get(), 15)

    def finish(self, payload, data):
        payload.data = data
        self.results.put_nowait(payload)


@contextlib.asynccontextmanager
async def pipeline(configured=False):
    with tempfile.TemporaryDirectory() as folder:
        at = {name: f"ipc://{folder}/{name}" for name in ("a", "b", "done", "abort")}
        coordinator, stages = Coordinator(at["done"], at["abort"], "a"), []
        for name, following in [("a", "b"), ("b", None)]:
            coordinator.register_stage(name, at[name])
            config = {"relay_config": {"relay_type": "shm", "slot_size_mb": 1}}
            relay = config if configured else {"relay": small_relay(name)}
            stage = Stage(
                name, lambda *_, to=following: to, at[name], at["done"], at["abort"], at, **relay
            )
            stage.add_worker(Worker(Model()))
            stages.append(stage)
        a, b = stages
        b._stream_queue = StreamQueue()
        await coordinator.start()
        running = [asyncio.create_task(each) for each in (a.run(), b.run())]
        running.append(asyncio.create_task(coordinator.run_completion_loop()))
        try:
            yield types.SimpleNamespace(coordinator=coordinator, a=a, b=b)
            await until(lambda: is_idle(a.relay) and is_idle(b.relay))
        finally:
            for task in running:
                task.cancel()
            await asyncio.gather(*running, return_exceptions=True)
            await coordinator.stop()
            ControlPlaneContext.close()


def model(stage):
    return stage.workers[0].executor


def stream(run, request, number):
    data, extras = chunk(number)
    run.a.workers[0]._enqueue_stream(request, data, "b", extras)


async def received_chunks(run, request, count):
    await until(lambda: len(run.b._pending_stream_data.get(request, [])) == count)
    return run.b._pending_stream_data[request]


def test_one_line_puts_the_relay_into_configured_stages(monkeypatch):
    async def scenario():
        async with pipeline(configured=True) as run:
            assert run.a.health()["relay"]["pool_bytes"] == 2 << 20
            for count in (0, 1, 10_000, 3_000_000):
                result = asyncio.create_task(run.coordinator.submit(f"r{count}", "prompt"))
                sent = torch.randn(count)
                model(run.a).finish(await model(run.a).take(), {"x": sent, "y": torch.ones(1)})
                payload = await model(run.b).take()
                assert torch.equal(payload.data["x"], sent)
                model(run.b).finish(payload, "done")
                assert await result == "done"

    monkeypatch.setitem(RELAY_REGISTRY, "shm", None)
    towpath.sglang_omni.install()
    asyncio.run(scenario())


def test_chunks_of_three_tensors_pass_two_credits_in_order():
    async def scenario():
        async with pipeline() as run:
            for number in range(100):
                stream(run, "r1", number)
            for number, item in enumerate(await received_chunks(run, "r1", 100)):
                assert_is_chunk(item, number)

    asyncio.run(scenario())


def test_an_abort_frees_the_chunks_that_the_receiver_drops():
    async def scenario():
        async with pipeline() as run:
            run.b._on_abort("r1")
            for number in range(5):
                stream(run, "r1", number)
            stream(run, "r10", 9)
            await until(lambda: run.a.relay.health()["operations"] == 3)
            run.a._on_abort("r1")
            assert_is_chunk((await received_chunks(run, "r10", 1))[0], 9)

    asyncio.run(scenario())


def test_an_abort_frees_the_payload_that_the_receiver_drops():
    async def scenario():
        async with pipeline() as run:
            run.b._on_abort("r1")
            await run.coordinator._submit_request("r1", "prompt")
            model(run.a).finish(await model(run.a).take(), {"x": torch.ones(100_000)})
            await until(lambda: not is_idle(run.a.relay))
            assert await run.coordinator.abort("r1")

    asyncio.run(scenario())


@pytest.mark.parametrize("direction", ["receive", "send"])
def test_the_cleanup_after_a_transfer_spares_the_requests_other_puts(direction):
    async def scenario():
        async with pipeline() as run:
            held = []

            async def hold(message):
                held.append(message)

            run.b._handle_stream_chunk = hold
            await run.coordinator._submit_request("r1", "prompt")
            payload = await model(run.a).take()
            stream(run, "r1", 7)
            await until(lambda: held)
            sender, receiver = (run.b, run.a) if direction == "receive" else (run.a, run.b)
            assert await sender.workers[0]._send_to_next("r1", receiver.name, payload)
            await model(receiver).take()
            del run.b._handle_stream_chunk
            run.b._stream_queue.open("r1")
            run.b._route_stream_item = lambda _, item: held.append(item)
            await run.b._handle_stream_chunk(held[0])
            assert_is_chunk(held[1], 7)

    asyncio.run(scenario())
