"""Runs a contest's entrants in turns."""

import contextlib
import json
import os
import signal
import socket
import statistics
import subprocess
import sys
import tempfile
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from peer_bench.contests import ROOT, THREADS, TOWPATH, Contest, Entrant

ROUNDS = 9
PATIENCE_SECONDS = 180
# A peer's settings leave after the trial rounds if others of its settings are this much faster.
HOPELESS = 2
QUIET = {"DO_NOT_TRACK": "1", "LMCACHE_TRACK_USAGE": "false", "VLLM_NO_USAGE_STATS": "1"}


class Failure(Exception):
    pass


class Timing(NamedTuple):
    seconds: float
    cpu_seconds: float
    operations: int
    size: int


@dataclass
class Record:
    entrant: Entrant
    version: str = ""
    #: Why it did not run to the end.
    problem: str = ""
    #: For each part of the work, a timing from each round.
    timings: dict[str, list[Timing]] = field(default_factory=dict)

    def seconds(self, part: str) -> float:
        return statistics.median(each.seconds for each in self.timings[part])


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
            ours.settimeout(PATIENCE_SECONDS)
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

    def take_turn(self, seed: int) -> None:
        for part, timing in (self._ask(seed) or {}).items():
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
            reply = {"problem": f"no answer in {PATIENCE_SECONDS} s"}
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


def _is_hopeless(record: Record, others: list[Record]) -> bool:
    def best(each: Record, part: str) -> float:
        return min(timing.seconds for timing in each.timings[part])

    return record.entrant.system != TOWPATH and any(
        all(best(record, part) > HOPELESS * best(other, part) for part in record.timings)
        for other in others
        if other.entrant.system == record.entrant.system
    )


def _play(processes: list[Process], seeds: range) -> list[Process]:
    """Returns those that are still running."""
    for seed in seeds:
        for each in processes if seed % 2 else reversed(processes):
            each.take_turn(seed)
        processes = [each for each in processes if not each.record.problem]
    return processes


def run(contest: Contest, scratch: Path) -> list[Record]:
    print("Measuring", " and ".join(row.name for row in contest.rows), file=sys.stderr)
    with contextlib.ExitStack() as stack:
        processes = []
        for entrant in contest.entrants:
            processes.append(Process(entrant, contest.work, scratch))
            stack.callback(processes[-1].end)
            processes[-1].start()
        running = _play([each for each in processes if not each.record.problem], range(1, 3))
        records = [each.record for each in running]
        finalists = [each for each in running if not _is_hopeless(each.record, records)]
        for each in running:
            if each in finalists:
                each.record.timings.clear()
            else:
                each.end()
                # The first round was to warm up.
                for timings in each.record.timings.values():
                    del timings[0]
        _play(finalists, range(3, 3 + ROUNDS))
        return [each.record for each in processes]
