"""How much sooner a restarted vLLM reaches its first token when a node has the prompt's prefix.

Usage: python bench/vllm_restart.py [--model NAME]      with vLLM and the towpath wheel installed

Prints JSON as `towpath bench` does. One engine computes some prompts and exits. A new one then gets
each of them once, in turn with prompts that nobody has seen, which are the baseline. That engine
saves nothing, so the baseline pays only for a lookup. The ratio is the median over the pairs.
"""

import argparse
import json
import multiprocessing
import os
import random
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from typing import Any

PREFIX_TOKENS = 1000
QUESTION_TOKENS = 8


def prompt(prefix: int, question: int) -> list[int]:
    words = range(100, 10_000)
    return [
        *random.Random(f"prefix {prefix}").choices(words, k=PREFIX_TOKENS),
        *random.Random(f"question {question}").choices(words, k=QUESTION_TOKENS),
    ]


def start(options: argparse.Namespace, role: str) -> Callable[[list[int]], tuple[float, int]]:
    """Returns a function that gives a prompt's milliseconds and cached tokens."""
    # vLLM logs to stdout, which is for the result.
    os.dup2(2, 1)
    from vllm import LLM, SamplingParams

    llm = LLM(
        options.model,
        dtype=options.dtype,
        block_size=options.block_size,
        max_model_len=2048,
        kv_cache_memory_bytes=1 << 30,
        enforce_eager=True,
        skip_tokenizer_init=True,
        kv_transfer_config={
            "kv_connector": "TowpathConnector",
            "kv_connector_module_path": "towpath.vllm",
            "kv_role": role,
            "kv_connector_extra_config": {"node": options.node},
        },
    )
    one_token = SamplingParams(temperature=0, max_tokens=1)

    def first_token(tokens: list[int]) -> tuple[float, int]:
        began = time.perf_counter()
        (output,) = llm.generate({"prompt_token_ids": tokens}, one_token, use_tqdm=False)
        spent = 1e3 * (time.perf_counter() - began)
        return spent, output.num_cached_tokens

    return first_token


def before_restart(options: argparse.Namespace) -> None:
    first_token = start(options, "kv_producer")
    for pair in range(options.pairs):
        first_token(prompt(pair, 0))


def after_restart(options: argparse.Namespace) -> list[tuple[float, float]]:
    first_token = start(options, "kv_consumer")
    # Kernels are set up on first use, which concerns neither side. These prompts are misses.
    reused = PREFIX_TOKENS // options.block_size * options.block_size
    first_token(prompt(-1, 1))
    first_token(prompt(-2, 1)[reused:])
    pairs = []
    for pair in range(options.pairs):
        hit, cached = first_token(prompt(pair, 1))
        miss, none = first_token(prompt(options.pairs + pair, 1))
        if (cached, none) != (reused, 0):
            raise RuntimeError(f"{cached} and {none} tokens were reused, not {reused} and 0")
        pairs.append((hit, miss))
    return pairs


def in_new_process(work: Callable[[argparse.Namespace], Any], options: argparse.Namespace) -> Any:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(work, options).result()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    # A CPU that lacks bfloat16 emulates it, which would make the baseline needlessly slow.
    parser.add_argument("--dtype", default="float32")
    parser.add_argument("--block-size", type=int, default=32)
    parser.add_argument("--pairs", type=int, default=9)
    parser.add_argument("--memory", default="1GiB", help="the node's; it must hold every prefix")
    options = parser.parse_args()
    for name, value in {
        "VLLM_NO_USAGE_STATS": "1",
        "VLLM_HOST_IP": "127.0.0.1",
        "GLOO_SOCKET_IFNAME": "lo",
        "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
    }.items():
        os.environ.setdefault(name, value)
    serve = ["-m", "towpath", "serve", "--listen", "127.0.0.1:0", "--memory", options.memory]
    with subprocess.Popen([sys.executable, *serve], stdout=subprocess.PIPE, text=True) as node:
        try:
            assert node.stdout is not None
            options.node = node.stdout.readline().removeprefix("ready ").strip()
            if not options.node:
                sys.exit("error: the node did not start")
            in_new_process(before_restart, options)
            pairs = in_new_process(after_restart, options)
        finally:
            node.terminate()
    row = {
        "name": "vllm.restart",
        "value": statistics.median(hit for hit, _ in pairs),
        "unit": "ms",
        "baseline": "the same engine with no hit",
        "baseline_value": statistics.median(miss for _, miss in pairs),
        "ratio": statistics.median(miss / hit for hit, miss in pairs),
    }
    print(json.dumps([row], indent=2))


if __name__ == "__main__":
    main()
