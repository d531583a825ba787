"""The second protocol on a node's gRPC port, against a client on grpcio."""

import random

import grpc
import kit
import ml_dtypes
import numpy as np
import pytest
from checkpoints import relative_error
from expert_load import forward
from kit_v2 import NOT_READY, Client, request_for
from processes import towpath, wait_until
from towpath import Experts

Code = grpc.StatusCode


@pytest.fixture
def node(start_host):
    return start_host(grpc=True)


@pytest.fixture
def client(node, cleanup):
    return cleanup.enter_context(Client(node.grpc))


def sums_for(client, x, ids, weights):
    reply = client.execute(request_for(1, x, ids, weights), timeout=30)
    assert reply.WhichOneof("result") == "sums"
    return np.frombuffer(reply.sums, x.dtype).reshape(x.shape)


def test_it_gives_the_weighted_sums_with_the_bits_of_a_router(node, client, model):
    with Experts(node.address) as router:
        for dtype, allowed in [(np.float32, 1e-5), (np.float16, 1e-3), (ml_dtypes.bfloat16, 1e-2)]:
            for tokens, top_k in [(1, 1), (4500, 4)]:
                x, ids, weights = batch = model.batch(tokens, top_k, dtype)
                assert relative_error(sums_for(client, *batch), model.expected(1, *batch)) < allowed
            # The last round has nothing but padding.
            padding = model.random.random(ids.shape) < 0.5
            padding[:5] = padding[4000:] = True
            batch = x, np.where(padding, -1, ids), np.where(padding, np.nan, weights).astype("f4")
            sums = sums_for(client, *batch)
            assert sums.tobytes() == forward(router, 1, *batch).tobytes()
            assert sums[5:4000].any() and not sums[padding.all(1)].any()
    assert sums_for(client, x[:0], ids[:0], weights[:0]).shape == (0, 64)


def test_both_protocols_are_served_at_once_and_pass_on_the_trace(client, model):
    batches = [model.batch(1 + at % 7) for at in range(100)]
    trace = [("traceparent", kit.TRACEPARENT)]
    calls = [
        (
            client.call.future(kit.request_for(1, x, ids), timeout=30),
            client.execute.future(request_for(1, x, ids, weights), timeout=30, metadata=trace),
        )
        for x, ids, weights in batches
    ]
    for (first, second), (x, _, weights) in zip(calls, batches, strict=True):
        sums = np.frombuffer(second.result().sums, "f4").reshape(x.shape)
        assert relative_error(sums, (first.result() * weights[..., None]).sum(1)) < 1e-6
        assert trace[0] in second.initial_metadata()


def test_experts_that_the_node_lacks_are_listed_before_any_work(node, client, model):
    assert towpath("experts", "unload", "--node", node.address, "--ids", "1,3").returncode == 0
    x, ids, weights = model.batch(3000, 4)
    ids[:-1] = 0
    refusal = client.execute(request_for(1, x, ids, weights), timeout=30).refusal
    assert (refusal.code, refusal.retryable, refusal.missing) == (NOT_READY, True, [1, 3])
    assert refusal.reason == "it does not have expert 1 of layer 1"
    assert node.status()["experts"]["rows"] == 0
    assert towpath("experts", "load", "--node", node.address, "--ids", "1,3").returncode == 0
    wait_until(lambda: client.execute(request_for(1, x, ids, weights), timeout=30).sums)


def test_a_bad_request_is_refused_by_name_and_harms_no_other(client, model):
    batch = model.batch(2, 2)

    def changed(**fields):
        return request_for(1, *batch, **fields)

    for request, words in [
        (b"", "dtype is 0"),
        (changed()[:-1], "not valid protobuf"),
        (changed(dtype=4), "dtype is 4"),
        (changed(dtype=2), "hidden_states has 512 bytes"),
        (changed(tokens=2**32 - 1, hidden=2**32 - 1), "hidden_states has 512 bytes"),
        (changed(top_k=0), "top_k is 0"),
        (changed(top_k=65), "top_k is 65"),
        (changed(ids=bytes(17)), "expert_ids has 17 bytes"),
        (changed(weights=b""), "routing_weights has 0 bytes"),
        (changed(hidden=32, x=bytes(256)), "hidden size is 32"),
        (changed(hidden=0, x=b""), "hidden size is 0"),
        (changed(layer=9), "layer 9 has no experts"),
        (changed(ids=np.int32([0, 1, 2, -2]).tobytes()), "token 1 has the expert id -2"),
        (changed(ids=np.int32([0, 4, 2, 1]).tobytes()), "id 4 is not from 0 to 3"),
    ]:
        call = client.execute.future(request, timeout=30)
        assert call.code() == Code.INVALID_ARGUMENT and words in call.details(), call.details()
    # Fields that a later client may add are skipped.
    assert client.execute(changed() + b"\x58\x01\x62\x02hi") == client.execute(changed())
    assert relative_error(sums_for(client, *batch), model.expected(1, *batch)) < 1e-5


def test_damaged_requests_get_an_answer_or_a_refusal(client, model):
    chance, batch = random.Random(1), model.batch(2, 2, np.float16)
    good = request_for(1, *batch)
    calls = []
    for _ in range(500):
        damaged = bytearray(good)
        for _ in range(chance.randint(1, 3)):
            at = chance.randrange(-40, 20) % len(damaged)
            damaged[at : at + chance.choice([0, 1, 1, 1, 9])] = chance.randbytes(1)
        calls.append(client.execute.future(bytes(damaged), timeout=30))
    assert {each.code() for each in calls} == {Code.OK, Code.INVALID_ARGUMENT}
    assert relative_error(sums_for(client, *batch), model.expected(1, *batch)) < 1e-3
