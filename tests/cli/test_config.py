"""Flags, the configuration file, and the small commands."""

import subprocess

import pytest
from processes import TOWPATH, Node, assert_refused, towpath, towpath_json

CONFIG = (
    '# größe\nlisten = "127.0.0.1:0"\n\nmemory = "3MiB"\nsocket_mode = 0o660\nlease_timeout = 1.5\n'
)


def check(tmp_path, content):
    (tmp_path / "node.toml").write_bytes(content)
    return towpath("config", "check", "node.toml", cwd=tmp_path)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_a_file_reads_the_same_however_it_was_saved(tmp_path, encoding, newline):
    done = check(tmp_path, CONFIG.replace("\n", newline).encode(encoding))
    assert done.stdout == "ok: a node on 127.0.0.1:0 with 3 MiB of memory\n"


def test_the_default_is_loopback(tmp_path):
    assert check(tmp_path, b"").stdout.startswith("ok: a node on 127.0.0.1:")


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ('memroy = "1g"', 'unknown key "memroy"; did you mean "memory"?'),
        ("socket-mode = 600", 'did you mean "socket_mode"?'),
        ('[node]\nmemory = "1g"', 'unknown table "node"; keys go at the top level'),
        ('memory = "lots"', 'memory: "lots" is not a size'),
        ("memory = -1", "is not a size"),
        ("memory = 4", "give it a unit"),
        ("memory = true", "must be a string or a number"),
        ("memory = 4GiB", "not valid TOML"),
        ('policy = "mru"', 'named "mru"; known: learned, lru'),
        ("listen = 7411", "is not HOST:PORT"),
        ("socket_mode = 999", "not an octal mode"),
        ('lease_timeout = "1ms"', "from 100ms"),
        ("tenant_quota = 0", "write none for no limit"),
        ('quota.memory.team = "1g"', "is not like TIER.default=SIZE or TIER.tenants.NAME=SIZE"),
        ('quota.memory.tenants.team = "lots"', 'memory.tenants.team: "lots" is not a size'),
        ("rdma_service_level = 16", "rdma_service_level is 16; it must be from 0 to 15"),
        ('rdma_traffic_class = "high"', "rdma_traffic_class: "),
        ("data_port = 70000", "data_port: "),
        ('"\\u001b[2J" = 1', 'unknown key "\\x1b[2J"'),
        pytest.param("a." * 100_000 + "a = 1", "dots", id="deep keys"),
        pytest.param("memory = " + "[" * 100_000, "not valid TOML", id="deep lists"),
    ],
)
def test_a_bad_line_is_an_error_with_file_line_and_cause(tmp_path, line, message):
    assert_refused(check(tmp_path, f"\n{line}\n".encode()), "error: node.toml:2: ", message)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ('quota.disk.default = "1g"', 'a quota for the tier "disk", but the node has only: memory'),
        ("data_port = 7410", 'the ports 7410 to 7414, and "127.0.0.1:7411" is among them'),
        ("data_port = 65533", "as the first of 5, it is at most 65531"),
    ],
)
def test_settings_that_do_not_go_together_are_refused(tmp_path, line, message):
    assert_refused(check(tmp_path, line.encode()), message)


def test_a_file_that_cannot_be_read_is_named(tmp_path):
    assert_refused(towpath("config", "check", tmp_path / "absent"), "absent", "No such file")
    assert_refused(towpath("config", "check", tmp_path), "Is a directory")
    assert_refused(towpath("config", "check", "/dev/zero"), "limit of 1 MiB")


def test_flags_beat_the_file_which_beats_the_defaults(tmp_path):
    (tmp_path / "node.toml").write_text(CONFIG)
    for flags, capacity in ((), 3 << 20), (("--memory", "2MB"), 2_000_000):
        with Node(*flags, "--config", tmp_path / "node.toml") as node:
            assert node.status()["tiers"][0]["capacity_bytes"] == capacity


def test_a_node_whose_cards_are_missing_starts_and_says_so(tmp_path):
    (tmp_path / "node.toml").write_text(CONFIG + 'rdma_device = ["absent0", "absent1"]\n')
    for flags, name in ((), "absent1"), (("--rdma-device", "absent2,absent3"), "absent3"):
        with Node(*flags, "--config", tmp_path / "node.toml") as node:
            (warning,) = (each for each in node.status()["warnings"] if each["subject"] == "rdma")
            assert warning["kind"] == "transport_left_out" and name in warning["message"]


@pytest.mark.parametrize(
    "arguments",
    [
        "",
        "dance",
        "serve --memory",
        "serve --memory lots",
        "serve --colour",
        "status --node nowhere",
        "bench everything",
        "config",
        "replay --policy mru",
        "replay --capacity-tokens -5",
        "replay --capacity-tokens 511",
        "replay --bytes-per-token 0",
        "replay --bytes-per-token 1.5",
    ],
)
def test_bad_usage_exits_with_2(arguments):
    assert_refused(towpath(*arguments.split()))


def test_backends_are_listed_with_reasons():
    rows = {(row["kind"], row["name"]): row for row in towpath_json("backends")}
    for backend in ("transport", "shm"), ("tier", "memory"), ("copy", "portable"):
        assert rows[backend]["available"]
    assert all(row["available"] != bool(row["reason"]) for row in rows.values())


def test_a_result_that_cannot_be_written_is_a_failure():
    with open("/dev/full", "w") as full:
        assert subprocess.run([TOWPATH, "backends"], stdout=full).returncode == 1
