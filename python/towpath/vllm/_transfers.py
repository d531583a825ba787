"""One rank's loads and saves, from their start until their outcome is known."""

import time
from dataclasses import dataclass, field

from towpath import _native, _waiting
from towpath._errors import DeadlineExceeded, Error
from towpath.vllm._groups import Groups
from towpath.vllm._link import Link
from towpath.vllm._messages import Order, Run
from towpath.vllm._stats import Recorder

_DROPS = {
    "node_away": "its node does not answer",
    "failed": "they failed",
    "page_reused": "vLLM needed their pages back before they had ended",
    "no_room": "the node has no room for them",
    "weights_changed": "the weights or the adapter have changed since their request began",
}


@dataclass
class Transfer:
    order: Order
    calls: list[tuple[Run, _native.Call]] = field(default_factory=list)
    #: Why it was not begun, or was given up.
    failure: str | None = None

    def wait(self, deadline: float = 0.0) -> bool:
        """Whether it has ended by then."""
        return all(
            call.reached(True) or (deadline and call.wait(True, deadline - time.monotonic()))
            for _, call in self.calls
        )

    def cancel(self) -> None:
        for _, call in self.calls:
            call.cancel()


class Transfers:
    def __init__(
        self, link: Link, groups: Groups, own: set[int], timeout: float, stats: Recorder
    ) -> None:
        """`own` are the groups of which this rank has layers."""
        self._link, self._groups, self._own = link, groups, own
        self._timeout, self._stats = timeout, stats
        self.loads: list[Transfer] = []
        self.saves: list[Transfer] = []

    def start(self, order: Order, *, saving: bool, allowed: bool) -> None:
        transfer, client = Transfer(order), self._link.client
        if client and order.is_legacy:
            client = client.legacy
        (self.saves if saving else self.loads).append(transfer)
        if client is None or not allowed:
            transfer.failure = "node_away" if allowed else "weights_changed"
            return
        number = self._groups.number
        try:
            for run in (each for each in order.runs if each.group in self._own):
                keys = client.keys(order.scope, number(run.group), run.keys)
                if run.parent:
                    group, key = run.parent
                    keys = keys.after(client.keys(order.scope, number(group), [key]))
                call = client.copy(keys, number(run.group), run.pages, self._timeout, saving=saving)
                transfer.calls.append((run, call))
        except Error as problem:
            transfer.failure = "failed"
            self._link.on_failure(problem)

    def take_loads(self) -> list[tuple[Order, int | None]]:
        """Those that have ended. One that fell short has the most tokens that could be had."""
        ended, self.loads = self._split(self.loads)
        outcomes = []
        for load in ended:
            limits = [0] if load.failure else []
            for run, count in self._counts(load, "load"):
                group = self._groups.all[run.group]
                if count < len(run.keys):
                    # A tail that is missing leaves the checkpoints before it.
                    blocks = count if group.kind == "full" else len(run.keys) - 1
                    limits.append((run.first + blocks) * group.block_size)
            outcomes.append((load.order, min(limits, default=None)))
        return outcomes

    def take_saves(self) -> None:
        ended, self.saves = self._split(self.saves)
        for save in ended:
            if any(count < len(run.keys) for run, count in self._counts(save, "save")):
                save.failure = save.failure or "no_room"
            if save.failure is None:
                self._stats.count("saves")
            else:
                self._stats.count("dropped_saves", save.failure)
                self._stats.warn_once("Towpath drops saves", _DROPS[save.failure])

    def end_saves(self, timeout: float, reason: str, pages: set[int] | None = None) -> None:
        """Returns once no save reads these pages, or any, and leaves its other runs to go on."""
        deadline = time.monotonic() + timeout
        late = [
            (save, call)
            for save in self.saves
            for run, call in save.calls
            if not (call.reached(True) or (pages is not None and pages.isdisjoint(run.pages)))
            and not call.wait(True, deadline - time.monotonic())
        ]
        if late:
            self._link.on_failure(DeadlineExceeded(f"a save did not end within {timeout} s"))
        for save, call in late:
            save.failure = reason
            call.cancel()
        for _, call in late:
            _waiting.block(call)

    @staticmethod
    def _split(transfers: list[Transfer]) -> tuple[list[Transfer], list[Transfer]]:
        ended: list[Transfer] = []
        others: list[Transfer] = []
        for each in transfers:
            (ended if each.wait() else others).append(each)
        return ended, others

    def _counts(self, transfer: Transfer, operation: str) -> list[tuple[Run, int]]:
        counts = []
        for run, call in transfer.calls:
            try:
                counts.append((run, call.count()))
            except Error as problem:
                counts.append((run, 0))
                transfer.failure = transfer.failure or "failed"
                if problem.code != "cancelled":
                    self._link.on_failure(problem)
        if transfer.calls and not transfer.failure:
            self._stats.time(operation, max(call.seconds() for _, call in transfer.calls))
            self._link.note_connection()
        return counts
