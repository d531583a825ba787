"""Models with states or sliding windows, through vLLM's real server."""

import itertools
from concurrent.futures import ThreadPoolExecutor

import pytest
from processes import wait_until
from vllm_engines import Engine, prompt
from vllm_models import BF16_STATES, HYBRIDS, hybrid
from vllm_servers import FLAGS, Server

pytestmark = pytest.mark.timeout(1200)

# Few enough that four growing requests preempt each other.
PAGES = {"Qwen3.5": 26, "Qwen3-Next": 26, "Gemma 3": 70, "gpt-oss": 52, "LFM2": 44}
SALTS = (f"salt {number}" for number in itertools.count())


def assert_recomputes_alike(server, answer, tokens, rounded):
    """In BF16, blocks that were decoded or batched are rounded otherwise than a lone prompt's. That
    can turn a close choice of token, where a wrong block changes the figures by 1 or more."""
    recomputed = server(tokens, len(answer.tokens), salt=next(SALTS))
    assert recomputed.cached == 0
    if not rounded:
        assert answer == recomputed
    pairs = zip(answer.tokens, recomputed.tokens, strict=True)
    alike = 1 + len(list(itertools.takewhile(lambda pair: pair[0] == pair[1], pairs)))
    assert answer.logprobs[:alike] == pytest.approx(recomputed.logprobs[:alike], abs=0.15)


def ask_at_once(server, prompts, count, midway=lambda: None):
    with ThreadPoolExecutor(len(prompts)) as pool:
        answers = [pool.submit(server, tokens, count) for tokens in prompts]
        wait_until(lambda: server.metric("vllm:num_requests_running") or answers[0].done())
        midway()
        return [each.result() for each in answers]


@pytest.mark.parametrize("family", HYBRIDS)
def test_hits_survive_a_restart_preemption_and_a_failing_node(store, tmp_path, family):
    model, dtype = hybrid(tmp_path / "model", family)
    flags = {"dtype": dtype, "max_model_len": 640, "max_num_batched_tokens": 192}
    flags["num_gpu_blocks_override"] = PAGES[family]
    if "Qwen" in family:
        flags |= BF16_STATES
    first_turn = prompt(0, 9)
    with Server(model, store.connector(), **flags) as server:
        first = server.wait_until_ready()(first_turn)
        wait_until(lambda: server(prompt(1, 0)) and server.metric("vllm:towpath_saves_total") >= 2)
        (line,) = server.lines("Towpath uses")
        assert f"{store.node.address} over shm" in line and "a checkpoint" in line

    with Server(model, store.connector(timeout=5), **flags) as server:

        def compare(answer, tokens, rounded):
            # LFM2's output on the CPU depends on earlier requests, with no connector too.
            if family != "LFM2":
                assert_recomputes_alike(server, answer, tokens, rounded and dtype == "bfloat16")

        def ask(tokens, rounded=False):
            server.forget()
            answer = server(tokens)
            compare(answer, tokens, rounded)
            return answer.cached

        server.wait_until_ready()
        assert ask(first_turn + first.tokens + prompt(2, 2)) == 288
        assert server.metric("vllm:towpath_hit_tokens_total", tier="memory") == 288
        assert server.metric("vllm:external_prefix_cache_hits_total") == 288
        assert server.metric("vllm:towpath_load_seconds_count") == 1
        assert server.metric("vllm:towpath_connected") == 2

        # The first to leave midway takes an earlier checkpoint, and adds one where it left.
        shared = (first_turn + first.tokens + prompt(2, 2))[:230]
        assert 128 <= ask(shared + prompt(3, 5)) <= 192
        assert ask(shared + prompt(4, 5)) == (192 if "Qwen" in family else 224)

        crowd = [prompt(f"crowd {seed}", 1) for seed in range(4)]
        answers = ask_at_once(server, crowd, 360)
        assert server.metric("vllm:num_preemptions_total") > 0
        crowd = [tokens + answer.tokens for tokens, answer in zip(crowd, answers, strict=True)]
        assert [ask(tokens, rounded=True) for tokens in crowd] == [384] * 4

        for fault in ("freeze", "kill"):
            server.forget()
            answers = ask_at_once(server, crowd, 60, getattr(store.node, fault))
            for tokens, answer in zip(crowd, answers, strict=True):
                assert len(answer.tokens) == 60
                compare(answer, tokens, rounded=True)
            assert ask(first_turn) == 0
            assert server.metric("vllm:towpath_connected", process="scheduler") == 0
            store.node.thaw() if fault == "freeze" else store.restart()
            wait_until(lambda: ask(first_turn) == 288)
            for tokens, answer in zip(crowd, answers, strict=True):
                ask(tokens + answer.tokens, rounded=True)
        assert server.metric("vllm:towpath_dropped_saves_total") > 0
        assert server.lines("Going on without Towpath") and server.lines("answers again")


def capacity(llm):
    from vllm.v1.core.kv_cache_utils import get_kv_cache_capacity

    scheduler = llm.llm_engine.engine_core.engine_core.scheduler
    return get_kv_cache_capacity(scheduler.vllm_config, scheduler.kv_cache_config)[0]


@pytest.mark.parametrize("family", HYBRIDS)
def test_the_connector_costs_vllm_no_capacity(store, tmp_path, family, record_property):
    model, dtype = hybrid(tmp_path / "model", family)
    options = FLAGS | {"dtype": dtype, "max_model_len": 2048, "num_gpu_blocks_override": None}
    with Engine(model, **options) as plain, Engine(model, store, **options) as connected:
        tokens = plain.run(capacity)
        record_property("tokens", tokens)
        assert connected.run(capacity) == tokens
