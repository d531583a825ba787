"""Changes to a running engine's model that rename nothing, and that vLLM is not told about."""

import pytest
import torch
from vllm_engines import BLOCK, Engine, prompt

pytestmark = pytest.mark.timeout(900)

PLUGIN = """
from vllm.model_executor.models.llama import LlamaForCausalLM

class Scaled(LlamaForCausalLM):
    def __init__(self, *, vllm_config, prefix=""):
        super().__init__(vllm_config=vllm_config, prefix=prefix)
        self.model.layers[0].input_layernorm.variance_epsilon = {}
"""


def first_layer(worker):
    return worker.model_runner.model.model.layers[0]


def scale_a_norm(worker, undo):
    first_layer(worker).input_layernorm.weight.data.mul_(0.5 if undo else 2)


def negate_a_channel(worker, undo):
    worker.model_runner.model.model.embed_tokens.weight.data[:, 1] *= -1


def change_an_epsilon(worker, undo):
    first_layer(worker).input_layernorm.variance_epsilon = 1e-6 if undo else 0.5


def sharpen_the_attention(worker, undo):
    first_layer(worker).self_attn.attn.impl.scale *= 0.5 if undo else 2


def reverse_the_positions(worker, undo):
    table = first_layer(worker).self_attn.rotary_emb.cos_sin_cache
    table.copy_(table.flip(-1))


def steer(worker, undo):
    if undo:
        worker.steering.remove()
    else:
        worker.steering = first_layer(worker).mlp.register_forward_hook(lambda *call: call[2] + 1)


def change_nothing(worker, undo):
    pass


def change(llm, function, undo=False):
    with torch.inference_mode():
        llm.collective_rpc(function, args=(undo,))


def bypasses(llm):
    connector = llm.llm_engine.engine_core.engine_core.scheduler.connector
    return [why for _, why in connector._scheduler._stats._said]


def test_whatever_a_call_changes_is_a_miss_until_it_is_undone(store, llama):
    """With no prefix cache of its own, vLLM needs no reset after an update, and gets none."""
    tokens = prompt(0)
    with Engine(llama, store, enable_prefix_caching=False) as engine:
        old = store.fill(engine, tokens)
        for function in (
            scale_a_norm,
            negate_a_channel,
            change_an_epsilon,
            sharpen_the_attention,
            reverse_the_positions,
        ):
            engine.run(change, function)
            new = store.fill(engine, tokens, forget=False)
            again = engine(tokens, forget=False)
            assert (again, again.cached) == (new, 3 * BLOCK) and new != old, function
            engine.run(change, function, undo=True)
            again = engine(tokens, forget=False)
            assert (again, again.cached) == (old, 3 * BLOCK), function
        blocks = store.blocks()
        engine.run(change, steer)
        for _ in range(2):
            steered = engine(tokens, forget=False)
            assert steered.cached == 0 and steered != old
        (why,) = engine.run(bypasses)
        assert "model.layers.0.mlp has a hook" in why and store.blocks() == blocks
        engine.run(change, steer, undo=True)
        assert engine(tokens, forget=False).cached == 3 * BLOCK


def test_a_plugins_code_counts_and_a_call_that_changes_nothing_does_not(store, llama, tmp_path):
    options = {
        "environment": {"PYTHONPATH": str(tmp_path)},
        "model_class_overrides": {"LlamaForCausalLM": "scaled_llama:Scaled"},
        "settings": {"revision": "v1"},
    }
    answers = []
    for epsilon in ("0.25", "0.5"):
        (tmp_path / "scaled_llama.py").write_text(PLUGIN.format(epsilon))
        with Engine(llama, store, **options) as engine:
            answers.append(store.fill(engine, prompt(0)))
            engine.run(change, change_nothing)
            blocks = store.blocks()
            assert engine(prompt(0, 4), forget=False).cached == 3 * BLOCK
            store.wait_for_saves()
            assert engine(prompt(0, 4)).cached == 4 * BLOCK and store.blocks() == blocks + 1
    assert answers[0] != answers[1]
