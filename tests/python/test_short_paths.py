"""The bindings take plain arguments themselves, and must treat them as Python's converters do."""

import array
import asyncio
import collections
import copy
import ctypes
import inspect
import os
import signal
import sys
import threading
import weakref

import numpy as np
import pytest
import towpath
from processes import wait_until


@pytest.fixture
def relay():
    made = towpath.create_relay("shm", slot_size_mb=4)
    yield made
    made.close(timeout=0)


def python_calls(work):
    """The package's Python functions that `work` runs, once it has run before."""
    work()
    names = []

    def note(frame, event, _):
        if event == "call" and frame.f_globals["__name__"].startswith("towpath."):
            names.append(frame.f_code.co_name)

    sys.setprofile(note)
    try:
        work()
    finally:
        sys.setprofile(None)
    # A wait runs this when it takes long.
    return {name for name in names if name != "checkpoint"}


class Unusual(np.ndarray):
    """The bindings leave a subclass to Python."""


def test_a_plain_exchange_runs_no_converter(relay):
    def exchange(source):
        put = relay.put(source, "r", 0, 5)
        relay.get(put.metadata, np.zeros(4), "r", 5.0)
        put.wait()

    plain = python_calls(lambda: exchange(np.ones(4)))
    hooks = {"_sources", "_describe", "_received"}
    assert plain == {"put", "metadata", "get", "wait", "__init__"} | hooks
    assert "unusual_tensor" in python_calls(lambda: exchange(np.ones(4).view(Unusual)))


@pytest.mark.parametrize("letter", "?bBhHiIlLqQefdFD")
def test_both_paths_see_an_array_alike(relay, letter):
    whole = np.arange(60).astype(letter).reshape(3, 4, 5)
    for source in (whole, whole.T, whole[::-1, 1:2, ::2], whole[:0], whole[1, 2, 3, ...]):
        puts = [relay.put(source.view(kind)) for kind in (Unusual, np.ndarray, np.ndarray)]
        for put in puts:
            assert put.metadata["tensors"] == [
                {"dtype": whole.dtype.name, "shape": [*source.shape]}
            ]
            relay.get(put.metadata, got := np.zeros_like(source))
            assert np.array_equal(got, source)


def test_a_buffer_cannot_be_resized_or_released_under_a_put(relay):
    data, numbers = bytearray(b"abc"), array.array("i", [1, 2])
    with memoryview(numbers) as view:
        put = relay.put([data, view])
    for each in (data, numbers):
        with pytest.raises(BufferError):
            each.append(0)
    relay.get(put.metadata, got := [bytearray(3), np.zeros(2, "i4")])
    put.wait()
    data.append(0)
    numbers.append(0)
    assert (got[0], got[1].tolist()) == (b"abc", [1, 2])


def test_metadata_is_fresh_and_no_field_may_differ(relay):
    put = relay.put([np.ones((1, 2), "u1"), b"x"])
    good, got = put.metadata, [np.zeros((1, 2), "u1"), bytearray(1)]
    assert list(good) == ["towpath", "address", "transfer_info", "tensors"]
    version, _, digits = good["towpath"].partition(":")
    for alter in (
        lambda fields: fields["tensors"][0]["shape"].reverse(),
        lambda fields: fields["tensors"][0]["shape"].append(1),
        lambda fields: fields["tensors"][1].update(dtype="int8"),
        lambda fields: fields["tensors"][1].pop("shape"),
        lambda fields: fields["tensors"].pop(),
        lambda fields: fields["transfer_info"].update(size=3 + 2**64),
        lambda fields: fields.update(transfer_info=None),
        lambda fields: fields.update(address="\ud800"),
        lambda fields: fields.update(towpath=f"{version}:{digits.upper()}"),
        lambda fields: fields.update(towpath="\ud800"),
    ):
        alter(fields := put.metadata)
        with pytest.raises(towpath.InvalidArgument, match="malformed"):
            relay.get(fields, got)
        assert put.metadata == good
    relay.get(collections.OrderedDict(copy.deepcopy(good)), got)
    assert got[1] == b"x"


def test_ended_puts_are_dropped_among_many_that_go_on(relay):
    for _ in range(200):
        relay.put(b"nobody comes")
    sources = [np.full(8, number) for number in range(50)]
    alive = [weakref.ref(each) for each in sources]
    described = [relay.put(each).metadata for each in sources]
    del sources
    for number, metadata in enumerate(described):
        relay.get(metadata, got := np.zeros(8, int))
        assert (got == number).all()

    def all_are_dropped():
        for _ in range(20):
            relay.get(relay.put(b"x").metadata, bytearray(1))
        return not any(each() is not None for each in alive)

    wait_until(all_are_dropped)


def test_dropping_a_tensor_may_use_the_relay(relay):
    dropped = []
    for _ in range(20):
        source = np.ones(4)
        weakref.finalize(source, lambda: dropped.append(relay.cleanup("r") or relay.put(b"x")))
        relay.put(source, "r")
    del source
    relay.cleanup("r")
    assert len(dropped) == 20


