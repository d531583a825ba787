"""The blocks that an engine can describe to routers, and where its node has each of them."""

import collections
import weakref
from collections.abc import Iterable
from dataclasses import dataclass

import msgspec

from towpath.vllm._event_chains import Chain, ExtraKeys, Hash, Origin

#: A block's group and vLLM's hash, which is how routers know it.
Name = tuple[int, Hash]

NOWHERE, MEMORY = 0, 1


@dataclass
class _Adapter:
    files: str | None
    #: Whether the adapter's name has come to stand for other files.
    is_replaced: bool = False


# There are very many of these, and Python's collector would stop the scheduler to look at each.
class Block(msgspec.Struct, eq=False, gc=False):  # type: ignore[call-arg]
    name: Name
    parent: Name | None
    depth: int
    origin: Origin
    adapter: _Adapter | None
    key: bytes
    tokens: bytes
    extra_keys: ExtraKeys
    #: What the node's list of changes calls it, or None until the node has been asked for it.
    tag: int | None = None
    place: int = NOWHERE
    #: The medium in which routers have been told that it is.
    medium: str | None = None
    #: Whether routers have been told of it after all its ancestors.
    is_rooted: bool = False


class Blocks:
    """It also keeps blocks that the node lacks, since a save, another engine or another member of
    the cluster may yet bring them."""

    def __init__(self, limit: int) -> None:
        self._limit = limit
        #: In the order in which they were learned, so parents come before their children.
        self.all: dict[Name, Block] = {}
        #: Each block is in one of these two, which have the least recently used first.
        self._held: collections.OrderedDict[Name, Block] = collections.OrderedDict()
        self._absent: collections.OrderedDict[Name, Block] = collections.OrderedDict()
        #: Blocks share a tag if, for example, one adapter goes by two names.
        self._by_tag: dict[int, tuple[Block, ...]] = {}
        self._adapters: weakref.WeakValueDictionary[str, _Adapter] = weakref.WeakValueDictionary()
        self._unasked: collections.deque[Block] = collections.deque()
        self._changed: list[Block] = []

    @property
    def has_unasked(self) -> bool:
        return bool(self._unasked)

    def learn(self, chain: Chain) -> None:
        origin, adapter = chain.origin, self._adapter_of(chain)
        if adapter and adapter.files != chain.adapter_files:
            return
        parent = None if chain.parent is None else (origin.group, chain.parent)
        for at, key in enumerate(chain.keys):
            name = origin.group, chain.hashes[at]
            block = self.all.get(name)
            if block is not None and block.key == key and block.adapter is adapter:
                self._queue_of(block).move_to_end(name)
            else:
                if block is not None:
                    self._forget(block)
                tokens = chain.tokens[at * origin.block_size : (at + 1) * origin.block_size]
                content = key, tokens.tobytes(), chain.extra_keys[at]
                block = Block(name, parent, chain.first + at, origin, adapter, *content)
                self.all[name] = self._absent[name] = block
                self._unasked.append(block)
            parent = block.name

    def trim(self) -> None:
        """Forgets what is over the limit. Absent blocks go first, but for a quarter of the limit,
        which leaves new ones the time to be saved."""
        while len(self.all) > self._limit:
            is_crowded = len(self._absent) > self._limit // 4
            self._forget(next(iter((self._absent if is_crowded else self._held).values())))

    def ask_again(self) -> None:
        """For when any block's place may be out of date."""
        self._unasked = collections.deque(self.all.values())

    def take_unasked(self, count: int) -> list[Block]:
        """The caller must `locate` each of them, or else call `ask_again`."""
        taken = []
        for _ in range(min(count, len(self._unasked))):
            block = self._unasked.popleft()
            if self.all.get(block.name) is not block:
                continue
            if block.adapter and block.adapter.is_replaced:
                self._forget(block)
            else:
                taken.append(block)
        return taken

    def locate(self, block: Block, tag: int | None, place: int) -> None:
        self._set_tag(block, tag)
        self._move(block, place)

    def apply(self, changes: Iterable[tuple[int, int]]) -> None:
        """Takes a tag and a place for each change on the node, to any engine's blocks."""
        for tag, place in changes:
            for block in self._by_tag.get(tag, ()):
                self._move(block, place)

    def take_changed(self) -> list[Block]:
        """Those whose place may differ from what routers know. A forgotten one is nowhere."""
        changed, self._changed = self._changed, []
        return changed

    def _adapter_of(self, chain: Chain) -> _Adapter | None:
        if (name := chain.origin.lora_name) is None:
            return None
        known = self._adapters.get(name)
        # Only a new request has the files as they are now.
        if known and known.files != chain.adapter_files and chain.first == 0:
            known.is_replaced, known = True, None
            self.ask_again()
        if known is None:
            known = self._adapters[name] = _Adapter(chain.adapter_files)
        return known

    def _queue_of(self, block: Block) -> collections.OrderedDict[Name, Block]:
        return self._absent if block.place == NOWHERE else self._held

    def _move(self, block: Block, place: int) -> None:
        before = self._queue_of(block)
        block.place = place
        if (after := self._queue_of(block)) is not before:
            after[block.name] = before.pop(block.name)
        if place != NOWHERE or block.medium:
            self._changed.append(block)

    def _set_tag(self, block: Block, tag: int | None) -> None:
        if block.tag is not None and (
            others := tuple(each for each in self._by_tag.pop(block.tag) if each is not block)
        ):
            self._by_tag[block.tag] = others
        block.tag = tag
        if tag is not None:
            self._by_tag[tag] = (*self._by_tag.get(tag, ()), block)

    def _forget(self, block: Block) -> None:
        self.locate(block, None, NOWHERE)
        del self.all[block.name], self._absent[block.name]
