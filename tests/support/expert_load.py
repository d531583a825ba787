"""Expert calls for tests."""

import contextlib
import itertools
import threading
from concurrent.futures import ThreadPoolExecutor

import ml_dtypes
import numpy as np
import towpath
from checkpoints import EXPERTS, relative_error
from processes import wait_until


def forward(experts, layer, x, ids, weights, **options):
    out = np.full(x.shape, np.nan, x.dtype)
    experts.forward(layer, x, ids, weights, out, **options)
    return out


def assert_serves(experts, model, allowed=1e-5, rounded=1e-2):
    """`rounded` is the error that is allowed with bfloat16 activations."""
    for layer in model.layers:
        for tokens, (dtype, least) in itertools.product(
            [1, 9], [(np.float32, 0), (ml_dtypes.bfloat16, rounded)]
        ):
            batch = model.batch(tokens, top_k=EXPERTS, dtype=dtype)
            error = relative_error(forward(experts, layer, *batch), model.expected(layer, *batch))
            assert error < max(allowed, least)


def assert_loads(folder, model, allowed=1e-5, rounded=1e-2, **settings):
    with towpath.Experts(None, settings={"experts": folder, **settings}) as experts:
        assert_serves(experts, model, allowed, rounded)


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
