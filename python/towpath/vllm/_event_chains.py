"""Describes a request's blocks as vLLM's own KV events do.

The node knows a block only by its key, and a router only by its tokens and vLLM's hash. A request
is the one place where both are at hand.
"""

import array
from typing import Any, NamedTuple

from vllm.v1.core import kv_cache_utils

from towpath.vllm._groups import Group, Groups
from towpath.vllm._stays import Stay

#: vLLM's hash of a block, in the form that it publishes.
Hash = int | bytes
ExtraKeys = tuple[Any, ...] | None


class Origin(NamedTuple):
    """What all the blocks of a chain have in common."""

    group: int
    block_size: int
    #: vLLM's name for the kind of the group, and its window.
    kind: str
    window: int | None
    salt: str | None
    lora_id: int | None
    lora_name: str | None


class Chain(NamedTuple):
    """Consecutive blocks of one request, from block `first` on."""

    origin: Origin
    #: The digest of the adapter's files, which the keys cover and vLLM's hashes do not.
    adapter_files: str | None
    first: int
    parent: Hash | None
    hashes: list[Hash]
    keys: list[bytes]
    tokens: "array.array[int]"
    extra_keys: list[ExtraKeys]


class Describer:
    """Routers ignore windows and states, so it describes only the groups of full attention."""

    def __init__(self, groups: Groups, manager: Any) -> None:
        self._groups = groups
        self._hash_tokens = manager.block_pool.hash_block_size
        self._kinds = manager.kv_cache_event_metadata

    def new_chains(self, stay: Stay) -> list[Chain]:
        """The request's whole blocks that have not been described yet."""
        start = stay.described
        end = self._groups.floor(len(stay.request.block_hashes) * self._hash_tokens)
        if end <= start or stay.bypass:
            return []
        stay.described = end
        return [self._chain(stay, group, start, end) for group in self._groups.trunk]

    def _chain(self, stay: Stay, group: Group, start: int, end: int) -> Chain:
        request, size, lora = stay.request, group.block_size, stay.request.lora_request
        first, last = start // size, end // size
        kind, window = self._kinds[group.index]
        adapter = (lora.adapter_id, lora.name) if lora else (None, None)
        hashes = kv_cache_utils.resolve_block_hashes(request.block_hashes, self._hash_tokens, size)
        published = kv_cache_utils.maybe_convert_block_hash
        return Chain(
            Origin(group.index, size, kind, window, stay.scope.salt, *adapter),
            stay.scope.adapter[1] if stay.scope.adapter else None,
            first,
            published(hashes[first - 1]) if first else None,
            [published(each) for each in hashes[first:last]],
            stay.keys.between(size, first, last),
            array.array("I", request.all_token_ids[start:end]),
            _extra_keys(request, range(start, end, size)),
        )


def _extra_keys(request: Any, starts: range) -> list[ExtraKeys]:
    found, media = [], 0
    for start in starts:
        keys, media = kv_cache_utils.generate_block_hash_extra_keys(
            request, start, start + starts.step, media
        )
        found.append(keys)
    return list(kv_cache_utils.to_event_extra_keys(found))
