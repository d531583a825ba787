"""PyTorch's allocators and graphs under relays, between real processes.

`scripts/test gpu` runs these. A process takes seconds to start PyTorch, so most share one peer.
"""

import gc
import multiprocessing
import os
import signal
import time
from unittest import mock

import pytest
import towpath
from processes import state_of, wait_until

torch = pytest.importorskip("torch")
pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no GPU")

MIB = 1 << 20
POOL = {"credits": 1, "slot_size_mb": 64}
# The first is staged in several pieces, and the second cannot be staged.
MEDIUM, LARGE = 44 * MIB, 200 * MIB
# A sender recalls its memory 2 s after the last get.
RECALL_SECONDS = 3


def numbers(size, first):
    return torch.arange(first, first + size // 4, dtype=torch.int32, device="cuda")


def zeros(size):
    return torch.zeros(size // 4, dtype=torch.int32, device="cuda")


def open_relay(name):
    return towpath.create_relay(name, device="cuda", **POOL)


def receive(relay, metadata, size, first):
    """Whether it got the right numbers, and the reasons against a better way."""
    got = zeros(size)
    relay.get(metadata, got)
    return torch.equal(got, numbers(size, first)), relay.explain(metadata)["reasons"]


def serve(pipe):
    relays, puts = {}, []
    while True:
        verb, name, *arguments = pipe.recv()
        if name not in relays:
            relays[name] = open_relay(name)
        if verb == "put":
            puts.append(relays[name].put(numbers(*arguments)))
            pipe.send(puts[-1].metadata)
        else:
            pipe.send(receive(relays[name], *arguments))


class Peer:
    """The other stage. It has a relay of each type that it is asked to use."""

    def __init__(self, **variables):
        context = multiprocessing.get_context("spawn")
        self._pipe, theirs = context.Pipe()
        self._process = context.Process(target=serve, args=(theirs,))
        # PyTorch may read its allocator's settings as early as its import.
        with mock.patch.dict(os.environ, variables):
            self._process.start()
        theirs.close()

    def __call__(self, *order):
        self._pipe.send(order)
        return self._pipe.recv()

    def freeze(self):
        os.kill(self._process.pid, signal.SIGSTOP)
        wait_until(lambda: state_of(self._process.pid) == "T")

    def thaw(self):
        os.kill(self._process.pid, signal.SIGCONT)

    def kill(self):
        self._process.kill()
        self._process.join()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.kill()


@pytest.fixture(scope="module")
def credentials(tmp_path_factory):
    return str(tmp_path_factory.mktemp("relays") / "credentials")


@pytest.fixture(autouse=True)
def shared_credentials(private_home, credentials, monkeypatch):
    monkeypatch.setenv("TOWPATH_CREDENTIALS", credentials)


@pytest.fixture(scope="module")
def peer(credentials):
    with Peer(TOWPATH_CREDENTIALS=credentials) as made:
        yield made


def holds_a_large_tensor():
    """Whether there is that much which PyTorch cannot give back to the driver."""
    gc.collect()
    torch.cuda.empty_cache()
    return torch.cuda.memory_reserved() >= LARGE


def give_away(relay, peer, first):
    put = relay.put(numbers(LARGE, first))
    assert peer("get", "cuda", put.metadata, LARGE, first) == (True, [])
    put.wait()


def test_a_tensor_larger_than_the_pool_is_read_in_place(peer):
    with open_relay("cuda") as relay:
        assert receive(relay, peer("put", "cuda", LARGE, 1), LARGE, 1) == (True, [])
        for pinned in (True, False):
            got = torch.zeros(LARGE // 4, dtype=torch.int32, pin_memory=pinned)
            relay.get(peer("put", "cuda", LARGE, 2), got)
            assert torch.equal(got, numbers(LARGE, 2).cpu())


@pytest.mark.parametrize("name", ["shm", "tcp"])
def test_staging_carries_what_fits_the_pool_and_refuses_the_rest_by_name(peer, name):
    with open_relay(name) as relay:
        # The pools are pinned by the later rounds.
        for first in range(4):
            got = zeros(MEDIUM).view(1024, -1).t()
            relay.get(peer("put", name, MEDIUM, first), got)
            assert torch.equal(got.flatten(), numbers(MEDIUM, first))
        with pytest.raises(towpath.Error, match="does not fit the relay's pool"):
            relay.get(peer("put", name, LARGE, 1), zeros(LARGE))


def test_expandable_segments_are_staged_with_the_reason():
    settings = {"PYTORCH_CUDA_ALLOC_CONF": "expandable_segments:True"}
    with Peer(**settings) as sender, open_relay("cuda") as relay:
        # The tensor spans several of the allocator's mappings, which have 20 MiB each.
        right, reasons = receive(relay, sender("put", "cuda", MEDIUM, 1), MEDIUM, 1)
        assert right and "expandable_segments" in reasons[-1]
        with pytest.raises(towpath.Error, match="expandable_segments"):
            relay.get(sender("put", "cuda", LARGE, 1), zeros(LARGE))


def test_a_call_during_a_capture_is_refused_and_leaves_the_graph_whole():
    tensor, graph = zeros(MIB), torch.cuda.CUDAGraph()
    with open_relay("cuda") as relay, torch.cuda.graph(graph):
        tensor.add_(1)
        with pytest.raises(towpath.InvalidArgument, match="capturing a CUDA graph"):
            relay.put(tensor)
        tensor.add_(1)
    graph.replay()
    assert bool((tensor == 2).all())


@pytest.mark.parametrize("name", ["cuda", "shm"])
def test_a_get_that_runs_during_a_capture_leaves_the_graph_whole(peer, name):
    tensor, graph = zeros(MIB), torch.cuda.CUDAGraph()
    with open_relay(name) as relay:
        put = relay.put(numbers(MEDIUM, 1))
        with torch.cuda.graph(graph):
            tensor.add_(1)
            assert peer("get", name, put.metadata, MEDIUM, 1)[0]
            tensor.add_(1)
        put.wait()
    graph.replay()
    assert bool((tensor == 2).all())


def test_empty_cache_frees_a_tensor_only_once_its_receiver_has_closed_it(peer):
    with open_relay("cuda") as relay:
        # Later rounds are likely to get the address that the one before had.
        for first in (1, 2):
            give_away(relay, peer, first)
            wait_until(lambda: not holds_a_large_tensor())
        give_away(relay, peer, 3)
        peer.freeze()
        try:
            time.sleep(RECALL_SECONDS)
            assert holds_a_large_tensor()
        finally:
            peer.thaw()
        wait_until(lambda: not holds_a_large_tensor())


def test_tensors_that_are_given_away_in_a_row_do_not_pile_up(peer):
    before = torch.cuda.memory_allocated()
    with open_relay("cuda") as relay:
        for first in range(20):
            give_away(relay, peer, first)
            # The newest is kept, and the one before may not have been closed yet.
            assert torch.cuda.memory_allocated() <= before + 3 * LARGE


def test_a_killed_peer_gives_back_our_memory_and_fails_its_puts():
    with Peer() as doomed, open_relay("cuda") as relay:
        assert receive(relay, doomed("put", "cuda", LARGE, 1), LARGE, 1) == (True, [])
        offer = doomed("put", "cuda", LARGE, 2)
        give_away(relay, doomed, 3)
        doomed.kill()
        with pytest.raises((towpath.PeerLost, towpath.Unreachable)):
            relay.get(offer, zeros(LARGE))
        wait_until(lambda: not holds_a_large_tensor())
    assert int(numbers(MIB, 4)[0]) == 4
