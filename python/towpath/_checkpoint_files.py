"""Tells checkpoints apart that go by one name, for adapters that cannot see the loaded weights."""

import hashlib
import os
import re
from pathlib import Path

from towpath._block_bypasses import Bypass

_SUFFIXES = (".safetensors", ".bin", ".pt", ".pth", ".gguf", ".tensors", ".json", ".yaml", ".py")
# Every rank would read all of a checkpoint at every start, so a larger file is only sampled.
_WHOLE_BYTES = 64 << 20
_SAMPLES, _SAMPLE_BYTES = 16, 16 << 10

NAME_THEM = 'Give Towpath a "revision" that changes whenever the weights do.'


def local_files(path: str, endings: tuple[str, ...] = _SUFFIXES) -> list[Path]:
    """The file itself, or a folder's weights, configuration and code. Empty for a hub's name."""
    if os.path.isfile(path):
        return [Path(path)]
    if not os.path.isdir(path):
        return []
    with os.scandir(path) as entries:
        return sorted(Path(each) for each in entries if each.name.endswith(endings))


def file_versions(path: str) -> list[tuple[object, ...]] | None:
    """Changes whenever a file is written, and reads none. None if they cannot be listed."""
    try:
        states = [(file.name, file.stat()) for file in local_files(path)]
    except OSError:
        return None
    return [(name, each.st_ino, each.st_size, each.st_ctime_ns) for name, each in states]


def files_digest(path: str, endings: tuple[str, ...] = _SUFFIXES) -> str | None:
    """None if there are no such files on this machine. Raises `Bypass` if they cannot be read."""
    try:
        described = [(file.name, _describe(file)) for file in local_files(path, endings)]
    except OSError as problem:
        raise Bypass("unknown_weights", f"{problem}. {NAME_THEM}") from None
    return hashlib.sha256(repr(described).encode()).hexdigest()[:32] if described else None


def checkpoint_version(path: str, revision: str | None, hub_cache: str | None) -> str | None:
    """What a path or a hub's name stands for now. None if nothing on this machine says more than
    the name and the revision do."""
    if "://" in path:
        raise Bypass("unknown_weights", f"the files at {path!r} cannot be seen. {NAME_THEM}")
    if os.path.exists(path):
        return files_digest(path)
    if is_commit(revision):
        return None
    from huggingface_hub import try_to_load_from_cache

    try:
        found = [
            try_to_load_from_cache(path, "config.json", cache, revision)
            for cache in (hub_cache, None)
        ]
    except ValueError:
        return None
    return next((Path(each).parent.name for each in found if isinstance(each, str)), None)


def is_commit(revision: str | None) -> bool:
    return bool(revision and re.fullmatch("[0-9a-f]{40}", revision))


def _describe(file: Path) -> object:
    state, real = file.stat(), file.resolve()
    content = hashlib.sha256()
    if state.st_size <= _WHOLE_BYTES:
        with file.open("rb") as opened:
            return hashlib.file_digest(opened, "sha256").hexdigest()
    # The hub's cache names a file by its hash, which is the same on every machine.
    if real.parent.name == "blobs" and re.fullmatch("[0-9a-f]{64}", real.name):
        return real.name
    # The time alone would not do, since images and archives often give all files the same one.
    with file.open("rb") as opened:
        for number in range(_SAMPLES):
            opened.seek((state.st_size - _SAMPLE_BYTES) * number // (_SAMPLES - 1))
            content.update(opened.read(_SAMPLE_BYTES))
    return state.st_size, state.st_mtime_ns, content.hexdigest()
