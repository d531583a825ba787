"""Orders Towpath's work after the caller's, through DLPack's stream argument."""

import contextlib
import sys
from typing import Any

from towpath import _native
from towpath._errors import InvalidArgument

_DLPACK_CUDA = 2


def holds(value: Any) -> bool:
    # torch answers this ten times sooner.
    if isinstance(on_gpu := getattr(value, "is_cuda", None), bool):
        return on_gpu
    where = getattr(value, "__dlpack_device__", None)
    return where is not None and where()[0] == _DLPACK_CUDA


def export(value: Any) -> tuple[object, int]:
    """A capsule, and a stream of ours that now waits for the caller's current one."""
    index = value.__dlpack_device__()[1]
    torch = sys.modules.get("torch")
    # torch exports only from the current device.
    is_torch = torch is not None and isinstance(value, torch.Tensor)
    with torch.cuda.device(index) if torch and is_torch else contextlib.nullcontext():
        # Exporting would make our stream a part of the capture, which could then never end.
        if (
            torch.cuda.is_current_stream_capturing()
            if torch and is_torch
            else _cupy_captures(value)
        ):
            raise InvalidArgument("the tensor's stream is capturing a CUDA graph")
        stream = _native.intake_stream(index)
        return value.__dlpack__(stream=stream), stream


def _cupy_captures(value: Any) -> bool:
    cupy = sys.modules.get("cupy")
    if cupy is None or not isinstance(value, cupy.ndarray):
        return False
    return bool(cupy.cuda.get_current_stream().is_capturing())


def sample(tensors: Any) -> Any:
    """One of a pool's tensors if they are on a GPU, and otherwise None."""
    first = tensors[0] if isinstance(tensors, list | tuple) and tensors else tensors
    if not holds(first):
        return None
    return first.detach() if getattr(first, "requires_grad", False) else first


def follow(samples: list[Any]) -> int:
    """The stream that a transfer between these pools comes after."""
    streams = {export(each)[1] for each in samples if each is not None}
    if len(streams) > 1:
        raise InvalidArgument("a transfer cannot be between pools on two GPUs")
    return streams.pop() if streams else 0


def index_of(device: str) -> int:
    """Of "cuda:N". Plain "cuda" is torch's current device, or else the first."""
    _, colon, number = device.partition(":")
    if not colon:
        torch = sys.modules.get("torch")
        return int(torch.cuda.current_device()) if torch and torch.cuda.is_initialized() else 0
    if not (number.isascii() and number.isdigit() and len(number) < 6):
        raise InvalidArgument(f'device must be like "cuda:0", not {device!r}')
    return int(number)
