"""A fingerprint of weights, for the adapters that have torch."""

import hashlib
import logging
from collections.abc import Iterator
from typing import Any

import torch

from towpath._memo import remembered

_ROW_WORDS = 1024
_ROWS_AT_ONCE = 2048

_log = logging.getLogger("towpath")
_first_signs: dict[str, str] = {}


def weight_sums(tensor: Any) -> Iterator[bytes]:
    """Row and column sums of all its bytes, which take a pass each where a hash would crawl."""
    rows, rest = _split(tensor)
    for part in (rows.sum(0), rows.sum(1), rest):
        yield part.cpu().numpy().tobytes()


def column_sums(tensor: Any) -> list[Any]:
    """Bytes on its device, from one pass. Any write within 8 KiB changes them."""
    rows, rest = _split(tensor)
    return [rows.sum(0).view(torch.uint8), rest]


def top_bit_sums(tensor: Any) -> bytes:
    """What `weight_sums` loses to overflow: an even number of flips of a word's top bit, as when
    one input channel of a matrix is negated. Stored keys depend on those sums, so this is apart."""
    rows = _split(tensor)[0]
    sums = torch.zeros(_ROW_WORDS, dtype=torch.int64, device=rows.device)
    for part in rows.split(_ROWS_AT_ONCE):
        sums += (part >> 48).sum(0)
    return bytes(sums.cpu().numpy().tobytes())


def has_twin(sums: str, signs: str) -> bool:
    """Whether this machine has seen these sums with other top bits first. Both are hex digests.

    The first keeps the key that it was always stored under, and the key of any other needs `signs`.
    """
    own = hashlib.sha256(signs.encode()).hexdigest()
    if sums not in _first_signs:
        # Three digits keep the folder to 4,096 of these, however long a model trains.
        _first_signs[sums] = remembered(f"signs-{sums[:3]}", sums, lambda: own)
    if _first_signs[sums] != own:
        _log.info("Towpath has seen these weights with other signs, so its keys also cover those")
    return _first_signs[sums] != own


def _split(tensor: Any) -> tuple[Any, Any]:
    """Whole rows of words, and the bytes that are left."""
    data = tensor.detach().contiguous().view(-1).view(torch.uint8)
    if data.storage_offset() % 8:
        data = data.clone()
    whole = data.numel() - data.numel() % (8 * _ROW_WORDS)
    return data[:whole].view(torch.int64).view(-1, _ROW_WORDS), data[whole:]
