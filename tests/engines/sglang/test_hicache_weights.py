"""Other weights and settings under one name, through SGLang's real configuration and updater."""

import functools
import os
import time
from array import array
from types import SimpleNamespace

import pytest
import torch
from hicache_engine import KEYS, make_pools, store
from hicache_tree import Tree
from safetensors.torch import save_file
from sglang.srt.lora.lora_registry import LoRARef
from sglang.srt.mem_cache.pool_host.mha import MHATokenToKVPoolHost
from sglang.srt.model_executor.model_runner_components.weight_updater import WeightUpdater
from sglang.srt.runtime_context import get_context, get_model
from towpath.sglang._updates import updates
from transformers import PretrainedConfig


def configure(**settings):
    get_context().override("test", **settings)


def stored(backend):
    return sum(backend.batch_set_v1(KEYS, torch.arange(32)))


@pytest.fixture
def folder(tmp_path):
    (made := tmp_path / "model").mkdir()
    (made / "config.json").write_text("{}")
    (made / "model.safetensors").write_bytes(b"weights")
    return made


@pytest.mark.parametrize(
    "change",
    [
        {"load_format": "dummy"},
        {"model_impl": "transformers"},
        {"is_embedding": True},
        {"inkling2_loop_num_passes": 3},
        {"modelopt_quant": "fp8"},
        {"indexer_kv_cache_dtype": "fp4"},
        {"kv_cache_dtype": "nvfp4"},
        {"kv_cache_dtype": "fp8_e4m3", "dtype": "float16"},
        {"mm_process_config": {"image": {"max_pixels": 4096}}},
        {"lora_target_modules": {"q_proj"}},
        {"enable_int8_mamba_checkpoint": True},
        {"kt_max_deferred_experts_per_token": 2},
        {"dllm_algorithm": "LowConfidence"},
    ],
    ids=str,
)
def test_a_setting_that_changes_the_output_misses(open_backend, change):
    store(open_backend())
    configure(**change)
    assert open_backend().batch_exists(KEYS) == 0


def test_settings_that_change_no_output_keep_the_keys(open_backend):
    store(open_backend())
    configure(context_length=4096, attention_backend="triton", trust_remote_code=True)
    configure(load_format="safetensors", dtype="bfloat16", fp8_gemm_runner_backend="triton")
    configure(enable_lora=False, lora_paths=[], mm_process_config={}, disable_cuda_graph=True)
    assert open_backend().batch_exists(KEYS) == 8


@pytest.mark.parametrize(
    "naming",
    [
        lambda path: {"model_path": path},
        lambda path: {"speculative_algorithm": "EAGLE", "speculative_draft_model_path": path},
        lambda path: {"lora_paths": [LoRARef("id", "name", path)]},
        lambda path: {"quantization_param_path": f"{path}/config.json"},
    ],
    ids=["model", "draft", "adapter", "scales"],
)
def test_new_files_under_the_same_path_miss(open_backend, folder, naming):
    configure(**naming(str(folder)))
    store(first := open_backend())
    assert open_backend().batch_exists(KEYS) == 8
    (folder / "config.json").write_text("[]")
    assert (first.batch_exists(KEYS), open_backend().batch_exists(KEYS)) == (8, 0)


def test_a_revision_stands_for_the_files(open_backend, folder):
    configure(model_path=str(folder))
    store(open_backend(options={"revision": "v1"}))
    (folder / "model.safetensors").write_bytes(b"a copy")
    assert open_backend(options={"revision": "v1"}).batch_exists(KEYS) == 8


@pytest.mark.parametrize("file", ["config.json", "params.json", "adapter_config.json"])
def test_a_branch_of_the_hub_is_known_by_its_commit(open_backend, tmp_path, file):
    configure(model_path="org/model", download_dir=str(tmp_path))
    repository, hits = tmp_path / "models--org--model", []
    (repository / "refs").mkdir(parents=True)
    for commit in ("a" * 40, "b" * 40, "a" * 40):
        (repository / "snapshots" / commit).mkdir(parents=True, exist_ok=True)
        (repository / "snapshots" / commit / file).write_text("{}")
        (repository / "refs/main").write_text(commit)
        hits.append((backend := open_backend()).batch_exists(KEYS))
        store(backend)
    assert hits == [0, 0, 8]


@pytest.mark.parametrize(
    "source", [{"load_format": "remote_instance"}, {"model_path": "s3://bucket/model"}], ids=str
)
def test_weights_from_elsewhere_need_a_revision(open_backend, caplog, source):
    configure(**source)
    backend = open_backend()
    assert stored(backend) == backend.batch_exists(KEYS) == 0
    backend.close()
    assert caplog.text.count('Give Towpath a "revision"') == 1
    assert "2 for unknown_weights" in caplog.text
    assert stored(open_backend(options={"revision": "v1"})) == 8


