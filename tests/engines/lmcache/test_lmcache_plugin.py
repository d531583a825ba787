"""The storage plugin, loaded and called by LMCache's own engine, against real nodes."""

import asyncio
import queue
import random
import types

import pytest
import torch
import towpath
from lmcache.v1.memory_management import MemoryFormat
from lmcache_engine import CHUNK, Engine, make_config, make_metadata
from processes import free_port, wait_until
from towpath.lmcache import TowpathBackend

TOKENS = list(range(8 * CHUNK))


@pytest.fixture
def node(start_node):
    torch.manual_seed(1)
    return start_node(memory="32MiB")


@pytest.fixture
def start_engine(cleanup, node):
    def start(extra=None, **fields):
        return cleanup.enter_context(
            Engine({"towpath.node": node.address} | (extra or {}), **fields)
        )

    return start


def test_another_engine_retrieves_the_shared_prefix(start_engine):
    kv = start_engine().store(TOKENS)
    second, branch = start_engine(), TOKENS[:50] + [7] * 78
    assert (second.real.lookup(TOKENS), second.real.lookup(branch)) == (128, 48)
    assert torch.equal(second.retrieve(TOKENS), kv)
    assert torch.equal(second.retrieve(branch), kv[:, :, :48])
    assert second.retrieve(TOKENS[1:]).numel() == 0


def test_prompts_of_any_length_keep_their_short_last_chunk(start_engine):
    first, second = (start_engine(save_unfull_chunk=True) for _ in range(2))
    pick = random.Random(1)
    for length in (1, CHUNK - 1, CHUNK + 1, *(pick.randrange(1, 300) for _ in range(20))):
        tokens = [pick.randrange(50_000) for _ in range(length)]
        kv = first.store(tokens)
        assert torch.equal(second.retrieve(tokens), kv)


def test_latents_come_back_in_their_format(start_engine):
    latents = {"use_mla": True, "kv_shape": (4, 1, CHUNK, 1, 576)}
    engine = start_engine({"save_only_first_rank": False}, metadata=latents)
    kv = engine.store(TOKENS)
    assert torch.equal(engine.retrieve(TOKENS), kv)
    assert set(engine.connector.formats) == {MemoryFormat.KV_MLA_FMT}


def test_whatever_shapes_the_bytes_is_part_of_the_key(start_engine):
    engine = start_engine()
    engine.store(TOKENS)
    assert engine.real.lookup(TOKENS) == 128
    assert engine.real.lookup(TOKENS, request_configs={"lmcache.tag.user": "a"}) == 0
    for difference in [
        {"metadata": {"model_name": "org/model@2"}},
        {"metadata": {"worker_id": 1}},
        {"metadata": {"world_size": 4}},
        {"metadata": {"kv_dtype": torch.float16}},
        {"metadata": {"kv_shape": (2, 2, CHUNK, 8, 64)}},
        {"metadata": {"kv_shape": (4, 2, CHUNK, 2, 128)}},
        {"extra": {"towpath.salt": "tenant"}},
        {"extra": {"towpath.revision": "step-2"}},
    ]:
        assert start_engine(**difference).real.lookup(TOKENS) == 0, difference


def test_layer_groups_that_are_declared_late_are_stored_whole(start_engine):
    def group(layers, size, dtype):
        halves = types.SimpleNamespace(kv_size=2)
        return types.SimpleNamespace(
            shape_desc=halves, num_layers=layers, hidden_dim_size=size, dtype=dtype
        )

    engine = start_engine()
    engine.store(TOKENS)
    groups = [group(3, 256, torch.bfloat16), group(1, 40, torch.uint8)]
    engine.metadata.kv_layer_groups_manager = types.SimpleNamespace(kernel_groups=groups)
    key = engine.keys(TOKENS)[0]
    assert not engine.plugin.contains(key)
    chunk = engine.cpu.allocate(engine.metadata.get_shapes(5), engine.metadata.get_dtypes())
    chunk.raw_tensor.random_(0, 120)
    engine.plugin.batched_submit_put_task([key], [chunk])[0].result()
    loaded = engine.plugin.get_non_blocking(key).result()
    assert all(torch.equal(loaded.get_tensor(at), chunk.get_tensor(at)) for at in (0, 1))
    for each in (chunk, loaded):
        each.ref_count_down()


