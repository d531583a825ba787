import argparse
import json
import signal
import sys
import tempfile
from pathlib import Path

from peer_bench import report, rounds
from peer_bench.catalog import CONTESTS, select
from peer_bench.contests import ROOT


def parse_arguments() -> argparse.Namespace:
    known = [row.name for contest in CONTESTS for row in contest.rows]
    parser = argparse.ArgumentParser(
        prog="bench/peers",
        description="Installs Towpath's peers, and measures them beside it.",
        epilog="TOWPATH_WHEELS names a folder with a wheel to measure, instead of building one.",
    )
    parser.add_argument(
        "rows", nargs="*", metavar="ROW", help=f"{', '.join(known)}, or their first part"
    )
    parser.add_argument("--json", action="store_true", help="print JSON instead of a table")
    parser.add_argument(
        "--docs",
        action="store_true",
        help="write these rows into docs/performance.md, its chart and the README",
    )
    parser.add_argument("--alone", action="store_true", help="run only Towpath, as for a profile")
    parser.add_argument(
        "--disk", default="/var/tmp", metavar="DIR", help="where to put 5 GB (default: /var/tmp)"
    )
    parser.add_argument("--plan", action="store_true", help=argparse.SUPPRESS)
    given = parser.parse_args()
    if given.docs and given.alone:
        parser.error("--docs needs the peers' figures, so leave out --alone")
    if not Path(given.disk).is_dir():
        parser.error(f"--disk: {given.disk!r} is not a directory")
    chosen = set() if given.rows else set(known)
    for wanted in given.rows:
        matches = [name for name in known if wanted in (name, name.partition(".")[0])]
        if not matches:
            parser.error(f"no row is named {wanted!r}; known: {', '.join(known)}")
        chosen.update(matches)
    given.rows = chosen
    return given


def main() -> None:
    given = parse_arguments()
    contests = select(given.rows, given.alone)
    if given.plan:
        names = {each.environment for contest in contests for each in contest.entrants}
        if given.docs:
            # That one can draw the chart.
            names.add("peers")
        print("environments:", *sorted(names))
        return
    # The first process of a namespace ignores the signals that it does not handle.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit("error: terminated"))
    results = []
    for contest in contests:
        with tempfile.TemporaryDirectory(prefix="towpath-peers-", dir=given.disk) as scratch:
            rows = report.summarize(contest, rounds.run(contest, Path(scratch)), given.rows)
        print(report.as_text(rows), file=sys.stderr if given.json else sys.stdout, flush=True)
        results += rows
    if given.json:
        print(json.dumps(results, indent=2))
    if given.docs:
        from peer_bench import docs

        docs.write(results, ROOT / "docs", given.disk)


if __name__ == "__main__":
    try:
        main()
    except rounds.Failure as failure:
        sys.exit(f"error: {failure}")
    except KeyboardInterrupt:
        sys.exit("error: interrupted")