def test_files_written_after_the_scheduler_started_are_not_trusted(open_backend, folder, caplog):
    def attach(self):
        return open_backend()

    configure(model_path=str(folder))
    assert stored(attach(SimpleNamespace(tp_worker=None))) == 0
    assert "was written after SGLang started" in caplog.text
    for file in folder.iterdir():
        os.utime(file, (time.time() - 86400,) * 2)
    assert stored(attach(SimpleNamespace(tp_worker=None))) == 8


def test_a_scheduler_whose_model_cannot_be_found_needs_a_revision(open_backend, caplog):
    def attach(self, **arguments):
        return open_backend(**arguments)

    configure(model_path="org/not-in-the-cache", lora_paths=[LoRARef("id", "name", "org/lora")])
    assert stored(attach(SimpleNamespace(tp_worker=None))) == 0
    assert "neither the files nor the commit" in caplog.text
    assert stored(attach(SimpleNamespace(tp_worker=None), options={"revision": "v1"})) == 8


class Model(torch.nn.Linear):
    def load_weights(self, weights):
        for name, tensor in weights:
            self.get_parameter(name).data.copy_(tensor)


@pytest.fixture
def updater():
    model = Model(2, 2, bias=False)
    return WeightUpdater(
        tp_rank=0,
        device="cpu",
        gpu_id=0,
        model_config=SimpleNamespace(
            model_path=get_model().model_path,
            dtype=torch.float32,
            revision=None,
            quantization=None,
            hf_config=PretrainedConfig(architectures=["Linear"]),
        ),
        custom_weight_loaders={},
        get_model=lambda: model,
        update_model_fields=lambda _, model_path, **__: configure(model_path=model_path),
        recapture_cuda_graph=None,
        get_model_runner=None,
    )


def push(updater, version=None):
    """As SGLang's scheduler does it, with the version set after each bucket."""
    updater.begin_weight_update()
    for _ in range(2):
        assert updater.load_weights_from_distributed([("weight", torch.randn(2, 2))])[0]
        if version:
            configure(weight_version=version)
    assert updater.end_weight_update(run_post_load=False) is None


def test_pushed_weights_are_bypassed_until_they_have_a_new_version(open_backend, updater, caplog):
    store(backend := open_backend())
    for version, is_named in ((None, False), ("1", True), ("1", False), ("2", True)):
        push(updater, version)
        assert backend.batch_exists(KEYS) == open_backend().batch_exists(KEYS) == 0
        assert stored(backend) == 8 * is_named
    assert "Give each update a new weight_version" in caplog.text
    updater.begin_weight_update()
    configure(weight_version="3")
    assert stored(backend) == 0


@pytest.mark.parametrize("options", [{}, {"revision": "v1"}], ids=str)
def test_weights_reloaded_from_the_same_path_go_by_their_files(
    open_backend, updater, folder, options
):
    configure(model_path=str(folder))
    backend = open_backend(options=options)
    for value in (1.0, 2.0):
        store(backend)
        save_file({"weight": torch.full((2, 2), value)}, folder / "model.safetensors")
        outcome = updater.update_weights_from_disk(str(folder), "auto")
        assert outcome[0], outcome
        assert backend.batch_exists(KEYS) == 0
    store(backend)
    assert updates().reloaded and open_backend(options=options).batch_exists(KEYS) == 8


def test_pages_from_before_an_update_are_not_stored_after_it(node, updater, caplog, monkeypatch):
    # Pinning the host pool needs a GPU.
    unpinned = functools.partialmethod(MHATokenToKVPoolHost.__init__, pin_memory=False)
    monkeypatch.setattr(MHATokenToKVPoolHost, "__init__", unpinned)
    with Tree({"node": node.address}) as tree:
        backend = tree.controller.storage_backend
        push(updater, "1")
        tree.extend(array("q", range(16)))
        push(updater, "2")
        assert stored(backend) == 0 and "/flush_cache" in caplog.text
        tree.cache.reset()
        assert stored(backend) == 8


@pytest.mark.parametrize("dtype", [torch.float8_e4m3fnuz, torch.float8_e5m2], ids=str)
@pytest.mark.parametrize("in_place", [1, 0])
def test_pages_of_narrow_dtypes_come_back(start_engine, dtype, in_place):
    first, second = (start_engine({"interface_v1": in_place}, dtype=dtype) for _ in range(2))
    pages = first.back_up(array("q", range(64)))
    assert len(pages) == 16 and second.prefetch(array("q", range(64))) == pages


def test_an_option_that_does_nothing_is_named(open_backend, caplog):
    open_backend(make_pools()[1])
    assert "ignores" not in caplog.text
    open_backend(options={"slat": "tenant"}, should_split_heads=True)
    assert "ignores 'slat', 'tp_lcm_size'" in caplog.text


def test_clear_reaches_every_listed_node_or_says_which_not(open_backend, start_node, node, caplog):
    other = start_node(memory="32MiB")
    each = [open_backend(options={"node": one.address}) for one in (node, other)]
    for backend in each:
        store(backend)
    both = open_backend(options={"node": [node.address, other.address]})
    both.clear()
    assert [backend.batch_exists(KEYS) for backend in each] == [0, 0]
    other.kill()
    both.clear()
    assert f"The purge failed at {other.address}" in caplog.text
