"""What goes into a key, on vLLM's real configuration objects."""

import dataclasses
import json
import threading
from types import SimpleNamespace

import pytest
import torch
import transformers
import vllm
import vllm_engines  # noqa: F401
from processes import wait_until
from towpath._block_bypasses import Bypass
from towpath._weight_sums import top_bit_sums, weight_sums
from towpath.vllm import _departures, _keys
from towpath.vllm._identity import computation, digest
from towpath.vllm._link import Link
from towpath.vllm._settings import Settings, starting_revision
from towpath.vllm._stats import Recorder
from towpath.vllm._under_lmcache import lmcache_scope
from vllm.config import CacheConfig, MultiModalConfig
from vllm.multimodal.inputs import MultiModalFeatureSpec, MultiModalKwargsItem, PlaceholderRange
from vllm_models import SMALL


@pytest.fixture
def model(tmp_path):
    config = transformers.LlamaConfig(architectures=["LlamaForCausalLM"], **SMALL)
    config.save_pretrained(tmp_path / "model")
    return tmp_path / "model"


def configure(model, **flags):
    return vllm.EngineArgs(str(model), skip_tokenizer_init=True, **flags).create_engine_config()


def is_the_first_releases(config):
    released = digest("name", vllm.__version__, "format", *computation(config))
    return _keys.engine_identity(config, "name", "format") == released


@pytest.mark.parametrize(
    "flags",
    [
        {},
        {"seed": 7, "enforce_eager": True, "max_logprobs": 3, "trust_remote_code": True},
        {"max_model_len": 64, "block_size": 32, "enable_prefix_caching": False},
        {"enable_lora": True, "max_loras": 4, "max_lora_rank": 8, "enable_prompt_embeds": True},
        {"load_format": "safetensors", "download_dir": "/models", "served_model_name": "other"},
        {"gdn_prefill_backend": "triton", "kv_cache_memory_bytes": 1 << 20},
        {"hf_overrides": {"rms_norm_eps": 0.1}, "dtype": "float16", "generation_config": "vllm"},
        {"speculative_config": {"method": "ngram", "num_speculative_tokens": 2}},
    ],
    ids=str,
)
def test_settings_that_the_first_release_covered_keep_its_keys(model, flags):
    config = configure(model, **flags)
    assert is_the_first_releases(config)
    assert not _departures.departures_in(config, "lora_config")
    assert _departures.draft_version(config) is None


@pytest.mark.parametrize(
    "flags",
    [
        {"model_class_overrides": {"Other": "vllm.model_executor.models.qwen2:Qwen2ForCausalLM"}},
        {"code_revision": "v2"},
        {"ignore_patterns": ["*.safetensors"]},
        {"additional_config": {"plugin": {"approximate": True}}},
        {"attention_config": {"use_prefill_query_quantization": True}},
        {"attention_config": {"indexer_kv_dtype": "fp8"}},
    ],
    ids=str,
)
def test_other_settings_change_the_key(model, flags):
    assert not is_the_first_releases(configure(model, **flags))


def test_a_setting_of_a_later_vllm_changes_the_key_unless_it_has_its_default(model):
    later = dataclasses.make_dataclass(
        "Later", [("drops_tokens", bool, False)], bases=(CacheConfig,)
    )
    config = configure(model)
    for value in (False, True):
        config.cache_config = later(drops_tokens=value)
        assert is_the_first_releases(config) != value


def test_variables_and_the_gpus_fp8_change_the_key(model, monkeypatch):
    config = configure(model)
    with monkeypatch.context() as patch:
        patch.setenv("VLLM_MOE_ROUTING_SIMULATION_STRATEGY", "uniform_random")
        assert not is_the_first_releases(config)
    config.cache_config.cache_dtype = "fp8"
    assert is_the_first_releases(config)
    monkeypatch.setattr(type(vllm.platforms.current_platform), "is_fp8_fnuz", lambda _: True)
    assert not is_the_first_releases(config)


def test_llama_4s_tuning_follows_from_its_length_and_generation_settings(tmp_path):
    sizes = SMALL | {"max_position_embeddings": 65536, "attention_chunk_size": 64}
    transformers.Llama4TextConfig(architectures=["Llama4ForCausalLM"], **sizes).save_pretrained(
        tmp_path
    )
    assert is_the_first_releases(configure(tmp_path))
    assert not is_the_first_releases(configure(tmp_path, max_model_len=4096))
    untuned = {"attn_temperature_tuning": False}
    assert not is_the_first_releases(configure(tmp_path, override_generation_config=untuned))


