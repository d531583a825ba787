"""The connector's half in each worker, which moves the blocks."""

import atexit
import time
from typing import Any

import torch
from vllm.distributed import get_tensor_model_parallel_rank
from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorTransferResults

from towpath._errors import DeadlineExceeded, Error
from towpath._kv_worker import KVTransfer, KVWorker
from towpath.vllm import _pages
from towpath.vllm._link import Link
from towpath.vllm._messages import Handshake, Order, Step, Weights
from towpath.vllm._settings import Settings, starting_revision
from towpath.vllm._weights import WeightWatch, call_before, calling_worker

# How long a step waits for saves whose pages it needs, before it gives them up.
_GRACE_SECONDS = 0.25
_POLL_SECONDS = 0.0005


class Worker:
    """Saves hold no pages back from vLLM. Instead, a step that reuses a page ends its save first.

    So preempting, aborting and resetting the prefix cache work as they do with no connector.
    """

    def __init__(
        self,
        config: Any,
        settings: Settings,
        specs: dict[str, Any],
        caches: dict[str, Any],
        blocks: int,
    ) -> None:
        rank, ranks = get_tensor_model_parallel_rank(), config.parallel_config.tensor_parallel_size
        pages = _pages.describe(caches, specs, blocks, ranks)
        engine = calling_worker()
        named = starting_revision(config, settings) is not None
        self._weights = WeightWatch(engine, config, rank, named=named)
        self._reported = self._weights.state
        self.handshake = Handshake(
            pages.geometry, _pages.page_format(config, specs, pages.layout), self._reported
        )
        self._timeout = settings.timeout
        self._loads: list[tuple[Order, KVTransfer | None]] = []
        self._saves: list[tuple[Order, KVTransfer]] = []

        def connect() -> KVWorker:
            with torch.cuda.device_of(pages.tensors[0]):
                return KVWorker(
                    settings.node,
                    pages.tensors,
                    num_blocks=blocks,
                    layout=pages.layout,
                    rank=rank,
                    world_size=ranks,
                    group=config.kv_transfer_config.engine_id if ranks > 1 else None,
                    # A block is visible only with all its parts, so no rank waits for another.
                    wait=False,
                    **settings.cache_options(pages.geometry),
                )

        self._link = Link(connect, settings.lookup_timeout)
        # Sleep unmaps the pages.
        call_before(engine, "sleep", self._end_all_saves)
        # A script with the engine in its own process may exit right after its last request.
        atexit.register(self.close)

    def before_step(self, step: Step) -> None:
        self._weights.refresh(step.resets)
        if step.reused:
            in_the_way = [save for order, save in self._saves if step.reused & set(order.pages)]
            self._end(in_the_way, _GRACE_SECONDS)

    def start_loads(self, step: Step) -> None:
        for order in step.loads:
            self._loads.append((order, self._start(order, None, "device", dst_blocks=order.pages)))

    def start_saves(self, step: Step) -> None:
        for order in step.saves:
            if save := self._start(order, "device", None, src_blocks=order.pages):
                self._saves.append((order, save))
        if step.waits_for_saves:
            self._end_all_saves()

    def results(self, finished: set[str]) -> KVConnectorTransferResults:
        saves, self._saves = self._saves, []
        for order, save in saves:
            if save.done:
                self._count(save)
            else:
                self._saves.append((order, save))
        results = KVConnectorTransferResults()
        loads, self._loads = self._loads, []
        for order, load in loads:
            if load is not None and not load.done:
                if order.request_id in finished:
                    load.cancel()
                # vLLM keeps even an aborted request's pages until it hears of the end.
                self._loads.append((order, load))
                continue
            results.finished_recving.add(order.request_id)
            complete = load is not None and self._count(load) == len(order.keys)
            if not (complete and self._weights.allows(order)):
                results.failed_recving.add(order.request_id)
        return results

    def changed_weights(self) -> Weights | None:
        if self._weights.state is self._reported:
            return None
        self._reported = self._weights.state
        return self._reported

    def close(self) -> None:
        atexit.unregister(self.close)
        self._end_all_saves()
        self._link.close()

    def _start(
        self, order: Order, source: str | None, destination: str | None, **pages: Any
    ) -> KVTransfer | None:
        worker = self._link.cache
        if worker is None or not self._weights.allows(order):
            return None
        try:
            worker.set_revision(order.revision)
            return worker.transfer(
                source,
                destination,
                keys=order.keys,
                parent=order.parent,
                salt=order.salt,
                by_layer=False,
                timeout=self._timeout,
                **pages,
            )
        except Error as problem:
            self._link.on_failure(problem)
            return None

    def _count(self, transfer: KVTransfer) -> int:
        try:
            return transfer.wait()
        except Error as problem:
            if problem.code != "cancelled":
                self._link.on_failure(problem)
            return 0

    def _end_all_saves(self) -> None:
        self._end([save for _, save in self._saves], self._timeout)

    def _end(self, saves: list[KVTransfer], patience: float) -> None:
        deadline = time.monotonic() + patience
        for save in saves:
            while not save.done and time.monotonic() < deadline:
                time.sleep(_POLL_SECONDS)
        if not all(save.done for save in saves):
            self._link.on_failure(DeadlineExceeded(f"a save did not end within {patience} s"))
        for save in saves:
            save.cancel()
        for save in saves:
            self._count(save)
