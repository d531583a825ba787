"""A Python client, for whichever release's package it finds. It uses only what was released.

Usage: client.py store|load NODE TRANSPORT, put|put_fp4|get TRANSPORT, cache_fp8 NODE,
or experts NODE...
"""

import hashlib
import pickle
import sys

import ml_dtypes
import numpy as np
import towpath

TOKENS = list(range(64))
VALUES = np.random.default_rng(1).random((2, 2, 4, 64, 64)).astype(np.float16)
# After its first get, a receiver may ask for slots, which its sender may not know of.
PUTS = 4


def cache(node, transport):
    shape = {"layers": 2, "kv_heads": 4, "head_size": 64}
    return towpath.KVCache(node, model="test/old", dtype="float16", require=transport, **shape)


def store(*where):
    client = cache(*where)
    client.store(TOKENS, [tuple(layer) for layer in VALUES])
    client.flush()


def load(*where):
    got = np.zeros_like(VALUES)
    print(cache(*where).load(TOKENS, [tuple(layer) for layer in got]), np.array_equal(got, VALUES))


def put(transport):
    with towpath.create_relay(transport, slot_size_mb=1) as relay:
        for number in range(PUTS):
            sending = relay.put(VALUES + number)
            print(pickle.dumps(sending.metadata).hex(), flush=True)
            sending.wait()


def put_fp4(transport):
    with towpath.create_relay(transport, slot_size_mb=1) as relay:
        sending = relay.put(np.zeros(8, ml_dtypes.float4_e2m1fn))
        print(pickle.dumps(sending.metadata).hex())
        sending.cancel()


def cache_fp8(node):
    stored = VALUES.astype(ml_dtypes.float8_e4m3fnuz)
    shape = {"layers": 2, "kv_heads": 4, "head_size": 64}
    client = towpath.KVCache(node, model="test/old", dtype=stored.dtype, **shape)
    client.store(TOKENS, stored)
    print(client.load(TOKENS, got := np.zeros_like(stored)), got.tobytes() == stored.tobytes())


def get(transport):
    got = [np.zeros_like(VALUES) for _ in range(PUTS)]
    with towpath.create_relay(transport, slot_size_mb=1) as relay:
        for each in got:
            relay.get(pickle.loads(bytes.fromhex(input())), each)
    print(np.array_equal(got, [VALUES + number for number in range(PUTS)]))


def experts(*nodes):
    random = np.random.default_rng(2)
    ids, weights = np.array([[0, 3], [1, 2]]), random.random((2, 2), np.float32)
    with towpath.Experts(nodes) as router:
        for dtype in (np.float32, ml_dtypes.bfloat16):
            x = random.normal(size=(2, 64)).astype(dtype)
            results = set()
            for _ in range(8):
                router.forward(0, x, ids, weights, out := np.zeros_like(x))
                results.add(hashlib.sha256(out.tobytes()).hexdigest())
            print(*results)
        # Unpacking is part of what was released.
        print(all(answered for _, _, _, _, _, answered, _ in router.hosts()))


globals()[sys.argv[1]](*sys.argv[2:])
