"""Hands a tensor from one process to another, and shares a KV cache within one."""

import asyncio
import multiprocessing
from multiprocessing.connection import Connection

import numpy as np
import towpath


async def encode(pipe: Connection) -> None:
    relay = towpath.create_relay("auto", engine_id="encoder", credits=4, slot_size_mb=64)
    put = await relay.put_async(np.ones((1024, 1024), np.float32), request_id="r1")
    pipe.send(put.metadata)
    await put.wait_for_completion()
    relay.close()


async def decode(pipe: Connection) -> None:
    relay = towpath.create_relay("auto", engine_id="decoder")
    features = np.empty((1024, 1024), np.float32)
    get = await relay.get_async(pipe.recv(), features, request_id="r1")
    await get.wait_for_completion()
    print("sum of the features:", features.sum())
    relay.close()


def reuse_a_prefix() -> None:
    tokens = list(range(40))
    kv = [(np.ones((8, 40, 64), np.float16), np.ones((8, 40, 64), np.float16)) for _ in range(2)]
    shape = {"layers": 2, "kv_heads": 8, "head_size": 64}
    cache = towpath.KVCache(None, model="org/name@main", dtype="float16", memory="64MiB", **shape)
    cache.store(tokens, kv)
    print("tokens reused:", cache.load(tokens, kv))


if __name__ == "__main__":
    here, there = multiprocessing.Pipe()
    encoder = multiprocessing.get_context("fork").Process(target=lambda: asyncio.run(encode(there)))
    encoder.start()
    asyncio.run(decode(here))
    encoder.join()
    reuse_a_prefix()
