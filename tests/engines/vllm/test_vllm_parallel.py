"""Engines of several ranks, replicas and machines, and the connector beside NIXL's."""

import re

import pytest
import transformers
from processes import free_port, wait_until
from vllm_engines import BLOCK, Engine, Store, prompt
from vllm_models import BF16_STATES, SMALL, checkpoint, hybrid, with_tokenizer
from vllm_servers import Server

pytestmark = pytest.mark.timeout(1200)

# The CPU build runs a pipeline only when compiled.
PIPELINE = {
    "pipeline_parallel_size": 2,
    "enforce_eager": None,
    "compilation_config": {"mode": 2, "backend": "eager"},
}
FLAGS = {"dtype": "float32", "max_model_len": 384}
REPLICAS = FLAGS | {"data_parallel_size": 2, "api_server_count": 1}


def assert_hits(server, tokens, cached=3 * BLOCK, **options):
    first = server(tokens, **options)
    assert first.cached == 0

    def hits():
        server.forget()
        again = server(tokens, **options)
        assert again == first
        return again.cached == cached

    wait_until(hits)


def test_ranks_with_copies_of_a_head_store_it_once_and_share_it(store, tmp_path):
    config = transformers.LlamaConfig(**SMALL | {"num_key_value_heads": 1})
    model, named = checkpoint(tmp_path / "model", config), {"revision": "v1"}
    with (
        Engine(model, store, settings=named) as one,
        Engine(model, store, settings=named, tensor_parallel_size=2) as two,
    ):
        for seed, (writer, reader) in enumerate([(two, one), (one, two)]):
            stored = store.fill(writer, prompt(seed))
            again = reader(prompt(seed))
            assert (again, again.cached) == (stored, 3 * BLOCK)
    # Two layers of one head, with keys and values of 32 floats.
    assert store.status()["tiers"][0]["used_bytes"] == 6 * BLOCK * 2 * 2 * 32 * 4


def test_ranks_each_keep_their_own_part_of_a_state(store, tmp_path):
    model, dtype = hybrid(tmp_path / "model", "Qwen3.5")
    options = {"dtype": dtype, "tensor_parallel_size": 2, "num_gpu_blocks_override": 40}
    with Engine(model, store, **options, **BF16_STATES) as engine:
        first = engine(prompt(0, 6))
        store.wait_for_saves()
        again = engine(prompt(0, 6))
        assert (again, again.cached) == (first, 6 * BLOCK)


@pytest.mark.parametrize("family", ["dense", "Gemma 3"])
def test_a_pipelines_stages_store_parts_of_one_block(store, llama, tmp_path, family):
    """Gemma's first stage has none of its full attention."""
    model = llama if family == "dense" else hybrid(tmp_path / "model", family)[0]
    options = PIPELINE | {"enforce_eager": False, "num_gpu_blocks_override": 100}
    with Engine(model, store, **options) as engine:
        first = store.fill(engine, prompt(0), blocks=3 if family == "dense" else 18)
        again = engine(prompt(0))
        assert (again, again.cached) == (first, 3 * BLOCK)


def test_drafts_that_are_rejected_never_reach_the_node(store, llama):
    ngram = {"method": "ngram", "num_speculative_tokens": 3, "prompt_lookup_max": 2}
    tokens = prompt(0, 1, vocabulary=20)
    with Engine(llama, store, speculative_config=ngram) as engine:
        longer = tokens + engine(tokens, tokens=100).tokens
        store.wait_for_saves()
        again = engine(longer)
        assert (again, again.cached) == (engine(longer, salt="other"), 4 * BLOCK)


def test_data_parallel_replicas_reuse_each_others_prefixes(store, llama):
    with Server(llama, store.connector(), **REPLICAS) as server:
        first = server.wait_until_ready()(prompt(0), replica=0)
        store.wait_for_saves()
        again = server(prompt(0), replica=1)
        assert (again, again.cached) == (first, 3 * BLOCK)
        assert server.metric("vllm:towpath_hit_tokens_total", engine="1") == 3 * BLOCK


def test_replicas_that_split_the_experts_have_one_namespace(store, tmp_path):
    """The CPU build starts such replicas, but lacks the collective that their first step needs."""
    config = transformers.GraniteMoeConfig(**SMALL, num_local_experts=4)
    model = with_tokenizer(checkpoint(tmp_path / "model", config))
    with Server(model, store.connector(), **REPLICAS) as server:
        one, two = re.findall(r"in namespace (\w+)", server.wait_until_ready().log())
        assert one == two


def test_ranks_on_two_machines_each_use_their_own_node(store, llama, tmp_path):
    flags = FLAGS | {"tensor_parallel_size": 2, "nnodes": 2, "master_port": free_port()}
    with (
        Store(tmp_path) as other,
        Server(llama, other.connector(), node_rank=1, headless=True, **flags) as follower,
        Server(llama, store.connector(), node_rank=0, **flags) as server,
    ):
        assert_hits(server.wait_until_ready(), prompt(0))
        assert store.blocks() == other.blocks() == 3
        assert server.lines("with ranks [0]") and follower.lines("with ranks [1]")
        # The scheduler asks only its own node, so this shows when the other rank loads.
        other.restart()
        server.forget()
        assert server(prompt(0)) == server(prompt(0), salt="other")
        assert server.metric("vllm:towpath_failed_loads_total") == 1
        assert_hits(server, prompt(1))


def test_it_works_beside_nixl_in_either_order(store, llama):
    nixl = {"kv_connector": "NixlConnector", "kv_role": "kv_both", "kv_buffer_device": "cpu"}

    def start(*children):
        transfer = {"kv_connector": "MultiConnector", "kv_role": "kv_both"}
        transfer["kv_connector_extra_config"] = {"connectors": children}
        variables = {
            "VLLM_NIXL_SIDE_CHANNEL_HOST": "127.0.0.1",
            "VLLM_NIXL_SIDE_CHANNEL_PORT": str(free_port()),
            "UCX_NET_DEVICES": "lo",
        }
        return Server(llama, transfer, variables, **FLAGS)

    with start(store.connector(), nixl) as one, start(nixl, store.connector()) as two:
        servers = [one.wait_until_ready(), two.wait_until_ready()]
        for seed, (prefiller, decoder) in enumerate([servers, servers[::-1]]):
            assert_hits(prefiller, prompt(f"alone {seed}"))
            assert prefiller.metric("vllm:towpath_hit_tokens_total") >= 3 * BLOCK
            tokens = prompt(seed)
            handoff = prefiller(tokens, 1, handoff={"do_remote_decode": True}).handoff
            assert handoff["remote_block_ids"] and handoff["towpath_blocks"] == 3
            assert decoder(tokens, handoff=handoff) == decoder(tokens, salt="other")
            assert decoder.metric("vllm:nixl_bytes_transferred_count") == 1
        # A load that fails must not fail the request, whatever the policy of the outer connector.
        store.node.kill()
        for server in servers:
            server.forget()
            assert server(prompt(0)).cached == 0
