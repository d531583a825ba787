"""Other architectures, weights and parallelism, on small random checkpoints."""

import shutil

import pytest
import towpath
import transformers
from processes import wait_until
from safetensors.torch import load_file, save_file
from vllm_engines import BLOCK, Engine, prompt
from vllm_models import SMALL, checkpoint, hybrid, word_tokenizer

pytestmark = pytest.mark.timeout(900)


def retrain(folder):
    """Changes one matrix, of those that the CPU backend packs out of sight."""
    weights = load_file(folder / "model.safetensors")
    name = "model.layers.0.self_attn.v_proj.weight"
    weights[name] = weights[name].flip(0)
    save_file(weights, folder / "next", {"format": "pt"})
    (folder / "next").replace(folder / "model.safetensors")


def reload(llm, folder):
    llm.collective_rpc("reload_weights", kwargs={"weights_path": str(folder)})


def assert_reused(engine, tokens, expected, cached=3 * BLOCK):
    answer = engine(tokens)
    assert (answer, answer.cached) == (expected, cached)


def test_a_local_checkpoint_is_known_by_its_weights_also_after_an_update(store, llama, tmp_path):
    tokens, longer = prompt(0), prompt(0)[: 3 * BLOCK] + prompt(1, 1)
    original = shutil.copytree(llama, tmp_path / "original")
    with Engine(llama, store) as updated:
        old = store.fill(updated, tokens)
        retrain(llama)
        with Engine(llama, store) as restarted:
            new = store.fill(restarted, tokens)
            assert new != old
            updated.run(reload, llama)
            # With no reset, vLLM builds on its stale blocks. That must not reach the node.
            updated(longer, forget=False)
            assert_reused(updated, tokens, new)
            assert restarted(longer).cached == 3 * BLOCK
        updated.run(reload, original)
        assert_reused(updated, tokens, old)


def scale_a_norm(llm):
    worker = llm.llm_engine.model_executor.driver_worker
    worker.get_model().model.layers[0].input_layernorm.weight.data.mul_(2)


def test_updates_are_noticed_with_a_named_revision_and_no_prefix_cache(store, llama):
    tokens = prompt(0)
    with Engine(llama, store, settings={"revision": "v1"}, enable_prefix_caching=False) as engine:
        old = store.fill(engine, tokens)
        retrain(llama)
        engine.run(reload, llama)
        new = store.fill(engine, tokens, forget=False)
        assert new != old
        assert_reused(engine, tokens, new)
        # No hook sees this, but the reset after it does.
        engine.run(scale_a_norm)
        assert store.fill(engine, tokens) != new


def test_rope_overrides_and_the_dtype_are_part_of_the_key(store, llama):
    rope = {"rope_parameters": {"rope_type": "linear", "factor": 2.0, "rope_theta": 1e4}}
    for options in ({}, {"hf_overrides": rope}, {"dtype": "bfloat16"}, {"dtype": "float16"}):
        with Engine(llama, store, **options) as engine:
            store.fill(engine, prompt(0))
            assert engine(prompt(0)).cached == 3 * BLOCK


def test_an_engine_starts_before_its_node(store, llama):
    store.node.kill()
    with Engine(llama, store) as engine:
        expected = engine(prompt(0))
        store.restart()
        wait_until(lambda: engine(prompt(0)).cached > 0)
        assert_reused(engine, prompt(0), expected)


def test_pages_reused_while_the_node_is_frozen_are_not_saved_wrongly(store, llama):
    """The producer makes no lookups, and is patient, so its saves are waiting at the thaw."""
    prompts = [prompt(seed, 4) for seed in range(5)]
    handoff = {"do_remote_decode": True}
    with Engine(llama, store, "kv_producer", {"timeout": 600}) as producer:
        store.node.freeze()
        expected = [producer(each, handoff=handoff) for each in prompts]
        store.node.thaw()
        with Engine(llama, store, "kv_consumer") as consumer:
            assert [consumer(each) for each in prompts] == expected


def test_engines_of_one_and_two_ranks_share_blocks(store, llama):
    """The engine of two also has its scheduler in a process of its own, as a server does."""
    named = {"revision": "v1"}
    with (
        Engine(llama, store, settings=named) as one,
        Engine(
            llama,
            store,
            settings=named,
            tensor_parallel_size=2,
            environment={"VLLM_ENABLE_V1_MULTIPROCESSING": "1"},
        ) as two,
    ):
        assert_reused(two, prompt(0), store.fill(one, prompt(0)))
        assert_reused(one, prompt(1), store.fill(two, prompt(1)))
        retrain(llama)
        two.run(reload, llama)
        assert_reused(two, prompt(0), store.fill(two, prompt(0)))


