"""The L2 adapter in LMCache's real multiprocess server, and under its own benchmark."""

import json
import socket
import sys
from pathlib import Path

import pytest
from l2_adapters import spec_of
from lmcache.cli.commands.bench.server_bench.client import ServerBenchClient
from lmcache.cli.commands.bench.server_bench.config import BenchConfig
from processes import Process, free_port, run, wait_until

CHUNK, RANKS = 32, 2


class Server(Process):
    """Keeps nothing in its own memory, so every hit comes from the node."""

    def __init__(self, spec):
        self.port = free_port()
        flags = {"host": "127.0.0.1", "port": self.port, "chunk-size": CHUNK, "l1-size-gb": 0.05}
        flags |= {"eviction-policy": "LRU", "supported-transfer-mode": "auto"}
        flags |= {"l2-store-policy": "skip_l1", "l2-adapter": json.dumps(spec)}
        listed = [f"--{name}={value}" for name, value in flags.items()]
        module = "lmcache.v1.multiprocess.server"
        super().__init__(sys.executable, "-m", module, "--disable-observability", *listed)

    def stop(self):
        # It unlinks its shared memory only on Ctrl-C.
        self.process.send_signal(2)
        self.process.wait()

    def is_ready(self):
        assert self.process.poll() is None, self.log()
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", self.port)) == 0


class Engine:
    """LMCache's own stand-in for an engine, with two ranks of paged tensors."""

    def __init__(self, spec):
        self.spec, self.requests = spec, 0

    def __enter__(self):
        self.server = Server(self.spec)
        shapes = "(2,64,16,2,64):float16:4"
        url = f"tcp://127.0.0.1:{self.server.port}"
        self.client = ServerBenchClient(
            BenchConfig(url, "", "cpu", "auto", RANKS, False, 0, shapes, 64, 16), print
        )
        try:
            while not self.server.is_ready():
                self.server.goes_to_sleep()
            self.client.start()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_):
        with self.server:
            self.client.close()

    def serve(self, prompt, chunks=4):
        """Returns how many chunks hit, having checked their bytes. It stores the others."""
        client, self.requests = self.client, self.requests + 1
        tokens = range(1000 * prompt, 1000 * prompt + chunks * CHUNK)
        request = client.create_request(0, f"r{self.requests}", "test", token_ids=tokens)
        lookup = client.lookup(request)
        assert lookup.succeeded
        hit = lookup.hit_chunks * CHUNK
        client.fill_deterministic_kv(request)
        if hit:
            computed = client.compute_checksums(request, 0, hit, operation="store")
            client.zero_destination(request, 0, hit)
            assert client.retrieve(request, 0, hit).succeeded
            assert client.compute_checksums(request, 0, hit, operation="retrieve") == computed
        if hit < len(tokens):
            assert client.store(request, hit, len(tokens) - hit).succeeded
        client.release_request(request)
        return lookup.hit_chunks


def wait_for_chunks(node, count):
    def is_settled():
        status = node.status()
        return status["tiers"][0]["blocks"] >= count * RANKS and status["leases"] == 0

    wait_until(is_settled)


def test_a_restarted_server_hits_and_outlives_its_node(start_node):
    node = start_node(memory="32MiB")
    spec = spec_of(node=node.address, timeout=1)
    with Engine(spec) as engine:
        assert engine.serve(1) == 0
        wait_for_chunks(node, 4)
    with Engine(spec) as engine:
        assert engine.serve(1, chunks=6) == 4
        wait_for_chunks(node, 6)
        assert engine.serve(1, chunks=6) == 6
        node.freeze()
        assert engine.serve(2) == 0
        node.thaw()
        wait_until(lambda: engine.serve(1) == 4 and node.status()["leases"] == 0)
        node.kill()
        assert engine.serve(3) == 0
        node = start_node(memory="32MiB", listen=node.address)
        prompts = iter(range(4, 10_000))
        wait_until(lambda: engine.serve(next(prompts)) == 0 and node.status()["namespaces"])
        wait_for_chunks(node, 4)
        assert "Traceback" not in engine.server.log()


def test_encrypted_chunks_hit_after_a_restart(start_node, tmp_path):
    node = start_node(memory="32MiB")
    (key := tmp_path / "key").write_bytes(bytes(range(32)))
    spec = spec_of(node=node.address) | {"serde": {"type": "aesgcm", "master_key_path": str(key)}}
    for hits in (0, 4):
        with Engine(spec) as engine:
            assert engine.serve(1) == hits
            wait_for_chunks(node, 4)


@pytest.mark.parametrize("transport", ["shm", "tcp"])
def test_lmcaches_benchmark_verifies_the_adapter(start_node, tmp_path, transport):
    node = start_node(memory="128MiB")

    def bench(*flags):
        spec, output = spec_of(node=node.address, require=transport), tmp_path / "result.json"
        said = run(
            *(Path(sys.executable).with_name("lmcache"), "bench", "l2", "--in-flight=4"),
            *("--l2-adapter", json.dumps(spec), "--lookup-max-hit-rate=1", "--format=json"),
            *("--output", output, *flags),
        )
        phases = json.loads(output.read_text())["metrics"].values()
        return said, [each["total_success"] for each in phases if "operation" in each]

    said, successes = bench("--no-skip-verify")
    assert "All 128 keys data verified OK" in said and successes == [128] * 3
    if transport == "shm":
        assert bench("--only=lookup")[1] == [128]
    wait_until(lambda: node.status()["leases"] == 0)
