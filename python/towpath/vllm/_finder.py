"""Asks the node for the prefixes of waiting requests, without holding the running ones up."""

import time

from towpath._errors import Error
from towpath._request_id import request_id
from towpath.backends import _submit
from towpath.vllm._groups import Groups
from towpath.vllm._link import Link
from towpath.vllm._lookup import Lookup, Match
from towpath.vllm._messages import Layout
from towpath.vllm._stats import Recorder
from towpath.vllm._stays import Stay

# A request that waits in vLLM's queue is looked up again after this long.
_FRESH_SECONDS = 1.0
# What all the requests of one step may wait for a node that has been answering within this time.
# It saves them a whole step, which would otherwise run half empty.
_STEP_WAIT_SECONDS = 0.001


class Finder:
    def __init__(
        self, link: Link, groups: Groups, layout: Layout, timeout: float, stats: Recorder
    ) -> None:
        self._link, self._groups, self._timeout, self._stats = link, groups, timeout, stats
        # Only the first rank's node is asked. What another lacks shows when a load falls short.
        here = {each.group for each in layout.layers}
        self._asked = [each for each in groups.all if groups.number(each.index) in here]
        self._wait_left = _STEP_WAIT_SECONDS
        self._is_prompt = True

    def on_step(self) -> None:
        self._wait_left = _STEP_WAIT_SECONDS

    def limit(self, stay: Stay) -> int:
        """The longest hit that the request can take."""
        most = self._groups.prompt_end(stay.request.num_tokens)
        return most if stay.limit is None else min(most, self._groups.floor(stay.limit))

    def look_ahead(self, stay: Stay) -> None:
        """Has a recent answer ready for when vLLM asks."""
        self._collect(stay)
        if stay.answer is None or time.monotonic() > stay.answer.began + _FRESH_SECONDS:
            self._ask(stay)

    def match(self, stay: Stay, *, is_idle: bool) -> Match | None:
        """None until the node has answered. If it cannot, the match is what vLLM has."""
        self._collect(stay)
        if (found := self._known(stay)) is None:
            self._ask(stay)
            if stay.asking and self._wait_left > 0 and (self._is_prompt or is_idle):
                began = time.monotonic()
                self._is_prompt = stay.asking.wait(self._wait_left)
                self._wait_left -= time.monotonic() - began
            self._collect(stay)
            found = self._known(stay)
        if found is None and self._link.client is None and not self._link.is_opening:
            return Match(stay.local, stay.local)
        return found

    def _known(self, stay: Stay) -> Match | None:
        return stay.answer.match(stay.local, self.limit(stay)) if stay.answer else None

    def _ask(self, stay: Stay) -> None:
        client = self._link.client
        if stay.asking is not None or client is None or self.limit(stay) <= stay.local:
            return
        span = range(stay.local, stay.request.num_tokens)
        arguments = client, self._groups, self._asked, stay.keys, stay.scope, span, self._timeout
        try:
            # By its id, the node counts a request once, however often it is asked for.
            with request_id(stay.request.request_id):
                stay.asking = _submit(lambda: Lookup(*arguments))
        except Error as problem:
            self._link.on_failure(problem)

    def _collect(self, stay: Stay) -> None:
        lookup = stay.asking
        if lookup is None or not lookup.wait(0):
            return
        stay.asking = None
        try:
            seconds = lookup.finish()
        except Error as problem:
            self._link.on_failure(problem)
        else:
            stay.answer, self._is_prompt = lookup, seconds < _STEP_WAIT_SECONDS
            self._stats.time("lookup", seconds)
            self._link.note_connection()
