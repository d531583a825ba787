"""Nodes whose wall clocks are wrong, or jump. libfaketime sets each node's clock."""

from pathlib import Path

import pytest
from processes import SANITIZED, Node, towpath, towpath_json, wait_until

LIBRARY = next(Path("/usr/lib").glob("*/faketime/libfaketimeMT.so.1"), None)

pytestmark = pytest.mark.skipif(
    LIBRARY is None or SANITIZED, reason="it needs libfaketime, and a build with no sanitizer"
)


class Machine:
    """A disk and a clock, which outlive its nodes."""

    def __init__(self, folder, cleanup, offset):
        folder.mkdir()
        self.folder, self.cleanup = folder, cleanup
        self.set_clock(offset)

    def set_clock(self, offset):
        (self.folder / "draft").write_text(offset)
        (self.folder / "draft").rename(self.folder / "clock")

    def start(self, *flags):
        faked = ["env", f"LD_PRELOAD={LIBRARY}", f"FAKETIME_TIMESTAMP_FILE={self.folder}/clock"]
        faked += ["FAKETIME_NO_CACHE=1", "FAKETIME_DONT_FAKE_MONOTONIC=1"]
        faked += ["FAKETIME_FORCE_MONOTONIC_FIX=0"]
        flags += ("--listen", "127.0.0.1:0", "--memory", "256KiB")
        flags += ("--disk", self.folder / "disk", "--disk-size", "2MiB")
        return self.cleanup.enter_context(Node(*flags, prefix=faked))


@pytest.fixture
def machine(tmp_path, cleanup):
    # Credentials that a node makes in the future would not be valid yet.
    assert towpath("credentials", "create").returncode == 0
    return lambda name, offset: Machine(tmp_path / name, cleanup, offset)


def purge(node):
    towpath_json("purge", "--node", node.address, "--salt", "")


@pytest.mark.parametrize("restarts", [False, True])
def test_blocks_that_were_written_ahead_still_expire(machine, connect, restarts):
    own = machine("own", "+1d")
    node = own.start("--ttl", "1h" if restarts else "1s")
    peer = connect(node)
    assert (peer("store"), peer("flush")) == (8, 0)
    if restarts:
        node.stop()
    own.set_clock("+0")
    if restarts:
        node = own.start("--ttl", "1s")
    wait_until(lambda: [tier["blocks"] for tier in node.status()["tiers"]] == [0, 0])


@pytest.mark.parametrize("restarts", [False, True])
def test_a_purge_that_was_made_ahead_takes_no_later_block(machine, connect, restarts):
    own = machine("own", "+1d")
    node = own.start()
    assert connect(node)("store", 1) == 8
    purge(node)
    assert connect(node)("store", 2) == 8
    if restarts:
        node.stop()
    own.set_clock("+0")
    if restarts:
        node = own.start()
    assert connect(node)("store", 3) == 8
    # The second start is once the purge's time has come.
    for offset in ("+0", "+2d"):
        node.stop()
        own.set_clock(offset)
        node = own.start()
        peer = connect(node)
        assert [peer("load", prompt) for prompt in (1, 2, 3)] == [0, 8, 8]


def test_a_member_that_is_ahead_purges_nothing_that_others_store_later(machine, connect):
    own, ahead = machine("own", "+0"), machine("ahead", "+1d").start()
    node = own.start("--join", ahead.address)
    purge(ahead)
    assert connect(node)("store") == 8 and "ahead of this node's" in node.log()
    node.stop()
    assert connect(own.start("--join", ahead.address))("load") == 8


@pytest.mark.parametrize("offset_on_return", ["+1d", "+0"])
def test_a_purge_reaches_a_node_that_was_away_and_ahead(machine, connect, offset_on_return):
    away, other = machine("away", "+1d"), machine("other", "+0").start()
    node = away.start("--join", other.address)
    assert connect(node)("store") == 8
    node.stop()
    purge(other)
    away.set_clock(offset_on_return)
    assert connect(away.start("--join", other.address))("load") == 0
