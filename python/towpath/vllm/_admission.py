"""Keeps loads from bringing vLLM's scheduler to a standstill.

vLLM cannot preempt a request that waits for its load or its first step. It reserves pages so that
such requests can go on, but in two cases it counts them wrongly, and would wait for ever.
"""

from typing import Any, NamedTuple

from towpath.vllm._groups import Groups


class _Pages(NamedTuple):
    held: int
    #: What the request needs besides, before vLLM lets it run.
    needed: int


class Admission:
    def __init__(self, config: Any, groups: Groups, pages: int) -> None:
        self._groups = groups
        # Page 0 is never given out.
        self._pages = pages - 1
        self._step_tokens = config.scheduler_config.max_num_batched_tokens
        self._drafts = config.num_speculative_tokens
        self._loading: dict[str, _Pages] = {}
        #: The requests that have lost their pages to a failed load.
        self._failed: set[str] = set()
        self._offered_in_vain: set[str] = set()
        self._is_standing = False

    def must_wait(self, request: Any, hit: int) -> bool:
        """vLLM reserves nothing for the sliding windows of a loaded request, so several loads could
        take the pages that each needs for its first step."""
        if not self._loading:
            return False
        all_loads = [*self._loading.values(), self._count(request, hit)]
        held = sum(each.held for each in all_loads)
        return held + max(each.needed for each in all_loads) > self._pages

    def must_compute(self, request: Any) -> bool:
        """vLLM goes on reserving pages for a request whose load has failed, and admits no load that
        needs them, not even that request's next one. It does admit a request that computes."""
        if not (self._is_standing and self._failed):
            return False
        was_offered = request.request_id in self._offered_in_vain
        self._offered_in_vain.add(request.request_id)
        return was_offered

    def on_load(self, request: Any, hit: int) -> None:
        self._loading[request.request_id] = self._count(request, hit)

    def on_failed_load(self, request_id: str) -> None:
        self._loading.pop(request_id, None)
        self._failed.add(request_id)

    def forget(self, request_id: str) -> None:
        """The request has pages for its first step, or for another load, or has ended."""
        self._loading.pop(request_id, None)
        self._failed.discard(request_id)
        self._offered_in_vain.discard(request_id)

    def on_step(self, is_empty: bool) -> None:
        self._is_standing = is_empty and not self._loading

    def _count(self, request: Any, hit: int) -> _Pages:
        held = needed = 0
        rest = request.num_tokens - hit
        for group in self._groups.all:
            held += hit // group.block_size - group.first_needed(hit)
            if group.kind == "state":
                # There is a state for each draft, and one may be set aside as a checkpoint.
                held += self._drafts
                needed += 2 + self._drafts
            else:
                tokens = rest if group.kind == "full" else min(rest, self._step_tokens)
                needed += -(-(tokens + 2 * self._drafts) // group.block_size)
        return _Pages(held, needed)
