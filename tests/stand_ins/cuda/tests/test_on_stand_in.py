"""The Python package and the program, in real processes whose CUDA driver is the stand-in."""

import multiprocessing
import os
import sys
import textwrap

import numpy as np
import pytest
import towpath
from checkpoints import Checkpoint, relative_error
from processes import ROOT, run, towpath_json, wait_until

if os.environ.get("TOWPATH_TEST_GPU") != "stand-in":
    pytest.skip("ctest runs these, with the stand-in's folder", allow_module_level=True)

from cuda_tensors import Tensor, count, stream_held

MODEL = {"model": "test/gpu", "layers": 3, "kv_heads": 4, "head_size": 64, "dtype": "float16"}
PAGES = {"num_blocks": 8, "page_size": 16, "layout": "kv_page_token_head"}
TOKENS = list(range(32))


@pytest.fixture(autouse=True)
def no_misuse(capfd):
    """Child processes report theirs here too."""
    yield
    assert "CUDA misuse" not in capfd.readouterr().err


def random_pages(seed):
    random = np.random.default_rng(seed)
    return [random.random((2, 8, 16, 4, 64)).astype(np.float16) for _ in range(3)]


def numbers(first=1):
    return np.arange(first, first + 500_000, dtype=np.uint32)


def need(kind, name):
    listed = {(each["kind"], each["name"]): each for each in towpath_json("backends")}
    if "this build has no" in (reason := listed[kind, name].get("reason") or ""):
        pytest.skip(reason)


def test_the_program_finds_the_gpu():
    listed = {(each["kind"], each["name"]): each for each in towpath_json("backends")}
    assert listed["device", "cuda"]["available"] and listed["relay", "cuda"]["available"]


@pytest.mark.parametrize("transport", ["shm", "tcp"])
def test_blocks_go_through_a_node_into_other_pages_and_to_the_cpu(start_node, transport):
    node = start_node(memory="16MiB")
    stored, on_cpu = random_pages(1), random_pages(2)
    pages = [Tensor(layer) for layer in random_pages(3)]
    with towpath.KVWorker(node.address, pages, require=transport, **PAGES, **MODEL) as worker:
        with stream_held():
            for layer, values in zip(pages, stored, strict=True):
                layer.write(values)
            with pytest.raises(TimeoutError):
                worker.transfer(
                    "device", None, tokens=TOKENS, src_blocks=[2, 3], timeout=0.1
                ).wait()
            store = worker.transfer("device", None, tokens=TOKENS, src_blocks=[0, 1])
        assert store.wait() == 2
        load = worker.transfer(None, "device", tokens=TOKENS, dst_blocks=[6, 7])
        for number, (layer, values) in enumerate(zip(pages, stored, strict=True)):
            load.wait_for_layer(number)
            assert np.array_equal(layer.read()[:, 6:], values[:, :2])
        assert load.wait() == 2
    with towpath.KVWorker(node.address, on_cpu, **PAGES, **MODEL) as worker:
        assert worker.transfer(None, "device", tokens=TOKENS, dst_blocks=[4, 5]).wait() == 2
    assert all(np.array_equal(a[:, 4:6], b[:, :2]) for a, b in zip(on_cpu, stored, strict=True))


def test_a_worker_outlives_its_node_and_the_memory_that_it_pinned(start_node):
    node = start_node(memory="16MiB")
    stored = random_pages(1)
    pages = [Tensor(layer) for layer in stored]
    with towpath.KVWorker(node.address, pages, **PAGES, **MODEL) as worker:
        assert worker.transfer("device", None, tokens=TOKENS, src_blocks=[0, 1]).wait() == 2
        node.kill()
        with pytest.raises(towpath.Error):
            worker.transfer(None, "device", tokens=TOKENS, dst_blocks=[6, 7], timeout=1).wait()
    with towpath.KVWorker(start_node(memory="16MiB").address, pages, **PAGES, **MODEL) as worker:
        assert worker.transfer("device", None, tokens=TOKENS, src_blocks=[2, 3]).wait() == 2
        assert worker.transfer(None, "device", tokens=TOKENS, dst_blocks=[6, 7]).wait() == 2
    assert np.array_equal(pages[0].read()[:, 6:], stored[0][:, 2:4])


def test_workers_on_two_gpus_of_one_process_share_a_node(start_node):
    node = start_node(memory="16MiB")
    stored = random_pages(1)
    first = [Tensor(layer) for layer in stored]
    second = [Tensor(layer, gpu=1) for layer in random_pages(2)]
    with (
        towpath.KVWorker(node.address, first, **PAGES, **MODEL) as storing,
        towpath.KVWorker(node.address, second, **PAGES, **MODEL) as loading,
    ):
        assert storing.transfer("device", None, tokens=TOKENS, src_blocks=[0, 1]).wait() == 2
        assert loading.transfer(None, "device", tokens=TOKENS, dst_blocks=[6, 7]).wait() == 2
    assert np.array_equal(second[2].read()[:, 6:], stored[2][:, :2])


