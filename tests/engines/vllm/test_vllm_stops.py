"""What the scheduler tells its node of why each answer has stopped."""

import pytest
import towpath
import transformers
from towpath._stop_reasons import StopReason
from vllm.v1.request import RequestStatus
from vllm_models import word_tokenizer
from vllm_scheduling import BLOCK, Simulated, continuation, text

PROMPT = text(0, 3 * BLOCK + 1)
ANSWER = continuation(PROMPT, 20)


@pytest.fixture
def noted(monkeypatch):
    """For each call, its reason and its keys."""
    calls, note_stop = [], towpath._native.Cache.note_stop

    def spy(cache, keys, reason):
        calls.append((StopReason(reason), keys))
        note_stop(cache, keys, reason)

    monkeypatch.setattr(towpath._native.Cache, "note_stop", spy)
    return calls


def answer(engine, count=40, **sampling):
    engine.submit(PROMPT, count, sampling=sampling)
    engine.drain()


def abort(engine, **sampling):
    request = engine.submit(PROMPT, 40, sampling=sampling)
    while not request.output_token_ids:
        engine.step()
    engine.scheduler.finish_requests(request.request_id, RequestStatus.FINISHED_ABORTED)
    engine.drain()


def test_each_way_to_stop_has_its_reason(store, tmp_path, cleanup, noted):
    folder = tmp_path / "model"
    sizes = {"vocab_size": 256, "hidden_size": 128, "num_attention_heads": 4}
    transformers.LlamaConfig(architectures=["LlamaForCausalLM"], **sizes).save_pretrained(folder)
    words = word_tokenizer(**{"<tool_call>": ANSWER[2]})
    transformers.PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(folder)
    engine = Simulated(folder, store, ["full"], skip_tokenizer_init=False)
    cleanup.callback(engine.close)
    for last in (1, 2, 4):
        answer(engine, stop_token_ids=[ANSWER[last]])
    answer(engine, 20)
    abort(engine)
    abort(engine, stop=["Observation:"])
    reasons = ["END_OF_TURN", "TOOL_CALL", "TOOL_CALL", "LENGTH", "ABORTED", "UNKNOWN"]
    assert [reason.name for reason, _ in noted] == reasons


def test_without_a_tokenizer_a_stop_token_says_nothing(start, noted):
    answer(start(), stop_token_ids=[ANSWER[1]])
    assert [reason for reason, _ in noted] == [StopReason.UNKNOWN]


@pytest.mark.parametrize("asynchronous", [False, True])
@pytest.mark.parametrize("name", ["dense", "sliding and full", "states and full"])
def test_the_keys_are_the_chain_that_was_saved(start, noted, name, asynchronous):
    engine = start(name, asynchronous=asynchronous)
    answer(engine, 20)
    engine.forget()
    ((_, keys),) = noted
    _, places = engine.scheduler.connector._scheduler._link.client.cache.places(keys, 10.0)
    assert list(places()) == [1] * 4


def test_a_prefill_for_another_engine_and_a_lost_node_are_passed_over(start, store, noted):
    engine = start()
    engine(PROMPT, handoff={"do_remote_decode": True})
    assert not noted
    store.node.kill()
    answer(engine)
