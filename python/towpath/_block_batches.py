"""Sorts keys that need not follow each other into the few batches that a node's calls take."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from towpath._block_pins import Key


class Batch(NamedTuple):
    #: Indices into the caller's keys.
    places: Sequence[int]
    #: Whether each key continues the one before it. If not, none has a parent.
    chained: bool = True
    parent: Key | None = None

    def part(self, keys: Sequence[Key], start: int, end: int) -> "Batch":
        parent = keys[self.places[start - 1]] if start and self.chained else self.parent
        return Batch(self.places[start:end], self.chained, parent)


def batches_of(
    keys: Sequence[Key], parents: Sequence[Key | None], places: Iterable[int]
) -> list[Batch]:
    """One batch for each chain, and one for all keys that have neither parent nor child."""
    chains: list[list[int]] = []
    by_last_key: dict[Key | None, list[int]] = {}
    for place in places:
        chain = by_last_key.pop(parents[place], None)
        if chain is None:
            chains.append(chain := [])
        chain.append(place)
        by_last_key[keys[place]] = chain
    batches, lone = [], []
    for chain in chains:
        if len(chain) == 1 and parents[chain[0]] is None:
            lone.append(chain[0])
        else:
            batches.append(Batch(chain, True, parents[chain[0]]))
    return [Batch(lone, False), *batches] if lone else batches
