"""Decides at each step which requests' blocks can be trusted, and are ready to be saved."""

from typing import Any

from towpath.vllm._groups import Groups
from towpath.vllm._handoff import parameter
from towpath.vllm._messages import Order, Stamp, Step
from towpath.vllm._runs import Pages
from towpath.vllm._stats import Recorder
from towpath.vllm._stays import Stay

#: vLLM's checkpoints of a request's states, each with its group, page and position.
Offers = list[tuple[int, int, int]]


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


class Saver:
    def __init__(self, config: Any, groups: Groups, manager: Any, stats: Recorder) -> None:
        self._config, self._groups, self._manager, self._stats = config, groups, manager, stats
        self._role = config.kv_transfer_config
        # A draft model that looks several tokens ahead computes the last ones again.
        self._unsettled = max(config.num_prefill_lookahead_tokens - 1, 0)
        self.stamps = PageStamps(groups)

    def plan(self, output: Any, stays: dict[str, Stay], step: Step) -> None:
        """Adds to `step` the saves that follow from vLLM's schedule, and the pages it reuses."""
        for request_id in output.preempted_req_ids or ():
            self._on_preempted(stays.get(request_id))
        self._stamp_new_pages(output, stays, step)
        state = output.kv_connector_block_state
        offers = state.boundary_state_offloads if state else {}
        for request_id, tokens in output.num_scheduled_tokens.items():
            self._on_scheduled(stays[request_id], tokens, offers.get(request_id, []), step)
        for request_id in offers.keys() - output.num_scheduled_tokens.keys():
            if (stay := stays.get(request_id)) and stay.scheduled is not None:
                self._plan_save(stay, 0, offers[request_id], step)

    def ask_for_prompts_state(self, request: Any, passed: int) -> None:
        """With `prefix_match_unit`, vLLM may keep a prompt's last state only inside a block."""
        needs_asking = self._groups.states and self._config.cache_config.prefix_match_unit
        if needs_asking and request.shared_prefix_boundary <= passed:
            request.shared_prefix_boundary = self._groups.prompt_end(request.num_prompt_tokens)

    def _stamp_new_pages(self, output: Any, stays: dict[str, Stay], step: Step) -> None:
        running = output.scheduled_cached_reqs
        for request_id, added in zip(running.req_ids, running.new_block_ids, strict=True):
            if added and request_id not in running.resumed_req_ids:
                step.reused |= self.stamps.stamp(added, stays[request_id].stamp)
        for copy in output.kv_cache_block_copies or ():
            self.stamps.copy(copy.src_block_id, copy.dst_block_id)
            step.reused.add(copy.dst_block_id)
        step.reused.update(output.new_block_ids_to_zero or ())

    def _on_preempted(self, stay: Stay | None) -> None:
        # By priority, vLLM can preempt a request that it has just scheduled, and keeps in its cache
        # the blocks that this step would have computed.
        if stay and stay.scheduled and self._config.scheduler_config.policy == "priority":
            cached = self._manager.get_computed_blocks(stay.request)[0]
            self.stamps.stamp(cached.get_block_ids(), None, stay.scheduled)

    def _on_scheduled(self, stay: Stay, tokens: int, offers: Offers, step: Step) -> None:
        request = stay.request
        if stay.scheduled is None:
            self._on_first_step(stay)
        start, prompt = request.num_computed_tokens, request.num_prompt_tokens
        stay.scheduled = min(start + tokens, request.num_tokens)
        self.ask_for_prompts_state(request, start + tokens)
        if self._has_settled_state(request, start + tokens):
            stay.planner.note_step_end(start + tokens)
        self._plan_save(stay, tokens, offers, step)
        # A proxy that passes nothing on can only rely on the blocks being there with the answer.
        if not self._role.is_kv_consumer and start < prompt <= start + tokens:
            step.waits_for_saves |= not parameter(request, "do_remote_decode")

    def _has_settled_state(self, request: Any, position: int) -> bool:
        """Where drafts may be rejected, a state is put right only some steps later."""
        return self._config.speculative_config is None or position <= request.num_prompt_tokens

    def _on_first_step(self, stay: Stay) -> None:
        request = stay.request
        start, pages = request.num_computed_tokens, self._manager.get_block_ids(request.request_id)
        reason = None
        if not self.stamps.are(pages, stay.stamp, start):
            reason = "stale_prefix"
        elif start >= stay.local + self._groups.alignment and stay.allocations == 1:
            reason = "unchecked_prefix"
        if reason:
            stay.count_bypass(self._stats, reason)
            stay.stamp = None
            self.stamps.stamp(pages, None, stay.local)
        stay.planner.resume_at(start)
        # The state of a hit is saved too, since the node may lack what vLLM's own cache had.
        if start == stay.local:
            stay.planner.note_step_end(start)
        stay.planner.junctions.add(self._groups.floor(request.shared_prefix_boundary))

    def _plan_save(self, stay: Stay, tokens: int, offers: Offers, step: Step) -> None:
        request = stay.request
        # Tokens beyond num_tokens are drafts, or not yet sampled.
        known = min(request.num_computed_tokens + tokens - self._unsettled, request.num_tokens)
        may_save = self._role.is_kv_producer and stay.stamp and not stay.bypass
        if not (may_save and (offers or stay.planner.has_work(known))):
            return
        pages = self._manager.get_block_ids(request.request_id)
        offered: dict[int, dict[int, int]] = {}
        for group, page, position in offers:
            # An offered page may have been given to another request since.
            is_held = page in pages[group] and position % self._groups.alignment == 0
            if is_held and self._has_settled_state(request, position):
                offered.setdefault(position, {})[group] = page
        if runs := stay.planner.save(request, pages, known, offered):
            step.saves.append(Order(request.request_id, stay.scope, runs))
