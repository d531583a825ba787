"""The relay by itself, called as sglang-omni's older and newer stages call it."""

import asyncio

import msgpack
import pytest
import torch
import towpath
import towpath.sglang_omni
from omni_cases import is_idle, small_relay
from sglang_omni.relay.base import RELAY_REGISTRY, create_relay


@pytest.fixture
def relays(cleanup):
    made = [small_relay("a"), small_relay("b")]
    for each in made:
        cleanup.callback(each.close)
    return made


@pytest.fixture
def older_stages(monkeypatch):
    monkeypatch.setattr(towpath.sglang_omni, "_STAGES_ACKNOWLEDGE", False)


def ones(count=50_000):
    return torch.ones(count, dtype=torch.uint8)


async def receive(relay, put, request):
    metadata = msgpack.unpackb(msgpack.packb(put.metadata))
    into = torch.zeros(metadata["transfer_info"]["size"], dtype=torch.uint8, device=relay.device)
    await (await relay.get_async(metadata, into, request)).wait_for_completion()
    return into


@pytest.mark.parametrize("count", [0, 1, 50_000])
def test_a_chunk_may_change_once_it_is_put(relays, count):
    async def scenario(a, b):
        source = ones(count)
        put = await a.put_async(source, "r1:stream:a:b:0", receiver_id="b")
        source.zero_()
        assert torch.equal(await receive(b, put, "r1:stream:a:b:0"), ones(count))
        put.mark_receiver_done()
        await put.wait_for_completion()
        assert is_idle(a)

    asyncio.run(scenario(*relays))


def test_a_failed_receiver_ends_the_put_with_its_error(relays):
    async def scenario(a, _):
        put = await a.put_async(ones(), "r1")
        put.mark_receiver_failed(RuntimeError("out of memory"))
        with pytest.raises(RuntimeError, match="out of memory"):
            await put.wait_for_completion()
        assert is_idle(a)

    asyncio.run(scenario(*relays))


def test_an_abort_ends_its_own_puts_and_refuses_later_ones(relays, older_stages):
    async def scenario(a, b):
        aborted = ["r:1", "r:1:stream:a:b:0", "r:1:stream:a:b:0:meta:1"]
        others = ["r:10", "r:10:stream:a:b:0", "r:1:stream:of text"]
        puts = {name: await a.put_async(ones(), name) for name in aborted + others}
        a.cleanup("r:1")
        for name in aborted:
            with pytest.raises(towpath.Cancelled):
                await puts[name].wait_for_completion()
            with pytest.raises(towpath.Cancelled, match="'r:1' was aborted"):
                await a.put_async(ones(), name)
        for name in others:
            assert torch.equal(await receive(b, puts[name], name), ones())

    asyncio.run(scenario(*relays))


def test_only_the_cleanup_straight_after_a_transfer_spares_the_request(relays, older_stages):
    async def scenario(a, b):
        outgoing = await a.put_async(ones(), "r1")
        await receive(a, await b.put_async(ones(), "r1"), "r1")
        a.cleanup("r1")
        assert a.health()["operations"] == 1
        a.cleanup("r1")
        with pytest.raises(towpath.Cancelled):
            await outgoing.wait_for_completion()

    asyncio.run(scenario(*relays))


def test_install_takes_the_names_and_options_that_it_is_given(monkeypatch, cleanup):
    monkeypatch.setitem(RELAY_REGISTRY, "mooncake", None)
    towpath.sglang_omni.install("mooncake", credits=3)
    relay = create_relay("mooncake", engine_id="a", slot_size_mb=1, credits=2, protocol="rdma")
    cleanup.callback(relay.close)
    assert (relay.device, relay.health()["pool_bytes"]) == ("cpu", 3 << 20)
    with pytest.warns(UserWarning, match="ignores mooncake_hostname; .* listen"):
        create_relay("mooncake", engine_id="a", slot_size_mb=1, hostname="stage-a").close()
    with pytest.warns(UserWarning, match="did you mean 'credits'"):
        towpath.sglang_omni.TowpathRelay("a", slot_size_mb=1, credit=1).close()
    with pytest.raises(towpath.InvalidArgument, match="not 'towpath'"):
        towpath.sglang_omni.install("towpath")
