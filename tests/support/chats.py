"""Prompts whose blocks are checked byte by byte, for tests of what a cluster keeps."""

import numpy as np
import towpath
from processes import wait_until

BLOCK_BYTES = 64 * 1024


def prompts(count, blocks, shared=0, first=1000):
    """Each has `blocks` of its own, after `shared` that all have. A token is a block."""
    start = list(range(1, shared + 1))
    return [start + list(range(first + at * 100, first + at * 100 + blocks)) for at in range(count)]


def wait_for_members(*nodes):
    wanted = sorted(node.address for node in nodes)
    for node in nodes:
        wait_until(lambda node=node: node.members() == wanted)


class Chats:
    """A client of one node."""

    def __init__(self, node, model="m", **options):
        self.cache = towpath.KVCache(
            node.address,
            model=model,
            dtype="float32",
            layers=1,
            kv_heads=1,
            head_size=BLOCK_BYTES // 8,
            block_tokens=1,
            **options,
        )

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.cache.close()

    @staticmethod
    def _bytes_of(tokens):
        column = np.asarray(tokens, np.float32).reshape(1, -1, 1)
        return column + np.arange(BLOCK_BYTES // 8, dtype=np.float32)

    def store(self, tokens, salt=None):
        keys = self._bytes_of(tokens)
        return self.cache.store(tokens, [(keys, -keys)], salt=salt)

    def load(self, tokens, salt=None):
        keys, values = np.zeros((2, 1, len(tokens), BLOCK_BYTES // 8), np.float32)
        found = self.cache.load(tokens, [(keys, values)], salt=salt)
        expected = self._bytes_of(tokens[:found])
        assert np.array_equal(keys[:, :found], expected)
        assert np.array_equal(values[:, :found], -expected)
        return found

    def hits(self, chats, salt=None):
        return sum(self.load(each, salt) for each in chats) / sum(map(len, chats))
