"""pip, into a clean environment outside the checkout."""

import json
import subprocess
import sys

import pytest
from processes import ROOT

PROGRAM = """
import towpath
relay, got = towpath.create_relay(slot_size_mb=1), bytearray(2)
relay.get(relay.put(b"hi").metadata, got)
mapped = [line for line in open("/proc/self/maps") if "libcaf" in line]
print(got.decode(), {line.split("/")[-3] for line in mapped})
"""


@pytest.mark.timeout(1200)
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_pip_gives_the_module_and_the_program(tmp_path, source):
    if source == "git" and not (ROOT / ".git").exists():
        pytest.skip("this is not a git checkout")
    wanted = f"git+{ROOT.as_uri()}" if source == "git" else next(ROOT.glob("build/dist/*.whl"))

    def run(program, *arguments):
        return subprocess.check_output(
            [tmp_path / "bin" / program, *arguments], cwd=tmp_path, text=True
        )

    subprocess.run([sys.executable, "-m", "venv", tmp_path], check=True)
    run("pip", "install", "--quiet", wanted)
    assert run("python", "-c", PROGRAM) == "hi {'towpath'}\n"
    assert (
        json.loads(run("towpath", "replay", "--bytes-per-token", "1", "--json"))["mismatches"] == 0
    )
    package = next(tmp_path.glob("lib/*/site-packages/towpath"))
    assert (package / "py.typed").exists() and (package / "_native.pyi").exists()
    libraries = subprocess.check_output(["ldd", package / "towpath"], text=True).splitlines()
    assert [str(package) in line for line in libraries if "libcaf" in line] == [True, True]
