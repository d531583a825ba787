"""Tells checkpoints apart that go by one name, for adapters that cannot see the loaded weights."""

import hashlib
import logging
import os
import re
from pathlib import Path

from towpath._block_bypasses import Bypass
from towpath._block_threads import started_pool
from towpath._errors import Error
from towpath._memo import remembered

_SUFFIXES = (".safetensors", ".bin", ".pt", ".pth", ".gguf", ".tensors", ".json", ".yaml", ".py")
# A checkpoint in Mistral's format may have only the second, and a LoRA adapter has the third.
_CONFIGURATIONS = ("config.json", "params.json", "adapter_config.json")
# The hash of a larger file is remembered until the file changes.
_LARGE_BYTES = 64 << 20
_MAX_THREADS = 8
_SKIP = 'A "revision" saves that.'

_log = logging.getLogger("towpath")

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
        files = local_files(path, endings)
        described = [(file.name, found) for file, found in zip(files, _hashes(files), strict=True)]
    except (OSError, Error) as problem:
        raise Bypass("unknown_weights", f"{problem}. {NAME_THEM}") from None
    return hashlib.sha256(repr(described).encode()).hexdigest()[:32] if described else None


def checkpoint_version(path: str, revision: str | None, hub_cache: str | None) -> str | None:
    """What a path or a hub's name stands for now. None if nothing on this machine says more than
    the name and the revision do."""
    if "://" in path:
        raise Bypass("unknown_weights", f"the files at {path!r} cannot be seen. {NAME_THEM}")
    if os.path.exists(path):
        return files_digest(path)
    return None if is_commit(revision) else hub_commit(path, revision, hub_cache)


def hub_commit(name: str, revision: str | None = None, hub_cache: str | None = None) -> str | None:
    """The commit that this machine last downloaded for a name on the hub, if any."""
    from huggingface_hub import try_to_load_from_cache

    found = (
        try_to_load_from_cache(name, file, cache, revision)
        for cache in (hub_cache, None)
        for file in _CONFIGURATIONS
    )
    try:
        return next((Path(each).parent.name for each in found if isinstance(each, str)), None)
    except ValueError:
        return None


def is_commit(revision: str | None) -> bool:
    return bool(revision and re.fullmatch("[0-9a-f]{40}", revision))


def _hashes(files: list[Path]) -> list[str]:
    large = sum(file.stat().st_size > _LARGE_BYTES for file in files)
    if large < 2:
        return [_hash(file) for file in files]
    with started_pool(min(large, _MAX_THREADS), "towpath-hash") as pool:
        return list(pool.map(_hash, files))


def _hash(file: Path) -> str:
    """The SHA-256 of its content, so that copies on other machines agree."""
    state, real = file.stat(), file.resolve()
    if state.st_size <= _LARGE_BYTES:
        return _read_hash(file)
    # The hub's cache names a file by that hash.
    if real.parent.name == "blobs" and re.fullmatch("[0-9a-f]{64}", real.name):
        return real.name

    def read() -> str:
        _log.info("Towpath reads %r to tell it from other weights. %s", str(file), _SKIP)
        return _read_hash(file)

    version = f"{state.st_ino} {state.st_size} {state.st_mtime_ns} {state.st_ctime_ns}"
    return remembered(hashlib.sha256(bytes(real)).hexdigest(), version, read)


def _read_hash(file: Path) -> str:
    with file.open("rb") as opened:
        return hashlib.file_digest(opened, "sha256").hexdigest()
