"""The built programs, run as real processes."""

import json
import os
import signal
import socket
import subprocess
import tempfile
import time
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
BUILD = Path(os.environ.get("TOWPATH_BUILD", ROOT / "build/release"))
SANITIZED = bool(os.environ.get("TOWPATH_SANITIZE"))
# scripts/wheel names the program in the portable wheel.
TOWPATH = Path(os.environ.get("TOWPATH_PROGRAM", BUILD / "bin/towpath"))
TRACES = ROOT.parent / "shared/traces"


def towpath(*arguments, **options):
    return subprocess.run(
        [TOWPATH, *map(str, arguments)], capture_output=True, text=True, **options
    )


def towpath_json(*arguments):
    done = towpath(*arguments, "--json")
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def run(*command, **options):
    """Returns the output of any command that must succeed."""
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def grpc_is_built():
    if "TOWPATH_PROGRAM" in os.environ:
        return (TOWPATH.parent / "lib/libgrpc-towpath.so").exists()
    return "TOWPATH_GRPC:BOOL=ON" in (BUILD / "CMakeCache.txt").read_text()


def assert_refused(done, *words, status=2):
    assert (done.returncode, done.stdout) == (status, ""), done.stderr
    for word in words:
        assert word in done.stderr


def wait_until(condition):
    """The limit is only against hanging."""
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.02)


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def state_of(pid):
    """The letter that ps shows, or None once the process is gone."""
    try:
        return Path(f"/proc/{pid}/stat").read_text().rsplit(")", 1)[1].split()[0]
    except (FileNotFoundError, ProcessLookupError):
        return None


class Process:
    def __init__(self, *command):
        self.errors = tempfile.TemporaryFile("a+")  # noqa: SIM115
        self.process = subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=self.errors, text=True
        )
        self.pid = self.process.pid

    def __enter__(self):
        return self

    def __exit__(self, *_):
        with self.errors, self.process:
            self.stop()
            log = self.log()
        assert "Sanitizer" not in log and "runtime error" not in log, log

    def stop(self):
        self.kill()

    def log(self):
        self.errors.seek(0)
        return self.errors.read()

    def kill(self):
        self.process.kill()
        self.process.wait()

    def freeze(self):
        self.process.send_signal(signal.SIGSTOP)
        os.waitid(os.P_PID, self.pid, os.WSTOPPED)

    def thaw(self):
        self.process.send_signal(signal.SIGCONT)

    def descriptors(self):
        return len(os.listdir(f"/proc/{self.pid}/fd"))

    def threads(self):
        return len(os.listdir(f"/proc/{self.pid}/task"))

    def wakeups(self):
        """How often its threads have been scheduled, and whether one is running now."""
        tasks = list(Path(f"/proc/{self.pid}/task").iterdir())
        lines = [line for task in tasks for line in (task / "status").read_text().splitlines()]
        switches = sum(int(line.split()[1]) for line in lines if "ctxt_switches" in line)
        return switches, any(line.startswith("State:\tR") for line in lines)

    def goes_to_sleep(self):
        """A thread that spins or polls would keep this from ever being true."""
        before = self.wakeups()
        time.sleep(0.2)
        return self.wakeups() == before and not before[1]


class Node(Process):
    def __init__(self, *arguments, prefix=(), program=TOWPATH):
        super().__init__(*prefix, program, "serve", *map(str, arguments))
        word, _, self.address = self.process.stdout.readline().strip().partition(" ")
        assert word == "ready", self.log()
        self.port = int(self.address.rsplit(":", 1)[1])

    def stop(self):
        if self.process.poll() is None:
            self.thaw()
            self.process.terminate()
            assert self.process.wait() == 0, self.log()

    def status(self, *flags):
        return towpath_json("status", "--node", self.address, *flags)

    def blocks(self, *flags):
        """How many blocks are in its memory."""
        return self.status(*flags)["tiers"][0]["blocks"]

    def members(self):
        return sorted(each["address"] for each in self.status()["members"])


class Peer(Process):
    """A client whose blocks have 4 KiB. See kv_peer.cpp."""

    def __init__(self, node, build=BUILD, transport=None):
        super().__init__(build / "bin/kv_peer", node.address, *([transport] if transport else []))
        assert self.answer() == "connected"

    def begin(self, verb, prompt=1, blocks=8, timeout_ms=30_000):
        print(verb, prompt, blocks, timeout_ms, file=self.process.stdin, flush=True)

    def answer(self):
        line = self.process.stdout.readline().strip()
        return int(line) if line.isdigit() else line

    def __call__(self, *arguments, **options):
        self.begin(*arguments, **options)
        return self.answer()
