"""The layouts that the CPU backend never makes, as tensors that go through a real node."""

import pytest
import torch
import towpath
from towpath.vllm._pages import by_head, opaque
from vllm.v1.kv_cache_interface import FullAttentionSpec

BLOCKS, TOKENS, SIZE = 6, 16, 8

# Each makes a layer of (pages, tokens, heads), and says which axes count pages and heads.
LAYOUTS = {
    "(2,B,N,H,D)": (lambda b, n, h: torch.randn(2, b, n, h, SIZE), 1, 3),
    "(B,2,N,H,D)": (lambda b, n, h: torch.randn(b, 2, n, h, SIZE), 0, 3),
    "(B,H,N,2D)": (lambda b, n, h: torch.randn(b, h, n, 2 * SIZE), 0, 1),
    "(B,H,N,2D) by token": (lambda b, n, h: torch.randn(b, n, h, 2 * SIZE).transpose(1, 2), 0, 1),
    "(B,N,latent)": (lambda b, n, h: torch.randn(b, n, 72), 0, None),
    "(B,1,N,latent)": (lambda b, n, h: torch.randn(b, 1, n, 72), 0, None),
}
SPEC = FullAttentionSpec(block_size=TOKENS, num_kv_heads=1, head_size=SIZE, dtype=torch.float32)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("split", [1, 2], ids=["whole blocks", "split by the kernel"])
@pytest.mark.parametrize(("writers", "readers"), [(1, 1), (2, 1), (1, 4)])
def test_blocks_arrive_in_the_right_pages_and_ranks(
    start_node, cleanup, layout, split, writers, readers
):
    torch.manual_seed(0)
    node, (make, page_axis, head_axis) = start_node(memory="8MiB"), LAYOUTS[layout]
    dtypes = {"first": torch.bfloat16, "second": torch.float8_e4m3fn}
    source, destination = (
        {name: make(BLOCKS * split, TOKENS // split, 4).to(kind) for name, kind in dtypes.items()}
        for _ in range(2)
    )
    specs = dict.fromkeys(dtypes, SPEC)

    def rank_of(caches, rank, ranks):
        if head_axis:
            caches = {name: each.chunk(ranks, head_axis)[rank] for name, each in caches.items()}
        pages = by_head(caches, specs, BLOCKS, dict.fromkeys(specs, ranks if head_axis else 1))
        made = towpath.KVWorker(
            node.address,
            pages.tensors,
            num_blocks=BLOCKS,
            layout=pages.layout,
            model="m",
            dtype="uint8",
            rank=rank,
            world_size=ranks,
            wait=False,
            key_shapes=[(each.heads * each.shards, each.key_size) for each in pages.shapes],
            value_shapes=[(each.heads * each.shards, each.value_size) for each in pages.shapes],
            block_tokens=pages.tokens,
        )
        return cleanup.enter_context(made)

    def by_block(cache):
        return cache.view(torch.uint8).movedim(page_axis, 0).unflatten(0, (BLOCKS, split))

    expected = {name: by_block(each).clone() for name, each in destination.items()}
    for name in expected:
        expected[name][[5, 2]] = by_block(source[name])[[1, 4]]
    keys = ["a", "b"]
    for rank in range(writers):
        rank_of(source, rank, writers).transfer("device", None, keys=keys, src_blocks=[1, 4]).wait()
    for rank in range(readers):
        reader = rank_of(destination, rank, readers)
        assert reader.transfer(None, "device", keys=keys, dst_blocks=[5, 2]).wait() == 2
    for name, each in destination.items():
        assert torch.equal(by_block(each), expected[name])


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("split", [1, 2], ids=["whole blocks", "split by the kernel"])
def test_opaque_pages_cover_a_block_and_nothing_else(layout, split):
    make, page_axis, _ = LAYOUTS[layout]
    cache = make(BLOCKS * split, TOKENS // split, 4).zero_()
    for piece in opaque({"layer": cache}, {"layer": SPEC}, BLOCKS, 1).tensors:
        piece[2] += 1
    expected = (torch.arange(BLOCKS) == 2).to(torch.uint8)[:, None]
    assert (cache.view(torch.uint8).movedim(page_axis, 0).reshape(BLOCKS, -1) == expected).all()


@pytest.mark.parametrize("dtype", ["float8_e4m3fnuz", "float8_e8m0fnu", "float4_e2m1fn_x2"])
def test_pages_of_narrow_dtypes_are_described_as_their_bytes(dtype):
    raw = torch.randint(256, (BLOCKS, TOKENS, 4, 2 * SIZE), dtype=torch.uint8).transpose(1, 2)
    caches, specs = {"layer": raw.view(getattr(torch, dtype))}, {"layer": SPEC}
    assert torch.equal(*by_head(caches, specs, BLOCKS, {"layer": 1}).tensors, raw)
    assert sum(each.numel() for each in opaque(caches, specs, BLOCKS, 1).tensors) == raw.numel()


@pytest.mark.parametrize(
    ("shape", "blocks", "words"),
    [
        ((2, 2, TOKENS, 4, SIZE), 2, "no single layout"),
        ((BLOCKS, SIZE), BLOCKS, "no single layout"),
        ((BLOCKS, TOKENS, 4, SIZE), BLOCKS, "does not hold 6 blocks of 16 tokens"),
    ],
)
def test_a_shape_is_never_guessed_at(shape, blocks, words):
    with pytest.raises(towpath.Unsupported, match=words):
        by_head({"layer": torch.zeros(shape)}, {"layer": SPEC}, blocks, {"layer": 1})
