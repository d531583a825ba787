"""A host that serves some of a model's layers needs only the files that have them."""

import json
import shutil

import processes
import pytest
import towpath
from checkpoints import Checkpoint, write_safetensors
from expert_load import assert_serves
from gguf_files import GgufModel


def save_by_layer(model, folder, *layers):
    """With a shard for each layer, of which only those of `layers` are there."""
    files = {name: f"layer-{name.split('.')[2]}.safetensors" for name in model.tensors}
    (model.save(folder, shards=1) / "model.safetensors").unlink()
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))
    for file in (f"layer-{layer}.safetensors" for layer in layers):
        write_safetensors(
            folder / file, {x: y for x, y in model.tensors.items() if files[x] == file}
        )
    return folder


@pytest.fixture
def start_part(tmp_path_factory, start_node):
    def start(model, layer):
        folder = save_by_layer(model, tmp_path_factory.mktemp("part") / "m", layer)
        return start_node("--experts", folder, "--experts-layers", layer)

    return start


def test_hosts_with_their_own_shards_make_up_the_model_and_are_replicas_of_a_whole_one(
    tmp_path, start_node, start_part
):
    model = Checkpoint()
    parts = [start_part(model, layer).address for layer in model.layers]
    whole = start_node("--experts", model.save(tmp_path / "m")).address
    for hosts in (parts, [whole, *parts], [*parts, whole]):
        with towpath.Experts(hosts) as experts:
            experts.verify(tmp_path / "m")
            assert {(each.problem, each.standby) for each in experts.hosts()} == {("", "")}
            assert_serves(experts, model)


def test_the_missing_shard_is_named_when_it_is_needed(tmp_path, start_part):
    host = start_part(Checkpoint(), 0)
    done = processes.towpath("experts", "load", "--node", host.address)
    processes.assert_refused(done, "layer-1.safetensors")
    assert host.status()["experts"]["count"] == 4
    serve = [
        "serve",
        "--listen",
        "127.0.0.1:0",
        "--experts",
        save_by_layer(Checkpoint(), tmp_path / "m", 0),
    ]
    processes.assert_refused(processes.towpath(*serve), "layer-1.safetensors")
    processes.assert_refused(
        processes.towpath(*serve, "--experts-memory", "1MiB"), "needs all files"
    )
    with (
        towpath.Experts(host.address) as experts,
        pytest.raises(towpath.Unsupported, match="layer-1"),
    ):
        experts.verify(tmp_path / "m")


def test_a_part_of_another_model_is_found_however_little_is_read(tmp_path, start_part):
    model, tuned = Checkpoint(), Checkpoint()
    for expert in range(4):
        tuned.redo(1, expert, 1, "BF16")
    hosts = [start_part(model, 0).address, start_part(tuned, 1).address]
    with towpath.Experts(hosts) as experts:
        with pytest.raises(towpath.InvalidArgument, match="of layer 1 has other weights"):
            experts.verify(model.save(tmp_path / "m"), max_bytes=0)
        experts.add_host(start_part(model, 1).address)
        assert "other weights" in experts.hosts()[-1].problem


def test_a_part_with_another_activation_is_refused(tmp_path, start_part):
    model = Checkpoint("gpt_oss")
    folder, usual = model.save(tmp_path / "m"), start_part(model, 0)
    model.config["swiglu_limit"] = 5
    with towpath.Experts(start_part(model, 1).address) as experts:
        with pytest.raises(towpath.InvalidArgument, match="activation"):
            experts.verify(folder)
        experts.add_host(usual.address)
        assert "other weights" in experts.hosts()[-1].problem


def test_a_part_does_not_let_two_whole_models_in(tmp_path, start_node, start_part):
    model = Checkpoint()
    with towpath.Experts(start_part(model, 0).address) as experts:
        for expert in (0, 1):
            model.redo(1, expert, 2, "BF16")
            folder = model.save(tmp_path / f"m{expert}")
            flags = ["--experts-layers", 1, "--experts-ids", 2 + expert]
            experts.add_host(start_node("--experts", folder, *flags).address)
        assert ["other weights" in each.problem for each in experts.hosts()] == [False, False, True]


def test_a_split_gguf_model_needs_its_first_part_and_a_hosts_own(tmp_path, start_node):
    model = GgufModel("Q8_0", hidden=64, middle=32)
    files = model.write(tmp_path / "m/m.gguf", split_max_tensors=3, small_first_shard=True)
    hosts = []
    for layer in model.layers:
        folder = shutil.copytree(tmp_path / "m", tmp_path / f"part{layer}")
        (folder / files[2 - layer].name).unlink()
        hosts.append(start_node("--experts", folder, "--experts-layers", layer).address)
    with towpath.Experts(hosts) as experts:
        experts.verify(files[0])
        assert_serves(experts, model, rounded=0.03)
    done = processes.towpath("experts", "load", "--node", hosts[0])
    processes.assert_refused(done, "blk.1.ffn_gate_exps.weight", "lacks its parts 3 of 3")