def test_a_client_reads_from_a_nodes_files_into_its_gpu(start_node, tmp_path):
    need("tier", "gds")
    disk = ["--disk", tmp_path / "kv", "--disk-size", "16MiB", "--disk-io", "gds"]
    stored = random_pages(1)
    pages = [Tensor(layer) for layer in stored]
    node = start_node(*disk, memory="16MiB")
    with towpath.KVWorker(node.address, pages, **PAGES, **MODEL) as worker:
        assert worker.transfer("device", "disk", tokens=TOKENS, src_blocks=[0, 1]).wait() == 2
    node.stop()
    again = start_node(*disk, memory="16MiB")
    before = count("cuFileRead")
    with towpath.KVWorker(again.address, pages, **PAGES, **MODEL) as worker:
        wait_until(lambda: worker.lookup(TOKENS) == len(TOKENS))
        assert worker.transfer(None, "device", tokens=TOKENS, dst_blocks=[6, 7]).wait() == 2
    assert count("cuFileRead") > before and again.blocks() == 0
    assert np.array_equal(pages[2].read()[:, 6:], stored[2][:, :2])
    assert "CUDA misuse" not in node.log() + again.log()


def test_a_node_computes_experts_on_its_gpu_for_a_batch_on_ours(start_node, tmp_path):
    need("experts", "cuda")
    model = Checkpoint()
    node = start_node("--experts", model.save(tmp_path / "m"), "--experts-kernel", "cuda")
    batch = model.batch(tokens=20)
    out = Tensor(np.zeros_like(batch[0]))
    with towpath.Experts(node.address) as experts:
        experts.forward(1, *map(Tensor, batch), out)
    assert relative_error(out.read(), model.expected(1, *batch)) < 0.02
    node.stop()
    assert "CUDA misuse" not in node.log()


def send(pipe, visible, mapped):
    os.environ["CUDA_VISIBLE_DEVICES"] = visible
    with towpath.create_relay("cuda", device="cuda:0", slot_size_mb=4) as relay:
        tensor = Tensor(numbers(9), mapped)
        with stream_held():
            tensor.write(numbers())
            put = relay.put(tensor)
        pipe.send(put.metadata)
        put.wait()


@pytest.mark.parametrize(
    ("visible", "mapped", "opens"), [("0,1", False, 1), ("1", False, 1), ("0,1", True, 0)]
)
def test_a_tensor_is_read_in_place_by_another_process_unless_it_is_mapped(visible, mapped, opens):
    context = multiprocessing.get_context("spawn")
    ours, theirs = context.Pipe()
    sender = context.Process(target=send, args=(theirs, visible, mapped))
    sender.start()
    theirs.close()
    before = count("cuIpcOpenMemHandle")
    with towpath.create_relay("cuda", device="cuda:0", slot_size_mb=4) as relay:
        got = Tensor(numbers(5))
        relay.get(ours.recv(), got)
    sender.join()
    assert np.array_equal(got.read(), numbers())
    assert (count("cuIpcOpenMemHandle") - before, sender.exitcode) == (opens, 0)


FORKING = """
import os, sys, numpy as np, towpath
from cuda_tensors import Tensor

def hand_over(device):
    place = (lambda array: array) if device == "cpu" else Tensor
    with towpath.create_relay(device=device, slot_size_mb=1) as relay:
        source, got = place(np.ones(9)), place(np.zeros(9))
        relay.get(relay.put(source).metadata, got)
    print(device, (got if device == "cpu" else got.read()).sum(), flush=True)

def in_child(work):
    if (child := os.fork()) == 0:
        work()
        sys.exit()
    assert os.waitpid(child, 0)[1] == 0
"""


def run_forking(program):
    support = f"import sys; sys.path.append({str(ROOT / 'tests/support')!r})"
    return run(sys.executable, "-c", support + FORKING + textwrap.dedent(program)).splitlines()


def test_work_on_the_cpu_leaves_cuda_to_a_child_that_is_forked_later():
    program = f"""
        hand_over("cpu")
        with towpath.KVCache(None, memory="1MiB", **{MODEL}) as cache:
            cache.lookup({TOKENS})
        in_child(lambda: hand_over("cuda:0"))
    """
    assert run_forking(program) == ["cpu 9.0", "cuda:0 9.0"]


def test_listing_the_backends_leaves_cuda_to_a_child_that_is_forked_later():
    program = """
        def show(kind):
            listed = towpath.backends.list_backends(kind)
            print({each.available for each in listed if each.name == "cuda"}, flush=True)

        show("relay")
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
        show(None)
        del os.environ["CUDA_VISIBLE_DEVICES"]
        in_child(lambda: hand_over("cuda:0"))
    """
    assert run_forking(program) == ["{True}", "{False}", "cuda:0 9.0"]


def test_a_child_that_is_forked_after_cuda_has_started_is_told_so_and_keeps_the_cpu():
    program = """
        def try_both():
            try:
                towpath.create_relay(device="cuda:0")
            except towpath.NoCapableBackend as refusal:
                print("fork" in str(refusal))
            hand_over("cpu")

        inherited = towpath.create_relay(device="cuda:0", slot_size_mb=1)
        hand_over("cuda:0")
        in_child(try_both)
        hand_over("cuda:0")
    """
    assert run_forking(program) == ["cuda:0 9.0", "True", "cpu 9.0", "cuda:0 9.0"]
