import pytest
import towpath

torch = pytest.importorskip("torch", reason="PyTorch is tested by `scripts/test engines`")


@pytest.mark.parametrize("name", ["float32", "bfloat16", "float8_e4m3fn", "bool"])
def test_transposed_tensors_arrive_in_place(name):
    source = torch.rand(300, 400).to(getattr(torch, name)).T
    got = torch.zeros(400, 300, dtype=source.dtype)
    with towpath.create_relay(slot_size_mb=1) as relay:
        relay.get(relay.put(source).metadata, got)
    assert torch.equal(got.float(), source.float())


def test_parameters_and_pooled_tensors_work():
    source = torch.nn.Parameter(torch.rand(64, 64, dtype=torch.bfloat16))
    with towpath.create_relay(slot_size_mb=1) as relay:
        got = torch.from_dlpack(relay.allocate(source.shape, source.dtype))
        relay.get(relay.put(source).metadata, got)
        assert torch.equal(got, source)


def test_a_view_whose_values_are_lazily_negated_is_refused():
    negated = torch.ones(4, dtype=torch.complex64).conj().imag
    with towpath.create_relay(slot_size_mb=1) as relay, pytest.raises(ValueError, match="resolve"):
        relay.put(negated)


def test_a_kv_cache_takes_torch_tensors():
    shape = {"layers": 1, "kv_heads": 2, "head_size": 8}
    cache = towpath.KVCache(None, model="m", dtype=torch.bfloat16, memory="1MiB", **shape)
    stored = torch.rand(1, 2, 2, 32, 8, dtype=torch.bfloat16)
    loaded = torch.zeros_like(stored)
    cache.store(torch.arange(32), stored)
    assert cache.load(torch.arange(32), loaded) == 32
    assert torch.equal(loaded, stored)
