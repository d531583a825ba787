"""Turns timings into the rows of `towpath bench`, with the best peer as the baseline."""

import statistics
from collections.abc import Container
from typing import Any

from peer_bench.contests import TOWPATH, Contest, Row
from peer_bench.rounds import Record

Result = dict[str, Any]
_PER_SECOND = {"µs": 1e6, "ms": 1e3}


def _figures(record: Record, row: Row) -> Result:
    timings = record.timings[row.part]
    middle = statistics.fmean if row.mean else statistics.median
    seconds, first = middle([each.seconds for each in timings]), timings[0]
    if row.unit == "GB/s":
        value = first.size / seconds / 1e9
    elif row.unit == "tokens/s":
        value = first.operations / seconds
    else:
        value = seconds / first.operations * _PER_SECOND[row.unit]
    figures = {
        "value": value,
        "cpu_seconds": middle([each.cpu_seconds / each.operations for each in timings]),
        "rounds": len(timings),
    }
    if first.details:
        details = [each.details for each in timings if each.details]
        return figures | {
            "details": {name: middle([each[name] for each in details]) for name in first.details}
        }
    return figures


def _ratio(ours: Record, theirs: Record, row: Row) -> float:
    own, other = ([each.seconds for each in record.timings[row.part]] for record in (ours, theirs))
    if row.mean:
        return sum(other) / sum(own)
    return statistics.median(b / a for a, b in zip(own, other, strict=True))


def _peer(ours: Record, theirs: Record, row: Row) -> Result:
    entrant = theirs.entrant
    peer: Result = {"name": entrant.system, "version": theirs.version, "settings": entrant.settings}
    finished = len(theirs.timings.get(row.part, [])) == row.rounds
    # A failure in a later row takes nothing from this one.
    if theirs.problem and not finished:
        return peer | {"problem": theirs.problem}
    peer |= _figures(theirs, row)
    if finished:
        peer["ratio"] = _ratio(ours, theirs, row)
        target = row.targets.get(entrant.system, row.targets.get(""))
        peer["target"] = ours.entrant.target if ours.entrant.suffix else target
        peer["cpu_target"] = row.cpu_target
    return peer


def _result(ours: Record, records: list[Record], row: Row) -> Result:
    others = [each for each in records if each.entrant.system != TOWPATH and each.entrant.does(row)]
    peers = [_peer(ours, each, row) for each in others]
    finalists = [each for each in peers if "ratio" in each and row.baseline in ("", each["name"])]
    nobody: Result = {"name": None, "value": None, "ratio": None}
    best = min(finalists, key=lambda each: each["ratio"], default=nobody)
    return {
        "name": row.name + ours.entrant.suffix,
        **_figures(ours, row),
        "unit": row.unit,
        "baseline": best["name"],
        "baseline_value": best["value"],
        "ratio": best["ratio"],
        "settings": ours.entrant.settings,
        "peers": peers,
    }


def summarize(contest: Contest, records: list[Record], wanted: Container[str]) -> list[Result]:
    return [
        _result(ours, records, row)
        for row in contest.rows
        for ours in records
        if row.name in wanted and ours.entrant.system == TOWPATH
    ]


def amount(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:#.3g}"


def misses(peer: Result) -> bool:
    return bool(peer.get("target") and peer["ratio"] < peer["target"])


def cpu_ratio(peer: Result, result: Result) -> float:
    return float(peer["cpu_seconds"] / result["cpu_seconds"])


def misses_cpu(peer: Result, result: Result) -> bool:
    return bool(peer.get("cpu_target") and cpu_ratio(peer, result) < peer["cpu_target"])


def as_text(results: list[Result]) -> str:
    lines = []
    for result in results:
        lead = result["baseline"] and f"{result['ratio']:.2f} times {result['baseline']}"
        lines.append(f"{result['name']}: {lead or 'no peer ran'}")
        ours: Result = result | {"name": TOWPATH, "ratio": None}
        for each in [ours, *result["peers"]]:
            line = f"  {each['name'] + ', ' + each['settings']:<42}"
            if "problem" in each:
                lines.append(f"{line}did not run: {each['problem']}")
                continue
            line += f"{amount(each['value']):>7} {result['unit']:<8}"
            line += f"{amount(each['cpu_seconds'] * 1e6):>10} µs of CPU"
            if "ratio" not in each:
                line += "   left after the warm-up"
            elif each["ratio"]:
                line += f"   ratio {each['ratio']:.2f}"
                line += f", under the target of {each['target']}" if misses(each) else ""
                if misses_cpu(each, result):
                    line += f"; CPU ratio {cpu_ratio(each, result):.2f}"
                    line += f", under the target of {each['cpu_target']}"
            lines.append(line)
            if details := each.get("details"):
                listed = (f"{name} {amount(value)}" for name, value in details.items())
                lines.append(f"    {', '.join(listed)}")
    return "\n".join(lines)
