"""Three machines under load and faults, and a client that is set up like a pod."""

import contextlib
import os
import random
import shutil
import tempfile
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import etcd
import numpy as np
import pytest
import towpath
from checkpoints import Checkpoint
from expert_load import load_on
from namespaces import OWN_HOST, can_make_namespaces, machines
from processes import BUILD, Node, Process, wait_until

pytestmark = pytest.mark.skipif(
    not can_make_namespaces(), reason="this user cannot make namespaces"
)

MODEL = {
    "model": "m",
    "layers": 2,
    "kv_heads": 2,
    "head_size": 64,
    "dtype": "float32",
    "block_tokens": 16,
}
TIMEOUT = 8


def run_chats(addresses, seed, stop):
    """Loads and stores prompts that share prefixes, and checks every byte and deadline."""
    chance, seen = random.Random(seed), Counter()
    with towpath.KVCache(addresses, **MODEL) as cache:
        while not stop.is_set():
            chat, length = chance.randrange(40), 16 * chance.randrange(1, 12)
            tokens = np.arange(length) + 1000 * chat
            right = np.broadcast_to(
                tokens[:, None] + np.arange(64) / 64, (2, 2, 2, length, 64)
            ).astype("f4")
            loaded = np.zeros_like(right)
            for call, tensors in ((cache.load, loaded), (cache.store, right)):
                started = time.monotonic()
                try:
                    count = call(tokens, tensors, timeout=TIMEOUT)
                except (ConnectionError, TimeoutError, towpath.StaleHandle):
                    count = 0
                    seen["failures"] += 1
                assert time.monotonic() - started < TIMEOUT + 1
                assert np.array_equal(tensors[..., :count, :], right[..., :count, :])
                seen[call.__name__] += count
            time.sleep(0.005)
    return seen


@contextlib.contextmanager
def chats_on(addresses):
    stop = threading.Event()
    with ThreadPoolExecutor() as pool:
        clients = [
            pool.submit(run_chats, addresses[at:] + addresses[:at], at, stop) for at in range(3)
        ]
        try:
            yield
        finally:
            stop.set()
        for client in clients:
            print(seen := client.result())
            # A store whose lease ends during a freeze or a partition is told so.
            assert seen["load"] > 0 and seen["store"] > 0 and seen["failures"] <= 3


@pytest.mark.skipif(etcd.MISSING, reason="it needs Debian's etcd-server and etcd-client")
def test_no_fault_gives_a_wrong_byte_a_late_call_or_a_failed_expert_call(tmp_path, cleanup):
    three = cleanup.enter_context(machines(3))
    store = cleanup.enter_context(etcd.Etcd(tmp_path / "etcd", OWN_HOST))
    model = Checkpoint()
    flags = ["--listen", "0.0.0.0:7411", "--join", f"etcd://{store.address}", "--memory", "2MiB"]
    flags += ["--experts", model.save(tmp_path / "m"), "--experts-memory", "1MiB"]
    addresses = [f"{each.host}:7411" for each in three]

    def start(at):
        node = cleanup.enter_context(Node(*flags, prefix=three[at].prefix))
        node.address = addresses[at]
        return node

    def seconds_until_only(*present):
        started = time.monotonic()
        for at in present:
            wait_until(lambda at=at: nodes[at].members() == [addresses[each] for each in present])
        return time.monotonic() - started

    def heal():
        seconds_until_only(0, 1, 2)
        wait_until(lambda: [host.problem or host.late for host in experts.hosts()] == [False] * 3)
        time.sleep(1)
        go_on()

    nodes = [start(at) for at in range(3)]
    with (
        towpath.Experts(addresses[0]) as experts,
        load_on(experts, model) as go_on,
        chats_on(addresses),
    ):
        heal()
        nodes[0].kill()
        print("a kill was noticed after", seconds := seconds_until_only(1, 2))
        assert seconds < 1
        nodes[0] = start(0)
        heal()

        nodes[1].freeze()
        print("a freeze was noticed after", seconds := seconds_until_only(0, 2))
        assert seconds < 5
        nodes[1].thaw()
        heal()

        three[2].plug(False)
        seconds_until_only(0, 1)
        go_on()
        three[2].plug(True)
        heal()

        store.kill()
        go_on()
        cleanup.enter_context(etcd.Etcd(tmp_path / "etcd", OWN_HOST, store.port))

        for at in range(3):
            nodes[at].stop()
            nodes[at] = start(at)
        heal()
        assert {host.transport for host in experts.hosts()} == {"tcp"}
    wait_until(lambda: [each.get("leases") for each in nodes[0].status()["members"]] == [0] * 3)


@pytest.mark.parametrize("network", ["none", "veth"])
def test_a_client_like_a_pod_gets_shared_memory_and_outlasts_a_restart(cleanup, network):
    (pod,) = cleanup.enter_context(machines(1))
    shared = Path(cleanup.enter_context(tempfile.TemporaryDirectory()))
    shared.chmod(0o755)
    flags = ["--listen", f"{OWN_HOST}:7411", "--memory", "1MiB", "--credentials", shared / "keys"]
    flags += ["--socket", shared / "kv.sock", "--socket-mode", "666"]
    node = cleanup.enter_context(Node(*flags))
    for path in (shared / "keys", *shared.glob("keys/*")):
        os.chown(path, 65534, 65534)
    shutil.copy(BUILD / "bin/kv_peer", shared)

    # With no network, the folder is also mounted at another path.
    pod.plug(network == "veth")
    inside, address = (shared, node.address) if network == "veth" else ("/mnt", "/mnt/kv.sock")
    user = "setpriv --reuid 65534 --regid 65534 --clear-groups --pdeathsig keep"
    script = f"mount --bind {shared} {inside} && exec {user} {inside}/kv_peer {address}"
    alone = ["unshare", "--pid", "--mount-proc", "--ipc", "--fork", "--kill-child"]
    keys = ["env", f"TOWPATH_CREDENTIALS={inside}/keys"]
    client = cleanup.enter_context(Process(*pod.prefix, *alone, *keys, "sh", "-c", script))
    assert client.process.stdout.readline() == "connected\n", client.log()
    for _ in range(2):
        print("store 1 8 30000\nload 1 8 30000", file=client.process.stdin, flush=True)
        assert [client.process.stdout.readline() for _ in range(2)] == ["8\n"] * 2
        traffic = node.status("--credentials", shared / "keys")["traffic"]
        assert {each["transport"] for each in traffic if each["bytes"]} == {"shm"}
        node.kill()
        node = cleanup.enter_context(Node(*flags))
