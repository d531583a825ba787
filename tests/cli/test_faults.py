"""Clients and nodes that die, hang and damage memory."""

import mmap
import os
import random
import time
from pathlib import Path

from processes import wait_until


def test_a_prompt_from_another_process_is_a_hit(start_node, connect):
    node = start_node()
    assert connect(node)("store") == 8
    assert connect(node)("load") == 8


def test_pins_and_space_return_when_their_holder_is_killed(start_node, connect):
    node = start_node("--lease-timeout", "1h")
    reader, writer, other = connect(node), connect(node), connect(node)
    assert reader("store", 1, 32) == reader("pin", 1, 32) == writer("allocate", 2, 32) == 32
    other.begin("store", 3, 64)
    wait_until(lambda: node.status()["waiting_stores"] == 1)
    assert node.status()["leases"] == 2
    writer.kill()
    assert other.answer() == 32
    reader.kill()
    wait_until(lambda: node.status()["leases"] == 0)
    assert other("lookup", 2, 32) == 0
    assert other("store", 4, 64) == 64


def test_a_forked_child_does_not_keep_a_dead_clients_leases(start_node, connect):
    node = start_node("--lease-timeout", "1h")
    client = connect(node)
    assert client("allocate") == 8
    assert client("fork") > 0
    client.kill()
    wait_until(lambda: node.status()["leases"] == 0)


def test_a_live_client_keeps_its_pins_past_the_lease_timeout(start_node, connect):
    node = start_node("--lease-timeout", "1s")
    client = connect(node)
    assert client("store") == client("pin") == 8
    time.sleep(2)
    assert node.status()["leases"] == 1


def test_a_frozen_reader_loses_its_pins_and_then_gets_a_miss(start_node, connect):
    node = start_node("--lease-timeout", "500ms")
    reader, other = connect(node), connect(node)
    assert reader("store", 1, 64) == reader("pin", 1, 64) == 64
    reader.freeze()
    assert other("store", 2, 40) == 40
    reader.thaw()
    assert reader("load_held", 1, 64) == 24
    assert node.status()["counters"]["checksum_failures"] == 0


def test_a_frozen_writers_space_is_quarantined_until_it_answers(start_node, connect):
    node = start_node("--lease-timeout", "500ms")
    writer, other = connect(node), connect(node)
    assert writer("allocate", 1, 16) == 16
    writer.freeze()
    wait_until(lambda: [each["bytes"] for each in node.status()["quarantined"]] == [16 * 4096])
    assert other("store", 2, 64) == 48
    writer.thaw()
    assert writer("store_held", 1, 16).startswith("stale_handle")
    assert other("load", 2, 64) == 48
    status = node.status()
    assert (status["leases"], status["quarantined"]) == (0, [])


def test_a_store_into_a_fully_pinned_node_sleeps_until_its_deadline(start_node, connect):
    node = start_node("--lease-timeout", "1h")
    holder, writer = connect(node), connect(node)
    assert holder("store", 1, 64) == holder("pin", 1, 64) == 64
    assert writer("store", 2, 1, timeout_ms=100).startswith("timeout")
    writer.begin("store", 2, 1)
    wait_until(lambda: node.status()["waiting_stores"] == 1)
    wait_until(node.goes_to_sleep)
    wait_until(writer.goes_to_sleep)


def test_a_flipped_byte_is_a_miss_and_is_counted(start_node, connect):
    node = start_node()
    client = connect(node)
    assert client("store") == 8
    descriptors = Path(f"/proc/{node.pid}/fd").iterdir()
    arena = next(path for path in descriptors if "towpath-arena" in os.readlink(path))
    with arena.open("r+b") as file, mmap.mmap(file.fileno(), 0) as memory:
        memory[5 * 4096 + 1234] ^= 1
    assert client("load") == 5
    assert client("lookup") == 5
    assert node.status()["counters"]["checksum_failures"] == 1
    assert client("store") == 1
    assert client("load") == 8


def test_calls_to_a_frozen_node_end_by_their_deadline_and_leak_nothing(start_node, connect):
    node = start_node()
    client = connect(node)
    assert client("store") == 8
    node.freeze()
    for verb in ("lookup", "load", "pin", "allocate", "store"):
        assert client(verb, 1, 16, timeout_ms=50).startswith("timeout")
    node.thaw()
    assert client("load", 1, 16) == 8
    wait_until(lambda: node.status()["leases"] == 0)


def test_a_killed_node_ends_waiting_calls_and_leaves_no_shared_memory(start_node, connect):
    node = start_node()
    client = connect(node)
    assert client("store") == 8
    # Memory that has no name ends with its last user. Other programs write to /dev/shm too, so a
    # listing of it proves nothing.
    mappings = Path(f"/proc/{node.pid}/maps").read_text().splitlines()
    shared = [line for line in mappings if line.split()[1].endswith("s")]
    assert any("/memfd:" in line for line in shared)
    assert [line for line in shared if " /dev/shm/" in line and "(deleted)" not in line] == []
    node.freeze()
    client.begin("load", timeout_ms=3_600_000)
    node.kill()
    assert client.answer().startswith(f"peer_lost: lost node {node.address}")


def test_random_kills_and_freezes_give_no_wrong_byte_and_leave_no_lease(start_node, connect):
    choices = random.Random(1)
    node = start_node("--lease-timeout", "100ms", memory="400KiB")
    node.status()
    wait_until(node.goes_to_sleep)
    descriptors = node.descriptors()
    for _ in range(8):
        clients = [connect(node) for _ in range(3)]
        for client in clients:
            client.begin("churn", 0, 20, timeout_ms=400)
        time.sleep(choices.uniform(0.01, 0.1))
        clients[0].freeze()
        time.sleep(choices.uniform(0, 0.1))
        clients[1].kill()
        time.sleep(0.15)
        clients[0].thaw()
        for survivor in (clients[0], clients[2]):
            hits = survivor.answer()
            assert isinstance(hits, int), hits
            survivor.kill()
    wait_until(lambda: node.status()["clients"] == 0)
    status = node.status()
    assert (status["leases"], status["counters"]["checksum_failures"]) == (0, 0)
    assert status["counters"]["hit_blocks"] > 0
    wait_until(lambda: node.descriptors() == descriptors)
