"""Times vLLM's server with its experts on two hosts against the same server with its own.

Run it with the Python of an environment that has vLLM and Towpath. Both servers have the same flags
and all processes share this one's cores. Their requests take turns, and each figure is a median.
"""

import argparse
import contextlib
import json
import os
import signal
import statistics
import subprocess
import sys
import tempfile
import time
import urllib.request
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any, NamedTuple

import psutil
from huggingface_hub import snapshot_download
from peer_bench.measuring import free_port, require

MODEL = "ibm-granite/granite-3.1-1b-a400m-instruct"
PROMPT_TOKENS, ANSWER_TOKENS = 512, 48
TARGETS = {"prefill": 1.2, "decode": 1.0}
# vLLM's processes go on polling for a second after a request, which would slow the other server.
PAUSE_SECONDS = 1.5
# The `vllm` program asks for the version of "vllm", and the CPU build goes by another name.
PROGRAM = """
import importlib.metadata as metadata
version = metadata.version
def either(name):
    try:
        return version(name)
    except metadata.PackageNotFoundError:
        return version(f"{name}-cpu") + "+cpu"
metadata.version = either
from vllm.entrypoints.cli.main import main
main()
"""


class Answer(NamedTuple):
    tokens: list[int]
    first_logprob: float
    #: When each token came, in seconds from the request.
    times: list[float]


@contextlib.contextmanager
def started(command: list[str], **options: Any) -> Iterator[subprocess.Popen[str]]:
    with subprocess.Popen(command, text=True, process_group=0, **options) as process:
        try:
            yield process
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)


class Server:
    def __init__(self, stack: contextlib.ExitStack, flags: list[str]) -> None:
        port = free_port()
        self._url = f"http://127.0.0.1:{port}"
        self._log: IO[str] = stack.enter_context(tempfile.TemporaryFile("a+"))  # noqa: SIM115
        command = [sys.executable, "-c", PROGRAM, "serve", *flags]
        command += ["--host", "127.0.0.1", "--port", str(port)]
        self._process = stack.enter_context(
            started(command, stdout=self._log, stderr=subprocess.STDOUT)
        )

    def wait_until_ready(self) -> None:
        while self._process.poll() is None:
            with contextlib.suppress(OSError), urllib.request.urlopen(f"{self._url}/health"):
                return
            time.sleep(0.5)
        self._log.seek(0)
        raise RuntimeError(f"vLLM did not start:\n{self._log.read()}")

    def ask(self, text: str, prompt_tokens: int, tokens: int) -> Answer:
        time.sleep(PAUSE_SECONDS)
        body = {"prompt": text, "truncate_prompt_tokens": prompt_tokens, "max_tokens": tokens}
        body |= {"temperature": 0, "ignore_eos": True, "stream": True, "logprobs": 0}
        body |= {"return_token_ids": True, "cache_salt": os.urandom(8).hex()}
        request = urllib.request.Request(
            f"{self._url}/v1/completions",
            json.dumps(body).encode(),
            {"Content-Type": "application/json"},
        )
        chosen, logprobs, times, began = [], [], [], time.perf_counter()
        with urllib.request.urlopen(request) as stream:
            for line in stream:
                if line.startswith(b"data: {"):
                    (choice,) = json.loads(line.removeprefix(b"data: "))["choices"]
                    chosen += choice["token_ids"]
                    logprobs += choice["logprobs"]["token_logprobs"]
                    times += [time.perf_counter() - began] * len(choice["token_ids"])
        require(len(chosen) == tokens, "a request failed")
        return Answer(chosen, logprobs[0], times)

    def memory(self) -> int:
        """Resident bytes of the process that has the model."""
        processes = psutil.Process(self._process.pid).children(recursive=True)
        return int(max(each.memory_info().rss for each in processes))


def start_hosts(
    stack: contextlib.ExitStack, program: list[str], folder: str, port: int
) -> list[str]:
    """Each has half of the layers. Returns their addresses."""
    layers = json.loads(Path(folder, "config.json").read_text())["num_hidden_layers"]
    halves = [f"0-{layers // 2 - 1}", f"{layers // 2}-{layers - 1}"]
    addresses = [f"127.0.0.1:{port}", f"127.0.0.1:{port + 1}"]
    for address, half in zip(addresses, halves, strict=True):
        flags = ["--listen", address, "--experts", folder, "--experts-layers", half]
        host = stack.enter_context(started([*program, "serve", *flags], stdout=subprocess.PIPE))
        assert host.stdout is not None
        require(host.stdout.readline().startswith("ready"), "a host did not start")
    return addresses


