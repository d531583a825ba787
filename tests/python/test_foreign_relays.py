"""The relay types `nixl` and `mooncake` without their libraries. tests/engines has the rest."""

import subprocess
import sys
from importlib.util import find_spec

import pytest
import towpath
from towpath import backends


def run(code, folder):
    return subprocess.check_output([sys.executable, "-c", code], cwd=folder, text=True)


@pytest.fixture(params=["nixl", "mooncake"])
def missing(request):
    if find_spec(request.param):
        pytest.skip(f"{request.param} is installed")
    return request.param


def test_a_missing_library_is_the_listed_reason_and_the_error(missing):
    (listed,) = [each for each in backends.list_backends("relay") if each.name == missing]
    assert not listed.available
    assert missing in listed.reason and "not installed" in listed.reason
    with pytest.raises(towpath.NoCapableBackend, match=listed.reason):
        towpath.create_relay(missing)


def test_a_folder_of_that_name_is_no_library(missing, tmp_path):
    (tmp_path / missing).mkdir()
    assert "not installed" in run(
        f"import towpath; print([b for b in towpath.backends.list_backends() if {missing!r} in b])",
        tmp_path,
    )


def test_a_library_that_does_not_load_becomes_unavailable_with_its_error(missing, tmp_path):
    (tmp_path / f"{missing}.py").write_text("raise ImportError('libcudart.so is missing')")
    code = f"""
import pytest, towpath
with pytest.raises(towpath.NoCapableBackend, match="libcudart"):
    towpath.create_relay({missing!r})
print([b.reason for b in towpath.backends.list_backends() if b.name == {missing!r}])
"""
    assert "libcudart.so is missing" in run(code, tmp_path)


def test_importing_listing_and_auto_load_no_library(tmp_path):
    for name in ("nixl", "mooncake"):
        (tmp_path / f"{name}.py").write_text("raise SystemExit('it was imported')")
    code = """
import sys, towpath
towpath.backends.list_backends()
towpath.create_relay("auto", credits=1, slot_size_mb=1, nixl_backend="UCX").close()
print([name for name in sys.modules if name == "numpy" or "_foreign_relays." in name])
"""
    assert run(code, tmp_path) == "[]\n"


@pytest.fixture
def with_stand_in(tmp_path):
    """Runs code with a `mooncake` that copies within one process, and that can be made to hang."""
    (tmp_path / "mooncake").mkdir()
    (tmp_path / "mooncake/__init__.py").touch()
    (tmp_path / "mooncake/engine.py").write_text("""
import ctypes
class TransferEngine:
    status = staticmethod(lambda: 1)
    initialize = register_memory = get_rpc_port = lambda *_: 0
    def batch_transfer_async_read(self, segment, local, remote, size):
        return local + remote + size
    def transfer_check_status(self, batch):
        if (status := self.status()) == 1:
            ctypes.memmove(*batch)
        return status
""")
    start = """
import asyncio, gc, threading, time, pytest, towpath
from mooncake.engine import TransferEngine
sender, receiver = (towpath.create_relay("mooncake", slot_size_mb=1) for _ in range(2))
source, into = bytes(range(256)) * 4000, bytearray(1_024_000)
put = sender.put(source)
"""
    return lambda code: run(start + code, tmp_path)


def test_a_read_that_fails_names_the_library(with_stand_in):
    with_stand_in("""
TransferEngine.status = staticmethod(lambda: -1)
with pytest.raises(towpath.PeerLost, match="mooncake could not read .* failed"):
    receiver.get(put.metadata, into)
TransferEngine.status = staticmethod(lambda: 1)
receiver.get(sender.put(source).metadata, into)
assert into == source
""")


def test_the_interpreter_exits_while_a_read_hangs(with_stand_in):
    with_stand_in("""
reading = threading.Event()
TransferEngine.status = staticmethod(lambda: reading.set() or 0)
get = asyncio.run(receiver.get_async(put.metadata, into))
reading.wait()
with pytest.raises(TimeoutError):
    get.wait(0.01)
assert receiver.stats()["quarantined_bytes"] == 4 << 20 and not any(into)

class SlowToGo:
    def __del__(self, sleep=time.sleep):
        sleep(0.2)
last = SlowToGo()
""")


def test_a_relay_can_be_collected_on_the_thread_of_its_own_read(with_stand_in):
    with_stand_in("""
dropped, collected = threading.Event(), threading.Event()
def collect():
    dropped.wait()
    gc.collect()
    collected.set()
    return 1
TransferEngine.status = staticmethod(collect)
gc.disable()
receiver.cycle = asyncio.run(receiver.get_async(put.metadata, into))
del receiver
dropped.set()
assert collected.wait(20)
with pytest.raises((towpath.Cancelled, towpath.PeerLost)):
    put.wait()
assert not any(into)
""")


def test_metadata_of_version_1_is_refused_with_both_versions(with_stand_in):
    with_stand_in("""
old = {"relay": "mooncake", "version": 1, "address": "127.0.0.1:1", "put": "0" * 32,
       "transfer_info": {"size": 1}, "tensors": [{"dtype": "uint8", "shape": [1]}]}
with pytest.raises(towpath.Error, match="version 1, and this one has version 2"):
    receiver.get(old, bytearray(1))
""")
