"""Tensors as people have them: each gives the right bytes or an error that says what to do."""

import array
import ctypes
import mmap

import ml_dtypes
import numpy as np
import pytest
import towpath
from checkpoints import Checkpoint
from numpy.lib.stride_tricks import as_strided

TOKENS = list(range(32))
SHAPE = {"model": "m", "layers": 2, "kv_heads": 2, "head_size": 8, "memory": "1MiB"}
POOL = {"num_blocks": 4, "layout": "kv_page_head_token", "dtype": "uint8", **SHAPE}
ML_DTYPES = [name for name in ml_dtypes.__all__ if name in np.sctypeDict]


@pytest.fixture(params=["shm", "tcp"])
def relay(request):
    made = towpath.create_relay(request.param, slot_size_mb=4)
    yield made
    made.close(timeout=0)


def noise(*shape, dtype=np.uint8):
    size = np.dtype(dtype).itemsize
    values = np.random.default_rng(1).integers(0, 256, (*shape[:-1], shape[-1] * size), np.uint8)
    return values.view(dtype)


def refused(words):
    return pytest.raises(towpath.InvalidArgument, match=words)


def test_every_dtype_of_ml_dtypes_is_relayed_and_cached_under_its_own_name(relay, start_node):
    address = start_node(memory="4MiB").address
    shape = {key: value for key, value in SHAPE.items() if key != "memory"}
    assert {"float8_e4m3fnuz", "float8_e8m0fnu", "float4_e2m1fn", "int4"} < set(ML_DTYPES)
    for name in ML_DTYPES:
        source = noise(2, 2, 2, 32, 8, dtype=getattr(ml_dtypes, name))
        got, loaded = np.zeros_like(source), np.zeros_like(source)
        put = relay.put(source.T)
        assert put.metadata["tensors"][0]["dtype"] == name
        with refused(f"cannot get {name}"):
            relay.get(put.metadata, got.T.view(f"u{got.itemsize}"))
        relay.get(put.metadata, got.T)
        with towpath.KVCache(address, dtype=source.dtype, **shape) as cache:
            assert (cache.lookup(TOKENS), cache.store(TOKENS, source)) == (0, 32)
            assert cache.load(TOKENS, loaded) == 32
        assert got.tobytes() == loaded.tobytes() == source.tobytes(), name


def test_a_dtype_that_dlpack_lacks_is_lent_as_unsigned_integers():
    with towpath.create_relay("shm", slot_size_mb=1) as relay:
        assert np.from_dlpack(relay.allocate([3], "bits16")).dtype == np.uint16
        source = np.array([1, -2], ml_dtypes.int4)
        view = np.from_dlpack(relay.borrow(relay.put(source).metadata)[0])
        assert view.view(ml_dtypes.int4).tolist() == [1, -2]
        del view


def test_buffers_of_every_kind_arrive(relay):
    for make in (
        lambda: (ctypes.c_float * 3 * 2)(),
        lambda: ctypes.c_int32(),
        lambda: array.array("d", [0, 0]),
        lambda: mmap.mmap(-1, 100_000),
        lambda: np.ma.zeros(5),
        lambda: np.frombuffer(bytearray(100_001), np.float64, offset=1),
    ):
        source, got = make(), make()
        own = memoryview(source).cast("B")
        own[:] = noise(len(own)).tobytes()
        relay.get(relay.put(source).metadata, got)
        assert bytes(memoryview(got)) == bytes(own)
    got = np.zeros((), ml_dtypes.bfloat16)
    relay.get(relay.put(ml_dtypes.bfloat16(3)).metadata, got)
    assert got == 3


class NoStorage:
    """Exports an offset from null, as a slice of a wrapper with no storage does."""

    def __dlpack__(self, **options):
        described = {"version": 3, "typestr": "<f4", "data": (4096, False), "shape": (8,)}
        return np.asarray(type("", (), {"__array_interface__": described})).__dlpack__(**options)


@pytest.mark.parametrize(
    ("value", "words"),
    [
        (np.ones(4, ">f4"), "swapped"),
        (np.ones(4, np.dtype(ml_dtypes.bfloat16).newbyteorder()), "swapped"),
        (np.ma.array([1.0, 2.0], mask=[0, 1]), "mask"),
        (np.zeros(4, "datetime64[s]"), "datetime64"),
        (np.zeros(4, object), "object"),
        (np.zeros(4, "u1,f4"), "dtype"),
        (np.zeros(4, "u1,f4")["f1"], "whole elements"),
        (NoStorage(), "no memory"),
    ],
    ids=range(8),
)
def test_an_array_whose_bytes_are_not_its_values_is_refused(value, words):
    with towpath.create_relay("shm", slot_size_mb=1) as relay:
        put = relay.put(b"x")
        for use in (relay.put, lambda value: relay.get(put.metadata, value)):
            with refused(words):
                use(value)
        put.cancel()