def measure(servers: dict[str, Server], rounds: int, exact: bool) -> dict[str, Any]:
    """Tokens a second, by phase and server, for each round."""
    text = (Path(__file__).parents[1] / "LICENSE").read_text()[:6000]
    speeds: dict[str, Any] = {phase: {name: [] for name in servers} for phase in TARGETS}
    for server in servers.values():
        server.ask(text, 64, 4)
    for turn in range(rounds):
        answers = []
        for name in sorted(servers, reverse=turn % 2 == 1):
            answers.append(answer := servers[name].ask(text, PROMPT_TOKENS, ANSWER_TOKENS + 1))
            speeds["prefill"][name].append(PROMPT_TOKENS / answer.times[0])
            speeds["decode"][name].append(ANSWER_TOKENS / (answer.times[-1] - answer.times[0]))
        one, other = answers
        # With 16 bits the two round differently, and their answers may part ways.
        is_close = abs(one.first_logprob - other.first_logprob) < 0.2
        require(one.tokens == other.tokens if exact else is_close, "the servers' answers differ")
    return speeds


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other flags go to both servers.")
    parser.add_argument("--dtype", default="float32", choices=["float32", "bfloat16"])
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--towpath", help="the hosts' program (default: the package's)")
    # vLLM compiles its model anew for other addresses, so these are not left to chance.
    parser.add_argument("--host-port", type=int, default=17411, help="the first of the hosts' two")
    given, flags = parser.parse_known_args()
    folder = snapshot_download(MODEL, allow_patterns=["*.json", "*.txt", "*.safetensors"])
    flags = [folder, "--dtype", given.dtype, "--max-model-len", "2048", *flags]
    flags += ["--kv-cache-memory-bytes", str(512 << 20)]
    # That is a whole prompt, and makes the warm-up shorter than vLLM's default would.
    flags += ["--max-num-batched-tokens", str(PROMPT_TOKENS)]
    os.environ.update(VLLM_NO_USAGE_STATS="1", VLLM_HOST_IP="127.0.0.1", GLOO_SOCKET_IFNAME="lo")
    # vLLM would keep a core from its model, and the hosts would use it.
    os.environ.setdefault("VLLM_CPU_NUM_OF_RESERVED_CPU", "0")
    with contextlib.ExitStack() as stack:
        program = [given.towpath] if given.towpath else [sys.executable, "-m", "towpath"]
        private = stack.enter_context(tempfile.TemporaryDirectory())
        os.environ["TOWPATH_CREDENTIALS"] = f"{private}/credentials"
        hosts = start_hosts(stack, program, folder, given.host_port)
        plugin = json.dumps({"towpath_experts": {"node": hosts}})
        servers = {
            "local": Server(stack, flags),
            "remote": Server(stack, [*flags, "--additional-config", plugin]),
        }
        for server in servers.values():
            server.wait_until_ready()
        speeds = measure(servers, given.rounds, exact=given.dtype == "float32")
        memory = {name: server.memory() / 2**30 for name, server in servers.items()}
    print(f"{given.dtype:20}{'local':>8}{'remote':>8}{'ratio':>8}{'range':>14}{'target':>8}")
    is_met = True
    for phase, target in TARGETS.items():
        local, remote = (speeds[phase][name] for name in ("local", "remote"))
        ratios = [one / other for one, other in zip(remote, local, strict=True)]
        is_met &= statistics.median(ratios) >= target
        print(
            f"{phase + ', tokens/s':20}{statistics.median(local):8.1f}"
            f"{statistics.median(remote):8.1f}{statistics.median(ratios):8.2f}"
            f"{f'{min(ratios):.2f}-{max(ratios):.2f}':>14}{target:8.1f}"
        )
    print(f"{'vLLM, GiB':20}{memory['local']:8.2f}{memory['remote']:8.2f}")
    return 0 if is_met else 1


if __name__ == "__main__":
    sys.exit(main())
