"""A secondary tier under vLLM's own offloading, which does all copies from and to the GPU."""

import concurrent.futures
import logging
import time
from collections.abc import Callable, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, NamedTuple

import numpy as np
from vllm.v1.kv_offload.base import (
    Locality,
    LookupResult,
    Medium,
    RequestOffloadingContext,
    get_offload_group_idx,
)
from vllm.v1.kv_offload.tiering.async_lookup import AsyncLookupManager
from vllm.v1.kv_offload.tiering.base import JobResult, SecondaryTierManager

from towpath import _arguments
from towpath._block_runs import Addresses
from towpath._block_store import DEFAULT_NODE, OPTIONS, BlockStore, check_option_names
from towpath._errors import InvalidArgument
from towpath.vllm._tier_scope import chunk_scope

_LOAD_THREADS = 8

# vLLM shows informational lines only from loggers under its own name.
_log = logging.getLogger("vllm.towpath")


class _Chunks(NamedTuple):
    keys: list[bytes]
    addresses: Addresses
    parents: list[bytes | None]


class _Job(NamedTuple):
    is_load: bool
    keys: list[bytes]
    #: Which keys succeeded, how many chunks were copied, and the seconds that it took.
    outcome: Future[tuple[list[bool], int, float]]


class _Lookups(AsyncLookupManager):
    """Asks the node once for all the keys that a request has looked up in a step."""

    def __init__(self, blocks: BlockStore, tier_type: str) -> None:
        self._blocks = blocks
        super().__init__(tier_type)

    def batch_lookup(self, keys: list[bytes], req_context: Any) -> Iterable[bool]:
        return self._blocks.lookup_each(keys)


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
        scope = ["vllm-tier", chunk_scope(config, has_revision=bool(options.get("revision")))]
        self._tokens_per_chunk = {
            group.group_id: group.tokens_per_block * config.cache.blocks_per_chunk
            for group in config.groups
        }
        # Only the address is kept, since vLLM cannot release a view that something still exports.
        self._origin = np.asarray(primary_kv_view).ctypes.data
        self._blocks = BlockStore(options, model, [self.block_size_bytes], lambda: scope)
        self._lookups = _Lookups(self._blocks, tier_type)
        self._jobs: dict[int, _Job] = {}
        # One thread stores, so that a prompt's chunks arrive in order.
        self._writer = ThreadPoolExecutor(1, "towpath-store")
        self._readers = ThreadPoolExecutor(_LOAD_THREADS, "towpath-load")
        _log.info(
            "Towpath's tier uses the node %s for the model %s, with keys of scope %s and %d bytes "
            "a chunk",
            options.get("node", DEFAULT_NODE),
            model,
            scope[1][:12],
            self.block_size_bytes,
        )

    def on_new_request(self, req_context: Any) -> Any:
        return RequestOffloadingContext()

    def on_request_finished(self, req_context: Any) -> None:
        self._lookups.cleanup(req_context.req_id)

    def on_schedule_end(self, context: Any) -> None:
        self._lookups.flush()

    def lookup(self, key: bytes, req_context: Any) -> Any:
        found = self._lookups.lookup(key, req_context)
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
        chunks = self._chunks_of(job)

        def work() -> tuple[list[bool], int, float]:
            began = time.monotonic()
            return *move(chunks), time.monotonic() - began

        self._jobs[job.job_id] = _Job(is_load, chunks.keys, threads.submit(work))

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
            self._lookups.mark_miss(failed)
            kept = [key for key, flag in zip(job.keys, flags, strict=True) if flag] or None
        return JobResult(number, not failed, kept, seconds, copied * self.block_size_bytes)
