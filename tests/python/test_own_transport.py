"""A transport from a plugin, under Python's relay and KV cache."""

import sys

import pytest
import towpath
from processes import BUILD, run

PLUGIN = BUILD / "tests/libtransport_plugin.so"


def with_plugin(code):
    """Runs in a new process, since a plugin stays loaded and would reach the other tests."""
    start = f"import numpy as np, towpath\ntowpath.backends.load_plugin({str(PLUGIN)!r})\n"
    return run(sys.executable, "-c", start + code).strip()


def test_a_plugins_transport_is_a_relay_type():
    code = """
with towpath.create_relay("courier") as sender, towpath.create_relay("courier") as receiver:
    sent = np.arange(1 << 20)
    got = np.zeros_like(sent)
    put = sender.put(sent)
    receiver.get(put.metadata, got)
    print(np.array_equal(sent, got), receiver.explain(put.metadata)["transport"])
"""
    assert with_plugin(code) == "True courier"


def test_a_plugins_transport_gets_a_relays_settings():
    code = """
settings = {"speed": "a=b", "pigeon": {"lofts": ["a", "b"], "homing": True}}
try:
    towpath.create_relay("pigeon", transport_settings=settings)
except towpath.Unreachable as refusal:
    print(refusal)
"""
    assert "got pigeon.homing=true pigeon.lofts.0=a pigeon.lofts.1=b speed=a=b" in with_plugin(code)


def test_a_plugins_transport_carries_kv_blocks(start_node):
    node = start_node("--plugin", PLUGIN)
    code = f"""
model = dict(model="m", layers=1, kv_heads=1, head_size=8, block_tokens=4, dtype="float32")
with towpath.KVCache({node.address!r}, require="courier", **model) as cache:
    stored = np.arange(128, dtype=np.float32).reshape(2, 1, 8, 8)
    loaded = np.zeros_like(stored)
    cache.store(range(8), [tuple(stored)])
    print(cache.load(range(8), [tuple(loaded)]), np.array_equal(stored, loaded))
"""
    assert with_plugin(code) == "8 True"


def test_mistakes_are_named(tmp_path):
    with pytest.raises(towpath.InvalidArgument, match=r"absent\.so.*No such file"):
        towpath.backends.load_plugin(tmp_path / "absent.so")
    with pytest.raises(towpath.NotFound, match='no relay backend is named "courier"; known: '):
        towpath.create_relay("courier")
    with pytest.raises(towpath.InvalidArgument, match="transport_settings must be a dictionary"):
        towpath.create_relay(transport_settings="speed=2")
