"""Takes the remote experts out of a checkpoint's tensors, before any model's loader sees them.

Each family has its own loader, and many fail on a tensor that has no parameter. vLLM maps a
checkpoint's files, so a tensor that is dropped here is not read either.
"""

import re
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import Any

_LAYER = r"(?:^|\.)(?:layers|blocks|h)\.(?P<layer>\d+)\.(?:\w+\.)*?"
_ONE_EXPERT = r"experts\.(?P<id>\d+)\."
_STACKED = r"experts\.(?:\w+_proj|w\d|fc\d|mlp\.)|\w*moe\.(?:in|out)put_linear\.|moe\.\w+_proj\."
_EXPERTS = re.compile(f"{_LAYER}(?:{_ONE_EXPERT}|{_STACKED})")
#: These number their layers from 0 too, and may have experts of their own.
OTHER_TOWER = re.compile(r"(?:^|\.)(?:vis(?:ion|ual)|audio)\w*\..*\b\d+\.")


def local_part(
    weights: Iterable[tuple[str, Any]],
    local_layers: Collection[int],
    local_ids: Sequence[int],
    experts: int,
) -> Iterator[tuple[str, Any]]:
    """Outside `local_layers`, it looks like a checkpoint with only `local_ids`, numbered from 0."""
    positions = {number: position for position, number in enumerate(local_ids)}
    for name, tensor in weights:
        match = _EXPERTS.search(name)
        if not match or int(match["layer"]) in local_layers or OTHER_TOWER.search(name):
            yield name, tensor
        elif match["id"] is not None:
            if (position := positions.get(int(match["id"]))) is not None:
                yield f"{name[: match.start('id')]}{position}{name[match.end('id') :]}", tensor
        elif positions:
            yield name, _select(tensor, local_ids) if tensor.shape[:1] == (experts,) else tensor


def is_remote(name: str, local_layers: Collection[int]) -> bool:
    match = _EXPERTS.search(name)
    return bool(match and int(match["layer"]) not in local_layers and not OTHER_TOWER.search(name))


def _select(stacked: Any, ids: Sequence[int]) -> Any:
    # Indexing by a list is not implemented for every quantised dtype.
    selected = stacked.new_empty((len(ids), *stacked.shape[1:]))
    for position, number in enumerate(ids):
        selected[position] = stacked[number]
    return selected
