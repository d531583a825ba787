import asyncio
import contextlib
import os
import signal
import socket
import time

import numpy as np
import pytest
import towpath
from foreign_stage import BYTES, WORDS, counting, start, until

# Long enough to be interrupted.
LARGE_MB = 256
LARGE = LARGE_MB << 17


def ends_within(seconds, error, operation):
    started = time.monotonic()
    with pytest.raises(error):
        operation.wait()
    assert time.monotonic() - started < seconds


def get_under_way(relay, sender):
    into = np.zeros(LARGE, np.uint64)
    get = start(relay.get_async(sender("put_pooled", LARGE), into, "request"))
    until(lambda: into[0])
    return get, into


def test_a_put_that_nobody_gets_times_out_and_is_stale(here):
    relay = here()
    put = relay.put(b"x")
    with pytest.raises(TimeoutError, match="a receiver"):
        put.wait(0.05)
    with pytest.raises(TimeoutError):
        relay.put(b"x", timeout=0.2).wait(None)
    assert relay.stats()["used_bytes"] == 0
    with pytest.raises(towpath.StaleHandle):
        relay.get(put.metadata, bytearray(1))


def test_cleanup_returns_every_credit_and_spares_other_requests(here):
    relay = here(slot_size_mb=1)
    spared = relay.put(b"x")
    for _ in range(2000):
        put = relay.put(bytes(100_000), "aborted \udc80")
        relay.cleanup("aborted \udc80")
        assert put.done()
    relay.cleanup("")
    ends_within(2, towpath.Cancelled, put)
    assert not spared.done()
    assert relay.stats()["used_bytes"] == 256


def test_a_cancel_that_races_with_completion_gives_right_bytes_or_an_error(here):
    sender, receiver = here(), here()
    for turn in range(200):
        put, into = sender.put(np.full(WORDS, turn)), np.full(WORDS, -1)
        get = start(receiver.get_async(put.metadata, into))
        time.sleep(turn % 20 / 5000)
        put.cancel()
        outcomes = []
        for operation in (put, get):
            try:
                operation.wait()
                outcomes.append(True)
            except (towpath.Cancelled, towpath.StaleHandle):
                outcomes.append(False)
        assert outcomes == [False, False] or (outcomes == [True, True] and (into == turn).all())
    assert sender.stats()["used_bytes"] == 0


def test_cancelling_a_task_ends_its_operation(here):
    relay = here()

    async def run():
        put = await relay.put_async(b"x")
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(put.wait_for_completion(), 0.05)
        assert put.done()

    asyncio.run(run())


def test_a_receiver_that_is_killed_while_reading_fails_the_put(here, there):
    relay, receiver = here(slot_size_mb=LARGE_MB), there()
    put = relay.put(counting(LARGE))
    receiver.ask("signal_while_getting", put.metadata, signal.SIGKILL)
    receiver.process.wait()
    ends_within(2, towpath.PeerLost, put)
    assert relay.stats()["used_bytes"] == 0
    assert there()("get", relay.put(BYTES + b"on").metadata)[0].tobytes() == BYTES + b"on"


def test_a_named_rank_that_dies_fails_the_puts_that_wait_for_it(here, there):
    relay, receiver = here(), there(rank=3)
    receiver("get", relay.put(b"x", dst_rank=3).metadata)
    put = relay.put(b"y", dst_rank=3)
    receiver.kill()
    ends_within(2, towpath.PeerLost, put)


def test_a_receiver_that_hangs_loses_its_lease_and_never_succeeds_on_reused_bytes(here, there):
    relay, receiver = here(slot_size_mb=LARGE_MB), there()
    put = relay.put(counting(LARGE))
    receiver.ask("signal_while_getting", put.metadata, signal.SIGSTOP)
    os.waitpid(receiver.process.pid, os.WUNTRACED)
    with pytest.raises(TimeoutError):
        put.wait(0.1)
    relay.put(np.zeros(LARGE, np.uint64))
    receiver.process.send_signal(signal.SIGCONT)
    with pytest.raises(towpath.StaleHandle):
        receiver.answer()


def test_a_sender_that_is_killed_while_being_read_fails_the_get(here, there):
    relay, sender = here(), there(slot_size_mb=LARGE_MB)
    get, _ = get_under_way(relay, sender)
    sender.kill()
    ends_within(2, towpath.PeerLost, get)
    until(lambda: not relay.stats()["quarantined_bytes"])
    relay.get(there()("put", WORDS), into := np.zeros(WORDS, np.uint64))
    assert np.array_equal(into, counting(WORDS))


