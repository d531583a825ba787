"""Replicas with different kernels share the load where their bits are equal, or say why not."""

import ml_dtypes
import numpy as np
import processes
import pytest
import towpath
from checkpoints import Checkpoint
from expert_load import forward
from processes import wait_until

RUNS_AVX512 = any(
    each.name == "avx512" and each.available for each in towpath.backends.list_backends("experts")
)
needs_avx512 = pytest.mark.skipif(not RUNS_AVX512, reason="this processor has no AVX-512 with BF16")


@pytest.fixture
def start_pair(tmp_path, start_node, cleanup):
    def start(model, kernels, *flags):
        flags = ["--experts", model.save(tmp_path / "m"), *flags, "--experts-kernel"]
        first = start_node(*flags, kernels[0])
        second = start_node("--join", first.address, *flags, kernels[1])
        wait_until(lambda: len(first.members()) == len(second.members()) == 2)
        return (
            first,
            second,
            cleanup.enter_context(towpath.Experts([first.address, second.address])),
        )

    return start


def hosts_that_answer(experts, model, dtype):
    """Makes one call many times, which must always give the same bits."""
    batch = model.batch(dtype=dtype)
    before = [each.answered for each in experts.hosts()]
    assert len({forward(experts, 0, *batch).tobytes() for _ in range(20)}) == 1
    assert experts.counters().other_numerics_rows == 0
    return [each.answered > old for each, old in zip(experts.hosts(), before, strict=True)]


def standby_in_status(node):
    return [each["experts"]["standby"] for each in node.status()["members"]]


@needs_avx512
@pytest.mark.parametrize(
    ("kind", "quantize"), [("F16", "none"), ("F8_E4M3", "none"), ("BF16", "int8"), ("BF16", "int4")]
)
def test_the_vector_kernels_share_all_calls(start_pair, kind, quantize):
    model = Checkpoint(kind=kind)
    first, _, experts = start_pair(model, ["avx512", "avx2"], "--experts-quantize", quantize)
    for dtype in (np.float32, ml_dtypes.bfloat16):
        assert hosts_that_answer(experts, model, dtype) == [True, True]
    assert [each.standby for each in experts.hosts()] == standby_in_status(first) == ["", ""]


@needs_avx512
def test_bf16_weights_are_shared_for_all_activations_but_bf16(start_pair):
    model = Checkpoint()
    first, _, experts = start_pair(model, ["avx2", "avx512"])
    assert hosts_that_answer(experts, model, np.float32) == [True, True]
    assert hosts_that_answer(experts, model, np.float16) == [True, True]
    assert hosts_that_answer(experts, model, ml_dtypes.bfloat16) == [True, False]
    reason = "avx512/1/bf16 gives other bits than avx2/1/bf16 for bfloat16 activations"
    assert experts.hosts()[1].standby.endswith(reason)
    assert standby_in_status(first)[1].endswith(reason)


def test_an_idle_replica_is_explained(start_pair):
    model = Checkpoint()
    first, second, experts = start_pair(model, ["avx2", "reference"])
    assert hosts_that_answer(experts, model, np.float32) == [True, False]
    reason = "reference/1/bf16 gives other bits than avx2/1/bf16"
    busy, idle = experts.hosts()
    assert (busy.standby, idle.problem, len(idle)) == ("", "", 7)
    assert idle.standby == f"it is a last resort for 8 of its 8 experts: {reason}"
    assert reason in repr(idle)
    shown = f"it is a last resort for routers that use {first.address}: {reason}"
    assert standby_in_status(first) == ["", shown]
    assert second.status()["experts"]["standby"] == shown
    assert shown in processes.towpath("status", "--node", first.address).stdout
