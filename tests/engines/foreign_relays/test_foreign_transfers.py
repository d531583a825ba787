import asyncio
import json
import os
import pickle
import random
import subprocess
import time

import ml_dtypes
import msgpack
import numpy as np
import pytest
import torch
import towpath
from foreign_stage import BYTES, WORDS, counting, start
from towpath import backends


def test_it_is_listed_as_available_and_auto_does_not_take_it(kind):
    listed = {each.name: each for each in backends.list_backends("relay")}
    assert listed[kind].available
    for name in ("auto", ""):
        with towpath.create_relay(name, credits=1, slot_size_mb=1) as relay:
            assert type(relay) is towpath.Relay


def test_metadata_survives_each_serializer_on_its_way_to_another_process(here, there):
    relay, receiver = here(rdma_device="ignored", nccl_group=7), there()
    source = np.random.default_rng(1).random((1500, 1000))
    for carry in (
        lambda metadata: json.loads(json.dumps(metadata)),
        lambda metadata: msgpack.unpackb(msgpack.packb(metadata), use_list=False),
        lambda metadata: pickle.loads(pickle.dumps(metadata)),
    ):
        put = relay.put(source)
        assert put.metadata["transfer_info"]["size"] == source.nbytes
        assert np.array_equal(receiver("get", carry(put.metadata))[0], source)
        put.wait()
        assert relay.stats()["used_bytes"] == 0


def test_a_tensor_crosses_between_two_machines(there, other_machines):
    first, second = other_machines
    sender = there(prefix=first.prefix, listen="0.0.0.0:0", advertise=first.host)
    receiver = there(prefix=second.prefix, listen=f"{second.host}:0")
    (arrived,) = receiver("get", sender("put", 1_000_001))
    sender("wait")
    assert np.array_equal(arrived, counting(1_000_001))


def strided(rng, shape, dtype):
    """A view of that shape, with its axes permuted, stepped and reversed at random."""
    order = rng.sample(range(len(shape)), len(shape))
    steps = [rng.choice([1, 1, 2, -1]) for _ in shape]
    base = np.zeros(
        [shape[axis] * abs(step) for axis, step in zip(order, steps, strict=True)], dtype
    )
    return base[(*(slice(None, None, step) for step in steps), ...)].transpose(np.argsort(order))


def test_any_strides_on_either_side_give_the_right_elements(here):
    sender, receiver = here(slot_size_mb=64), here()
    rng, values = random.Random(1), np.random.default_rng(1)
    large = [(3, 700, 900), (2, 1_500_001), (1, 1, 1_200_000)]
    for case in range(60):
        shapes = [[rng.randrange(7) for _ in range(rng.randrange(5))] for _ in range(case % 4)]
        shapes += large[case : case + 1]
        dtypes = [rng.choice(["u1", "f2", "i4", "f8", "c16", ml_dtypes.bfloat16]) for _ in shapes]
        sources = [strided(rng, *each) for each in zip(shapes, dtypes, strict=True)]
        destinations = [strided(rng, *each) for each in zip(shapes, dtypes, strict=True)]
        for source in sources:
            source[...] = values.integers(1, 200, source.shape)
        put = sender.put([*sources, BYTES])
        receiver.get(put.metadata, [*destinations, bytearray(BYTES)])
        put.wait()
        assert all(map(np.array_equal, sources, destinations)), case


def test_a_long_list_arrives_whole_however_its_tensors_fall_on_the_reads(here):
    sender, receiver, values = here(slot_size_mb=64), here(), np.random.default_rng(3)
    for most in (300, 20_000):
        sources = [
            values.integers(1, 200, values.integers(most)).astype(dtype)
            for dtype in ["u1", "c16", "f2"] * 100
        ]
        for staged in (False, True):
            into = list(map(np.zeros_like, sources))
            receiver.get(sender.put(sources, stage=staged).metadata, into)
            assert all(map(np.array_equal, sources, into))


