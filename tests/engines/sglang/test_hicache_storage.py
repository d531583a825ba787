"""The HiCache backend, loaded and called by SGLang's own controller, against real nodes."""

import random
from array import array

import pytest
import torch
import towpath
from hicache_engine import KEYS, fill, make_pools, make_state_pool, page_bytes, store, store_sidecar
from processes import free_port, wait_until
from sglang.srt.mem_cache.hicache_storage import (
    PoolHitPolicy,
    PoolName,
    PoolTransfer,
)
from sglang.srt.mem_cache.memory_pool_host import LogicalHostPool
from sglang.srt.runtime_context import get_context

TOKENS = array("q", range(64))


@pytest.mark.parametrize("in_place", [1, 0])
@pytest.mark.parametrize(
    ("kind", "layout"),
    [
        *[
            ("mha", each)
            for each in ("layer_first", "page_first", "page_first_direct", "page_head")
        ],
        *[("mla", each) for each in ("layer_first", "page_first", "page_first_direct")],
    ],
)
def test_another_engine_prefetches_the_shared_prefix(start_engine, kind, layout, in_place):
    first, second = (
        start_engine({"interface_v1": in_place}, kind=kind, layout=layout) for _ in range(2)
    )
    pages = first.back_up(TOKENS)
    assert len(pages) == 16
    second.pool.alloc(12)
    assert second.prefetch(TOKENS) == pages
    assert second.prefetch(TOKENS[:42] + array("q", [7] * 22)) == pages[:10]
    assert second.prefetch(TOKENS[4:]) == []


def test_without_interface_v1_tensors_and_host_indices_reach_the_same_blocks(open_backend):
    backend = open_backend(options={"interface_v1": 0})
    pool, slots = backend.mem_pool_host, torch.arange(16)
    pages = fill(pool, slots[:8])
    assert backend.set(KEYS[0], pool.get_data_page(0))
    assert backend.batch_set_v1(KEYS[1:2], slots[4:8]) == [True]
    assert backend.batch_get_v1(KEYS[:2], slots[8:]) == [True, True]
    assert page_bytes(pool, slots[8:]) == pages
    assert backend.get(KEYS[1]).view(torch.uint8).numpy().tobytes() == pages[1]
    assert backend.get(KEYS[2]) is None


def test_a_prompt_of_several_batches_of_single_tokens_is_found(start_engine):
    engine, tokens = start_engine(page_size=1), array("q", range(400))
    pages = engine.back_up(tokens)
    assert len(pages) == 400
    assert engine.prefetch(tokens) == pages


@pytest.mark.parametrize("seed", range(6))
def test_scattered_pages_arrive_and_no_others_change(open_backend, seed):
    pick = random.Random(seed)
    kind, layout = [("mha", "layer_first"), ("mla", "page_first"), ("narrow_values", "page_first")][
        seed % 3
    ]
    source, target = (make_pools(kind, layout)[1] for _ in range(2))
    everything = torch.arange(source.size)
    written, expected = (fill_in_place(pool, everything) for pool in (source, target))

    def scatter(count):
        pages = list(range(len(written)))
        for _ in range(pick.choice([0, 3, 300])):
            low, high = sorted(pick.sample(range(len(pages)), 2))
            pages[low:high] = reversed(pages[low:high])
        return pages[:count], everything.view(-1, 4)[pages[:count]].flatten()

    keys = [f"{seed}\0ü\udc80{number}" for number in range(200)]
    kept = pick.randrange(1, 200)
    (from_pages, from_slots), (to_pages, to_slots) = scatter(kept), scatter(200)
    assert open_backend(source).batch_set_v1(keys[:kept], from_slots) == [True] * kept
    assert open_backend(target).batch_get_v1(keys, to_slots) == [n < kept for n in range(200)]
    for at, origin in zip(to_pages, from_pages, strict=False):
        expected[at] = written[origin]
    assert bytes_in_place(target, everything) == expected


def buffers_of(pool):
    return pool.kv_buffer if isinstance(pool.kv_buffer, tuple | list) else [pool.kv_buffer]


