"""`vllm.miss`: the throughput on prompts that nobody has seen, while the connector saves them."""

import random
import time

from peer_bench.measuring import require
from peer_bench.rounds import Timing
from peer_bench.vllm.engine import BLOCK_TOKENS, Answer, Engine
from peer_bench.vllm.model import VOCABULARY

PROMPTS, PROMPT_TOKENS, ANSWER_TOKENS = 4, 260, 8
_SAVE_SECONDS = 0.05


class Miss:
    def __init__(self, engine: Engine) -> None:
        self._engine = engine

    def trial(self, seed: int) -> Timing:
        chance = random.Random(f"miss {seed}")
        prompts = [chance.choices(range(VOCABULARY), k=PROMPT_TOKENS) for _ in range(PROMPTS)]
        # Each engine has been stopped since its last turn, and catches up outside the timing.
        self._engine.forget()
        timing, answers = self._engine.generate(prompts, ANSWER_TOKENS)
        require(not any(each.cached_tokens for each in answers), "a new prompt had a hit")
        texts = [prompt + each.tokens for prompt, each in zip(prompts, answers, strict=True)]
        self._check(texts, answers)
        timing = timing._replace(operations=PROMPTS * (PROMPT_TOKENS + ANSWER_TOKENS))
        if self._engine.has_connector:
            timing = timing._replace(details={"saved_share": self._saved_share(texts)})
        return timing

    def _saved_share(self, texts: list[list[int]]) -> float:
        """Dropping saves would be an easy way to win, so the prompts are asked for again."""
        time.sleep(_SAVE_SECONDS)
        self._engine.forget()
        _, answers = self._engine.generate([text[:PROMPT_TOKENS] for text in texts], 1)
        self._check(texts, answers)
        saved = sum(each.cached_tokens for each in answers)
        require(saved > 0, "none of the prompts was saved")
        return saved / (PROMPTS * (PROMPT_TOKENS // BLOCK_TOKENS * BLOCK_TOKENS))

    def _check(self, texts: list[list[int]], answers: list[Answer]) -> None:
        for text, answer in zip(texts, answers, strict=True):
            self._engine.model.check(text, PROMPT_TOKENS, answer.logprobs)
