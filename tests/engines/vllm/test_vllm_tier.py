"""TowpathTier under vLLM's real scheduler, offloading connector and tiering manager.

vLLM's offloading worker needs a GPU. The test stands in for it, and for the model.
"""

import hashlib
import itertools
import json
import os
import time
from unittest import mock

import numpy as np
import pytest
import towpath
from processes import free_port, towpath_json, wait_until

os.environ.update(VLLM_NO_USAGE_STATS="1", DO_NOT_TRACK="1", HF_HUB_DISABLE_TELEMETRY="1")

from vllm import SamplingParams
from vllm.config import KVTransferConfig
from vllm.distributed.kv_transfer.kv_connector.v1.offloading.common import OffloadingWorkerMetadata
from vllm.distributed.kv_transfer.kv_connector.v1.offloading.config import build_offloading_config
from vllm.engine.arg_utils import EngineArgs
from vllm.lora.request import LoRARequest
from vllm.utils.hashing import sha256
from vllm.v1 import kv_cache_interface as specs
from vllm.v1.core import kv_cache_utils
from vllm.v1.core.sched.scheduler import Scheduler
from vllm.v1.core.single_type_kv_cache_manager import register_all_kvcache_specs
from vllm.v1.engine.core import EngineCore
from vllm.v1.kv_offload.factory import OffloadingSpecFactory
from vllm.v1.outputs import KVConnectorOutput, ModelRunnerOutput
from vllm.v1.request import Request
from vllm.v1.structured_output import StructuredOutputManager

# A chunk has 64 KiB, so a node of 1 MiB holds 16.
BLOCK, CHUNK_BYTES = 32, 65536
MODEL = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "dtype": "bfloat16",
    "vocab_size": 256,
    "hidden_size": 256,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "max_position_embeddings": 1024,
}


def prompt(seed, blocks=4):
    return np.random.default_rng(seed).integers(256, size=1000)[: blocks * BLOCK + 5].tolist()


def bytes_of(key, size):
    return np.frombuffer(hashlib.shake_128(key).digest(size), np.uint8)


def configure(model, tier, window=None, offloading=(), **flags):
    tiers = [{"type": "TowpathTier", "module_path": "towpath.vllm", **tier}]
    extra = {"spec_name": "TieringOffloadingSpec", "cpu_bytes_to_use": 32 * CHUNK_BYTES}
    transfer = KVTransferConfig(
        kv_connector="OffloadingConnector",
        kv_role="kv_both",
        kv_connector_extra_config=extra | {"secondary_tiers": tiers} | dict(offloading),
    )
    flags = {"dtype": "bfloat16", "block_size": BLOCK, "enforce_eager": True} | flags
    config = EngineArgs(
        str(model), skip_tokenizer_init=True, kv_transfer_config=transfer, **flags
    ).create_engine_config()
    register_all_kvcache_specs(config)
    config.cache_config.kv_cache_layout = "LBHNC"
    shape = {"block_size": config.cache_config.block_size, "num_kv_heads": 4, "head_size": 64}
    shape["dtype"] = config.model_config.dtype
    layers = {f"model.layers.{at}.attn": specs.FullAttentionSpec(**shape) for at in range(2)}
    if window:
        layers["model.layers.1.attn"] = specs.SlidingWindowSpec(**shape, sliding_window=window)
    workers = kv_cache_utils.get_kv_cache_configs(config, [layers], [128 * CHUNK_BYTES])
    cache = kv_cache_utils.generate_scheduler_kv_cache_config(workers)
    config.cache_config.num_gpu_blocks = cache.num_blocks
    return config, cache


