"""A secondary tier under vLLM's own offloading, which does all copies from and to the GPU."""

import collections
import concurrent.futures
import contextlib
import logging
import time
from collections.abc import Callable, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, NamedTuple

import numpy as np
from vllm.distributed.kv_transfer.kv_connector.v1.offloading.metrics import OffloadingConnectorStats
from vllm.v1.kv_offload.base import (
    Locality,
    LookupResult,
    Medium,
    OffloadingCounterMetadata,
    RequestOffloadingContext,
    get_offload_group_idx,
)
from vllm.v1.kv_offload.tiering.async_lookup import AsyncLookupManager
from vllm.v1.kv_offload.tiering.base import JobResult, SecondaryTierManager
from vllm.v1.request import Request

from towpath import _arguments
from towpath._block_bypasses import Bypass, Bypasses
from towpath._block_runs import Addresses
from towpath._block_store import DEFAULT_NODE, OPTIONS, BlockStore, check_option_names
from towpath._block_threads import started_pool, starting
from towpath._callers import callers_local
from towpath._errors import InvalidArgument
from towpath.vllm._tier_scope import TierScope

_LOAD_THREADS = 8
_BYPASSES = "vllm:towpath_tier_bypasses"

# vLLM shows informational lines only from loggers under its own name.
_log = logging.getLogger("vllm.towpath")


class _Suffix(NamedTuple):
    """What the tier adds to vLLM's keys for one request. None if the request goes without it."""

    value: bytes | None


def _suffix_of(req_context: Any) -> bytes | None:
    state = req_context.get_state(_Suffix)
    return state.value if state else b""


class _Chunks(NamedTuple):
    keys: list[bytes]
    addresses: Addresses
    parents: list[bytes | None]


class _Job(NamedTuple):
    is_load: bool
    #: vLLM's own, without the suffix.
    keys: list[bytes]
    suffix: bytes
    #: Which keys succeeded, how many chunks were copied, and the seconds that it took.
    outcome: Future[tuple[list[bool], int, float]]


class _Lookups(AsyncLookupManager):
    """Asks the node once for all the keys that a request has looked up in a step."""

    def __init__(self, blocks: BlockStore, tier_type: str) -> None:
        self._blocks = blocks
        super().__init__(tier_type)

    def batch_lookup(self, keys: list[bytes], req_context: Any) -> Iterable[bool]:
        return self._blocks.lookup_each(keys, counts_misses=True)


