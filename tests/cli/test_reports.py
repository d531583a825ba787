"""Flushes, purges and the status say what has happened, and no more."""

import os
import re
import types
import urllib.request

import pytest
from minio import KEY_ID, PROGRAM, SECRET, Minio
from processes import assert_refused, free_port, towpath, towpath_json, wait_until
from web_servers import WebServer, error, forward

needs_minio = pytest.mark.skipif(PROGRAM is None, reason="MinIO is not installed")


@pytest.fixture(scope="module")
def minio(tmp_path_factory):
    with Minio(tmp_path_factory.mktemp("minio") / "data") as server:
        server.client.create_bucket(Bucket="cache")
        yield server


@pytest.fixture
def s3(minio, monkeypatch, tmp_path):
    """The flags for a prefix of the test's own."""
    for name in [name for name in os.environ if name.startswith("AWS_")]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("AWS_CONFIG_FILE", str(tmp_path / "aws-config"))
    monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", str(tmp_path / "aws-credentials"))
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", KEY_ID)
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", SECRET)
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    return "--s3", f"{minio.endpoint}/cache/{tmp_path.name}"


def disk(folder, size="2MiB"):
    return "--disk", folder, "--disk-size", size


def objects(minio, tmp_path):
    return [key for key in minio.objects() if key.startswith(f"{tmp_path.name}/")]


def warnings(node):
    return {each["kind"]: each["count"] for each in node.status()["warnings"]}


def metrics(node):
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with opener.open(f"http://{node.status()['members'][0]['http']}/metrics") as reply:
        return reply.read().decode()


def purge(node, *flags):
    return towpath("purge", "--node", node.address, *flags)


@needs_minio
def test_a_flush_counts_what_s3_never_got_and_has_later_stores_wait(
    start_node, connect, minio, s3, tmp_path
):
    node = start_node(*s3, "--policy", "lru", memory="128KiB")
    peer, prompts = connect(node), range(1, 25)
    minio.freeze()
    stored = [peer("store", prompt) for prompt in prompts]
    minio.thaw()
    assert stored == [8] * 24
    lost = int(re.search(r"(\d+) blocks .* are not durable in the s3 tier", peer("flush"))[1])
    assert len(objects(minio, tmp_path)) == 24 * 8 - lost
    assert warnings(node)["evicted_unwritten"] == lost

    # On a busy machine the server may stall for long enough to lose some again.
    def store_and_flush():
        return all(isinstance(peer("store", each), int) for each in prompts) and peer("flush") == 0

    assert any(store_and_flush() for _ in range(3))
    node.kill()
    peer = connect(start_node(*s3))
    assert [peer("load", prompt) for prompt in prompts] == [8] * 24


def test_a_flush_with_no_slow_tier_is_logged_once_and_counted(start_node, connect):
    node = start_node("--http", "127.0.0.1:0")
    peer = connect(node)
    assert (peer("store"), peer("flush"), peer("flush")) == (8, 0, 0)
    assert node.log().count("a flush made nothing durable") == 1
    assert 'towpath_warnings_total{kind="flush_without_tier"} 2' in metrics(node)
    assert "a flush made nothing durable" in towpath("status", "--node", node.address).stdout


@needs_minio
def test_a_tier_that_is_smaller_than_a_block_is_not_up(start_node, connect, s3):
    node = start_node(*s3, "--s3-size", "4KiB", "--http", "127.0.0.1:0")
    peer = connect(node)
    assert peer("store") == 8
    assert "8 blocks (32 KiB) are not durable in the s3 tier: it had no room" in peer("flush")
    assert "no room for a block" in node.status()["tiers"][1]["problem"]
    assert 'towpath_kv_tier_up{tier="s3"} 0' in metrics(node)


def test_a_store_longer_than_all_tiers_counts_only_what_they_have(start_node, connect, tmp_path):
    peer = connect(start_node(*disk(tmp_path, "512KiB"), memory="128KiB"))
    stored = peer("store", 1, 400)
    assert 32 <= stored < 400 and peer("lookup", 1, 400) == stored


def test_a_flush_fails_once_if_the_node_of_its_stores_is_gone(start_node, connect, tmp_path):
    first, second = start_node(*disk(tmp_path / "a")), start_node(*disk(tmp_path / "b"))
    peer = connect(types.SimpleNamespace(address=f"{first.address},{second.address}"))
    assert peer("store", 1) == 8
    first.kill()
    assert peer("store", 2) == 8
    assert f"8 blocks of earlier stores may not be durable on {first.address}" in peer("flush")
    assert peer("flush") == 0 and f"lost node {first.address}" in peer.log()


def test_a_flush_covers_the_member_that_had_the_blocks_already(start_node, connect, tmp_path):
    holder = start_node(*disk(tmp_path / "a"))
    other = start_node(*disk(tmp_path / "b"), "--join", holder.address)
    peer = connect(other)
    assert (connect(holder)("store", 1), peer("store", 1), peer("flush")) == (8, 0, 0)
    assert holder.status()["tiers"][1]["blocks"] == 8
    assert (connect(holder)("store", 2), peer("store", 2)) == (8, 0)
    holder.kill()
    assert f"may not be durable on {holder.address}" in peer("flush")


def test_a_client_says_why_a_holders_blocks_are_misses(start_node, connect):
    holder = start_node("--advertise", f"127.0.0.1:{free_port()}")
    other = start_node("--join", holder.address)
    assert connect(holder)("store") == 8
    peer = connect(other)
    wait_until(lambda: peer("lookup") == 8)
    assert peer("load") == 0 and peer.log().count("so its blocks are misses") == 1


