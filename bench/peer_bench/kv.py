"""The KV rows: blocks of 2 MiB go to a server in another process, and come back."""

import ctypes
import importlib.util
import os
import re
import socket
import subprocess
import sys
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from peer_bench.contests import MIB, THREADS
from peer_bench.measuring import (
    Versioned,
    fill,
    free_port,
    pages,
    require,
    timed,
    verify,
    wait_for_port,
)
from peer_bench.rounds import Timing

BLOCK = 2 * MIB
LAYERS, TOKENS, HEADS, HEAD_SIZE = 32, 16, 8, 128


class Shape(NamedTuple):
    """Of a block of `TOKENS` tokens in FP16."""

    layers: int = LAYERS
    heads: int = HEADS
    head_size: int = HEAD_SIZE

    @property
    def size(self) -> int:
        return self.layers * 2 * TOKENS * self.heads * self.head_size * 2


LARGE = Shape()


def open_worker(node: str | None, blocks: Any, shape: Shape = LARGE, **options: Any) -> Any:
    """A worker whose pages are `blocks`, each in one piece as the peers want them."""
    import towpath

    layers, heads, head_size = shape
    shaped = blocks.view(np.float16).reshape(len(blocks), layers, 2, TOKENS, heads, head_size)
    return towpath.KVWorker(
        node,
        [shaped[:, layer] for layer in range(layers)],
        num_blocks=len(blocks),
        page_size=TOKENS,
        layout="page_kv_token_head",
        model="peers",
        dtype="float16",
        layers=layers,
        kv_heads=heads,
        head_size=head_size,
        **options,
    )


def transfer_all(worker: Any, source: str | None, target: str, keys: list[str]) -> None:
    ids = list(range(len(keys)))
    moved = worker.transfer(
        source,
        target,
        keys=keys,
        src_blocks=ids if source == "device" else None,
        dst_blocks=ids if target == "device" else None,
        by_layer=False,
    ).wait()
    require(moved == len(keys), f"only {moved} of {len(keys)} blocks were moved")


def keys_of(seed: int, count: int) -> list[str]:
    return [f"{seed}-{index}" for index in range(count)]


def serve_towpath(memory: int) -> str:
    """Starts a node, and returns its address."""
    serve = ["serve", "--listen", "127.0.0.1:0", "--memory", str(memory)]
    reader, writer = os.pipe()
    subprocess.Popen([sys.executable, "-m", "towpath", *serve], stdout=writer)
    os.close(writer)
    # The node's output stays open for as long as this process lives.
    with open(reader, closefd=False) as output:
        said = output.readline().split()
    require(len(said) > 1, "its node did not start")
    return said[1]


def serve_mooncake(program: str, port_flag: str, **flags: object) -> str:
    """Starts one of Mooncake's programs, and returns its address."""
    found = importlib.util.find_spec("mooncake")
    assert found and found.origin
    port = free_port()
    listed = [f"--{name}={value}" for name, value in (flags | {port_flag: port}).items()]
    subprocess.Popen([Path(found.origin).with_name(program), *listed])
    wait_for_port(port)
    return f"127.0.0.1:{port}"


class Store(Versioned):
    blocks: Any
    shape = LARGE

    def store(self, keys: list[str]) -> None:
        raise NotImplementedError

    def load(self, keys: list[str]) -> None:
        raise NotImplementedError

    def make_room(self) -> None:
        """Untimed, so that the peers never have to evict."""

    def trial(self, seed: int) -> dict[str, Timing]:
        count, size = len(self.blocks), self.blocks.nbytes
        keys = keys_of(seed, count)
        fill(self.blocks, seed)
        stored = timed(lambda: self.store(keys), count, size)
        self.blocks[...] = 0
        loaded = timed(lambda: self.load(keys), count, size)
        verify(self.blocks, seed)
        self.make_room()
        return {"store": stored, "load": loaded}


class ThreadedStore(Store):
    _threads = ThreadPoolExecutor(THREADS)

    def share_out(self, work: Callable[[int, list[str], Any], None], keys: list[str]) -> None:
        def share(thread: int) -> None:
            work(thread, keys[thread::THREADS], self.blocks[thread::THREADS])

        list(self._threads.map(share, range(THREADS)))


class Towpath(Store):
    package = "towpath"

    def __init__(self, blocks: int) -> None:
        self.blocks = pages(blocks, self.shape.size)
        node = serve_towpath(2 * self.blocks.nbytes)
        self.worker = open_worker(node, self.blocks, self.shape, require="shm")

    def store(self, keys: list[str]) -> None:
        transfer_all(self.worker, "device", "memory", keys)

    def load(self, keys: list[str]) -> None:
        transfer_all(self.worker, "memory", "device", keys)