LATENT = {
    "num_key_value_heads": 4,
    "kv_lora_rank": 512,
    "q_lora_rank": None,
    "qk_rope_head_dim": 64,
    "qk_nope_head_dim": 128,
    "v_head_dim": 128,
    "first_k_dense_replace": 2,
}
MIXED = {"head_dim": 32, "layer_types": ["sliding_attention", "full_attention"]}
FAMILIES = {
    "sliding": transformers.MistralConfig(**SMALL, sliding_window=40),
    "sliding and full": transformers.Gemma2Config(**SMALL, **MIXED, sliding_window=40),
}


@pytest.mark.parametrize("family", FAMILIES)
def test_sliding_windows_are_reused(store, tmp_path, family):
    # Each group of layers takes pages of its own, so two groups need twice as many.
    folder = checkpoint(tmp_path / "model", FAMILIES[family])
    with Engine(folder, store, num_gpu_blocks_override=32) as engine:
        expected = store.fill(engine, prompt(0, 6), blocks=12 if "full" in family else 6)
        assert_reused(engine, prompt(0, 6), expected, 6 * BLOCK)


def test_the_cpus_reference_mla_backend_is_refused(store, tmp_path):
    folder = checkpoint(tmp_path / "model", transformers.DeepseekV2Config(**SMALL | LATENT))
    with pytest.raises(towpath.Unsupported, match="MLA on a CPU without AMX"):
        Engine(folder, store, attention_config={"backend": "CPU_MLA"}, max_model_len=64)


def test_states_without_prefix_caching_are_refused_by_name(store, tmp_path):
    folder, dtype = hybrid(tmp_path / "model", "LFM2")
    with pytest.raises(towpath.Unsupported, match=r"layers.0.short_conv.*--enable-prefix-caching"):
        Engine(folder, store, dtype=dtype, enable_prefix_caching=False)


def test_a_model_without_attention_is_refused(store, tmp_path):
    config = transformers.MambaConfig(vocab_size=256, hidden_size=64, num_hidden_layers=2)
    with pytest.raises(towpath.Unsupported, match="vLLM supports no prefix caching"):
        Engine(checkpoint(tmp_path / "model", config), store)


def test_a_misspelt_setting_is_refused_by_name(store, llama):
    with pytest.raises(towpath.InvalidArgument, match="no key 'nodes'; known: model, node,"):
        Engine(llama, store, settings={"nodes": "a"})


def test_images_are_part_of_the_key(store, tmp_path):
    from PIL import Image

    vision = transformers.CLIPVisionConfig(
        hidden_size=64,
        intermediate_size=64,
        num_hidden_layers=2,
        num_attention_heads=2,
        image_size=32,
        patch_size=8,
    )
    config = transformers.LlavaConfig(
        vision_config=vision,
        text_config=transformers.LlamaConfig(**SMALL),
        image_token_index=5,
        image_seq_length=16,
    )
    folder = checkpoint(tmp_path / "model", config, transformers.AutoModelForImageTextToText)
    # vLLM knows the tower's weights by the names that published checkpoints have.
    weights = load_file(folder / "model.safetensors")
    renamed = {
        k.replace("vision_tower.", "vision_tower.vision_model."): v for k, v in weights.items()
    }
    save_file(renamed, folder / "renamed", {"format": "pt"})
    (folder / "renamed").replace(folder / "model.safetensors")
    transformers.LlavaProcessor(
        transformers.CLIPImageProcessor(size={"shortest_edge": 32}, crop_size=32),
        transformers.PreTrainedTokenizerFast(
            tokenizer_object=word_tokenizer(**{"<image>": 5}),
            extra_special_tokens={"image_token": "<image>"},
        ),
        patch_size=8,
        vision_feature_select_strategy="default",
        num_additional_image_tokens=1,
    ).save_pretrained(folder)

    def asking_about(colour):
        return {
            "prompt_token_ids": [*prompt(0, 1), 5, *prompt(1, 1)],
            "multi_modal_data": {"image": Image.new("RGB", (32, 32), colour)},
        }

    with Engine(folder, store, skip_tokenizer_init=False) as engine:
        red = store.fill(engine, asking_about("red"), blocks=2)
        blue = engine(asking_about("blue"))
        # The text before the image is shared.
        assert blue.cached == BLOCK and blue != red
        assert_reused(engine, asking_about("red"), red, 2 * BLOCK)
        named = {"multi_modal_uuids": {"image": ["photo"]}}
        assert engine(asking_about("red") | named) == red
        assert_reused(engine, asking_about("red") | named, red, 2 * BLOCK)
    # A client's name for an image means nothing to the next engine.
    with Engine(folder, store, skip_tokenizer_init=False) as engine:
        assert_reused(engine, asking_about("blue") | named, blue, BLOCK)
    uncached = {"enable_prefix_caching": False, "mm_processor_cache_gb": 0}
    # Now each engine's first image has the same name.
    for colour, expected in (("red", red), ("blue", blue)):
        with Engine(folder, store, skip_tokenizer_init=False, **uncached) as engine:
            assert_reused(engine, asking_about(colour), expected, 0)
