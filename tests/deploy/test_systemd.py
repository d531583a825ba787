"""The unit, and what a node tells its service manager."""

import os
import re
import signal
import socket
import subprocess
from pathlib import Path

import pytest
from processes import ROOT, TOWPATH, Process, run, wait_until
from tools import block_with, needs, needs_namespaces


@needs("systemd-analyze")
def test_systemd_finds_no_fault_in_the_unit(tmp_path):
    text = (ROOT / "deploy/towpath.service").read_text()
    unit = tmp_path / "towpath.service"
    unit.write_text(text.replace("/usr/local/bin/towpath", str(TOWPATH)))
    done = subprocess.run(["systemd-analyze", "verify", unit], capture_output=True, text=True)
    assert done.returncode == 0 and "towpath.service" not in done.stderr, done.stderr


def test_the_settings_are_valid_with_their_examples_too(tmp_path):
    text, examples = re.subn(r"(?m)^# (\w+ = )", r"\1", (ROOT / "deploy/towpath.toml").read_text())
    (tmp_path / "towpath.toml").write_text(text)
    assert examples == 3 and run(TOWPATH, "config", "check", tmp_path / "towpath.toml")


@pytest.mark.parametrize("abstract", [False, True], ids=["path", "abstract"])
def test_a_node_says_when_it_is_ready_and_when_it_stops(
    tmp_path, monkeypatch, cleanup, start_node, abstract
):
    name = f"@towpath-test-{os.getpid()}" if abstract else str(tmp_path / "notify")
    manager = cleanup.enter_context(socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM))
    manager.bind(re.sub("^@", "\0", name))
    manager.settimeout(30)
    monkeypatch.setenv("NOTIFY_SOCKET", name)
    node = start_node()
    assert b"READY=1" in manager.recv(4096).splitlines()
    node.stop()
    assert b"STOPPING=1" in manager.recv(4096).splitlines()


@pytest.fixture
def cgroup():
    """A new one below this process's own."""
    mounts = re.findall(r"(?m)^\S+ (\S+) cgroup2 rw", Path("/proc/self/mounts").read_text())
    own = re.findall(r"(?m)^0::/(.*)", Path("/proc/self/cgroup").read_text())
    if not (mounts and own and os.access(Path(mounts[0], own[0]), os.W_OK)):
        pytest.skip("it needs a cgroup of version 2 that it may write to")
    folder = Path(mounts[0], own[0], f"towpath-test-{os.getpid()}")
    folder.mkdir()
    yield folder
    wait_until(lambda: "populated 0" in (folder / "cgroup.events").read_text())
    for each, _, _ in os.walk(folder, topdown=False):
        os.rmdir(each)


@pytest.fixture
def booted(tmp_path, cgroup):
    """Runs shell commands on a machine whose first process is systemd."""
    enter = ("sh", "-ec", 'echo $$ >"$0/cgroup.procs"; exec "$@"', cgroup)
    apart = [
        "unshare",
        "--pid",
        "--mount-proc",
        "--net",
        "--ipc",
        "--uts",
        "--cgroup",
        "--kill-child",
    ]
    boot = Path(__file__).with_name("boot_systemd")
    with Process(*enter, *apart, boot, tmp_path, TOWPATH) as machine:
        first = cgroup / "init.scope/cgroup.procs"

        def has_started():
            assert machine.process.poll() is None, machine.log()
            return first.exists() and set(first.read_text().split()) - {str(machine.pid), "0"}

        wait_until(has_started)
        pid = min(map(int, has_started()))
        inside = ("nsenter", f"--target={pid}", "--mount", "--pid", "--net", "--ipc", "--uts")
        inside += ("env", "-iC", "/run/checkout", "PATH=/usr/local/bin:/usr/sbin:/usr/bin:/bin")

        def shell(script):
            command = [*inside, "bash", "-ec", script]
            return subprocess.run(command, capture_output=True, text=True)

        try:
            wait_until(lambda: shell("systemctl is-system-running").returncode == 0)
            yield shell
        finally:
            os.kill(pid, signal.SIGKILL)
            machine.process.wait()


@needs_namespaces
@needs("systemctl", "/lib/systemd/systemd", "useradd", "setpriv", "ss")
def test_the_docs_commands_give_a_service_that_restarts_and_serves_its_group(booted):
    def succeeds(script):
        done = booted(script)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    def state(key):
        return succeeds(f"systemctl show towpath --value --property {key}").strip()

    status = "towpath status --credentials /etc/towpath/credentials"
    assert re.search(r":7411 +ready", succeeds(block_with("systemctl enable")))
    ports = set(re.findall(r":(\d+) ", succeeds("ss -Hltn")))
    assert {"7411", "7412", "7413", "7414"} <= ports <= set(map(str, range(7411, 7418)))

    succeeds(
        """printf 'disk = "/var/cache/towpath"\\ndisk_size = "16MiB"\\n' >>/etc/towpath/*.toml"""
    )
    assert "disk" in succeeds(f"systemctl restart towpath; {status}")
    engine = "setpriv --reuid=1234 --regid=1234 --groups=towpath towpath replay /run/trace.jsonl"
    engine += " --node /run/towpath/node.sock --credentials /etc/towpath/credentials"
    succeeds(f"""echo '{{"hash_ids": [1, 2]}}' >/run/trace.jsonl; {engine}""")
    assert "2 (100.0%)" in succeeds(f"systemctl restart towpath; {engine}")

    succeeds("systemctl kill --signal=KILL towpath")
    wait_until(lambda: (state("NRestarts"), state("ActiveState")) == ("1", "active"))
    succeeds("systemctl stop towpath")
    assert state("Result") == "success"

    assert booted("echo 'memroy = 1' >>/etc/towpath/*.toml; systemctl start towpath").returncode
    assert (state("ActiveState"), state("ExecMainStatus")) == ("failed", "2")
