"""The disk tier, with real nodes, files and kills."""

import json
import os
import random
import shutil
import subprocess
import time

import pytest
from processes import (
    ROOT,
    SANITIZED,
    TOWPATH,
    TRACES,
    Node,
    Peer,
    assert_refused,
    towpath,
    towpath_json,
    wait_until,
)

BLOCKS = 8


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "größe, 100% {disk}"


@pytest.fixture
def start(start_node, folder):
    return lambda *flags, size="2MiB", **options: start_node(
        "--disk", folder, "--disk-size", size, "--policy", "lru", *flags, **options
    )


def serve(*flags):
    return towpath("serve", "--listen", "127.0.0.1:0", "--memory", "1MiB", *flags, timeout=30)


def fill(node, prompts):
    with Peer(node) as peer:
        for prompt in prompts:
            assert peer("store", prompt) == BLOCKS
            assert peer("flush") == 0


def hits(node, prompts):
    """The peer answers with text if any byte is wrong, and then the sum fails."""
    with Peer(node) as peer:
        return sum(peer("load", prompt) for prompt in prompts)


def snapshot(folder):
    return {path.name: (path.read_bytes(), path.stat().st_mtime_ns) for path in folder.iterdir()}


@pytest.mark.parametrize("flags", [(), ("--disk-filter", "true"), ("--disk-io-uring", "false")])
def test_a_clean_stop_writes_out_what_is_only_in_memory(start, connect, flags):
    node = start(*flags)
    assert connect(node)("store", 1, 60) == 60
    node.stop()
    assert connect(start())("load", 1, 60) == 60


def test_what_a_flush_covered_survives_kills_at_random_points(folder):
    choices = random.Random(1)
    flags = ["--listen", "127.0.0.1:0", "--memory", "256KiB", "--policy", "lru"]
    first, flushed = 1, 0
    for _ in range(20 if SANITIZED else 200):
        with Node(*flags, "--disk", folder, "--disk-size", "2MiB") as node, Peer(node) as peer:
            for prompt in range(flushed + 1, flushed + 4):
                assert peer("load", prompt) in range(BLOCKS + 1)
            for prompt in range(max(first, flushed - 12), flushed + 1):
                assert peer("load", prompt) == BLOCKS
            first = flushed + 10
            peer.begin("stream", first)
            time.sleep(choices.uniform(0, 0.05))
            node.kill()
            flushed = peer.answer()
    assert flushed > 200


def test_ten_times_the_budget_across_restarts_stays_within_it(start, folder):
    for life in range(5):
        node = start(size="1MiB")
        fill(node, range(life * 64 + 1, life * 64 + 65))
        node.kill() if life % 2 else node.stop()
        used = [path.stat() for path in (folder, *folder.iterdir())]
        assert sum(max(each.st_size, each.st_blocks * 512) for each in used) <= 1 << 20
    assert hits(start(size="1MiB"), range(300, 321)) == 21 * BLOCKS


def test_several_directories_share_the_size_and_one_can_be_lost(start_node, tmp_path):
    flags = ("--disk", tmp_path / "a", "--disk", tmp_path / "b", "--disk-size", "4MiB")
    node = start_node(*flags)
    fill(node, range(1, 41))
    node.kill()
    assert sum(path.stat().st_size for path in tmp_path.glob("?/*.pool")) <= 4 << 20
    shutil.rmtree(tmp_path / "a")
    assert 0 < hits(start_node(*flags), range(1, 41)) < 40 * BLOCKS


def flip(path, choices):
    data = bytearray(path.read_bytes())
    # The version alone is spared, since a higher one is rightly refused.
    for at in [0, *choices.sample(range(12, 3 * 4096), 20), *choices.sample(range(len(data)), 80)]:
        data[at] ^= 1 << choices.randrange(8)
    path.write_bytes(data)


def truncate(path, choices):
    os.truncate(path, choices.randrange(200_000, 600_000))


@pytest.mark.parametrize("damage", [flip, truncate])
@pytest.mark.parametrize("running", [False, True])
def test_damage_gives_misses_and_heals(start, folder, damage, running):
    prompts = range(1, 31)
    node = start()
    # The further ones push the others out of memory.
    fill(node, [*prompts, *range(100, 108)])
    if not running:
        node.stop()
    damage(folder / "towpath-0.pool", random.Random(2))
    node = node if running else start()
    assert 0 < hits(node, prompts) < len(prompts) * BLOCKS
    status = node.status()
    assert status["counters"]["checksum_failures"] > 0 or (damage, running) == (truncate, False)
    with Peer(node) as peer:
        assert all(peer("store", prompt) <= BLOCKS for prompt in prompts)
    assert hits(node, prompts) == len(prompts) * BLOCKS


