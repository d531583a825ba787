"""Compares what a model says after a hit with what it says after a recompute.

Checksums show that bytes came back as they were saved. Only the model can show that they were the
right bytes to save, and went to the right place.
"""

import math
import random
import secrets
import time
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from vllm import SamplingParams
from vllm.distributed.kv_transfer import get_kv_transfer_group

RIGHT, WRONG, UNKNOWN = 0, 1, 3

_COMPARED_TOKENS = 5
# A hit computes the rest of the prompt in a batch of another shape, which changes the rounding.
_ROUNDING = {torch.float32: 0.002, torch.float16: 0.02}
_COARSE_ROUNDING = 0.1


class Verdict(NamedTuple):
    status: int
    text: str


@dataclass(frozen=True)
class _Answer:
    logprobs: dict[int, float]
    cached: int
    seconds: float

    def distance(self, other: "_Answer") -> float:
        """The largest difference among the likeliest tokens. A token that one of them does not list
        is at most as likely as the last that it does."""
        differences = [
            abs(one.logprobs[token] - two.logprobs.get(token, min(two.logprobs.values())))
            for one, two in ((self, other), (other, self))
            for token in sorted(one.logprobs, key=one.logprobs.__getitem__)[-_COMPARED_TOKENS:]
        ]
        return max(math.inf if math.isnan(each) else each for each in differences)


def _clear_pages(worker: Any) -> None:
    """Runs in each worker. Otherwise a page that a load misses could still have the right bytes."""
    get_kv_transfer_group()._worker.end_saves()
    with torch.inference_mode():
        for layer in worker.vllm_config.compilation_config.static_forward_context.values():
            cache = getattr(layer, "kv_cache", ())
            for tensor in cache if isinstance(cache, list | tuple) else [cache]:
                if isinstance(tensor, torch.Tensor):
                    tensor.zero_()


class _Prober:
    def __init__(self, llm: Any) -> None:
        self._llm, config = llm, llm.llm_engine.vllm_config
        most = config.model_config.max_logprobs
        self._sampling = SamplingParams(
            temperature=0, max_tokens=1, logprobs=min(20, most) if most >= 0 else 20
        )
        self._random = random.Random(0)
        # Special tokens, such as those that stand for images, are at either end.
        size = config.model_config.get_vocab_size()
        self._vocabulary = range(size // 10, size * 3 // 4)

    def tokens(self, count: int) -> list[int]:
        return self._random.choices(self._vocabulary, k=count)

    def ask(self, tokens: list[int], salt: str | None = None) -> _Answer:
        """With no salt, nothing can be reused."""
        prompt = {"prompt_token_ids": tokens, "cache_salt": salt or _new_salt()}
        began = time.perf_counter()
        (output,) = self._llm.generate([prompt], self._sampling, use_tqdm=False)
        seconds = time.perf_counter() - began
        logprobs = {token: each.logprob for token, each in output.outputs[0].logprobs[0].items()}
        return _Answer(logprobs, output.num_cached_tokens or 0, seconds)

    def forget(self) -> None:
        """Leaves only what the node has."""
        if not self._llm.reset_prefix_cache():
            raise RuntimeError("vLLM did not reset its prefix cache")
        self._llm.collective_rpc(_clear_pages)
        # The first step after a reset reads the weights, which is no part of a hit's time.
        # A prompt of one token would crash vLLM's AVX-512 kernel for Qwen3.5.
        self.ask(self.tokens(2))


def _new_salt() -> str:
    return f"towpath-check-{secrets.token_hex(8)}"


def run(llm: Any, length: int | None) -> Verdict:
    config, prober = llm.llm_engine.vllm_config, _Prober(llm)
    block, longest = config.cache_config.block_size, config.model_config.max_model_len - 1
    # A few tokens after the last whole block are computed in any case.
    few = min(7, block - 1)
    length = min(length or max(1024, 3 * block), longest - 3 * few) // block * block + few
    stored = prober.tokens(length)
    cases = {
        "the same prompt": stored,
        "a longer turn": stored + prober.tokens(2 * few),
        "another ending": stored[:-few] + prober.tokens(few),
    }
    salt = _new_salt()
    prober.ask(stored, salt)
    own_hits = {name: prober.ask(tokens, salt) for name, tokens in cases.items()}
    recomputed = {name: prober.ask(tokens) for name, tokens in cases.items()}
    # This is what wrong blocks would look like.
    other = prober.ask(prober.tokens(length - few) + stored[-few:])
    hits = {}
    for name, tokens in cases.items():
        prober.forget()
        hits[name] = prober.ask(tokens, salt)

    # vLLM's own hits show how much rounding differs here. Without any, the dtype has to say.
    noise = [own_hits[name].distance(recomputed[name]) for name in cases if own_hits[name].cached]
    by_dtype = _ROUNDING.get(config.model_config.dtype, _COARSE_ROUNDING)
    allowed = max(2 * max(noise), _ROUNDING[torch.float32]) if noise else by_dtype
    distances = {name: hits[name].distance(recomputed[name]) for name in cases}
    lines = [f"{'':16}{'tokens':>8}{'loaded':>8}{'difference':>12}{'recompute':>12}{'hit':>12}"]
    lines += [
        f"{name:16}{len(tokens):8}{hits[name].cached:8}{distances[name]:12.4f}"
        f"{recomputed[name].seconds * 1e3:9.1f} ms{hits[name].seconds * 1e3:9.1f} ms"
        for name, tokens in cases.items()
    ]
    signal = other.distance(recomputed["the same prompt"])
    lines += [
        "",
        f"Log probabilities may differ by {allowed:.4f} through rounding. "
        f"Another prefix changes them by {signal:.4f}.",
    ]
    saved = sum(recomputed[name].seconds - hits[name].seconds for name in cases) / len(cases)
    if any(hits[name].cached and distances[name] > allowed for name in cases):
        status, words = WRONG, "WRONG: hits change the output. Do not use the connector like this."
    elif not all(each.cached for each in hits.values()):
        status = UNKNOWN
        words = (
            f"UNKNOWN: there was no hit. The prompt needs more than a block of {block} tokens, and "
            "the node must answer and have room; vLLM's log above says which."
        )
    elif signal <= 2 * allowed:
        status = UNKNOWN
        words = "UNKNOWN: the output depends too little on the prefix to show a wrong one."
    else:
        status = RIGHT
        words = (
            "RIGHT: hits give the log probabilities of a recompute. "
            f"A hit {'saves' if saved >= 0 else 'costs'} {abs(saved) * 1e3:.1f} ms."
        )
    return Verdict(status, "\n".join([*lines, words]))
