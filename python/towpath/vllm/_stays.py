"""A request's stay in the scheduler."""

from dataclasses import dataclass, field
from typing import Any

from towpath.vllm._keys import RequestKeys
from towpath.vllm._lookup import Lookup
from towpath.vllm._messages import Scope, Stamp
from towpath.vllm._runs import Planner
from towpath.vllm._stats import Recorder


@dataclass
class Stay:
    """A request, from when it waits for pages until it ends or is preempted."""

    request: Any
    preemptions: int
    scope: Scope
    keys: RequestKeys
    planner: Planner
    #: Why it has no keys that could be trusted, if that is so.
    bypass: str | None
    #: What its new pages are stamped with, or None if it builds on pages that cannot be trusted.
    stamp: Stamp | None
    #: The leading tokens that vLLM has, or that are being loaded from the node.
    local: int = 0
    #: The lookup that is under way, and the last one that has ended.
    asking: Lookup | None = None
    answer: Lookup | None = None
    #: How many loads it has begun, and the most tokens that another may reach.
    loads: int = 0
    limit: int | None = None
    #: The tokens of its load, by tier.
    tiers: dict[str, int] = field(default_factory=dict)
    handoff_deadline: float | None = None
    allocations: int = 0
    #: How far its steps have been scheduled, or None before the first.
    scheduled: int | None = None
    #: The leading tokens whose blocks have been described for KV events.
    described: int = 0
    #: The reasons for which it has been counted as bypassed.
    counted: set[str] = field(default_factory=set)

    def count_bypass(self, stats: Recorder, reason: str, detail: str = "") -> None:
        if reason not in self.counted:
            self.counted.add(reason)
            stats.bypass(reason, detail)
