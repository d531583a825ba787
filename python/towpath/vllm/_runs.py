"""Decides which of a request's blocks to load and to save, and which descend from which.

The node evicts a block only after its descendants, and for a model with several groups straight
after the last. So a checkpoint's tails form one chain, which hangs from the trunk's block at that
position. They go together, and take along the part of the trunk that no other checkpoint needs.
"""

from collections.abc import Sequence
from typing import Any

from towpath.vllm._groups import Group, Groups
from towpath.vllm._keys import RequestKeys
from towpath.vllm._messages import Run

#: A request's pages, for each group. Page 0 holds nothing, and stands for a block that is not kept.
Pages = Sequence[Sequence[int]]
Parent = tuple[int, bytes] | None


class Planner:
    """For one request, from when it gets pages until it ends or is preempted."""

    def __init__(self, groups: Groups, keys: RequestKeys, interval: int | None) -> None:
        """`interval` is vLLM's `prefix_cache_retention_interval`."""
        self._groups, self._keys, self._interval = groups, keys, interval
        #: Positions at which other requests have left this one's prefix.
        self.junctions: set[int] = set()
        #: The last position at which a hit on what has been saved can end.
        self.servable = 0
        #: Up to where checkpoints have been considered, and each group's blocks saved.
        self._considered = 0
        self._saved = dict.fromkeys(groups.all, 0)
        self._last_checkpoint = 0
        #: Positions at which a step has ended, and so left a state in the request's pages.
        self._step_ends: list[int] = []
        self._resumed_at = 0

    def load(self, pages: Pages, local: int, hit: int) -> list[Run]:
        """Everything for which vLLM has made room."""
        runs, parent = [], self._trunk_block(local)
        for group in (*self._groups.trunk, *self._groups.tails):
            own, end = pages[group.index], hit // group.block_size
            first = next((at for at in range(local // group.block_size, end) if own[at]), end)
            if first < end:
                runs.append(self._run(group, first, own[first:end], parent))
                parent = group.index, runs[-1].keys[-1]
        return runs

    def resume_at(self, tokens: int) -> None:
        """The request starts here, and its pages have no tails of earlier positions."""
        self._resumed_at = tokens

    def note_step_end(self, tokens: int) -> None:
        if self._groups.states and tokens and tokens % self._groups.alignment == 0:
            self._step_ends.append(tokens)

    def has_work(self, known: int) -> bool:
        return self._groups.floor(known) > self._considered or bool(self._step_ends)

    def save(
        self, request: Any, pages: Pages, known: int, offers: dict[int, dict[int, int]]
    ) -> list[Run]:
        """After this step, `known` tokens will have their final keys and values. `offers` has
        vLLM's own checkpoints: for each position, each group's page."""
        groups, end = self._groups, self._groups.floor(known)
        if groups.states:
            states = self._states(pages, end) | offers
            checkpoints = [(at, at) for at in sorted(states) if at > self._last_checkpoint]
            # Past the last checkpoint the trunk would serve no hit.
            reach = max([self._last_checkpoint, *states])
            trunk_end = min(end, reach + groups.dropped * groups.alignment) if reach else 0
        else:
            states, trunk_end = {}, end
            checkpoints = self._window_checkpoints(request, end) if groups.tails else []
        self._considered = max(self._considered, end)
        runs = self._trunk(pages, trunk_end)
        for since, at in checkpoints:
            runs += self._tails(pages, since, at, states.get(at, {}))
        saved = trunk_end if groups.trunk else end
        self.servable = saved - groups.dropped * groups.alignment
        if groups.tails:
            self.servable = min(self.servable, self._last_checkpoint)
        return runs

    def _states(self, pages: Pages, end: int) -> dict[int, dict[int, int]]:
        # With asynchronous scheduling, the last token of a step is known only a step later.
        due = [at for at in self._step_ends if at <= end]
        self._step_ends = self._step_ends[len(due) :]
        return {
            at: {
                each.index: pages[each.index][at // each.block_size - 1]
                for each in self._groups.states
            }
            for at in due
        }

    def _window_checkpoints(self, request: Any, end: int) -> list[tuple[int, int]]:
        """The first and last of each stretch of checkpoints whose windows touch.

        A window can be kept anywhere. The powers of two give a prompt that leaves this one at least
        half of what they share, and that prompt adds a checkpoint where it left.
        """
        groups, step = self._groups, self._groups.alignment
        prompt_end = groups.prompt_end(request.num_prompt_tokens)
        stretches: list[tuple[int, int]] = []
        for at in range(self._considered + step, end + 1, step):
            is_wanted = (
                at >= prompt_end
                or at in (self._resumed_at, *self.junctions)
                or (at // step).bit_count() == 1
                or self._interval is None
                or (self._interval and at % self._interval == 0)
            )
            if not is_wanted or at < self._resumed_at:
                continue
            first, last = stretches[-1] if stretches else (0, 0)
            # The window of a hit is on the node already, in a chain that new blocks must not join.
            if last > self._resumed_at and all(
                each.first_needed(at) * each.block_size <= last for each in groups.tails
            ):
                stretches[-1] = first, at
            else:
                stretches.append((at, at))
        return stretches

    def _trunk(self, pages: Pages, end: int) -> list[Run]:
        runs: list[Run] = []
        for group in self._groups.trunk:
            first, last = self._saved[group], end // group.block_size
            if first < last:
                parent = self._trunk_block(first * group.block_size)
                if runs:
                    parent = runs[-1].group, runs[-1].keys[-1]
                runs.append(self._run(group, first, pages[group.index][first:last], parent))
                self._saved[group] = last
        return runs

    def _tails(self, pages: Pages, since: int, at: int, states: dict[int, int]) -> list[Run]:
        """Of the checkpoints from `since` to `at`. Nothing if vLLM no longer has all of them."""
        runs, parent = [], self._trunk_block(at)
        for group in self._groups.tails:
            first = max(group.first_needed(since), self._saved[group])
            end = at // group.block_size
            own = pages[group.index][first:end]
            if group.kind == "state":
                own = [states.get(group.index, 0)]
            if not all(own):
                return []
            if own:
                runs.append(self._run(group, first, own, parent))
                parent = group.index, runs[-1].keys[-1]
        for group in self._groups.tails:
            self._saved[group] = at // group.block_size
        self._last_checkpoint = at
        return runs

    def _run(self, group: Group, first: int, pages: Sequence[int], parent: Parent) -> Run:
        keys = self._keys.between(group.block_size, first, first + len(pages))
        return Run(group.index, first, keys, list(pages), parent)

    def _trunk_block(self, tokens: int) -> Parent:
        """The block of the trunk that ends at this position, and descends from all earlier ones."""
        if not (tokens and self._groups.trunk):
            return None
        group = self._groups.trunk[-1]
        end = tokens // group.block_size
        return group.index, self._keys.between(group.block_size, end - 1, end)[0]
