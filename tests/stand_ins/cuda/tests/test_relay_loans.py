"""What a relay does with a GPU's memory between real processes, on the stand-in."""

import contextlib
import ctypes
import multiprocessing
import os
import sys
import types

import numpy as np
import pytest
import towpath
from processes import wait_until

if os.environ.get("TOWPATH_TEST_GPU") != "stand-in":
    pytest.skip("ctest runs these, with the stand-in's folder", allow_module_level=True)

from cuda_tensors import Tensor, count, driver, make

OUT_OF_MEMORY, PEER_ACCESS_UNSUPPORTED = 2, 217


def numbers(first):
    return np.arange(first, first + 100_000, dtype=np.uint32)


def open_relay():
    return towpath.create_relay("cuda", device="cuda:0", slot_size_mb=1)


class FreedTensor(Tensor):
    """It goes back to the driver with its last DLPack user, as after `empty_cache`."""

    live = {}  # noqa: RUF012

    def __init__(self, array):
        super().__init__(array)
        self.managed.deleter = ctypes.cast(free_tensor, ctypes.c_void_p)
        self.live[ctypes.addressof(self.managed)] = self


@ctypes.CFUNCTYPE(None, ctypes.c_void_p)
def free_tensor(managed):
    # The stand-in reports a misuse if another process has it open.
    driver.cuCtxPushCurrent_v2(make("cuDevicePrimaryCtxRetain", 0))
    driver.cuMemFree_v2(FreedTensor.live[managed].start)
    del FreedTensor.live[managed]


def receive(pipe):
    with open_relay() as relay:
        got = Tensor(numbers(0))
        while True:
            metadata, failure = pipe.recv()
            driver.cuStandInFail(b"cuIpcOpenMemHandle", failure, 1 if failure else 0)
            relay.get(metadata, got)
            pipe.send((got.read()[0], relay.explain(metadata)["reasons"]))


@pytest.fixture
def receiver(capfd):
    context = multiprocessing.get_context("spawn")
    ours, theirs = context.Pipe()
    process = context.Process(target=receive, args=(theirs,))
    process.start()
    theirs.close()

    def give(relay, first, failure=0, waits=True):
        put = relay.put(FreedTensor(numbers(first)))
        ours.send((put.metadata, failure))
        got, reasons = ours.recv()
        if waits:
            put.wait()
        assert got == first
        return "".join(reasons)

    def kill():
        process.kill()
        process.join()

    yield types.SimpleNamespace(give=give, kill=kill)
    kill()
    assert "CUDA misuse" not in capfd.readouterr().err


def test_a_dropped_tensor_is_freed_once_its_receiver_has_closed_it_or_died(receiver):
    with open_relay() as relay:
        # No call on the relay is needed for that, and the next tensor may get the same address.
        for first, ending in enumerate([lambda: None, receiver.kill], 1):
            frees = count("cuMemFree")
            assert receiver.give(relay, first, waits=False) == ""
            ending()
            wait_until(lambda: not FreedTensor.live)
            assert count("cuMemFree") == frees + 1


def test_closing_a_relay_frees_what_it_has_kept(receiver):
    with open_relay() as relay:
        for first in range(30):
            receiver.give(relay, first)
    assert not FreedTensor.live


def test_only_a_lasting_failure_to_open_makes_staging_permanent(receiver):
    with open_relay() as relay:
        assert "cannot open the sender's memory" in receiver.give(relay, 1, OUT_OF_MEMORY)
        assert receiver.give(relay, 2) == ""
        assert "cannot open" in receiver.give(relay, 3, PEER_ACCESS_UNSUPPORTED)
        assert "cannot open" in receiver.give(relay, 4)
        assert relay.stats()["staging_fallbacks"] == 3


@pytest.mark.parametrize("library", ["torch", "cupy"])
def test_a_capturing_stream_is_refused_before_the_export(library, monkeypatch):
    class Capturing(Tensor):
        def __dlpack__(self, **_):
            pytest.fail("the export has forked the capture")

    cuda = types.SimpleNamespace(
        device=lambda _: contextlib.nullcontext(),
        is_current_stream_capturing=lambda: True,
        get_current_stream=lambda: types.SimpleNamespace(is_capturing=lambda: True),
    )
    module = types.SimpleNamespace(Tensor=Capturing, ndarray=Capturing, cuda=cuda)
    monkeypatch.setitem(sys.modules, library, module)
    with pytest.raises(towpath.InvalidArgument, match="capturing a CUDA graph"):
        towpath._gpu.export(Capturing(numbers(1)))
