"""Caches a model that has a recurrent state beside its keys and values."""

import numpy as np
import towpath

tokens = list(range(40))
kv = [np.ones((2, 8, len(tokens), 64), "float16")]
states = [np.ones((256, 4), "float16"), np.ones((8, 64, 64), "float32")]

shape = {"layers": 1, "kv_heads": 8, "head_size": 64, "state_sizes": [s.nbytes for s in states]}
cache = towpath.KVCache(None, model="org/hybrid", dtype="float16", memory="64MiB", **shape)
cache.store(tokens[:32], kv, states=states)  # The states after exactly these 32 tokens.
print("tokens reused:", cache.load(tokens, kv, states=states))
