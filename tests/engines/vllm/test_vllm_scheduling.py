"""The settings that the CPU build turns off, under vLLM's real scheduler classes."""

import random

import pytest
import towpath
from processes import wait_until
from vllm_engines import Store
from vllm_scheduling import BLOCK, MODELS, continuation, text

HYBRIDS = ["sliding and full", "two full groups", "states and full", "all kinds"]


@pytest.fixture
def store(tmp_path):
    with Store(tmp_path, memory="16MiB") as made:
        yield made


@pytest.mark.parametrize("asynchronous", [False, True])
@pytest.mark.parametrize("name", MODELS)
def test_each_turn_of_a_conversation_hits_the_one_before(start, name, asynchronous):
    engine, tokens, expected = start(name, asynchronous=asynchronous), [], 0
    block = engine.scheduler.block_size
    for turn in range(4):
        tokens += text(turn, 45)
        assert engine(tokens, 40) == expected
        tokens += continuation(tokens, 40)
        expected = (len(tokens) - 2) // block * block


@pytest.mark.parametrize("name", ["dense", "sliding and full", "states and full"])
def test_a_turn_that_ends_on_a_block_boundary_does_not_end_the_saving(start, name):
    """Its last block reaches vLLM's cache, but is scheduled before its last token is known."""
    engine, tokens = start(name), []
    for turn in range(4):
        tokens += text(turn, 3 * BLOCK - 5 + (turn == 0))
        engine(tokens, 5, forget=False)
        tokens += continuation(tokens, 5)
    assert len(tokens) == 12 * BLOCK + 1
    assert engine(tokens) == 11 * BLOCK
    assert not any("bypassed" in each for each in engine.counts)


def test_what_builds_on_a_bypassed_request_is_saved(start, said):
    engine, tokens = start(), text(0, 3 * BLOCK + 1)
    streamed = engine.submit(tokens, resumable=True)
    while not streamed.output_token_ids and streamed.status.name != "WAITING_FOR_STREAMING_REQ":
        engine.step()
    engine.scheduler.finish_requests(streamed.request_id, type(streamed.status).FINISHED_ABORTED)
    assert engine(tokens + text(1, BLOCK), forget=False) == 3 * BLOCK
    assert engine(tokens + text(1, BLOCK)) == 4 * BLOCK
    assert engine.counts["bypassed_requests:streamed_input"] == len(said("streamed input")) == 1


@pytest.mark.parametrize(
    ("name", "first_time"),
    [("dense", 11), ("sliding and full", 8), ("two full groups", 8), ("states and full", 6)],
)
def test_a_prompt_that_leaves_midway_takes_a_checkpoint_and_adds_one(start, name, first_time):
    """Windows are kept at powers of two, and states where a step of 6 blocks has ended."""
    engine, shared = start(name), text(0, 11 * BLOCK + 3)
    assert engine(shared + text(1, 200)) == 0
    assert engine(shared + text(2, 200)) == first_time * BLOCK
    assert engine(shared + text(3, 200)) == 11 * BLOCK


def test_only_the_tails_of_windows_are_saved_and_loaded(start, store):
    engine, tokens = start("sliding and full"), text(0, 30 * BLOCK + 1)
    assert (engine(tokens), engine(tokens)) == (0, 30 * BLOCK)
    # Each window has 3 blocks. They end after blocks 1, 2, 4, 8, 16 and 30.
    assert store.blocks() == 30 + 2 * (4 + 3 * 3)
    assert engine.counts["hit_tokens:memory"] == 30 * BLOCK
    assert store.status()["tiers"][0]["hit_blocks"] == 30 + 2 * 3


@pytest.mark.parametrize(("interval", "hit"), [(None, 13), (6 * BLOCK, 12)])
def test_vllms_retention_interval_adds_checkpoints(start, interval, hit):
    engine = start("sliding and full", prefix_cache_retention_interval=interval)
    engine(text(0, 400))
    assert engine(text(0, 13 * BLOCK + 3) + text(1, 50)) == hit * BLOCK