@needs_minio
def test_a_purge_takes_the_objects_of_a_writer_that_has_died(
    start_node, connect, minio, s3, tmp_path
):
    survivor = start_node(*s3)
    writer = start_node(*s3, "--join", survivor.address)
    peer = connect(writer)
    assert (peer("store"), peer("flush")) == (8, 0)
    writer.kill()
    wait_until(lambda: survivor.status()["absent"])
    done = purge(survivor, "--salt", "another")
    assert done.returncode == 0 and f"{writer.address} is away" in done.stderr
    assert "versioned" not in done.stderr and len(objects(minio, tmp_path)) == 8
    tiers = towpath_json("purge", "--node", survivor.address, "--salt", "")["tiers"]
    assert tiers[1]["blocks"] == 8 and not objects(minio, tmp_path)


@needs_minio
def test_a_purge_warns_of_a_versioned_bucket(start_node, connect, minio, s3):
    minio.client.create_bucket(Bucket="versioned")
    minio.client.put_bucket_versioning(
        Bucket="versioned", VersioningConfiguration={"Status": "Enabled"}
    )
    node = start_node("--s3", f"{minio.endpoint}/versioned")
    peer = connect(node)
    assert (peer("store"), peer("flush")) == (8, 0)
    done = purge(node)
    assert done.returncode == 0 and "bucket is versioned" in done.stderr
    assert "bucket is versioned" in node.log()


@needs_minio
def test_a_purge_fails_while_deletes_are_denied(start_node, connect, minio, s3, cleanup, tmp_path):
    denied = {"DELETE"}

    def answer(request):
        is_denied = request.method in denied
        return error(403, "AccessDenied") if is_denied else forward(request, minio.port)

    proxy = cleanup.enter_context(WebServer(answer))
    node = start_node("--s3", f"{proxy.url}/cache/{tmp_path.name}")
    peer = connect(start_node(*s3))
    assert (peer("store"), peer("flush")) == (8, 0)
    assert_refused(purge(node), "AccessDenied", status=1)
    denied.clear()
    assert purge(node).returncode == 0 and not objects(minio, tmp_path)


@needs_minio
def test_a_tier_that_starts_smaller_keeps_the_prefix_that_its_blocks_need(start_node, connect, s3):
    node = start_node(*s3)
    peer = connect(node)
    assert [peer("store", 1, blocks) for blocks in (8, 16, 24)] == [8] * 3 and peer("flush") == 0
    node.kill()
    node = start_node(*s3, "--s3-size", 50_000)
    assert connect(node)("load", 1, 24) == node.status()["tiers"][1]["blocks"] == 11
    assert warnings(node)["tier_over_its_size"] == 13


def test_a_purge_fails_while_a_member_cannot_save_the_list(start_node, connect, tmp_path):
    member = start_node(*disk(tmp_path / "disk"))
    asked = start_node("--join", member.address)
    peer = connect(member)
    assert peer("store") == 8
    (tmp_path / "disk/towpath.purges.new").mkdir()
    for node in (asked, member):
        assert_refused(purge(node), "list of purges was not saved", "towpath.purges", status=1)
    assert peer("load") == 0 and warnings(member)["purge_list_not_saved"] >= 2
    (tmp_path / "disk/towpath.purges.new").rmdir()
    assert purge(asked).returncode == 0


@pytest.mark.parametrize("present", ["a", "b"])
def test_a_purge_reaches_a_directory_that_was_left_out(start_node, connect, tmp_path, present):
    both = ("--disk", tmp_path / "a", *disk(tmp_path / "b"))
    node, prompts = start_node(*both), range(1, 5)
    peer = connect(node)
    assert [(peer("store", each), peer("flush")) for each in prompts] == [(8, 0)] * 4
    node.stop()
    node = start_node(*disk(tmp_path / present, "1MiB"))
    assert 0 < towpath_json("purge", "--node", node.address)["tiers"][1]["blocks"] < 32
    node.stop()
    peer = connect(start_node(*both))
    assert [peer("load", each) for each in prompts] == [0] * 4


def test_a_damaged_list_of_purges_costs_no_block_and_is_reported(start_node, connect, tmp_path):
    node = start_node(*disk(tmp_path))
    assert connect(node)("store") == 8 and purge(node, "--salt", "another").returncode == 0
    node.stop()
    os.truncate(tmp_path / "towpath.purges", 20)
    node = start_node(*disk(tmp_path))
    assert connect(node)("load") == 8 and warnings(node)["purge_list_damaged"] == 1


def test_a_list_of_purges_that_overflows_costs_only_a_node_that_was_away(
    start_node, connect, tmp_path
):
    def start(name, *flags):
        # A node that stops must take its blocks with it, and hand none over.
        return start_node(*disk(tmp_path / name), "--drain-timeout", 0, *flags)

    asked = start("asked")
    member, away = (start(name, "--join", asked.address) for name in ("member", "away"))
    assert [connect(node)("store", at) for at, node in enumerate((asked, member, away))] == [8] * 3
    away.stop()
    # With the longest names, this many are more than the list keeps.
    for number in range(175):
        assert purge(asked, "--model", "m" * 2048, "--salt", f"{number:01024}").returncode == 0
    asked.stop()
    asked = start("asked")
    member.stop()
    member, away = (start(name, "--join", asked.address) for name in ("member", "away"))
    assert [node.status()["tiers"][1]["blocks"] for node in (asked, member, away)] == [8, 8, 0]
    assert "purges_forgotten" in warnings(away) and "purges_forgotten" not in warnings(member)
