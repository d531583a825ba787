"""`vllm.hit`: how much later the first token comes from the connector than from vLLM's cache."""

import random
import statistics
import time

from peer_bench.measuring import require
from peer_bench.rounds import Timing
from peer_bench.vllm.engine import Engine
from peer_bench.vllm.model import VOCABULARY

PREFIX_TOKENS, QUESTION_TOKENS = 2048, 4
PAIRS = 7
_SAVE_SECONDS = 1
# What a connector still does after one answer must not delay the next.
_PAUSE_SECONDS = 0.02


class Hit:
    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        chance = random.Random("hit")
        self._prompt = chance.choices(range(VOCABULARY), k=PREFIX_TOKENS + QUESTION_TOKENS)
        self._ask(cached_tokens=0)
        time.sleep(_SAVE_SECONDS)

    def trial(self, _seed: int) -> Timing:
        pairs = []
        for _ in range(PAIRS):
            self._engine.forget()
            # The first answer puts the prefix into vLLM's cache, where the second finds it.
            pairs.append((self._ask(PREFIX_TOKENS), self._ask(PREFIX_TOKENS)))
        median = statistics.median
        return Timing(
            median(loaded.seconds - own.seconds for loaded, own in pairs),
            median(loaded.cpu_seconds - own.cpu_seconds for loaded, own in pairs),
            operations=1,
            size=0,
            details={
                "connector_hit_ms": 1e3 * median(loaded.seconds for loaded, _ in pairs),
                "own_hit_ms": 1e3 * median(own.seconds for _, own in pairs),
            },
        )

    def _ask(self, cached_tokens: int) -> Timing:
        time.sleep(_PAUSE_SECONDS)
        timing, answer = self._engine.first_token(self._prompt)
        require(
            answer.cached_tokens == cached_tokens,
            f"{answer.cached_tokens} tokens were cached, not {cached_tokens}",
        )
        self._engine.model.check(self._prompt, len(self._prompt), answer.logprobs)
        return timing
