"""PyTorch's own tensors and streams, between real processes. `scripts/test gpu` runs these."""

import multiprocessing
import os

import pytest
import towpath

torch = pytest.importorskip("torch")
pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no GPU")

SIZE = 10_000_000
# This is more than a relay's pool, so only the direct paths can carry it.
LARGE = 300_000_000
DIRECT = ("cuda", "nccl")
STAGED = "the sender stages: this transport cannot read the tensor's GPU"
# About a tenth of a second, in which a copy that did not wait would run.
SLEEP_CYCLES = 200_000_000


def late(value):
    """A tensor that gets its value only after the current stream has been busy for a while."""
    tensor = torch.zeros(SIZE, dtype=torch.bfloat16, device="cuda")
    torch.cuda._sleep(SLEEP_CYCLES)
    return tensor.fill_(value)


def send(name, pipe):
    # NCCL takes two ranks on one GPU only if they seem to be on two machines.
    os.environ["NCCL_HOSTID"] = "sender"
    with towpath.create_relay(name, device="cuda") as relay, torch.cuda.stream(torch.cuda.Stream()):
        puts = [relay.put(late(value), timeout=120) for value in (1, 2, 3)]
        pipe.send([put.metadata for put in puts])
        for put in puts:
            put.wait(120)
        if name in DIRECT:
            large = relay.put(torch.ones(LARGE, dtype=torch.uint8, device="cuda"), timeout=120)
            pipe.send(large.metadata)
            large.wait(120)


@pytest.mark.parametrize("name", ["cuda", "nccl", "shm", "tcp"])
def test_tensors_follow_both_streams_and_arrive_in_any_order(name, monkeypatch):
    monkeypatch.setenv("NCCL_HOSTID", "receiver")
    context = multiprocessing.get_context("spawn")
    ours, theirs = context.Pipe()
    sender = context.Process(target=send, args=(name, theirs))
    sender.start()
    theirs.close()
    offers = ours.recv()
    with towpath.create_relay(name, device="cuda") as relay, torch.cuda.stream(torch.cuda.Stream()):
        for at in (2, 0, 1):
            got = late(9)
            relay.get(offers[at], got, timeout=120)
            assert bool((got == at + 1).all())
            route = relay.explain(offers[at])
            assert route["transport"] == name
            assert route["reasons"] == ([] if name in DIRECT else [STAGED])
        if name in DIRECT:
            got = torch.zeros(LARGE, dtype=torch.uint8, device="cuda")
            relay.get(ours.recv(), got, timeout=120)
            assert bool(got.all())
    sender.join(120)
    assert sender.exitcode == 0


def test_a_worker_stores_after_the_current_stream_and_loads_into_other_pages(start_node):
    node = start_node(memory="64MiB")
    pages = [torch.zeros(2, 8, 16, 4, 128, dtype=torch.bfloat16, device="cuda") for _ in range(3)]
    model = {"model": "test/gpu", "layers": 3, "kv_heads": 4, "head_size": 128, "dtype": "bfloat16"}
    shape = {"num_blocks": 8, "page_size": 16, "layout": "kv_page_token_head"}
    tokens = list(range(32))
    torch.cuda.synchronize()
    with (
        towpath.KVWorker(node.address, pages, **shape, **model) as worker,
        torch.cuda.stream(torch.cuda.Stream()),
    ):
        torch.cuda._sleep(SLEEP_CYCLES)
        for layer in pages:
            layer[:, :2].normal_()
        worker.transfer("device", None, tokens=tokens, src_blocks=[0, 1]).wait()
        assert worker.transfer(None, "device", tokens=tokens, dst_blocks=[6, 7]).wait() == 2
        assert all(torch.equal(layer[:, :2], layer[:, 6:]) and layer.any() for layer in pages)
