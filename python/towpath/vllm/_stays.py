"""A request's stay in the scheduler, and what its pages were computed with."""

from dataclasses import dataclass, field
from typing import Any

from towpath.vllm._groups import Groups
from towpath.vllm._keys import RequestKeys
from towpath.vllm._lookup import Lookup
from towpath.vllm._messages import Scope, Stamp
from towpath.vllm._runs import Pages, Planner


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
    #: Whether it has been offered a hit while nothing could free pages for it.
    was_offered_in_vain: bool = False
    allocations: int = 0
    has_run: bool = False
    #: The reasons for which it has been counted as bypassed.
    counted: set[str] = field(default_factory=set)


class PageStamps:
    """vLLM's prefix cache can outlive an update of the weights or of an adapter, and what is
    computed on top of such a page must not be saved. So each page is stamped when it is allocated,
    whether or not it is ever saved."""

    def __init__(self, groups: Groups) -> None:
        self._groups = groups
        self._stamps: dict[int, Stamp | None] = {}

    def stamp(self, pages: Pages, stamp: Stamp | None, local: int = 0) -> set[int]:
        """Stamps the pages after `local` tokens, and returns them."""
        own = {
            page
            for group in self._groups.all
            for page in pages[group.index][local // group.block_size :]
            if page
        }
        self._stamps.update(dict.fromkeys(own, stamp))
        return own

    def copy(self, source: int, destination: int) -> None:
        self._stamps[destination] = self._stamps.get(source)

    def are(self, pages: Pages, stamp: Stamp | None, tokens: int) -> bool:
        """Whether all pages that hold any of the leading `tokens` have this stamp."""
        return all(
            self._stamps.get(page) == stamp
            for group in self._groups.all
            for page in pages[group.index][: -(-tokens // group.block_size)]
            if page
        )
