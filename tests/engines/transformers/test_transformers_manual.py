"""The manual's blocks that need transformers, or a model from the hub."""

import pytest
from manual import blocks, for_each, paste
from processes import grpc_is_built


@pytest.mark.timeout(900)
@for_each(blocks("transformers"))
def test_a_pages_block_runs_as_pasted(block):
    if "--grpc" in block.code and not grpc_is_built():
        pytest.skip("this build has no gRPC; set TOWPATH_GRPC=ON")
    assert paste(block)