def test_dummy_weights_do_not_pass_for_the_named_ones(model):
    real, dummy = (configure(model, load_format=each) for each in ("auto", "dummy"))
    named = Settings("m", revision="v1")
    assert starting_revision(real, named) == "v1" != starting_revision(dummy, named)


def test_a_drafts_files_and_settings_count(model, tmp_path):
    config = configure(model, speculative_config={"method": "ngram", "num_speculative_tokens": 2})
    transformers.AutoConfig.from_pretrained(model).save_pretrained(draft := tmp_path / "draft")
    config.speculative_config.draft_model_config = configure(draft).model_config
    before = _departures.draft_version(config)
    (draft / "model.safetensors").write_bytes(b"trained")
    assert None is not before != _departures.draft_version(config)
    config.speculative_config.quantization = "fp8"
    assert not is_the_first_releases(config)


def test_a_processors_files_and_settings_count_only_for_media(model):
    config = configure(model)
    config.model_config.multimodal_config = MultiModalConfig()
    assert _keys.media_identity(config, is_named=True) == ""
    seen = set()
    for mean in (0.5, 0.4):
        (model / "preprocessor_config.json").write_text(json.dumps({"image_mean": mean}))
        seen.add(_keys.media_identity(config, is_named=False))
    config.model_config.multimodal_config.video_pruning_method = "vidcom2"
    seen.add(_keys.media_identity(config, is_named=True))
    assert len(seen - {""}) == 3 and is_the_first_releases(config)


def test_media_that_a_client_has_named_go_by_their_content(model):
    config = configure(model)

    def names(identifier, size):
        data = size and MultiModalKwargsItem.dummy(size)
        if data:
            data["dummy"].data.zero_()
        item = MultiModalFeatureSpec(data, "image", identifier, PlaceholderRange(0, 4))
        return _keys.media_names(config, SimpleNamespace(mm_features=[item]))

    assert names("a" * 64, None) == ["a" * 64]
    assert names("photo", 8) == names("other", 8) != names("photo", 9)
    assert names("photo", None) is None


def test_a_negated_channel_shows_only_in_the_top_bits():
    weights = torch.randn(128, 128, generator=torch.Generator().manual_seed(0))
    negated = weights.clone()
    negated[:, 1] *= -1
    assert list(weight_sums(weights)) == list(weight_sums(negated))
    assert top_bit_sums(weights) != top_bit_sums(negated)


@pytest.mark.parametrize("dtype", ["float8_e4m3fnuz", "float8_e8m0fnu", "float4_e2m1fn_x2"])
def test_weights_of_narrow_dtypes_are_summed_as_their_bytes(dtype):
    raw = torch.randint(256, (100, 100), dtype=torch.uint8)
    narrow = raw.view(getattr(torch, dtype))
    assert [*weight_sums(narrow), top_bit_sums(narrow)] == [*weight_sums(raw), top_bit_sums(raw)]


def test_under_lmcache_keys_cover_what_the_path_leaves_out(model):
    def scope(has_revision=True, **flags):
        return str(lmcache_scope(configure(model, **flags), has_revision, print))

    assert scope() == scope(seed=3, max_model_len=64) == "[]"
    seen = {scope(), scope(False), scope(load_format="dummy")}
    seen |= {scope(hf_overrides={"rms_norm_eps": eps}) for eps in (0.1, 0.2)}
    (model / "pytorch_model.bin").write_bytes(b"trained")
    assert len(seen | {scope(False)}) == 6
    for flag in ("enable_lora", "enable_prompt_embeds"):
        with pytest.raises(Bypass, match=flag.replace("_", "-")):
            scope(**{flag: True})


def test_a_link_outlasts_a_lack_of_threads_and_of_memory(monkeypatch):
    failures = [MemoryError()]

    def connect():
        if failures:
            raise failures.pop()
        return SimpleNamespace(ping=bool, connection=lambda: None, close=lambda: None)

    def refuse(_):
        raise RuntimeError("can't start new thread")

    link = Link(connect, 1.0, stats := Recorder("test"))
    with monkeypatch.context() as patch:
        patch.setattr(threading.Thread, "start", refuse)
        link.open_in_background()
        assert link.client is None and not link.is_opening
    wait_until(lambda: link.client)
    link.close()
    assert stats.take(True).data["counts"] == {"outages:": 1}
