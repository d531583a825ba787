"""A node's gRPC port, against a client on grpcio."""

import contextlib
import json
import random
import socket
import threading
from concurrent.futures import ThreadPoolExecutor

import grpc
import ml_dtypes
import numpy as np
import pytest
import safetensors.numpy
from checkpoints import TYPES, relative_error
from expert_load import forward
from kit import SERVICE, TRACEPARENT, Client, exact_rows, pack, request_for, request_of
from processes import assert_refused, towpath, wait_until
from towpath import Experts

Code = grpc.StatusCode


@pytest.fixture
def node(start_host):
    return start_host(grpc=True)


@pytest.fixture
def client(node, cleanup):
    return cleanup.enter_context(Client(node.grpc))


def assert_serves(client, model, tokens=9, top_k=2, dtype=np.float32, allowed=1e-5):
    x, ids, _ = model.batch(tokens, top_k, dtype)
    rows = client.call(request_for(1, x, ids), timeout=30)
    assert (TYPES[client.last_dtype], rows.shape) == (dtype, (tokens, top_k, model.hidden))
    assert relative_error(rows, exact_rows(model.exact[1], x, ids)) < allowed


def failure_of(call, *arguments, **options):
    with pytest.raises(grpc.RpcError) as caught:
        call(*arguments, timeout=30, **options)
    return caught.value.code(), caught.value.details()


def test_it_gives_a_row_for_each_token_and_expert_in_the_callers_dtype(node, client, model):
    for dtype, allowed in [(np.float32, 1e-5), (np.float16, 1e-3), (ml_dtypes.bfloat16, 1e-2)]:
        for tokens, top_k in [(1, 1), (9, 3), (4500, 4)]:
            assert_serves(client, model, tokens, top_k, dtype, allowed)
    assert node.status()["experts"]["rows"] == 3 * (1 + 27 + 18_000)
    assert client.call(request_for(0, np.zeros((0, 64), "f4"), [])).shape == (0, 0, 64)


def test_the_row_of_the_id_minus_one_is_zeros(client, model):
    x, ids, _ = model.batch(4500, 4)
    padding = model.random.random(ids.shape) < 0.5
    padding[:5] = padding[2000:] = True
    rows = client.call(request_for(1, x, np.where(padding, -1, ids)), timeout=30)
    assert not rows[padding].any()
    assert relative_error(rows[~padding], exact_rows(model.exact[1], x, ids)[~padding]) < 1e-5


def test_calls_at_once_each_get_their_own_rows(client, model):
    batches = [model.batch(1 + at % 7)[:2] for at in range(400)]
    calls = [client.call.future(request_for(0, *each), timeout=30) for each in batches]
    for call, batch in zip(calls, batches, strict=True):
        assert relative_error(call.result(), exact_rows(model.exact[0], *batch)) < 1e-5


def test_calls_wait_while_others_keep_the_host_full(start_host, model):
    node = start_host("--experts-threads", 1, grpc=True)
    x, ids, weights = model.batch(2048, 4)
    with Experts(node.address) as router, Client(node.grpc) as client:
        with ThreadPoolExecutor(24) as pool:
            others = [pool.submit(forward, router, 0, x, ids, weights) for _ in range(24)]
            calls = [client.call.future(request_for(0, x, ids), timeout=60) for _ in range(6)]
        assert all(each.exception() is None for each in others)
        assert len({each.result().tobytes() for each in calls}) == 1


def test_it_follows_the_experts_that_the_host_has(node, client, model):
    assert towpath("experts", "unload", "--node", node.address, "--ids", "3").returncode == 0
    request = request_for(1, np.ones((1, 64), "f4"), [[0, 3]])
    assert failure_of(client.call, request) == (
        Code.NOT_FOUND,
        "it does not have expert 3 of layer 1",
    )
    assert towpath("experts", "load", "--node", node.address, "--ids", "3").returncode == 0
    assert_serves(client, model, top_k=4)


