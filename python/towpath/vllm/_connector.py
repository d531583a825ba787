"""vLLM's interface, which hands each call to the scheduler's half or to a worker's."""

from typing import Any

from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorBase_V1

from towpath.vllm._messages import Handshake, Step, Weights
from towpath.vllm._scheduler import Scheduler
from towpath.vllm._settings import Settings, layer_specs
from towpath.vllm._worker import Worker


class TowpathConnector(KVConnectorBase_V1):
    """Keeps an engine's KV blocks on a Towpath node. Only vLLM calls its methods."""

    _scheduler: Scheduler
    _worker: Worker

    def __init__(self, vllm_config: Any, role: Any, kv_cache_config: Any) -> None:
        super().__init__(vllm_config, role, kv_cache_config)
        self._settings = Settings.of(vllm_config)
        self._specs = layer_specs(vllm_config, kv_cache_config)
        # vLLM's default is to fail the request. It reads this once it has made the connector.
        vllm_config.kv_transfer_config.kv_load_failure_policy = "recompute"

    @property
    def requires_kv_delivery(self) -> bool:
        return False

    def shutdown(self) -> None:
        for half in ("_scheduler", "_worker"):
            if hasattr(self, half):
                getattr(self, half).close()

    # In a worker.

    def register_kv_caches(self, kv_caches: dict[str, Any]) -> None:
        self.shutdown()
        blocks = self._kv_cache_config.num_blocks
        self._worker = Worker(self._vllm_config, self._settings, self._specs, kv_caches, blocks)

    def get_handshake_metadata(self) -> Handshake:
        return self._worker.handshake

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

    def build_connector_worker_meta(self) -> Weights | None:
        return self._worker.changed_weights()

    # In the scheduler.

    def set_xfer_handshake_metadata(self, metadata: dict[int, Handshake]) -> None:
        self._scheduler = Scheduler(
            self._vllm_config,
            self._settings,
            self._kv_cache_config,
            self._kv_cache_manager,
            list(metadata.values()),
        )

    def get_num_new_matched_tokens(
        self, request: Any, num_computed_tokens: int
    ) -> tuple[int | None, bool]:
        tokens = self._scheduler.matched_tokens(request, num_computed_tokens)
        return tokens, bool(tokens)

    def update_state_after_alloc(self, request: Any, blocks: Any, num_external_tokens: int) -> None:
        self._scheduler.on_allocated(request, blocks.get_block_ids()[0], num_external_tokens)

    def build_connector_meta(self, scheduler_output: Any) -> Step:
        return self._scheduler.take_step(scheduler_output)

    def update_connector_output(self, connector_output: Any) -> None:
        if isinstance(connector_output.kv_connector_worker_meta, Weights):
            self._scheduler.on_weights(connector_output.kv_connector_worker_meta)

    def request_finished(
        self, request: Any, block_ids: list[int]
    ) -> tuple[bool, dict[str, Any] | None]:
        return False, self._scheduler.on_finished(request)

    def reset_cache(self) -> bool:
        """Other engines may need the node's blocks, and keys cover the weights. So all stay."""
        return True
