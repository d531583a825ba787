"""A real model reuses a long prompt in another process, after its node has been restarted.

Usage: python examples/prefix_reuse.py [MODEL]    with towpath, torch and transformers installed
"""

import contextlib
import multiprocessing
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from typing import Any

import torch
from towpath.transformers import PrefixCache
from transformers import AutoModelForCausalLM, AutoTokenizer

MODELS = ["HuggingFaceTB/SmolLM2-135M-Instruct", "openai-community/gpt2"]
PREFIX_TOKENS = 1000
LOGBOOK = " ".join(f"On day {day} the barge passed lock {day * 7 % 31}." for day in range(200))


class FirstTokenTimer:
    """A streamer, which is given the prompt and then each new token."""

    def __init__(self) -> None:
        self.start = time.perf_counter()
        self.times: list[float] = []

    def put(self, _: Any) -> None:
        self.times.append(time.perf_counter() - self.start)

    def end(self) -> None:
        self.seconds = self.times[1]


def load_model() -> tuple[Any, Any]:
    names = sys.argv[1:] or MODELS
    for name in names:
        with contextlib.suppress(*[] if name == names[-1] else [OSError]):
            model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
            break
    return model, AutoTokenizer.from_pretrained(name)


def answer(address: str, question: str) -> None:
    model, tokenizer = load_model()
    prefix = tokenizer.encode(LOGBOOK)[:PREFIX_TOKENS]
    input_ids = torch.tensor([prefix + tokenizer.encode(question)])
    settings = {"max_new_tokens": 12, "do_sample": False, "attention_mask": input_ids >= 0}
    # So that neither timing includes PyTorch's own start.
    model.generate(input_ids[:, -32:], max_new_tokens=2, attention_mask=input_ids[:, -32:] >= 0)
    expected = model.generate(input_ids, streamer=(plain := FirstTokenTimer()), **settings)

    with PrefixCache(model, address) as cache:
        output = cache.generate(input_ids, streamer=(cached := FirstTokenTimer()), **settings)

    if not torch.equal(output, expected):
        raise RuntimeError("the tokens differ from those without the cache")
    print(f"answer: {tokenizer.decode(output[0, input_ids.shape[1] :])!r}, as without the cache")
    print(
        f"reused {cache.reused_tokens} of {input_ids.shape[1]} tokens; first token after "
        f"{cached.seconds:.3f} s instead of {plain.seconds:.3f} s, "
        f"{plain.seconds / cached.seconds:.1f} times sooner",
        flush=True,
    )


@contextlib.contextmanager
def node(directory: str) -> Iterator[str]:
    command = [sys.executable, "-m", "towpath", "serve", "--listen", "127.0.0.1:0"]
    tiers = ["--memory", "256MiB", "--disk", directory, "--disk-size", "512MiB"]
    with subprocess.Popen([*command, *tiers], stdout=subprocess.PIPE, text=True) as process:
        try:
            ready = process.stdout.readline().split() if process.stdout else []
            yield ready[1] if ready else sys.exit("error: the node did not start")
        finally:
            process.terminate()


def main() -> None:
    fresh = multiprocessing.get_context("spawn")
    with tempfile.TemporaryDirectory() as directory:
        for question in ("\nOn day 3 the", "\nOn day 5 the"):
            with node(directory) as address, ProcessPoolExecutor(1, fresh) as engine:
                engine.submit(answer, address, question).result()


if __name__ == "__main__":
    main()
