"""Other weights under one name, and what the adapters say when they go without the cache."""

import sys
import threading
from types import ModuleType

import pytest
import torch
import towpath
from l2_adapters import Adapter, keys_of, layout_of, objects_of
from lmcache_engine import CHUNK, Engine
from thread_limit import limit_threads

TOKENS = list(range(4 * CHUNK))


@pytest.fixture
def node(start_node):
    return start_node(memory="32MiB")


@pytest.fixture
def weights(tmp_path):
    (tmp_path / "model").mkdir()
    (file := tmp_path / "model/model.safetensors").write_bytes(b"weights")
    return file


@pytest.mark.parametrize(("revision", "hits"), [(None, 0), ("v1", len(TOKENS))])
def test_the_plugin_knows_a_folder_by_its_files_or_its_revision(node, weights, revision, hits):
    options = {"towpath.node": node.address, "towpath.revision": revision}
    named = {"model_name": str(weights.parent)}
    with Engine(options, named) as first, Engine(options, named) as second:
        first.store(TOKENS)
        assert second.real.lookup(TOKENS) == len(TOKENS)
    weights.write_bytes(b"trained")
    with Engine(options, named) as restarted:
        assert restarted.real.lookup(TOKENS) == hits


def test_the_server_stops_using_a_folder_whose_files_change(node, weights, caplog):
    keys = keys_of(0, model_name=str(weights.parent))
    with Adapter(node=node.address) as first, Adapter(node=node.address) as second:
        first.store(keys)
        assert second.look_up(keys) == [1] * 4
        weights.write_bytes(b"trained anew")
        assert second.look_up(keys) == [0] * 4
        assert not second.try_store(keys, objects_of(4)).is_successful()
        assert second.real.report_status()["bypasses"] == {"updated_weights": 2}
    assert caplog.text.count("have changed") == 1
    with Adapter(node=node.address) as restarted:
        assert restarted.look_up(keys) == [0] * 4
        restarted.store(keys)


def test_the_server_knows_a_name_on_the_hub_by_its_commit(node, tmp_path, monkeypatch, caplog):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    repository, keys = tmp_path / "models--org--model", keys_of(0, model_name="org/model")

    def download(commit):
        for file, text in [(f"snapshots/{commit}/config.json", "{}"), ("refs/main", commit)]:
            (repository / file).parent.mkdir(parents=True, exist_ok=True)
            (repository / file).write_text(text)

    download("a" * 40)
    with Adapter(node=node.address) as first:
        first.store(keys)
        download("b" * 40)
        assert first.look_up(keys) == [0] * 4
        assert first.real.report_status()["bypasses"] == {"updated_weights": 1}
    for commit, hit in [("b" * 40, 0), ("a" * 40, 1)]:
        download(commit)
        with Adapter(node=node.address) as restarted:
            assert restarted.look_up(keys) == [hit] * 4
    assert "only the name" not in caplog.text


@pytest.mark.parametrize(("revision", "hits"), [(None, 0), ("v1", len(TOKENS))])
def test_under_sglang_the_plugin_needs_a_revision(node, monkeypatch, caplog, revision, hits):
    monkeypatch.setitem(sys.modules, "sglang", ModuleType("sglang"))
    options = {"towpath.node": node.address, "towpath.revision": revision}
    with Engine(options) as first, Engine(options) as second:
        first.store(TOKENS)
        assert second.real.lookup(TOKENS) == hits
    assert ("under SGLang" in caplog.text) == (hits == 0)


@pytest.mark.parametrize(
    "name", ["/mnt/no-model", "./final", "~/final", "final/", "runs/7/final", "s3://models/final"]
)
def test_the_server_bypasses_a_path_that_it_cannot_see_unless_it_has_a_revision(node, caplog, name):
    keys = keys_of(0, model_name=name)
    with Adapter(node=node.address) as adapter:
        assert not adapter.try_store(keys, objects_of(4)).is_successful()
        assert adapter.look_up(keys) == [0] * 4
        assert adapter.real.report_status()["bypasses"] == {"unknown_weights": 2}
        adapter.store(keys_of(0))
    assert caplog.text.count(f"has no model at {name!r}") == 1
    with Adapter(node=node.address, revision="v1") as named:
        stored = named.store(keys)
        assert named.load(keys) == stored


def test_the_server_bypasses_an_empty_mount_point(node, tmp_path):
    (tmp_path / "model").mkdir()
    keys = keys_of(0, model_name=str(tmp_path / "model"))
    with Adapter(node=node.address) as adapter:
        assert not adapter.try_store(keys, objects_of(4)).is_successful()


def test_a_bare_name_asks_once_for_a_revision(node, caplog):
    with Adapter(node=node.address, revision="v1") as named:
        named.store(keys_of(0))
    assert "revision" not in caplog.text
    with Adapter(node=node.address) as unnamed:
        unnamed.store(keys_of(0))
        unnamed.store(keys_of(1))
    assert caplog.text.count('Give Towpath a "revision"') == 1


def test_a_removal_that_does_not_happen_is_reported(node, caplog):
    with Adapter(node=node.address) as adapter:
        adapter.real.delete(keys_of(0))
        assert adapter.real.report_status()["bypasses"] == {"not_removed": 1}
    with Engine({"towpath.node": node.address}) as engine:
        engine.store(TOKENS)
        key = engine.keys(TOKENS)[0]
        assert not engine.plugin.remove(key) and not engine.plugin.unpin(key)
    assert caplog.text.count("use towpath purge") == 2 and "1 for not_removed" in caplog.text


def test_nixl_parameters_that_do_nothing_are_named(tmp_path, caplog):
    extra = {"nixl_backend": "POSIX", "nixl_path": str(tmp_path), "nixl_pool_size": 8}
    extra["nixl_backend_params"] = {"use_uring": "true"}
    with Engine(extra | {"towpath.settings": {"memory": "8MiB"}}, nixl_buffer_device="cpu"):
        assert "ignores these nixl_backend_params: use_uring" in caplog.text


@pytest.mark.parametrize("dtype", ["float8_e4m3fnuz", "float8_e8m0fnu", "float4_e2m1fn_x2"])
def test_objects_of_narrow_dtypes_come_back_and_are_kept_apart(node, dtype):
    layout, other = (
        layout_of([2, 4, 16, 64], kind) for kind in (getattr(torch, dtype), torch.int8)
    )
    with Adapter(node=node.address) as first, Adapter(node=node.address) as second:
        stored = first.store(keys_of(0), layout)
        assert second.look_up(keys_of(0), {0: other}) == [0] * 4
        assert second.lock(keys_of(0), {0: layout}) == [1] * 4
        assert second.load(keys_of(0), layout) == stored


@pytest.mark.parametrize("spare", [0, 5, 8, 23])
def test_an_adapter_that_lacks_threads_says_so_and_leaves_none(node, monkeypatch, spare):
    before = limit_threads(monkeypatch, spare)
    with pytest.raises(towpath.Error, match="cannot start the thread"):
        Adapter(node=node.address)
    assert set(threading.enumerate()) <= before
