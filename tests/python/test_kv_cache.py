import asyncio
import threading

import ml_dtypes
import numpy as np
import pytest
import towpath
from checkpoints import Checkpoint

MODEL = {"model": "org/name@main", "layers": 2, "kv_heads": 4, "head_size": 8, "block_tokens": 4}


def layers(tokens, seed=None):
    def half(index):
        values = np.random.default_rng([seed or 0, index]).random((tokens, 4, 8)) * (
            seed is not None
        )
        return values.astype(ml_dtypes.bfloat16).transpose(1, 0, 2)

    return [(half(2 * layer), half(2 * layer + 1)) for layer in range(2)]


@pytest.fixture
def cache():
    with towpath.KVCache(None, memory="1MiB", **MODEL) as made:
        yield made


def test_a_prefix_stored_by_one_client_loads_in_another(start_node):
    stopped, node = start_node(), start_node()
    stopped.stop()
    writer = towpath.KVCache([stopped.address, node.address], require="shm", **MODEL)
    assert writer.store(range(10), layers(10, 1)) == 8
    writer.flush()
    reader = towpath.KVCache(node.address, **MODEL)
    loaded = layers(20)
    assert asyncio.run(reader.load_async(np.arange(20), loaded)) == 8
    assert np.array_equal(np.array(loaded)[:, :, :, :8], np.array(layers(8, 1)))
    assert node.status()["namespaces"][0]["revision"] == "main"


def test_salt_extra_and_revision_are_part_of_the_key(cache):
    scopes = [
        {},
        {"salt": "a"},
        {"extra": "a"},
        {"extra": ["a", "b"]},
        {"extra": b"a"},
        {"extra": 1},
        {"extra": "1"},
        {"extra": {"lora": b"a"}},
    ]
    for scope in scopes:
        assert cache.lookup(range(8), **scope) == 0
        assert asyncio.run(cache.store_async(range(8), layers(8, 1), **scope)) == 8
        assert cache.lookup(range(8), **scope) == 8
    cache.set_revision("step-200")
    assert asyncio.run(cache.lookup_async(range(8))) == 0


def test_layers_may_differ_in_shape():
    shapes = {"key_shapes": [(2, 6), (1, 5)], "value_shapes": [(2, 3), None]}
    cache = towpath.KVCache(
        None, model="mla", dtype=np.float32, block_tokens=2, memory=4096, **shapes
    )

    def make(fill):
        return [(fill((2, 4, 6), "f"), fill((2, 4, 3), "f")), (fill((1, 4, 5), "f"), None)]

    cache.store([1, 2, 3, 4], make(np.ones))
    loaded = make(np.zeros)
    assert cache.load([1, 2, 3, 4], loaded) == 4
    assert loaded[0][1].all() and loaded[1][0].all()


def test_bad_arguments_name_their_cause(cache):
    for tokens in ([-1], [2**32], [1.5], [[1, 2]], "text", None):
        with pytest.raises(towpath.InvalidArgument, match="tokens"):
            cache.lookup(tokens)
    with pytest.raises(ValueError, match="hold only 1"):
        cache.store(range(8), layers(7))
    with pytest.raises(ValueError, match="float32"):
        cache.store(range(4), [(np.zeros((4, 4, 8), "f"),) * 2] * 2)
    with pytest.raises(ValueError, match="pair"):
        cache.store(range(4), [1])
    with pytest.raises(ValueError, match="extra"):
        cache.lookup(range(4), extra=object())
    with pytest.raises(ValueError, match="unknown dtype"):
        towpath.KVCache(None, dtype="half", **MODEL)
    cache.close()
    with pytest.raises(towpath.Cancelled, match="closed"):
        cache.lookup(range(4))


def test_a_frozen_node_is_a_timeout_error(start_node):
    node = start_node()
    cache = towpath.KVCache(node.address, **MODEL)
    node.freeze()
    with pytest.raises(TimeoutError):
        cache.load(range(8), layers(8), timeout=0.05)


def test_what_one_thread_opens_another_can_close(tmp_path):
    settings = {"experts": Checkpoint().save(tmp_path / "m")}
    for make in (
        lambda: towpath.KVCache(None, memory="1MiB", **MODEL),
        lambda: towpath.Experts(None, settings=settings),
        lambda: towpath.create_relay(slot_size_mb=1),
    ):
        closer = threading.Thread(target=make().close, daemon=True)
        closer.start()
        closer.join(30)
        assert not closer.is_alive()