def fill_in_place(pool, indices):
    for buffer in buffers_of(pool):
        buffer.view(torch.uint8).random_(0, 120)
    return bytes_in_place(pool, indices)


def bytes_in_place(pool, indices):
    """A pool whose keys and values differ in size has no flat pages."""
    if len(buffers_of(pool)) == 1:
        return page_bytes(pool, indices)
    return [
        [each[at : at + 4].view(torch.uint8).numpy().tobytes() for each in buffers_of(pool)]
        for at in indices[::4].tolist()
    ]


@pytest.mark.parametrize(
    "difference",
    [
        {"model_name": "org/model-dtype_float8_e5m2"},
        {"tp_rank": 1},
        {"tp_size": 4},
        {"pp_rank": 1},
        {"attn_cp_rank": 1},
        {"options": {"salt": "tenant"}},
        {"options": {"revision": "step-2"}},
        {"options": {"interface_v1": 0}},
        {"pool": {"layout": "page_first_direct"}},
        {"pool": {"dtype": torch.float16}},
        {"pool": {"heads": 4, "head_size": 16}},
        {"pool": {"page_size": 8, "heads": 1}},
    ],
    ids=str,
)
def test_whatever_shapes_the_bytes_is_part_of_the_key(open_backend, difference):
    store(open_backend())
    assert open_backend().batch_exists(KEYS) == 8
    pool = make_pools(**difference.get("pool", {}))[1]
    assert open_backend(**difference | {"pool": pool}).batch_exists(KEYS) == 0


@pytest.mark.parametrize(
    "change",
    [{"weight_version": "2"}, {"model_path": "/models/b"}, {"quantization": "fp8"}],
    ids=str,
)
def test_other_weights_under_the_same_name_miss(open_backend, change):
    backend = open_backend()
    store(backend)
    get_context().override("test", **change)
    assert backend.batch_exists(KEYS) == 0


def test_ranks_share_latents_but_not_states_or_drafts(open_backend):
    def rank(number):
        sidecars = {PoolName.MAMBA: make_state_pool(), PoolName.DRAFT: make_pools()[1]}
        pool = make_pools("mla")[1]
        return open_backend(pool, sidecars=sidecars, is_mla_model=True, tp_rank=number)

    first, second = rank(0), rank(1)
    store(first)
    assert second.batch_exists(KEYS) == 8
    for name in (PoolName.MAMBA, PoolName.DRAFT):
        store_sidecar(first, name, KEYS)
        assert first.batch_exists_v2(KEYS, [PoolTransfer(name)]).kv_hit_pages == 8
        assert second.batch_exists_v2(KEYS, [PoolTransfer(name)]).kv_hit_pages == 0


def test_a_hybrid_models_prefix_ends_at_its_last_state(start_engine):
    states = [make_state_pool(), make_state_pool()]
    first, second = (start_engine(sidecars={PoolName.MAMBA: each}) for each in states)
    slots = [each.alloc(1) for each in states]
    trailing = {"name": PoolName.MAMBA, "hit_policy": PoolHitPolicy.TRAILING_PAGES}
    state = fill(states[0], slots[0])
    checkpoint = PoolTransfer(host_indices=slots[0], keys=[first.keys(TOKENS)[9]], **trailing)
    pages = first.back_up(TOKENS, [checkpoint])
    wanted = PoolTransfer(host_indices=slots[1], keys=["any"], **trailing)
    assert second.prefetch(TOKENS, [wanted]) == pages[:10]
    assert page_bytes(states[1], slots[1]) == state


