"""Compares the portable wheel's program with a native build's, in alternating runs."""

import argparse
import json
import statistics
import subprocess
from collections import defaultdict


def speeds(program: str, suite: str) -> dict[str, float]:
    """More is better for each row, so times and sizes are inverted."""
    rows = json.loads(subprocess.check_output([program, "bench", suite, "--json"]))
    return {row["name"]: row["value"] ** (1 if row["unit"].endswith("/s") else -1) for row in rows}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("wheel", help="the towpath program that the wheel installed")
    parser.add_argument("native", nargs="?", default="build/release/bin/towpath")
    parser.add_argument("--pairs", type=int, default=5)
    given = parser.parse_args()
    ratios = defaultdict(list)
    for suite in ("kv", "experts"):
        for pair in range(given.pairs):
            order = [given.wheel, given.native][:: -1 if pair % 2 else 1]
            found = {program: speeds(program, suite) for program in order}
            for name, speed in found[given.wheel].items():
                ratios[name].append(speed / found[given.native][name])
    print(f"{'name':24}{'median':>8}{'least':>8}{'most':>8}")
    for name, each in ratios.items():
        print(f"{name:24}{statistics.median(each):8.2f}{min(each):8.2f}{max(each):8.2f}")


if __name__ == "__main__":
    main()
