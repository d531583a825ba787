"""Real vLLM engines, each in a process of its own. Importing vLLM is slow, so they share a fork."""

import multiprocessing
import os
import random
import sys
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, field

import psutil
import pytest
from processes import Node, towpath_json, wait_until

os.environ.update(
    VLLM_NO_USAGE_STATS="1",
    DO_NOT_TRACK="1",
    HF_HUB_DISABLE_TELEMETRY="1",
    VLLM_HOST_IP="127.0.0.1",
    GLOO_SOCKET_IFNAME="lo",
    VLLM_ENABLE_V1_MULTIPROCESSING="0",
    VLLM_CPU_OMP_THREADS_BIND="nobind",
    OMP_NUM_THREADS="1",
)

BLOCK = 32
FORKS = multiprocessing.get_context("forkserver")
FORKS.set_forkserver_preload(
    ["vllm.entrypoints.llm", "vllm.v1.worker.cpu_worker", "vllm.model_executor.models.llama"]
)

llm = None


def prompt(seed, blocks=3, vocabulary=250):
    """Whole blocks and a few tokens more."""
    return random.Random(seed).choices(range(10, vocabulary), k=blocks * BLOCK + 5)


@dataclass
class Answer:
    tokens: list
    logprobs: list
    cached: int = field(compare=False)
    handoff: dict | None = field(compare=False)

    @classmethod
    def of(cls, output):
        (only,) = output.outputs
        assert only.finish_reason == "length"
        chosen = [
            each[token].logprob for token, each in zip(only.token_ids, only.logprobs, strict=True)
        ]
        return cls(
            list(only.token_ids), chosen, output.num_cached_tokens, output.kv_transfer_params
        )

    def __eq__(self, other):
        """Greedy tokens can survive wrong keys and values; their probabilities do not."""
        close = pytest.approx(other.logprobs, abs=2e-3)
        return self.tokens == other.tokens and self.logprobs == close


def sampling(tokens, handoff=None):
    from vllm import SamplingParams

    extra = handoff and {"kv_transfer_params": handoff}
    return SamplingParams(
        temperature=0, max_tokens=tokens, ignore_eos=True, logprobs=0, extra_args=extra
    )


def start(model, options):
    global llm
    from vllm import LLM
    from vllm.model_executor.models import registry

    # vLLM would import itself once more, in another process, to look at each new architecture.
    registry._run_in_subprocess = lambda inspect: inspect()
    llm = LLM(str(model), **options)


def call(function, *arguments, **options):
    return function(llm, *arguments, **options)


def generate(llm, prompts, tokens=4, salt=None, adapter=None, handoff=None, forget=True):
    from vllm.lora.request import LoRARequest

    if forget:
        assert llm.reset_prefix_cache()
    inputs = [each if isinstance(each, dict) else {"prompt_token_ids": each} for each in prompts]
    outputs = llm.generate(
        [each | ({"cache_salt": salt} if salt else {}) for each in inputs],
        sampling(tokens, handoff),
        lora_request=adapter and LoRARequest(**adapter),
        use_tqdm=False,
    )
    return [Answer.of(each) for each in outputs]


class Engine:
    def __init__(
        self,
        model,
        store=None,
        role="kv_both",
        settings=None,
        environment=(),
        prepare=None,
        **options,
    ):
        """`prepare` runs in the engine's process before it starts."""
        if store is not None:
            options["kv_transfer_config"] = store.connector(role, **settings or {})
        defaults = {
            "dtype": "float32",
            "enforce_eager": True,
            "block_size": BLOCK,
            "max_model_len": 384,
            "max_num_seqs": 8,
            "max_num_batched_tokens": 384,
            "kv_cache_memory_bytes": 64 << 20,
            "num_gpu_blocks_override": 16,
            "skip_tokenizer_init": True,
        }
        self.pool = ProcessPoolExecutor(1, FORKS)
        self.process = psutil.Process(self.pool.submit(os.getpid).result())
        try:
            for name, value in dict(environment).items():
                self.pool.submit(set_variable, name, value).result()
            if prepare:
                self.pool.submit(prepare).result()
            self.pool.submit(start, model, defaults | options).result()
        except BaseException:
            self.kill()
            raise

    def begin(self, function, *arguments, **options):
        """Runs `function(llm, ...)` in the engine's process."""
        return self.pool.submit(call, function, *arguments, **options)

    def run(self, function, *arguments, **options):
        return self.begin(function, *arguments, **options).result()

    def __call__(self, one_prompt, **options):
        """Answers from an empty prefix cache, unless `forget` is false."""
        return self.run(generate, [one_prompt], **options)[0]

    def kill(self):
        for each in [*self.process.children(recursive=True), self.process]:
            each.kill()
        self.pool.shutdown()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.kill()


def set_variable(name, value):
    os.environ[name] = value
    if name == "PYTHONPATH":
        sys.path.insert(0, value)


class Store:
    """A node that can be started again at its address."""

    def __init__(self, folder, *flags, memory="512MiB"):
        self.flags = ("--memory", memory, *flags)
        self.credentials = ("--credentials", folder / "credentials")
        self.node = self.start("127.0.0.1:0")
        self.settings = {"node": self.node.address, "credentials": str(self.credentials[1])}

    def start(self, address):
        return Node("--listen", address, *self.flags, *self.credentials)

    def connector(self, role="kv_both", **settings):
        return {
            "kv_connector": "TowpathConnector",
            "kv_connector_module_path": "towpath.vllm",
            "kv_role": role,
            "kv_connector_extra_config": self.settings | settings,
        }

    def restart(self):
        self.node.__exit__()
        self.node = self.start(self.node.address)

    def status(self):
        return self.node.status(*self.credentials)

    def purge(self, *flags):
        towpath_json("purge", "--node", self.node.address, *self.credentials, *flags)

    def blocks(self):
        return self.node.blocks(*self.credentials)

    def wait_for_saves(self):
        wait_until(lambda: self.blocks() > 0 and self.status()["leases"] == 0)

    def fill(self, engine, one_prompt, blocks=3, **options):
        """Has the engine answer a prompt that the node lacks, and waits for its saves."""
        before = self.blocks()
        answer = engine(one_prompt, **options)
        wait_until(lambda: self.blocks() == before + blocks and self.status()["leases"] == 0)
        assert answer.cached == 0
        return answer

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.node.__exit__()
