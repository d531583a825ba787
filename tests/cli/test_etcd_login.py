"""A real etcd with authentication on, behind proxy settings, and with servers that are down."""

import json
from pathlib import Path

import pytest
from etcd import MISSING, Etcd
from processes import assert_refused, free_port, towpath, wait_until

pytestmark = pytest.mark.skipif(MISSING, reason="it needs Debian's etcd-server and etcd-client")

PASSWORD = 'hunter2 "ö" \\:@'
QUICK_LOGINS = ("--bcrypt-cost", "4")


def problem_of(node):
    return " ".join(each["message"] for each in node.status()["members"][0]["warnings"])


def test_a_node_logs_in_and_does_so_again_when_its_token_ends(
    tmp_path, cleanup, start_node, monkeypatch
):
    etcd = cleanup.enter_context(Etcd(tmp_path / "etcd", extra=QUICK_LOGINS))
    join = ("--join", f"etcd://{etcd.address}")
    (tmp_path / "password").write_text(PASSWORD + "\r\n", encoding="utf-8-sig")
    login = ("--etcd-user", "cache", "--etcd-password-file", tmp_path / "password")
    first = start_node(*join, *login, "--log-level", "debug")
    assert problem_of(first) == ""

    for command in (
        ("user", "add", "root:root"),
        ("user", "grant-role", "root", "root"),
        ("user", "add", "cache", "--new-user-password", PASSWORD),
        ("role", "add", "cache"),
        ("role", "grant-permission", "cache", "--prefix", "readwrite", "/towpath/"),
        ("user", "grant-role", "cache", "cache"),
        ("auth", "enable"),
    ):
        assert etcd.control(*command).returncode == 0, command
    monkeypatch.setenv("TOWPATH_ETCD_PASSWORD", PASSWORD)
    second = start_node(*join, "--etcd-user", "cache")
    wait_until(lambda: len(first.members()) == 2)

    monkeypatch.setenv("TOWPATH_ETCD_PASSWORD", "hunter2")
    refused = {
        "give etcd_user": start_node(*join),
        "check etcd_user and its password": start_node(*join, "--etcd-user", "cache"),
        'the prefix "/other/"': start_node(join[0], join[1] + "/other", *login),
    }
    for words, node in refused.items():
        wait_until(lambda words=words, node=node: words in problem_of(node) and words in node.log())

    # A new password ends the user's tokens. The node then finds itself unlisted, or its watch cut.
    root = ("--user", "root:root")
    (tmp_path / "password").write_text("hunter2-next")
    assert etcd.control(*root, "user", "delete", "cache").returncode == 0
    assert etcd.control(*root, "user", "add", "cache:hunter2-next").returncode == 0
    assert etcd.control(*root, "user", "grant-role", "cache", "cache").returncode == 0
    etcd.kill()
    etcd = cleanup.enter_context(Etcd(tmp_path / "etcd", port=etcd.port, extra=QUICK_LOGINS))
    key, third = f"/towpath/members/{first.address}", start_node()
    assert etcd.control(*root, "del", key).returncode == 0
    assert etcd.control(*root, "put", f"/towpath/members/{third.address}", "{}").returncode == 0
    wait_until(lambda: third.address in first.members())
    wait_until(lambda: key in etcd.control(*root, "get", key).stdout)
    for node in (first, second, *refused.values()):
        shown = node.log() + json.dumps(node.status())
        assert "hunter2" not in shown + Path(f"/proc/{node.pid}/cmdline").read_text()


def test_a_password_is_needed_and_is_not_taken_in_the_address(monkeypatch):
    monkeypatch.delenv("TOWPATH_ETCD_PASSWORD", raising=False)
    serve, etcd = ("serve", "--listen", "127.0.0.1:0", "--join"), f"127.0.0.1:{free_port()}"
    assert_refused(towpath(*serve, f"etcd://{etcd}", "--etcd-user", "u"), "needs a password")
    for scheme in ("etcd://", ""):
        done = towpath(*serve, f"{scheme}u:hunter2@{etcd}")
        assert_refused(done, "etcd_password_file")
        assert "hunter2" not in done.stderr


def test_a_dead_first_server_and_a_proxy_in_the_environment_change_nothing(
    tmp_path, cleanup, start_node, monkeypatch
):
    etcd = cleanup.enter_context(Etcd(tmp_path / "etcd"))
    dead = f"127.0.0.1:{free_port()}"
    for name in ("http_proxy", "HTTP_PROXY", "all_proxy"):
        monkeypatch.setenv(name, f"http://{dead}")
    for name in ("no_proxy", "NO_PROXY"):
        monkeypatch.delenv(name, raising=False)
    nodes = [start_node("--join", f"etcd://{dead},{etcd.address}") for _ in range(2)]
    wait_until(lambda: len(nodes[0].members()) == 2)
    assert not any("cannot use etcd" in each.log() for each in nodes)


def test_nodes_that_list_one_address_both_warn(tmp_path, cleanup, start_node):
    etcd = cleanup.enter_context(Etcd(tmp_path / "etcd"))
    flags = ("--join", f"etcd://{etcd.address}", "--advertise", f"127.0.0.1:{free_port()}")
    killed = start_node(*flags)
    wait_until(lambda: etcd.keys_under("/towpath/members"))
    killed.kill()
    before = etcd.control("get", "--prefix", "/towpath/members").stdout
    first = start_node(*flags)
    wait_until(lambda: etcd.control("get", "--prefix", "/towpath/members").stdout != before)
    assert "same address" not in first.log()
    second = start_node(*flags)
    wait_until(lambda: all("same address" in each.log() for each in (first, second)))
