"""What asking for gRPC does, in builds with and without it."""

from pathlib import Path

import pytest
from checkpoints import Checkpoint
from processes import Node, assert_refused, grpc_is_built, towpath, towpath_json

with_grpc = pytest.mark.skipif(not grpc_is_built(), reason="this build has no gRPC")


def test_backends_says_whether_the_build_has_it():
    (row,) = [each for each in towpath_json("backends") if each["name"] == "grpc"]
    assert (row["kind"], row["available"]) == ("channel", grpc_is_built())
    assert grpc_is_built() or "TOWPATH_GRPC=ON" in row["reason"]


@pytest.mark.skipif(grpc_is_built(), reason="this build has gRPC")
def test_a_build_without_it_refuses_the_port(tmp_path):
    done = towpath("serve", "--experts", tmp_path, "--grpc", "127.0.0.1:0")
    assert_refused(done, "--grpc", "TOWPATH_GRPC=ON", status=1)


def test_a_host_that_is_not_asked_for_it_does_not_load_the_library(tmp_path):
    with Node("--listen", "127.0.0.1:0", "--experts", Checkpoint().save(tmp_path / "m")) as node:
        assert "libgrpc" not in Path(f"/proc/{node.pid}/maps").read_text()


@with_grpc
@pytest.mark.parametrize(
    ("text", "words"),
    [
        ('grpc = "127.0.0.1:0"', "needs the setting experts"),
        ('grpc = "5001"\nexperts = "m"', "HOST:PORT"),
        ('grpc = "0.0.0.0:0"\nexperts = "m"\ntls = true', "not encrypted"),
    ],
)
def test_settings_that_cannot_work_are_refused(tmp_path, text, words):
    (tmp_path / "node.toml").write_text(text)
    assert_refused(towpath("config", "check", tmp_path / "node.toml"), words)
