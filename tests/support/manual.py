"""The manual's code blocks, run as a reader pastes them, each in the suite with what it needs."""

import contextlib
import os
import re
import signal
import socket
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

import pytest
from processes import ROOT

README = ROOT / "README.md"
PAGES = [*sorted(ROOT.glob("docs/*.md")), ROOT / "CONTRIBUTING.md"]
INTERPRETERS = {"sh": ["bash", "-e"], "python": ["python"]}
BLOCK = re.compile(r"^```(\w*)\n(.*?)^```\n(?:\n```text\n(.*?)^```\n)?", re.S | re.M)
# The first match picks a block's suite. A block with none of these words runs in tests/package.
SUITES = {
    "helm install": "deploy",
    "# On A": "deploy",
    "scripts/wheel": "wheel",
    "vllm serve": "vllm",
    "sglang serve": "sglang",
    "lmcache": "lmcache",
    "hf download": "transformers",
    "transformers": "transformers",
    "towpath bench": "bench",
}


class Block(NamedTuple):
    page: str
    language: str
    code: str
    #: What the `text` block after it shows of its output.
    shown: str

    @property
    def suite(self):
        return next((suite for words, suite in SUITES.items() if words in self.code), "package")


def blocks_of(page):
    return [Block(page.name, *found) for found in BLOCK.findall(page.read_text())]


def blocks(suite):
    """All of the README's, the first of each page, and every whole Python program."""
    runnable = blocks_of(README) + [
        block
        for page in PAGES
        for number, block in enumerate(blocks_of(page))
        if number == 0 or (block.language == "python" and block.code.startswith("import "))
    ]
    ours = [each for each in runnable if each.suite == suite]
    assert ours, f"the manual has no block for the suite {suite}"
    return ours


def for_each(chosen):
    return pytest.mark.parametrize("block", chosen, ids=[each.page for each in chosen])


def shape(text):
    """The lines without their alignment, and without the program's version."""
    text = re.sub(r" \d+\.\d+\.\d+ ", " VERSION ", text)
    return [" ".join(line.split()) for line in text.splitlines()]


def assert_shown(said, promised):
    """A line of three dots stands for any lines."""
    lines = ("(?:.*\n)*" if x == "..." else re.escape(x) + "\n" for x in shape(promised))
    assert re.fullmatch("".join(lines), "".join(f"{x}\n" for x in shape(said))), said


def skip_unless_ports_are_free(code):
    default = ["7411"] if "towpath serve" in code else []
    for port in {*re.findall(r"127\.0\.0\.1:(\d+)", code), *default}:
        try:
            socket.create_server(("127.0.0.1", int(port))).close()
        except OSError:
            pytest.skip(f"the manual uses port {port}, which is taken")


def paste(block, programs=None, **variables):
    """Runs a block in the checkout, with `programs` first on PATH, and returns its output."""
    skip_unless_ports_are_free(block.code)
    # These two lines are the commands that are running this test.
    code = re.sub(r"^scripts/(test|wheel)( +#.*)?\n", "", block.code, flags=re.M)
    variables |= {"PATH": f"{programs or Path(sys.executable).parent}:{os.environ['PATH']}"}
    with tempfile.TemporaryDirectory() as folder, tempfile.TemporaryFile("a+") as output:
        (script := Path(folder, "pasted")).write_text(code)
        shell = subprocess.Popen(
            [*INTERPRETERS[block.language], script],
            cwd=ROOT,
            env=os.environ | {"TMPDIR": folder} | variables,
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
    if block.shown:
        assert_shown(said, f"...\n{block.shown}...\n")
    return said