def test_a_relay_refuses_destinations_that_overlap(relay):
    memory = np.zeros(64, np.uint8)
    put = relay.put(noise(4, 4))
    with refused("overlaps itself"):
        relay.get(put.metadata, as_strided(memory, (4, 4), (2, 1)))
    # These strides interleave, and yet no two elements meet.
    relay.get(put.metadata, got := as_strided(memory, (4, 4), (5, 4)))
    assert np.array_equal(got, noise(4, 4))

    put = relay.put([np.ones(32, np.uint8), np.full(32, 2, np.uint8)])
    with refused("destination 0 overlaps destination 1"):
        relay.get(put.metadata, [memory[:32], memory[31:63]])
    relay.get(put.metadata, [memory[::2], memory[1::2]])
    assert memory.tolist() == [1, 2] * 32


def test_a_relay_refuses_a_destination_that_overlaps_the_source(relay):
    source = noise(512, 512)
    put = relay.put(source)
    with refused("destination 0 overlaps source 0"):
        relay.get(put.metadata, source.T)
    relay.get(put.metadata, source)
    relay.get(relay.put(source, stage=True).metadata, source.T)
    assert np.array_equal(source, noise(512, 512).T)


def test_a_load_refuses_destinations_that_overlap():
    with towpath.KVCache(None, dtype="uint8", **SHAPE) as cache:
        cache.store(TOKENS, stored := noise(2, 2, 2, 32, 8))
        got = np.zeros_like(stored)
        with refused("keys of layer 0 overlap the keys of layer 1"):
            cache.load(TOKENS, [got[0]] * 2)
        with refused("overlaps itself"):
            cache.load(TOKENS, as_strided(got, strides=(*got.strides[:3], 4, 1)))
        assert not got.any()
        # The layers take turns in every token.
        got = np.zeros((32, 2, 2, 2, 8), np.uint8).transpose(1, 2, 3, 0, 4)
        assert cache.load(TOKENS, got) == 32 and np.array_equal(got, stored)
    with (
        towpath.KVCache(None, dtype="uint8", state_sizes=[8], **SHAPE) as cache,
        refused("overlap"),
    ):
        cache.load(TOKENS, stored, states=stored.reshape(-1)[:8])


def test_a_worker_refuses_pools_that_overlap():
    memory = noise(2, 2, 6, 2, 16, 8)
    lower, upper = memory[:, :, :4], memory[:, :, 2:]
    with refused("overlaps itself"):
        towpath.KVWorker(None, list(as_strided(lower, strides=(*lower.strides[:4], 4, 1))), **POOL)
    with refused("layer 0 overlap the keys of layer 1"):
        towpath.KVWorker(None, [lower[0], upper[0]], **POOL)
    # Layers that share their KV have one tensor.
    with towpath.KVWorker(None, [lower[0]] * 2, **POOL) as worker:
        worker.transfer("device", None, tokens=TOKENS, src_blocks=[0, 1]).wait()
        assert worker.transfer(None, "device", tokens=TOKENS, dst_blocks=[2, 3]).wait() == 2
    assert np.array_equal(lower[0, :, :2], lower[0, :, 2:])

    pools = {"upper": towpath.KVPool(list(upper), 4, POOL["layout"])}
    with towpath.KVWorker(None, list(lower), pools=pools, **POOL) as worker:
        with refused("block 3 of the source overlaps block 1 of the destination"):
            worker.transfer("device", "upper", src_blocks=[0, 3], dst_blocks=[1, 2]).wait()
        assert worker.transfer("device", "upper", src_blocks=[0, 1], dst_blocks=[2, 3]).wait() == 2
    assert np.array_equal(memory[:, :, :2], memory[:, :, 4:])


def test_experts_write_in_place_but_not_across_their_input(tmp_path):
    model = Checkpoint()
    with towpath.Experts(None, settings={"experts": model.save(tmp_path / "m")}) as experts:
        x, ids, weights = model.batch()
        experts.forward(1, x, ids, weights, expected := np.zeros_like(x))
        with refused("out overlaps an input"):
            experts.forward(1, x, ids, weights, x[::-1])
        with refused("overlaps itself"):
            experts.forward(1, x, ids, weights, as_strided(x.copy(), strides=(4, 4)))
        experts.forward(1, x, ids, weights, x)
        assert np.array_equal(x, expected)


@pytest.mark.parametrize("size", [100, 3 << 20])
def test_a_write_to_a_borrowed_view_reaches_nobody_else(size):
    with towpath.create_relay("shm", slot_size_mb=4) as relay:
        sources = [np.from_dlpack(relay.allocate([size], "uint8")) for _ in range(2)]
        for value in (1, 2):
            for source in sources:
                source[:] = value
            put = relay.put([sources[0], sources[1][::-1]], receivers=2)
            mine, theirs = (list(map(np.from_dlpack, relay.borrow(put.metadata))) for _ in range(2))
            ctypes.memset(mine[0].ctypes.data, 9, size)
            assert (mine[0] == 9).all()
            assert all((each == value).all() for each in (*sources, *theirs, mine[1]))
            del mine, theirs
            put.wait()
        del sources, source
