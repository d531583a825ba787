import re

import pytest
from checkpoints import Checkpoint
from processes import grpc_is_built
from towpath.backends import list_backends


@pytest.fixture(autouse=True)
def needs_grpc():
    if not grpc_is_built() or "TOWPATH_GRPC" in list_backends("channel")[0].reason:
        pytest.skip("the build or the wheel has no gRPC; run with TOWPATH_GRPC=ON")


@pytest.fixture
def model():
    return Checkpoint()


@pytest.fixture
def start_host(tmp_path, start_node, model):
    """A host with a gRPC port has its address as `grpc`."""
    folder = model.save(tmp_path / "m")

    def start(*flags, grpc=False, **options):
        flags += ("--grpc", "127.0.0.1:0") if grpc else ()
        node = start_node("--experts", folder, "--log-level", "debug", *flags, **options)
        if grpc:
            node.grpc = re.search(r"grpc://(\S+)", node.log())[1]
        return node

    return start
