"""Writes the results into docs/performance.md, and draws them."""

import re
import subprocess
import textwrap
from pathlib import Path

from peer_bench.contests import THREADS
from peer_bench.report import Result, amount, misses

START, END = "<!-- peers -->", "<!-- /peers -->"
METHOD = """\
`bench/peers [--json] [ROW...]` installs the peers and measures them beside Towpath, all from \
Python; `--docs` writes this section. Each system takes nine turns in alternating order while the \
others are stopped, on the same cores, and every result is verified. A ratio is the median of \
those nine pairs, and above 1 means that Towpath is better. Ratios in bold miss their target. \
Peers run with several settings, of which the table shows the best and the JSON all. CPU is \
the time of all of a system's processes for one operation, divided by Towpath's."""
WORK = """\
- **Relay:** tensors of 4 KiB, 1 MiB or 64 MiB (also for `tcp`) go to a second process one by
  one, each announced on a Unix socket and timed until its source is free again. NIXL and
  Mooncake have both sides' buffers registered beforehand, and Towpath has the source in its
  pool, except in `ordinary` and `tcp`. NIXL polls on both sides, reuses its requests, and does
  not watch for failed peers. Mooncake has only TCP here. Over TCP, Towpath alone takes
  checksums.
- **KV:** 128 blocks of 2 MiB go to a server and come back. Towpath evicts and takes checksums
  as it goes; the peers are emptied outside the timing. Redis is spoken to straight from and
  into the blocks.
- **Disk:** 256 blocks of 2 MiB are read into the cache's memory (`read`), or on into an
  engine's tensors (`load`). The kernel's counters must show that all came from the disk; a
  hypervisor may still cache them. Towpath alone verifies checksums. `fs_native` is LMCache's
  C++ connector by itself, reading into huge pages.
- **MoE:** a layer of Qwen3-30B-A3B's shape with random BF16 weights, at 1 and 512 tokens, with
  a thread for each core. Each token's output must be within 2% of FP32. PyTorch runs eagerly,
  expert by expert."""


def _hardware(disk: str) -> str:
    processor = Path("/proc/cpuinfo").read_text()
    model = re.search(r"model name\s*: (.*)", processor)
    flags = set(processor.split())
    features = {"amx_tile": "AMX", "avx512f": "AVX-512", "avx2": "AVX2"}
    vectors = next((name for flag, name in features.items() if flag in flags), "no AVX2")
    system = subprocess.check_output(["findmnt", "-fno", "FSTYPE", "-T", disk], text=True).strip()
    return (
        f"The figures are from a {'virtual ' * ('hypervisor' in flags)}machine with {THREADS} "
        f"cores ({model[1] if model else 'unknown model'}, {vectors}) and {system}."
    )


def _best_settings(result: Result) -> list[Result]:
    """One entry for each peer, the strongest peer first."""
    best: dict[str, Result] = {}
    for peer in sorted(result["peers"], key=lambda each: each.get("ratio", float("inf"))):
        best.setdefault(peer["name"], peer)
    return list(best.values())


def _table(results: list[Result]) -> str:
    lines = ["| row | Towpath | peer | its figure | its CPU | ratio | target |", "| --- " * 7 + "|"]
    for result in results:
        unit = result["unit"]
        first = [f"`{result['name']}`", f"{amount(result['value'])} {unit}"]
        for peer in _best_settings(result):
            if "problem" in peer:
                cells = [peer["name"], "did not run: " + peer["problem"].replace("|", "/")]
                cells += [""] * 3
            else:
                ratio = f"{peer['ratio']:.2f}"
                cells = [
                    f"{peer['name']} ({peer['settings']})",
                    f"{amount(peer['value'])} {unit}",
                    f"{peer['cpu_seconds'] / result['cpu_seconds']:.2f}",
                    f"**{ratio}**" if misses(peer) else ratio,
                    f"{peer['target']:g}" if peer["target"] else "",
                ]
            lines.append("| " + " | ".join(first + cells) + " |")
            first = ["", ""]
    return "\n".join(lines)


def _draw(results: list[Result], path: Path) -> None:
    import matplotlib
    from matplotlib.figure import Figure

    # Text stays text, and the same figures give the same file.
    matplotlib.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "peers", "font.size": 9})
    figure = Figure(figsize=(7, 0.8 + 0.25 * len(results)), layout="constrained")
    axes = figure.subplots()
    ratios = [each["ratio"] for each in results]
    bars = axes.barh(
        [each["name"] for each in results],
        [ratio - 1 for ratio in ratios],
        left=1,
        color=["#2a7ab0" if ratio >= 1 else "#c8553d" for ratio in ratios],
    )
    labels = [f"{each['ratio']:.2f} of {each['baseline']}" for each in results]
    axes.bar_label(bars, labels, padding=3)
    axes.set_xscale("log", base=2)
    axes.set_xlim(min(*ratios, 1) / 2.5, max(*ratios, 1) * 2.5)
    axes.xaxis.set_major_formatter("{x:g}")
    axes.set_xlabel("Towpath's speed, relative to the best peer's")
    axes.axvline(1, color="black", linewidth=0.8)
    axes.invert_yaxis()
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(path, metadata={"Date": None, "Creator": None})


def write(results: list[Result], folder: Path, disk: str) -> None:
    versions = {
        peer["name"]: peer["version"]
        for each in results
        for peer in each["peers"]
        if peer["version"]
    }
    listed = ", ".join(f"{name} {version}" for name, version in versions.items())
    parts = [
        START,
        textwrap.fill(METHOD, 108),
        textwrap.fill(f"{_hardware(disk)} The peers are {listed}.", 108, break_on_hyphens=False),
        "![Towpath's speed in each row, relative to the best peer's](peers.svg)",
        _table(results),
        WORK,
        END,
    ]
    page = folder / "performance.md"
    text = page.read_text(encoding="utf-8")
    if START not in text or END not in text:
        text += f"\n## Beside its peers\n\n{START}\n{END}\n"
    before, after = text.partition(START)[0], text.partition(END)[2]
    page.write_text(before + "\n\n".join(parts) + after, encoding="utf-8")
    _draw([each for each in results if each["baseline"]], folder / "peers.svg")
