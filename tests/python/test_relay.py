import asyncio
import gc
import json
import os
import pickle
import signal
import socket
import subprocess
import sys
import threading
import weakref

import ml_dtypes
import msgpack
import numpy as np
import pytest
import towpath
from processes import ROOT, free_port, wait_until

MIB = 1 << 20


@pytest.fixture(params=["shm", "tcp"])
def stages(request):
    made = [
        towpath.create_relay(request.param, credits=2, slot_size_mb=2, rank=rank, world_size=2)
        for rank in (0, 1)
    ]
    yield made
    for each in made:
        each.close(timeout=0)


def hand_over(stages, source, destination, carry=lambda metadata: metadata):
    async def run():
        put = await stages[0].put_async(source, request_id="größe\ud800", dst_rank=1, timeout=30.0)
        get = await stages[1].get_async(carry(put.metadata), destination, request_id="r")
        await asyncio.gather(get.wait_for_completion(), put.wait_for_completion())

    asyncio.run(run())
    return destination


@pytest.mark.parametrize(
    "carry",
    [
        lambda metadata: json.loads(json.dumps(metadata)),
        lambda metadata: msgpack.unpackb(msgpack.packb(metadata), use_list=False),
        lambda metadata: {**pickle.loads(pickle.dumps(metadata)), "added": 1},
    ],
)
def test_metadata_survives_every_carrier(stages, carry):
    source = np.arange(MIB // 2, dtype=np.float32).reshape(512, -1)
    assert np.array_equal(hand_over(stages, source, np.zeros_like(source), carry), source)


@pytest.mark.parametrize(
    "dtype",
    [np.bool_, np.int64, np.float16, np.complex64, ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn],
)
def test_any_dtype_and_strides_arrive(stages, dtype):
    source = (np.arange(120_000) % 13).astype(dtype).reshape(300, 400)[::-1, 1::2].T
    source.flags.writeable = False
    destination = np.zeros((200, 600), dtype)
    hand_over(stages, source, destination[:, ::2])
    assert np.array_equal(destination[:, ::2], source)
    assert not destination[:, 1::2].any()


def test_buffers_scalars_empty_tensors_and_lists_arrive(stages):
    got = [bytearray(5), np.zeros((), np.int32), np.zeros((0, 3))]
    hand_over(stages, [b"hello", np.array(7, np.int32), np.zeros((0, 3))], got)
    assert (got[0], got[1]) == (b"hello", 7)


def test_bad_arguments_are_value_errors_and_the_put_survives(stages):
    sender, receiver = stages
    put = sender.put(np.ones(8, np.float32))
    good = np.zeros(8, np.float32)
    frozen = np.broadcast_to(good, (8,))
    for destination in (
        np.zeros(7, np.float32),
        np.zeros(8, np.int32),
        frozen,
        "text",
        None,
        [good, good],
    ):
        with pytest.raises(towpath.InvalidArgument):
            receiver.get(put.metadata, destination)
    altered = [{**put.metadata, key: "1"} for key in put.metadata]
    for metadata in (*altered, {**put.metadata, "transfer_info": {"size": 64}}, {}, None):
        with pytest.raises(ValueError, match="metadata is malformed"):
            receiver.get(metadata, good)
    for options in (
        {"dst_rank": 2},
        {"dst_rank": -1},
        {"timeout": float("nan")},
        {"timeout": "1"},
        {"receivers": 0},
    ):
        with pytest.raises(towpath.InvalidArgument):
            sender.put(good, **options)
    receiver.get(put.metadata, good)
    assert good.all()
    with pytest.raises(towpath.StaleHandle):
        receiver.get(put.metadata, good)


def test_deadlines_raise_as_timeout_errors_and_free_the_credit(stages):
    sender = stages[0]
    first = sender.put(np.zeros(3 * MIB, np.uint8))
    with pytest.raises(TimeoutError, match="pool"):
        asyncio.run(sender.put_async(np.zeros(3 * MIB, np.uint8), timeout=0.02))
    with pytest.raises(towpath.Error) as raised:
        first.wait(timeout=0.02)
    assert isinstance(raised.value, TimeoutError)
    with pytest.raises(TimeoutError, match="200 ms"):
        sender.put(b"x", timeout=0.2).wait(timeout=3600)
    assert sender.stats()["used_bytes"] == 0


def test_a_put_keeps_its_tensor_alive_until_it_ends_and_no_longer(stages):
    sender, receiver = stages
    source = np.full(MIB, 7, np.uint8)
    alive = weakref.ref(source)
    metadata = sender.put(source, "r").metadata
    del source
    gc.collect()
    got = np.zeros(MIB, np.uint8)
    receiver.get(metadata, got)
    assert (got == 7).all()
    sender.cleanup("r")
    assert alive() is None


def test_a_cancelled_task_ends_its_operation(stages):
    async def run():
        put = await stages[0].put_async(np.zeros(MIB, np.uint8))
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(put.wait_for_completion(), 0.02)
        return put.done()

    assert asyncio.run(run())


def test_waiting_releases_the_gil_and_close_drains(stages):
    sender, receiver = stages
    put = sender.put(np.ones(MIB, np.uint8))
    got = np.zeros(MIB, np.uint8)
    later = threading.Timer(0.1, receiver.get, (put.metadata, got))
    later.start()
    sender.close(timeout=30)
    later.join()
    put.wait()
    assert got.all()
    with pytest.raises(towpath.Cancelled, match="closed"):
        sender.put(b"late")


def test_ctrl_c_interrupts_a_wait(stages):
    put = stages[0].put(b"nobody comes")
    threading.Timer(0.1, os.kill, (os.getpid(), signal.SIGINT)).start()
    with pytest.raises(KeyboardInterrupt):
        put.wait(timeout=3600)
    assert put.done()


def test_pooled_tensors_are_lent_without_a_copy():
    with (
        towpath.create_relay(slot_size_mb=1) as sender,
        towpath.create_relay(slot_size_mb=1) as receiver,
    ):
        source = np.from_dlpack(sender.allocate((256, 256), np.float32))
        put = sender.put(source)
        view = np.from_dlpack(receiver.borrow(put.metadata)[0])
        source[3, 4] = 5
        assert view[3, 4] == 5 and not view.flags.writeable and not put.done()
        assert receiver.explain(put.metadata)["transport"] == "shm"
        del view, source
        put.wait()
        wait_until(lambda: sender.stats()["used_bytes"] == 0)


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_child_makes_its_own_relay_and_cannot_use_ours(stages):
    source = np.ones(3 * MIB, np.uint8)
    hand_over(stages, source, np.zeros_like(source))
    put = stages[0].put(source)
    metadata = put.metadata
    child = os.fork()
    if child == 0:
        try:
            for use in (lambda: stages[1].get(metadata, source), put.wait, stages[0].stats):
                with pytest.raises(towpath.Error, match="fork"):
                    use()
            stages[0].close()
            got = np.zeros_like(source)
            towpath.create_relay("auto", slot_size_mb=1).get(metadata, got)
            os._exit(0 if got.all() else 1)
        finally:
            os._exit(2)
    assert os.waitpid(child, 0)[1] == 0
    put.wait()


def test_a_program_exits_cleanly_with_operations_in_flight():
    program = """
import os, sys, towpath
relay = towpath.create_relay(slot_size_mb=1)
put, pooled = relay.put(bytes(99999)), relay.allocate([8], "uint8")
cache = towpath.KVCache(None, model="m", layers=1, kv_heads=1, head_size=1, memory="1MiB")
sys.exit(0 if os.fork() == 0 else os.wait()[1])
"""
    # From 3.12 on, Python warns of any fork beside threads.
    command = [sys.executable, "-Wignore::DeprecationWarning", "-c", program]
    done = subprocess.run(command, capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")


def test_own_types_get_the_options_that_they_take():
    @towpath.register_relay("pigeon")
    class Pigeon:
        def __init__(self, engine_id, loft="roof"):
            self.told = (engine_id, loft)

    options = {"engine_id": "e", "loft": "barn", "slot_size_mb": 1, "rdma_device": "mlx5_9"}
    assert towpath.create_relay("pigeon", **options).told == ("e", "barn")
    assert towpath.create_relay("shm", **options).stats()["pool_bytes"] == 4 * MIB
    with pytest.raises(ValueError, match=r"known: auto, cuda, shm, rdma, nccl, tcp, .*pigeon"):
        towpath.create_relay("owl")
    with pytest.raises(towpath.NoCapableBackend, match="cuda"):
        towpath.create_relay("shm", device="cuda:0")
    with pytest.raises(towpath.InvalidArgument, match="credits"):
        towpath.create_relay("shm", credits=-1)


def test_the_registry_can_be_read_and_steered():
    backends = towpath.backends
    assert [each.name for each in backends.list_backends("transport")] == [
        "cuda",
        "shm",
        "rdma",
        "nccl",
        "tcp",
    ]
    assert backends.constraints("copy", "portable", "copy")["tensors"]["tensor"]["devices"] == [
        "cpu"
    ]
    with backends.use("copy", "portable"):
        assert backends.select("copy", "copy", tensor=np.zeros(1)) == "portable"
    with pytest.raises(towpath.Unsupported):
        backends.select("copy", "fly")
    backends.disable("transport", "shm")
    try:
        relay = towpath.create_relay("auto", slot_size_mb=1)
    finally:
        backends.enable("transport", "shm")
    put = relay.put(b"x")
    relay.get(put.metadata, bytearray(1))
    assert "shm: disabled" in relay.explain(put.metadata)["reasons"][0]
    with backends.use("copy", "absent"), pytest.raises(towpath.NotFound):
        relay.put(b"x")


def test_the_example_runs():
    output = subprocess.check_output([sys.executable, ROOT / "examples/relay_stages.py"], text=True)
    assert output == "sum of the features: 1.048576e+06\ntokens reused: 32\n"


def test_a_relay_serves_its_data_on_the_port_that_it_is_given():
    port = free_port()
    with (
        towpath.create_relay("tcp", data_port=port) as sender,
        towpath.create_relay("tcp") as other,
    ):
        socket.create_connection(("127.0.0.1", port)).close()
        put, got = sender.put(b"bytes"), bytearray(5)
        other.get(put.metadata, got)
        assert got == b"bytes"
        with pytest.raises(towpath.Error, match=f"cannot listen on 127.0.0.1:{port}"):
            towpath.create_relay("tcp", data_port=port)
    with pytest.raises(towpath.InvalidArgument, match="at most 65533"):
        towpath.create_relay("tcp", data_port=65535)