def test_a_pooled_tensor_takes_no_more_of_the_pool_and_cannot_be_borrowed(here, kind):
    sender, receiver = here(), here()
    source = np.from_dlpack(sender.allocate([1 << 20], np.uint64))
    source[...] = counting(1 << 20)
    put = sender.put(source)
    assert sender.stats()["used_bytes"] == source.nbytes
    with pytest.raises(towpath.Unsupported):
        receiver.borrow(put.metadata)
    assert receiver.explain(put.metadata) == {"transport": kind, "reasons": []}
    receiver.get(put.metadata, into := np.zeros_like(source))
    put.wait()
    assert np.array_equal(into, source)


def test_torch_tensors_and_buffers_are_tensors_too(here):
    relay = here()
    sources = [
        torch.randn(30, 50, requires_grad=True).bfloat16().T,
        torch.randn(4, 6).to(torch.float8_e4m3fn)[:, ::2],
        torch.tensor(True),
        torch.empty(0, 3),
        torch.arange(6).reshape(2, 3),
        b"bytes" * 10_000,
    ]
    into = [torch.zeros(each.shape, dtype=each.dtype) for each in sources[:4]]
    into += [np.zeros(6, np.int64), bytearray(50_000)]
    relay.get(relay.put(sources).metadata, into)
    assert all(torch.equal(a.float(), b.float()) for a, b in zip(sources, into[:4], strict=False))
    assert into[4].tolist() == list(range(6)) and into[5] == sources[5]


def test_a_wrong_destination_or_wrong_metadata_is_refused_and_the_put_lives_on(here):
    relay = here()
    put = relay.put(np.ones((2, 3), np.float32))
    into = np.zeros((2, 3), np.float32)
    for wrong in (
        np.zeros(5, "f4"),
        np.zeros((3, 2), "f4"),
        into.view("i4"),
        [into, into],
        b"x",
        3,
    ):
        with pytest.raises(towpath.InvalidArgument):
            relay.get(put.metadata, wrong)
    for key in put.metadata:
        for value in (None, "x", [{}], {"size": 1}):
            with pytest.raises(towpath.InvalidArgument, match="metadata"):
                relay.get(put.metadata | {key: value}, into)
    longer = {"tensors": [{"dtype": "float32", "shape": [7]}], "transfer_info": {"size": 28}}
    with pytest.raises(towpath.InvalidArgument, match="altered"):
        relay.get(put.metadata | longer, np.zeros(7, np.float32))
    relay.get(put.metadata, into)
    put.wait()
    assert into.all()
    with pytest.raises(towpath.StaleHandle):
        relay.get(put.metadata, into)


@pytest.mark.parametrize(
    ("options", "error", "words"),
    [
        ({"credits": 0}, towpath.InvalidArgument, "credits"),
        ({"slot_size_mb": 0}, towpath.InvalidArgument, "slot_size_mb"),
        ({"credits": 1 << 20}, towpath.Error, "16 TiB"),
        ({"listen": "nowhere"}, towpath.InvalidArgument, "HOST:PORT"),
        ({"listen": "0.0.0.0:0"}, towpath.InvalidArgument, "advertise"),
        ({"rank": 2, "world_size": 2}, towpath.InvalidArgument, "rank"),
        ({"device": "cuda:0"}, towpath.NoCapableBackend, "CPU memory"),
    ],
)
def test_bad_options_are_named(here, options, error, words):
    with pytest.raises(error, match=words):
        here(**options)


def test_nixl_reports_a_backend_that_is_unknown_or_does_not_start():
    with pytest.raises(towpath.Error, match="did not start"):
        towpath.create_relay("nixl", nixl_backend_params={"device_list": "absent"})
    with pytest.raises(towpath.InvalidArgument, match="UCX"):
        towpath.create_relay("nixl", nixl_backend="pigeon")