@pytest.mark.parametrize("end", ["deadline", "cleanup", "close"])
def test_a_get_that_has_ended_is_untouched_when_its_sender_resumes(here, there, monkeypatch, end):
    # Otherwise NIXL reads a stopped process's memory without its help.
    monkeypatch.setenv("UCX_TLS", "tcp")
    relay, sender = here(), there(slot_size_mb=LARGE_MB)
    get, into = get_under_way(relay, sender)
    sender.process.send_signal(signal.SIGSTOP)
    time.sleep(0.3)
    if end == "cleanup":
        relay.cleanup("request")
    elif end == "close":
        relay.close(0)
    with pytest.raises(TimeoutError if end == "deadline" else towpath.Cancelled):
        get.wait(0.05)
    assert relay.stats()["quarantined_bytes"]
    into[...] = 0
    sender.process.send_signal(signal.SIGCONT)
    with pytest.raises((towpath.Cancelled, towpath.PeerLost)):
        sender("wait")
    until(lambda: not relay.stats()["quarantined_bytes"])
    assert not into.any()


def test_after_a_restart_at_the_same_address_old_metadata_is_stale(here, there):
    relay, sender, into = here(), there(), np.zeros(WORDS, np.uint64)
    relay.get(sender("put", WORDS), into)
    old = sender("put", WORDS)
    assert sender.leave() == 0
    with pytest.raises(towpath.Unreachable, match=old["address"]):
        relay.get(old, into)
    new = there(listen=old["address"])("put", WORDS)
    with pytest.raises(towpath.StaleHandle):
        relay.get(old, into)
    into[...] = 0
    relay.get(new, into)
    assert np.array_equal(into, counting(WORDS))


def test_a_process_exits_cleanly_while_its_read_hangs(there, monkeypatch):
    monkeypatch.setenv("UCX_TLS", "tcp")
    receiver, sender = there(), there(slot_size_mb=LARGE_MB)
    receiver("leave_get_running", sender("put_pooled", LARGE))
    sender.process.send_signal(signal.SIGSTOP)
    time.sleep(0.3)
    assert receiver.leave() == 0


def test_a_receiver_with_other_credentials_is_refused(here, tmp_path):
    sender = here()
    put = sender.put(BYTES)
    with pytest.raises(towpath.Error, match="credentials") as refused:
        here(credentials=tmp_path / "other").get(put.metadata, bytearray(BYTES))
    assert refused.value.code == "unauthenticated"
    here().get(put.metadata, bytearray(BYTES))
    put.wait()


def test_a_connection_that_sends_nonsense_harms_only_itself(here):
    relay = here()
    put = relay.put(BYTES)
    host, port = put.metadata["address"].split(":")
    for line in (b"\xff" * 5, b'{"get": 1, "do": "claim"}', b"[" * 100_000):
        link = socket.create_connection((host, int(port)), timeout=10)
        with link, contextlib.suppress(ConnectionError):
            link.sendall(line + b"\n")
            # At most a TLS alert comes before the end.
            assert len(link.makefile("rb").read()) <= 7
    relay.get(put.metadata, bytearray(BYTES))
    put.wait()


def test_close_ends_what_is_in_flight_and_leaves_no_thread_or_descriptor(here):
    def use_and_close():
        relay = here()
        relay.get(relay.put(BYTES).metadata, bytearray(BYTES))
        put = relay.put(b"y")
        relay.close(0.01)
        ends_within(2, towpath.Cancelled, put)
        with pytest.raises(towpath.Cancelled, match="closed"):
            relay.put(b"z")

    def count(name):
        return len(os.listdir(f"/proc/self/{name}"))

    use_and_close()
    descriptors, threads = count("fd"), count("task")
    for _ in range(3):
        use_and_close()
    assert count("fd") <= descriptors
    # The kernel lists a thread for a moment after it has been joined.
    until(lambda: count("task") <= threads, 5)


def test_a_forked_child_cannot_use_the_relay(here):
    relay = here()
    if not (child := os.fork()):
        try:
            relay.put(b"x")
        except towpath.StaleHandle:
            relay.close()
            os._exit(0)
        finally:
            os._exit(1)
    assert os.waitpid(child, 0)[1] == 0
    relay.get(relay.put(BYTES).metadata, bytearray(BYTES))