def test_asynchronous_loading_prefetches_at_the_lookup(start_engine, node):
    kv = start_engine().store(TOKENS[:80])
    answers = queue.Queue()
    server = types.SimpleNamespace(send_response_to_scheduler=lambda *each: answers.put(each))
    engine = start_engine(lookup_server=server, enable_async_loading=True)
    engine.real.async_lookup_and_prefetch("r1", tokens=TOKENS, pin=True)
    assert answers.get(timeout=30) == ("r1", 80)
    assert torch.equal(engine.retrieve(TOKENS, req_id="r1"), kv)
    wait_until(lambda: node.status()["leases"] == 0)


def test_a_cancelled_prefetch_returns_its_chunks(start_engine, node):
    engine = start_engine()
    engine.store(TOKENS)

    async def cancel_midway():
        load = asyncio.create_task(engine.plugin.batched_get_non_blocking("r", engine.keys(TOKENS)))
        await asyncio.to_thread(wait_until, lambda: engine.chunks_held() == 8)
        load.cancel()
        with pytest.raises(asyncio.CancelledError):
            await load

    node.freeze()
    asyncio.run(cancel_midway())
    node.thaw()
    wait_until(lambda: engine.chunks_held() == 0)


def test_a_put_holds_its_chunks_and_reports_each_key(start_engine, node):
    engine = start_engine()
    keys, reported = engine.keys(TOKENS[:48]), []
    shapes = [engine.metadata.get_shapes()] * 2 + [torch.Size([CHUNK, 256])]
    chunks = [engine.cpu.allocate(each, [torch.bfloat16]) for each in shapes]

    def report(key):
        reported.append(key)
        raise RuntimeError("a callback's own fault")

    node.freeze()
    (put,) = engine.plugin.batched_submit_put_task(keys, chunks, on_complete_callback=report)
    for chunk in chunks:
        chunk.ref_count_down()
    assert [engine.plugin.exists_in_put_tasks(key) for key in keys] == [True, True, False]
    assert engine.chunks_held() == 2
    node.thaw()
    put.result()
    assert (reported, engine.chunks_held()) == (keys[:2], 0)
    assert not engine.plugin.exists_in_put_tasks(keys[0])


def test_a_small_cpu_pool_gets_the_prefix_that_fits(start_engine):
    kv = start_engine().store(TOKENS)
    small = start_engine(max_local_cpu_size=3 * 65536 / 2**30)
    assert torch.equal(small.retrieve(TOKENS), kv[:, :, :48])


def test_a_dead_node_is_a_miss_until_it_returns(start_engine, start_node, node):
    engine = start_engine()
    engine.store(TOKENS)
    assert engine.real.lookup(TOKENS, lookup_id="r1", pin=True) == 128
    node.kill()
    assert engine.retrieve(TOKENS, req_id="r1").numel() == 0
    engine.real.lookup_unpin("r1")
    engine.store(TOKENS)
    assert engine.real.lookup(TOKENS) == 0
    start_node(memory="32MiB", listen=node.address)
    assert_comes_to_work(engine)


def test_a_hung_node_is_a_miss_until_it_wakes(start_engine, node):
    engine = start_engine({"towpath.timeout": 0.3})
    kv = engine.store(TOKENS)
    node.freeze()
    assert engine.plugin.batched_get_blocking(engine.keys(TOKENS)) == [None] * 8
    assert (engine.real.lookup(TOKENS), engine.chunks_held()) == (0, 0)
    node.thaw()
    wait_until(lambda: torch.equal(engine.retrieve(TOKENS), kv))


def test_an_engine_may_start_before_its_node(start_engine, start_node):
    address = f"127.0.0.1:{free_port()}"
    engine = start_engine({"towpath.node": address})
    assert engine.real.lookup(TOKENS) == 0
    start_node(memory="32MiB", listen=address)
    assert_comes_to_work(engine)


