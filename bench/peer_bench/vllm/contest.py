"""Who takes part in the vLLM rows, and with what settings."""

from typing import Any

from peer_bench.contests import (
    MIB,
    MOONCAKE_TCP,
    THREADS,
    TORCH_HUGE_PAGES,
    TOWPATH,
    Contest,
    Entrant,
    Row,
)

NO_CONNECTOR = "vLLM alone"
_VARIABLES = TORCH_HUGE_PAGES | {
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "HF_HUB_OFFLINE": "1",
    # Sockets go into the entrant's scratch folder.
    "VLLM_RPC_BASE_PATH": ".",
    # vLLM leaves a core free of the model's threads by itself, but one more if it has a connector.
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "OMP_NUM_THREADS": str(max(1, THREADS - 1)),
    # A line for each request would cost the peers time.
    "LMCACHE_LOG_LEVEL": "WARNING",
    "VLLM_LOGGING_LEVEL": "WARNING",
}


def _entrant(
    system: str,
    settings: str,
    worker: str,
    options: dict[str, Any] | None = None,
    variables: dict[str, str] | None = None,
    parts: tuple[str, ...] = (),
) -> Entrant:
    return Entrant(
        system,
        settings,
        f"vllm.connectors.{worker}",
        options or {},
        _VARIABLES | (variables or {}),
        environment="vllm_peers",
        parts=parts,
    )


def _mooncake(settings: str, parts: tuple[str, ...], **options: float) -> Entrant:
    variables = MOONCAKE_TCP | {"MC_STORE_MEMCPY": "1"}
    return _entrant("Mooncake Store", settings, "Mooncake", options, variables, parts)


def _lmcache(parts: tuple[str, ...], chunk_tokens: int, **options: float) -> Entrant:
    options["chunk_tokens"] = chunk_tokens
    return _entrant("LMCache", f"chunks of {chunk_tokens}", "LMCache", options, parts=parts)


CONTEST = Contest(
    # The trace comes before the misses, which would fill the caches and teach their policies.
    [
        Row("vllm.hit", "hit", "ms", {"": 1.5}),
        Row("vllm.trace", "trace", "ms", {"": 1.0}, mean=True),
        Row("vllm.miss", "miss", "tokens/s", {NO_CONNECTOR: 0.98}, NO_CONNECTOR, rounds=45),
    ],
    {"cache_bytes": 384 * MIB},
    [
        _entrant(TOWPATH, "shm", "Towpath"),
        _entrant(NO_CONNECTOR, "no connector", "NoConnector", parts=("miss",)),
        # The peers evict in the background, so bursts of saves need room to spare. For the trace
        # they do better with all the room in use, and with short leases and chunks.
        _mooncake("embedded", ("hit", "miss"), lease_ms=500, watermark=0.8, eviction_ratio=0.1),
        _mooncake("embedded", ("trace",), lease_ms=100, watermark=0.97, eviction_ratio=0.01),
        _lmcache(("hit", "miss"), chunk_tokens=256, watermark=0.8, eviction_ratio=0.2),
        _lmcache(("trace",), chunk_tokens=32, watermark=0.95, eviction_ratio=0.02),
    ],
    row_by_row=True,
)
