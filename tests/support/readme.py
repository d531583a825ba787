"""The README's code blocks, run as a reader pastes them. Three suites share them."""

import contextlib
import os
import re
import signal
import socket
import subprocess
import tempfile

import pytest
from processes import ROOT

INTERPRETERS = {"sh": ["bash", "-e", "-c"], "python": ["python", "-c"]}


def suite_of(code):
    return "vllm" if "vllm serve" in code else "wheel" if "scripts/wheel" in code else "package"


def blocks(suite):
    found = re.findall(r"^```(\w*)\n(.*?)^```", (ROOT / "README.md").read_text(), re.S | re.M)
    ours = [(language, code) for language, code in found if suite_of(code) == suite]
    assert ours, f"the README has no block for the suite {suite}"
    return ours


def paste(language, code, programs, **variables):
    """Runs a block in the checkout, with `programs` first on PATH, and returns its output."""
    for port in set(re.findall(r"127\.0\.0\.1:(\d+)", code)):
        try:
            socket.create_server(("127.0.0.1", int(port))).close()
        except OSError:
            pytest.skip(f"the README uses port {port}, which is taken")
    # These two lines are the commands that are running this test.
    code = re.sub(r"^scripts/(test|wheel)( +#.*)?\n", "", code, flags=re.M)
    variables |= {"PATH": f"{programs}:{os.environ['PATH']}"}
    with tempfile.TemporaryFile("a+") as output:
        shell = subprocess.Popen(
            [*INTERPRETERS[language], code],
            cwd=ROOT,
            env=os.environ | variables,
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            start_new_session=True,
        )
        try:
            status = shell.wait()
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(shell.pid, signal.SIGKILL)
        output.seek(0)
        said = output.read()
    assert status == 0, code + said
    for promised in re.findall(r'# prints "(.*)"', code):
        assert promised in said, code + said
    return said
