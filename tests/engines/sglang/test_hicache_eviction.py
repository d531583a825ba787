"""The order in which a full node gives up a conversation that SGLang stored turn by turn."""

import functools
from array import array

import pytest
import torch
from hicache_engine import KEYS, make_pools, make_state_pool, store, store_sidecar
from hicache_tree import PAGE_SIZE, Tree
from sglang.srt.mem_cache.hicache_storage import PoolHitPolicy, PoolName, PoolTransfer
from sglang.srt.mem_cache.pool_host.mha import MHATokenToKVPoolHost

TURNS, TURN_PAGES = 4, 2
PAGES = TURNS * TURN_PAGES


@pytest.fixture(params=["learned", "lru"])
def node(start_node, request):
    """It has room for about 20 pages."""
    return start_node("--policy", request.param, memory="64KiB")


@pytest.fixture
def start_tree(cleanup, monkeypatch, node):
    # Pinning the host pool needs a GPU.
    unpinned = functools.partialmethod(MHATokenToKVPoolHost.__init__, pin_memory=False)
    monkeypatch.setattr(MHATokenToKVPoolHost, "__init__", unpinned)
    return lambda options, **how: cleanup.enter_context(
        Tree({"node": node.address} | options, **how)
    )


def conversation(turns):
    return array("q", range(turns * TURN_PAGES * PAGE_SIZE))


def under_pressure(backend, present):
    """Each new answer of `present`, while unrelated pages push out all that it asks about."""
    history = [present()]
    for number in range(100):
        store(backend, [f"unrelated {number}"])
        if (now := present()) != history[-1]:
            history.append(now)
        if not any(now):
            break
    return history


def shrinking_from_the_end(count):
    return [[at < left for at in range(count)] for left in range(count, -1, -1)]


@pytest.mark.parametrize("attach_later", [False, True])
@pytest.mark.parametrize("options", [{}, {"interface_v1": 1}], ids=str)
def test_by_default_a_conversation_is_evicted_from_its_end(
    start_tree, caplog, options, attach_later
):
    tree = start_tree(options, attach_later=attach_later)
    keys = [key for turn in range(TURNS) for key in tree.extend(conversation(turn + 1))]
    assert "prefix keys" not in caplog.text
    backend = tree.controller.storage_backend
    history = under_pressure(backend, lambda: [backend.exists(key) for key in keys])
    assert history == shrinking_from_the_end(PAGES)


def test_another_backend_keeps_sglangs_default(start_tree, tmp_path, monkeypatch):
    monkeypatch.setenv("SGLANG_HICACHE_FILE_BACKEND_STORAGE_DIR", str(tmp_path))
    cache = start_tree({}).cache
    assert cache.hicache_storage_pass_prefix_keys
    assert cache.detach_storage_backend()[0]
    assert cache.attach_storage_backend("file", None, "org/model")[0]
    assert not cache.hicache_storage_pass_prefix_keys


def test_pages_without_prefix_keys_are_stored_with_one_warning(open_backend, caplog):
    backend = open_backend()
    store(backend, KEYS[:4])
    store(backend, KEYS[4:])
    assert backend.batch_exists(KEYS) == 8
    assert caplog.text.count("without their prefix keys") == 1


def sidecar_presence(backend, name, keys):
    """By the node's index alone, since a load would count as a use."""
    return backend._pools[name].blocks.lookup_each(keys)


@pytest.mark.parametrize("name", [PoolName.DRAFT, PoolName.SWA])
def test_a_further_pool_is_evicted_from_its_end_too(start_engine, name):
    pool = make_pools()[1]
    engine = start_engine(sidecars={name: pool})
    keys = engine.keys(conversation(TURNS))
    for turn in range(TURNS):
        first = turn * TURN_PAGES
        slots = pool.alloc(TURN_PAGES * PAGE_SIZE)
        beside = PoolTransfer(name, slots, keys=keys[first : first + TURN_PAGES])
        assert len(engine.back_up(conversation(turn + 1), [beside], first)) == TURN_PAGES
    history = under_pressure(engine.backend, lambda: sidecar_presence(engine.backend, name, keys))
    assert history == shrinking_from_the_end(PAGES)


def test_an_old_state_is_not_kept_for_the_sake_of_a_newer_one(start_engine):
    states = make_state_pool()
    engine = start_engine(sidecars={PoolName.MAMBA: states})
    keys = engine.keys(conversation(1))
    for page, key in enumerate(keys):
        state = PoolTransfer(PoolName.MAMBA, states.alloc(1), keys=[key])
        assert engine.back_up(conversation(1)[: (page + 1) * PAGE_SIZE], [state], page)

    def present():
        held = sidecar_presence(engine.backend, PoolName.MAMBA, keys)
        return held + [engine.backend.exists(key) for key in keys]

    history = under_pressure(engine.backend, present)
    assert history[:2] == [[True] * 4, [False, True, True, True]]
    # Each state was stored before its KV, and so goes before it.
    assert all(each[2 + page] for each in history for page in range(2) if each[page])


def test_a_state_without_its_kv_is_no_hit(open_backend):
    backend = open_backend(sidecars={PoolName.MAMBA: make_state_pool()})
    store(backend, KEYS[:4])
    for key in (KEYS[1], KEYS[5]):
        store_sidecar(backend, PoolName.MAMBA, [key])
    wanted = PoolTransfer(PoolName.MAMBA, torch.arange(1), hit_policy=PoolHitPolicy.TRAILING_PAGES)
    assert backend.batch_exists_v2(KEYS, [wanted]).restorable_prefix_pages == [2]
