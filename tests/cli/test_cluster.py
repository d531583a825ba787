"""Nodes that join by a list or through etcd, their credentials, and purges that they missed."""

import json
import shutil
import subprocess

import pytest
from etcd import MISSING, Etcd
from processes import (
    SANITIZED,
    TOWPATH,
    TRACES,
    Process,
    assert_refused,
    towpath,
    towpath_json,
    wait_until,
)

needs_etcd = pytest.mark.skipif(MISSING, reason="it needs Debian's etcd-server and etcd-client")


def wait_for_members(*nodes):
    wanted = sorted(node.address for node in nodes)
    for node in nodes:
        wait_until(lambda node=node: node.members() == wanted)


def test_nodes_find_all_through_one_and_status_shows_the_whole_cluster(start_node, connect):
    first = start_node()
    second = start_node("--join", f"localhost:{first.port}")
    third = start_node("--join", second.address)
    wait_for_members(first, second, third)
    assert (connect(first)("store"), connect(third)("pin")) == (8, 8)
    status = second.status()
    assert (status["leases"], status["cluster"]["leases"]) == (0, 1)
    assert status["cluster"]["tiers"][0].items() >= {"blocks": 8, "capacity_bytes": 3 << 18}.items()

    before = {each["address"]: each["incarnation"] for each in status["members"]}
    first.kill()
    wait_for_members(second, third)
    assert f"absent  {first.address}" in towpath("status", "--node", third.address).stdout
    again = start_node(listen=first.address)
    wait_for_members(again, second, third)
    assert again.status()["members"][0]["incarnation"] != before[again.address]


def test_a_frozen_holder_is_a_miss_and_no_error(start_node, connect):
    first = start_node()
    second, third = start_node("--join", first.address), start_node("--join", first.address)
    reader = connect(first)
    assert connect(second)("store", 1) == connect(third)("store", 2) == 8
    assert (reader("load", 1), reader("load", 2)) == (8, 8)
    third.freeze()
    assert (reader("load", 2, timeout_ms=1500), reader("load", 1)) == (0, 8)
    wait_for_members(first, second)
    third.thaw()
    wait_until(lambda: reader("load", 2) == 8)


def test_watch_prints_a_document_a_line_and_outlasts_the_node(start_node):
    node = start_node()
    with Process(TOWPATH, "status", "--node", node.address, "--watch", "--json") as watch:
        documents = map(json.loads, watch.process.stdout)
        assert len(next(documents)["members"]) == 1
        node.kill()
        assert node.address in next(each["error"] for each in documents if "error" in each)


@pytest.mark.parametrize("absence", ["freeze", "stop"])
def test_a_purge_reaches_a_node_that_was_away(tmp_path, start_node, connect, absence):
    def start(name, *flags, **options):
        # A node that stops must take its blocks with it, and hand none over.
        flags = ("--drain-timeout", 0, *flags)
        return start_node("--disk", tmp_path / name, "--disk-size", "2MiB", *flags, **options)

    first = start("first")
    away = start("away", "--join", first.address)
    assert connect(away)("store", 1) == connect(first)("store", 2) == 8
    getattr(away, absence)()
    assert towpath_json("purge", "--node", first.address)["tiers"][0]["blocks"] == 8
    assert connect(first)("store", 3) == 8
    first.stop()
    first = start("first", listen=first.address)
    if absence == "stop":
        away = start("away", "--join", first.address)
        assert connect(away)("load", 1) == 0
    away.thaw()
    wait_for_members(first, away)
    assert [connect(away)("load", prompt) for prompt in (1, 2, 3)] == [0, 0, 8]


def test_other_credentials_are_refused_on_both_sides(tmp_path, start_node):
    assert towpath("credentials", "create", tmp_path / "other").returncode == 0
    assert_refused(towpath("credentials", "create", tmp_path / "other"), "rotate")
    member = start_node()
    stranger = start_node("--join", member.address, "--credentials", tmp_path / "other")
    for node in (member, stranger):
        wait_until(lambda node=node: "different credentials" in node.log())
    assert member.members() == [member.address]


def test_credentials_rotate_by_rolling_restarts(tmp_path, monkeypatch, start_node):
    folder = tmp_path / "credentials"
    monkeypatch.setenv("TOWPATH_CREDENTIALS", str(folder))
    assert_refused(towpath("credentials", "rotate"), "ca.pem")
    nodes = [start_node()]
    nodes.append(start_node("--join", nodes[0].address))
    old = shutil.copytree(folder, tmp_path / "old")
    (folder / "key.pem").chmod(0o640)
    for step in (1, 2, 3):
        assert f"step {step} of 3" in towpath("credentials", "rotate").stdout
        for at in (0, 1):
            nodes[at].stop()
            nodes[at] = start_node("--join", nodes[1 - at].address, listen=nodes[at].address)
            wait_for_members(*nodes)
    done = towpath("status", "--node", nodes[0].address, "--credentials", old)
    assert_refused(done, "different credentials", status=1)
    assert (folder / "key.pem").stat().st_mode & 0o777 == 0o640
    assert sorted(each.name for each in folder.iterdir()) == ["ca.pem", "cert.pem", "key.pem"]


