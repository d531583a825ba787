"""The test presets hide any GPU that the machine has."""

import json

import numpy as np
import pytest
import towpath
from processes import towpath as run_towpath


class ClaimsGpu:
    def __dlpack_device__(self):
        return 2, 0

    def __dlpack__(self, stream=None):
        raise AssertionError("there is no stream to give")


@pytest.fixture(scope="module")
def reason():
    listed = json.loads(run_towpath("backends", "--json").stdout)
    by_name = {(each["kind"], each["name"]): each for each in listed}
    device = by_name["device", "cuda"]
    if device["available"]:
        pytest.skip("this machine has a GPU")
    wanted = [("transport", "cuda"), ("transport", "nccl"), ("relay", "cuda"), ("relay", "nccl")]
    for key in [*wanted, ("tier", "gds"), ("tier", "gds_mt"), ("experts", "cuda")]:
        assert (by_name[key]["available"], by_name[key]["reason"]) == (False, device["reason"])
    return device["reason"]


def test_the_reason_names_what_is_missing(reason):
    assert any(words in reason for words in ("NVIDIA driver", "CUDA cannot start", "has no CUDA"))


@pytest.mark.parametrize("name", ["cuda", "nccl", "auto", "tcp"])
def test_a_relay_on_a_gpu_is_refused_with_it(reason, name):
    with pytest.raises(towpath.NoCapableBackend) as refusal:
        towpath.create_relay(name, device="cuda:0")
    assert reason in str(refusal.value)


def test_a_tensor_on_a_gpu_is_refused_with_it_and_the_relay_goes_on(reason):
    with towpath.create_relay(slot_size_mb=1) as relay:
        with pytest.raises(towpath.NoCapableBackend) as refusal:
            relay.put(ClaimsGpu())
        assert reason in str(refusal.value)
        got = np.zeros(3)
        relay.get(relay.put(np.ones(3)).metadata, got)
        assert got.all()


@pytest.mark.parametrize("device", ["cuda:", "cuda:-1", "cuda:x", "cuda:0:1", "tpu"])
def test_a_malformed_device_is_named(device):
    with pytest.raises(towpath.InvalidArgument, match=device):
        towpath.create_relay(device=device)


@pytest.mark.parametrize(
    "flags", [["--disk-io", "gds"], ["--disk-io", "GDS_MT"], ["--experts-kernel", "cuda"]]
)
def test_a_node_that_needs_one_does_not_start(reason, tmp_path, flags):
    done = run_towpath("serve", "--disk", tmp_path / "kv", "--disk-size", "1MiB", *flags)
    assert done.returncode != 0 and reason in done.stderr
    assert not (tmp_path / "kv").exists()


def test_the_benchmark_names_the_rows_that_it_skips(reason):
    done = run_towpath("bench", "gpu", "--json")
    assert (done.returncode, json.loads(done.stdout)) == (0, [])
    kv_rows = ["kv.load.cuda", "kv.store.cuda", "kv.cuda.interference"]
    for row in [*kv_rows, "relay.cuda", "experts.decode.cuda"]:
        assert f"skipped {row}: {reason}" in done.stderr
