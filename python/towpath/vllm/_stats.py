"""What the connector tells its operator, through vLLM's log and vLLM's /metrics."""

import collections
import statistics
import threading
from dataclasses import dataclass
from typing import Any

from vllm.distributed.kv_transfer.kv_connector.v1.metrics import (
    KVConnectorPromMetrics,
    KVConnectorStats,
)

from towpath.vllm._log import log

TIERS = ("unknown", "memory", "disk", "s3", "other_node")

BYPASSES = {
    "node_away": "a node does not answer",
    "streamed_input": "streamed input rewrites a request's tokens",
    "unnamed_media": "their media have no name that stands for the content: vLLM's prefix and "
    "processor caches are both off, or the client chose a uuid and the data is not at hand",
    "unknown_model": "no key can describe what the model computes",
    "unreadable_adapter": "the files of a LoRA adapter cannot be read",
    "stale_prefix": "vLLM's prefix cache has blocks that may be of other weights or adapters, so "
    "what builds on them is not saved; reset the prefix cache after an update",
    "unchecked_prefix": "another connector loads their prefix during the step, and it is not known "
    "in time whether that worked, so they are not saved",
    "handoff_mismatch": "the prefilling engine has other keys",
    "handoff_late": "the prefilling engine's blocks did not arrive in time; both engines need the "
    "same node, or nodes of one cluster",
}

DROPS = ("node_away", "failed", "page_reused", "no_room", "weights_changed")

# For each counter: its help, and its label with all values.
_COUNTERS: dict[str, tuple[str, str, tuple[str, ...]]] = {
    "lookup_tokens": ("Tokens that vLLM's own cache lacked, and Towpath was asked for.", "", ("",)),
    "hit_tokens": ("Tokens that were loaded, by where they were found.", "tier", TIERS),
    "failed_loads": ("Hits whose load failed.", "", ("",)),
    "saves": ("Saves that ended with all their blocks on the node, for each rank.", "", ("",)),
    "dropped_saves": ("Saves that did not, for each rank.", "reason", DROPS),
    "bypassed_requests": ("Requests that went without Towpath.", "reason", tuple(BYPASSES)),
    "outages": ("How often a process found no node that answers.", "", ("",)),
    "failovers": ("How often a process moved to another node.", "", ("",)),
}
_OPERATIONS = ("lookup", "load", "save")
_BUCKETS = [*(step * 10.0**power for power in range(-4, 1) for step in (1, 2.5, 5)), 10]


@dataclass
class Stats(KVConnectorStats):
    """`data` goes between processes, so it has only plain values: `counts` by "name:label",
    `seconds` by operation, and `connected` by process."""

    data: dict[str, Any]

    def reset(self) -> None:
        self.data = {}

    def is_empty(self) -> bool:
        return not any(self.data.values())

    def aggregate(self, other: "Stats") -> "Stats":
        counts = collections.Counter(self.data.get("counts", {}))
        counts.update(other.data.get("counts", {}))
        seconds = {name: self._seconds(name) + other._seconds(name) for name in _OPERATIONS}
        connected = self.data.get("connected", {}) | other.data.get("connected", {})
        return Stats({"counts": dict(counts), "seconds": seconds, "connected": connected})

    def reduce(self) -> dict[str, int | float]:
        medians = {
            f"median_{name}_ms": round(1e3 * statistics.median(times), 2)
            for name in _OPERATIONS
            if (times := self._seconds(name))
        }
        counts = self.data.get("counts", {})
        return {name.removesuffix(":"): count for name, count in counts.items()} | medians

    def _seconds(self, operation: str) -> list[float]:
        return list(self.data.get("seconds", {}).get(operation, ()))


class Recorder:
    """Collects one process's figures until vLLM takes them."""

    def __init__(self, process: str) -> None:
        self._process = process
        self._lock = threading.Lock()
        self._counts: collections.Counter[str] = collections.Counter()
        self._seconds: dict[str, list[float]] = {}
        self._connected: bool | None = None
        self._said: set[tuple[str, str]] = set()

    def count(self, name: str, label: str = "", amount: int = 1) -> None:
        with self._lock:
            self._counts[f"{name}:{label}"] += amount

    def time(self, operation: str, seconds: float) -> None:
        self._seconds.setdefault(operation, []).append(seconds)

    def bypass(self, reason: str, detail: str = "") -> None:
        self.count("bypassed_requests", reason)
        self.warn_once("Requests bypass Towpath", BYPASSES[reason] + detail)

    def warn_once(self, what: str, why: str) -> None:
        # A request's parameters can be in the reason, so the set must not grow without bound.
        if (what, why) not in self._said and len(self._said) < 100:
            self._said.add((what, why))
            log.warning("%s: %s", what, why)

    def take(self, connected: bool) -> Stats | None:
        if not (self._counts or self._seconds or connected != self._connected):
            return None
        with self._lock:
            counts, self._counts = dict(self._counts), collections.Counter()
        seconds, self._seconds, self._connected = self._seconds, {}, connected
        return Stats(
            {"counts": counts, "seconds": seconds, "connected": {self._process: connected}}
        )


class Metrics(KVConnectorPromMetrics):
    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        labels = list(self._labelnames)
        self._connected = self._gauge_cls(
            name="vllm:towpath_connected",
            documentation="Whether a process's node answered, as of the engine's last step.",
            labelnames=[*labels, "process"],
            multiprocess_mode="mostrecent",
        )
        self._seconds = {
            name: self._histogram_cls(
                name=f"vllm:towpath_{name}_seconds",
                documentation=f"How long each {name} took.",
                labelnames=labels,
                buckets=_BUCKETS,
            )
            for name in _OPERATIONS
        }
        self._counters: dict[tuple[int, str], Any] = {}
        for name, (text, label, values) in _COUNTERS.items():
            counter = self._counter_cls(
                name=f"vllm:towpath_{name}",
                documentation=text,
                labelnames=[*labels, label] if label else labels,
            )
            for engine, own in self.per_engine_labelvalues.items():
                for value in values:
                    child = counter.labels(*own, value) if label else counter.labels(*own)
                    self._counters[engine, f"{name}:{value}"] = child

    def observe(self, transfer_stats_data: dict[str, Any], engine_idx: int = 0) -> None:
        own = self.per_engine_labelvalues[engine_idx]
        for name, count in transfer_stats_data.get("counts", {}).items():
            self._counters[engine_idx, name].inc(count)
        for name, times in transfer_stats_data.get("seconds", {}).items():
            for seconds in times:
                self._seconds[name].labels(*own).observe(seconds)
        for process, connected in transfer_stats_data.get("connected", {}).items():
            self._connected.labels(*own, process).set(connected)
