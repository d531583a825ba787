"""KV events of whole engines, as a router receives them from vLLM's ZMQ publisher."""

import json

import pytest
import torch
from processes import wait_until
from safetensors.torch import save_file
from vllm.config import KVEventsConfig
from vllm_engines import BLOCK, Engine, Store, prompt
from vllm_router import Router
from vllm_servers import Server

pytestmark = pytest.mark.timeout(900)


def test_a_subscriber_agrees_with_the_node_under_eviction_and_after_a_purge(llama, tmp_path):
    prompts = [prompt(seed, 4) for seed in range(12)]
    flags = {"dtype": "float32", "max_model_len": 384}
    # The node has room for 20 blocks.
    with (
        Store(tmp_path, memory="640KiB") as store,
        Router() as router,
        Server(llama, store.connector(), kv_events_config=router.config, **flags) as server,
    ):
        server.wait_until_ready()
        router.wait_for_engine(lambda: (server.forget(), server([10], 1)))

        def agrees():
            return store.status()["leases"] == 0 and router.blocks() == store.blocks()

        for tokens in prompts:
            server(tokens)
            wait_until(lambda: router.match(tokens) == 4 * BLOCK and agrees())  # noqa: B023
        expected = [router.match(tokens) for tokens in prompts]
        assert 0 in expected and sum(expected) == store.blocks() * BLOCK
        router.assert_described_as_by_vllm()

        # The reset clears the router too. Hits store nothing, so they leave the node as it is.
        server.forget()
        whole = [each for each, hit in zip(prompts, expected, strict=True) if hit == 4 * BLOCK]
        assert [server(tokens).cached for tokens in whole] == [4 * BLOCK] * len(whole)
        wait_until(lambda: [router.match(tokens) for tokens in prompts] == expected)
        assert server(prompts[expected.index(0)]).cached == 0

        # No request runs from here on.
        server(prompts[0], salt="tenant")
        wait_until(lambda: router.match(prompts[0], salt="tenant") == 4 * BLOCK and agrees())
        store.purge("--salt", "tenant")
        wait_until(lambda: router.match(prompts[0], salt="tenant") == 0 and agrees())
        assert router.blocks() > 0
        store.purge()
        wait_until(lambda: router.announced() == store.blocks() == 0)
        assert router.blocks("GPU") > 0 and not server.lines("KV events:")


def write_adapter(folder, seed, name="tuned", number=1):
    folder.mkdir(exist_ok=True)
    noise = torch.Generator().manual_seed(seed)
    key = "base_model.model.model.layers.0.self_attn.v_proj.lora_{}.weight"
    shapes = {"A": (8, 128), "B": (64, 8)}
    weights = {key.format(k): torch.randn(v, generator=noise) / 16 for k, v in shapes.items()}
    save_file(weights, folder / "adapter_model.safetensors")
    settings = {"r": 8, "lora_alpha": 8, "target_modules": ["v_proj"], "peft_type": "LORA"}
    (folder / "adapter_config.json").write_text(json.dumps(settings))
    return {"lora_name": name, "lora_int_id": number, "lora_path": str(folder)}


def scale_a_norm(worker, factor):
    worker.model_runner.model.model.layers[0].input_layernorm.weight.data.mul_(factor)


def update(llm, factor):
    with torch.inference_mode():
        llm.collective_rpc(scale_a_norm, args=(factor,))


def test_events_follow_adapters_and_weights_under_a_multi_connector(store, llama, tmp_path):
    transfer = {"kv_connector": "MultiConnector", "kv_role": "kv_both"}
    transfer["kv_connector_extra_config"] = {"connectors": [store.connector()]}
    options = {"enable_lora": True, "dtype": "bfloat16", "enable_prompt_embeds": True}
    one, two = prompt(1), prompt(2)
    with (
        Router() as router,
        Engine(
            llama,
            kv_transfer_config=transfer,
            kv_events_config=KVEventsConfig(**router.config),
            **options,
        ) as engine,
    ):
        router.wait_for_engine(lambda: engine([10]))
        adapter = write_adapter(tmp_path / "tuned", 1)
        store.fill(engine, one)
        store.fill(engine, {"prompt_embeds": torch.randn(BLOCK + 5, 128).bfloat16()}, blocks=1)
        store.fill(engine, one, adapter=adapter, salt="tenant")
        store.fill(engine, two, adapter=adapter)
        # The node has these blocks once, and a router knows them under both names.
        copy = write_adapter(tmp_path / "copy", 1, "copy", 2)
        assert engine(two, adapter=copy).cached == 3 * BLOCK
        wait_until(lambda: router.blocks() == 13)
        assert router.match(one, adapter="tuned", salt="tenant") == router.match(one) == 3 * BLOCK
        assert router.match(two, adapter="tuned") == router.match(two, adapter="copy") == 3 * BLOCK
        assert router.match(one, adapter="tuned") == router.match(two) == 0
        router.assert_described_as_by_vllm()

        store.fill(engine, two, adapter=write_adapter(tmp_path / "later", 2, number=3))
        wait_until(lambda: router.blocks() == 10 and router.match(two, adapter="tuned"))
        assert router.match(one, adapter="tuned", salt="tenant") == 0

        engine.run(update, 2.0)
        wait_until(lambda: router.announced() == 0)
        store.fill(engine, two)
        wait_until(lambda: router.match(two) == 3 * BLOCK)
        assert router.announced() == 3

        engine.run(update, 0.5)
        engine([10])
        wait_until(lambda: router.blocks() == 10 and router.match(one) == 3 * BLOCK)
        assert router.match(two) == 0
