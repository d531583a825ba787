"""The router, with gRPC workers on grpcio beside Towpath's hosts."""

import subprocess
import sys
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
import towpath
from checkpoints import relative_error
from expert_load import forward, load_on
from kit import TRACEPARENT, Worker
from processes import free_port, wait_until


@pytest.fixture
def start_worker(cleanup, model, tmp_path):
    return lambda *flags: cleanup.enter_context(Worker(model, tmp_path, *flags))


@pytest.fixture
def route(cleanup):
    return lambda *addresses: cleanup.enter_context(towpath.Experts(list(addresses)))


def error_of(experts, model, tokens=9, dtype=np.float32, **options):
    batch = model.batch(tokens, dtype=dtype)
    return relative_error(forward(experts, 1, *batch, **options), model.expected(1, *batch))


def problems(experts):
    return [each.problem for each in experts.hosts()]


def test_a_worker_stands_in_for_a_dead_host_and_is_counted(start_host, start_worker, route, model):
    host, worker = start_host(), start_worker()
    experts = route(worker.address, host.address)
    assert experts.hosts()[0][1:5] == ("grpc", "", f"grpc/127.0.0.1:{worker.port}/bfloat16", 8)
    for _ in range(10):
        assert error_of(experts, model) < 1e-5
    assert experts.hosts()[0].answered == experts.counters().other_numerics_rows == 0
    host.kill()
    for dtype in np.float32, np.float16, ml_dtypes.bfloat16:
        assert 1e-4 < error_of(experts, model, dtype=dtype) < 1e-2
    assert experts.counters().other_numerics_rows == 3 * 18
    assert {call["dtype"] for call in worker.calls()} == {"BF16"}
    # It is compared again with what the host once gave.
    worker.kill()
    wait_until(lambda: all(problems(experts)))
    impostor = start_worker("--port", worker.port, "--shift", 1)
    wait_until(lambda: "other weights" in problems(experts)[0])
    with pytest.raises(towpath.Error, match="other weights"):
        error_of(experts, model)
    impostor.kill()
    start_worker("--port", worker.port)
    wait_until(lambda: not problems(experts)[0])
    assert error_of(experts, model) < 1e-2
    start_host(listen=host.address)
    wait_until(lambda: experts.select(0, 0) == host.address)


def test_a_worker_serves_the_experts_that_no_host_has(start_host, start_worker, route, model):
    flags = "--name", "org/big", "--dtype", "F32", "--ids", 2, 3, "--middle-axis"
    host, worker = start_host("--experts-ids", "0-1"), start_worker(*flags)
    experts = route(host.address, worker.address + "?model=org/big&ids=2-3&dtype=float32")
    assert error_of(experts, model, 5000) < 1e-5
    assert error_of(experts, model, dtype=ml_dtypes.bfloat16, timeout=7) < 1e-2
    assert 5 < worker.calls()[-1]["seconds"] < 7.2
    assert experts.counters().other_numerics_rows == 0
    for query, words in [
        ("", 'a test of expert 0 of layer 0 of "m" failed: it cannot'),
        ("?model=org/big&dtype=float32", "a test of expert 0"),
        ("?ids=2-9", "9 is not among"),
    ]:
        experts.add_host(worker.address + query)
        assert words in problems(experts)[-1]


def test_a_worker_is_compared_once_a_host_has_its_experts(start_host, start_worker, route):
    worker = start_worker("--shift", 1)
    experts = route(start_host("--experts-ids", "0-1").address, worker.address + "?ids=2-3")
    assert problems(experts) == ["", ""]
    experts.add_host(start_host("--experts-ids", "3").address)
    assert "other weights for expert 3" in problems(experts)[1]


def test_a_worker_that_cannot_be_compared_is_not_used(start_host, start_worker, route):
    host, worker = start_host(), start_worker()
    with pytest.raises(towpath.Error, match="a Towpath host must be reached"):
        route(worker.address)
    experts = route(host.address)
    experts.add_host(f"{worker.address}?dtype=float32")
    experts.add_host(f"grpc://127.0.0.1:{free_port()}")
    assert "it cannot" in problems(experts)[1] and "cannot connect" in problems(experts)[2]
    host.kill()
    wait_until(lambda: problems(experts)[0])
    experts.add_host(worker.address)
    assert "no host of its experts is up" in problems(experts)[3]


def test_a_frozen_host_or_worker_is_hedged_and_times_out(start_host, start_worker, route, model):
    host, first, second = start_host(), start_worker(), start_worker()
    experts = route(host.address, *(each.address + "?numerics=torch" for each in (first, second)))
    host.freeze()
    assert error_of(experts, model) < 1e-2
    assert experts.counters().hedges > 0
    host.kill()
    first.freeze()
    for _ in range(6):
        assert error_of(experts, model) < 1e-2
    assert experts.hosts()[1].late and second.address in experts.select(1, 0)
    second.freeze()
    with pytest.raises(towpath.Error, match="no result within 200 ms"):
        error_of(experts, model, timeout=0.2)
    first.thaw()
    wait_until(lambda: not experts.hosts()[1].late)
    assert error_of(experts, model) < 1e-2


