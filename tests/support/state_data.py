"""A small hybrid model whose keys, values and states follow from the tokens before them."""

import zlib

import numpy as np

BLOCK = 4
STATES = {"model": "hybrid", "dtype": "float32", "block_tokens": BLOCK, "state_sizes": [1024, 24]}
ATTENTION = {"layers": 2, "kv_heads": 2, "head_size": 16}


def _random_for(tokens):
    return np.random.default_rng(zlib.crc32(np.array(tokens, "u4").tobytes()))


def states_of(tokens):
    random = _random_for(tokens)
    return [random.random((16, 16), "f"), random.integers(2**15, size=12, dtype="i2")]


def kv_of(tokens):
    kv = np.zeros((2, 2, 2, len(tokens), 16), "f")
    for end in range(BLOCK, len(tokens) + 1, BLOCK):
        kv[..., end - BLOCK : end, :] = _random_for(tokens[:end]).random((2, 2, 2, BLOCK, 16))
    return list(kv)


class Prompt:
    def __init__(self, tokens):
        self.tokens = list(tokens)

    def store(self, cache):
        return cache.store(self.tokens, kv_of(self.tokens), states=states_of(self.tokens))

    def load(self, cache):
        """Returns the count, after checking every byte that it covers."""
        kv, states = np.zeros((2, 2, 2, len(self.tokens), 16), "f"), states_of([])
        count = cache.load(self.tokens, kv, states=states)
        assert np.array_equal(kv[..., :count, :], kv_of(self.tokens[:count]))
        assert count == 0 or all(map(np.array_equal, states, states_of(self.tokens[:count])))
        return count

    # These two ask the node key by key, which does not count as a use.

    def cached_blocks(self, cache):
        return _flags(cache, cache._keys(self.tokens, None, None))

    def cached_states(self, cache):
        keys = cache._keys(self.tokens, None, None)
        return _flags(cache, keys.of_group(1, 0, len(keys)))


def _flags(cache, keys):
    call, flags = cache._native.contains(keys, 30.0)
    cache._finish(call)
    return flags()