class Engine:
    """A chunk's bytes follow from vLLM's key for it, so every load can be checked."""

    def __init__(self, config, cache):
        block = config.cache_config.block_size
        self.scheduler = Scheduler(config, cache, StructuredOutputManager(config), block)
        self.offloading = self.scheduler.connector.connector_scheduler
        self.manager = self.offloading.manager
        self.memory = self.manager.primary_tier.get_kv_memoryview()
        kv_cache_utils.init_none_hash(sha256)
        self.hasher = kv_cache_utils.get_request_block_hasher(block, sha256)
        self.numbers = itertools.count()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.scheduler.shutdown()

    def add(self, tokens, **fields):
        sampling = SamplingParams(max_tokens=1)
        name = f"r{next(self.numbers)}"
        self.scheduler.add_request(
            Request(name, tokens, sampling, None, block_hasher=self.hasher, **fields)
        )
        self.hit = 0

    def finish(self):
        """Returns how many blocks of the request did not have to be computed."""
        deadline = time.monotonic() + 30
        while self.scheduler.has_requests() or self.offloading.has_pending_push_work():
            assert time.monotonic() < deadline, "the request never ended"
            self.step()
        assert self.scheduler.reset_prefix_cache(reset_connector=True)
        return self.hit // BLOCK

    def serve(self, tokens, **fields):
        """vLLM's own caches are empty afterwards, so every hit comes from the node."""
        self.add(tokens, **fields)
        return self.finish()

    def step(self):
        plan = self.scheduler.schedule()
        jobs, done = plan.kv_connector_metadata, OffloadingWorkerMetadata()
        for number, job in jobs.store_jobs.items():
            for key, chunk in self._chunks(number, job.dst_spec):
                chunk[:] = bytes_of(key, len(chunk))
        for number, job in jobs.load_jobs.items():
            chunks = [chunk.tobytes() for _, chunk in self._chunks(number, job.src_spec)]
            keys = self.offloading._jobs[number].keys
            assert set(chunks) == {bytes_of(key, len(chunks[0])).tobytes() for key in keys}
        for number in jobs.store_jobs | jobs.load_jobs:
            done.mark_completed(number)
        self.hit += sum(each.num_computed_tokens for each in plan.scheduled_new_reqs)
        names = list(plan.num_scheduled_tokens)
        requests = [self.scheduler.requests[name] for name in names]
        output = ModelRunnerOutput(
            names,
            {name: at for at, name in enumerate(names)},
            [[7] * (each.num_computed_tokens >= each.num_tokens) for each in requests],
            kv_connector_output=KVConnectorOutput(
                finished_recving={job.req_id for job in jobs.load_jobs.values()},
                kv_connector_worker_meta=done,
            ),
        )
        self.scheduler.update_from_output(plan, output)
        time.sleep(0.001)

    def _chunks(self, number, spec):
        keys, primary = self.offloading._jobs[number].keys, self.manager.primary_tier
        by_slot = {primary._policy.get(key).chunk_id: key for key in keys}
        return [(by_slot[slot], np.asarray(self.memory)[slot]) for slot in spec.chunk_ids]


@pytest.fixture
def model(tmp_path):
    (folder := tmp_path / "model").mkdir()
    (folder / "config.json").write_text(json.dumps(MODEL))
    (folder / "model.safetensors").write_bytes(b"weights")
    return folder


@pytest.fixture
def node(start_node):
    return start_node("--policy", "lru", memory="1MiB")


@pytest.fixture
def start_engine(cleanup, model, node):
    def start(tier=None, **flags):
        return cleanup.enter_context(
            Engine(*configure(model, {"node": node.address} | (tier or {}), **flags))
        )

    return start


def test_another_engine_loads_the_shared_prefix(start_engine, node):
    assert start_engine().serve(prompt(1)) == 0
    assert node.status()["tiers"][0]["used_bytes"] == 4 * CHUNK_BYTES
    second = start_engine()
    assert second.serve(prompt(1, blocks=6)) == 4
    assert second.serve(prompt(1, blocks=6)) == 6
    assert second.serve(prompt(1)[:70] + prompt(2)) == 2
    wait_until(lambda: node.status()["leases"] == 0)


def test_a_model_with_a_sliding_window_hits(start_engine):
    assert start_engine(window=BLOCK).serve(prompt(1)) == 0
    assert start_engine(window=BLOCK).serve(prompt(1, blocks=6)) == 4


def test_chunks_of_several_blocks_hit(start_engine):
    engine = start_engine(offloading={"blocks_per_chunk": 2})
    assert [engine.serve(prompt(1, blocks=5)) for _ in range(2)] == [0, 4]


def test_whatever_shapes_the_bytes_is_part_of_the_key(start_engine, start_node, model):
    tier = {"node": start_node(memory="32MiB").address}
    engine = start_engine(tier)
    engine.serve(prompt(1))
    assert engine.serve(prompt(1), cache_salt="a") == 0
    for flags in [
        {"dtype": "float16"},
        {"hf_overrides": {"rms_norm_eps": 0.1}},
        {"hf_overrides": {"rope_parameters": {"rope_type": "default", "rope_theta": 5.0}}},
        {"offloading": {"canonical_layout": True}},
    ]:
        assert start_engine(tier, **flags).serve(prompt(1)) == 0, flags
    for option in ("salt", "revision", "model"):
        assert start_engine(tier | {option: "other"}).serve(prompt(1)) == 0, option
    assert start_engine(tier).serve(prompt(1)) == 4
    (model / "model.safetensors").write_bytes(b"trained")
    assert start_engine(tier).serve(prompt(1)) == 0
    assert start_engine(tier | {"revision": "other"}).serve(prompt(1)) == 4


def test_a_tier_made_without_the_scheduler_asks_for_a_revision(model, node, caplog):
    config = build_offloading_config(*configure(model, {"node": node.address}))
    OffloadingSpecFactory.create_spec(config).get_manager().shutdown()
    assert 'Give it a "revision"' in caplog.text


def bypasses(engine):
    (tier,) = engine.manager.secondary_tiers
    return tier._bypasses.counts()


def test_code_scales_and_dummy_weights_are_part_of_the_key(start_engine, start_node, model):
    tier = {"node": start_node(memory="32MiB").address}
    start_engine(tier).serve(prompt(1))
    for flags in [{"load_format": "dummy"}, {"additional_config": {"plugin": 1}}]:
        assert start_engine(tier, **flags).serve(prompt(1)) == 0, flags
    (model / "modeling.py").write_text("scale = 2")
    assert start_engine(tier).serve(prompt(1)) == 0


