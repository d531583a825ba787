"""The connector in real vLLM with a real model, against the same vLLM without it."""

import concurrent.futures
import json
import time
from pathlib import Path

import pytest
import torch
from huggingface_hub import snapshot_download
from processes import towpath, wait_until
from safetensors.torch import save_file
from vllm_engines import BLOCK, Answer, Engine, Store, generate, prompt, sampling

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
FEATURES = {"enable_lora": True, "max_lora_rank": 8, "enable_prompt_embeds": True}

pytestmark = pytest.mark.timeout(900)


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    with Store(tmp_path_factory.mktemp("node")) as made:
        yield made


@pytest.fixture(scope="module")
def plain():
    with Engine(MODEL, **FEATURES) as made:
        yield made


@pytest.fixture(scope="module")
def before_restart(store):
    """What an engine answered before it was killed. Its prompt took several steps."""
    with Engine(MODEL, store, max_num_batched_tokens=80) as first:
        return store.fill(first, prompt("restart", 6), blocks=6, tokens=12)


@pytest.fixture(scope="module")
def engine(store, before_restart):
    with Engine(MODEL, store, **FEATURES) as made:
        yield made


def test_a_restarted_engine_reuses_the_prefix_and_gives_the_same_tokens(
    engine, plain, before_restart
):
    after = engine(prompt("restart", 6), tokens=12)
    assert after.cached == 6 * BLOCK
    assert after == before_restart == plain(prompt("restart", 6), tokens=12)


def test_a_copy_under_another_path_hits_once_it_is_given_the_hubs_names(store, before_restart):
    """Offline, vLLM calls a model by its folder in the hub's cache."""
    folder = Path(snapshot_download(MODEL, allow_patterns="config.json"))
    named = {"model": MODEL, "revision": folder.name}
    with Engine(folder, store, settings=named) as copy:
        again = copy(prompt("restart", 6), tokens=12)
        assert (again, again.cached) == (before_restart, 6 * BLOCK)


def test_only_what_follows_the_engines_own_prefix_is_loaded(store, engine):
    tokens = prompt("partly", 4)
    whole = store.fill(engine, tokens, blocks=4)
    assert engine(tokens[: 2 * BLOCK + 1]).cached == 2 * BLOCK
    again = engine(tokens, forget=False)
    assert (again, again.cached) == (whole, 4 * BLOCK)
    # One token is always left to compute.
    assert engine(tokens[: 2 * BLOCK]).cached == BLOCK


def test_requests_that_share_a_prefix_in_one_step_are_all_saved(store, engine):
    prompts = [prompt("shared", 1)[:BLOCK] + prompt(seed, 1) for seed in range(2)]
    before = store.blocks()
    first = engine.run(generate, prompts)
    wait_until(lambda: store.blocks() == before + 3)
    assert [engine(each).cached for each in prompts] == [2 * BLOCK] * 2
    assert engine.run(generate, prompts) == first


def test_one_engine_prefills_and_another_decodes(store, engine, plain):
    with Engine(MODEL, store, "kv_producer") as prefiller:
        prefiller(prompt("silent proxy"), tokens=1)
        decoded = engine(prompt("silent proxy"), tokens=8)
        assert (decoded, decoded.cached) == (plain(prompt("silent proxy"), tokens=8), 3 * BLOCK)

        handoff = prefiller(prompt("proxy"), tokens=1, handoff={"do_remote_decode": True}).handoff
        assert handoff["towpath_blocks"] == 3
        # With this, vLLM would report the prefilling engine's hits instead of the decoder's.
        assert handoff.pop("remote_prefill_cached_tokens") == 0
        decoded = engine(prompt("proxy"), tokens=8, handoff=handoff)
        assert (decoded, decoded.cached) == (plain(prompt("proxy"), tokens=8), 3 * BLOCK)

    # The blocks never come.
    assert engine(prompt("lost", 1), handoff=handoff) == plain(prompt("lost", 1))


