"""The L2 adapter in LMCache's real multiprocess server, and under its own benchmark."""

import json
import re
import signal
import socket
import sys
import time
from pathlib import Path

import pytest
from l2_adapters import spec_of
from lmcache.cli.commands.bench.server_bench.client import ServerBenchClient
from lmcache.cli.commands.bench.server_bench.config import BenchConfig
from manual import blocks, for_each, paste
from processes import ROOT, Process, free_port, run, wait_until

CHUNK, RANKS = 32, 2
PROGRAMS = Path(sys.executable).parent
DOCS_COMMANDS = re.findall(
    r"^```sh\n(.*?)^```", (ROOT / "docs/lmcache.md").read_text(), re.S | re.M
)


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
        self.process.send_signal(signal.SIGINT)
        self.process.wait()

    def is_ready(self):
        assert self.process.poll() is None, self.log()
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", self.port)) == 0


class Engine:
    """LMCache's own stand-in for an engine, with two ranks of paged tensors."""

    def __init__(self, spec, mode="engine_driven", shapes="(2,64,16,2,64):float16:4"):
        self.spec, self.mode, self.shapes, self.requests = spec, mode, shapes, 0

    def __enter__(self):
        self.server = Server(self.spec)
        url = f"tcp://127.0.0.1:{self.server.port}"
        self.client = ServerBenchClient(
            BenchConfig(url, "", "cpu", self.mode, RANKS, False, 0, self.shapes, 64, 16), print
        )
        try:
            while not self.server.is_ready():
                time.sleep(0.1)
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
    wait_until(lambda: node.blocks() >= count * RANKS and node.status()["leases"] == 0)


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
        # The first prompt to reach the new node may have only some of its ranks stored.
        wait_until(lambda: engine.serve(next(prompts)) == 0 and node.blocks() >= 4 * RANKS)
        wait_for_chunks(node, 4)
        assert "Traceback" not in engine.server.log()


@pytest.mark.parametrize("name", ["org/model", "final"])
def test_a_model_that_the_server_cannot_identify_needs_a_revision(start_node, monkeypatch, name):
    for module in ("client", "helpers"):
        monkeypatch.setattr(f"lmcache.cli.commands.bench.server_bench.{module}._MODEL_NAME", name)
    node = start_node(memory="32MiB")
    # The server's own memory keeps what the adapter refuses, so only a restarted one can miss.
    for _ in range(2):
        with Engine(spec_of(node=node.address)) as engine:
            assert engine.serve(1) == 0
            wait_until(lambda: f"has no model at {name!r}" in engine.server.log())
    assert node.blocks() == 0
    with Engine(spec_of(node=node.address, revision="v1")) as engine:
        assert engine.serve(1) == 0
        wait_for_chunks(node, 4)
        assert engine.serve(1) == 4


def test_layers_of_two_shapes_hit_where_the_server_does_the_copies(start_node):
    """This is the mode that LMCache uses with a GPU."""
    node = start_node(memory="32MiB")
    shapes = "(2,64,16,2,64):float16:3;(2,64,16,4,32):bfloat16:1"
    with Engine(spec_of(node=node.address), "lmcache_driven", shapes) as engine:
        assert engine.serve(1) == 0
        wait_for_chunks(node, 4)
        wait_until(lambda: engine.serve(1) == 4 and node.status()["counters"]["hit_blocks"] >= 8)


def test_encrypted_chunks_hit_after_a_restart(start_node, tmp_path):
    node = start_node(memory="32MiB")
    (key := tmp_path / "key").write_bytes(bytes(range(32)))
    spec = spec_of(node=node.address) | {"serde": {"type": "aesgcm", "master_key_path": str(key)}}
    for hits in (0, 4):
        with Engine(spec) as engine:
            assert engine.serve(1) == hits
            wait_for_chunks(node, 4)


def test_the_docs_give_the_settings_that_are_tested():
    for code in DOCS_COMMANDS:
        (spec,) = re.findall(r"--l2-adapter '(.*?)'", code, re.S)
        assert json.loads(spec) == spec_of(node="127.0.0.1:7411")


@for_each(blocks("lmcache"))
def test_lmcaches_benchmark_verifies_the_adapter_as_the_docs_say(block):
    # The status comes after the block's purge, and shows what that has left.
    code = block.code.replace("kill $node", "towpath status --json\nkill $node")
    said = paste(block._replace(code=code))
    assert "found=128/128" in said
    status, _ = json.JSONDecoder().raw_decode(said[said.rindex("\n{") + 1 :])
    assert [each["model"] for each in status["namespaces"]] == ["lmcache-object-sizes"]


def test_lmcaches_benchmark_finds_over_tcp_what_an_earlier_run_stored(start_node, tmp_path):
    node = start_node(memory="128MiB")

    def successes(flag):
        spec, output = spec_of(node=node.address, require="tcp"), tmp_path / "result.json"
        flags = ["--in-flight=4", "--lookup-max-hit-rate=1", "--format=json", "--output", output]
        run(PROGRAMS / "lmcache", "bench", "l2", "--l2-adapter", json.dumps(spec), *flags, flag)
        phases = json.loads(output.read_text())["metrics"].values()
        return [each["total_success"] for each in phases if "operation" in each]

    assert successes("--no-skip-verify") == [128] * 3
    assert successes("--only=lookup") == [128]
    wait_until(lambda: node.status()["leases"] == 0)
