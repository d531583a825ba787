"""The row lmcache.l2: LMCache's own `bench l2` stores, looks up, loads and verifies objects.

The contest is read before anything is installed, so the workers import what they need late.
"""

import json
import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

from peer_bench.contests import THREADS, TORCH_HUGE_PAGES, TOWPATH, Contest, Entrant, Row
from peer_bench.rounds import Timing

# Each run of the command has a round to warm up, and then those that count.
WARMUP_ROUNDS, ROUNDS = 1, 2


def _entrant(system: str, settings: str, worker: str, **options: Any) -> Entrant:
    return Entrant(system, settings, f"lmcache_l2.{worker}", options, TORCH_HUGE_PAGES, "lmcache")


def _native_files(settings: str, *, in_memory: bool = False, **spec: Any) -> Entrant:
    spec |= {"type": "fs_native", "num_workers": 2 * THREADS}
    return _entrant("LMCache fs_native", settings, "Files", spec=spec, in_memory=in_memory)


CONTEST = Contest(
    [Row("lmcache.l2", "round trip", "GB/s", {"": 1.0})],
    {"keys": 16, "in_flight": 4, "kib": 2048},
    [
        _entrant(TOWPATH, "shm", "Towpath"),
        _entrant("LMCache resp", "Redis", "Redis", io_threads=1),
        _entrant("LMCache resp", "Redis with I/O threads", "Redis", io_threads=THREADS),
        _entrant("LMCache fs", "page cache", "Files", spec={"type": "fs"}, in_memory=False),
        _native_files("page cache", num_read_workers=0),
        _native_files("tmpfs", in_memory=True, num_read_workers=0),
        _native_files("direct I/O", use_odirect=True),
    ],
)


class Adapter:
    """Runs the command once a trial. Its figure is an object's bytes, in and out, over the time."""

    #: The value of --l2-adapter.
    spec: dict[str, Any]
    package = "lmcache"

    def __init__(self, keys: int, in_flight: int, kib: int) -> None:
        from lmcache.cli.commands.bench.l2_adapter_bench import runner

        self.objects, self.size = keys * in_flight, keys * in_flight * kib * 1024
        self.flags = {"num-keys": keys, "in-flight": in_flight, "data-size-kb": kib}
        self.flags |= {"warmup-rounds": WARMUP_ROUNDS, "rounds": ROUNDS, "l1-align-bytes": 4096}
        self.cpu_seconds = 0.0
        for name in ("bench_store", "bench_lookup", "bench_load"):
            setattr(runner, name, self._counting_cpu(getattr(runner, name)))

    def version(self) -> str:
        import importlib.metadata

        return importlib.metadata.version(self.package)

    def clear(self) -> None:
        """The command always uses the same keys, so they must be gone before it runs again."""
        raise NotImplementedError

    def trial(self, _seed: int) -> dict[str, Timing]:
        from lmcache.cli.main import main

        from peer_bench.measuring import require

        self.cpu_seconds = 0.0
        flags = {"l2-adapter": json.dumps(self.spec), "lookup-max-hit-rate": 1, **self.flags}
        flags |= {"format": "json", "output": "result.json"}
        listed = [f"--{name}={value}" for name, value in flags.items()]
        try:
            main(["bench", "l2", "--no-skip-verify", *listed])
        except SystemExit as problem:
            raise RuntimeError(f"lmcache bench l2 failed with status {problem.code}") from None
        self.clear()
        metrics = json.loads(Path("result.json").read_text())["metrics"]
        store, lookup, load = phases = [metrics[f"op_{index}"] for index in range(3)]
        for phase in phases:
            missing = ROUNDS * self.objects - phase["total_success"]
            require(not missing, f"{phase['operation']} failed for {missing} keys")
        details = {
            "store GB/s": self.size / store["duration_avg_ms"] / 1e6,
            "lookup ms": lookup["duration_avg_ms"],
            "load GB/s": self.size / load["duration_avg_ms"] / 1e6,
        }
        seconds = sum(phase["duration_avg_ms"] for phase in phases) / 1e3
        cpu_seconds = self.cpu_seconds / (WARMUP_ROUNDS + ROUNDS)
        return {"round trip": Timing(seconds, cpu_seconds, self.objects, 2 * self.size, details)}

    def _counting_cpu(self, phase: Callable[..., Any]) -> Callable[..., Any]:
        """The command reports no CPU time. This one includes its filling of the buffers."""
        from peer_bench.measuring import timed

        def counted(*arguments: Any, **options: Any) -> Any:
            results: list[Any] = []
            timing = timed(lambda: results.append(phase(*arguments, **options)), 1)
            self.cpu_seconds += timing.cpu_seconds
            return results[0]

        return counted


class Towpath(Adapter):
    package = "towpath"

    def __init__(self, **work: int) -> None:
        super().__init__(**work)
        memory = (WARMUP_ROUNDS + ROUNDS + 1) * self.size
        serve = ["serve", "--listen", "127.0.0.1:0", "--memory", str(memory)]
        node = subprocess.Popen(
            [sys.executable, "-m", "towpath", *serve], stdout=subprocess.PIPE, text=True
        )
        assert node.stdout
        self.address = node.stdout.readline().split()[1]
        self.spec = {
            "type": "plugin",
            "module_path": "towpath.lmcache",
            "class_name": "TowpathL2Adapter",
            "adapter_params": {"node": self.address, "require": "shm"},
        }

    def clear(self) -> None:
        purge = ["purge", "--node", self.address, "--model", "bench-model"]
        subprocess.run([sys.executable, "-m", "towpath", *purge], check=True)


class Redis(Adapter):
    def __init__(self, io_threads: int, **work: int) -> None:
        from peer_bench.measuring import free_port, wait_for_port

        super().__init__(**work)
        self.port = free_port()
        flags = {"port": self.port, "bind": "127.0.0.1", "save": "", "disable-thp": "no"}
        flags |= {"io-threads": io_threads, "io-threads-do-reads": "yes"}
        listed = [word for name, value in flags.items() for word in (f"--{name}", str(value))]
        subprocess.Popen(["redis-server", *listed])
        wait_for_port(self.port)
        self.spec = {"type": "resp", "host": "127.0.0.1", "port": self.port}
        self.spec["num_workers"] = 2 * THREADS

    def clear(self) -> None:
        import redis

        # FLUSHALL would hand the memory back to the kernel, and slow the next stores.
        with redis.Redis("127.0.0.1", self.port) as client:
            client.delete(*client.keys())


class Files(Adapter):
    def __init__(self, spec: dict[str, Any], in_memory: bool, **work: int) -> None:
        super().__init__(**work)
        self.folder = tempfile.mkdtemp(dir="/dev/shm" if in_memory else os.getcwd())
        self.spec = spec | {"base_path": self.folder}

    def clear(self) -> None:
        shutil.rmtree(self.folder)