@pytest.mark.parametrize("name", ["dense", "sliding", "sliding and full", "states and full"])
def test_the_block_that_eagle_drops_is_not_loaded(start, name):
    engine, tokens = start(name, draft="eagle"), text(0, 7 * BLOCK + 3)
    assert engine(tokens) == 0
    assert engine(tokens, forget=False) == 6 * BLOCK
    assert engine.loaded == 0
    assert engine(tokens) == 6 * BLOCK == engine.loaded


@pytest.mark.parametrize("seed", range(36))
def test_no_mix_of_settings_faults_and_pressure_gives_wrong_bytes(start, tmp_path, seed):
    draw, name = random.Random(seed), list(MODELS)[seed % len(MODELS)]
    drafts = [None] if "chunked" in name else [None, "ngram", "eagle"]
    with Store(tmp_path, memory=draw.choice(["64KiB", "16MiB"])) as store:
        engine = start(
            name,
            store,
            asynchronous=draw.random() < 0.7,
            draft=draw.choice(drafts),
            layout=draw.choice(["LBNHC", "LBHNC"]),
            pages=22 * len(MODELS[name]),
            max_model_len=320,
            settings={"timeout": 1},
        )
        known, requests = [text(seed, 50)], []
        for turn in range(60):
            earlier = draw.choice(known)
            kept = min(draw.choice([len(earlier), draw.randrange(len(earlier))]), 200)
            tokens = earlier[:kept] + text(f"{seed} {turn}", draw.randint(1, 50))
            count = draw.randint(1, 50)
            known.append(tokens + continuation(tokens, count))
            requests.append((engine.submit(tokens, count), known[-1]))
            for _ in range(draw.randrange(25)):
                engine.step()
            if draw.random() < 0.1:
                request = draw.choice(requests[-3:])[0]
                aborted = type(request.status).FINISHED_ABORTED
                engine.scheduler.finish_requests(request.request_id, aborted)
            if turn == 45:
                store.restart() if seed % 2 else store.node.freeze()
            if turn == 50:
                store.node.thaw()
        engine.drain()
        for request, whole in requests:
            assert list(request.all_token_ids) == whole[: request.num_tokens]
            assert request.num_tokens == len(whole) or request.status.name == "FINISHED_ABORTED"
        assert engine.loaded > 0
        engine.forget()
        wait_until(lambda: store.status()["leases"] == 0)


@pytest.mark.parametrize("policy", ["learned", "lru"])
@pytest.mark.parametrize("name", HYBRIDS)
def test_eviction_keeps_no_group_without_the_others(start, tmp_path, name, policy):
    """So all that the node holds is conversations that hit, and the rest of the last victim."""
    with Store(tmp_path, "--policy", policy, memory="48KiB") as store:
        engine = start(name, store, max_num_batched_tokens=512)
        prompts = [text(seed, 3 * BLOCK + 1) for seed in range(40)]
        engine(prompts[0])
        engine.forget()
        each = store.blocks()
        for tokens in prompts[1:]:
            engine(tokens)
        engine.forget()
        held = store.blocks()
        reader = start(name, store, role="kv_consumer")
        whole = sum(reader(tokens) == 3 * BLOCK for tokens in prompts)
        assert 0 < whole == held // each < len(prompts)


@pytest.mark.parametrize("name", ["dense", "sliding and full", "states and full"])
def test_pages_that_are_cleared_before_the_first_hook_never_reach_the_node(start, store, name):
    producer = start(name, role="kv_producer", pages=18, max_model_len=64, settings={"timeout": 60})
    prompts, handoff = [text(seed, 3 * BLOCK + 1) for seed in range(8)], {"do_remote_decode": True}
    producer(text("first", 1))
    store.node.freeze()
    for tokens in prompts:
        producer(tokens, forget=False, handoff=handoff)
    store.node.thaw()
    producer.forget()
    assert producer.counts["dropped_saves:page_reused"] > 0
    consumer = start(name, role="kv_consumer", max_model_len=64)
    for tokens in prompts:
        consumer(tokens)


