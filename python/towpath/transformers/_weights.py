"""The fingerprint of a model's `state_dict`, which follows changes to it."""

import hashlib
from collections import defaultdict
from typing import Any

import torch

from towpath.transformers._descriptions import add_tensor, plain_tensors

# PyTorch counts no write through `.data`, and none to a tensor made in inference mode. So each call
# also compares all values of the small tensors, and a few of each of the others.
_SMALL_TENSOR = 16384
_SAMPLES = 512


def _observe(tensors: list[Any]) -> list[Any]:
    seen: list[Any] = []
    samples = defaultdict(list)
    for tensor in tensors:
        for each in plain_tensors(tensor):
            if each.is_meta or each.is_quantized or each.layout != torch.strided:
                seen.append(id(each))
                continue
            seen.append((each.data_ptr(), 0 if each.is_inference() else each._version))
            # A transposed tensor covers the same memory as a contiguous one.
            if each.is_contiguous() or (each.dim() > 1 and each.mT.is_contiguous()):
                count = each.numel()
                step = 1 if count <= _SMALL_TENSOR else count // _SAMPLES | 1
                samples[each.device, each.dtype].append(each.as_strided((count // step,), (step,)))
    joined = (torch.cat(parts).view(torch.uint8).cpu() for parts in samples.values())
    return seen + [each.numpy().tobytes() for each in joined]


class Weights:
    def __init__(self, model: Any) -> None:
        self._model = model
        self._seen: list[Any] | None = None
        self._digest = ""
        # Stored keys have only the sums, which can stay the same when an input channel is negated.
        # So the signs join the key only if they are not the first that came with those sums.
        self._first_signs: dict[str, str] = {}

    def forget(self) -> None:
        self._seen = None

    def digest(self, tensors: list[Any]) -> str:
        """`tensors` are the parameters and the persistent buffers that the model has now."""
        with torch.no_grad(), torch.autocast("cpu", enabled=False):
            seen = _observe(tensors)
        if seen != self._seen:
            hashes = hashlib.blake2b(digest_size=16), hashlib.blake2b(digest_size=16)
            for name, tensor in self._model.state_dict().items():
                if isinstance(tensor, torch.Tensor):
                    add_tensor(*hashes, name, tensor)
            sums, signs = (each.hexdigest() for each in hashes)
            is_first = self._first_signs.setdefault(sums, signs) == signs
            self._digest, self._seen = sums if is_first else sums + signs, seen
        return self._digest
