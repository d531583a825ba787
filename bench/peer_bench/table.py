"""The docs' table, and the paragraphs that say where its figures are from.

The page is the only record of earlier runs, so this reads back what it writes.
"""

import re
import textwrap
from dataclasses import dataclass

from peer_bench.chart import Bar
from peer_bench.report import Result, amount, cpu_ratio, misses, misses_cpu

WIDTH = 108
_HEAD = ["row", "Towpath", "peer", "its figure", "its CPU", "ratio", "target"]
_SOURCE = re.compile(r"The figures (?:of (.*) )?are from (.*?)\.(?: The peers are (.*)\.)?")


@dataclass(frozen=True)
class Entry:
    """One row of the benchmark."""

    name: str
    #: The cells of a line for each peer, the baseline's first.
    lines: list[list[str]]
    hardware: str
    versions: dict[str, str]

    @classmethod
    def of(cls, result: Result, hardware: str) -> "Entry":
        first = [f"`{result['name']}`", f"{amount(result['value'])} {result['unit']}"]
        lines = [["", "", *_cells(peer, result)] for peer in _best_settings(result)]
        lines[0][:2] = first
        versions = {peer["name"]: peer["version"] for peer in result["peers"] if peer["version"]}
        return cls(result["name"], lines, hardware, versions)

    def bar(self) -> Bar | None:
        line = self.lines[0]
        ratio = line[_HEAD.index("ratio")].strip("*")
        return Bar(self.name, float(ratio), _peer_of(line)) if ratio else None


def _peer_of(line: list[str]) -> str:
    return line[_HEAD.index("peer")].partition(" (")[0]


def _best_settings(result: Result) -> list[Result]:
    """One entry for each peer: the baseline, and then the others from the strongest."""

    def rank(peer: Result) -> tuple[bool, float]:
        return peer["name"] != result["baseline"], peer.get("ratio", float("inf"))

    best: dict[str, Result] = {}
    for peer in sorted(result["peers"], key=rank):
        best.setdefault(peer["name"], peer)
    return list(best.values())


def _cells(peer: Result, result: Result) -> list[str]:
    if "ratio" not in peer:
        problem = peer.get("problem", "it left after the warm-up").replace("|", "/")
        return [peer["name"], f"did not run: {problem}", "", "", ""]
    ratio, cpu = f"{peer['ratio']:.2f}", f"{cpu_ratio(peer, result):.2f}"
    cpu_target = f", CPU {peer['cpu_target']:g}" if peer.get("cpu_target") else ""
    return [
        f"{peer['name']} ({peer['settings']})",
        f"{amount(peer['value'])} {result['unit']}",
        f"**{cpu}**" if misses_cpu(peer, result) else cpu,
        f"**{ratio}**" if misses(peer) else ratio,
        f"{peer['target']:g}{cpu_target}" if peer["target"] else "",
    ]


def table(entries: list[Entry]) -> str:
    lines = [_HEAD, ["---"] * len(_HEAD), *(line for each in entries for line in each.lines)]
    return "\n".join(f"| {' | '.join(cells)} |" for cells in lines)


def sources(entries: list[Entry]) -> list[str]:
    """A paragraph for each set of rows that share their hardware and their peers' versions."""
    groups: list[tuple[str, dict[str, str], list[str]]] = []
    for entry in entries:
        for hardware, versions, names in groups:
            if (
                hardware == entry.hardware
                and versions | entry.versions == entry.versions | versions
            ):
                versions.update(entry.versions)
                names.append(f"`{entry.name}`")
                break
        else:
            groups.append((entry.hardware, dict(entry.versions), [f"`{entry.name}`"]))
    paragraphs = []
    for hardware, versions, names in groups:
        which = f"of {', '.join(names)} " if len(groups) > 1 else ""
        peers = ", ".join(f"{name} {version}" for name, version in versions.items())
        text = f"The figures {which}are from {hardware}."
        text += f" The peers are {peers}." if peers else ""
        paragraphs.append(textwrap.fill(text, WIDTH, break_on_hyphens=False))
    return paragraphs


def parse(section: str) -> list[Entry]:
    """The entries that `table` and `sources` wrote into this text."""
    rows: list[list[list[str]]] = []
    for text in [line for line in section.splitlines() if line.startswith("|")][2:]:
        cells = [cell.strip() for cell in text.split("|")[1:-1]]
        if cells[0]:
            rows.append([])
        rows[-1].append(cells)
    entries = []
    for paragraph in section.split("\n\n"):
        if source := _SOURCE.fullmatch(paragraph.replace("\n", " ")):
            names, hardware, peers = source.groups("")
            listed = [each.rpartition(" ") for each in peers.split(", ")]
            for lines in rows:
                if not names or lines[0][0] in names.split(", "):
                    own = set(map(_peer_of, lines))
                    versions = {name: version for name, _, version in listed if name in own}
                    entries.append(Entry(lines[0][0].strip("`"), lines, hardware, versions))
    if len(entries) != len(rows):
        raise ValueError("each row of the peers' table needs one paragraph with its hardware")
    order = [lines[0][0].strip("`") for lines in rows]
    return sorted(entries, key=lambda each: order.index(each.name))
