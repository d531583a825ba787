"""vLLM's interface, which hands each call to the scheduler's half or to a worker's."""

import collections
import contextlib
from typing import Any

from vllm.distributed.kv_transfer.kv_connector.factory import KVConnectorFactory
from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorBase_V1, SupportsHMA
from vllm.distributed.kv_transfer.kv_connector.v1.multi_connector import MultiConnector
from vllm.v1.metrics.cache_hit_source import CacheHitSource

from towpath._callers import calling
from towpath.vllm._groups import Groups
from towpath.vllm._messages import Report, Step
from towpath.vllm._scheduler import Scheduler
from towpath.vllm._settings import Settings
from towpath.vllm._stats import Metrics, Stats
from towpath.vllm._worker import Worker

_SOURCES = {
    "memory": CacheHitSource.HOST,
    "disk": CacheHitSource.DISK,
    "other_node": CacheHitSource.P2P,
}


class TowpathConnector(KVConnectorBase_V1, SupportsHMA):
    """Keeps an engine's KV blocks on a Towpath node. Only vLLM calls its methods."""

    _scheduler: Scheduler
    _worker: Worker

    def __init__(self, vllm_config: Any, role: Any, kv_cache_config: Any) -> None:
        super().__init__(vllm_config, role, kv_cache_config)
        self._settings = Settings.of(vllm_config)
        self._groups = Groups.of(vllm_config, kv_cache_config)
        parent = calling(MultiConnector)
        self._is_alone = parent is None
        # vLLM's default is to fail the request. It reads this once it has made the connector.
        outermost = vllm_config if parent is None else parent._vllm_config
        outermost.kv_transfer_config.kv_load_failure_policy = "recompute"

    @property
    def requires_kv_delivery(self) -> bool:
        return False

    def shutdown(self) -> None:
        for half in self._halves():
            half.close()

    def get_kv_connector_stats(self) -> Stats | None:
        return next((half.take_stats() for half in self._halves()), None)

    @classmethod
    def build_kv_connector_stats(cls, data: dict[str, Any] | None = None) -> Stats:
        return Stats(data or {})

    @classmethod
    def build_prom_metrics(
        cls, vllm_config: Any, metric_types: Any, labelnames: Any, per_engine_labelvalues: Any
    ) -> Metrics:
        return Metrics(vllm_config, metric_types, labelnames, per_engine_labelvalues)

    def _halves(self) -> list[Scheduler | Worker]:
        return [getattr(self, half) for half in ("_scheduler", "_worker") if hasattr(self, half)]

    # In a worker.

    def register_kv_caches(self, kv_caches: dict[str, Any]) -> None:
        self.shutdown()
        self._worker = Worker(
            self._vllm_config, self._settings, self._groups, self._kv_cache_config, kv_caches
        )

    def handle_preemptions(self, kv_connector_metadata: Step) -> None:
        self._worker.before_step(kv_connector_metadata)

    def start_load_kv(self, forward_context: Any, **kwargs: Any) -> None:
        self._worker.start_loads(self._get_connector_metadata())

    def wait_for_layer_load(self, layer_name: str) -> None:
        """A request is scheduled only once its load has ended."""

    def save_kv_layer(self, layer_name: str, kv_layer: Any, attn_metadata: Any, **_: Any) -> None:
        """All layers go at once, after the step, which also suits CUDA graphs."""

    def wait_for_save(self) -> None:
        if self.has_connector_metadata():
            self._worker.start_saves(self._get_connector_metadata())

    def get_transfer_results(self, finished_req_ids: set[str]) -> Any:
        return self._worker.results(finished_req_ids)

    def build_connector_worker_meta(self) -> Report | None:
        return self._worker.take_report()

    # In the scheduler.

    def bind_kv_cache_manager(self, kv_cache_manager: Any) -> None:
        super().bind_kv_cache_manager(kv_cache_manager)
        self._scheduler = Scheduler(
            self._vllm_config,
            self._settings,
            self._groups,
            kv_cache_manager,
            is_alone=self._is_alone,
        )

    def set_xfer_handshake_metadata_pp_aware(self, metadata: Any) -> None:
        """This connector sends none, so any that comes is another's."""

    def on_new_request(self, request: Any) -> None:
        self._scheduler.on_new_request(request)

    def get_num_new_matched_tokens(
        self, request: Any, num_computed_tokens: int
    ) -> tuple[int | None, bool]:
        tokens = self._scheduler.matched_tokens(request, num_computed_tokens)
        return tokens, bool(tokens)

    def update_state_after_alloc(self, request: Any, blocks: Any, num_external_tokens: int) -> None:
        self._scheduler.on_allocated(request, blocks.get_block_ids(), num_external_tokens)

    def get_external_cache_hit_sources(self, request: Any, num_external_tokens: int) -> Any:
        sources: collections.Counter[Any] = collections.Counter()
        for tier, tokens in self._scheduler.hit_tiers(request).items():
            sources[_SOURCES.get(tier, CacheHitSource.EXTERNAL_UNSPECIFIED)] += tokens
        return dict(sources)

    def build_connector_meta(self, scheduler_output: Any) -> Step:
        return self._scheduler.take_step(scheduler_output)

    def update_connector_output(self, connector_output: Any) -> None:
        self._scheduler.on_output(connector_output)

    def request_finished(self, request: Any, block_ids: Any) -> tuple[bool, dict[str, Any] | None]:
        return False, self._scheduler.on_finished(request)

    request_finished_all_groups = request_finished

    def reset_cache(self) -> bool:
        """Other engines may need the node's blocks, and keys cover the weights. So all stay.

        vLLM calls this whenever it sleeps or pauses, and would end the engine if it got False.
        """
        self._scheduler.on_connector_reset()
        return True


# A MultiConnector finds the class for a child's statistics only in vLLM's registry.
with contextlib.suppress(ValueError):
    KVConnectorFactory.register_connector("TowpathConnector", __name__, "TowpathConnector")