@pytest.mark.parametrize("kind", ["nixl"])
def test_nixl_listens_on_loopback_alone_by_default(there, other_machines):
    prefix = other_machines[0].prefix
    there(prefix=prefix)
    listed = subprocess.check_output([*prefix, "ss", "-Hltn"], text=True).splitlines()
    assert {line.split()[3].rpartition(":")[0] for line in listed} == {"127.0.0.1"}


def test_an_idle_relay_does_not_spin(here):
    with here() as relay:
        relay.get(relay.put(BYTES).metadata, bytearray(BYTES))
        before = time.process_time()
        time.sleep(0.5)
        assert time.process_time() - before < 0.1


def test_credits_are_bytes_and_waiters_are_served_in_order(here):
    relay = here(credits=2, slot_size_mb=0.5)
    with pytest.raises(towpath.InvalidArgument, match=r"1048577 bytes .* 1048576"):
        relay.put(bytes(2**20 + 1))

    async def run():
        small = [await relay.put_async(b"x", "small") for _ in range(10)]
        assert relay.stats()["used_bytes"] == 2560
        whole = asyncio.create_task(relay.put_async(bytes(2**20)))
        behind = asyncio.create_task(relay.put_async(b"y"))
        await asyncio.sleep(0.05)
        assert not whole.done() and not behind.done()
        with pytest.raises(TimeoutError, match="pool"):
            await relay.put_async(b"z", timeout=0.05)
        relay.cleanup("small")
        assert all(each.done() for each in small)
        get = await relay.get_async((await whole).metadata, bytearray(2**20))
        await get.wait_for_completion()
        await behind
        assert relay.stats()["used_bytes"] == 256

    asyncio.run(run())


def test_puts_of_any_size_and_order_never_share_bytes_or_lose_any(here):
    relay, rng, live = here(slot_size_mb=1), random.Random(2), []
    for _ in range(300):
        while live and (len(live) == 8 or rng.random() < 0.3):
            put, source = live.pop(rng.randrange(len(live)))
            relay.get(put.metadata, into := bytearray(len(source)))
            put.wait()
            assert into == source
        source = rng.randbytes(rng.randrange(1 << rng.randrange(10, 17)))
        live.append((relay.put(source, "live"), source))
    relay.cleanup("live")
    relay.put(bytes(2**20), timeout=5)


def test_a_staged_put_has_ended_and_keeps_the_old_bytes(here):
    relay, source, into = here(), bytearray(b"old"), bytearray(3)
    put = relay.put(source, stage=True)
    assert put.done()
    source[:] = b"changed"
    relay.get(put.metadata, into)
    assert into == b"old"


def test_a_put_waits_for_each_of_its_ranks_or_receivers(here):
    sender, stages = here(), [here(rank=rank) for rank in range(3)]
    for options in ({"dst_rank": [1, 2]}, {"receivers": 2}):
        put = sender.put(b"ab", **options)
        if "dst_rank" in options:
            with pytest.raises(towpath.InvalidArgument, match="rank 0"):
                stages[0].get(put.metadata, bytearray(2))
        for stage in stages[1:]:
            assert not put.done()
            stage.get(put.metadata, into := bytearray(2))
            assert into == b"ab"
        put.wait()


def test_many_transfers_at_once_reuse_connections_and_leave_nothing(here, there):
    relay, sender = here(), there(slot_size_mb=32)

    def transfer(count):
        into = np.zeros((count, WORDS), np.uint64)
        offers = [sender("put", WORDS) for _ in into]
        for get in [start(relay.get_async(*pair)) for pair in zip(offers, into, strict=True)]:
            get.wait()
            sender("wait")
        assert (into == counting(WORDS)).all()
        return len(os.listdir("/proc/self/fd"))

    def closed_connections():
        return subprocess.check_output(["ss", "-Htn", "state", "time-wait"]).count(b"\n")

    descriptors, closed = transfer(100), closed_connections()
    assert transfer(500) <= descriptors + 4
    assert closed_connections() <= closed + 4
    assert relay.stats()["operations"] == 0
