"""The S3 tier, against a real MinIO server."""

import os

import pytest
from minio import KEY_ID, PROGRAM, SECRET, Minio, isolate_aws
from processes import ROOT, assert_refused, free_port, towpath, towpath_json, wait_until
from web_servers import WebServer, error, forward

pytestmark = pytest.mark.skipif(PROGRAM is None, reason="MinIO is not installed")

PREFIX = "größe 100%/a+b&c=d?e#f"


@pytest.fixture(autouse=True)
def aws_variables(monkeypatch, tmp_path):
    isolate_aws(monkeypatch, tmp_path)
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", KEY_ID)
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", SECRET)


@pytest.fixture
def server(cleanup, tmp_path):
    started = cleanup.enter_context(Minio(tmp_path / "minio"))
    started.client.create_bucket(Bucket="cache")
    return started


@pytest.fixture
def start(start_node, server):
    return lambda *flags, **options: start_node(
        "--s3", f"{server.endpoint}/cache/{PREFIX}", "--log-level", "debug", *flags, **options
    )


def serve(*flags):
    return towpath("serve", "--listen", "127.0.0.1:0", "--memory", "1MiB", *flags, timeout=60)


def tier(node):
    return node.status()["tiers"][-1]


def test_blocks_are_found_by_a_later_node_through_a_paged_listing(start, server, connect):
    server.client.put_object(Bucket="cache", Key=f"{PREFIX}/towpath-1/notes.txt", Body=b"mine")
    node = start(memory="8MiB")
    assert connect(node)("store", 1, 1100) == 1100
    node.stop()
    assert all(key.startswith(f"{PREFIX}/towpath-1/") for key in server.objects())
    node = start()
    assert connect(node)("load", 1, 1100) == 1100
    assert towpath_json("purge", "--node", node.address)["tiers"][1]["blocks"] == 1100
    assert list(server.objects().values()) == [4]


@pytest.mark.parametrize("joined", [False, True])
def test_nodes_that_share_a_prefix_see_each_others_objects(start, server, connect, joined):
    writer = start()
    other = start(*(("--join", writer.address) if joined else ()))
    peer, reader = connect(writer), connect(other)
    assert (peer("store", 1), peer("flush")) == (8, 0)
    wait_until(lambda: tier(other)["blocks"] == 8)
    assert other.status()["cluster"]["tiers"][-1]["blocks"] == 8
    if joined:
        # The writer's memory is faster than the object.
        assert (reader("load", 1), tier(other)["read_blocks"]) == (8, 0)
    writer.kill()
    wait_until(lambda: len(other.members()) == 1)
    assert (reader("load", 1), reader("store", 1), reader("flush")) == (8, 0, 0)
    assert len(server.objects()) == 8


def test_nodes_that_share_a_prefix_keep_to_one_size_and_one_object_a_block(start, server, connect):
    nodes = [start("--s3-size", 400_000) for _ in range(2)]
    peers = [connect(node) for node in nodes]
    for prompt in range(1, 31):
        assert (peers[prompt % 2]("store", prompt), peers[prompt % 2]("flush")) == (8, 0)
    for peer in peers:
        peer("store", 100)
        assert peer("flush") == 0

    def has_settled():
        objects = server.objects()
        keys = {name.rsplit("/", 1)[1].split("-")[0] for name in objects}
        counts = [len(keys), *(tier(node)["blocks"] for node in nodes)]
        return sum(objects.values()) <= 400_000 and counts == [len(objects)] * 3

    wait_until(has_settled)
    assert sum(server.objects().values()) > 300_000
    assert connect(start("--s3-size", 400_000))("load", 100) == 8
    assert [tier(node)["checksum_failures"] for node in nodes] == [0, 0]


def test_the_size_limit_holds_across_restarts(start, server, connect):
    for life, size in enumerate((200_000, 200_000, 100_000)):
        node = start("--s3-size", size, "--policy", "lru")
        peer = connect(node)
        for prompt in range(life * 10 + 1, life * 10 + 11):
            assert (peer("store", prompt), peer("flush")) == (8, 0)
            assert sum(server.objects().values()) <= size
        node.kill()
    assert connect(start())("load", 30) == 8


@pytest.mark.parametrize(
    "damage",
    [
        pytest.param(lambda body: body[:-1] + bytes([body[-1] ^ 1]), id="data"),
        pytest.param(lambda body: body[:9] + bytes([body[9] ^ 1]) + body[10:], id="header"),
        pytest.param(lambda body: body[:1000], id="short"),
        pytest.param(lambda body: body * 2, id="long"),
        pytest.param(None, id="deleted"),
    ],
)
def test_a_damaged_object_is_a_counted_miss(start, server, connect, damage):
    node = start()
    connect(node)("store")
    node.stop()
    node = start()
    key = {"Bucket": "cache", "Key": min(server.objects())}
    if damage:
        server.client.put_object(**key, Body=damage(server.client.get_object(**key)["Body"].read()))
    else:
        server.client.delete_object(**key)
    assert connect(node)("load") < 8
    assert tier(node)["checksum_failures"] == 1


def test_a_damaged_disk_falls_back_to_s3(start, connect, tmp_path):
    flags = ("--disk", tmp_path / "disk", "--disk-size", "1MiB")
    node = start(*flags)
    connect(node)("store")
    node.stop()
    node = start(*flags)
    os.truncate(tmp_path / "disk/towpath-0.pool", 30_000)
    assert connect(node)("load") == 8
    assert 0 < tier(node)["read_blocks"] < 8