@pytest.mark.parametrize("unmap", ["sleep", "discard"])
def test_saves_end_before_their_pages_are_unmapped(start, store, unmap):
    """`discard` is how `release_kv_cache_memory` reaches a worker."""
    producer = start(role="kv_producer", settings={"timeout": 1})
    producer(text("first", 1))
    store.node.freeze()
    producer(text(0, 3 * BLOCK + 1), forget=False, handoff={"do_remote_decode": True})
    saves = producer.worker.connector.kv_connector._worker._transfers.saves
    calls = [call for save in saves for _, call in save.calls]
    assert not all(call.reached(True) for call in calls)
    getattr(producer.worker, unmap)()
    assert all(call.reached(True) for call in calls)
    store.node.thaw()


def test_a_failed_load_that_fills_most_of_the_engine_does_not_wait_for_itself(start):
    engine, tokens = start(pages=22, max_model_len=320), text(0, 15 * BLOCK + 1)
    engine(tokens)
    engine.forget()
    transfers = engine.worker.connector.kv_connector._worker._transfers
    take_loads = transfers.take_loads
    transfers.take_loads = lambda: [(order, 14 * BLOCK) for order, _ in take_loads()]
    assert engine(tokens, forget=False) == 0
    assert engine.counts["failed_loads:"] == 1


@pytest.mark.parametrize("draft", [None, "eagle"])
@pytest.mark.parametrize("name", HYBRIDS)
def test_loads_leave_each_other_the_pages_for_a_first_step(start, name, draft):
    """Some sizes of the pool fit a number of loads exactly, and nothing besides."""
    options = {"max_model_len": 320, "max_num_batched_tokens": 32, "draft": draft}
    engine, prompts = start(name, pages=80, **options), [text(seed, 290) for seed in range(4)]
    for tokens in prompts:
        engine(tokens)
    pool = engine.scheduler.kv_cache_manager.block_pool
    for taken in range(26):
        engine.forget()
        engine.scheduler.connector._scheduler._admission._pages = 79 - taken
        set_aside = pool.get_new_blocks(taken)
        requests = [engine.submit(tokens) for tokens in prompts]
        engine.run()
        pool.free_blocks(set_aside)
        assert all(engine.cached[each.request_id] >= 17 * BLOCK for each in requests)


def test_a_step_of_a_sleeping_engine_reads_no_weights(start):
    """Sleep resets the prefix cache and unmaps the weights, and an abort still takes a step."""
    engine = start()
    engine(text(0, 50))
    engine.forget()
    engine.scheduler.set_pause_state(type(engine.scheduler.pause_state).PAUSED_ALL)
    engine.worker.model.state_dict = lambda: pytest.fail("the weights were read")
    request = engine.submit(text(0, 50))
    engine.scheduler.finish_requests(request.request_id, type(request.status).FINISHED_ABORTED)
    engine.drain()
    del engine.worker.model.state_dict
    engine.scheduler.set_pause_state(type(engine.scheduler.pause_state).UNPAUSED)
    assert engine(text(0, 50), forget=False) == 3 * BLOCK


def test_a_silent_node_is_not_waited_for_with_each_request(start, store, monkeypatch):
    engine = start(settings={"timeout": 600})
    running = engine.submit(text(0, 5), 400)
    while not running.output_token_ids:
        engine.step()
    store.node.freeze()
    waits = []
    original = towpath._native.Call.wait
    monkeypatch.setattr(
        towpath._native.Call, "wait", lambda *given: waits.append(given) or original(*given)
    )
    for seed in range(30):
        engine.submit(text(seed, 50))
        engine.step()
    assert len(running.output_token_ids) > 30 and len(waits) <= 1
    store.node.thaw()
    engine.drain()


