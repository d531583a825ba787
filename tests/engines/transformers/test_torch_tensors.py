"""Every kind of torch tensor gives the right bytes or a named error, at every entry point."""

import warnings

import numpy as np
import pytest
import towpath
from checkpoints import Checkpoint

torch = pytest.importorskip("torch", reason="PyTorch is tested by `scripts/test engines`")

TOKENS = list(range(32))
SHAPE = {"model": "m", "layers": 1, "kv_heads": 2, "head_size": 8}
DTYPES = {each for each in vars(torch).values() if isinstance(each, torch.dtype)}


@pytest.fixture
def relay():
    made = towpath.create_relay("shm", slot_size_mb=8)
    yield made
    made.close(timeout=0)


@pytest.fixture(scope="module")
def mesh():
    from torch.distributed.device_mesh import init_device_mesh
    from torch.testing._internal.distributed.fake_pg import FakeStore

    # One rank needs no sockets.
    torch.distributed.init_process_group("fake", store=FakeStore(), rank=0, world_size=1)
    yield init_device_mesh("cpu", (1,))
    torch.distributed.destroy_process_group()


def refused(words):
    return pytest.raises(towpath.InvalidArgument, match=words)


def test_every_dtype_is_relayed_and_cached_under_its_own_name(relay, start_node):
    address = start_node(memory="4MiB").address
    assert {torch.float8_e4m3fnuz, torch.float8_e8m0fnu, torch.float4_e2m1fn_x2} < DTYPES
    for dtype in (each for each in DTYPES if not str(each).startswith("torch.q")):
        source = torch.randint(0, 256, (1, 2, 2, 32, 8 * dtype.itemsize), dtype=torch.uint8)
        got, loaded = torch.zeros_like(source), torch.zeros_like(source)
        put = relay.put(source.view(dtype).mT)
        assert f"torch.{put.metadata['tensors'][0]['dtype']}" == str(dtype)
        relay.get(put.metadata, got.view(dtype).mT)
        with towpath.KVCache(address, dtype=dtype, **SHAPE) as cache:
            assert (cache.lookup(TOKENS), cache.store(TOKENS, source.view(dtype))) == (0, 32)
            assert cache.load(TOKENS, loaded.view(dtype)) == 32
        assert torch.equal(got, source) and torch.equal(loaded, source), dtype


@pytest.mark.parametrize("name", ["float8_e4m3fnuz", "float8_e8m0fnu", "float4_e2m1fn_x2"])
def test_pooled_and_borrowed_tensors_keep_their_dtype(relay, name):
    pooled = relay.allocate((3, 5), getattr(torch, name))
    torch.from_dlpack(pooled).view(torch.uint8).fill_(7)
    view = torch.from_dlpack(relay.borrow(relay.put(pooled).metadata)[0])
    assert (view.dtype, view.shape) == (getattr(torch, name), (3, 5))
    assert (view.view(torch.uint8) == 7).all()


def test_a_write_to_a_borrowed_view_leaves_the_sender_untouched(relay):
    source = torch.from_dlpack(relay.allocate((1024, 1024), torch.float32)).fill_(1)
    view = torch.from_dlpack(relay.borrow(relay.put(source).metadata)[0])
    assert (view.mul_(2) == 2).all() and (source == 1).all()


def without_plain_memory(mesh):
    from torch._subclasses import FakeTensorMode
    from torch.distributed.tensor import DTensor, Shard
    from torch.testing._internal.two_tensor import TwoTensor

    def resized(size):
        tensor = torch.ones(64, 64)
        part = tensor[8:]
        tensor.untyped_storage().resize_(size)
        return part

    ones = torch.ones(64, 64)
    sharded = DTensor.from_local(ones, mesh, [Shard(1)])
    yield sharded, "to_local"
    yield sharded[8:], "to_local"
    yield torch.nn.Parameter(sharded[8:]), "to_local"
    yield TwoTensor(ones, ones)[8:], "TwoTensor has no memory"
    yield FakeTensorMode().from_tensor(ones)[8:], "FakeTensor has no memory"
    yield torch.masked.masked_tensor(ones, ones > 0), "MaskedTensor has no memory"
    yield ones.to("meta")[8:], "device meta"
    yield ones.to_sparse(), "to_dense"
    yield ones.to_sparse_csr(), "to_dense"
    yield ones.to_mkldnn(), "to_dense"
    yield torch.nested.nested_tensor([ones, ones]), "unbind"
    yield torch.nested.nested_tensor([ones, ones[8:]], layout=torch.jagged), "unbind"
    yield torch.quantize_per_tensor(ones, 0.1, 0, torch.qint8), "dequantize"
    yield torch.nn.UninitializedParameter(), "until its module has run"
    yield ones.cfloat().conj(), "resolve_conj"
    yield ones.cfloat().conj().imag, "resolve_neg"
    yield torch._efficientzerotensor((64, 64))[8:], "memory"
    yield torch._to_functional_tensor(ones)[8:], "memory"
    yield resized(0), "FSDP"
    yield resized(4096), "resized to 4096 bytes"


