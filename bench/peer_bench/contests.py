"""Who does which work, and with what settings."""

import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parents[2]
THREADS = len(os.sched_getaffinity(0))
TOWPATH = "Towpath"
ROUNDS = 9
KIB, MIB = 1 << 10, 1 << 20


@dataclass(frozen=True)
class Entrant:
    """One system with one choice of settings."""

    system: str
    settings: str
    #: The MODULE.CLASS that does the work, in a process of its own.
    worker: str
    options: dict[str, Any] = field(default_factory=dict)
    variables: dict[str, str] = field(default_factory=dict)
    environment: str = "peers"
    #: For Towpath's further settings, which get rows of their own.
    suffix: str = ""
    #: In a contest that goes row by row, the only parts that it does. Empty stands for all.
    parts: tuple[str, ...] = ()
    #: For one with a suffix, the least ratio to every peer, in place of its row's. May be none.
    target: float | None = None

    def does(self, row: "Row") -> bool:
        return not self.parts or row.part in self.parts


@dataclass(frozen=True)
class Row:
    name: str
    #: What the workers call this part of a trial.
    part: str
    #: "GB/s", "tokens/s", or a time for each operation.
    unit: str
    #: The least ratio to each system; "" stands for the others.
    targets: dict[str, float]
    #: The system that the row's ratio is to, if that is not simply the best peer.
    baseline: str = ""
    #: Whether the rounds are pieces of one workload, and so count by their mean.
    mean: bool = False
    #: Rows that share their trials must have the same number.
    rounds: int = ROUNDS
    #: The least that a peer's CPU time, divided by Towpath's, should be.
    cpu_target: float | None = None


@dataclass(frozen=True)
class Contest:
    rows: list[Row]
    work: dict[str, Any]
    entrants: list[Entrant]
    #: Whether each row has rounds of its own, in which the workers are told the part to do.
    row_by_row: bool = False
    #: Whether a peer's settings race each other first, so that only the fastest keeps its memory.
    heats: bool = False


TORCH_HUGE_PAGES = {"THP_MEM_ALLOC_ENABLE": "1"}
MALLOC_HUGE_PAGES = {"GLIBC_TUNABLES": "glibc.malloc.hugetlb=1"}
MOONCAKE_TCP = {"MC_FORCE_TCP": "1", "MC_TCP_ENABLE_CONNECTION_POOL": "1"}


def _nixl(transports: str) -> list[Entrant]:
    variables = {"UCX_TLS": transports, "UCX_NET_DEVICES": "lo"}
    large = {"UCX_TCP_TX_SEG_SIZE": "1m", "UCX_TCP_RX_SEG_SIZE": "1m", "UCX_MM_SEG_SIZE": "256k"}
    large |= variables
    worker, pushing = "relay_peers.Nixl", {"push": True, "threads": THREADS}
    return [
        Entrant("NIXL", "read", worker, {}, variables),
        Entrant("NIXL", "write", worker, {"push": True}, variables),
        Entrant("NIXL", "read, large segments", worker, {}, large),
        Entrant("NIXL", "write, large segments, threads", worker, pushing, large),
    ]


def _mooncake() -> list[Entrant]:
    large = MOONCAKE_TCP | {"MC_TCP_SLICE_SIZE": str(4 * MIB)}
    return [
        Entrant("Mooncake", "read", "relay_peers.Mooncake", {}, MOONCAKE_TCP),
        Entrant("Mooncake", "read, 4 MiB slices", "relay_peers.Mooncake", {}, large),
        Entrant("Mooncake", "write, 4 MiB slices", "relay_peers.Mooncake", {"push": True}, large),
    ]


def _relay(
    name: str, unit: str, target: float, ordinary_target: float | None, **work: Any
) -> Contest:
    # Mooncake's notices share the socket with the announcements, so it can push only one by one.
    mooncake = [each for each in _mooncake() if "window" not in work or "push" not in each.options]
    return Contest(
        [Row(name, "relay", unit, {"": target})],
        work,
        [
            Entrant(TOWPATH, "source in its pool", "relay.Towpath", {"pooled": True}),
            Entrant(
                TOWPATH,
                "ordinary memory",
                "relay.Towpath",
                suffix=".ordinary",
                target=ordinary_target,
            ),
            Entrant("sglang-omni", "shm", "relay_peers.SglangOmni", environment="sglang_omni"),
            *_nixl("all"),
            *mooncake,
        ],
    )


def _kv_stores(module: str) -> list[Entrant]:
    mooncake, redis = f"{module}.Mooncake", f"{module}.Redis"
    large = MOONCAKE_TCP | {"MC_TCP_SLICE_SIZE": str(4 * MIB)}
    return [
        Entrant(TOWPATH, "shm", f"{module}.Towpath"),
        Entrant("Mooncake Store", "shared memory", mooncake, {"shared": True}, MOONCAKE_TCP),
        Entrant("Mooncake Store", "TCP", mooncake, {"shared": False}, large),
        Entrant("Redis", "Unix socket", redis, {"unix": True}),
        Entrant("Redis", "TCP", redis, {"unix": False}),
    ]


