import contextlib
import signal

import pytest
from processes import Node, Peer

# A script's background job ignores SIGINT, and the tests of Ctrl-C would wait for it in vain.
signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(autouse=True)
def private_home(tmp_path, monkeypatch):
    """Keeps credentials that are made on first use out of the real home folder."""
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path / "config"))
    monkeypatch.delenv("TOWPATH_CREDENTIALS", raising=False)


@pytest.fixture
def cleanup():
    with contextlib.ExitStack() as stack:
        yield stack


@pytest.fixture
def start_node(cleanup):
    """Starts nodes that hold 64 of the peer's blocks, unless the arguments say otherwise."""

    def start(*arguments, memory="256KiB", listen="127.0.0.1:0"):
        return cleanup.enter_context(Node("--listen", listen, "--memory", memory, *arguments))

    return start


@pytest.fixture
def connect(cleanup):
    return lambda node, **options: cleanup.enter_context(Peer(node, **options))