def test_a_bad_reply_is_a_named_error(start_host, start_worker, route, model):
    worker = start_worker()
    experts = route(start_host("--experts-layers", 0).address, worker.address + "?layers=1")
    for fault, words in [
        ("narrow", "does not have the shape"),
        ("cut", "do not fit"),
        ("garbage", "not valid protobuf"),
        ("INTERNAL", "on purpose"),
        ("UNAVAILABLE", worker.address),
    ]:
        worker.misbehave(fault)
        with pytest.raises(towpath.Error, match=words):
            error_of(experts, model, 1)
    worker.misbehave("no")
    wait_until(lambda: not any(problems(experts)))
    assert error_of(experts, model) < 1e-2


def test_declared_numerics_share_the_load_with_the_same_bits(start_host, route, model):
    host, other = start_host(), start_host(grpc=True)
    experts = route(host.address)
    batches = [model.batch(dtype=each) for each in (np.float32, np.float16, ml_dtypes.bfloat16)]
    expected = [forward(experts, 0, *each).tobytes() for each in batches]
    query = f"?dtype=any&numerics={experts.hosts()[0].numerics}"
    experts.add_host(f"grpc://{other.grpc}{query}")
    experts.add_host(f"grpc://{start_host('--experts-quantize', 'int8', grpc=True).grpc}{query}")
    assert "does not give the bits" in problems(experts)[2]
    with load_on(experts, model) as go_on:
        wait_until(lambda: experts.hosts()[1].answered > 10)
        other.kill()
        go_on()
        start_host("--grpc", other.grpc)
        wait_until(lambda: experts.hosts()[1].answered > 10)
        host.kill()
    assert [forward(experts, 0, *each).tobytes() for each in batches] == expected
    assert experts.counters().other_numerics_rows == 0


def test_trace_context_and_request_ids_are_passed_on(start_host, start_worker, route, model):
    host, node, worker = start_host("--experts-ids", 0), start_host(grpc=True), start_worker()
    experts = route(host.address, worker.address + "?ids=1-2", f"grpc://{node.grpc}?ids=3")
    batch = model.batch(top_k=4)

    def received(**options):
        forward(experts, 1, *batch, **options)
        return {key: value for key, value in worker.calls()[-1].items() if "trace" in key}

    def both_logged(request):
        # A debug line may be written after the call's reply.
        line = f"rows for layer 1 (request {request})"
        return line in host.log() and line in node.log()

    trace = {"traceparent": TRACEPARENT, "tracestate": "a=" + "1" * 250 + ",b=2"}
    assert received(trace=trace) == trace
    wait_until(lambda: both_logged(TRACEPARENT))
    assert received() == received(trace={}) == {}
    with towpath.request_id(TRACEPARENT):
        assert received() == {"traceparent": TRACEPARENT}
    with towpath.request_id("réq 1"):
        assert received(trace=trace) == trace
    wait_until(lambda: both_logged("réq 1"))
    for bad in [{"traceparent": "00-1"}, {"tracestate": "a=1"}, trace | {"tracestate": "\n"}, "x"]:
        with pytest.raises(towpath.InvalidArgument, match="trace"):
            received(trace=bad)


def test_connections_leave_no_descriptors_behind(start_host, route, model):
    node = start_host(grpc=True)
    experts, address = route(node.address), f"grpc://{node.grpc}"
    experts.add_host(address)
    own = Path("/proc/self/fd")
    before = node.descriptors(), len(list(own.iterdir()))
    for _ in range(50):
        experts.reconnect(address)
        assert problems(experts) == ["", ""]
    wait_until(lambda: node.descriptors() <= before[0] and len(list(own.iterdir())) <= before[1])


def test_bad_addresses_and_options_are_refused(start_host):
    host, address = start_host(), f"grpc://127.0.0.1:{free_port()}"
    for bad, words in [
        ("grpc://nowhere", "HOST:PORT"),
        (address + "?", "KEY=VALUE"),
        (address + "?id=1", "KEY=VALUE"),
        (address + "?ids=", "KEY=VALUE"),
        (address + "?ids=1&ids=2", "once each"),
        (address + "?ids=x", "no list"),
        (address + "?dtype=int8", "int8"),
    ]:
        with pytest.raises(towpath.InvalidArgument, match=words):
            towpath.Experts([host.address, bad])
    with pytest.raises(towpath.InvalidArgument, match="rules out tls"):
        towpath.Experts([host.address, address], tls=True)
    with pytest.raises(towpath.InvalidArgument, match='rules out "shm"'):
        towpath.Experts({host.address: None, address: "shm"})


def test_the_library_is_loaded_on_first_use_and_refused_after_a_fork(start_host):
    node = start_host(grpc=True)
    script = f"""
import os, towpath
loaded = lambda: "libgrpc" in open("/proc/self/maps").read()
experts = towpath.Experts("{node.address}")
assert not loaded()
experts.add_host("grpc://{node.grpc}")
assert loaded() and not experts.hosts()[1].problem
if os.fork() == 0:
    own = towpath.Experts(["{node.address}", "grpc://{node.grpc}"])
    os._exit(own.hosts()[0].problem != "" or "forked" not in own.hosts()[1].problem)
assert os.wait()[1] == 0
"""
    assert subprocess.run([sys.executable, "-c", script], timeout=60).returncode == 0