def test_a_bad_request_is_refused_by_name_and_harms_no_other(client, model):
    def with_header(values=bytes(256), **changes):
        entry = {"dtype": "F32", "shape": [1, 64], "data_offsets": [0, 256]} | changes
        header = json.dumps({"data": entry}).encode()
        return len(header).to_bytes(8, "little") + header + values

    one, x = [["m/l0-e0"]], np.ones((1, 64), "f4")
    invalid = [
        ([["m/l0-e0"], ["m/l0-e0"]], pack(x), "2 sequences"),
        ([["m/l0-e0"], ["m/l0-e0"] * 2], pack(x.repeat(2, 0)), "the same number"),
        ([[]], pack(x), "0 experts"),
        ([["m/l0-e0"] * 65], pack(x), "65 experts"),
        ([["m/l0-e0", "m/l1-e0"]], pack(x), "another model or layer"),
        *[
            ([[name]], pack(x), "is not like MODEL/l0-e12")
            for name in ["", "7", "m/l0", "m/l0-e", "m/l0-e-2", "m/l0-e1x", "m/l0-e4294967295"]
        ],
        (one, b"", "not safetensors"),
        (one, b"\xff" * 64, "not safetensors"),
        (one, (4000).to_bytes(8, "little") + b"[" * 4000, "not valid JSON"),
        (one, pack(x[:, :63]), "hidden size is 63"),
        (one, pack(x[0]), "1 axes"),
        (one, pack(x.astype("i8")), '"I64"'),
        (one, safetensors.numpy.save({"other": x}), '"data"'),
        (one, with_header(bytes(255)), "255 bytes"),
        (one, with_header(data_offsets=[8, 264]), "do not fit"),
        (one, with_header(shape=[2**58 + 1, 64]), "do not fit"),
        (one, with_header(shape=[-1, -64]), "do not fit"),
        (one, with_header(shape=None), "do not fit"),
        (one, with_header(dtype=[]), "dtype"),
    ]
    missing = [
        ([["other/l0-e0"]], pack(x), 'serves the model "m", not "other"'),
        ([["m/l9-e0"]], pack(x), "expert 0 of layer 9"),
    ]
    for expected, cases in [(Code.INVALID_ARGUMENT, invalid), (Code.NOT_FOUND, missing)]:
        for names, blob, words in cases:
            code, details = failure_of(client.call, request_of(names, blob).SerializeToString())
            assert code == expected and words in details, (names, details)
    good = request_for(0, x, [[0]])
    assert "protobuf" in failure_of(client.call, good[:-1])[1]
    assert r"\xff" in failure_of(client.call, good.replace(b"m/l0", b"\xff/l0"))[1]
    other = client.channel.unary_unary(f"/{SERVICE}/Backward")
    assert failure_of(other, good)[0] == Code.UNIMPLEMENTED
    packed = request_for(0, np.zeros((99, 64), "f4"), [[0]] * 99)
    assert failure_of(client.call, packed, compression=grpc.Compression.Gzip)[0] == (
        Code.UNIMPLEMENTED
    )
    assert failure_of(client.call, bytes(65 << 20))[0] == Code.RESOURCE_EXHAUSTED
    # Fields that a later client may add are skipped.
    assert client.call(good + b"\x20\x01\x2a\x02hi").shape == (1, 1, 64)
    assert_serves(client, model)


def test_a_reply_over_the_limit_is_refused_before_any_work(node, client):
    token = request_of([["m/l0-e0"] * 64], b"").SerializeToString()
    x = request_of([], pack(np.zeros((16_385, 64), "f4"))).SerializeToString()
    assert "send fewer sequences" in failure_of(client.call, token * 16_385 + x)[1]
    assert node.status()["experts"]["rows"] == 0


