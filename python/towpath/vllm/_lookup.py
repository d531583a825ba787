"""Finds the longest prefix of a request that every group can serve."""

import collections
import itertools
import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from towpath import _native
from towpath.vllm._client import Client
from towpath.vllm._groups import Group, Groups
from towpath.vllm._keys import RequestKeys
from towpath.vllm._messages import Scope
from towpath.vllm._stats import TIERS


class Match(NamedTuple):
    """In tokens from the start of the request."""

    hit: int
    #: How far the trunk matches. If that is further, a checkpoint there would have helped.
    shared: int


def longest_match(
    groups: Groups, start: int, limit: int, found: dict[Group, Sequence[bool]]
) -> Match:
    """`found` says of each group's blocks after `start` tokens whether they are stored. A group
    that it leaves out is taken to have all."""
    trunk = [each for each in groups.trunk if each in found]
    for group in trunk:
        flags = found[group]
        leading = flags.index(False) if False in flags else len(flags)
        limit = min(limit, start + (leading - groups.dropped) * group.block_size)
    limit = max(groups.floor(limit), start)
    totals = {
        each: [0, *itertools.accumulate(found[each])] for each in groups.tails if each in found
    }

    def serves(group: Group, tokens: int) -> bool:
        offset = start // group.block_size
        first = max(group.first_needed(tokens) - offset, 0)
        end = tokens // group.block_size - offset
        end += 0 if trunk or group.kind == "state" else groups.dropped
        counts = totals[group]
        return end < len(counts) and counts[end] - counts[first] == end - first

    positions = range(limit, start, -groups.alignment)
    hit = next((at for at in positions if all(serves(each, at) for each in totals)), start)
    return Match(hit, limit if trunk else hit)


class Lookup:
    """One round of calls, for a request's whole blocks after `start` tokens."""

    def __init__(
        self,
        client: Client,
        groups: Groups,
        asked: list[Group],
        keys: RequestKeys,
        scope: Scope,
        span: range,
        timeout: float,
        *,
        is_counted: bool = True,
    ) -> None:
        """`is_counted` says that the trunk's blocks count in the node's hit rate."""
        self.start, self.began = span.start, time.monotonic()
        self._groups, self._is_counted = groups, is_counted
        self._calls: dict[Group, tuple[_native.Call, Callable[[], Any]]] = {}
        for group in asked:
            size = group.block_size
            own = keys.between(size, span.start // size, span.stop // size)
            ask = client.cache.sources if self._has_sources(group) else client.cache.contains
            self._calls[group] = ask(client.keys(scope, groups.number(group.index), own), timeout)
        self._answers: dict[Group, Any] = {}
        self._matches: dict[tuple[int, int], Match | None] = {}
        self._end = span.stop
        # A node seldom has the first release's blocks, and their absence is no second miss.
        self._legacy = client.legacy and Lookup(
            client.legacy, groups, asked, keys, scope, span, timeout, is_counted=False
        )
        #: Whether the answers are those for the first release's blocks, which match further.
        self.is_legacy = False

    def wait(self, seconds: float) -> bool:
        """Whether all calls have ended, within about this long."""
        deadline = time.monotonic() + seconds
        return all(
            call.reached(True) or (seconds and call.wait(True, deadline - time.monotonic()))
            for call in self._all_calls()
        )

    def finish(self) -> float:
        """Takes the answers, and returns how long they took. Raises if a call has failed."""
        self._answers = {group: outcome() for group, (_, outcome) in self._calls.items()}
        if self._legacy:
            self._legacy.finish()
            if self._legacy._longest_hit() > self._longest_hit():
                self._answers, self.is_legacy = self._legacy._answers, True
                self._is_counted = False
        return max(call.seconds() for call in self._all_calls())

    def match(self, local: int, limit: int) -> Match | None:
        """For a request of which vLLM has `local` tokens. None if this lookup cannot tell."""
        if (local, limit) not in self._matches:
            self._matches[local, limit] = self._match(local, limit)
        return self._matches[local, limit]

    def tiers(self, local: int, hit: int) -> dict[str, int]:
        """How many of the hit's tokens were in each tier, by the trunk's blocks."""
        group = next((each for each in self._answers if self._has_sources(each)), None)
        if group is None:
            return {"unknown": hit - local}
        size = group.block_size
        sources = self._answers[group][(local - self.start) // size : (hit - self.start) // size]
        return {TIERS[each]: count * size for each, count in collections.Counter(sources).items()}

    def _has_sources(self, group: Group) -> bool:
        """Whether its answer is the tier of each leading block, or else a flag for every block."""
        return self._is_counted and group.kind == "full"

    def _all_calls(self) -> list[_native.Call]:
        own = [call for call, _ in self._calls.values()]
        return own + self._legacy._all_calls() if self._legacy else own

    def _longest_hit(self) -> int:
        match = self._match(self.start, self._end)
        return match.hit if match else self.start

    def _match(self, local: int, limit: int) -> Match | None:
        found: dict[Group, Sequence[bool]] = {}
        for group, answer in self._answers.items():
            skipped = (local - self.start) // group.block_size
            # The trunk's answer stops at the first missing block, and later ones may be there.
            if not 0 <= skipped <= len(answer):
                return None
            rest = answer[skipped:]
            found[group] = [True] * len(rest) if self._has_sources(group) else rest
        return longest_match(self._groups, local, limit, found)
