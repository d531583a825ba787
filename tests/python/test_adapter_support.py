"""What the engines' adapters share: checkpoints' versions, counted bypasses and their threads."""

import os
import random
import shutil
import threading
import time

import numpy as np
import pytest
import towpath
from processes import free_port
from thread_limit import limit_threads
from towpath import _checkpoint_files
from towpath._block_bypasses import Bypass
from towpath._block_store import BlockStore
from towpath._block_threads import started_pool
from towpath._checkpoint_files import checkpoint_version, files_digest

BLOCK = np.zeros(65536, np.uint8)


@pytest.fixture
def folder(tmp_path):
    (made := tmp_path / "model").mkdir()
    (made / "config.json").write_text("{}")
    (made / "model.safetensors").write_bytes(random.Random(0).randbytes(1 << 20))
    return made


def rewrite(file, change):
    """Keeps the size and the time, as an image's build does."""
    before, content = file.stat(), bytearray(file.read_bytes())
    change(content)
    file.write_bytes(content)
    os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))


@pytest.mark.parametrize("seed", range(5))
def test_any_bit_of_a_small_checkpoint_counts_but_not_its_place(folder, tmp_path, seed):
    before, pick = files_digest(str(folder)), random.Random(seed)
    (folder / "train.log").write_text("step 1")
    assert files_digest(str(shutil.copytree(folder, tmp_path / "copy"))) == before

    def flip(content):
        content[pick.randrange(len(content))] ^= 1 << pick.randrange(8)

    rewrite(folder / pick.choice(["config.json", "model.safetensors"]), flip)
    assert files_digest(str(folder)) != before


@pytest.mark.parametrize("can_remember", [True, False])
def test_large_files_count_by_content_and_are_read_once(
    folder, tmp_path, monkeypatch, can_remember
):
    shutil.copy(folder / "model.safetensors", folder / "second.safetensors")
    plain = files_digest(str(folder))
    monkeypatch.setattr(_checkpoint_files, "_LARGE_BYTES", 1 << 19)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache" if can_remember else os.devnull))
    read, read_hash = [], _checkpoint_files._read_hash
    monkeypatch.setattr(_checkpoint_files, "_read_hash", lambda x: read.append(x) or read_hash(x))
    assert files_digest(str(folder)) == files_digest(str(folder)) == plain
    assert read.count(folder / "model.safetensors") == (1 if can_remember else 2)

    copy = shutil.copytree(folder, tmp_path / "copy", copy_function=shutil.copy)
    assert files_digest(str(copy)) == plain
    # File times advance in steps of a few milliseconds.
    time.sleep(0.02)
    rewrite(folder / "model.safetensors", lambda content: content.insert(9, content.pop(77_777)))
    assert files_digest(str(folder)) != plain


def test_files_that_cannot_be_seen_ask_for_a_revision(folder):
    (folder / "other.safetensors").symlink_to("gone")
    for path in (str(folder), "s3://bucket/model"):
        with pytest.raises(Bypass, match='"revision"'):
            checkpoint_version(path, None, None)


def keys_and_addresses(count):
    return [str(number) for number in range(count)], [[BLOCK.ctypes.data]] * count


def test_an_unknown_scope_touches_nothing_and_is_logged_once(caplog):
    known = [True]

    def scope():
        if not known:
            raise Bypass("unknown_weights", "nobody knows them")

    store = BlockStore({}, "m", [BLOCK.nbytes], scope, {"memory": "1MiB"})
    keys, addresses = keys_and_addresses(2)
    assert store.store(keys[:1], addresses[:1]) == 1
    known.clear()
    assert store.lookup(keys) == store.load(keys, addresses) == store.store(keys, addresses) == 0
    assert not store.remove(keys)
    assert store.bypasses.counts() == {"unknown_weights": 4}
    assert caplog.text.count("nobody knows them") == 1
    known.append(True)
    assert store.lookup(keys) == 1
    store.close()


def test_a_store_that_falls_short_is_logged_once_and_counted(caplog):
    store = BlockStore({}, "m", [BLOCK.nbytes], list, {"memory": "1MiB"})
    assert all(0 < store.store(*keys_and_addresses(40)) < 40 for _ in range(2))
    assert store.bypasses.counts() == {"no_room": 2}
    assert caplog.text.count("did not take all the blocks") == 1
    store.close()


def test_calls_to_a_node_that_is_away_are_counted():
    store = BlockStore({"node": f"127.0.0.1:{free_port()}"}, "m", [BLOCK.nbytes], list)
    assert [store.lookup(["a"]) for _ in range(3)] == [0, 0, 0]
    assert store.bypasses.counts() == {"node_away": 3}
    store.close()


@pytest.mark.parametrize("spare", range(5))
def test_a_pool_has_all_its_threads_or_none(monkeypatch, spare):
    before = limit_threads(monkeypatch, spare)
    if spare < 4:
        with pytest.raises(towpath.Error, match="cannot start the thread towpath-test"):
            started_pool(4, "towpath-test")
    else:
        with started_pool(4, "towpath-test") as pool:
            assert list(pool.map(abs, range(-50, 0))) == list(range(50, 0, -1))
    assert set(threading.enumerate()) <= before
