"""`vllm.trace`: the time to the first token in conversations that do not all fit in the cache."""

import itertools
import time

from peer_bench.rounds import Timing
from peer_bench.vllm import conversations
from peer_bench.vllm.engine import Engine

REQUESTS = 60
# A conversation's pauses decide the order of requests, and are not waited out. This one lets a
# connector save and evict, as it could between real requests.
_PAUSE_SECONDS = 0.01


class Trace:
    """Each trial goes on with the next requests, which are the same for every entrant."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._requests = conversations.requests(seed=1)

    def trial(self, _seed: int) -> Timing:
        requests = list(itertools.islice(self._requests, REQUESTS))
        timings, answers = [], []
        for request in requests:
            time.sleep(_PAUSE_SECONDS)
            timing, answer = self._engine.first_token(request.text[: request.prompt_tokens])
            timings.append(timing)
            answers.append(answer)
        # Checking in between would give more time to the entrant that computes the references.
        for request, answer in zip(requests, answers, strict=True):
            self._engine.model.check(request.text, request.prompt_tokens, answer.logprobs)
        cached = sum(each.cached_tokens for each in answers)
        return Timing(
            sum(each.seconds for each in timings),
            sum(each.cpu_seconds for each in timings),
            operations=REQUESTS,
            size=0,
            details={"cached_share": cached / sum(each.prompt_tokens for each in requests)},
        )
