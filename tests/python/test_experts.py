"""`towpath.Experts` against plain arithmetic, and against hosts that die and freeze."""

import os
import re
import shutil
import signal
import threading
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
import towpath
from checkpoints import Checkpoint, relative_error
from expert_load import forward, load_on
from processes import Node, wait_until


@pytest.fixture
def embed(tmp_path, cleanup):
    def start(model, **settings):
        settings["experts"] = model.save(tmp_path / "m")
        return cleanup.enter_context(towpath.Experts(None, settings=settings))

    return start


@pytest.fixture
def model():
    return Checkpoint()


@pytest.fixture
def start_host(tmp_path, start_node, model):
    folder = model.save(tmp_path / "m")
    return lambda *flags: start_node("--experts", folder, *flags)


@pytest.mark.parametrize("kernel", ["reference", ""])
@pytest.mark.parametrize(
    ("family", "kind", "options"),
    [
        ("mixtral", "F32", {}),
        ("qwen2_moe", "F16", {}),
        ("qwen3_moe", "BF16", {}),
        ("qwen3_moe", "F32", {"stacked": True}),
        ("olmoe", "BF16", {"hidden": 37, "middle": 5}),
        ("deepseek_v3", "F8_E4M3", {"hidden": 200}),
        ("granitemoe", "BF16", {}),
        ("gpt_oss", "BF16", {}),
        ("gpt_oss", "U8", {"middle": 96}),
    ],
)
def test_every_family_and_format_gives_the_right_sum(embed, family, kind, options, kernel):
    model = Checkpoint(family, kind, **options)
    experts = embed(model, **({"experts_kernel": kernel} if kernel else {}))
    assert experts.model == ("m", model.hidden, 4, list(model.layers))
    for dtype, allowed in [(np.float32, 1e-5), (np.float16, 1e-3), (ml_dtypes.bfloat16, 1e-2)]:
        batch = model.batch(dtype=dtype)
        assert relative_error(forward(experts, 1, *batch), model.expected(1, *batch)) < allowed


@pytest.mark.parametrize(("quantize", "allowed"), [("int8", 0.02), ("int4", 0.2)])
@pytest.mark.parametrize("kind", ["BF16", "F8_E4M3"])
def test_quantising_costs_little(embed, kind, quantize, allowed):
    model = Checkpoint("deepseek_v3", kind)
    batch = model.batch(64)
    found = forward(embed(model, experts_quantize=quantize), 1, *batch)
    assert 1e-4 < relative_error(found, model.expected(1, *batch)) < allowed


def test_any_strides_and_types_and_an_output_in_place(embed, model):
    experts = embed(model)
    x, ids, weights = model.batch()
    expected = forward(experts, 0, x, ids, weights)
    out = np.zeros((64, 18), np.float32).T[::2]
    experts.forward(0, np.asfortranarray(x), ids.astype("u1"), weights.astype("f8"), out)
    assert np.array_equal(out, expected)
    experts.forward(0, x, ids, weights, x)
    assert np.array_equal(x, expected)
    assert forward(experts, 0, x[:0], ids[:0], weights[:0]).shape == (0, 64)


@pytest.mark.parametrize("kind", ["i1", "i4", "i8"])
def test_a_slot_with_the_id_minus_one_is_skipped_whatever_its_weight(start_host, model, kind):
    host = start_host()
    x, ids, weights = model.batch(3000, top_k=3)
    padding = model.random.random(ids.shape) < 0.5
    padding[:5] = padding[-1000:] = True
    ids = np.where(padding, -1, ids).astype(kind)
    expected = model.expected(0, x, ids, weights)
    weights[padding] = x[padding.all(1)] = np.nan
    with towpath.Experts(host.address) as experts:
        assert relative_error(forward(experts, 0, x, ids, weights), expected) < 1e-5
        experts.forward(0, x[:5], ids[:5], weights[:5], x[:5])
        assert not x[:5].any()
    assert host.status()["experts"]["rows"] == (~padding).sum()


def test_a_bad_call_fails_alone(embed, model):
    experts = embed(model)
    x, ids, weights = model.batch()
    huge = [np.broadcast_to(each[0], (2**22 + 1, each.shape[1])) for each in (x, ids, weights)]
    for words, *call in [
        ("expert id 4", 0, x, np.full_like(ids, 4), weights, x.copy()),
        ("expert id -2", 0, x, np.full_like(ids, -2), weights, x.copy()),
        ("hidden size 63", 0, x[:, 1:], ids, weights, x[:, 1:].copy()),
        ("layer 2 has no experts", 2, x, ids, weights, x.copy()),
        ("shapes do not agree", 0, x, ids[1:], weights, x.copy()),
        ("must be integers", 0, x, weights, weights, x.copy()),
        ("must be float32", 0, x.astype("f8"), ids, weights, x.copy()),
        ("the limits are 1 GiB", 0, *huge, np.empty(huge[0].shape, "f4")),
    ]:
        with pytest.raises(ValueError, match=words):
            experts.forward(*call)
    found = forward(experts, 0, x, ids, weights)
    assert relative_error(found, model.expected(0, x, ids, weights)) < 1e-5


