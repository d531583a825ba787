"""A gRPC worker, where the channel cannot be had. tests/expert_kit has the rest."""

import pytest
import towpath
from towpath import backends


def test_asking_for_a_worker_gives_the_backends_reason(cleanup):
    (channel,) = backends.list_backends("channel")
    if channel.available:
        backends.mark_unavailable("channel", "grpc", "it is missing")
        cleanup.callback(backends.mark_unavailable, "channel", "grpc", "")
    with pytest.raises(towpath.NoCapableBackend, match=channel.reason or "it is missing"):
        towpath.Experts("grpc://127.0.0.1:0")
