"""Draws each row's ratio to its baseline."""

from pathlib import Path
from typing import NamedTuple


class Bar(NamedTuple):
    row: str
    ratio: float
    baseline: str


def draw(rows: list[Bar], path: Path) -> None:
    import matplotlib
    from matplotlib.figure import Figure

    # Text stays text, and the same figures give the same file.
    matplotlib.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "peers", "font.size": 9})
    figure = Figure(figsize=(7, 0.8 + 0.25 * len(rows)), layout="constrained")
    axes = figure.subplots()
    ratios = [each.ratio for each in rows]
    bars = axes.barh(
        [each.row for each in rows],
        [ratio - 1 for ratio in ratios],
        left=1,
        color=["#2a7ab0" if ratio >= 1 else "#c8553d" for ratio in ratios],
    )
    labels = [f"{each.ratio:.2f} of {each.baseline}" for each in rows]
    axes.bar_label(bars, labels, padding=3)
    axes.set_xscale("log", base=2)
    axes.set_xlim(min(*ratios, 1) / 2.5, max(*ratios, 1) * 2.5)
    axes.xaxis.set_major_formatter("{x:g}")
    axes.set_xlabel("Towpath's speed, relative to the best peer's")
    axes.axvline(1, color="black", linewidth=0.8)
    axes.invert_yaxis()
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(path, metadata={"Date": None, "Creator": None})
