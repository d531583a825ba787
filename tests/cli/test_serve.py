"""Starting a node, its control port, and its credentials."""

import contextlib
import random
import shutil
import socket
import ssl
import stat
from concurrent.futures import ThreadPoolExecutor

import pytest
from processes import assert_refused, towpath, towpath_json, wait_until


def dial(node):
    return socket.create_connection(("127.0.0.1", node.port), timeout=30)


def drain(connection):
    """Returns all that the node sends before it closes the connection."""
    received = b""
    with contextlib.suppress(ConnectionError, ssl.SSLError):
        while chunk := connection.recv(4096):
            received += chunk
    return received


def test_status_has_the_documented_keys(start_node, connect):
    node = start_node()
    connect(node)("store")
    status = node.status()
    assert status["leases"] == 0
    assert [member["address"] for member in status["members"]] == [node.address]
    (tier,) = status["tiers"]
    wanted = {"name": "memory", "capacity_bytes": 262144, "used_bytes": 32768, "blocks": 8}
    assert tier.items() >= wanted.items()
    assert "test/small  r1" in towpath("status", "--node", node.address).stdout


def test_strangers_cost_one_connection_and_nothing_else(start_node, connect):
    node = start_node()
    client = connect(node)
    wait_until(node.goes_to_sleep)
    descriptors = node.descriptors()
    noise = random.Random(1)
    payloads = [b"GET / HTTP/1.1\r\n\r\n", b"\xff" * 32, b"\x16\x03\x01\x00\x08" + b"\xff" * 8]
    for payload in payloads + [noise.randbytes(20_000) for _ in range(50)]:
        with dial(node) as stranger, contextlib.suppress(ConnectionError):
            stranger.sendall(payload)
            assert len(drain(stranger)) < 16
    assert client("store") == 8
    wait_until(lambda: node.descriptors() == descriptors)
    assert node.status()["clients"] == 1


def test_silent_connections_are_bounded_cost_no_cpu_and_hold_nobody_up(start_node, cleanup):
    node = start_node()
    strangers = [cleanup.enter_context(dial(node)) for _ in range(300)]
    assert node.status()["leases"] == 0
    assert node.descriptors() < 200
    wait_until(node.goes_to_sleep)
    assert drain(strangers[-1]) == b""


def test_forty_tcp_clients_take_no_more_threads_than_four(start_node, connect):
    node = start_node(memory="4MiB")
    clients = []

    def threads_with(count):
        clients.extend(connect(node, transport="tcp") for _ in range(count - len(clients)))
        for verb in ("store", "load"):
            for number, client in enumerate(clients):
                client.begin(verb, 100 * count + number)
            assert [client.answer() for client in clients] == [8] * count
        assert node.status()["clients"] == count
        return node.threads()

    with_four = threads_with(4)
    assert threads_with(40) <= with_four
    wait_until(node.goes_to_sleep)


def test_tls_without_a_certificate_gets_nothing(start_node):
    node = start_node()
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname = False
    context.verify_mode = ssl.CERT_NONE
    with context.wrap_socket(dial(node)) as stranger:
        assert drain(stranger) == b""
    wait_until(lambda: "different credentials" in node.log())


def test_other_credentials_are_refused_with_a_message_on_both_sides(
    start_node, tmp_path, monkeypatch
):
    node = start_node()
    other = start_node("--credentials", tmp_path / "other")
    assert_refused(towpath("status", "--node", other.address), "different credentials", status=1)
    wait_until(lambda: "different credentials" in other.log())
    assert towpath_json("status", "--node", other.address, "--credentials", tmp_path / "other")
    monkeypatch.setenv("TOWPATH_CREDENTIALS", str(tmp_path / "other"))
    assert other.status()["leases"] == 0
    assert towpath("status", "--node", node.address).returncode == 1


