"""The last release beside today's build. `scripts/test compatibility` builds both."""

import sys
from pathlib import Path

import pytest
from processes import BUILD, ROOT, Node, Peer, run

HERE = Path(__file__).parent


class Release:
    def __init__(self, build, site_packages, cleanup):
        self.build, self.program, self.cleanup = build, build / "bin/towpath", cleanup
        self.python = ["env", f"PYTHONPATH={site_packages}", sys.executable]
        self.client = [*self.python, HERE / "client.py"]

    def node(self, *flags):
        small = ["--listen", "127.0.0.1:0", "--memory", "64MiB"]
        return self.cleanup.enter_context(Node(*small, *flags, program=self.program))

    def peer(self, node):
        return self.cleanup.enter_context(Peer(node, self.build))

    def ask(self, *words, **options):
        return run(*self.client, *words, **options).split()


@pytest.fixture
def released():
    """The last release's source, with its build."""
    folder = ROOT / "build/releases" / (HERE / "release").read_text().strip()
    assert (folder / "built").exists(), "run scripts/test compatibility, which builds it"
    return folder


@pytest.fixture
def old(released, cleanup):
    return Release(released / "build/release", released / "site-packages", cleanup)


@pytest.fixture
def new(cleanup):
    return Release(BUILD, "", cleanup)


@pytest.fixture(params=["old, then new", "new, then old"])
def both(request, old, new):
    return (old, new) if request.param.startswith("old") else (new, old)
