"""A stage in a second process, which runs the functions of this module that a test names."""

import os
import socket
import subprocess
import sys
import time
from multiprocessing.connection import Connection

import numpy as np
import towpath

# The fewest words, and a put's worth of bytes, that go through the library and not inside a frame.
WORDS = 4097
BYTES = bytes(8 * WORDS)

puts = []


def counting(words):
    return np.arange(1, words + 1, dtype=np.uint64)


def until(condition, seconds=30):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.001)


def put(relay, words, **options):
    puts.append(relay.put(counting(words), timeout=120, **options))
    return puts[-1].metadata


def put_pooled(relay, words):
    """With nothing to stage, a receiver is inside a read for as long as it has not got it all."""
    source = np.from_dlpack(relay.allocate([words], np.uint64))
    source[...] = counting(words)
    puts.append(relay.put(source, timeout=120))
    return puts[-1].metadata


def wait(_relay):
    puts.pop(0).wait()


def get(relay, metadata):
    into = [np.zeros(each["shape"], each["dtype"]) for each in metadata["tensors"]]
    relay.get(metadata, into)
    return into


def signal_while_getting(relay, metadata, number):
    get = start_get(relay, metadata)
    os.kill(os.getpid(), number)
    get.wait()


def start_get(relay, metadata):
    """Returns once the first bytes have arrived."""
    into = np.zeros(metadata["tensors"][0]["shape"], np.uint64)
    get = start(relay.get_async(metadata, into))
    until(lambda: into[0])
    return get


def leave_get_running(relay, metadata):
    start_get(relay, metadata)


def start(coroutine):
    """`get_async` never has to wait."""
    try:
        coroutine.send(None)
    except StopIteration as returned:
        return returned.value


class OtherStage:
    def __init__(self, kind, prefix=(), **options):
        ours, theirs = socket.socketpair()
        with theirs:
            self.process = subprocess.Popen(
                [*prefix, sys.executable, __file__, str(theirs.fileno())],
                pass_fds=[theirs.fileno()],
            )
        self._pipe = Connection(ours.detach())
        self._pipe.send((kind, options))
        self.answer()

    def ask(self, name, *arguments, **options):
        self._pipe.send((name, arguments, options))

    def answer(self):
        answer = self._pipe.recv()
        if isinstance(answer, Exception):
            raise answer
        return answer

    def __call__(self, name, *arguments, **options):
        self.ask(name, *arguments, **options)
        return self.answer()

    def leave(self):
        """Without closing its relay. Returns its exit status."""
        self._pipe.send(None)
        return self.process.wait(30)

    def kill(self):
        self.process.kill()
        self.process.wait()
        self._pipe.close()


def main():
    pipe = Connection(int(sys.argv[1]))
    kind, options = pipe.recv()
    relay = towpath.create_relay(kind, **options)
    pipe.send(None)
    while asked := pipe.recv():
        name, arguments, options = asked
        try:
            pipe.send(globals()[name](relay, *arguments, **options))
        except towpath.Error as error:
            pipe.send(error)


if __name__ == "__main__":
    main()
