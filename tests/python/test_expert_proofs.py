"""An engine proves that the hosts have its own checkpoint, and knows what serves it."""

import numpy as np
import processes
import pytest
import towpath
from checkpoints import Checkpoint
from expert_load import forward
from processes import wait_until

UP = "model.layers.1.mlp.experts.2.up_proj.weight"
EXPERT_BYTES = 3 * 64 * 192 * 2


@pytest.fixture
def own(tmp_path):
    return Checkpoint().save(tmp_path / "own")


@pytest.fixture
def tuned(tmp_path):
    """It differs in one weight."""
    model = Checkpoint()
    model.tensors[UP][100, 50] = 3
    return model.save(tmp_path / "tuned")


def restart(start_node, experts, host, *flags):
    host.kill()
    fresh = start_node(*flags, listen=host.address)
    experts.reconnect(host.address)
    return fresh


def test_the_same_values_pass_however_they_are_stored_or_quantised(tmp_path, start_node, own):
    model = Checkpoint()
    model.tensors = {name: each.astype("f4") for name, each in model.tensors.items()}
    host = start_node("--experts", model.save(tmp_path / "m", 1), "--experts-quantize", "int4")
    with towpath.Experts(host.address) as experts:
        proof = experts.verify(own)
        assert (proof.experts, proof.compared, experts.missing()) == (8, 8, {})


def test_one_changed_value_in_any_tensor_is_refused_naming_both(tmp_path, start_node, own):
    host, random = start_node("--experts", own), np.random.default_rng(0)
    with towpath.Experts(host.address) as experts:
        for name in Checkpoint().tensors:
            model = Checkpoint()
            model.tensors[name].flat[random.integers(64 * 176)] = 3
            folder = model.save(tmp_path / "mine")
            with pytest.raises(towpath.InvalidArgument, match=f"own at {host.address}.*{folder}"):
                experts.verify(folder)
        # A refusal binds the router to nothing.
        experts.verify(own)


def test_a_limit_on_reading_still_finds_a_fine_tune_of_one_layer(tmp_path, start_node, own):
    model = Checkpoint()
    for expert in range(4):
        model.redo(1, expert, 0, "BF16")
    with towpath.Experts(start_node("--experts", own).address) as experts:
        with pytest.raises(ValueError, match="of layer 1 has other weights"):
            experts.verify(model.save(tmp_path / "mine"), max_bytes=2 * EXPERT_BYTES)
        assert experts.verify(own, max_bytes=2 * EXPERT_BYTES).compared == 2


def test_the_engines_changes_to_the_config_count(tmp_path):
    folder = Checkpoint("gpt_oss").save(tmp_path / "m")
    with towpath.Experts(None, settings={"experts": folder}) as experts:
        experts.verify(folder, config={"swiglu_limit": 7.0})
        with pytest.raises(ValueError, match="activation"):
            experts.verify(folder, config={"swiglu_limit": 3.0})


def test_weights_that_cannot_be_read_prove_nothing(own):
    with towpath.Experts(None, settings={"experts": own}) as experts:
        (own / "model.safetensors.index.json").rename(own / "pytorch_model.bin")
        with pytest.raises(towpath.Unsupported, match=r"cannot be compared.*PyTorch pickle"):
            experts.verify(own)


def test_a_host_that_brings_other_experts_later_is_refused(start_node, own, tuned):
    first = start_node("--experts", own, "--experts-layers", 0)
    second = start_node("--experts", tuned, "--experts-layers", 0)
    with towpath.Experts([first.address, second.address]) as experts:
        experts.verify(own)
        assert experts.missing() == {1: [0, 1, 2, 3]}
        processes.towpath_json("experts", "load", "--node", second.address)
        wait_until(lambda: experts.hosts()[1].problem)
        words = f'"tuned" has other weights for expert 2 of layer 1 than the checkpoint {own}'
        with pytest.raises(towpath.Unreachable, match=words):
            forward(experts, 1, *Checkpoint().batch())
        with pytest.raises(ValueError, match=words):
            experts.verify(own)


def test_a_proof_is_checked_again_after_a_reset_with_no_files(start_node, own, tuned):
    host = start_node("--experts", own)
    with towpath.Experts(host.address) as experts:
        proof = experts.verify(own)
        own.rename(own.with_name("gone"))
        experts.reset()
        experts.verify(proof)
        restart(start_node, experts, host, "--experts", tuned)
        experts.reset()
        with pytest.raises(ValueError, match="the hosts serve tuned"):
            experts.verify(proof)
        experts.verify(tuned)


def test_the_identity_follows_what_serves_the_experts_and_not_where(start_node, own, tuned):
    halves = [start_node("--experts", own, "--experts-ids", ids) for ids in ("0-2", "1-3")]
    with towpath.Experts([each.address for each in halves]) as experts:
        spread = experts.identity()
    host = start_node("--experts", own)
    with towpath.Experts(host.address) as experts:
        first = experts.identity()
        assert first.digest == spread.digest != ""
        host = restart(start_node, experts, host, "--experts", own, "--experts-quantize", "int4")
        small = experts.identity()
        forward(experts, 0, *Checkpoint().batch())
        assert experts.identity() == small
        host = restart(start_node, experts, host, "--experts", own)
        assert experts.identity().digest == first.digest
        assert experts.identity().stamp != first.stamp
        restart(start_node, experts, host, "--experts", tuned)
        experts.reset()
        assert len({first.digest, small.digest, experts.identity().digest}) == 3


def test_the_stamp_shows_that_a_last_resort_has_served_a_call(start_node, own, capfd):
    usual = start_node("--experts", own)
    other = start_node("--experts", own, "--experts-quantize", "int4")
    with towpath.Experts([usual.address, other.address]) as experts:
        before = experts.identity()
        usual.freeze()
        forward(experts, 0, *Checkpoint().batch())
        usual.thaw()
        assert experts.identity().digest == before.digest
        assert experts.identity().stamp != before.stamp
    assert capfd.readouterr().err.count(f"{other.address}: it is a last resort") == 1
