"""The parts of vLLM that the connector needs, and how it reaches those that have no hook."""

import importlib
from collections.abc import Callable, Iterable
from typing import Any

import vllm

from towpath._callers import wrap_before
from towpath._errors import Unsupported

TESTED_VERSION = "0.32"

_CONNECTORS = "distributed.kv_transfer.kv_connector"
# For each module, its names, and the members of each.
_NEEDED = {
    f"{_CONNECTORS}.factory": {"KVConnectorFactory": "get_connector_class_by_name"},
    f"{_CONNECTORS}.v1.base": {
        "KVConnectorBase_V1": "bind_kv_cache_manager build_connector_worker_meta "
        "get_transfer_results handle_preemptions on_new_request",
        "KVConnectorTransferResults": "failed_recving",
        "SupportsHMA": "request_finished_all_groups",
    },
    f"{_CONNECTORS}.v1.metrics": {"KVConnectorPromMetrics": "", "KVConnectorStats": ""},
    f"{_CONNECTORS}.v1.multi_connector": {
        "MultiConnector": "_vllm_config",
        "MultiKVConnectorMetadata": "metadata",
    },
    "config": {"VllmConfig": "num_prefill_lookahead_tokens"},
    "config.speculative": {"SpeculativeConfig": "use_eagle_block_drop"},
    "distributed.kv_events": {
        "AllBlocksCleared": "",
        "BlockRemoved": "group_idx medium",
        "BlockStored": "extra_keys group_idx kv_cache_spec_kind kv_cache_spec_sliding_window",
        "KVEventBatch": "",
        "MEDIUM_CPU": "",
        "MEDIUM_STORAGE": "",
    },
    "tokenizers": {"cached_tokenizer_from_config": ""},
    "v1.core.block_pool": {"BlockPool": "cached_block_hash_to_block hash_block_size"},
    "v1.core.kv_cache_manager": {
        "KVCacheManager": "block_pool get_block_ids get_computed_blocks kv_cache_config "
        "kv_cache_event_metadata"
    },
    "v1.core.kv_cache_utils": {
        "generate_block_hash_extra_keys": "",
        "maybe_convert_block_hash": "",
        "resolve_block_hashes": "",
        "to_event_extra_keys": "",
    },
    "v1.core.sched.interface": {"SchedulerInterface": ""},
    "v1.core.sched.output": {
        "KVConnectorBlockState": "boundary_state_offloads",
        "SchedulerOutput": "kv_cache_block_copies kv_connector_block_state new_block_ids_to_zero "
        "preempted_req_ids",
    },
    "v1.engine.core": {"EngineCore": "collective_rpc"},
    "v1.kv_cache_interface": {
        "AttentionSpec": "kv_quant_mode max_tp_shards num_head_slots tokens_per_state",
        "ChunkedLocalAttentionSpec": "attention_chunk_size",
        "FullAttentionSpec": "",
        "KVCacheConfig": "prefix_cache_retention_interval",
        "KVCacheGroupSpec": "enable_kv_transfer",
        "MLAAttentionSpec": "",
        "MambaSpec": "dtypes mamba_cache_mode mamba_type shapes",
        "SlidingWindowSpec": "extra_retained_tokens sliding_window",
    },
    "v1.metrics.cache_hit_source": {"CacheHitSource": ""},
    "v1.request": {
        "Request": "block_hashes cache_salt lora_request mm_features num_preemptions "
        "prompt_embeds prompt_is_token_ids resumable shared_prefix_boundary "
        "skip_reading_prefix_cache",
        "RequestStatus": "FINISHED_ABORTED FINISHED_LENGTH_CAPPED FINISHED_STOPPED",
    },
    "v1.worker.worker_base": {"WorkerBase": "get_model"},
}


def _refuse(missing: list[str], user: str = "TowpathConnector") -> None:
    if missing:
        raise Unsupported(
            f"{user} needs {', '.join(missing)}, which vLLM {vllm.__version__} does not "
            f"have; it is tested with vLLM {TESTED_VERSION}"
        )


def _has_member(owner: type, name: str) -> bool:
    """There is no instance yet, so an attribute counts if a constructor names it."""
    constructors = (getattr(vars(each).get("__init__"), "__code__", None) for each in owner.__mro__)
    return (
        hasattr(owner, name)
        or name in getattr(owner, "__dataclass_fields__", ())
        or any(code and name in code.co_names for code in constructors)
    )


def require_all() -> None:
    require_modules("TowpathConnector", _NEEDED)


def require_modules(user: str, needed: dict[str, dict[str, str]]) -> None:
    """Raises `Unsupported`, which names everything that this vLLM lacks."""
    missing = []
    for path, names in needed.items():
        try:
            module = importlib.import_module(f"vllm.{path}")
        except ModuleNotFoundError as problem:
            missing.append(str(problem.name))
            continue
        for name, members in names.items():
            if (found := getattr(module, name, None)) is None:
                missing.append(f"vllm.{path}.{name}")
            else:
                missing += [f"{name}.{m}" for m in members.split() if not _has_member(found, m)]
    _refuse(missing, user)


def require(owner: Any, names: Iterable[str]) -> None:
    _refuse([f"{type(owner).__name__}.{name}" for name in names if not hasattr(owner, name)])


def call_before(owner: Any, method: str, action: Callable[..., None]) -> None:
    """Has `action` run first, with the same arguments, whenever the method is called."""
    require(owner, [method])
    wrap_before(owner, method, action)
