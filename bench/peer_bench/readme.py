"""Writes the MoE rows of the README's table of speeds."""

import re
from pathlib import Path

from peer_bench.catalog import CONTESTS
from peer_bench.chart import Bar

_ROWS = re.compile(r"(?:^\| a MoE layer .*\n)+", re.MULTILINE)


def _listed(words: list[str]) -> str:
    return " and ".join(filter(None, [", ".join(words[:-1]), words[-1]]))


def _speed(bar: Bar) -> str:
    words = f"{bar.ratio:.2f} times {bar.baseline}'s"
    return f"**{words}**" if bar.ratio < 1 else words


def write(bars: list[Bar], page: Path) -> None:
    """There is a line for each format of weights."""
    works = {row.name: contest.work for contest in CONTESTS for row in contest.rows}
    formats: dict[str, list[Bar]] = {}
    for bar in bars:
        if bar.row.startswith("moe.") and bar.row in works:
            formats.setdefault(works[bar.row]["stored"], []).append(bar)
    lines = "".join(
        f"| a MoE layer in {stored}, at {_listed([str(works[bar.row]['tokens']) for bar in own])}"
        f" tokens | {_listed([_speed(bar) for bar in own])} |\n"
        for stored, own in formats.items()
    )
    if lines:
        text, found = _ROWS.subn(lambda _: lines, page.read_text(encoding="utf-8"))
        if found != 1:
            raise ValueError(f'{page} needs one run of table rows that start with "a MoE layer"')
        page.write_text(text, encoding="utf-8")