def assert_comes_to_work(engine):
    def round_trip():
        tokens = torch.randint(50_000, (64,)).tolist()
        return torch.equal(engine.store(tokens), engine.retrieve(tokens))

    wait_until(round_trip)


def flood(engine):
    """Stores three times what a node of 1 MiB holds."""
    for _ in range(12):
        engine.store(torch.randint(50_000, (4 * CHUNK,)).tolist())


def test_a_load_after_a_pinned_lookup_cannot_miss(start_engine, start_node):
    node = start_node("--policy", "lru", memory="1MiB")
    engine, rival = (start_engine({"towpath.node": node.address}) for _ in range(2))
    kv = engine.store(TOKENS)
    assert engine.real.lookup(TOKENS, lookup_id="long", pin=True) == 128
    assert engine.real.lookup(TOKENS[:48], lookup_id="short", pin=True) == 48
    flood(rival)
    assert torch.equal(engine.retrieve(TOKENS, req_id="long"), kv)
    engine.real.lookup_unpin("long")
    flood(rival)
    assert torch.equal(engine.retrieve(TOKENS, req_id="short"), kv[:, :, :48])
    engine.real.lookup_unpin("short")
    wait_until(lambda: node.status()["leases"] == 0)
    flood(rival)
    assert engine.real.lookup(TOKENS) == 0


def test_pins_of_one_chunk_are_counted(start_engine, node):
    engine = start_engine()
    engine.store(TOKENS[:CHUNK])
    stored, absent = engine.keys(TOKENS)[:2]
    assert [engine.plugin.pin(key) for key in (stored, stored, absent)] == [True, True, False]
    for leases in (1, 0, 0):
        engine.plugin.unpin(stored)
        wait_until(lambda leases=leases: node.status()["leases"] == leases)


def test_a_pin_that_lmcache_forgets_expires(start_engine, node, caplog):
    engine = start_engine({"towpath.pin_timeout": 2})
    engine.store(TOKENS)
    for _ in range(2):
        assert engine.real.lookup(TOKENS, lookup_id="r1", pin=True) == 128
    engine.real.lookup_unpin("r1")
    wait_until(lambda: node.status()["leases"] == 1)
    wait_until(lambda: node.status()["leases"] == 0 and "pin_timeout" in caplog.text)


def test_a_pinned_lookup_promises_no_more_than_memory_holds(
    start_engine, start_node, tmp_path, caplog
):
    node = start_node("--disk", tmp_path / "disk", "--disk-size", "64MiB", memory="300KiB")
    engine = start_engine({"towpath.node": node.address})
    kv = engine.store(TOKENS)
    assert engine.real.lookup(TOKENS) == 128
    pinned = engine.real.lookup(TOKENS, lookup_id="r1", pin=True)
    assert 0 < pinned <= 4 * CHUNK and "cut short" in caplog.text
    assert torch.equal(engine.retrieve(TOKENS[:pinned], req_id="r1"), kv[:, :, :pinned])


def test_a_scheduler_sees_what_its_workers_stored(start_engine, node, cleanup):
    engine = start_engine()
    engine.store(TOKENS)
    plugin = TowpathBackend("cpu", engine.config, make_metadata(role="scheduler"))
    cleanup.callback(plugin.close)
    assert plugin.batched_contains(engine.keys(TOKENS), pin=True) == 8
    wait_until(lambda: node.status()["leases"] == 0)


@pytest.mark.parametrize(
    ("extra", "fields", "cause"),
    [
        ({"towpath.nodes": "a:1"}, {}, "towpath.nodes is not a setting"),
        ({"towpath.timeout": 0}, {}, "timeout"),
        ({"towpath.pin_timeout": 0}, {}, "pin_timeout must be above 0"),
        ({"towpath.settings": "big"}, {}, "must map"),
        ({"nixl_backend": "POSIX"}, {}, "leave out either"),
        ({}, {"use_layerwise": True}, "use_layerwise"),
    ],
)
def test_bad_settings_are_refused_with_the_cause(node, extra, fields, cause):
    config = make_config({"towpath.node": node.address} | extra, **fields)
    with pytest.raises(towpath.Error, match=cause):
        TowpathBackend("cpu", config, make_metadata(), object())