def test_a_tensor_without_plain_memory_is_refused_everywhere(relay, mesh, cleanup, tmp_path):
    embedded = {"dtype": "float32", "memory": "1MiB", **SHAPE}
    cache = cleanup.enter_context(towpath.KVCache(None, **embedded))
    hybrid = cleanup.enter_context(towpath.KVCache(None, state_sizes=[8], **embedded))
    settings = {"experts": (model := Checkpoint()).save(tmp_path / "m")}
    experts = cleanup.enter_context(towpath.Experts(None, settings=settings))
    x, ids, weights = model.batch()
    metadata, kv = relay.put(b"x").metadata, torch.zeros(1, 2, 2, 32, 8)
    uses = [
        relay.put,
        lambda tensor: relay.put([b"x", tensor], stage=True),
        lambda tensor: relay.get(metadata, tensor),
        lambda tensor: cache.store(TOKENS, [(tensor, tensor)]),
        lambda tensor: cache.load(TOKENS, [(tensor, tensor)]),
        lambda tensor: hybrid.store(TOKENS, kv, states=[tensor]),
        lambda tensor: towpath.KVWorker(None, [tensor], num_blocks=4, **embedded),
        lambda tensor: experts.forward(1, tensor, ids, weights, x),
        lambda tensor: experts.forward(1, x, ids, weights, tensor),
    ]
    with warnings.catch_warnings(action="ignore"):
        cases = list(without_plain_memory(mesh))
    for tensor, words in cases:
        for use in uses:
            with refused(words):
                use(tensor)
    with refused("no memory"):
        relay.put(torch.utils.dlpack.to_dlpack(cases[1][0]))
    for transform in (torch.vmap, torch.func.grad, torch.func.functionalize):
        with refused("memory"):
            transform(lambda tensor: relay.put(tensor[1:]))(torch.ones(4, 4))


def test_tensors_that_only_look_odd_arrive(relay):
    from torch.distributed._functional_collectives import AsyncCollectiveTensor

    class Tagged(torch.Tensor):
        pass

    values = torch.rand(300, 300)
    with torch.inference_mode():
        inferred = values.clone()
    unaligned = torch.frombuffer(bytearray(b"\x3f" * 40_001), dtype=torch.float32, offset=1)
    for source, expected in [
        (AsyncCollectiveTensor(values)[8:], values[8:]),
        (values.as_subclass(Tagged), values),
        (torch.nn.Parameter(values) * 1, values),
        (values._lazy_clone(), values),
        (inferred, values),
        (values[0].expand(5, 300), values[0].repeat(5, 1)),
        (values[0].unfold(0, 4, 1),) * 2,
        (values[3, 4],) * 2,
        (values[:0],) * 2,
        (torch.empty(0, 3),) * 2,
        (unaligned,) * 2,
    ]:
        got = torch.nn.Parameter(torch.zeros(expected.shape))
        relay.get(relay.put(source).metadata, got)
        assert torch.equal(got, expected)
    # A lazy clone shares its original's memory until one of them is written.
    original = torch.zeros(4)
    relay.get(relay.put(np.ones(4, "f4")).metadata, clone := original._lazy_clone())
    assert clone.all() and not original.any()
    with refused("overlaps itself"):
        relay.get(relay.put(torch.ones(5, 4)).metadata, torch.zeros(8).unfold(0, 4, 1))


def test_a_plain_tensor_needs_no_python_converter(relay, monkeypatch):
    def exchange():
        for dtype in (torch.float32, torch.bfloat16, torch.int64):
            source = torch.arange(24).to(dtype).view(4, 6)[1:, ::2].T
            got = torch.nn.Parameter(torch.zeros_like(source), dtype.is_floating_point)
            relay.get(relay.put(source).metadata, got)
            assert torch.equal(got, source)

    exchange()
    monkeypatch.setattr("towpath._torch._export", None)
    exchange()


def test_a_put_keeps_its_memory_when_the_tensor_is_given_other_data(relay):
    source, got = torch.ones(10 << 20), torch.zeros(10 << 20)
    put = relay.put(source)
    source.data = torch.empty(0)
    relay.get(put.metadata, got)
    assert (got == 1).all()


def test_a_storage_cannot_be_freed_until_towpath_is_done_with_it(relay):
    source = torch.ones(1 << 20)
    puts = [relay.put(source), relay.put(source[:8])]
    for put, size in zip(puts, (1 << 20, 8), strict=True):
        with refused("cannot resize"):
            source.untyped_storage().resize_(0)
        relay.get(put.metadata, got := torch.zeros(size))
        put.wait()
        assert (got == 1).all()
    assert source.untyped_storage().resize_(0).nbytes() == 0

    pages = torch.zeros(2, 4, 16, 2, 8)
    pool = {"num_blocks": 4, "layout": "kv_page_token_head", "memory": "1MiB"}
    with towpath.KVWorker(None, pages, dtype="float32", **pool, **SHAPE), refused("cannot resize"):
        pages.untyped_storage().resize_(0)
    assert pages.untyped_storage().resize_(0).nbytes() == 0