def test_nodes_that_start_together_share_one_set_of_private_credentials(start_node, tmp_path):
    with ThreadPoolExecutor(4) as pool:
        nodes = list(pool.map(lambda _: start_node(), range(4)))
    assert all(node.status()["members"] for node in nodes)
    folder = tmp_path / "config/towpath/credentials"
    assert stat.S_IMODE(folder.stat().st_mode) == 0o700
    assert stat.S_IMODE((folder / "key.pem").stat().st_mode) == 0o600


def test_credentials_saved_on_windows_work_and_are_read_only_once(start_node, tmp_path):
    start_node("--credentials", tmp_path / "a").stop()
    for file in (tmp_path / "a").iterdir():
        file.write_bytes(b"\xef\xbb\xbf" + file.read_bytes().replace(b"\n", b"\r\n"))
    node = start_node("--credentials", tmp_path / "a")
    shutil.move(tmp_path / "a", tmp_path / "b")
    assert towpath_json("status", "--node", node.address, "--credentials", tmp_path / "b")


@pytest.mark.parametrize("name", ["ca.pem", "cert.pem", "key.pem"])
@pytest.mark.parametrize("damage", ["missing", "garbled", "foreign"])
def test_damaged_credentials_stop_the_start_and_stay_untouched(start_node, tmp_path, name, damage):
    folder = tmp_path / "a"
    start_node("--credentials", folder).stop()
    (folder / name).unlink()
    if damage == "garbled":
        (folder / name).write_text("not PEM")
    if damage == "foreign":
        start_node("--credentials", tmp_path / "b").stop()
        shutil.copy(tmp_path / "b" / name, folder)
    before = {file: file.read_bytes() for file in folder.iterdir()}
    done = towpath("serve", "--listen", "127.0.0.1:0", "--memory", "1m", "--credentials", folder)
    assert_refused(done, str(folder), status=1)
    assert {file: file.read_bytes() for file in folder.iterdir()} == before


def test_a_socket_file_gets_its_mode_and_survives_a_kill(start_node, connect, tmp_path_factory):
    path = tmp_path_factory.mktemp("s") / "a b{}.sock"
    first = start_node("--socket", path, "--socket-mode", "660")
    assert stat.S_IMODE(path.stat().st_mode) == 0o660
    second = towpath("serve", "--listen", "127.0.0.1:0", "--memory", "1m", "--socket", path)
    assert_refused(second, "another process listens", status=1)
    first.kill()
    restarted = start_node("--socket", path, listen=first.address)
    assert connect(restarted)("store") == 8
    restarted.stop()
    assert not path.exists()


def test_a_start_that_cannot_work_says_why(start_node, tmp_path):
    node = start_node()
    (tmp_path / "notes").write_text("keep")
    serve = ("serve", "--listen", "127.0.0.1:0")
    assert_refused(towpath("serve", "--listen", node.address), node.address, "in use", status=1)
    assert_refused(towpath(*serve, "--memory", "900TiB"), "900 TiB", "available", status=1)
    assert_refused(
        towpath(*serve, "--memory", "1m", "--socket", "notes", cwd=tmp_path), "not a socket"
    )
    assert (tmp_path / "notes").read_text() == "keep"


def test_a_client_over_the_limit_is_refused(start_node, connect):
    node = start_node("--max-clients", "1")
    connect(node)
    assert_refused(towpath("replay", "--node", node.address), "max_clients", status=1)


def test_an_absent_or_frozen_node_is_an_error_that_names_it(start_node):
    node = start_node()
    node.freeze()
    assert_refused(towpath("status", "--node", node.address), node.address, "not answer", status=1)
    node.kill()
    assert_refused(towpath("status", "--node", node.address), node.address, "refused", status=1)


def test_host_names_and_ipv6_work(start_node):
    assert towpath_json("status", "--node", f"localhost:{start_node().port}")
    try:
        socket.create_server(("::1", 0), family=socket.AF_INET6).close()
    except OSError:
        pytest.skip("this machine has no IPv6 loopback")
    assert start_node(listen="[::1]:0").status()["members"][0]["address"].startswith("[::1]:")
