"""Lets another thread send KV events through the publisher of vLLM's scheduler.

vLLM collects a connector's `take_events` only at the end of a step. An idle engine takes no steps,
and routers would go on sending it requests for blocks that its node has lost.
"""

import threading
import time
from typing import Any

from vllm.distributed.kv_events import AllBlocksCleared, KVEventBatch
from vllm.v1.core.sched.interface import SchedulerInterface

from towpath._callers import calling


class Outlet:
    def __init__(self, publisher: Any) -> None:
        self._publish = publisher.publish
        # It puts the two threads' batches in one order, and is held only while one is queued.
        self._lock = threading.Lock()
        #: How many of vLLM's batches have had an `AllBlocksCleared`.
        self.clears = 0
        publisher.publish = self._publish_for_vllm

    @classmethod
    def find(cls) -> "Outlet | None":
        """Call it while vLLM makes its scheduler."""
        publisher = getattr(calling(SchedulerInterface), "kv_event_publisher", None)
        return None if publisher is None else cls(publisher)

    def publish(self, events: list[Any], clears: int) -> None:
        """Drops the events if routers have been cleared again since `clears` was read."""
        with self._lock:
            if events and clears == self.clears:
                self._publish(KVEventBatch(ts=time.time(), events=events))

    def _publish_for_vllm(self, batch: Any) -> None:
        with self._lock:
            self.clears += any(isinstance(each, AllBlocksCleared) for each in batch.events)
            self._publish(batch)
