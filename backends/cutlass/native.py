"""Handing tensors to a native library."""

import ctypes
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from moe_dispatch import UnsupportedError
from moe_dispatch.backend import derived


def launch(function: Any, *arguments: Any, device: torch.device) -> None:
    """Calls it with the current stream as its last argument."""
    function.restype = ctypes.c_char_p
    stream = ctypes.c_void_p(torch._C._cuda_getCurrentRawStream(device.index))
    if failure := function(*arguments, stream):
        raise UnsupportedError(f"a CUTLASS kernel did not launch on {device}: {failure.decode()}")


def num_sms(device: torch.device) -> int:
    return torch.cuda.get_device_properties(device).multi_processor_count


def conformed(tensor: Tensor, conforms: bool, tag: str, convert: Callable[[Tensor], Tensor]) -> Tensor:
    """The tensor itself if the kernel can read it, else a converted copy, which is kept beside it."""
    return tensor if conforms else derived(tensor, tag, lambda: convert(tensor))


def as_fp32(tensor: Tensor) -> Tensor:
    conforms = tensor.dtype == torch.float32 and tensor.is_contiguous()
    return conformed(tensor, conforms, "fp32", lambda source: source.float().contiguous())


def address(tensor: Tensor | None) -> int | None:
    return None if tensor is None else tensor.data_ptr()
