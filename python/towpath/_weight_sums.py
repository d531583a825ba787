"""A fingerprint of weights, for the adapters that have torch."""

from collections.abc import Iterator
from typing import Any

import torch

_ROW_WORDS = 1024
_ROWS_AT_ONCE = 2048


def weight_sums(tensor: Any) -> Iterator[bytes]:
    """Row and column sums of all its bytes, which take a pass each where a hash would crawl."""
    rows, rest = _split(tensor)
    for part in (rows.sum(0), rows.sum(1), rest):
        yield part.cpu().numpy().tobytes()


def top_bit_sums(tensor: Any) -> bytes:
    """What `weight_sums` loses to overflow: an even number of flips of a word's top bit, as when
    one input channel of a matrix is negated. Stored keys depend on those sums, so this is apart."""
    rows = _split(tensor)[0]
    sums = torch.zeros(_ROW_WORDS, dtype=torch.int64, device=rows.device)
    for part in rows.split(_ROWS_AT_ONCE):
        sums += (part >> 48).sum(0)
    return bytes(sums.cpu().numpy().tobytes())


def _split(tensor: Any) -> tuple[Any, Any]:
    """Whole rows of words, and the bytes that are left."""
    data = tensor.detach().contiguous().view(-1).view(torch.uint8)
    if data.storage_offset() % 8:
        data = data.clone()
    whole = data.numel() - data.numel() % (8 * _ROW_WORDS)
    return data[:whole].view(torch.int64).view(-1, _ROW_WORDS), data[whole:]
