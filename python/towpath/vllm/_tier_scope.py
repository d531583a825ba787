"""What shapes the bytes of vLLM's offloaded chunks, besides the tokens that its own keys cover."""

from typing import Any

import vllm
from vllm.config import VllmConfig
from vllm.platforms import current_platform

from towpath._block_bypasses import Bypass
from towpath._callers import callers_local, wrap_before
from towpath.vllm import _keys
from towpath.vllm._departures import departures, departures_in, weights_version
from towpath.vllm._identity import computation, digest
from towpath.vllm._stats import BYPASSES
from towpath.vllm._user_calls import watch_user_calls


class TierScope:
    """The tier lives in the scheduler's process, so it knows the model only by its files."""

    def __init__(self, config: Any, *, has_revision: bool) -> None:
        """`config` is the OffloadingConfig. A revision stands for the weights as loaded."""
        # vLLM tells a tier only the model's name, but the scheduler that makes it has the rest.
        self._engine = callers_local("vllm_config", lambda found: isinstance(found, VllmConfig))
        self._adapters: dict[object, str | None] = {}
        self._unknown: tuple[str, str] | None = None
        self._digest = ""
        try:
            self._digest = digest(_chunk_layout(config), self._model(config, has_revision))
        except Bypass as bypass:
            self._unknown = bypass.reason, bypass.why
        if core := watch_user_calls(self._on_user_call):
            wrap_before(core, "add_lora", self._on_add_lora)

    def of_engine(self) -> str:
        """Raises `Bypass` if the model is not known, or is no longer."""
        if self._unknown:
            raise Bypass(*self._unknown)
        return self._digest

    def of_request(self, request: Any) -> bytes:
        """What vLLM's keys for this request leave out. Usually that is nothing."""
        self.of_engine()
        if self._engine is None:
            return b""
        if request is None:
            raise Bypass("unknown_request", "the tier cannot see a request's adapter and media")
        media = _keys.media_names(self._engine, request)
        reason = "streamed_input" if request.resumable else None
        reason = "unnamed_media" if media is None else reason
        if reason:
            raise Bypass(reason, BYPASSES[reason])
        files = request.lora_request and self._files_of(request.lora_request)
        is_renamed = media != [each.identifier for each in request.mm_features]
        return digest(files, is_renamed and media).encode() if files or is_renamed else b""

    def _model(self, config: Any, has_revision: bool) -> list[Any]:
        engine = self._engine
        if engine is None:
            if has_revision:
                return []
            raise Bypass(
                "unknown_weights",
                f"the tier cannot see vLLM's configuration, and knows only the name "
                f'{config.model.name!r}. Give it a "revision" that changes with the weights, '
                "quantisation and RoPE settings.",
            )
        cache = engine.cache_config
        return [
            *computation(engine),
            departures(engine) | departures_in(engine.model_config, "multimodal_config"),
            [engine.attention_config.backend, engine.attention_config.backend_per_kind],
            [current_platform.device_type, engine.use_v2_model_runner],
            [cache.mamba_cache_dtype, cache.mamba_ssm_cache_dtype],
            cache.kv_cache_dtype_skip_layers,
            weights_version(engine, has_revision=has_revision),
        ]

    def _on_user_call(self, method: str) -> None:
        self._unknown = self._unknown or (
            "updated_weights",
            f"vLLM's workers ran {method}, which may have changed the model, and a tier cannot see "
            "how. Restart the engine, or use TowpathConnector, which follows such updates.",
        )

    def _on_add_lora(self, lora_request: Any) -> None:
        if self._engine is not None:
            self._note_adapter(lora_request)

    def _note_adapter(self, lora: Any) -> str | None:
        """What an adapter's files once held may live on in the workers and in vLLM's own cache."""
        files = _keys.adapter_digest(self._engine, lora)
        for name in _names_of(lora):
            if self._adapters.setdefault(name, files) != files:
                self._adapters[name] = None
        return files

    def _files_of(self, lora: Any) -> str:
        if (files := self._note_adapter(lora)) is None:
            raise Bypass("unreadable_adapter", BYPASSES["unreadable_adapter"])
        if any(self._adapters[name] is None for name in _names_of(lora)):
            raise Bypass(
                "changed_adapter",
                f"the files of the LoRA adapter {lora.lora_name!r} have changed since it was "
                "first used. Load it under a new name and id, or restart the engine.",
            )
        return files


def _names_of(lora: Any) -> list[object]:
    """The workers' name for an adapter, and the prefix cache's."""
    return [lora.lora_int_id, (lora.lora_name, lora.lora_path)]


def _chunk_layout(config: Any) -> list[Any]:
    # A chunk has every rank's part, so the rank and the data-parallel replica are left out.
    parallel = config.parallel
    return [
        vllm.__version__,
        [config.model.dtype, config.worker_kv_bytes_per_block],
        [config.cache.tokens_per_hash, config.cache.blocks_per_chunk],
        [[group.group_id, group.tokens_per_block, group.layer_names] for group in config.groups],
        [parallel.world_size, parallel.tp_size, parallel.pp_size],
        [parallel.pcp_size, parallel.dcp_size],
        [config.replicated_layout, config.canonical_layout, config.kv_cache_layout],
    ]
