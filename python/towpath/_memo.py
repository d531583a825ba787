"""Digests that outlast a process, in the user's cache folder."""

import contextlib
import fcntl
import os
import re
from collections.abc import Callable
from pathlib import Path


def remembered(name: str, version: str, make: Callable[[], str]) -> str:
    """The SHA-256 that was kept under `name` for this `version`, or else what `make` returns."""
    folder = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "towpath")
    found = None
    # Where nothing can be remembered, each start makes it again.
    with contextlib.suppress(OSError):
        folder.mkdir(parents=True, exist_ok=True)
        with (folder / name).open("ab+", 0) as memo:
            # The engine's other ranks wait here for the first.
            fcntl.flock(memo, fcntl.LOCK_EX)
            memo.seek(0)
            if known := re.fullmatch(f"{version} ([0-9a-f]{{64}})".encode(), memo.readall()):
                return known[1].decode()
            found = make()
            memo.truncate(0)
            memo.write(f"{version} {found}".encode())
    return found or make()
