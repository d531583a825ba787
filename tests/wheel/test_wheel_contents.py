"""What the wheels carry, and that none of it meets another copy in the process."""

import re
import sys
from pathlib import Path

import pytest
from processes import ROOT, run

TOOLS = Path(sys.executable).parent
SYSTEM = r"(libc|libdl|libm|libpthread|librt|libgcc_s|ld-linux-x86-64)\.so\.\d"
BESIDE_OTHERS = """
import ctypes, ctypes.util, os, sys
sys.setdlopenflags(os.RTLD_NOW | os.RTLD_GLOBAL)

def others():
    for name in ("stdc++", "fmt", "spdlog", "crypto", "ssl", "curl"):
        ctypes.CDLL(ctypes.util.find_library(name), os.RTLD_NOW | os.RTLD_GLOBAL)

def ours():
    import towpath
    for library in os.scandir(towpath.__path__[0] + "/lib"):
        if library.is_file():
            ctypes.CDLL(library.path)

{first}(), {second}()
import towpath
relays = [towpath.create_relay("tcp", tls=True, slot_size_mb=1) for _ in range(2)]
got = bytearray(2)
relays[1].get(relays[0].put(b"hi").metadata, got)
try:
    towpath.create_relay("none")
except towpath.NotFound:
    print(got.decode())
"""


def test_the_auditors_accept_both():
    wheels = sorted(ROOT.glob("build/wheelhouse/*.whl"))
    assert [each.stem.split("-", 2)[2] for each in wheels] == [
        "cp311-cp311-manylinux_2_28_x86_64",
        "cp312-abi3-manylinux_2_28_x86_64",
    ]
    for wheel in wheels:
        verdict = " ".join(run(TOOLS / "auditwheel", "show", wheel).split())
        assert 'the following platform tag: "manylinux_2_28_x86_64"' in verdict
        # This is PyPI's limit for a file.
        assert wheel.stat().st_size < 100e6
    run(TOOLS / "abi3audit", "--strict", wheels[1])


def test_it_needs_only_glibc_and_looks_only_beside_itself(each_wheel):
    binaries = [each_wheel.program, *each_wheel.package.rglob("*.so")]
    assert len(binaries) >= 3
    for binary in binaries:
        for name in run(TOOLS / "patchelf", "--print-needed", binary).split():
            assert re.fullmatch(SYSTEM, name), binary
        for name in run("nm", "--dynamic", "--undefined-only", binary).splitlines():
            assert re.search(r"@(GLIBC|GCC)_| _?Py|_ITM_|__gmon", name), binary
        for folder in re.findall(r"[^:\n]+", run(TOOLS / "patchelf", "--print-rpath", binary)):
            assert folder.startswith("$ORIGIN/"), binary


@pytest.mark.parametrize(("first", "second"), [("others", "ours"), ("ours", "others")])
def test_no_symbol_is_bound_to_or_from_another_library(each_wheel, tmp_path, first, second):
    script = BESIDE_OTHERS.format(first=first, second=second)
    watch = ["env", "LD_DEBUG=bindings", f"LD_DEBUG_OUTPUT={tmp_path}/bindings"]
    assert run(*watch, each_wheel.python, "-c", script) == "hi\n"
    log = "".join(each.read_text() for each in tmp_path.glob("bindings.*"))
    pairs = set(re.findall(r"binding file (\S+) \[\d+\] to (\S+) \[", log))
    ours = {pair for pair in pairs if str(each_wheel.package) in "".join(pair)}
    assert ours and any("libspdlog" in user for user, _ in pairs)
    for user, source in ours:
        assert user == source or re.fullmatch(rf"{SYSTEM}|python[\d.]*", Path(source).name)


def test_its_kernels_are_cuda_12s_for_every_generation(each_wheel, tmp_path):
    """Drivers load the kernels of their own major version, and of earlier ones."""
    for binary in (each_wheel.program, *each_wheel.package.glob("_native*.so")):
        contents = binary.read_bytes()
        start = contents.index(bytes.fromhex("50ed55ba 0100 1000"))
        size = 16 + int.from_bytes(contents[start + 8 : start + 16], "little")
        (image := tmp_path / "kernels.fatbin").write_bytes(contents[start : start + size])
        dump = [ROOT / "build/toolchain/cuda/bin/cuobjdump", image]
        generations = re.findall(r"sm_(\d+)\.cubin", run(*dump, "-lelf"))
        assert generations == ["70", "80", "90", "100", "120"]
        assert re.search(r"^\.version 8\.", run(*dump, "-ptx"), re.M)
