"""The wheels install and do their work, on any Python and on the oldest system."""

import json
import os
import sys
from pathlib import Path

import pytest
from manual import blocks, for_each, paste
from processes import ROOT, TRACES, run

TOOLCHAIN = ROOT / "build/toolchain"
RELAY = """
import towpath
relays = [towpath.create_relay("tcp", tls=True, slot_size_mb=1) for _ in range(2)]
got = bytearray(2)
relays[1].get(relays[0].put(b"hi").metadata, got)
assert got == b"hi"
print(open("/proc/self/maps").read())
"""


def replay(*command, **options):
    totals = json.loads(run(*command, "--json", **options))
    assert totals["hit_blocks"] > 0 and totals["mismatches"] == 0


def test_it_relays_and_replays(each_python):
    run(each_python.python, "-c", RELAY, cwd=each_python.folder)
    replay(each_python.folder / "bin/towpath", "replay", cwd=each_python.folder)


def test_it_replays_a_real_trace(each_python):
    trace = TRACES / "conversation_trace.jsonl"
    if not trace.exists():
        pytest.skip(f"{trace} is absent")
    replay(each_python.folder / "bin/towpath", "replay", trace, "--capacity-tokens", 3_000_000)


@pytest.mark.parametrize("version", ["3.11", "3.12", "3.13"])
def test_it_runs_on_glibc_2_28_beside_the_libstdcxx_of_gcc_7(fresh, version):
    installed = fresh(version).install_wheel()
    glibc = next(TOOLCHAIN.glob("conda/*/sysroot/lib64"))
    loader, runtime = glibc / "ld-linux-x86-64.so.2", TOOLCHAIN / "old-runtime/lib"
    old = ["env", f"LD_LIBRARY_PATH={glibc}:{runtime}", f"LD_PRELOAD={runtime}/libstdc++.so.6"]
    mapped = run(*old, loader, installed.python, "-c", RELAY)
    assert "libc-2.28.so" in mapped and "libstdc++.so.6.0.24" in mapped
    assert "/usr/lib/x86_64-linux-gnu/lib" not in mapped
    # The program starts copies of itself, so it has to name the old loader.
    run(Path(sys.executable).with_name("patchelf"), "--set-interpreter", loader, installed.program)
    replay(*old, installed.program, "replay")
    for library in installed.package.glob("lib/*.so"):
        run(*old, loader, installed.python, "-c", f"import ctypes; ctypes.CDLL('{library}')")


@pytest.mark.timeout(1800)
def test_the_stable_abi_passes_the_suites_of_the_python_package_and_grpc(fresh):
    installed = fresh("3.12").install_wheel()
    installed.install("-r", ROOT / "tests/requirements.txt")
    suites = ["tests/python", "tests/expert_kit", "--ignore", "tests/python/test_install.py"]
    # These tests need a client or a plugin from the native build, which need not exist.
    native = ["test_sigterm_fails_the_probe", "test_a_client_like_a_pod", "test_a_plugins_"]
    suites += ["-k", f"not ({' or '.join(native)})"]
    variables = os.environ | {"TOWPATH_PROGRAM": str(installed.program), "TOWPATH_BUILD": "none"}
    print(run(installed.python, "-m", "pytest", "-q", *suites, cwd=ROOT, env=variables))


@for_each(blocks("wheel"))
def test_the_manual_installs_it(fresh, block):
    assert paste(block, fresh("3.12").folder / "bin")