@pytest.mark.parametrize(
    ("policy", "ends", "own"),
    [
        (PoolHitPolicy.ALL_PAGES, [1, 2], 2),
        (PoolHitPolicy.TRAILING_PAGES, [1, 2, 5, 6], 6),
        (PoolHitPolicy.BLOCK_GROUPS, [1, 2, 3, 4, 5, 6, 7], 6),
    ],
)
def test_each_hit_policy_finds_its_prefixes(open_backend, policy, ends, own):
    backend = open_backend(sidecars={PoolName.SWA: make_pools()[1]})
    store(backend, KEYS[:7])
    for keys in (KEYS[:2], KEYS[3:6], KEYS[7:]):
        store_sidecar(backend, PoolName.SWA, keys)
    wanted = PoolTransfer(PoolName.SWA, keys=["a", "b"], hit_policy=policy, block_pages=2)
    found = backend.batch_exists_v2(KEYS, [wanted])
    assert (found.kv_hit_pages, found.restorable_prefix_pages) == (ends[-1], ends)
    assert found.extra_pool_hit_pages == {"kv": 7, "swa": own}


def test_a_pool_without_bytes_still_marks_its_pages(open_backend):
    backend = open_backend(LogicalHostPool(64, 4))
    store(backend, KEYS[:5])
    assert backend.batch_get_v1(KEYS, torch.arange(32)) == [True] * 5 + [False] * 3


def test_a_dead_node_is_a_miss_until_it_returns(start_engine, start_node, node, caplog):
    engine = start_engine()
    assert len(engine.back_up(TOKENS)) == 16
    assert engine.prefetch(TOKENS, after_lookup=node.kill) == []
    assert (engine.prefetch(TOKENS), engine.back_up(TOKENS)) == ([], [])
    start_node(memory="32MiB", listen=node.address)
    pages = []
    wait_until(lambda: pages.extend(engine.back_up(TOKENS)) or pages)
    assert engine.prefetch(TOKENS) == pages
    assert not [each for each in caplog.records if each.exc_info]
    assert "counts as a miss" in caplog.text and "works again" in caplog.text


def test_a_hung_node_is_a_miss_until_it_wakes(start_engine, node):
    engine = start_engine({"timeout": 0.3})
    pages = engine.back_up(TOKENS)
    assert engine.prefetch(TOKENS, after_lookup=node.freeze) == []
    assert engine.prefetch(TOKENS) == []
    node.thaw()
    wait_until(lambda: engine.prefetch(TOKENS) == pages)


def test_an_engine_may_start_before_its_node(start_engine, start_node):
    address = f"127.0.0.1:{free_port()}"
    engine = start_engine({"node": address})
    assert engine.back_up(TOKENS) == []
    start_node(memory="32MiB", listen=address)
    wait_until(lambda: len(engine.back_up(TOKENS)) == 16)


def test_a_full_node_reports_only_what_it_took(open_backend, start_node):
    backend = open_backend(options={"node": start_node(memory="64KiB").address})
    keys = [str(number) for number in range(100)]
    taken = backend.batch_set_v1(keys, torch.arange(400))
    assert 0 < sum(taken) == backend.batch_exists(keys) < 100


def test_clear_purges_only_its_own_tenant(start_engine):
    mine, theirs = start_engine({"salt": "--mine"}), start_engine({"salt": "theirs"})
    mine.back_up(TOKENS)
    pages = theirs.back_up(TOKENS)
    assert mine.controller.clear_storage_backend()
    assert (mine.prefetch(TOKENS), theirs.prefetch(TOKENS)) == ([], pages)


def test_clear_says_when_it_has_failed(open_backend, node):
    backend = open_backend()
    node.kill()
    with pytest.raises(towpath.Error, match="purge failed"):
        backend.clear()


@pytest.mark.parametrize("options", [{"node": 7}, {"node": None}, {"timeout": "soon"}], ids=str)
def test_bad_options_stop_the_start(open_backend, options):
    with pytest.raises(towpath.InvalidArgument, match=next(iter(options))):
        open_backend(options=options)


@pytest.mark.parametrize("indices", [range(3), range(-4, 0), range(10**6, 10**6 + 4)], ids=str)
def test_indices_that_name_no_page_are_refused(open_backend, indices):
    with pytest.raises(towpath.InvalidArgument, match="slots"):
        open_backend().batch_get_v1(KEYS[:1], torch.tensor(indices))
