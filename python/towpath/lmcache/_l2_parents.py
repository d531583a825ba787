"""Which chunk continues which, so that the node evicts a prompt's end before its beginning."""

import collections
import threading
from collections.abc import Sequence
from typing import Any

_REMEMBERED_KEYS = 1 << 16


def names_of(keys: Sequence[Any]) -> list[bytes]:
    """All of each key but its model and salt, which the node knows by name."""
    identities = (key.identity for key in keys)
    return [b"%d:%d:%b" % (at.kv_rank, at.object_group_id, at.chunk_hash) for at in identities]


def parents_by_order(keys: Sequence[Any], names: Sequence[bytes]) -> list[bytes | None]:
    """LMCache lists the chunks of each rank and object group in the order of their tokens."""
    latest: dict[tuple[object, ...], bytes] = {}
    parents = []
    for key, name in zip(keys, names, strict=True):
        at = key.identity
        row = (at.model_name, at.cache_salt, at.kv_rank, at.object_group_id)
        parents.append(latest.get(row))
        latest[row] = name
    return parents


class Parents:
    """A store may start in the middle of a prompt, and may hold the chunks of several.

    The lookup before it had one whole prompt, so the parents of what that missed are kept here.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._known: collections.OrderedDict[bytes, bytes | None] = collections.OrderedDict()

    def learn(
        self, names: Sequence[bytes], parents: Sequence[bytes | None], found: Sequence[bool]
    ) -> None:
        with self._lock:
            for name, parent, was_found in zip(names, parents, found, strict=True):
                if not was_found:
                    self._known[name] = parent
                    self._known.move_to_end(name)
            while len(self._known) > _REMEMBERED_KEYS:
                self._known.popitem(last=False)

    def of_store(self, keys: Sequence[Any], names: Sequence[bytes]) -> list[bytes | None]:
        guesses = parents_by_order(keys, names)
        return [self._known.get(name, guess) for name, guess in zip(names, guesses, strict=True)]