@pytest.mark.parametrize("name", ["dense", "sliding and full", "states and full"])
def test_a_decoder_takes_what_was_prefilled_for_it(start, name):
    prefiller, decoder = start(name), start(name, settings={"timeout": 600})
    for length in (5 * BLOCK + 1, 5 * BLOCK):
        tokens = text(length, length)
        prefiller(tokens, handoff={"do_remote_decode": True})
        assert decoder(tokens, handoff=prefiller.handoff) == (length - 1) // BLOCK * BLOCK


@pytest.mark.parametrize(
    ("settings", "options", "words"),
    [
        ({"model": "other"}, {}, "model 'other', namespace"),
        ({"revision": "other"}, {}, "namespace"),
        ({}, {"cache_salt": "other"}, "another prompt, cache_salt or adapter"),
    ],
)
def test_other_keys_on_the_decoder_are_reported_and_not_waited_for(
    start, said, settings, options, words
):
    """If it waited, it would take longer than this test may."""
    prefiller, decoder = start(), start(settings={"timeout": 1e5} | settings)
    for seed in range(2):
        prefiller(text(seed, 50), handoff={"do_remote_decode": True})
        assert decoder(text(seed, 50), handoff=prefiller.handoff, **options) == 0
    (line,) = said("the prefilling engine has other keys")
    assert words in line
    assert decoder.counts["bypassed_requests:handoff_mismatch"] == 2


def test_a_failover_and_an_outage_are_logged_and_counted(start, store, said, tmp_path):
    with Store(tmp_path, memory="16MiB") as second:
        engine = start(settings={"node": [store.node.address, second.node.address]})
        (line,) = said("Towpath uses")
        assert f"node {store.node.address} over shm" in line and "32 bytes a token" in line
        engine(text(0, 50))
        engine.forget()
        store.node.kill()
        wait_until(lambda: engine(text(0, 50)) == 3 * BLOCK)
        moved = f"from node {store.node.address} over shm to node {second.node.address}"
        assert len(said(moved)) == engine.counts["failovers:"] == 2
        second.node.kill()
        for seed in (1, 2, 3):
            assert engine(text(seed, 50)) == 0
        assert engine.counts["bypassed_requests:node_away"] == 3
        assert engine.counts["dropped_saves:node_away"] >= 1
        assert len(said("Requests bypass Towpath: a node does not answer")) == 1
        assert len(said("Going on without Towpath")) == 2 and not said("answers again")


def test_hits_are_counted_by_tier(start, tmp_path):
    disk = ("--disk", tmp_path / "disk", "--disk-size", "64MiB")
    with Store(tmp_path, *disk, memory="16MiB") as store:
        engine = start("sliding and full", store)
        engine(text(0, 50))
        engine.forget()
        store.node.stop()
        store.restart()
        wait_until(lambda: engine(text(0, 50)) or engine.counts["saves:"] > 1)
        assert engine.counts["hit_tokens:disk"] == 3 * BLOCK
        assert engine(text(0, 50)) == engine.counts["hit_tokens:memory"] == 3 * BLOCK


def test_a_vllm_that_lacks_an_internal_is_refused_by_name(monkeypatch):
    import towpath.vllm
    from vllm.v1.core.kv_cache_manager import KVCacheManager
    from vllm.v1.metrics import cache_hit_source

    monkeypatch.delattr(KVCacheManager, "get_block_ids")
    monkeypatch.delattr(cache_hit_source, "CacheHitSource")
    names = r"needs KVCacheManager.get_block_ids, vllm.v1.metrics.cache_hit_source.CacheHitSource"
    with pytest.raises(towpath.Unsupported, match=rf"{names}, which vLLM 0\.\d+"):
        _ = towpath.vllm.TowpathConnector