@pytest.mark.parametrize(
    "flags",
    [{"load_format": "tensorizer"}, {"additional_config": {"towpath_experts": {"node": "host:1"}}}],
)
def test_weights_from_elsewhere_need_a_revision(start_engine, node, flags):
    engine = start_engine(**flags)
    assert [engine.serve(prompt(1)) for _ in range(2)] == [0, 0] and node.blocks() == 0
    assert bypasses(engine).keys() == {"unknown_weights"}
    named = start_engine({"revision": "v1"}, **flags)
    assert [named.serve(prompt(1)) for _ in range(2)] == [0, 4]


def test_an_adapter_is_known_by_its_files(start_engine, tmp_path):
    (tmp_path / "adapter_config.json").write_text("{}")
    (tmp_path / "adapter_model.safetensors").write_bytes(b"one")
    lora = {"lora_request": LoRARequest("adapter", 1, str(tmp_path))}
    first = start_engine(enable_lora=True)
    assert [first.serve(prompt(1), **lora) for _ in range(2)] == [0, 4]
    (tmp_path / "adapter_model.safetensors").write_bytes(b"other")
    # Its workers may still have the old one.
    assert [first.serve(prompt(1), **lora) for _ in range(2)] == [0, 0]
    assert bypasses(first) == {"changed_adapter": 2}
    restarted = start_engine(enable_lora=True)
    assert [restarted.serve(prompt(1), **lora) for _ in range(2)] == [0, 4]


def test_an_update_of_the_weights_ends_the_use_of_the_tier(start_engine, node, caplog):
    def make_scheduler(self):
        return start_engine()

    core = EngineCore.__new__(EngineCore)
    core.model_executor = mock.Mock()
    engine = make_scheduler(core)
    core.collective_rpc("get_model_inspection")
    assert [engine.serve(prompt(1)) for _ in range(2)] == [0, 4]
    core.collective_rpc("reload_weights")
    assert engine.serve(prompt(1)) == engine.serve(prompt(2)) == 0 and node.blocks() == 4
    assert caplog.text.count("ran reload_weights") == 1
    engine.add(prompt(3))
    counted = engine.manager.get_stats().data["data"]["vllm:towpath_tier_bypasses"]
    assert counted == {("updated_weights",): 1} and engine.finish() == 0


def test_a_prompt_stored_in_turns_loses_its_end_first(start_engine):
    engine = start_engine(max_num_batched_tokens=3 * BLOCK, max_num_seqs=2)
    engine.serve(prompt(1, blocks=12))
    engine.serve(prompt(2, blocks=9))
    assert engine.serve(prompt(1, blocks=12)) == 7


def test_chunks_that_go_between_lookup_and_load_are_recomputed(start_engine, node, monkeypatch):
    engine, rival = start_engine(), start_engine()
    engine.serve(prompt(1, blocks=12))
    (tier,) = engine.manager.secondary_tiers
    submit_load = tier.submit_load

    def evict_first(job):
        rival.serve(prompt(2, blocks=9))
        submit_load(job)

    monkeypatch.setattr(tier, "submit_load", evict_first)
    assert engine.serve(prompt(1, blocks=12)) == 7


def test_purging_takes_the_model_and_the_salt(start_engine, node):
    engine = start_engine({"model": "org/name", "salt": "alice"})
    for flags in (["--model", "org/name"], ["--salt", "alice"]):
        assert [engine.serve(prompt(1)) for _ in range(2)] == [0, 4]
        towpath_json("purge", "--node", node.address, *flags)


def test_a_hung_node_holds_up_no_step(start_engine, node):
    engine = start_engine({"timeout": 600})
    engine.serve(prompt(1))
    node.freeze()
    engine.add(prompt(1))
    began = time.monotonic()
    for _ in range(5):
        engine.step()
    assert time.monotonic() - began < 1.5 and engine.scheduler.has_requests()
    assert engine.finish() == 0
    node.thaw()
    wait_until(lambda: engine.serve(prompt(1)) == 4 and node.status()["leases"] == 0)


def test_an_engine_starts_before_its_node_and_outlives_it(start_engine, start_node):
    address = f"127.0.0.1:{free_port()}"
    engine = start_engine({"node": address})
    for _ in range(2):
        assert [engine.serve(prompt(1)) for _ in range(2)] == [0, 0]
        node = start_node(memory="1MiB", listen=address)
        wait_until(lambda: engine.serve(prompt(1)) == 4)
        node.kill()


@pytest.mark.parametrize(
    ("tier", "cause"),
    [
        ({"nodes": "a:1"}, "nodes is not a setting"),
        ({"timeout": 0}, "timeout must be above 0"),
        ({"locality": "near"}, "locality must be LOCAL or REMOTE"),
    ],
)
def test_bad_settings_are_refused_with_the_cause(start_engine, tier, cause):
    with pytest.raises(towpath.Error, match=cause):
        start_engine(tier)
