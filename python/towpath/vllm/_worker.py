"""The connector's half in each worker, which moves the blocks."""

import atexit
import time
from collections.abc import Iterator
from typing import Any

import torch
from vllm.distributed import get_pp_group
from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorTransferResults
from vllm.v1.worker.worker_base import WorkerBase

from towpath._callers import calling
from towpath._errors import Unsupported
from towpath.vllm import _keys, _pages, _ranks
from towpath.vllm._client import Client
from towpath.vllm._groups import Groups, layer_specs
from towpath.vllm._identity import digest
from towpath.vllm._internals import call_before, require
from towpath.vllm._link import Link
from towpath.vllm._messages import Report, Step
from towpath.vllm._settings import Settings, starting_revision
from towpath.vllm._start_line import log_start
from towpath.vllm._stats import Recorder, Stats
from towpath.vllm._transfers import Transfers
from towpath.vllm._weights import WeightWatch

# How long a step waits for saves whose pages it needs, before it gives them up.
_GRACE_SECONDS = 0.25
# How long a step with nothing to compute waits for a load. A new request waits that long too.
_IDLE_WAIT_SECONDS = 0.01


class Worker:
    """Saves hold no pages back from vLLM. Instead, a step that reuses a page ends its save first.

    So preempting, aborting and resetting the prefix cache work as they do with no connector.
    """

    def __init__(
        self,
        config: Any,
        settings: Settings,
        groups: Groups,
        cache_config: Any,
        caches: dict[str, Any],
    ) -> None:
        engine = calling(WorkerBase)
        if engine is None:
            raise Unsupported("TowpathConnector cannot find vLLM's worker, to watch its weights")
        self._number, self._timeout = _ranks.own_number(), settings.timeout
        revision = starting_revision(config, settings)
        self._weights = WeightWatch(engine, config, self._number, named=revision is not None)
        pools, formats = _describe(config, engine, groups, cache_config, caches)
        ranks = _ranks.gather(
            _ranks.Rank(
                get_pp_group().rank_in_group,
                {index: pool.shapes for index, pool in pools.items()},
                {pool.tokens for pool in pools.values()},
                formats,
                self._weights.state.fingerprints[self._number],
                *_ranks.whereabouts(config, settings),
            )
        )
        namespace = digest(
            _keys.engine_identity(config, settings.model, _ranks.page_format_of(ranks, groups)),
            _keys.revision_of(revision, dict(enumerate(each.fingerprint for each in ranks))),
        )
        self._share = share = _ranks.share_of(self._number, ranks, groups, namespace)
        registered = {groups.number(at): (each.tensors, each.layout) for at, each in pools.items()}

        def connect() -> Client:
            with torch.cuda.device_of(next(iter(caches.values()))):
                client = Client(settings, share.layout, share.stage, share.rank, share.ranks)
                client.register(registered, cache_config.num_blocks)
            return client

        self._stats = Recorder(f"worker {self._number}")
        self._link = Link(connect, settings.lookup_timeout, self._stats)
        self._link.open()
        if self._number == (share.layout.ranks or [0])[0]:
            log_start(settings, revision, groups, share.layout, self._link.connection)
        self._transfers = Transfers(self._link, groups, set(pools), settings.timeout, self._stats)
        self._step = Step()
        self._reported = self._weights.state
        self._was_connected = True
        self._shortfalls: dict[str, int] = {}
        # The V2 runner clears and copies into a step's new pages before it tells the connector.
        require(engine, ["model_runner"])
        call_before(engine.model_runner, "execute_model", self._before_runner)
        # These unmap the pages.
        for method in ("sleep", "discard"):
            call_before(engine, method, self.end_saves)
        # A script with the engine in its own process may exit right after its last request.
        atexit.register(self.close)

    def before_step(self, step: Step) -> None:
        self._step = step
        self._free_reused_pages(step)
        if step.is_awake:
            self._weights.refresh(step.resets, step.user_calls, step.experts_changed)

    def start_loads(self, step: Step) -> None:
        for order in step.loads:
            self._transfers.start(order, saving=False, allowed=self._weights.allows(order.scope))

    def start_saves(self, step: Step) -> None:
        for order in step.saves:
            self._transfers.start(order, saving=True, allowed=self._weights.allows(order.scope))
        if step.waits_for_saves:
            self.end_saves()

    def results(self, finished: set[str]) -> KVConnectorTransferResults:
        results, transfers = KVConnectorTransferResults(), self._transfers
        if transfers.saves:
            transfers.take_saves()
        if not transfers.loads:
            return results
        # vLLM keeps even an aborted request's pages until it hears of the end.
        for load in transfers.loads:
            if load.order.request_id in finished:
                load.cancel()
        if self._step.idle:
            transfers.loads[0].wait(time.monotonic() + _IDLE_WAIT_SECONDS)
        for order, shortfall in transfers.take_loads():
            results.finished_recving.add(order.request_id)
            if shortfall is not None:
                self._shortfalls[order.request_id] = shortfall
            if shortfall is not None or not self._weights.allows(order.scope):
                results.failed_recving.add(order.request_id)
        return results

    def take_report(self) -> Report | None:
        weights, connected = self._weights.state, self._link.client is not None
        asked = self._step.wants_layout
        has_new_weights = asked or weights is not self._reported
        changed = self._weights.have_experts_changed()
        if not (has_new_weights or changed or self._shortfalls or connected != self._was_connected):
            return None
        shortfalls, self._shortfalls = self._shortfalls, {}
        self._reported, self._was_connected = weights, connected
        return Report(
            self._share.layout if asked and self._number == 0 else None,
            weights if has_new_weights else None,
            {self._number: connected},
            shortfalls,
            changed,
        )

    def take_stats(self) -> Stats | None:
        return self._stats.take(self._link.client is not None)

    def end_saves(self, *_: Any, **__: Any) -> None:
        self._transfers.end_saves(self._timeout, "failed")

    def close(self) -> None:
        atexit.unregister(self.close)
        self.end_saves()
        self._link.close()

    def _before_runner(self, scheduler_output: Any, *_: Any, **__: Any) -> None:
        for step in _steps_in(scheduler_output.kv_connector_metadata):
            self._free_reused_pages(step)

    def _free_reused_pages(self, step: Step) -> None:
        if step.reused and self._transfers.saves:
            self._transfers.end_saves(_GRACE_SECONDS, "page_reused", step.reused)


def _steps_in(metadata: Any) -> Iterator[Step]:
    """A `MultiConnector` has one for each of its children."""
    if isinstance(metadata, Step):
        yield metadata
    elif isinstance(children := getattr(metadata, "metadata", None), tuple):
        for child in children:
            yield from _steps_in(child)


def _describe(
    config: Any, engine: Any, groups: Groups, cache_config: Any, caches: dict[str, Any]
) -> tuple[dict[int, _pages.Pool], list[str]]:
    """The pools by vLLM's group, and their page formats."""
    ranks, blocks = config.parallel_config.tensor_parallel_size, cache_config.num_blocks
    pools, formats = {}, []
    for group in groups.all:
        if not (specs := layer_specs(cache_config.kv_cache_groups[group.index])):
            continue
        if groups.opaque:
            pool = _pages.opaque(caches, specs, blocks, ranks)
        else:
            shards = _pages.count_shards(config, engine.get_model(), specs, ranks)
            pool = _pages.by_head(caches, specs, blocks, shards)
        pools[group.index] = pool
        formats.append(_pages.page_format(config, specs, pool))
    return pools, formats