@pytest.mark.parametrize("transport", ["shm", "tcp"])
def test_a_batch_of_64_mib_goes_in_rounds(tmp_path, start_node, transport):
    model = Checkpoint(hidden=2048, middle=8)
    host = start_node("--experts", model.save(tmp_path / "m"))
    batch = model.batch(8192)
    with towpath.Experts(host.address, require=transport) as experts:
        assert relative_error(forward(experts, 0, *batch), model.expected(0, *batch)) < 1e-5
    peak = re.search(r"VmHWM:\s+(\d+) kB", Path(f"/proc/{host.pid}/status").read_text())
    assert int(peak[1]) < 128 << 10


@pytest.mark.parametrize("transport", ["shm", "tcp"])
def test_killing_or_freezing_a_host_fails_no_call_and_changes_no_bit(start_host, model, transport):
    hosts = [start_host("--experts-threads", threads) for threads in (1, 2, 3)]
    with (
        towpath.Experts([host.address for host in hosts], require=transport) as experts,
        load_on(experts, model) as go_on,
    ):
        hosts[0].kill()
        go_on()
        hosts[1].freeze()
        wait_until(lambda: experts.hosts()[1].late)
        go_on()
        assert experts.counters().hedges > 0
        hosts[1].thaw()
        go_on()
        hosts[2].kill()


def test_with_no_replica_left_the_error_names_the_expert(start_host, model):
    low, high = start_host("--experts-ids", "0-2"), start_host("--experts-ids", "3")
    x, ids, weights = model.batch(top_k=4)
    with towpath.Experts({low.address: "tcp", high.address: None}) as experts:
        assert [host.transport for host in experts.hosts()] == ["tcp", "shm"]
        high.freeze()
        with pytest.raises(TimeoutError, match=f"expert 3 of layer 1.*{high.address}"):
            forward(experts, 1, x, ids, weights, timeout=0.5)
        threading.Timer(0.2, os.kill, (os.getpid(), signal.SIGINT)).start()
        with pytest.raises(KeyboardInterrupt):
            forward(experts, 1, x, ids, weights)
        high.kill()
        with pytest.raises(ConnectionError, match="expert 3 of layer 1"):
            forward(experts, 1, x, ids, weights)
        assert np.isfinite(forward(experts, 1, x, ids % 3, weights)).all()


def test_one_changed_weight_is_enough_to_refuse_a_replica(tmp_path, start_node, start_host, model):
    right = start_host()
    model.tensors["model.layers.1.mlp.experts.2.up_proj.weight"][100, 50] = 3
    wrong = start_node("--experts", model.save(tmp_path / "tuned"), "--experts-name", "m")
    with towpath.Experts([right.address, wrong.address]) as experts:
        assert "other weights for expert 2 of layer 1" in experts.hosts()[1].problem


def test_hosts_that_cannot_be_used_are_named(start_node, start_host):
    with pytest.raises(towpath.Error, match="--experts"):
        towpath.Experts(start_node().address)
    with pytest.raises(towpath.NotFound, match='serves "m", not "other"'):
        towpath.Experts(start_host().address, model="other")
    with pytest.raises(ValueError, match="HOST:PORT"):
        towpath.Experts([])


@pytest.mark.skipif(not shutil.which("qemu-x86_64"), reason="it needs Debian's qemu-user")
@pytest.mark.parametrize(("cpu", "kernel"), [("Nehalem", "reference"), ("Haswell", "avx2")])
def test_an_older_processor_gets_a_slower_kernel(tmp_path, model, cpu, kernel):
    flags = ["--listen", "127.0.0.1:0", "--experts", model.save(tmp_path / "m")]
    batch = model.batch()
    with (
        Node(*flags, prefix=["qemu-x86_64", "-cpu", cpu]) as host,
        towpath.Experts(host.address, require="tcp") as experts,
    ):
        assert experts.hosts()[0].numerics.startswith(kernel)
        assert relative_error(forward(experts, 0, *batch), model.expected(0, *batch)) < 1e-5
