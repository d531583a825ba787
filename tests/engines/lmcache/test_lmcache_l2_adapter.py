"""The L2 adapter's contract with LMCache's controllers, against real nodes."""

import time
import types

import pytest
import torch
import towpath
from l2_adapters import (
    LAYOUT,
    SIZE,
    Adapter,
    contents,
    keys_of,
    layout_of,
    objects_of,
    wait_for,
)
from lmcache.v1.distributed.api import ObjectKey
from processes import free_port, towpath_json, wait_until

KEYS = keys_of(0)


@pytest.fixture
def node(start_node):
    return start_node("--policy", "lru", memory="1MiB")


@pytest.fixture
def start_adapter(cleanup, node):
    return lambda **params: cleanup.enter_context(Adapter(**{"node": node.address} | params))


@pytest.fixture
def adapter(start_adapter):
    return start_adapter()


def flood(adapter):
    """Stores three times what the node holds."""
    for prompt in range(12):
        adapter.store(keys_of(time.monotonic_ns() + prompt))


def wait_for_no_leases(node):
    wait_until(lambda: node.status()["leases"] == 0)


def test_another_server_loads_what_one_stored(start_adapter, node):
    stored, second = start_adapter().store(KEYS), start_adapter()
    assert second.lock(keys_of(0, 6)) == [1, 1, 1, 1, 0, 0]
    assert second.load(KEYS) == stored
    second.real.submit_unlock(KEYS)
    wait_for_no_leases(node)
    assert node.status()["counters"]["hit_blocks"] == 4


def test_empty_tasks_end(adapter):
    assert (adapter.store([]), adapter.lock([]), adapter.load([])) == ([], [], [])


def test_keys_beyond_a_gap_are_locked_and_loaded(adapter, node):
    keys, present = keys_of(0, 8), [0, 1, 1, 0, 0, 1, 0, 1]
    some = [key for key, flag in zip(keys, present, strict=True) if flag]
    stored = dict(zip(some, adapter.store(some), strict=True))
    assert adapter.lock(keys) == present
    flood(adapter)
    assert adapter.load(keys) == [stored.get(key) for key in keys]
    adapter.real.submit_unlock(some)
    wait_for_no_leases(node)


def test_one_task_may_mix_ranks_groups_salts_and_sizes(adapter, node):
    small = layout_of([3, 100], torch.float32)
    rank = ObjectKey.ComputeKVRank(2, 1, 2, 1)
    large = keys_of(0, 2) + keys_of(0, 2, kv_rank=rank) + keys_of(0, 2, cache_salt="a")
    keys = keys_of(0, 2, object_group_id=1) + large
    objects = objects_of(2, small) + objects_of(6)
    assert adapter.try_store(keys, objects).bytes_transferred() == 2 * 1200 + 6 * SIZE
    assert adapter.lock(keys, {0: LAYOUT, 1: small}) == [1] * 8
    assert adapter.load(keys, objects=objects_of(2, small) + objects_of(6)) == contents(objects)
    adapter.real.submit_unlock(keys)
    wait_for_no_leases(node)


def test_whatever_shapes_the_bytes_is_part_of_the_key(start_adapter, adapter):
    adapter.store(KEYS)
    for fields in [{"model_name": "org/other"}, {"kv_rank": 1}, {"cache_salt": "a"}]:
        assert adapter.look_up(keys_of(0, **fields)) == [0] * 4, fields
    assert adapter.look_up(keys_of(0, object_group_id=1), {1: LAYOUT}) == [0] * 4
    for layout in [layout_of([2, 4, 16, 256], torch.float16), layout_of([2, 8, 16, 128])]:
        assert adapter.look_up(KEYS, {0: layout}) == [0] * 4
        assert adapter.load(KEYS, layout) == [None] * 4
    for params in [{"salt": "a"}, {"revision": "step-2"}]:
        assert start_adapter(**params).look_up(KEYS) == [0] * 4, params
    assert adapter.look_up(KEYS) == [1] * 4


def test_a_requests_salt_is_the_tenant(start_adapter, adapter, node):
    salted = keys_of(0, cache_salt="alice")
    adapter.store(KEYS)
    adapter.store(salted)
    other = start_adapter(salt="alice")
    assert other.look_up(KEYS) + other.look_up(salted) == [0] * 8
    towpath_json("purge", "--node", node.address, "--salt", "alice")
    assert adapter.look_up(KEYS + salted) == [1] * 4 + [0] * 4
    towpath_json("purge", "--node", node.address, "--model", "org/model")
    assert adapter.look_up(KEYS) == [0] * 4


