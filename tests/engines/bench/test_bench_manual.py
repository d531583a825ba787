"""The benchmark that the page on performance opens with. Its speeds are not judged."""

from manual import blocks, for_each, paste


@for_each(blocks("bench"))
def test_a_pages_block_runs_as_pasted(block):
    assert paste(block)
