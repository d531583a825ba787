"""Hosts that offer memory, and routers that find them."""

from collections import Counter

import numpy as np
import processes
import pytest
import towpath
from checkpoints import Checkpoint
from expert_load import forward, load_on
from processes import assert_refused, wait_until

MODEL = Checkpoint(middle=32)
EXPERT_BYTES = 3 * 64 * 32 * 2


@pytest.fixture
def seed(start_node):
    """A member that hosts nothing."""
    return start_node()


@pytest.fixture
def offer(tmp_path, start_node, seed):
    folder = MODEL.save(tmp_path / "m")

    def start(slots, *flags):
        memory = ("--experts-memory", slots * EXPERT_BYTES)
        return start_node("--join", seed.address, "--experts", folder, *memory, *flags)

    return start


def replicas(node):
    hosts = [each["experts"] for each in node.status()["members"] if "experts" in each]
    return Counter((layer, index) for host in hosts for layer, index, _ in host["load"])


def wait_for_replicas(node, count):
    wait_until(lambda: list(replicas(node).values()) == [count] * 8)


def test_routers_follow_hosts_as_replicas_are_placed_and_rebuilt(seed, offer):
    hosts = [offer(8), offer(6)]
    with towpath.Experts(seed.address) as experts, load_on(experts, MODEL) as go_on:
        hosts += [offer(6), offer(6)]
        wait_until(lambda: len(replicas(seed)) == 8 and min(replicas(seed).values()) >= 2)
        wait_until(lambda: [host.problem for host in experts.hosts()] == [""] * 4)
        hosts[0].kill()
        wait_until(lambda: {x.address for x in experts.hosts()} == {x.address for x in hosts[1:]})
        wait_until(lambda: min(replicas(seed).values()) >= 2)
        wait_until(lambda: all(host.answered for host in experts.hosts()))
        go_on()
    assert_refused(
        processes.towpath("experts", "unload", "--node", hosts[1].address), "the cluster picks"
    )


def test_a_stopping_host_hands_its_only_replicas_over_first(seed, offer):
    hosts = [offer(8, "--experts-replicas", 1) for _ in range(3)]
    wait_for_replicas(seed, 1)
    with towpath.Experts(hosts[0].address) as experts, load_on(experts, MODEL) as go_on:
        for host in hosts[:2]:
            host.stop()
            go_on()


def test_a_hot_expert_gains_a_replica(seed, offer):
    for _ in range(3):
        offer(8, "--experts-replicas", 1)
    wait_for_replicas(seed, 1)
    x, ids, weights = MODEL.batch(50, top_k=1)
    with towpath.Experts(seed.address) as experts:
        expected = forward(experts, 1, x, ids * 0, weights)

        def has_spread():
            assert np.array_equal(forward(experts, 1, x, ids * 0, weights), expected)
            return replicas(seed)[1, 0] == 3

        wait_until(has_spread)
    assert replicas(seed).total() == 10


def test_the_model_is_needed_only_when_the_cluster_serves_several(seed, offer):
    offer(8)
    with towpath.Experts(seed.address) as earlier:
        other = offer(8, "--experts-name", "other")
        with pytest.raises(ValueError, match='serves "m" and "other"'):
            towpath.Experts(seed.address)
        assert len(earlier.hosts()) == 1
    with towpath.Experts(seed.address, model="other") as experts:
        assert [host.address for host in experts.hosts()] == [other.address]


def test_a_router_that_lost_every_host_finds_new_ones_through_its_node(seed, offer):
    host = offer(8)
    with towpath.Experts(seed.address) as experts:
        host.kill()
        fresh = offer(8)
        wait_until(
            lambda: [(x.address, x.experts) for x in experts.hosts()] == [(fresh.address, 8)]
        )


def test_a_host_says_what_the_cluster_has_no_room_for(offer):
    first = offer(5)
    wait_until(lambda: "no room for 3 of the 8 experts" in first.log())
    second = offer(5)
    wait_until(lambda: '6 of the 8 experts of "m" get fewer than 2 replicas' in first.log())
    wait_until(lambda: len(replicas(first)) == 8 and replicas(first).total() == 10)
    second.stop()
    assert "no other host has room for 3 of this host's experts" in second.log()


def test_hosts_with_one_name_and_other_weights_say_so(tmp_path, start_node, seed, offer):
    host = offer(8)
    folder = Checkpoint(middle=64).save(tmp_path / "other")
    other = start_node("--join", seed.address, "--experts", folder, "--experts-name", "m")
    wait_until(lambda: f'{other.address} serves "m" with other weights' in host.log())