def test_a_dead_server_stalls_nothing_and_is_used_again(start, server, connect, cleanup):
    node = start("--policy", "lru")
    peer = connect(node)
    assert (peer("store", 1), peer("flush")) == (8, 0)
    server.kill()
    assert [peer("store", prompt) for prompt in range(2, 40)] == [8] * 38
    assert (peer("load", 39), peer("load", 1)) == (8, 0)
    assert "the s3 tier" in peer("flush") and tier(node)["problem"]
    assert_refused(towpath("purge", "--node", node.address, "--salt", "x"), "s3 tier", status=1)
    late = start()
    cleanup.enter_context(Minio(server.folder, server.port))
    assert (peer("flush"), peer("load", 1)) == (0, 8)
    wait_until(lambda: tier(late)["blocks"] >= 8)
    assert connect(start())("load", 39) == 8


def test_a_frozen_server_gives_a_miss_by_the_deadline(start, server, connect):
    node = start("--policy", "lru")
    peer = connect(node)
    assert (peer("store", 1), peer("flush")) == (8, 0)
    server.freeze()
    assert [peer("store", prompt) for prompt in range(2, 40)] == [8] * 38
    assert peer("load", 1, timeout_ms=2000) == 0
    assert node.status()["counters"]["read_timeouts"] + tier(node)["failures"] > 0
    server.thaw()
    wait_until(lambda: peer("load", 1) == 8)


def test_requests_that_are_told_to_slow_down_are_retried(start_node, server, connect, cleanup):
    refused = set()

    def answer(request):
        if (request.method, request.target) in refused:
            return forward(request, server.port)
        refused.add((request.method, request.target))
        return error(503, "SlowDown")

    flags = ("--s3", f"{cleanup.enter_context(WebServer(answer)).url}/cache")
    peer = connect(start_node(*flags))
    assert (peer("store", 1, 4), peer("flush")) == (4, 0)
    node = start_node(*flags)
    assert (connect(node)("load", 1, 4), tier(node)["failures"]) == (4, 0)


def test_workers_take_their_endpoints_in_turn(start_node, server, connect, cleanup, tmp_path):
    servers = [server, cleanup.enter_context(Minio(tmp_path / "second"))]
    servers[1].client.create_bucket(Bucket="cache")
    endpoints = ("--s3-endpoints", ",".join(each.endpoint for each in servers))
    unused = ("--s3-endpoint", f"http://127.0.0.1:{free_port()}")
    for worker, blocks in enumerate((1, 2, 4)):
        peer = connect(
            start_node("--s3", "s3://cache/p", *endpoints, *unused, "--worker-id", worker)
        )
        assert (peer("store", worker + 1, blocks), peer("flush")) == (blocks, 0)
    assert [len(each.objects()) for each in servers] == [5, 2]


@pytest.mark.parametrize(
    ("endpoints", "message"),
    [("", "is empty"), ("http://127.0.0.1:1,ftp://b", "not an http(s) URL")],
)
def test_a_bad_list_of_endpoints_is_an_error_before_any_io(tmp_path, endpoints, message):
    disk = ("--disk", tmp_path / "disk", "--disk-size", "1MiB")
    assert_refused(serve(*disk, "--s3", "s3://cache", "--s3-endpoints", endpoints), message)
    assert not (tmp_path / "disk").exists()


def test_mistakes_stop_the_start_and_no_secret_is_shown(start, server, monkeypatch, tmp_path):
    node = start()
    shown = [towpath("status", "--node", node.address, "--json").stdout, node.log()]
    assert_refused(serve("--s3", f"{server.endpoint}/absent"), "NoSuchBucket")
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", SECRET + "x")
    done = serve("--s3", f"{server.endpoint}/cache", "--log-level", "debug")
    assert_refused(done, "SignatureDoesNotMatch", status=1)
    assert not any(word in text for text in (*shown, done.stderr) for word in (KEY_ID, "hunter2"))

    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    monkeypatch.delenv("AWS_SECRET_ACCESS_KEY")
    assert_refused(serve("--s3", f"{server.endpoint}/cache"), "no S3 keys")
    keys = f"[default]\r\naws_access_key_id = {KEY_ID}\r\naws_secret_access_key = {SECRET}\r\n"
    (tmp_path / "aws-credentials").write_text(keys, encoding="utf-8-sig")
    assert tier(start())["problem"] == ""


def test_virtual_hosted_urls_and_a_role_work_with_a_real_server(
    start_node, server, connect, monkeypatch, tmp_path
):
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    monkeypatch.delenv("AWS_SECRET_ACCESS_KEY")
    monkeypatch.setenv("AWS_ENDPOINT_URL_STS", server.endpoint)
    (tmp_path / "aws-config").write_text(
        "[default]\nrole_arn = arn:aws:iam::1:role/cache\nsource_profile = base\n"
        "s3 =\n    addressing_style = virtual\n"
        f"[profile base]\naws_access_key_id = {KEY_ID}\naws_secret_access_key = {SECRET}\n"
    )
    endpoint = ("--s3-endpoint", f"http://s3.localhost:{server.port}")
    peer = connect(start_node("--s3", f"s3://cache/{PREFIX}", *endpoint))
    assert (peer("store"), peer("flush"), len(server.objects())) == (8, 0, 8)
    assert connect(start_node("--s3", f"s3://cache/{PREFIX}", *endpoint))("load") == 8
    assert_refused(serve("--s3", "s3://absent", *endpoint), "//absent.s3.localhost", "NoSuchBucket")


def test_objects_of_format_1_open_whole(start, server, connect):
    fixture = ROOT / "tests/fixtures/s3-1"
    for path in fixture.glob("*/*/*"):
        key = f"{PREFIX}/{path.relative_to(fixture)}"
        server.client.put_object(Bucket="cache", Key=key, Body=path.read_bytes())
    assert connect(start())("load", 1, 2) == 2
