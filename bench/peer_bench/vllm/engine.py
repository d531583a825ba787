"""One vLLM engine. Every entrant has the same one, except for its connector."""

import time
from dataclasses import dataclass
from typing import Any

from peer_bench.measuring import require, timed
from peer_bench.rounds import Timing
from peer_bench.vllm.model import MAX_TOKENS, Model

BLOCK_TOKENS = 32
_STEP_TOKENS = 256
_LOGPROBS = 4
_TIMEOUT_SECONDS = 10
# By default, a request fails if its blocks are evicted between the lookup and the load.
_TRANSFER = {"kv_role": "kv_both", "kv_load_failure_policy": "recompute"}


@dataclass(frozen=True)
class Answer:
    tokens: list[int]
    #: For each token, those of the likeliest few.
    logprobs: list[dict[int, float]]
    cached_tokens: int

    @classmethod
    def of(cls, output: Any) -> "Answer":
        (only,) = output.outputs
        logprobs = [{token: each.logprob for token, each in top.items()} for top in only.logprobs]
        return cls(list(only.token_ids), logprobs, output.num_cached_tokens)


class Engine:
    def __init__(self, model: Model, connector: dict[str, Any] | None) -> None:
        from vllm import LLM
        from vllm.model_executor.models import registry

        # vLLM would import itself once more, only to inspect the model's class.
        registry._run_in_subprocess = lambda inspect: inspect()
        self.model, self.has_connector = model, connector is not None
        self._llm = LLM(
            str(model.folder),
            dtype="float32",
            enforce_eager=True,
            skip_tokenizer_init=True,
            block_size=BLOCK_TOKENS,
            max_model_len=MAX_TOKENS - BLOCK_TOKENS,
            max_num_seqs=8,
            max_num_batched_tokens=_STEP_TOKENS,
            kv_cache_memory_bytes=MAX_TOKENS << 16,
            # The scheduler and the worker share a process, as they do on one GPU. The CPU build
            # would replace the name "uni" with two processes, which spin while they wait.
            distributed_executor_backend="vllm.v1.executor.uniproc_executor.UniProcExecutor",
            kv_transfer_config=connector and _TRANSFER | connector,
        )

    def generate(self, prompts: list[list[int]], tokens: int) -> tuple[Timing, list[Answer]]:
        from vllm import SamplingParams

        inputs = [{"prompt_token_ids": each} for each in prompts]
        sampling = SamplingParams(
            temperature=0, max_tokens=tokens, ignore_eos=True, logprobs=_LOGPROBS
        )
        outputs: list[Any] = []
        timing = timed(
            lambda: outputs.extend(self._llm.generate(inputs, sampling, use_tqdm=False)),
            len(prompts),
        )
        answers = [Answer.of(each) for each in outputs]
        require(all(len(each.tokens) == tokens for each in answers), "a request failed")
        return timing, answers

    def first_token(self, prompt: list[int]) -> tuple[Timing, Answer]:
        timing, (answer,) = self.generate([prompt], 1)
        return timing, answer

    def forget(self) -> None:
        """Empties vLLM's own cache, and leaves the connector's as it is."""
        deadline = time.monotonic() + _TIMEOUT_SECONDS
        # A connector may hold pages until it has saved them, and says so only in a step.
        while not self._llm.reset_prefix_cache():
            require(time.monotonic() < deadline, "the connector did not give its pages back")
            self.first_token([0])
        # What a connector does about a reset is no part of the next request.
        self.first_token([0])