def test_damaged_requests_get_an_answer_or_a_refusal(client, model):
    chance = random.Random(1)
    good = request_for(0, np.ones((2, 64), "f2"), [[0, 1], [2, 3]])
    calls = []
    for _ in range(1000):
        damaged = bytearray(good)
        for _ in range(chance.randint(1, 3)):
            at = chance.randrange(160)
            damaged[at : at + chance.choice([0, 1, 1, 1, 9])] = chance.randbytes(1)
        calls.append(client.call.future(bytes(damaged), timeout=30))
    outcomes = {each.code() for each in calls}
    assert {Code.INVALID_ARGUMENT} < outcomes <= {Code.OK, Code.INVALID_ARGUMENT, Code.NOT_FOUND}
    assert_serves(client, model)


def test_trace_context_comes_back_and_names_the_call_in_the_log(node, client):
    def returned(*metadata):
        request = request_for(1, np.ones((1, 64), "f4"), [[0]])
        fields = client.call.with_call(request, metadata=metadata)[1].initial_metadata()
        return {key: value for key, value in fields if "trace" in key}

    parent = ("traceparent", TRACEPARENT)
    assert returned(parent, ("tracestate", "a=1"), ("tracestate", "b=2")) == {
        "traceparent": TRACEPARENT,
        "tracestate": "a=1,b=2",
    }
    wait_until(lambda: "1 rows for layer 1" in node.log())
    (line,) = [line for line in node.log().splitlines() if "1 rows for layer 1" in line]
    assert TRACEPARENT in line
    assert returned(parent, ("tracestate", "a=" + "1" * 3000)) == dict([parent])
    later = "01" + TRACEPARENT[2:] + "-more"
    assert returned(("traceparent", later)) == {"traceparent": later}
    for bad in [TRACEPARENT.upper(), TRACEPARENT + "-x", "ff" + TRACEPARENT[2:], "00-"]:
        assert returned(("traceparent", bad), ("tracestate", "a=1")) == {}
    assert returned(("traceparent", f"00-{'0' * 32}-{'1' * 16}-01")) == {}


def test_calls_that_are_abandoned_or_never_sent_leave_nothing_behind(node, client, model):
    request = request_for(0, *model.batch(3000, 4)[:2])
    # Together they are more than the port may hold.
    for at in range(150):
        call = client.call.future(request, timeout=0.003 if at % 2 else 30)
        threading.Event().wait(0.004)
        call.cancel()
    release = threading.Event()
    silent = client.channel.stream_unary(f"/{SERVICE}/Forward").future(iter(release.wait, True))
    assert_serves(client, model, 3000)
    release.set()
    assert silent.code() == Code.INVALID_ARGUMENT
    wait_until(lambda: node.status()["experts"]["queued_bytes"] == 0)


def test_connections_beyond_max_clients_are_refused_until_others_close(start_host, model):
    node = start_host("--max-clients", 2, grpc=True)
    address = ("127.0.0.1", int(node.grpc.rsplit(":", 1)[1]))
    before = node.descriptors()
    with contextlib.ExitStack() as stack:
        sockets = [stack.enter_context(socket.create_connection(address, 30)) for _ in range(3)]
        assert [each.recv(1) != b"" for each in sockets] == [True, True, False]
        sockets[0].sendall(b"GET / HTTP/1.1\r\n\r\n" * 3)
    wait_until(lambda: node.descriptors() <= before)
    with Client(node.grpc) as client:
        assert_serves(client, model)


def test_a_port_in_use_is_an_error(node, tmp_path):
    done = towpath(
        "serve", "--listen", "127.0.0.1:0", "--experts", tmp_path / "m", "--grpc", node.grpc
    )
    assert_refused(done, f"cannot listen on {node.grpc}", status=1)


def test_a_node_that_stops_ends_its_calls(node, client, model):
    release = threading.Event()
    silent = client.channel.stream_unary(f"/{SERVICE}/Forward").future(iter(release.wait, True))
    assert_serves(client, model)
    node.stop()
    assert silent.code() == Code.UNAVAILABLE
    release.set()
