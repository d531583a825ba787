"""Hosts of the last release can be proven, and share experts with today's."""

import ml_dtypes
import numpy as np
import pytest
import towpath
from checkpoints import Checkpoint, relative_error
from expert_load import forward


@pytest.mark.parametrize(
    ("family", "kind"), [("mixtral", "BF16"), ("deepseek_v3", "F8_E4M3"), ("gpt_oss", "U8")]
)
def test_an_old_host_is_proven_and_is_a_replica_of_a_new_one(tmp_path, old, new, family, kind):
    model = Checkpoint(family, kind, middle=96)
    folder = model.save(tmp_path / "m")
    # With AVX-512, the releases would choose different kernels, as docs/experts.md warns.
    flags = ["--experts", folder, "--experts-kernel", "avx2"]
    hosts = [each.node(*flags).address for each in (old, new)]
    with towpath.Experts(hosts[0]) as experts:
        assert experts.verify(folder).compared == 4 * len(model.layers)
        x, ids, weights = model.batch()
        ids[::2, 0] = -1
        found = forward(experts, 1, x, ids, weights)
        assert relative_error(found, model.expected(1, x, ids, weights)) < 1e-5

        experts.add_host(hosts[1])
        assert [(each.problem, each.standby) for each in experts.hosts()] == [("", "")] * 2
        experts.deregister(hosts[1])
        tensor = next(iter(model.tensors.values()))
        tensor.view(np.uint8).flat[70] ^= 1
        with pytest.raises(towpath.InvalidArgument, match="other weights"):
            experts.verify(model.save(tmp_path / "tuned"))


@pytest.mark.parametrize(
    ("family", "kind", "quantize"),
    [
        *(("mixtral", kind, "none") for kind in ("F32", "F16", "BF16", "F8_E4M3")),
        *(("gpt_oss", "U8", quantize) for quantize in ("none", "int8", "int4")),
    ],
)
def test_an_old_host_and_a_new_one_give_the_same_bits(tmp_path, old, new, family, kind, quantize):
    model = Checkpoint(family, kind, hidden=160, middle=96)
    flags = ["--experts", model.save(tmp_path / "m"), "--experts-quantize", quantize]
    flags += ["--experts-kernel", "avx2"]
    types = (np.float32, ml_dtypes.bfloat16)
    batches = [model.batch(x, 4, dtype) for x in (1, 2, 3, 4, 7, 80) for dtype in types]
    found = []
    for release in (old, new):
        with towpath.Experts(release.node(*flags).address) as experts:
            found.append([forward(experts, 1, *batch).tobytes() for batch in batches])
    assert found[0] == found[1]
