"""What a draft model adds to the keys, and the keys of engines that have none."""

import contextlib
from array import array

import pytest
import torch
from hicache_engine import KEYS, make_pools, store, store_sidecar
from sglang.srt.mem_cache.hicache_storage import PoolName, PoolTransfer
from sglang.srt.runtime_context import get_context
from towpath._block_store import BlockStore

DRAFT = {"speculative_algorithm": "EAGLE", "speculative_draft_model_path": "/models/draft"}


def configure(**settings):
    get_context().override("test", **settings)


def hits(backend):
    """Of the target's pool, and of the draft's."""
    found = backend.batch_exists_v2(KEYS, [PoolTransfer(PoolName.DRAFT)]).extra_pool_hit_pages
    return found[PoolName.KV], found[PoolName.DRAFT]


@pytest.fixture
def with_draft(open_backend):
    configure(**DRAFT)
    backend = open_backend(sidecars={PoolName.DRAFT: make_pools()[1]})
    store(backend)
    store_sidecar(backend, PoolName.DRAFT, KEYS)
    assert hits(backend) == (8, 8)
    return backend


@pytest.mark.parametrize(
    "change",
    [
        {"speculative_algorithm": None},
        {"speculative_algorithm": "EAGLE3"},
        {"speculative_draft_model_path": "/models/other"},
        {"speculative_draft_model_revision": "v2"},
        {"speculative_draft_model_quantization": "fp8"},
        {"speculative_draft_load_format": "dummy"},
        {"speculative_draft_kv_cache_dtype": "fp8_e5m2"},
        {"speculative_draft_window_size": 512},
        {"speculative_draft_sink_size": 4},
        {"speculative_dflash_draft_kv_ring": True},
        {"speculative_enable_w4a4_mxfp4_megamoe": True},
        {"enable_multi_layer_eagle": True},
        {"decrypted_draft_config_file": "/models/config.json"},
    ],
    ids=str,
)
def test_another_draft_misses_in_every_pool(with_draft, change):
    configure(**change)
    assert hits(with_draft) == (0, 0)
    store(with_draft)
    assert hits(with_draft) == (8, 0)


def test_how_far_a_draft_guesses_is_not_in_the_key(with_draft):
    configure(speculative_num_steps=5, speculative_eagle_topk=2, speculative_num_draft_tokens=9)
    assert hits(with_draft) == (8, 8)


def test_the_steps_of_a_multi_layer_draft_are_in_the_key(with_draft):
    configure(enable_multi_layer_eagle=True, speculative_num_steps=2)
    store(with_draft)
    assert with_draft.batch_exists(KEYS) == 8
    configure(speculative_num_steps=3)
    assert with_draft.batch_exists(KEYS) == 0


@pytest.mark.parametrize("algorithm", [None, "NGRAM"])
@pytest.mark.parametrize("in_place", [True, False])
def test_without_a_draft_model_released_keys_hit(start_engine, node, algorithm, in_place):
    """The scope is spelled out as the first release had it, and must never change."""
    configure(speculative_algorithm=algorithm)
    engine = start_engine({"interface_v1": int(in_place)})
    ranks = {"tp": [0, 1], "pp": [0, 1], "cp": [0, 1, 0, 1]}
    name = {"sglang": [engine.controller.storage_config.model_name, "kv"]}
    weights = ["/models/a", "None", "None", "None", "{}", "default"]
    geometry = [in_place, 4, "MHATokenToKVPoolHost", "page_first", "None", "4", "torch.bfloat16"]
    geometry += ["0", "3", "2", "32", "32", "None", "None", "None", "None"]
    sizes = [1536, 1536] if in_place else [3072]
    tokens = array("q", range(4))
    page = torch.randint(0, 120, (3072,), dtype=torch.uint8)
    pieces = [each.data_ptr() for each in page.split(sizes)]
    scope = [[name | ranks, weights], geometry]
    with contextlib.closing(
        BlockStore({"node": node.address}, "org/model", sizes, lambda: scope)
    ) as released:
        assert released.store(engine.keys(tokens), [pieces]) == 1
    assert engine.prefetch(tokens) == [page.numpy().tobytes()]
