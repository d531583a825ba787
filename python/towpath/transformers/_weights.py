"""The fingerprint of a model's `state_dict`, which follows changes to it."""

import hashlib
import math
from collections import defaultdict
from typing import Any

import torch

from towpath._weight_sums import column_sums, has_twin
from towpath.transformers._descriptions import add_tensor, plain_tensors

# PyTorch counts no write through `.data`, and none to a tensor made in inference mode. So each call
# also compares all values of the small tensors, and samples and sums of the others. The samples
# see a negated row or column, which can cancel out in a sum.
_SMALL_TENSOR = 16384
_SAMPLES = 512


def _step(tensor: Any) -> int:
    """Between two samples. In a matrix, every row and every column gets one, since a token's
    embedding and a neuron's weights are what people edit."""
    if tensor.numel() <= _SMALL_TENSOR:
        return 1
    step: int = tensor.numel() // _SAMPLES | 1
    if tensor.dim() == 2:
        step = min(step, *tensor.shape)
        while math.gcd(step, max(tensor.stride())) != 1:
            step -= 1
    return step


def _observe(tensors: list[Any], reads_all: bool) -> list[Any]:
    seen: list[Any] = []
    samples = defaultdict(list)
    for tensor in tensors:
        for each in plain_tensors(tensor):
            if each.is_meta or each.is_quantized or each.layout != torch.strided:
                seen.append(id(each))
                continue
            seen.append((each.data_ptr(), 0 if each.is_inference() else each._version))
            # A transposed tensor covers the same memory as a contiguous one.
            in_order = each.mT if each.dim() > 1 and not each.is_contiguous() else each
            is_whole = False
            if in_order.is_contiguous():
                step = _step(each)
                count = -(-each.numel() // step)
                samples[each.device, each.dtype].append(each.as_strided((count,), (step,)))
                is_whole = step == 1
            if reads_all and not is_whole:
                samples[each.device, torch.uint8] += column_sums(in_order)
    joined = (torch.cat(parts).view(torch.uint8).cpu() for parts in samples.values())
    return seen + [each.numpy().tobytes() for each in joined]


class Weights:
    def __init__(self, model: Any, reads_all: bool) -> None:
        self._model = model
        self._reads_all = reads_all
        self._seen: list[Any] | None = None
        self._digest = ""

    def forget(self) -> None:
        self._seen = None

    def digest(self, tensors: list[Any]) -> str:
        """`tensors` are the parameters and the persistent buffers that the model has now."""
        with torch.no_grad(), torch.autocast("cpu", enabled=False):
            seen = _observe(tensors, self._reads_all)
        if seen != self._seen:
            hashes = hashlib.blake2b(digest_size=16), hashlib.blake2b(digest_size=16)
            for name, tensor in self._model.state_dict().items():
                if isinstance(tensor, torch.Tensor):
                    add_tensor(*hashes, name, tensor)
            sums, signs = (each.hexdigest() for each in hashes)
            self._digest, self._seen = sums + signs if has_twin(sums, signs) else sums, seen
        return self._digest