@pytest.mark.parametrize("file_system", ["tmpfs -o size=512k", "tmpfs -o size=4k", "ramfs"])
def test_a_full_file_system_or_one_with_no_direct_io_still_serves(tmp_path, cleanup, file_system):
    mount = f'mount -t {file_system} none "$0" && exec "$@"'
    prefix = ("unshare", "-m", "sh", "-c", mount, tmp_path / "mounted")
    (tmp_path / "mounted").mkdir()
    if subprocess.run([*prefix, "true"], capture_output=True).returncode != 0:
        pytest.skip("this user cannot mount a file system")
    flags = ("--memory", "256KiB", "--disk", tmp_path / "mounted", "--disk-size", "2MiB")
    node = cleanup.enter_context(Node("--listen", "127.0.0.1:0", *flags, prefix=prefix))
    has_room = "size=4k" not in file_system
    with Peer(node) as peer:
        for prompt in range(1, 41):
            assert peer("store", prompt) == BLOCKS
            flushed = peer("flush")
            assert flushed == 0 if has_room else "it had no room" in flushed
    assert bool(node.status()["tiers"][1]["problem"]) != has_room
    found = hits(node, range(1, 41))
    if file_system == "ramfs":
        assert found == 40 * BLOCKS and "no direct I/O" in node.log()
    else:
        assert 0 < found < 40 * BLOCKS and "file system is full" in node.log()


def test_a_directory_in_use_is_refused_untouched(start, folder, tmp_path):
    fill(start(), [1])
    before = snapshot(folder)
    done = serve("--disk", tmp_path / "new", "--disk", folder, "--disk-size", "1MiB")
    assert_refused(done, "in use by another node", status=1)
    assert snapshot(folder) == before and not (tmp_path / "new").exists()


def test_a_newer_format_is_refused_untouched(start, folder):
    start().stop()
    with open(folder / "towpath-0.pool", "r+b") as pool:
        pool.seek(8)
        pool.write((2).to_bytes(4, "little"))
    before = snapshot(folder)
    assert_refused(serve("--disk", folder, "--disk-size", "1MiB"), "format 2", "up to 1", status=1)
    assert snapshot(folder) == before


def test_a_directory_of_format_1_opens_whole(start, folder):
    shutil.copytree(ROOT / "tests/fixtures/disk-1", folder)
    node = start()
    [space] = node.status()["namespaces"]
    assert (space["model"], space["revision"], space["blocks"]) == ("test/small", "r1", BLOCKS)
    assert hits(node, [1]) == BLOCKS


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (("--disk", "d"), "give --disk-size"),
        (("--disk-size", "1GiB"), "give --disk"),
        (("--disk", "d", "--disk-size", "4"), "from 64 KiB"),
        (("--disk", "", "--disk-size", "1GiB"), "is no path"),
        (("--disk", TOWPATH, "--disk-size", "1MiB"), "Not a directory"),
        (("--disk-filter", "maybe"), "neither true nor false"),
        (("--ttl", "soon"), "--ttl"),
    ],
)
def test_bad_settings_are_named(flags, message):
    assert_refused(serve(*flags), message)


def test_the_file_takes_lists_and_switches(tmp_path):
    directories = json.dumps([str(tmp_path / "a"), str(tmp_path / "b")])
    settings = f'disk = {directories}\ndisk_size = "1MiB"\ndisk_filter = true\nmemory = "1MiB"'
    (tmp_path / "node.toml").write_text(settings)
    with Node("--listen", "127.0.0.1:0", "--config", tmp_path / "node.toml") as node:
        fill(node, [1])
        assert [tier["blocks"] for tier in node.status()["tiers"]] == [BLOCKS, 0]
    assert len(list(tmp_path.glob("?/towpath-0.pool"))) == 2


def test_a_purge_outlives_a_kill(start):
    node = start()
    fill(node, range(1, 21))
    for other in (("--model", "other"), ("--salt", "someone")):
        assert not any(
            t["blocks"] for t in towpath_json("purge", "--node", node.address, *other)["tiers"]
        )
    assert_refused(towpath("purge", "--node", node.address, "--model", ""), "is empty")
    purged = towpath_json("purge", "--node", node.address, "--model", "test/small", "--salt", "")
    assert [tier["blocks"] for tier in purged["tiers"]] == [64, 160]
    node.kill()
    assert hits(start(), range(1, 21)) == 0


def test_the_time_to_live_counts_from_the_write_across_a_restart(start):
    node = start()
    fill(node, [1])
    node.stop()
    node = start("--ttl", "1h")
    assert hits(node, [1]) == BLOCKS
    node.stop()
    node = start("--ttl", "1s")
    wait_until(lambda: node.status()["tiers"][1]["blocks"] == 0)
    assert hits(node, [1]) == 0


def test_a_node_with_a_disk_sleeps_when_idle(start):
    node = start()
    fill(node, [1])
    wait_until(node.goes_to_sleep)


def test_a_small_memory_over_a_disk_gets_the_hits_of_a_memory_as_large(start):
    trace = TRACES / "synthetic_trace.jsonl"
    if SANITIZED or not trace.exists():
        pytest.skip(f"it needs {trace}, and a build with no sanitizer")
    # With no limit on waiting, the hits do not depend on the disk's speed.
    node = start("--disk-wait", "24h", size=3_000_000 // 512 * 32768, memory="2MiB")
    totals = towpath_json("replay", trace, "--node", node.address)
    assert totals["mismatches"] == 0 and totals["hit_blocks"] >= 0.99 * 37_703
