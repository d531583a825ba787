"""Makes the requests of coding agents, with 512 times fewer tokens than real ones have.

The distributions are fitted to 100 of the conversations at github.com/callanjfox/kv-cache-tester.
"""

import heapq
import itertools
import math
import random
from collections.abc import Iterator
from typing import NamedTuple

from peer_bench.vllm.model import VOCABULARY

SHRINK = 512
_ARRIVAL_SECONDS = 60
_MAX_PAUSE_SECONDS = 3600
_MAX_TOKENS = 500_000
# Most turns follow a call of a tool. The others wait for a person.
_PERSON_SHARE = 0.07


class LogNormal(NamedTuple):
    median: float
    sigma: float

    def draw(self, chance: random.Random) -> float:
        return chance.lognormvariate(math.log(self.median), self.sigma)


_TURNS = LogNormal(32, 1.0)
_FIRST_TOKENS = LogNormal(80_000, 1.0)
_ADDED_TOKENS = LogNormal(900, 1.2)
_TOOL_SECONDS = LogNormal(20, 0.9)
_PERSON_SECONDS = LogNormal(230, 1.4)


class Request(NamedTuple):
    seconds: float
    prompt_tokens: int
    #: The whole conversation, of which the prompt is the start.
    text: list[int]


def _conversation(chance: random.Random, seconds: float) -> list[Request]:
    tokens = min(_FIRST_TOKENS.draw(chance), _MAX_TOKENS)
    turns = []
    for _ in range(math.ceil(_TURNS.draw(chance))):
        turns.append((seconds, math.ceil(tokens / SHRINK)))
        pause = _PERSON_SECONDS if chance.random() < _PERSON_SHARE else _TOOL_SECONDS
        seconds += min(pause.draw(chance), _MAX_PAUSE_SECONDS)
        tokens += _ADDED_TOKENS.draw(chance)
        if tokens > _MAX_TOKENS:
            break
    text = chance.choices(range(VOCABULARY), k=turns[-1][1])
    return [Request(*turn, text) for turn in turns]


def requests(seed: int) -> Iterator[Request]:
    """An endless stream in order of time. It starts once the load has become steady."""
    chance = random.Random(f"conversations {seed}")
    waiting: list[Request] = []
    arrivals = (chance.expovariate(1 / _ARRIVAL_SECONDS) for _ in itertools.count())
    for now in itertools.accumulate(arrivals, initial=-4.0 * _MAX_PAUSE_SECONDS):
        while waiting and waiting[0].seconds < now:
            if (request := heapq.heappop(waiting)).seconds >= 0:
                yield request
        for request in _conversation(chance, now):
            heapq.heappush(waiting, request)