def test_an_exception_from_another_thread_ends_a_wait(relay):
    put = relay.put(b"nobody comes")
    target = ctypes.c_ulong(threading.get_ident()), ctypes.py_object(LookupError)
    threading.Timer(0.05, ctypes.pythonapi.PyThreadState_SetAsyncExc, target).start()
    with pytest.raises(LookupError):
        put.wait(timeout=3600)
    assert put.done()


def test_a_receiver_on_the_senders_loop_is_served(relay):
    assert inspect.iscoroutinefunction(relay.put_async)

    async def send(queue):
        for number in range(100):
            put = await asyncio.create_task(relay.put_async(np.array([number])))
            queue.put_nowait(put.metadata)
            await put.wait_for_completion()

    async def receive(queue, got):
        for row in got:
            get = await asyncio.wait_for(relay.get_async(await queue.get(), row), 30)
            await get.wait_for_completion()

    async def run():
        queue, got = asyncio.Queue(), np.zeros((100, 1), int)
        await asyncio.gather(send(queue), receive(queue, got))
        return got.ravel().tolist()

    assert asyncio.run(run()) == list(range(100))


def test_a_task_whose_waits_end_at_once_lets_others_run(relay):
    async def run():
        put, others = await relay.put_async(b"x", stage=True), []
        asyncio.get_running_loop().call_soon(others.append, "ran")
        for _ in range(40):
            await put.wait_for_completion()
        return list(others)

    assert asyncio.run(run()) == ["ran"]


MODEL = {"model": "m", "layers": 2, "kv_heads": 2, "head_size": 4, "dtype": "float32"}
TOKENS = [*range(31), 2**32 - 1]


@pytest.fixture
def cache():
    with towpath.KVCache(None, memory="1MiB", **MODEL) as made:
        yield made


def test_every_form_of_tokens_and_scope_has_the_same_keys(cache):
    class Text(str):
        pass

    kv = np.ones((2, 2, 2, 32, 4), "f4")
    assert cache.store(iter(TOKENS), kv, salt=Text("é"), extra=["lora"]) == 32
    for tokens in (
        TOKENS,
        tuple(TOKENS),
        [np.int64(each) for each in TOKENS],
        array.array("I", TOKENS),
        np.array(TOKENS, "u4"),
        np.array(TOKENS[::-1]).repeat(2)[::-2],
    ):
        assert cache.lookup(tokens, salt="é", extra="lora") == 32
        assert asyncio.run(cache.lookup_async(tokens, salt="é".encode(), extra=("lora",))) == 32
    assert cache.lookup(np.arange(32, dtype="i4"), salt="é", extra="lora") == 16
    assert cache.lookup(TOKENS, salt="é", extra="") == cache.lookup(TOKENS, extra="lora") == 0
    for bad in (-1, 2**32):
        for tokens in ([bad], np.array([bad])):
            with pytest.raises(towpath.InvalidArgument, match="tokens must be"):
                cache.lookup(tokens)


@pytest.mark.parametrize(
    "arrange", [lambda kv: kv, list, iter, lambda kv: [tuple(each) for each in kv]]
)
def test_every_form_of_kv_has_the_same_layers(cache, arrange):
    stored = np.arange(1024, dtype="f4").reshape(2, 2, 2, 32, 4)
    assert cache.store(TOKENS, stored.view(Unusual)) == 32
    for load in (cache.load, lambda *given: asyncio.run(cache.load_async(*given))):
        got = np.zeros((32, 4, 2, 2, 2), "f4").transpose(4, 3, 2, 0, 1)[::-1]
        assert load(TOKENS, arrange(got)) == 32
        assert np.array_equal(got, stored)
    got.flags.writeable = False
    with pytest.raises(towpath.InvalidArgument, match="kv: the destination is read-only"):
        cache.load(TOKENS, arrange(got))


def test_plain_kv_calls_run_no_converter():
    pool = {"num_blocks": 2, "layout": "kv_page_head_token", "memory": "1MiB"}
    pages, kv = np.ones((2, 2, 2, 2, 16, 4), "f4"), np.ones((2, 2, 2, 32, 4), "f4")
    with towpath.KVWorker(None, list(pages), **pool, **MODEL) as worker:

        def use():
            worker.store(TOKENS, kv)
            assert worker.lookup(TOKENS) == worker.load(TOKENS, kv) == 32
            worker.transfer("device", None, keys=["a", b"b"], src_blocks=[0, 1]).wait()
            assert worker.lookup_keys([b"a", "b"]) == 2

        public = {"store", "lookup", "load", "transfer", "wait", "lookup_keys"}
        assert python_calls(use) == public | {"__init__", "__len__"}


@pytest.mark.parametrize("end", ["close", "interrupt"])
def test_a_blocking_kv_call_ends_on_close_and_on_ctrl_c(start_node, cleanup, end):
    node = start_node()
    cache = cleanup.enter_context(towpath.KVCache(node.address, **MODEL))
    node.freeze()
    cleanup.callback(node.thaw)
    if end == "close":
        action, error = cache.close, towpath.Cancelled
    else:
        action, error = lambda: os.kill(os.getpid(), signal.SIGINT), KeyboardInterrupt
    threading.Timer(0.1, action).start()
    with pytest.raises(error):
        cache.load(TOKENS, np.ones((2, 2, 2, 32, 4), "f4"), timeout=3600)
