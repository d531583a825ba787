"""Clients, nodes, relays, disks and programs of the last release work with today's."""

import json

import pytest
from checkpoints import Checkpoint
from installed import run_examples
from processes import ROOT, Process, run, wait_until

WHOLE = ["64", "True"]


def test_each_release_runs_its_own_package(old, new, released):
    where = ["-c", "import towpath._native as it; print(it.__file__)"]
    assert str(released) in run(*old.python, *where)
    assert str(released) not in run(*new.python, *where)


@pytest.mark.parametrize("transport", ["shm", "tcp"])
def test_a_client_stores_in_the_other_releases_node_for_both_to_load(both, transport):
    one, other = both
    node = other.node()
    one.ask("store", node.address, transport)
    assert [each.ask("load", node.address, transport) for each in both] == [WHOLE, WHOLE]
    assert one.peer(node)("store") == one.peer(node)("load") == other.peer(node)("load") == 8


def test_the_commands_work_on_the_other_releases_node(both):
    one, other = both
    node = other.node()

    def command(*words):
        return json.loads(run(one.program, *words, "--node", node.address, "--json"))

    totals = command("replay", "--bytes-per-token", 2)
    assert totals["hit_blocks"] > 0 and totals["mismatches"] == 0
    assert node.address in run(one.program, "status", "--node", node.address)
    assert command("status")["tiers"][0]["blocks"] == command("purge")["tiers"][0]["blocks"] > 0


def test_nodes_form_one_cluster_and_pool_their_blocks(both):
    one, other = both
    first = one.node()
    second = other.node("--join", first.address)
    everyone = sorted([first.address, second.address])
    wait_until(lambda: first.members() == second.members() == everyone)
    one.ask("store", first.address, "shm")
    wait_until(lambda: other.ask("load", second.address, "shm") == WHOLE)
    run(other.program, "purge", "--node", second.address)
    wait_until(lambda: first.status()["cluster"]["tiers"][0]["blocks"] == 0)


def test_a_node_counts_the_old_clients_and_hands_no_blocks_to_an_old_member(old, new):
    first = old.node()
    leaving, staying = (new.node("--join", first.address) for _ in range(2))
    everyone = sorted(node.address for node in (first, leaving, staying))
    wait_until(lambda: first.members() == leaving.members() == staying.members() == everyone)
    old.ask("store", leaving.address, "shm")
    leaving.stop()
    wait_until(lambda: len(first.members()) == len(staying.members()) == 2)
    assert [old.ask("load", node.address, "shm") for node in (first, staying)] == [WHOLE, WHOLE]
    status = staying.status()
    blocks = status["placement"]["received_blocks"]
    assert status["cluster"]["lookups"] == {"asked_blocks": blocks, "found_blocks": blocks}
    assert first.blocks() == 0 and "from a member" not in first.log()


def test_the_last_releases_disk_opens_whole(old, new, tmp_path):
    disk = ["--disk", tmp_path / "disk", "--disk-size", "64MiB"]
    node = old.node(*disk)
    old.ask("store", node.address, "shm")
    node.stop()
    assert new.ask("load", new.node(*disk).address, "shm") == WHOLE


@pytest.mark.parametrize("transport", ["shm", "tcp"])
def test_relays_hand_over_tensors(both, transport):
    one, other = both
    with Process(*one.client, "put", transport) as sender:
        assert other.ask("get", transport, stdin=sender.process.stdout) == ["True"]
        assert sender.process.wait() == 0, sender.log()


def test_a_dtype_that_is_new_is_cached_by_its_node_and_refused_by_its_relay(old, new):
    assert new.ask("cache_fp8", old.node().address) == WHOLE
    (metadata,) = new.ask("put_fp4", "shm")
    with pytest.raises(AssertionError, match=r"InvalidArgument: .* impossible address or tensor"):
        old.ask("get", "shm", input=metadata)


def test_either_router_shares_calls_between_hosts_of_both_with_the_same_bits(old, new, tmp_path):
    flags = ["--experts", Checkpoint().save(tmp_path / "m"), "--experts-kernel", "avx2"]
    first = old.node(*flags)
    second = new.node(*flags, "--join", first.address)
    answers = [each.ask("experts", first.address, second.address) for each in (old, new)]
    assert answers[0] == answers[1] and answers[0][2:] == ["True"]
    for each in (old, new):
        assert "avx2/1/bf16" in run(each.program, "status", "--node", second.address)


def test_its_cpp_examples_compile_and_run_against_todays_package(released, tmp_path):
    prefix = run_examples(released / "examples", tmp_path)
    assert (prefix / "include/towpath/client/kv_cache.hpp").exists()


@pytest.mark.timeout(1200)
def test_its_python_examples_run_with_todays_package(released):
    examples = sorted(released.glob("examples/*.py"))
    assert len(examples) >= 4
    for example in examples:
        assert run(ROOT / "build/engines/transformers/bin/python", example)