@needs_etcd
def test_etcd_lists_the_members_and_may_be_down(tmp_path, cleanup, start_node, connect):
    etcd = cleanup.enter_context(Etcd(tmp_path / "etcd"))
    join = ("--join", f"etcd://{etcd.address}/team a")
    first, second = start_node(*join), start_node(*join)
    apart = start_node("--join", f"etcd://{etcd.address}")
    wait_for_members(first, second)

    etcd.kill()
    assert (connect(first)("store"), connect(second)("load")) == (8, 8)
    third = start_node(*join)
    wait_until(lambda: "cannot use etcd" in third.log())
    etcd = cleanup.enter_context(Etcd(tmp_path / "empty", port=etcd.port))
    wait_for_members(first, second, third)
    assert apart.members() == [apart.address]

    wait_until(
        lambda: len(etcd.control("get", "--prefix", "/team a/members").stdout.splitlines()) == 6
    )
    third.stop()
    assert third.address not in etcd.control("get", "--prefix", "/team a/members").stdout


@needs_etcd
def test_a_watch_survives_compaction_and_a_lease_its_end(tmp_path, cleanup, start_node):
    etcd = cleanup.enter_context(Etcd(tmp_path / "etcd"))
    node, watched, missed = (
        start_node("--join", f"etcd://{etcd.address}"),
        start_node(),
        start_node(),
    )
    etcd.control("put", f"/towpath/members/{watched.address}", "{}")
    wait_for_members(node, watched)

    node.freeze()
    etcd.kill()
    etcd = cleanup.enter_context(Etcd(tmp_path / "etcd", port=etcd.port))
    etcd.control("put", f"/towpath/members/{missed.address}", "{}")
    for lease in etcd.control("lease", "list").stdout.splitlines()[1:]:
        assert etcd.control("lease", "revoke", lease).returncode == 0
    header = json.loads(etcd.control("put", "other", "1", "-w", "json").stdout)["header"]
    assert etcd.control("compact", header["revision"]).returncode == 0
    node.thaw()
    wait_for_members(node, watched, missed)
    wait_until(lambda: f"/towpath/members/{node.address}" in etcd.keys_under("/towpath"))


@needs_etcd
def test_etcd_keeps_a_purge_for_a_node_that_comes_back_alone(
    tmp_path, cleanup, start_node, connect
):
    etcd = cleanup.enter_context(Etcd(tmp_path / "etcd"))
    join = ("--join", f"etcd://{etcd.address}")
    disk = ("--disk", tmp_path / "disk", "--disk-size", "2MiB")
    away, other = start_node(*join, *disk), start_node(*join)
    assert connect(away)("store") == 8
    away.stop()
    towpath_json("purge", "--node", other.address)
    wait_until(lambda: etcd.keys_under("/towpath/purges"))
    other.kill()
    assert connect(start_node(*join, *disk))("load") == 0


@needs_etcd
def test_etcd_over_mutual_tls(tmp_path, cleanup, start_node):
    key, certificate = tmp_path / "key.pem", tmp_path / "cert.pem"
    request = "openssl req -x509 -nodes -newkey ec -pkeyopt ec_paramgen_curve:P-256 -subj /O=test"
    names = ["-addext", "subjectAltName=IP:127.0.0.1", "-keyout", key, "-out", certificate]
    subprocess.run([*request.split(), *names], check=True, capture_output=True)
    shutil.copy(certificate, tmp_path / "ca.pem")
    etcd = cleanup.enter_context(Etcd(tmp_path / "etcd", tls=tmp_path))
    join = ("--join", f"etcds://{etcd.address}")
    keys = ("--etcd-ca", certificate, "--etcd-cert", certificate, "--etcd-key", key)
    wait_for_members(start_node(*join, *keys), start_node(*join, *keys))
    untrusting = start_node(*join)
    wait_until(lambda: "certificate" in untrusting.log())
    assert_refused(
        towpath("serve", "--listen", "127.0.0.1:0", *join, "--etcd-ca", "absent"), "absent"
    )


@pytest.mark.skipif(SANITIZED, reason="it takes minutes with sanitizers")
@pytest.mark.skipif(not TRACES.exists(), reason="the traces are not in ../shared")
def test_three_nodes_get_nearly_the_hits_of_one_as_large(start_node):
    replay = ("replay", TRACES / "conversation_trace.jsonl", "--bytes-per-token", 1)
    first = start_node(memory=1_000_000)
    nodes = [first, *(start_node("--join", first.address, memory=1_000_000) for _ in range(2))]
    wait_for_members(*nodes)
    pooled = towpath_json(*replay, "--node", ",".join(node.address for node in nodes))
    assert (
        pooled["hit_blocks"]
        >= 0.95 * towpath_json(*replay, "--capacity-tokens", 3_000_000)["hit_blocks"]
    )