class Mooncake(ThreadedStore):
    """The memory is a `mooncake_client`'s, which reaches ours as `shared` memory or over TCP."""

    package = "mooncake-transfer-engine-non-cuda"

    def __init__(self, blocks: int, shared: bool) -> None:
        from mooncake.store import MooncakeDistributedStore

        size = blocks * self.shape.size
        # Heartbeats pause between turns.
        master = serve_mooncake("mooncake_master", "rpc_port", metrics_port=0, client_ttl=3600)
        holder = serve_mooncake(
            "mooncake_client",
            "port",
            host="127.0.0.1",
            master_server_address=master,
            metadata_server="P2PHANDSHAKE",
            global_segment_size=2 * size,
            threads=THREADS,
        )
        self.client = client = MooncakeDistributedStore()
        if shared:
            require(client.setup_dummy(size, 16 * MIB, holder) == 0, "it did not connect")
            memory = (ctypes.c_uint8 * size).from_address(client.alloc_from_mem_pool(size))
            self.blocks = np.ctypeslib.as_array(memory).reshape(blocks, -1)
        else:
            started = client.setup("127.0.0.1", "P2PHANDSHAKE", 0, 16 * MIB, "tcp", "", master)
            require(started == 0, "it did not connect")
            self.blocks = pages(blocks, self.shape.size)
        require(client.register_buffer(self.blocks.ctypes.data, size) == 0, "it did not register")

    def _batches(self, call: Any, keys: list[str], success: int) -> None:
        def batch(_thread: int, names: list[str], blocks: Any) -> None:
            codes = call(
                names, [each.ctypes.data for each in blocks], [self.shape.size] * len(names)
            )
            require(set(codes) == {success}, f"a batch returned {set(codes)}")

        self.share_out(batch, keys)

    def store(self, keys: list[str]) -> None:
        self._batches(self.client.batch_put_from, keys, 0)

    def load(self, keys: list[str]) -> None:
        self._batches(self.client.batch_get_into, keys, self.shape.size)

    def make_room(self) -> None:
        self.client.remove_all(True)


class Redis(ThreadedStore):
    """Speaks RESP straight from and into the blocks, which saves the copies that redis-py makes."""

    def __init__(self, blocks: int, unix: bool) -> None:
        self.blocks = pages(blocks, self.shape.size)
        port = free_port()
        flags = {"port": port, "bind": "127.0.0.1", "unixsocket": "redis", "save": ""}
        flags |= {"io-threads": THREADS, "io-threads-do-reads": "yes", "disable-thp": "no"}
        listed = [word for name, value in flags.items() for word in (f"--{name}", str(value))]
        subprocess.Popen(["redis-server", *listed])
        wait_for_port(port)
        self.links = [
            socket.socket(socket.AF_UNIX if unix else socket.AF_INET) for _ in range(THREADS)
        ]
        for link in self.links:
            link.connect("redis" if unix else ("127.0.0.1", port))
            if unix:
                link.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 2 * BLOCK)
            else:
                link.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self._expect(self.links[0], b"+PONG\r\n", after=b"PING\r\n")

    def version(self) -> str:
        said = subprocess.check_output(["redis-server", "--version"], text=True)
        return str(re.findall(r"v=(\S+)", said)[0])

    @staticmethod
    def _expect(link: socket.socket, reply: bytes, after: bytes = b"") -> None:
        link.sendall(after)
        said = link.recv(len(reply), socket.MSG_WAITALL)
        require(said == reply, f"it answered {said!r}")

    def store(self, keys: list[str]) -> None:
        def batch(thread: int, names: list[str], blocks: Any) -> None:
            link = self.links[thread]
            for name, block in zip(names, blocks, strict=True):
                head = f"*3\r\n$3\r\nSET\r\n${len(name)}\r\n{name}\r\n${len(block)}\r\n"
                link.sendall(head.encode())
                link.sendall(block)
                link.sendall(b"\r\n")
            self._expect(link, b"+OK\r\n" * len(names))

        self.share_out(batch, keys)

    def load(self, keys: list[str]) -> None:
        def batch(thread: int, names: list[str], blocks: Any) -> None:
            link = self.links[thread]
            for name, block in zip(names, blocks, strict=True):
                self._expect(link, b"$%d\r\n" % len(block), after=f"GET {name}\r\n".encode())
                link.recv_into(block, len(block), socket.MSG_WAITALL)
                self._expect(link, b"\r\n")

        self.share_out(batch, keys)

    def make_room(self) -> None:
        # FLUSHALL would hand the memory back to the kernel, and slow the next stores.
        script = b"EVAL \"return redis.call('del', unpack(redis.call('keys', '*')))\" 0\r\n"
        self._expect(self.links[0], b":%d\r\n" % len(self.blocks), after=script)
