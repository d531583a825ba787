"""Compares the portable wheel's program with a native build's, in alternating runs."""

import argparse
import json
import statistics
import subprocess
from collections import defaultdict


def speeds(program: str, suite: str) -> dict[tuple[str, str], float]:
    """Gives each row by itself and over its baseline, which cancels the machine's drift.

    More is better for each, so times and sizes are inverted.
    """
    found = {}
    for row in json.loads(subprocess.check_output([program, "bench", suite, "--json"])):
        found[row["name"], "alone"] = row["value"] ** (1 if row["unit"].endswith("/s") else -1)
        found[row["name"], "over its baseline"] = row["ratio"]
    return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("wheel", help="the towpath program that the wheel installed")
    parser.add_argument("native", nargs="?", default="build/release/bin/towpath")
    parser.add_argument("--pairs", type=int, default=9)
    given = parser.parse_args()
    programs = [given.wheel, given.native]
    ratios = defaultdict(list)
    for suite in ("kv", "experts"):
        for pair in range(given.pairs):
            found = {at: speeds(programs[at], suite) for at in (pair % 2, 1 - pair % 2)}
            for key, speed in found[0].items():
                ratios[key].append(speed / found[1][key])
    print(f"{'name':42}{'median':>8}{'least':>8}{'most':>8}")
    for (name, how), each in ratios.items():
        print(f"{name:24}{how:18}{statistics.median(each):8.2f}{min(each):8.2f}{max(each):8.2f}")


if __name__ == "__main__":
    main()
