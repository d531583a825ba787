"""Runs a contest's entrants in turns."""

import contextlib
import itertools
import json
import os
import signal
import socket
import subprocess
import sys
import tempfile
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from peer_bench.contests import ROOT, THREADS, TOWPATH, Contest, Entrant, Row

TIMEOUT_SECONDS = 180
# A peer's settings leave after the trial rounds if others of its settings are this much faster.
HOPELESS = 2
HEAT_ROUNDS = 5
QUIET = {"DO_NOT_TRACK": "1", "LMCACHE_TRACK_USAGE": "false", "VLLM_NO_USAGE_STATS": "1"}


class Failure(Exception):
    pass


class Timing(NamedTuple):
    seconds: float
    cpu_seconds: float
    operations: int
    size: int
    #: Further figures that explain it.
    details: dict[str, float] | None = None


@dataclass
class Record:
    entrant: Entrant
    version: str = ""
    #: Why it did not run to the end.
    problem: str = ""
    #: For each part of the work, a timing from each round.
    timings: dict[str, list[Timing]] = field(default_factory=dict)


class Process:
    """An entrant and its servers. They are stopped between turns, since several of them spin."""

    def __init__(self, entrant: Entrant, work: dict[str, Any], shared: Path) -> None:
        self.record = Record(entrant)
        folder = Path(tempfile.mkdtemp(dir=shared))
        self._log = folder / "log"
        python = ROOT / "build/engines" / entrant.environment / "bin/python"
        variables = {"OMP_NUM_THREADS": str(THREADS), "TOWPATH_CREDENTIALS": str(folder / "keys")}
        # Without its bytecode, each import of PyTorch takes several times as long.
        variables["PYTHONDONTWRITEBYTECODE"] = ""
        ours, theirs = socket.socketpair()
        order = [entrant.worker, str(theirs.fileno()), json.dumps(work | entrant.options)]
        with ours, theirs, self._log.open("w") as log:
            ours.settimeout(TIMEOUT_SECONDS)
            self._channel = ours.makefile("rw")
            self._child = subprocess.Popen(
                [python if python.exists() else sys.executable, "-m", "peer_bench.worker", *order],
                cwd=folder,
                env=os.environ | QUIET | variables | entrant.variables,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                pass_fds=[theirs.fileno()],
                process_group=0,
            )

    def start(self) -> None:
        self.record.version = self._ask("start") or ""

    def take_turn(self, *arguments: object) -> None:
        for part, timing in (self._ask(arguments) or {}).items():
            self.record.timings.setdefault(part, []).append(Timing(*timing))

    def end(self) -> None:
        if not self._channel.closed:
            self._signal(signal.SIGKILL)
            self._child.wait()
            with contextlib.suppress(OSError):
                self._channel.close()

    def _signal(self, number: int) -> None:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self._child.pid, number)

    def _ask(self, request: object) -> Any:
        self._signal(signal.SIGCONT)
        try:
            print(json.dumps(request), file=self._channel, flush=True)
            reply = json.loads(self._channel.readline())
        except TimeoutError:
            reply = {"problem": f"no answer in {TIMEOUT_SECONDS} s"}
        except (OSError, ValueError):
            reply = {"problem": f"it ended with status {self._child.wait()}"}
        self._signal(signal.SIGSTOP)
        if "problem" not in reply:
            return reply["result"]
        self.end()
        entrant = self.record.entrant
        self.record.problem = reply["problem"]
        summary = f"{entrant.system} ({entrant.settings}) failed: {reply['problem']}"
        print(self._log.read_text(errors="replace")[-3000:], file=sys.stderr)
        if entrant.system == TOWPATH:
            raise Failure(summary)
        print(summary, file=sys.stderr)
        return None


def _is_hopeless(record: Record, others: list[Record], rows: list[Row]) -> bool:
    def best(each: Record, row: Row) -> float:
        return min(timing.seconds for timing in each.timings[row.part])

    return record.entrant.system != TOWPATH and any(
        all(best(record, row) > HOPELESS * best(other, row) for row in rows)
        for other in others
        if other is not record and other.entrant.system == record.entrant.system
    )


def _play(processes: list[Process], seeds: range, arguments: list[str]) -> list[Process]:
    """Returns those that are still running."""
    for seed in seeds:
        for each in processes if seed % 2 else reversed(processes):
            each.take_turn(seed, *arguments)
        processes = [each for each in processes if not each.record.problem]
    return processes


def _measure(contest: Contest, processes: list[Process], rows: list[Row]) -> None:
    """Plays the rounds of rows that share their trials."""
    print("Measuring", " and ".join(row.name for row in rows), file=sys.stderr)
    arguments = [rows[0].part] if contest.row_by_row else []
    running = [each for each in processes if each.record.entrant.does(rows[0])]
    running = _play([each for each in running if not each.record.problem], range(1, 3), arguments)
    records = [each.record for each in running]
    finalists = [each for each in running if not _is_hopeless(each.record, records, rows)]
    for each in running:
        for part in {row.part for row in rows}:
            # The first round was to warm up, and the second counts only for those that leave.
            del each.record.timings[part][: 2 if each in finalists else 1]
        if each not in finalists and not contest.row_by_row:
            each.end()
    _play(finalists, range(3, 3 + rows[0].rounds), arguments)


def _heat(processes: list[Process], row: Row) -> list[Process]:
    """Ends all of one peer's settings but the fastest, and returns that one, if any ran."""
    running = [each for each in processes if not each.record.problem]
    if len(running) > 1:
        running = _play(running, range(HEAT_ROUNDS), [])
        running.sort(key=lambda each: min(turn.seconds for turn in each.record.timings[row.part]))
    for each in running[1:]:
        each.end()
    for each in running[:1]:
        each.record.timings.clear()
    return running[:1]


def run(contest: Contest, scratch: Path) -> list[Record]:
    print("Starting the systems of", contest.rows[0].name, file=sys.stderr)
    with contextlib.ExitStack() as stack:
        processes: list[Process] = []
        remaining = []
        for system, entrants in itertools.groupby(contest.entrants, lambda each: each.system):
            own = []
            for entrant in entrants:
                own.append(Process(entrant, contest.work, scratch))
                stack.callback(own[-1].end)
                own[-1].start()
            processes += own
            remaining += _heat(own, contest.rows[0]) if contest.heats and system != TOWPATH else own
        for rows in [[row] for row in contest.rows] if contest.row_by_row else [contest.rows]:
            _measure(contest, remaining, rows)
        return [each.record for each in processes]
