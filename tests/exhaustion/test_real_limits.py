"""The kernel's own limits, and standard streams in every state."""

import contextlib
import os
import resource
import socket
import subprocess
import urllib.request
from pathlib import Path

import pytest
from processes import BUILD, TOWPATH, free_port, run, towpath, wait_until


def use(*arguments, limit=None, **options):
    prefix = ["prlimit", limit] if limit else []
    command = [*prefix, BUILD / "bin/short_user", *map(str, arguments)]
    return subprocess.run(command, stderr=subprocess.PIPE, text=True, timeout=60, **options)


def shortages(node):
    found = [each for each in node.status()["warnings"] if each["kind"] == "shortage"]
    return {each["subject"]: each["count"] for each in found}


@pytest.mark.parametrize(
    ("limit", "values", "cure"),
    [
        ("nofile", range(8, 70, 3), "ulimit -n"),
        ("as", range(60 << 20, 700 << 20, 37 << 20), "ulimit -v"),
        ("fsize", [0, 1 << 20, 1 << 30], "ulimit -f"),
    ],
)
def test_a_relay_under_a_limit_names_it(limit, values, cure):
    assert use("relay", "shm").returncode == 0
    runs = [use("relay", "shm", limit=f"--{limit}={value}") for value in values]
    # With 127, the loader could not map the program's libraries.
    assert {done.returncode for done in runs} - {127} == {0, 3}, [done.stderr for done in runs]
    assert any(cure in done.stderr for done in runs)


def test_a_node_over_the_limit_on_file_size_names_it():
    done = subprocess.run(
        ["prlimit", "--fsize=65536", TOWPATH, "serve", "--listen", "127.0.0.1:0"],
        capture_output=True,
        text=True,
    )
    assert done.returncode == 1 and "ulimit -f" in done.stderr


def test_a_node_with_no_thread_to_spare_serves_new_tcp_clients(start_node, connect):
    node = start_node()
    wait_until(node.goes_to_sleep)
    # The limit on processes does not bind root, so this leaves no room for another stack.
    size = int(Path(f"/proc/{node.pid}/statm").read_text().split()[0]) * resource.getpagesize()
    resource.prlimit(node.pid, resource.RLIMIT_AS, (size + (7 << 20), resource.RLIM_INFINITY))
    for prompt in range(1, 4):
        peer = connect(node, transport="tcp")
        assert peer("store", prompt) == peer("load", prompt) == 8
    assert "cannot start the thread" in node.log()
    resource.prlimit(node.pid, resource.RLIMIT_AS, (resource.RLIM_INFINITY,) * 2)
    assert shortages(node)["threads"] > 0


def test_a_node_whose_address_space_is_over_its_limit_serves_on(start_node, connect):
    node = start_node()
    peer = connect(node)
    resource.prlimit(node.pid, resource.RLIMIT_AS, (1 << 20, resource.RLIM_INFINITY))
    stored = peer("store")
    assert stored == 8 or stored.startswith("out_of_memory")
    resource.prlimit(node.pid, resource.RLIMIT_AS, (resource.RLIM_INFINITY,) * 2)
    assert peer("store", 2, 40) == peer("load", 2, 40) == 40
    assert peer("load") == (8 if stored == 8 else 0)


def test_a_node_out_of_descriptors_warns_refuses_at_once_and_recovers(start_node, connect):
    port = free_port()
    node = start_node("--http", f"127.0.0.1:{port}")
    early = connect(node)
    limits = resource.prlimit(node.pid, resource.RLIMIT_NOFILE)
    # Its control connection closes when it has been idle, which would leave a number free.
    wait_until(lambda: not run("ss", "-Htn", f"sport = :{node.port}"))
    numbers = {int(name) for name in os.listdir(f"/proc/{node.pid}/fd")}
    lowest_free = min(set(range(1000)) - numbers)
    resource.prlimit(node.pid, resource.RLIMIT_NOFILE, (lowest_free, limits[1]))

    refused = towpath("status", "--node", node.address)
    assert refused.returncode == 1 and "out of descriptors" in refused.stderr
    with socket.create_connection(("127.0.0.1", port), timeout=5) as probe:
        assert probe.recv(1) == b""
    assert "refused a connection: Too many open files" in node.log()
    assert early("store") == early("load") == 8

    resource.prlimit(node.pid, resource.RLIMIT_NOFILE, limits)
    assert connect(node)("load") == 8
    assert urllib.request.urlopen(f"http://127.0.0.1:{port}/metrics").status == 200
    assert shortages(node)["descriptors"] >= 2


@contextlib.contextmanager
def node_with(stderr):
    """Gives the process, with the address that `Peer` looks for."""
    flags = ["--listen", "127.0.0.1:0", "--memory", "256KiB", "--log-level", "debug"]
    with subprocess.Popen(
        [TOWPATH, "serve", *flags], stdout=subprocess.PIPE, stderr=stderr, text=True
    ) as node:
        try:
            node.address = node.stdout.readline().split()[1]
            yield node
            node.terminate()
            assert node.wait(30) == 0
        finally:
            node.kill()


def test_a_node_whose_stderr_nobody_reads_drops_lines_and_serves(connect):
    with node_with(subprocess.PIPE) as node:
        peer = connect(node)
        assert peer("store") == 8
        assert all(peer("lookup", timeout_ms=10_000) == 8 for _ in range(15_000))
        os.set_blocking(node.stderr.fileno(), False)
        heard = bytearray()

        def has_said_so():
            heard.extend(node.stderr.buffer.read() or b"")
            peer("lookup")
            return b"lines of this log, since stderr did not take them" in heard

        wait_until(has_said_so)
        # It also stops while the pipe is full.
        assert all(peer("lookup") == 8 for _ in range(2_000))


def test_a_node_whose_stderr_has_no_reader_serves(connect):
    with node_with(subprocess.PIPE) as node:
        node.stderr.close()
        assert connect(node)("store") == 8


def test_closed_standard_streams_never_become_memory_or_sockets(tmp_path):
    port = free_port()
    command = f'exec "$0" serve --listen 127.0.0.1:{port} --memory 256KiB <&- >&- 2>&-'
    with subprocess.Popen(["sh", "-c", command, TOWPATH]) as node:
        try:
            wait_until(lambda: towpath("status", "--node", f"127.0.0.1:{port}").returncode == 0)
            assert {os.readlink(f"/proc/{node.pid}/fd/{each}") for each in range(3)} == {"/"}
            assert use("cache", f"127.0.0.1:{port}", "shm").returncode == 0
        finally:
            node.kill()
