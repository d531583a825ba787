"""A fingerprint of weights, for the adapters that have torch."""

from collections.abc import Iterator
from typing import Any

import torch

_ROW_WORDS = 1024


def weight_sums(tensor: Any) -> Iterator[bytes]:
    """Row and column sums of all its bytes, which take a pass each where a hash would crawl."""
    data = tensor.detach().contiguous().view(-1).view(torch.uint8)
    if data.storage_offset() % 8:
        data = data.clone()
    whole = data.numel() - data.numel() % (8 * _ROW_WORDS)
    rows = data[:whole].view(torch.int64).view(-1, _ROW_WORDS)
    for part in (rows.sum(0), rows.sum(1), data[whole:]):
        yield part.cpu().numpy().tobytes()
