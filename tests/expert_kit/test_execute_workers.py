"""The router, with workers of the second protocol."""

import ml_dtypes
import numpy as np
import pytest
import towpath
from checkpoints import relative_error
from expert_load import forward, load_on
from kit import TRACEPARENT
from kit_v2 import Worker
from processes import wait_until


@pytest.fixture
def start_worker(cleanup, model, tmp_path):
    return lambda *flags: cleanup.enter_context(Worker(model, tmp_path, *flags))


@pytest.fixture
def route(cleanup, start_host):
    """Only the workers have layer 1."""
    host = start_host("--experts-layers", 0)
    return lambda *addresses: cleanup.enter_context(towpath.Experts([host.address, *addresses]))


def error_of(experts, model, tokens=9, dtype=np.float32, **options):
    batch = model.batch(tokens, dtype=dtype)
    return relative_error(forward(experts, 1, *batch, **options), model.expected(1, *batch))


def problems(experts):
    return [each.problem for each in experts.hosts()]


@pytest.mark.parametrize("places", [1, 2])
def test_a_batch_goes_in_calls_that_fit_the_worker(start_worker, route, model, places):
    worker = start_worker("--places", places)
    experts = route(worker.address + worker.settings)
    assert problems(experts) == ["", ""]
    for dtype in np.float32, np.float16, ml_dtypes.bfloat16:
        assert error_of(experts, model, dtype=dtype) < 1e-2
    before = len(worker.calls())
    assert error_of(experts, model, 510, timeout=7, trace={"traceparent": TRACEPARENT}) < 1e-2
    calls = worker.calls()[before:]
    assert all(each["seconds"] < 7.2 and each["traceparent"] == TRACEPARENT for each in calls)
    assert max(each["tokens"] for each in calls) == 50
    if places == 2:
        assert sorted(each["tokens"] for each in calls) == [20] + [50] * 20
        assert not any(each["busy"] for each in calls)


def test_a_worker_with_other_settings_or_weights_is_refused(start_worker, route, model):
    worker, impostor = start_worker(), start_worker("--shift", 1)
    experts = route()
    for address, words in [
        (worker.address, "Method not found"),
        (worker.address + "?protocol=v2&top_k=3", "another instance"),
        (worker.address + "?protocol=v2&instance=7", "another top_k"),
        (worker.address + worker.settings + "&dtype=float16", "another dtype"),
        (impostor.address + worker.settings, "other weights"),
    ]:
        experts.add_host(address)
        assert words in problems(experts)[-1]
    experts.add_host(worker.address + "?protocol=v2&instance=7&top_k=3")
    for tokens, words in [(26, "too many tokens"), (99, "lower max_tokens")]:
        with pytest.raises(towpath.Error, match=words):
            error_of(experts, model, tokens)


def test_a_refusal_or_a_bad_reply_is_a_named_error_and_others_take_over(start_worker, route, model):
    worker, other = start_worker(), start_worker()
    experts = route(worker.address + worker.settings + "&numerics=torch")
    for fault, words in [
        ("cut", "3 bytes, which do not fit"),
        ("garbage", "not valid protobuf"),
        ("empty", "neither a result nor an error"),
        ("draining", r"it is draining: on\\x0apurpose"),
        ("not ready", "an expert is not ready"),
        ("new code", "it refused the call: of a later release"),
    ]:
        worker.misbehave(fault)
        with pytest.raises(towpath.Error, match=words):
            error_of(experts, model, 1)
    # A busy worker is waited for, and is not sent the rest of a batch that it has turned down.
    worker.misbehave("busy")
    before = len(worker.calls())
    with pytest.raises(towpath.Error, match="no result within 400 ms"):
        error_of(experts, model, 1010, timeout=0.4)
    assert {each["tokens"] for each in worker.calls()[before:]} == {50}
    experts.add_host(other.address + other.settings + "&numerics=torch")
    for fault in "busy", "draining", "UNAVAILABLE":
        worker.misbehave(fault)
        assert error_of(experts, model, 200) < 1e-2
    other.freeze()
    with pytest.raises(towpath.Error):
        error_of(experts, model, 200, timeout=0.2)
    other.kill()
    worker.misbehave("")
    wait_until(lambda: not problems(experts)[1])
    assert error_of(experts, model, 200) < 1e-2


def test_a_node_as_such_a_worker_gives_the_hosts_bits_and_may_die(start_host, cleanup, model):
    host, node, last = start_host(), start_host(grpc=True), start_host(grpc=True)
    experts = cleanup.enter_context(towpath.Experts(host.address))
    batches = [model.batch(700, 4, each) for each in (np.float32, np.float16, ml_dtypes.bfloat16)]
    expected = [forward(experts, 0, *each).tobytes() for each in batches]
    for each in node, last:
        numerics = experts.hosts()[0].numerics
        experts.add_host(f"grpc://{each.grpc}?protocol=v2&dtype=any&numerics={numerics}")
    with load_on(experts, model) as go_on:
        host.kill()
        wait_until(lambda: experts.hosts()[1].answered > 10)
        node.kill()
        go_on()
    assert [forward(experts, 0, *each).tobytes() for each in batches] == expected
    assert experts.counters().other_numerics_rows == 0


def test_bad_addresses_are_refused(route):
    for query, words in [
        ("protocol=v3", '"v3" is not v1 or v2'),
        ("top_k=8", "need protocol=v2"),
        ("protocol=v1&instance=2", "need protocol=v2"),
        ("protocol=v2&model=m", "names no model"),
        ("protocol=v2&instance=0", 'instance is "0"'),
        ("protocol=v2&top_k=65", "from 1 to 64"),
        ("protocol=v2&max_tokens=1k", 'max_tokens is "1k"'),
    ]:
        with pytest.raises(towpath.InvalidArgument, match=words):
            route(f"grpc://127.0.0.1:0?{query}")