def _llama_cpp(settings: str, **options: Any) -> Entrant:
    worker = "llama_cpp.layer.LlamaCpp"
    return Entrant("llama.cpp", settings, worker, options, MALLOC_HUGE_PAGES, "llama_cpp")


def _zentorch(settings: str, dtype: str) -> Entrant:
    variables = TORCH_HUGE_PAGES | MALLOC_HUGE_PAGES
    return Entrant("zentorch", settings, "moe.Zentorch", {"dtype": dtype}, variables, "zentorch")


def _moe(name: str, tokens: int, calls: int, target: float) -> Contest:
    intel_openmp = {"LD_PRELOAD": str(ROOT / "build/engines/vllm/lib/libiomp5.so")}
    return Contest(
        [Row(name, "forward", "ms", {"PyTorch": max(1.5, target), "": target})],
        {"tokens": tokens, "calls": calls, "stored": "BF16"},
        [
            Entrant(TOWPATH, "BF16, in process", "moe.Towpath"),
            Entrant("PyTorch", "BF16", "moe.PyTorch", {"dtype": "bfloat16"}, TORCH_HUGE_PAGES),
            Entrant("PyTorch", "FP32", "moe.PyTorch", {"dtype": "float32"}, TORCH_HUGE_PAGES),
            Entrant(
                "PyTorch",
                "FP32, tokens as columns",
                "moe.PyTorchColumns",
                {"dtype": "float32"},
                TORCH_HUGE_PAGES,
            ),
            Entrant("vLLM", "BF16", "moe.Vllm", {}, TORCH_HUGE_PAGES | intel_openmp, "vllm"),
            Entrant("kt-kernel", "BF16", "moe.KtKernel"),
            _llama_cpp("BF16", type="BF16"),
            _llama_cpp("F16", type="F16"),
            _zentorch("BF16", "bfloat16"),
            _zentorch("FP32", "float32"),
        ],
        heats=True,
    )


def _moe_q4(name: str, tokens: int, calls: int, target: float) -> Contest:
    return Contest(
        [Row(name, "forward", "ms", {"": target})],
        {"tokens": tokens, "calls": calls, "stored": "Q4_K"},
        [
            Entrant(TOWPATH, "Q4_K, in process", "moe.Towpath"),
            _llama_cpp("Q4_K, repacked", type="Q4_K", repack=True),
            _llama_cpp("Q4_K, as stored", type="Q4_K"),
        ],
    )


CONTESTS = [
    _relay("relay.4k", "µs", 1.2, 1.0, size=4 * KIB, count=1024),
    _relay("relay.4k.async", "µs", 1.0, None, size=4 * KIB, count=1024, awaited=True),
    _relay("relay.64k", "µs", 1.1, None, size=64 * KIB, count=1024),
    _relay("relay.stream", "GB/s", 1.2, None, size=64 * KIB, count=1024, window=32),
    _relay("relay.1m", "GB/s", 1.2, 1.0, size=MIB, count=256),
    _relay("relay.64m", "GB/s", 1.5, 1.2, size=64 * MIB, count=4),
    Contest(
        [Row("relay.tcp", "relay", "GB/s", {"": 1.2})],
        {"size": 64 * MIB, "count": 4},
        [
            Entrant(TOWPATH, "ordinary memory", "relay.Towpath", {"transport": "tcp"}),
            *_nixl("tcp"),
            *_mooncake(),
        ],
    ),
    Contest(
        [
            Row("kv.store", "store", "GB/s", {"": 1.5}, cpu_target=1),
            Row("kv.load", "load", "GB/s", {"": 1.7}, cpu_target=1),
        ],
        {"blocks": 128},
        _kv_stores("kv"),
    ),
    Contest([Row("kv.small", "small", "µs", {"": 2})], {"blocks": 2048}, _kv_stores("kv_small")),
    Contest(
        [
            Row("disk.read", "read", "GB/s", {"": 1}, cpu_target=0.5),
            Row("disk.load", "load", "GB/s", {}),
        ],
        {"blocks": 256},
        [
            Entrant(TOWPATH, "direct I/O", "disk.Towpath"),
            Entrant(
                "LMCache",
                "local disk, direct I/O",
                "disk.LocalDisk",
                {},
                TORCH_HUGE_PAGES,
                "lmcache",
            ),
            Entrant("LMCache fs_native", "direct I/O", "disk.NativeFiles", environment="lmcache"),
        ],
    ),
    _moe("moe.decode", 1, 16, 1.05),
    _moe("moe.batch", 16, 2, 1.2),
    _moe("moe.prefill", 512, 1, 2.2),
    _moe_q4("moe.decode.q4", 1, 64, 1.1),
    _moe_q4("moe.prefill.q4", 512, 1, 1.3),
]
