"""A block's key, from all that shapes its bytes.

vLLM's own block hashes will not do: they can depend on the process, and know an adapter only by its
name and path.
"""

import array
import functools
import hashlib
import re
from pathlib import Path
from typing import Any

import torch
import vllm
from vllm.lora.utils import get_adapter_absolute_path
from vllm.multimodal.hasher import MultiModalHasher

from towpath._checkpoint_files import files_digest
from towpath.vllm._departures import departures, departures_in
from towpath.vllm._identity import computation, digest

_ADAPTER_FILES = ("adapter_config.json", "adapter_model.*", "new_embeddings.*", "*.tensors")


def tensor_bytes(tensor: Any) -> Any:
    return tensor.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy()


def engine_identity(config: Any, name: str, page_format: str) -> str:
    """Everything but the weights and the request."""
    parts = [name, vllm.__version__, page_format, *computation(config)]
    return digest(*parts, *_if_any(departures(config)))


def media_identity(config: Any, *, is_named: bool) -> str:
    """What turns an image into embeddings, besides the weights. Empty if the rest of a key has it.

    `is_named` says that a revision stands for the checkpoint's files.
    """
    model = config.model_config
    found = departures_in(model, "multimodal_config")
    if model.multimodal_config:
        scales = model.multimodal_config.mm_encoder_fp8_scale_path
        paths = [scales, None if is_named else model.model]
        endings = ("processor_config.json", ".py")
        found |= {str(n): files_digest(path, endings) for n, path in enumerate(paths) if path}
    return digest(found) if found else ""


def _if_any(found: dict[str, Any]) -> list[Any]:
    return [found] if found else []


@functools.lru_cache(maxsize=1024)
def _adapter_folder(path: str) -> Path:
    """Asks the hub only once."""
    return Path(get_adapter_absolute_path(path))


@functools.lru_cache(maxsize=1024)
def _file_digest(path: Path, _version: tuple[int, ...]) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def adapter_digest(config: Any, lora: Any) -> str | None:
    """Of the adapter's files as they are now, or None if they cannot be read."""
    files = {}
    try:
        for pattern in _ADAPTER_FILES:
            for path in _adapter_folder(lora.lora_path).glob(pattern):
                now = path.stat()
                files[path.name] = _file_digest(path, (now.st_ino, now.st_size, now.st_ctime_ns))
    except (OSError, ValueError):
        return None
    used = config.lora_config
    if len(files) < 2 or used is None:
        return None
    return digest(
        files,
        lora.is_3d_lora_weight,
        [used.lora_dtype, used.target_modules, used.enable_tower_connector_lora],
        *_if_any(departures_in(config, "lora_config")),
    )


def media_names(config: Any, request: Any) -> list[str] | None:
    """A name for the content of each image, video or sound, or None if one has none."""
    if not request.mm_features:
        return []
    media = config.model_config.multimodal_config
    # With both its caches off, vLLM names an image by a counter instead of by its content.
    if media and not (media.mm_processor_cache_gb or config.cache_config.enable_prefix_caching):
        return None
    names = []
    for item in request.mm_features:
        # A client may choose the name, and need not keep it unique across engines and restarts.
        if re.search("(^|:)[0-9a-f]{64,}$", item.identifier):
            names.append(item.identifier)
        elif item.data is None or (media and media.mm_processor_cache_type == "shm"):
            return None
        else:
            names.append(MultiModalHasher.hash_kwargs("sha256", content=item.data.get_data()))
    return names


def revision_of(starting: str | None, fingerprints: dict[int, str | None]) -> str:
    if starting and not any(fingerprints.values()):
        return starting
    return digest(starting, fingerprints)


class RequestKeys:
    """One request's keys. Each covers `root` and all input up to the end of its block."""

    def __init__(self, request: Any, root: str, media: list[str]) -> None:
        """`media` stands for each of the request's media items."""
        self._request, self._media = request, media
        self._root = root.encode()
        self._chains: dict[int, list[bytes]] = {}

    def between(self, block_size: int, first: int, end: int) -> list[bytes]:
        chain = self._chains.setdefault(block_size, [])
        request, done = self._request, len(chain) * block_size
        if len(chain) < end:
            tokens = array.array("q", request.all_token_ids[done : end * block_size])
            has_more_input = request.mm_features or request.prompt_embeds is not None
            for at in range(0, end * block_size - done, block_size):
                key = hashlib.sha256(chain[-1] if chain else self._root)
                key.update(tokens[at : at + block_size])
                if has_more_input:
                    self._add_other_input(key, done + at, done + at + block_size)
                chain.append(key.digest()[:16])
        return chain[first:end]

    def _add_other_input(self, key: Any, start: int, end: int) -> None:
        request = self._request
        media = [
            (name, place.offset, place.length)
            for name, item in zip(self._media, request.mm_features, strict=False)
            if (place := item.mm_position).offset < end and start < place.offset + place.length
        ]
        if media:
            key.update(f"media {media!r}".encode())
        if request.prompt_embeds is not None:
            rows = request.prompt_embeds[start:end]
            is_token = (request.prompt_is_token_ids or [])[start:end]
            key.update(f"embeddings {rows.dtype} {list(rows.shape)} {is_token}".encode())
            if len(rows):
                key.update(tensor_bytes(rows))
