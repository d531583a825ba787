"""What the tests of sglang-omni's older and newer stages share."""

import asyncio
import time

import torch
from towpath.sglang_omni import TowpathRelay


def small_relay(name):
    return TowpathRelay(name, slot_size_mb=1, credits=2)


def chunk(number):
    """Three tensors, and too large to travel inside a control message."""
    extras = {"ids": torch.arange(5) + number, "mask": torch.ones(3, dtype=torch.bool)}
    return torch.full((40_000,), number, dtype=torch.bfloat16), extras


def assert_is_chunk(item, number):
    data, extras = chunk(number)
    assert torch.equal(item.data, data)
    assert all(torch.equal(item.metadata[name], extras[name]) for name in extras)


def is_idle(relay):
    health = relay.health()
    return (health["operations"], health["used_bytes"]) == (0, 0)


async def until(condition):
    """Gives up well before a forgotten put would time out by itself."""
    deadline = time.monotonic() + 15
    while not condition():
        assert time.monotonic() < deadline, "the condition never came true"
        await asyncio.sleep(0.01)
