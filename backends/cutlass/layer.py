"""What the layers of both architectures share."""

import ctypes
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from moe_dispatch import UnsupportedError
from moe_dispatch.backend import Call, Problem, Target, derived

from ..common.launch import Launch, compile_all
from ..common.sizes import tokens_that_fit


class NativeLaunch(NamedTuple):
    function: Any
    arguments: ctypes.Structure
    tensors: tuple[Tensor | None, ...]  # what `arguments` points to, kept alive until it is launched

    def start(self, target: Target) -> None:
        device = torch.cuda.current_device()
        processors = torch.cuda.get_device_properties(device).multi_processor_count
        stream = ctypes.c_void_p(torch.cuda.current_stream(device).cuda_stream)
        if failure := self.function(ctypes.byref(self.arguments), processors, stream):
            raise UnsupportedError(f"a CUTLASS kernel did not launch on {target}: {failure.decode()}")


class Layer(ABC):
    """A backend's prepared weights."""

    def run(self, call: Call) -> None:
        for launch in self.launches(call):
            launch.start(call.problem.target)

    def build(self, problem: Problem) -> None:
        compile_all(self.launches, problem)

    def launches(self, call: Call) -> Iterator[Launch | NativeLaunch]:
        problem = call.problem
        for chunk in call.chunks(tokens_that_fit(problem, self.slot_bytes(problem), 2 * problem.hidden)):
            yield from self.chunk_launches(chunk)

    @abstractmethod
    def slot_bytes(self, problem: Problem) -> int:
        """No less than the scratch that a slot takes."""

    @abstractmethod
    def chunk_launches(self, call: Call) -> Iterator[Launch | NativeLaunch]: ...


def conformed(tensor: Tensor, conforms: bool, tag: str, convert: Callable[[Tensor], Tensor]) -> Tensor:
    """The tensor itself if the kernel can read it, else a converted copy, which is kept beside it."""
    return tensor if conforms else derived(tensor, tag, lambda: convert(tensor))


def as_fp32(tensor: Tensor) -> Tensor:
    conforms = tensor.dtype == torch.float32 and tensor.is_contiguous()
    return conformed(tensor, conforms, "fp32", lambda source: source.float().contiguous())


def address(tensor: Tensor | None) -> int | None:
    return None if tensor is None else tensor.data_ptr()