def test_a_key_stays_until_each_of_its_locks_is_undone(adapter, node):
    stored = adapter.store(KEYS)
    assert adapter.lock(KEYS) + adapter.lock(KEYS[:2]) == [1] * 6
    flood(adapter)
    assert adapter.load(KEYS) == stored
    adapter.real.submit_unlock(KEYS[::-1])
    flood(adapter)
    assert adapter.load(KEYS) == [*stored[:2], None, None]
    assert adapter.real.report_status()["locked_keys"] == 2
    adapter.real.submit_unlock(KEYS)
    wait_for_no_leases(node)
    flood(adapter)
    assert adapter.look_up(KEYS) == [0] * 4


def test_a_store_that_locks_leave_no_room_for_spoils_no_load(start_adapter):
    adapter, keys = start_adapter(timeout=0.5), keys_of(0, 16)
    stored = adapter.store(keys)
    assert adapter.lock(keys) == [1] * 16
    assert not adapter.try_store(keys_of(1), objects_of(4)).is_successful()
    assert adapter.load(keys[3:]) == stored[3:]


def test_a_prompt_stored_in_pieces_loses_its_end_first(adapter):
    keys = keys_of(0, 12)
    assert adapter.look_up(keys) == [0] * 12
    for start in range(0, 12, 3):
        adapter.real.submit_store_task(keys[start : start + 3], objects_of(3))
    wait_until(lambda: adapter.real.get_usage().total_bytes_used == 12 * SIZE)
    adapter.store(keys_of(1, 9))
    assert adapter.look_up(keys) == [1] * 7 + [0] * 5


def test_many_tasks_run_at_once(start_adapter, start_node):
    node = start_node(memory="64MiB")
    real = start_adapter(node=node.address).real
    prompts = [(keys_of(prompt), objects_of(4), objects_of(4)) for prompt in range(100)]

    def finish(tasks, descriptor, query):
        results = {}

        def collect():
            results.update({task: result for task in tasks if (result := query(task)) is not None})
            return results if len(results) == len(tasks) else None

        return [each.popcount() for each in wait_for(descriptor, collect).values()]

    ended = {}
    for keys, source, _ in prompts:
        real.submit_store_task(keys, source)
    wait_until(lambda: ended.update(real.pop_completed_store_tasks()) or len(ended) == 100)
    assert [each.bytes_transferred() for each in ended.values()] == [4 * SIZE] * 100
    locks = [real.submit_lookup_and_lock_task(keys, {0: LAYOUT}) for keys, _, _ in prompts * 2]
    descriptor = real.get_lookup_and_lock_event_fd()
    assert finish(locks, descriptor, real.query_lookup_and_lock_result) == [4] * 200
    loads = [real.submit_load_task(keys, target) for keys, _, target in prompts]
    for keys, _, _ in prompts * 2:
        real.submit_unlock(keys)
    assert finish(loads, real.get_load_event_fd(), real.query_load_result) == [4] * 100
    assert all(contents(source) == contents(target) for _, source, target in prompts)
    wait_for_no_leases(node)


def test_listeners_and_usage_follow_what_is_stored(adapter):
    events = []
    adapter.real.register_listener(
        types.SimpleNamespace(
            on_l2_keys_stored=lambda keys, sizes: events.append(("stored", keys, sizes)),
            on_l2_keys_accessed=lambda keys: events.append(("accessed", keys)),
            on_l2_keys_deleted=lambda keys: events.append(("deleted", keys)),
        )
    )
    keys = keys_of(0, cache_salt="a")
    adapter.store(keys)
    assert adapter.try_store(keys, objects_of(4)).bytes_transferred() == 0
    assert dict(adapter.real.get_usage().bytes_by_cache_salt) == {"a": 4 * SIZE}
    adapter.load(keys[:1])
    adapter.lock(keys[:2])
    adapter.real.delete(keys)
    assert events == [("stored", keys, [SIZE] * 4), ("accessed", keys[:1]), ("deleted", keys[2:])]
    assert adapter.look_up(keys) == [1, 1, 0, 0]
    adapter.real.submit_unlock(keys[:2])
    flood(adapter)
    assert adapter.look_up(keys) == [0] * 4
    assert events[-1] == ("deleted", keys[:2])
    assert "a" not in adapter.real.get_usage().bytes_by_cache_salt


def test_a_lookup_that_fails_midway_keeps_no_lock(adapter, node, caplog):
    adapter.store(KEYS)
    assert adapter.lock(KEYS + keys_of(0, model_name="m" * 2000)) == [0] * 8
    assert "1024" in caplog.text
    wait_for_no_leases(node)


