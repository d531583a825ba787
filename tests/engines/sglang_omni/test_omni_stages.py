"""The relay between sglang-omni's real stages, as they are on PyPI: they acknowledge each put."""

import asyncio
import contextlib
import queue
import tempfile
import types

import pytest
import torch
from omni_cases import assert_is_chunk, chunk, is_idle, small_relay, until

pytest.importorskip(
    "sglang_omni.comm", reason="this sglang-omni is older than its acknowledgements"
)

from sglang_omni.pipeline.control_plane import ControlPlaneContext, StageControlPlane
from sglang_omni.pipeline.coordinator import Coordinator
from sglang_omni.pipeline.stage.runtime import Stage
from sglang_omni.pipeline.stage.stream_queue import StreamQueue
from sglang_omni.scheduling.message import OutgoingMessage


class Scheduler:
    """Stands for a model: the test takes from its inbox and fills its outbox."""

    def __init__(self):
        self.inbox, self.outbox = queue.Queue(), queue.Queue()
        self.start = self.stop = self.warm_up_serving_thread = self.abort = lambda *_: None

    async def take(self, kind):
        while (message := await asyncio.to_thread(self.inbox.get, timeout=15)).type != kind:
            pass
        return message.data

    def finish(self, payload, data):
        payload.data = data
        self.outbox.put(OutgoingMessage(payload.request_id, "result", payload))

    def stream(self, request, number):
        data, extras = chunk(number)
        self.outbox.put(OutgoingMessage(request, "stream", data, "b", extras))


@contextlib.asynccontextmanager
async def pipeline():
    with tempfile.TemporaryDirectory() as folder:
        at = {name: f"ipc://{folder}/{name}" for name in ("a", "b", "done", "abort")}
        coordinator = Coordinator(at["done"], at["abort"], "a", ["b"])
        stages, relays = {}, {}
        for name, following in [("a", "b"), ("b", None)]:
            coordinator.register_stage(name, at[name])
            control = StageControlPlane(name, at[name], at["done"], at["abort"])
            relays[name] = small_relay(name)
            options = {
                "scheduler": Scheduler(),
                "relay": relays[name],
                "is_terminal": not following,
            }
            # With no GPU, sglang-omni streams large chunks only to stages that it takes for remote.
            options["remote_stage_names"] = {"a", "b"} - {name}
            stages[name] = Stage(
                name, "single", lambda *_, to=following: to, None, at, control, **options
            )
        stages["b"].stream_queue = StreamQueue()
        stages["b"].can_accept_stream_before_payload = True
        await coordinator.start()
        listening = asyncio.create_task(coordinator.run_completion_loop())
        running = [asyncio.create_task(stage.run()) for stage in stages.values()]
        try:
            a, b = (stage.scheduler for stage in stages.values())
            yield types.SimpleNamespace(coordinator=coordinator, stages=stages, a=a, b=b)
            await until(lambda: not stages["a"].comm.pending)
            await until(lambda: all(map(is_idle, relays.values())))
            assert not any(task.done() for task in running)
        finally:
            await coordinator.shutdown_stages()
            await asyncio.gather(*running)
            listening.cancel()
            await coordinator.stop()
            ControlPlaneContext.close()


async def pass_through(run, request, data):
    result = asyncio.create_task(run.coordinator.submit(request, "prompt"))
    run.a.finish(await run.a.take("new_request"), data)
    payload = await run.b.take("new_request")
    arrived = payload.data
    run.b.finish(payload, "done")
    assert await result == "done"
    return arrived


def test_payloads_of_any_size_arrive():
    async def scenario():
        async with pipeline() as run:
            for count in (0, 1, 10_000, 3_000_000):
                sent = {"ids": torch.arange(3, dtype=torch.int8), "x": torch.randn(count)}
                arrived = await pass_through(run, f"r{count}", dict(sent))
                assert all(torch.equal(arrived[name], sent[name]) for name in sent)
            assert await pass_through(run, "text", {"text": "größe"}) == {"text": "größe"}

    asyncio.run(scenario())


def test_chunks_of_three_tensors_pass_two_credits_in_order():
    async def scenario():
        async with pipeline() as run:
            await run.coordinator.submit_request("r1", "prompt")
            await run.a.take("new_request")
            for number in range(100):
                run.a.stream("r1", number)
            for number in range(100):
                assert_is_chunk(await run.b.take("stream_chunk"), number)

    asyncio.run(scenario())


@pytest.mark.parametrize("first", ["a", "b"])
def test_an_abort_frees_its_chunks_and_the_stages_go_on(first):
    async def scenario():
        async with pipeline() as run:
            sender, receiver = run.stages["a"], run.stages["b"]
            held = []
            receiver.schedule_receive_task = held.append
            await run.coordinator.submit_request("r1", "prompt")
            await run.a.take("new_request")
            for number in range(5):
                run.a.stream("r1", number)
            await until(lambda: len(held) == 5)
            run.stages[first].on_abort("r1")
            del receiver.schedule_receive_task
            for message in held:
                receiver.schedule_receive_task(message)
            await until(lambda: not sender.comm.pending)
            assert await pass_through(run, "r2", {"text": "next"}) == {"text": "next"}

    asyncio.run(scenario())


def test_the_cleanup_after_a_receive_spares_the_requests_own_put():
    async def scenario():
        async with pipeline() as run:
            sender, receiver = run.stages["a"], run.stages["b"]
            held = []
            receiver.schedule_receive_task = held.append
            await run.coordinator.submit_request("r1", "prompt")
            payload = await run.a.take("new_request")
            run.a.stream("r1", 7)
            await until(lambda: held)
            payload.data = {"reply": torch.ones(4)}
            await receiver.send_to_stage("r1", "a", payload)
            assert torch.equal((await run.a.take("new_request")).data["reply"], torch.ones(4))
            assert sender.comm.pending
            del receiver.schedule_receive_task
            receiver.schedule_receive_task(held[0])
            assert_is_chunk(await run.b.take("stream_chunk"), 7)

    asyncio.run(scenario())
