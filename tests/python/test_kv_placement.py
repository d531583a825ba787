"""What a cluster of real nodes keeps when one is lost, stops, or is full."""

import time

import processes
import pytest
from chats import BLOCK_BYTES, Chats, prompts, wait_for_members
from processes import wait_until


@pytest.fixture
def start_cluster(start_node):
    def start(count, *flags, memory="32MiB"):
        first = start_node(*flags, memory=memory)
        others = [
            start_node("--join", first.address, *flags, memory=memory) for _ in range(count - 1)
        ]
        wait_for_members(first, *others)
        return [first, *others]

    return start


@pytest.fixture
def client(cleanup):
    return lambda node: cleanup.enter_context(Chats(node))


def deal(clients, chats):
    for at, each in enumerate(chats):
        clients[at % len(clients)].store(each)


@pytest.mark.parametrize("lost", [0, 1])
def test_losing_a_node_of_three_leaves_most_hits_of_a_shared_prompt(start_cluster, client, lost):
    nodes, chats = start_cluster(3), prompts(30, 8, shared=8)
    clients = [client(node) for node in nodes]
    deal(clients, chats)
    wait_until(lambda: nodes[2].status()["cluster"]["placement"]["copied_blocks"] == 16)
    nodes.pop(lost).kill()
    wait_for_members(*nodes)
    assert clients[2].hits(chats) == pytest.approx(5 / 6)
    assert nodes[-1].status()["misses"]["holder_lost"] == 80


@pytest.mark.parametrize(("count", "flags"), [(2, ()), (3, ()), (3, ("--tls", "true"))])
def test_a_rolling_restart_of_a_half_full_cluster_keeps_its_hits(
    start_cluster, start_node, client, count, flags
):
    nodes, chats = start_cluster(count, *flags), prompts(count * 32, 8)
    deal([client(node) for node in nodes], chats)
    for at, node in enumerate(nodes):
        held = node.blocks()
        node.stop()
        assert f"handed {held} of {held} blocks over" in node.log()
        join = ("--join", nodes[at - 1].address)
        nodes[at] = start_node(*join, *flags, memory="32MiB", listen=node.address)
        wait_for_members(*nodes)
    assert client(nodes[0]).hits(chats) == 1


def test_a_new_node_that_has_caught_up_on_many_purges_takes_blocks(start_node, client):
    first, chats = start_node(memory="32MiB"), prompts(4, 8)
    deal([client(first)], chats)
    for number in range(80):
        processes.towpath_json("purge", "--node", first.address, "--salt", number)
    second = start_node("--join", first.address, memory="32MiB")
    first.stop()
    assert client(second).hits(chats) == 1


def test_blocks_that_are_handed_over_keep_their_age(start_cluster, client):
    first, second = start_cluster(2, "--ttl", "3s")
    chats = prompts(4, 8)
    deal([client(first)], chats)
    stored_at = time.monotonic()
    time.sleep(1.5)
    first.stop()
    time.sleep(max(stored_at + 3.1 - time.monotonic(), 0))
    assert client(second).hits(chats) == 0
    status = second.status()
    assert status["placement"]["received_blocks"] == status["misses"]["expired"] == 32


def test_a_stop_gives_up_on_a_frozen_member_by_its_timeout(start_cluster, client):
    first, second = start_cluster(2, "--drain-timeout", "500ms")
    deal([client(first)], prompts(4, 8))
    second.freeze()
    first.stop()
    assert "handed 0 of 32 blocks over" in first.log() and "raise drain_timeout" in first.log()


@pytest.mark.parametrize("policy", ["learned", "lru"])
@pytest.mark.parametrize("blocks", [1, 16, 128])
def test_one_writer_keeps_48_mib_in_two_nodes_of_32(start_cluster, client, policy, blocks):
    nodes = start_cluster(2, "--policy", policy)
    chats = [[1 + at] * blocks for at in range((48 << 20) // BLOCK_BYTES // blocks)]
    writer = client(nodes[0])
    deal([writer], chats)
    assert writer.hits(chats) >= 0.95
    assert nodes[0].status()["placement"]["passed_blocks"] >= 256


def test_a_full_node_displaces_a_members_colder_blocks(start_cluster, client):
    nodes = start_cluster(2, "--policy", "lru")
    deal([client(nodes[1])], prompts(56, 8, first=100_000))
    time.sleep(3)
    writer, chats = client(nodes[0]), prompts(90, 8)
    deal([writer], chats)
    assert writer.hits(chats) >= 0.95


@pytest.mark.parametrize("policy", ["learned", "lru"])
def test_a_tenant_within_its_quota_keeps_its_blocks_through_a_burst(start_cluster, client, policy):
    nodes = start_cluster(2, "--policy", policy, "--tenant-quota", "16MiB")
    writer, quiet = client(nodes[0]), prompts(30, 8)
    for each in quiet:
        writer.store(each, "quiet")
    for each in prompts(200, 8):
        assert writer.store(each, "loud") == 8
    assert writer.hits(quiet, "quiet") == 1
    status = nodes[0].status()
    assert status["quotas"][0] == {
        "tier": "memory",
        "tenant": "loud",
        "used_bytes": 16 << 20,
        "quota_bytes": 16 << 20,
    }
    assert status["counters"]["quota_evictions"] == 200 * 8 - 256


def test_a_file_gives_any_tenant_its_own_quota_in_any_tier(tmp_path, start_node, client):
    # Salts are often base64, and may have dots.
    salts = {"c2FsdA==": 16, "größe.tenants.a": 24, None: 40, "other": 8}
    (tmp_path / "node.toml").write_text(
        '[quota.memory]\ndefault = "512KiB"\n'
        '[quota.memory.tenants]\n"c2FsdA==" = "1MiB"\n"größe.tenants.a" = "1.5MiB"\n"" = "none"\n'
        '[quota.disk.tenants]\nother = "1.1MiB"\n'
    )
    disk = ("--disk", tmp_path / "disk", "--disk-size", "32MiB")
    node = start_node("--config", tmp_path / "node.toml", *disk, memory="16MiB")
    writer = client(node)
    for salt in salts:
        for each in prompts(5, 8):
            writer.store(each, salt)
            writer.cache.flush()
    blocks = {(row["tier"], row["tenant"]): row["blocks"] for row in node.status()["namespaces"]}
    assert {salt: blocks["memory", salt or ""] for salt in salts} == salts
    assert [blocks["disk", salt or ""] for salt in salts] == [40, 40, 40, 17]
