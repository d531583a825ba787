"""The package in a process that exits, forks, or has lost its loop, descriptors or stderr."""

import signal
import subprocess
import sys

import pytest
from checkpoints import Checkpoint

START = """
import asyncio, gc, os, resource, sys, threading, time, towpath
relay = towpath.create_relay("shm", slot_size_mb=1)
shape = {"model": "m", "layers": 1, "kv_heads": 1, "head_size": 64, "dtype": "uint8"}
tokens = list(range(64))
def kv():
    return [[memoryview(bytearray(4096)).cast("B", (1, 64, 64)) for _ in range(2)]]
"""
# Other threads then want the GIL while the interpreter is being taken apart.
SLOW_EXIT = """
class Slow:
    def __del__(self, sleep=time.sleep):
        sleep(0.2)
sys.slow = Slow()
"""


def run(program):
    # From 3.12 on, Python warns of any fork beside threads.
    command = [sys.executable, "-Wignore::DeprecationWarning", "-c", START + program]
    done = subprocess.run(command, capture_output=True, text=True, timeout=60)
    assert (done.returncode, done.stderr) == (0, "")


def test_a_program_exits_cleanly_while_daemon_threads_are_in_calls():
    run(
        """
cache = towpath.KVCache(None, memory="1MiB", **shape)
def named():
    with towpath.request_id("r"):
        cache.store(tokens, kv())
def repeat(work, started):
    while True:
        started.set()
        try:
            work()
        except towpath.Error:
            pass
for work in (
    lambda: relay.put(b"nobody comes").wait(),
    lambda: relay.get(relay.put(bytes(99999)).metadata, bytearray(99999)),
    lambda: asyncio.run(cache.load_async(tokens, kv())),
    named,
):
    threading.Thread(target=repeat, args=(work, started := threading.Event()), daemon=True).start()
    started.wait()
"""
        + SLOW_EXIT
    )


def test_a_program_exits_cleanly_while_a_daemon_thread_waits_for_experts(tmp_path, start_node):
    model = Checkpoint()
    host = start_node("--experts", model.save(tmp_path / "m"))
    run(
        f"""
import signal
import numpy as np
experts = towpath.Experts({host.address!r})
os.kill({host.process.pid}, signal.SIGSTOP)
x, ids = np.ones((1, {model.hidden}), "f4"), np.zeros((1, 1), int)
batch = 1, x, ids, np.ones((1, 1)), x.copy()
threading.Thread(target=experts.forward, args=batch, daemon=True).start()
time.sleep(0.1)
"""
        + SLOW_EXIT
    )
    host.process.send_signal(signal.SIGCONT)


def test_a_forked_child_reads_pooled_and_borrowed_tensors():
    run("""
pooled = memoryview(relay.allocate([8], "uint8"))
pooled[0] = 7
view = memoryview(relay.borrow(relay.put(pooled).metadata)[0])
if os.fork() == 0:
    sys.exit(pooled[0] + view[0] != 14)
assert os.wait()[1] == 0
""")


def test_a_forked_child_gets_an_error_from_each_object_and_harms_none():
    run("""
pages = memoryview(bytearray(8192)).cast("B", (2, 4, 16, 1, 64))
pool = {"num_blocks": 4, "layout": "kv_page_token_head", "memory": "1MiB"}
worker = towpath.KVWorker(None, [pages], **pool, **shape)
transfer = worker.transfer("device", None, tokens=tokens, src_blocks=range(4))
put = relay.put(b"x")
metadata, loop = put.metadata, asyncio.new_event_loop()
waiting = loop.create_task(put.wait_for_completion())
loop.run_until_complete(asyncio.sleep(0))
if os.fork() == 0:
    for use in (transfer.wait, put.cancel, worker.flush, lambda: worker.load(tokens, kv())):
        try:
            use()
            os._exit(1)
        except towpath.StaleHandle:
            pass
    worker.close()
    waiting.get_coro().close()
    os._exit(0)
assert os.wait()[1] == 0
relay.get(metadata, bytearray(1))
loop.run_until_complete(waiting)
assert transfer.wait() == 4
""")


def test_a_wait_whose_loop_is_closed_ends_its_operation_once_it_is_dropped():
    run("""
loop = asyncio.new_event_loop()
loop.set_exception_handler(lambda *_: None)
fetched, left = relay.put(b"x"), relay.put(b"y")
tasks = [loop.create_task(each.wait_for_completion()) for each in (fetched, left)]
loop.run_until_complete(asyncio.sleep(0))
loop.close()
relay.get(fetched.metadata, bytearray(1))
asyncio.run(fetched.wait_for_completion())
del tasks
gc.collect()
assert left.done()
""")


def test_a_wait_that_cannot_be_set_up_ends_its_operation():
    run("""
async def main():
    put = relay.put(b"x")
    resource.setrlimit(resource.RLIMIT_NOFILE, (3, resource.getrlimit(resource.RLIMIT_NOFILE)[1]))
    try:
        await put.wait_for_completion()
    except towpath.Error as problem:
        return "eventfd" in str(problem) and put.done()
assert asyncio.run(main())
""")


@pytest.mark.parametrize("closing", ["sys.stderr.close()", "sys.stderr = None"])
def test_a_warning_costs_nothing_without_stderr(closing):
    run(f"{closing}\ntowpath.create_relay('shm', credit=1, slot_size_mb=1).close()")
