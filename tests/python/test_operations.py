"""The HTTP port, the logs and draining."""

import json
import socket
import urllib.error
import urllib.request

import numpy as np
import pytest
import towpath
from checkpoints import Checkpoint
from processes import wait_until
from prometheus_client.parser import text_string_to_metric_families

HTTP = ("--http", "127.0.0.1:0")
TENANT = '<img src=x onerror="document.title=1">\\\n"é'
MODEL = {
    "model": "m",
    "layers": 1,
    "kv_heads": 1,
    "head_size": 128,
    "dtype": "float32",
    "block_tokens": 4,
}


def kv(tokens):
    return [(np.ones((1, tokens, 128), "f4"), np.ones((1, tokens, 128), "f4"))]


def http_of(node):
    return node.status()["members"][0]["http"]


def get(address, path, **options):
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    try:
        with opener.open(
            urllib.request.Request(f"http://{address}{path}", **options), timeout=8
        ) as reply:
            return reply.status, reply.read().decode()
    except urllib.error.HTTPError as refusal:
        return refusal.code, refusal.read().decode()


@pytest.fixture
def busy_pair(tmp_path, start_node):
    """The first has evicted to disk, has served hits to the second's client, and hosts experts."""
    model = Checkpoint()
    disk = ("--disk", tmp_path / "disk", "--disk-size", "2MiB")
    first = start_node(*HTTP, *disk, "--experts", model.save(tmp_path / "m"), "--policy", "lru")
    second = start_node(*HTTP, "--join", first.address)
    with towpath.KVCache(first.address, **MODEL) as cache:
        for start in (0, 1):
            cache.store(range(start, start + 256), kv(256), salt=TENANT)
            cache.flush()
    with towpath.KVCache(second.address, require="tcp", **MODEL) as cache:
        for _ in range(2):
            assert cache.load(range(16), kv(16), salt=TENANT) == 16
        assert cache.holders(range(400), salt=TENANT) == [(first.address, 256)]
    with towpath.Experts(second.address) as experts:
        x, ids, weights = model.batch(5)
        experts.forward(1, x, ids * 0 + [2, 3], weights, x)
    return first, second


def test_metrics_follow_what_the_node_did(busy_pair):
    families = text_string_to_metric_families(get(http_of(busy_pair[0]), "/metrics")[1])
    samples = [sample for family in families for sample in family.samples]

    def value(name, **labels):
        (found,) = (x.value for x in samples if x.name == f"towpath_{name}" and x.labels == labels)
        return found

    assert value("cluster_members") == 2
    assert [value("kv_hit_blocks_total", tier=tier) for tier in ("memory", "disk")] == [4, 4]
    assert value("kv_namespace_blocks", model="m", revision="", tenant=TENANT, tier="disk") == 128
    assert value("kv_eviction_age_seconds_count", tier="memory") == 68
    assert value("transport_bytes_total", transport="tcp", operation="load") == 8 * 4096
    assert value("transport_latency_seconds_count", transport="shm", operation="store") == 2
    assert value("expert_rows_total", model="m", layer="1", expert="3") == 5
    assert value("checksum_failures_total") == value("credit_wait_seconds_count") == 0


def test_silent_connections_hold_nobody_up_and_the_port_is_read_only(start_node, cleanup):
    node = start_node(*HTTP)
    address = http_of(node)
    for port in (node.port, int(address.split(":")[1])):
        for _ in range(300):
            cleanup.enter_context(socket.create_connection(("127.0.0.1", port))).send(b"\x16")
    assert get(address, "/livez") == (200, "alive\n")
    assert get(address, "/readyz?verbose", method="HEAD") == (200, "")
    assert len(json.loads(get(address, "/status.json")[1])["members"]) == 1
    assert (get(address, "/", method="POST")[0], get(address, "/../x")[0]) == (405, 404)
    assert start_node("--join", node.address).members() == node.members()


def test_a_request_id_follows_a_call_into_the_json_logs_of_every_node(tmp_path, start_node):
    flags = ("--log-format", "json", "--log-level", "debug")
    model = Checkpoint()
    holder = start_node(*flags, "--experts", model.save(tmp_path / "m"))
    asked = start_node(*flags, "--join", holder.address)
    with towpath.KVCache(holder.address, **MODEL) as cache:
        cache.store(range(8), kv(8))
    with (
        towpath.KVCache(asked.address, **MODEL) as cache,
        towpath.Experts(asked.address) as experts,
        towpath.request_id('r "1"'),
    ):
        assert cache.load(range(8), kv(8)) == 8
        x, ids, weights = model.batch(1)
        experts.forward(0, x, ids, weights, x)

    def messages(node):
        lines = [json.loads(line) for line in node.log().splitlines()]
        assert all(line.keys() >= {"time", "level", "message"} for line in lines)
        return {line["message"] for line in lines if line.get("request_id") == 'r "1"'}

    # A debug line may be written after the call's reply.
    wait_until(lambda: "locate of 2 blocks over shm" in messages(asked))
    wait_until(lambda: messages(holder) >= {"pin of 2 blocks over shm", "2 rows for layer 0"})


def test_sigterm_fails_the_probe_and_lets_a_store_under_way_end(start_node, connect):
    node = start_node(*HTTP)
    address, writer, late = http_of(node), connect(node), connect(node)
    assert writer("allocate") == 8
    node.process.terminate()
    wait_until(lambda: get(address, "/readyz") == (503, "draining\n"))
    wait_until(lambda: "peer_lost" in str(late("lookup")))
    assert writer("store_held") == 8
    assert node.process.wait() == 0
