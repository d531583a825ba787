"""The row `kv.small`: prompts of eight 64 KiB blocks are looked up and loaded, one by one."""

import socket
from collections.abc import Callable
from typing import Any

from peer_bench import kv
from peer_bench.contests import KIB
from peer_bench.measuring import fill, require, timed, verify
from peer_bench.rounds import Timing

BLOCK, PROMPT_BLOCKS = 64 * KIB, 8
SHAPE = kv.Shape(layers=8, heads=2, head_size=64)


class Prompts(kv.Store):
    def request(self, keys: list[str], first: int) -> Callable[[], None]:
        """What looks `keys` up, and loads them into the blocks from `first`."""
        raise NotImplementedError

    def trial(self, seed: int) -> dict[str, Timing]:
        keys = kv.keys_of(seed, len(self.blocks))
        starts = range(0, len(keys), PROMPT_BLOCKS)
        fill(self.blocks, seed)
        self.store(keys)
        self.blocks[...] = 0
        requests = [self.request(keys[at : at + PROMPT_BLOCKS], at) for at in starts]
        timing = timed(lambda: [each() for each in requests], len(requests), self.blocks.nbytes)
        verify(self.blocks, seed)
        self.make_room()
        return {"small": timing}


class Towpath(Prompts, kv.Towpath):
    shape = SHAPE

    def store(self, keys: list[str]) -> None:
        for at in range(0, len(keys), PROMPT_BLOCKS):
            own, ids = keys[at : at + PROMPT_BLOCKS], range(at, at + PROMPT_BLOCKS)
            stored = self.worker.transfer("device", "memory", keys=own, src_blocks=ids).wait()
            require(stored == PROMPT_BLOCKS, "a prompt was not stored")

    def request(self, keys: list[str], first: int) -> Callable[[], None]:
        worker, ids = self.worker, list(range(first, first + PROMPT_BLOCKS))

        def run() -> None:
            found = worker.lookup_keys(keys)
            load = worker.transfer("memory", "device", keys=keys, dst_blocks=ids, by_layer=False)
            require(found == load.wait() == PROMPT_BLOCKS, "a block is missing")

        return run


class Mooncake(Prompts, kv.Mooncake):
    shape = SHAPE

    def request(self, keys: list[str], first: int) -> Callable[[], None]:
        client, present, sizes = self.client, [1] * PROMPT_BLOCKS, [BLOCK] * PROMPT_BLOCKS
        addresses = [each.ctypes.data for each in self.blocks[first : first + PROMPT_BLOCKS]]

        def run() -> None:
            found = client.batch_is_exist(keys)
            loaded = client.batch_get_into(keys, addresses, sizes)
            require(found == present and loaded == sizes, "a block is missing")

        return run


class Redis(Prompts, kv.Redis):
    """One EXISTS and one MGET, whose whole reply a single system call scatters into the blocks."""

    shape = SHAPE

    def request(self, keys: list[str], first: int) -> Callable[[], None]:
        link, names = self.links[0], " ".join(keys).encode()
        exists, get = b"EXISTS %s\r\n" % names, b"MGET %s\r\n" % names
        present, length = b":%d\r\n" % PROMPT_BLOCKS, b"\r\n$%d\r\n" % BLOCK
        framing = [b"*%d" % PROMPT_BLOCKS + length, *[length] * (PROMPT_BLOCKS - 1), b"\r\n"]
        said = [bytearray(len(each)) for each in framing]
        pieces: list[Any] = [said[0]]
        for block, after in zip(self.blocks[first : first + PROMPT_BLOCKS], said[1:], strict=True):
            pieces += [memoryview(block), after]

        def run() -> None:
            self._expect(link, present, after=exists)
            link.sendall(get)
            link.recvmsg_into(pieces, 0, socket.MSG_WAITALL)
            require(b"".join(said) == b"".join(framing), "a block is missing")

        return run
