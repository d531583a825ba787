"""Sets of layers or experts, written as `towpath experts load` takes them: "0-11,20"."""

import itertools
import re
from collections.abc import Collection, Iterable, Mapping
from typing import Any

from towpath import _arguments

_RANGE = re.compile(r"\s*([0-9]{1,6})(?:-([0-9]{1,6}))?\s*")


def parse_ranges(name: str, value: Any) -> tuple[int, ...]:
    """In order. It also takes one number, which is what a command line makes of "3"."""
    text = str(value) if type(value) is int else value
    numbers: set[int] = set()
    wanted = 'numbers and ranges, like "0-11,20"'
    if not isinstance(text, str):
        raise _arguments.refusal(name, wanted, value)
    for part in text.split(",") if text else ():
        match = _RANGE.fullmatch(part)
        if not match or not (run := range(int(match[1]), int(match[2] or match[1]) + 1)):
            raise _arguments.refusal(name, wanted, value)
        numbers.update(run)
    return tuple(sorted(numbers))


def format_ranges(numbers: Iterable[int]) -> str:
    runs = itertools.groupby(enumerate(sorted(numbers)), lambda each: each[1] - each[0])
    parts = ([number for _, number in run] for _, run in runs)
    return ",".join(f"{x[0]}-{x[-1]}" if len(x) > 1 else f"{x[0]}" for x in parts)


def format_experts(ids_by_layer: Mapping[int, Collection[int]]) -> str:
    """Like "0-3 of layers 1-2, or 7 of layers 5". Empty if there are none."""
    layers_by_ids: dict[str, list[int]] = {}
    for layer, ids in ids_by_layer.items():
        if ids:
            layers_by_ids.setdefault(format_ranges(ids), []).append(layer)
    return ", or ".join(f"{ids} of layers {format_ranges(x)}" for ids, x in layers_by_ids.items())
