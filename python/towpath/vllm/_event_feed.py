"""Follows what the engine's node holds, and publishes it as vLLM's KV events.

The scheduler's thread only describes its requests. A thread of this class does the rest, and alone
touches the table of blocks. It asks the node where each new block is, and from then on reads the
node's list of changes. Whenever that list cannot be relied on, it asks for every block again.
"""

import collections
import functools
import struct
import threading
import time
from typing import Any

from towpath._block_link import result_of, side_by_side
from towpath._block_threads import starting
from towpath._errors import Error, Unsupported
from towpath.vllm._announcer import Announcer
from towpath.vllm._client import Client
from towpath.vllm._event_blocks import NOWHERE, Block, Blocks
from towpath.vllm._event_chains import Chain, Describer
from towpath.vllm._event_outlet import Outlet
from towpath.vllm._groups import Groups
from towpath.vllm._link import Link
from towpath.vllm._settings import Settings
from towpath.vllm._stats import Recorder
from towpath.vllm._stays import Stay

_POLL_SECONDS = 0.1
# The thread competes with the scheduler for Python's lock, so it works a backlog off in rounds of
# a few milliseconds, and pauses after each.
_BLOCKS_A_ROUND = 512
_PAUSE_SECONDS = 0.01
# A node of an older release is asked again after this long, since it may have been upgraded.
_OLD_NODE_SECONDS = 5.0
# More chains than this wait only while the node hangs. The oldest are then never announced.
_MAX_WAITING_CHAINS = 8192

_NO_EVENTS = "Towpath publishes no KV events"


class EventFeed:
    # This follows from `start`.
    _link: Link

    def __init__(
        self, outlet: Outlet, settings: Settings, groups: Groups, manager: Any, stats: Recorder
    ) -> None:
        self._outlet, self._groups, self._stats = outlet, groups, stats
        self._timeout = settings.lookup_timeout
        self._describer = Describer(groups, manager)
        self._chains: collections.deque[Chain] = collections.deque(maxlen=_MAX_WAITING_CHAINS)
        self._blocks = Blocks(settings.max_event_blocks)
        self._announcer = Announcer(self._blocks)
        self._stopping = threading.Event()
        self._thread: threading.Thread | None = None
        #: The revision that the engine loads blocks of, or None while its weights are not known.
        self.revision: str | None = None
        #: The node's incarnation and the revision that the table is for, or None if all is nowhere.
        self._following: tuple[int, str] | None = None
        self._cursor = self._clears = 0
        self._is_old_until = 0.0

    @classmethod
    def if_wanted(
        cls, config: Any, settings: Settings, groups: Groups, manager: Any, stats: Recorder
    ) -> "EventFeed | None":
        """Call it while vLLM makes its scheduler."""
        events = config.kv_events_config
        is_on = events and events.enable_kv_cache_events and events.publisher != "null"
        # An engine that never loads gains nothing from a request whose prefix is on its node.
        if not (is_on and settings.max_event_blocks and config.kv_transfer_config.is_kv_consumer):
            return None
        if not groups.trunk:
            stats.warn_once(_NO_EVENTS, "routers follow only full attention, and no layer has that")
            return None
        if (outlet := Outlet.find()) is None:
            stats.warn_once(_NO_EVENTS, "vLLM's scheduler has no kv_event_publisher")
            return None
        return cls(outlet, settings, groups, manager, stats)

    def start(self, link: Link) -> None:
        self._link = link
        thread = threading.Thread(target=self._run, name="towpath-events", daemon=True)
        try:
            with starting(thread.name):
                thread.start()
        except Error as problem:
            self._stats.warn_once(_NO_EVENTS, str(problem))
        else:
            self._thread = thread

    def on_scheduled(self, stay: Stay) -> None:
        if self._thread:
            self._chains.extend(self._describer.new_chains(stay))

    def stop(self) -> None:
        """Does not wait. Closing the link then ends a call that the thread may be waiting for."""
        self._stopping.set()

    def join(self) -> None:
        if self._thread:
            self._thread.join()

    def _run(self) -> None:
        pause = 0.0
        while not self._stopping.wait(pause):
            try:
                self._round()
            # If this thread ended, routers would rely on its last events for good.
            except Exception as problem:
                if not self._stopping.wait(_POLL_SECONDS):
                    self._stats.warn_once("Towpath has failed to publish KV events", repr(problem))
                    self._blocks.ask_again()
            pause = _PAUSE_SECONDS if self._blocks.has_unasked else _POLL_SECONDS

    def _round(self) -> None:
        if (clears := self._outlet.clears) != self._clears:
            self._clears = clears
            self._announcer.on_cleared()
        for _ in range(len(self._chains)):
            self._blocks.learn(self._chains.popleft())
        if not self._follow_node():
            self._follow(None)
            for block in self._blocks.take_unasked(_BLOCKS_A_ROUND):
                self._blocks.locate(block, None, NOWHERE)
        self._blocks.trim()
        self._outlet.publish(self._announcer.take_events(), clears)

    def _follow_node(self) -> bool:
        """False if the engine can count on none of the node's blocks now."""
        client, revision = self._link.client, self.revision
        if client is None or revision is None or time.monotonic() < self._is_old_until:
            return False
        try:
            self._read_changes(client, revision)
            self._ask(client, revision, self._blocks.take_unasked(_BLOCKS_A_ROUND))
        except Unsupported:
            self._is_old_until = time.monotonic() + _OLD_NODE_SECONDS
            self._stats.warn_once(_NO_EVENTS, "its node is too old to list its changes; upgrade it")
            return False
        except Error as problem:
            if not self._stopping.is_set():
                self._link.on_failure(problem)
            return False
        return True

    def _read_changes(self, client: Client, revision: str) -> None:
        node, self._cursor, is_complete, tags, places = result_of(
            lambda: client.cache.changes(self._cursor, self._timeout)
        )
        if not is_complete:
            self._following = None
        if self._following == (node, revision):
            self._blocks.apply(zip(_unpack(tags), places, strict=True))
        self._follow((node, revision))

    def _follow(self, wanted: tuple[int, str] | None) -> None:
        if self._following != wanted:
            self._following = wanted
            self._blocks.ask_again()

    def _ask(self, client: Client, revision: str, blocks: list[Block]) -> None:
        batches: dict[tuple[str | None, int], list[Block]] = {}
        for block in blocks:
            batches.setdefault((block.origin.salt, block.origin.group), []).append(block)
        made = [
            client.keys_of(revision, salt, self._groups.number(group), [each.key for each in batch])
            for (salt, group), batch in batches.items()
        ]
        calls = (functools.partial(client.cache.places, keys, self._timeout) for keys in made)
        with side_by_side(calls) as answers:
            for batch, keys, places in zip(batches.values(), made, answers, strict=True):
                for block, tag, place in zip(batch, _unpack(keys.tags()), places, strict=True):
                    self._blocks.locate(block, tag, place)


def _unpack(tags: bytes) -> tuple[int, ...]:
    return struct.unpack(f"<{len(tags) // 8}Q", tags)
