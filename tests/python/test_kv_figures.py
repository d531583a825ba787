"""The hit rate, the reasons for misses and the tenants, as status and the HTTP port show them."""

import json
import time
import urllib.request

import processes
import pytest
from chats import Chats, prompts, wait_for_members
from processes import wait_until

SALT = "c2VjcmV0IHNhbHQ="


def fetch(node, path):
    address = node.status()["members"][0]["http"]
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    return opener.open(f"http://{address}{path}").read().decode()


def misses(status):
    return {reason: blocks for reason, blocks in status["misses"].items() if blocks}


@pytest.fixture(params=["alone", "cluster"])
def pair(request, start_node):
    """Starts a node for the stores, and gives it with the node for the lookups."""

    def start(*flags, **options):
        holder = start_node(*flags, **options)
        if request.param == "alone":
            return holder, holder
        # It is too small for a block, so that nothing can be passed to it.
        asked = start_node("--join", holder.address, memory="4KiB")
        wait_for_members(holder, asked)
        return holder, asked

    return start


def test_the_hit_rate_counts_what_lookups_missed_by_model_and_tenant(pair):
    holder, asked = pair(memory="4MiB")
    stored, absent = prompts(2, 8)
    with Chats(holder) as writer, Chats(asked) as scheduler, Chats(asked) as worker:
        writer.store(stored[:6], "a")
        found = scheduler.cache.lookup(stored, salt="a")
        assert worker.load(stored[:found], "a") == 6
        assert scheduler.cache.lookup(absent, salt="b") == 0
    status = asked.status()
    for view in (status, status["cluster"], holder.status()["cluster"]):
        assert view["lookups"] == {"asked_blocks": 16, "found_blocks": 6}
        assert misses(view) == {"never_seen": 10}
        rows = {(row["model"], row["tenant"]): row["lookups"] for row in view["usage"]}
        assert rows == {
            ("m", "a"): {"asked_blocks": 8, "found_blocks": 6},
            ("m", "b"): {"asked_blocks": 8, "found_blocks": 0},
        }
        assert sum(view["history"]["asked_blocks"]) == 16
    assert "37.5% (6 of 16 blocks)" in processes.towpath("status", "--node", holder.address).stdout


def test_evicted_purged_and_expired_blocks_are_told_apart(pair):
    holder, asked = pair("--ttl", "2s", "--policy", "lru", memory="1MiB")
    evicted, purged, expired = prompts(3, 8)
    with Chats(holder) as writer, Chats(asked) as reader:
        for tokens, salt in ((evicted, None), (purged, "gone"), (expired, None)):
            writer.store(tokens, salt)
        processes.towpath_json("purge", "--node", holder.address, "--salt", "gone")
        wait_until(lambda: holder.blocks() == 0)
        assert (
            reader.load([*evicted, 1, 2]) + reader.load(purged, "gone") + reader.load(expired) == 0
        )
    assert misses(asked.status()) == {"never_seen": 2, "evicted": 8, "expired": 8, "purged": 8}


def test_damage_that_only_the_load_finds_is_a_miss(pair, tmp_path):
    holder, asked = pair(
        "--disk", tmp_path, "--disk-size", "8MiB", "--policy", "lru", memory="1MiB"
    )
    first, *others = prompts(3, 8)
    with Chats(holder) as writer, Chats(asked) as reader:
        for each in (first, *others):
            writer.store(each)
            writer.cache.flush()
        with (tmp_path / "towpath-0.pool").open("r+b") as pool:
            pool.seek(pool.read().index(Chats._bytes_of(first[5:6]).tobytes()))
            pool.write(b"damage")
        assert reader.load(first) == 5
        wait_until(lambda: asked.status()["lookups"] == {"asked_blocks": 8, "found_blocks": 5})
    assert misses(asked.status()) == {"damaged": 3}


def test_a_frozen_holder_is_the_reason_before_it_is_dropped(start_node):
    first = start_node(memory="4MiB")
    second, third = (start_node("--join", first.address, memory="4MiB") for _ in range(2))
    wait_for_members(first, second, third)
    (chat,) = prompts(1, 32)
    with Chats(third) as writer, Chats(first) as reader:
        writer.store(chat)
        third.freeze()
        assert reader.cache.lookup(chat) == 0
        time.sleep(0.1)
        assert misses(first.status()) == {"holder_lost": 32}
        third.thaw()


@pytest.mark.parametrize("hides", [True, False])
def test_the_http_port_can_show_only_digests_of_tenants(start_node, hides):
    flags = ("--http", "127.0.0.1:0", "--http-hide-tenants", hides, "--tenant-quota", "2MiB")
    first = start_node(*flags, memory="4MiB")
    second = start_node("--join", first.address, *flags, memory="4MiB")
    wait_for_members(first, second)
    for node, chat in zip((first, second), prompts(2, 8), strict=True):
        with Chats(node) as client:
            client.store(chat, SALT)
            client.load([*chat, 1], SALT)
    (row,) = first.status()["cluster"]["usage"]
    assert row["tenant"] == SALT
    shown = row["tenant_digest"] if hides else SALT
    for node in (first, second):
        page, metrics = fetch(node, "/status.json"), fetch(node, "/metrics")
        assert (SALT in page, SALT in metrics) == (not hides, not hides)
        assert json.loads(page)["cluster"]["usage"][0]["tenant"] == shown
        assert f'towpath_kv_lookup_blocks_total{{model="m",tenant="{shown}"}} 9' in metrics
        assert f'{{model="m",reason="never_seen",tenant="{shown}"}} 1' in metrics