def test_serialised_objects_are_found_by_their_source_and_padded_with_zeros(start_adapter):
    first, packed = start_adapter(), layout_of([5000], torch.uint8)
    assert first.look_up(KEYS) == [0] * 4
    objects = objects_of(4, packed)
    for each in objects:
        each.set_used_size(4000)
    assert first.try_store(KEYS, objects).is_successful()
    assert start_adapter().look_up(KEYS, {0: layout_of([2, 4, 16, 256], torch.float16)}) == [0] * 4
    second, loaded = start_adapter(), objects_of(4, packed)
    assert second.lock(KEYS) == [1] * 4
    second.load(KEYS, objects=loaded)
    for source, target in zip(objects, loaded, strict=True):
        assert bytes(target.byte_array) == bytes(source.byte_array) + bytes(1000)


def test_a_dead_node_is_a_miss_until_it_returns(adapter, start_node, node):
    adapter.store(KEYS)
    assert adapter.lock(KEYS) == [1] * 4
    node.kill()
    wait_until(lambda: adapter.look_up(keys_of(1)) == [0] * 4)
    assert adapter.load(KEYS) == [None] * 4
    adapter.real.submit_unlock(KEYS)
    assert not adapter.try_store(KEYS, objects_of(4)).is_successful()
    status = adapter.real.report_status()
    assert (status["is_healthy"], status["locked_keys"]) == (False, 0)
    assert node.address in status["problem"]
    assert_comes_to_work(adapter, start_node(memory="1MiB", listen=node.address))


def test_a_hung_node_is_a_miss_and_keeps_no_lease_once_it_wakes(start_adapter, node):
    adapter = start_adapter(timeout=0.3)
    stored = adapter.store(KEYS)
    assert adapter.lock(KEYS) == [1] * 4
    node.freeze()
    assert adapter.lock(KEYS) == [0] * 4
    assert not adapter.try_store(keys_of(1), objects_of(4)).is_successful()
    assert adapter.load(KEYS[1:]) == [None] * 3
    adapter.real.submit_unlock(KEYS)
    node.thaw()
    wait_for_no_leases(node)
    wait_until(lambda: adapter.load(KEYS) == stored)


def test_a_lookup_gives_up_on_a_hung_node_long_before_the_timeout(start_adapter, node):
    adapter = start_adapter(timeout=600)
    adapter.store(KEYS)
    assert adapter.look_up(KEYS) == [1] * 4
    node.freeze()
    assert adapter.lock(KEYS) == [0] * 4
    node.thaw()
    wait_for_no_leases(node)


def test_closing_ends_tasks_that_wait_and_returns_all_locks(start_adapter, node):
    adapter = start_adapter(timeout=600)
    adapter.store(KEYS)
    assert adapter.lock(KEYS) == [1] * 4
    node.freeze()
    for prompt in range(20):
        adapter.real.submit_store_task(keys_of(prompt), objects_of(4))
    adapter.real.close()
    ended = adapter.real.pop_completed_store_tasks()
    assert [each.is_successful() for each in ended.values()] == [False] * 20
    node.thaw()
    wait_until(lambda: (node.status()["leases"], node.status()["clients"]) == (0, 0))


def test_a_server_may_start_before_its_node(start_adapter, start_node):
    address = f"127.0.0.1:{free_port()}"
    adapter = start_adapter(node=address)
    assert adapter.look_up(KEYS) == [0] * 4
    assert not adapter.real.report_status()["is_healthy"]
    assert_comes_to_work(adapter, start_node(memory="1MiB", listen=address))


def assert_comes_to_work(adapter, node):
    wait_until(lambda: adapter.try_store(KEYS, objects_of(4)).is_successful())
    wait_until(lambda: adapter.look_up(KEYS) == [1] * 4)
    assert adapter.real.report_status()["is_healthy"]
    wait_for_no_leases(node)


def test_a_lock_brings_objects_back_from_the_disk(start_adapter, start_node, tmp_path):
    node = start_node("--disk", tmp_path / "disk", "--disk-size", "64MiB", memory="1MiB")
    adapter = start_adapter(node=node.address)
    stored = adapter.store(KEYS)
    flood(adapter)
    assert adapter.lock(KEYS) == [1] * 4
    assert adapter.load(KEYS) == stored


def test_objects_that_are_not_in_cpu_memory_fail_with_the_cause(adapter, caplog):
    objects = objects_of(4)
    objects[2].raw_data = objects[2].raw_data.to("meta")
    assert not adapter.try_store(KEYS, objects).is_successful()
    assert "needs an L1 in CPU memory" in caplog.text


@pytest.mark.parametrize(
    ("params", "cause"),
    [
        ({"nodes": "a:1"}, "adapter_params.nodes is not a setting"),
        ({"timeout": 0}, "timeout must be above 0"),
        ({"salt": 7}, "salt must be a string"),
        ({"node": 7411}, "node must be"),
        ({"require": "pigeon"}, "pigeon"),
    ],
)
def test_bad_settings_are_refused_with_the_cause(start_adapter, params, cause):
    with pytest.raises(towpath.Error, match=cause):
        start_adapter(**params)