class TowpathTier(SecondaryTierManager):
    """Keeps vLLM's offloaded chunks in a Towpath node or cluster.

    No method but `drain_jobs` waits for the node. While the node is away, every chunk is a miss.
    """

    medium = Medium.STORAGE

    def __init__(
        self,
        offloading_spec: Any,
        primary_kv_view: memoryview,
        tier_type: str = "TowpathTier",
        backpressure_detector: Any = None,
        **options: Any,
    ) -> None:
        super().__init__(offloading_spec, primary_kv_view, tier_type, backpressure_detector)
        options = {name: value for name, value in options.items() if value is not None}
        check_option_names(options, (*OPTIONS, "model", "locality"), "TowpathTier's ")
        if (locality := options.get("locality")) is not None:
            if locality not in [each.value for each in Locality]:
                raise InvalidArgument(f"locality must be LOCAL or REMOTE, not {locality!r}")
            self.locality = Locality(locality)
        config = offloading_spec.config
        model = _arguments.text("model", options.get("model", config.model.name))
        self._scope = TierScope(config, has_revision=bool(options.get("revision")))
        self._bypasses, self._reported = Bypasses(), collections.Counter[str]()
        self._tokens_per_chunk = {
            group.group_id: group.tokens_per_block * config.cache.blocks_per_chunk
            for group in config.groups
        }
        # Only the address is kept, since vLLM cannot release a view that something still exports.
        self._origin = np.asarray(primary_kv_view).ctypes.data
        self._jobs: dict[int, _Job] = {}
        with contextlib.ExitStack() as opened:
            self._blocks = BlockStore(
                options,
                model,
                [self.block_size_bytes],
                lambda: ["vllm-tier", self._scope.of_engine()],
                bypasses=self._bypasses,
            )
            opened.callback(self._blocks.close)
            # One thread stores, so that a prompt's chunks arrive in order.
            self._writer = opened.enter_context(started_pool(1, "towpath-store"))
            self._readers = opened.enter_context(started_pool(_LOAD_THREADS, "towpath-load"))
            with starting("for lookups"):
                self._lookups = _Lookups(self._blocks, tier_type)
            opened.pop_all()
        try:
            _log.info(
                "Towpath's tier uses the node %s for the model %s, with keys of scope %s and %d "
                "bytes a chunk",
                options.get("node", DEFAULT_NODE),
                model,
                self._scope.of_engine()[:12],
                self.block_size_bytes,
            )
        except Bypass as bypass:
            self._bypasses.note(bypass.reason, bypass.why)

    @classmethod
    def build_metric_definitions(cls, extra_config: dict[str, Any]) -> dict[str, Any]:
        text = "Requests and calls that went without Towpath's tier."
        return {_BYPASSES: OffloadingCounterMetadata(documentation=text, labelnames=("reason",))}

    def get_stats(self) -> Any:
        counts = collections.Counter(self._bypasses.counts())
        if counts == self._reported:
            return None
        stats = OffloadingConnectorStats()
        for reason, count in (counts - self._reported).items():
            stats.increase_counter(_BYPASSES, count, (reason,))
        self._reported = counts
        return stats

    def on_new_request(self, req_context: Any) -> Any:
        request = callers_local("request", lambda found: isinstance(found, Request))
        try:
            req_context.set_state(_Suffix(self._scope.of_request(request)))
        except Bypass as bypass:
            req_context.set_state(_Suffix(None))
            self._bypasses.note(bypass.reason, bypass.why)
        return RequestOffloadingContext()

    def on_request_finished(self, req_context: Any) -> None:
        self._lookups.cleanup(req_context.req_id)

    def on_schedule_end(self, context: Any) -> None:
        self._lookups.flush()

    def lookup(self, key: bytes, req_context: Any) -> Any:
        if (suffix := _suffix_of(req_context)) is None:
            return LookupResult.MISS
        found = self._lookups.lookup(key + suffix, req_context)
        if found is None:
            return LookupResult.RETRY
        return LookupResult.HIT if found else LookupResult.MISS

    def submit_store(self, job_metadata: Any) -> None:
        self._submit(job_metadata, self._writer, self._store, is_load=False)

    def submit_load(self, job_metadata: Any) -> None:
        self._submit(job_metadata, self._readers, self._load, is_load=True)

    def get_finished_jobs(self) -> list[Any]:
        ended = [number for number, job in self._jobs.items() if job.outcome.done()]
        return [self._result(number, self._jobs.pop(number)) for number in ended]

    def drain_jobs(self) -> None:
        concurrent.futures.wait([job.outcome for job in self._jobs.values()])

    def shutdown(self) -> None:
        """Finishes the jobs. After it, nothing touches vLLM's memory any more."""
        self._writer.shutdown()
        self._readers.shutdown()
        self._blocks.close()
        self._lookups.shutdown()

    def _store(self, chunks: _Chunks) -> tuple[list[bool], int]:
        return self._blocks.store_each(*chunks)

    def _load(self, chunks: _Chunks) -> tuple[list[bool], int]:
        loaded = self._blocks.load_each(*chunks)
        return loaded, sum(loaded)

    def _submit(
        self,
        job: Any,
        threads: ThreadPoolExecutor,
        move: Callable[[_Chunks], tuple[list[bool], int]],
        *,
        is_load: bool,
    ) -> None:
        suffix, (keys, addresses, parents) = _suffix_of(job.req_context), self._chunks_of(job)

        def work() -> tuple[list[bool], int, float]:
            began, outcome = time.monotonic(), ([False] * len(keys), 0)
            if suffix is not None:
                before = [parent and parent + suffix for parent in parents]
                outcome = move(_Chunks([key + suffix for key in keys], addresses, before))
            return *outcome, time.monotonic() - began

        self._jobs[job.job_id] = _Job(is_load, keys, suffix or b"", threads.submit(work))

    def _chunks_of(self, job: Any) -> _Chunks:
        """In the order of their tokens, which a job need not have."""
        # Only this table has the chunks before a job's own. Parents just guide eviction, so the
        # tier also works with a vLLM that lacks it.
        ends = getattr(job.req_context, "_offload_key_positions", {})
        slots = zip(job.keys, job.chunk_ids, strict=True)
        ordered = sorted(slots, key=lambda slot: ends.get(slot[0], 0))
        starts = []
        for key, _ in ordered:
            group = get_offload_group_idx(key)
            starts.append((group, ends.get(key, 0) - self._tokens_per_chunk.get(group, 0)))
        wanted = {start for _, start in starts}
        by_end = {
            (get_offload_group_idx(key), end): key for key, end in ends.items() if end in wanted
        }
        return _Chunks(
            [key for key, _ in ordered],
            [[self._origin + int(slot) * self.block_size_bytes] for _, slot in ordered],
            [by_end.get(start) for start in starts],
        )

    def _result(self, number: int, job: _Job) -> Any:
        flags, copied, seconds = job.outcome.result()
        failed = [key for key, flag in zip(job.keys, flags, strict=True) if not flag]
        kept = None
        if job.is_load and failed:
            # Otherwise the request would find these keys again, and load them for ever.
            self._lookups.mark_miss([key + job.suffix for key in failed])
            kept = [key for key, flag in zip(job.keys, flags, strict=True) if flag] or None
        return JobResult(number, not failed, kept, seconds, copied * self.block_size_bytes)