def test_tenants_share_nothing_and_are_purged_by_their_salt(store, engine):
    tokens, salts = prompt("salt", 1), [None, "ténant a", "b"]
    for salt in salts:
        store.fill(engine, tokens, blocks=1, salt=salt)
    address = ("--node", store.node.address, *store.credentials)
    assert towpath("purge", *address, "--model", MODEL, "--salt", "ténant a").returncode == 0
    assert [engine(tokens, salt=salt).cached for salt in salts] == [BLOCK, 0, BLOCK]


def write_adapter(folder, seed):
    folder.mkdir(exist_ok=True)
    noise = torch.Generator().manual_seed(seed)
    name = "base_model.model.model.layers.0.self_attn.v_proj.lora_{}.weight"
    shapes = {"A": (8, 576), "B": (192, 8)}
    weights = {name.format(k): torch.randn(v, generator=noise) / 16 for k, v in shapes.items()}
    save_file(weights, folder / "adapter_model.safetensors")
    settings = {"r": 8, "lora_alpha": 8, "target_modules": ["v_proj"], "peft_type": "LORA"}
    (folder / "adapter_config.json").write_text(json.dumps(settings))
    return {"lora_name": "tuned", "lora_int_id": seed, "lora_path": str(folder)}


def test_an_adapter_is_known_by_its_content(store, engine, plain, tmp_path):
    tokens = prompt("adapter", 1)
    one, two = write_adapter(tmp_path / "one", 1), write_adapter(tmp_path / "two", 2)
    base = store.fill(engine, tokens, blocks=1)
    with_one = store.fill(engine, tokens, blocks=1, adapter=one)
    assert base != with_one != store.fill(engine, tokens, blocks=1, adapter=two)
    copy = write_adapter(tmp_path / "copy", 1) | {"lora_name": "copy", "lora_int_id": 7}
    again = engine(tokens, adapter=copy)
    assert (again, again.cached) == (plain(tokens, adapter=one), BLOCK)


def test_an_adapter_that_is_rewritten_in_place_is_never_mixed_up(store, engine, plain, tmp_path):
    tokens = prompt("rewritten", 1)
    adapter = write_adapter(tmp_path / "live", 3)
    old = store.fill(engine, tokens, blocks=1, adapter=adapter)
    write_adapter(tmp_path / "live", 4)
    new = plain(tokens, adapter=write_adapter(tmp_path / "new", 4))
    assert old != new
    # vLLM goes on with what it has read, which must not be saved as the new adapter's.
    assert engine(tokens, adapter=adapter) == old
    assert engine(tokens, adapter=adapter | {"load_inplace": True}) == new
    assert store.fill(engine, tokens, blocks=1, adapter=adapter) == new
    again = engine(tokens, adapter=adapter)
    assert (again, again.cached) == (new, BLOCK)


def test_prompt_embeddings_are_part_of_the_key(store, engine):
    noise = torch.Generator().manual_seed(0)
    one, two = ({"prompt_embeds": torch.randn(BLOCK + 5, 576, generator=noise)} for _ in "12")
    first = store.fill(engine, one, blocks=1)
    store.fill(engine, two, blocks=1)
    again = engine(one)
    assert (again, again.cached) == (first, BLOCK)


def scheduler_of(llm):
    return llm.llm_engine.engine_core.engine_core.scheduler


def submit(llm, tokens, count):
    """Returns the scheduler's request."""
    name = llm.llm_engine.add_request(str(time.time_ns()), tokens, sampling(count))
    return scheduler_of(llm).requests[name]


def drain(llm):
    """Steps until the engine is idle, checks that every page is free, and returns the answers."""
    scheduler, outputs = scheduler_of(llm), []
    while scheduler.has_requests():
        outputs += [each for each in llm.llm_engine.step() if each.finished]
    assert scheduler.kv_cache_manager.usage == 0 and not scheduler.requests
    return [Answer.of(each) for each in sorted(outputs, key=lambda each: each.request_id)]


