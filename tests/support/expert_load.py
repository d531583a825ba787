"""Expert calls for tests."""

import contextlib
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
from processes import wait_until


def forward(experts, layer, x, ids, weights, **options):
    out = np.full(x.shape, np.nan, x.dtype)
    experts.forward(layer, x, ids, weights, out, **options)
    return out


@contextlib.contextmanager
def load_on(experts, model):
    """Three threads make calls that must all give the same bits. Yields a wait for more calls."""
    batches = [model.batch(tokens) for tokens in (1, 7, 60)]
    stop = threading.Event()

    def through_all(batch):
        return [forward(experts, layer, *batch) for layer in model.layers]

    def repeat(batch, expected):
        while not stop.is_set():
            assert np.array_equal(through_all(batch), expected)

    def go_on():
        enough = experts.counters().calls + 100
        wait_until(lambda: experts.counters().calls > enough or any(x.done() for x in callers))

    with ThreadPoolExecutor(3) as pool:
        answers = [through_all(batch) for batch in batches]
        callers = [pool.submit(repeat, *pair) for pair in zip(batches, answers, strict=True)]
        try:
            go_on()
            yield go_on
            go_on()
        finally:
            stop.set()
        for caller in callers:
            caller.result()
