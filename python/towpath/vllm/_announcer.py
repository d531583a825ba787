"""Turns changes of blocks' places into KV events.

The indexes of llm-d and Dynamo set three rules:
- They count stores and removals, so each store of a hash in a medium needs exactly one removal.
- llm-d drops a store whose parent it does not know. So parents come first, a block that moves is
  stored before it is removed, and one that was announced before an ancestor is announced again.
- `AllBlocksCleared` empties every medium, although vLLM means only its own cache.
"""

import array
import operator
from collections.abc import Iterable
from typing import Any

from vllm.distributed.kv_events import MEDIUM_CPU, MEDIUM_STORAGE, BlockRemoved, BlockStored

from towpath.vllm._event_blocks import MEMORY, NOWHERE, Block, Blocks, Name

#: Blocks, each with the medium that an event names for it.
_Entries = list[tuple[Block, str]]


class Announcer:
    def __init__(self, blocks: Blocks) -> None:
        self._blocks = blocks
        #: The announced blocks that are not rooted, by their parent.
        self._orphans: dict[Name, list[Block]] = {}

    def on_cleared(self) -> None:
        """Routers have forgotten everything."""
        for block in (*self._blocks.all.values(), *self._blocks.take_changed()):
            block.medium, block.is_rooted = None, False
        self._orphans.clear()
        self._blocks.ask_again()

    def take_events(self) -> list[Any]:
        gone: _Entries = []
        stored: _Entries = []
        moved: _Entries = []
        for block in sorted(self._blocks.take_changed(), key=operator.attrgetter("depth")):
            medium = {NOWHERE: None, MEMORY: MEDIUM_CPU}.get(block.place, MEDIUM_STORAGE)
            if medium == block.medium:
                continue
            if block.medium:
                (moved if medium else gone).append((block, block.medium))
            if medium:
                stored.append((block, medium))
            self._set_medium(block, medium)
        events = _removals(gone) + _stores(stored) + _removals(moved)
        adopted = self._adopt(block for block, _ in stored if block.is_rooted)
        return events + _removals(adopted) + _stores(adopted)

    def _set_medium(self, block: Block, medium: str | None) -> None:
        if block.parent and block.medium and not block.is_rooted:
            siblings = self._orphans[block.parent]
            siblings.remove(block)
            if not siblings:
                del self._orphans[block.parent]
        block.medium, block.is_rooted = medium, medium is not None
        if medium and block.parent:
            parent = self._blocks.all.get(block.parent)
            block.is_rooted = parent is not None and parent.is_rooted
            if not block.is_rooted:
                self._orphans.setdefault(block.parent, []).append(block)

    def _adopt(self, rooted: Iterable[Block]) -> _Entries:
        """The orphans that descend from these blocks, parents first. They are now rooted too."""
        adopted: _Entries = []
        parents = list(rooted) if self._orphans else []
        while parents:
            for child in self._orphans.pop(parents.pop().name, ()):
                assert child.medium is not None
                child.is_rooted = True
                adopted.append((child, child.medium))
                parents.append(child)
        return adopted


def _stores(entries: _Entries) -> list[Any]:
    """One event for each run of consecutive blocks. Parents must come before their children."""
    events = []
    by_last_block: dict[object, Any] = {}
    for block, medium in entries:
        origin = block.origin
        event = by_last_block.pop((block.parent, origin, medium), None)
        if event is None:
            event = BlockStored(
                block_hashes=[],
                parent_block_hash=block.parent[1] if block.parent else None,
                token_ids=[],
                block_size=origin.block_size,
                lora_id=origin.lora_id,
                medium=medium,
                lora_name=origin.lora_name,
                extra_keys=[],
                group_idx=origin.group,
                kv_cache_spec_kind=origin.kind,
                kv_cache_spec_sliding_window=origin.window,
            )
            events.append(event)
        event.block_hashes.append(block.name[1])
        event.token_ids.extend(array.array("I", block.tokens))
        event.extra_keys.append(block.extra_keys)
        by_last_block[block.name, origin, medium] = event
    return events


def _removals(entries: _Entries) -> list[Any]:
    """Children go before their parents, as they do in vLLM's own cache."""
    hashes: dict[tuple[int, str], list[Any]] = {}
    for block, medium in reversed(entries):
        hashes.setdefault((block.origin.group, medium), []).append(block.name[1])
    return [
        BlockRemoved(block_hashes=listed, medium=medium, group_idx=group)
        for (group, medium), listed in hashes.items()
    ]