def crowd(llm, prompts, count):
    assert llm.reset_prefix_cache()
    requests = [submit(llm, {"prompt_token_ids": each}, count) for each in prompts]
    return drain(llm), sum(each.num_preemptions for each in requests)


def test_preempted_requests_give_the_same_tokens_and_leave_the_right_blocks(engine, plain):
    # Five requests start on the 15 pages, and each soon needs another.
    prompts = [prompt(f"crowd {seed}", 3)[: 3 * BLOCK - 3] for seed in range(5)]
    answers, preemptions = engine.run(crowd, prompts, 8)
    assert preemptions > 0
    assert answers == plain.run(generate, prompts, tokens=8)
    longer = [each + answer.tokens[:5] for each, answer in zip(prompts, answers, strict=True)]
    reused = [engine(each, tokens=3) for each in longer]
    assert [each.tokens for each in reused] == [each.tokens[5:] for each in answers]
    assert [each.cached for each in reused] == [3 * BLOCK] * 5


def abort_when(llm, tokens, status):
    assert llm.reset_prefix_cache()
    request = submit(llm, {"prompt_token_ids": tokens}, 50)
    while request.status.name != status:
        llm.llm_engine.step()
    llm.llm_engine.abort_request([request.request_id], internal=True)
    return drain(llm)


def test_aborts_while_saving_and_while_loading_free_every_page(store, engine, plain):
    tokens, before = prompt("abort"), store.blocks()
    assert engine.run(abort_when, tokens, "RUNNING") == []
    wait_until(lambda: store.blocks() == before + 3)
    assert engine.run(abort_when, tokens, "WAITING_FOR_REMOTE_KVS") == []
    again = engine(tokens)
    assert (again, again.cached) == (plain(tokens), 3 * BLOCK)
    wait_until(lambda: store.status()["leases"] == 0)


def hold_load(llm, tokens):
    """Stops between a lookup that hit and its load."""
    assert llm.reset_prefix_cache()
    scheduler = scheduler_of(llm)
    request = submit(llm, {"prompt_token_ids": tokens}, 4)
    scheduler.set_pause_state(type(scheduler.pause_state).PAUSED_NEW)
    while (found := scheduler.connector.get_num_new_matched_tokens(request, 0)[0]) is None:
        llm.llm_engine.step()
    scheduler.set_pause_state(type(scheduler.pause_state).UNPAUSED)
    return found


def wait_for_reuse(engine, seed):
    tokens = prompt(seed, 1)
    wait_until(lambda: engine(tokens, tokens=1).cached == BLOCK)


@pytest.mark.parametrize("fault", ["purge", "kill", "freeze"])
def test_a_load_that_fails_is_recomputed_and_reuse_comes_back(store, engine, fault):
    tokens = prompt(fault, 2)
    expected = store.fill(engine, tokens, blocks=2)
    assert engine.run(hold_load, tokens) == 2 * BLOCK
    if fault == "purge":
        address = ("--node", store.node.address, *store.credentials)
        assert towpath("purge", *address, "--model", MODEL).returncode == 0
    else:
        getattr(store.node, fault)()
    try:
        (answer,) = engine.run(drain)
        assert (answer, answer.cached) == (expected, 0)
        assert engine(tokens) == expected
    finally:
        store.restart() if fault == "kill" else store.node.thaw()
    wait_for_reuse(engine, f"after {fault}")


def test_a_decoder_waits_for_blocks_that_are_on_their_way(store, engine):
    with Engine(MODEL, store, "kv_consumer", {"timeout": 600}) as decoder:
        tokens = prompt("late", 1)
        waiting = decoder.begin(generate, [tokens], handoff={"towpath_blocks": 1})
        assert not concurrent.futures.wait([waiting], 2).done
        expected = engine(tokens)
        assert (waiting.result(), waiting.result()[0].cached) == ([expected], BLOCK)
