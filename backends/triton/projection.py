"""One projection's weights, in the forms that kernels take."""

import torch
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from moe_dispatch.backend import Projection, Target

from ..common.launch import constants
from . import hardware
from .kernels.operands import Matrices, Strided


class Weights:
    """Views only: the kernels read the caller's tensors where they are."""

    def __init__(self, projection: Projection) -> None:
        weight = projection.weight
        _, outputs, inputs = weight.shape
        if isinstance(weight, Tensor):
            self.data, scales, block = weight.detach(), None, (outputs, inputs)
        else:
            self.data, scales, block = weight.data, weight.scales, weight.format.block_of(outputs, inputs)
        self.is_transposed = self.data.stride(2) > self.data.stride(1)
        self._matrices = Matrices(
            _strided(self.data),
            None if scales is None else _strided(scales),
            None if projection.bias is None else _strided(projection.bias),
            *constants(outputs, inputs, *block),
        )

    def matrices(self, target: Target) -> Matrices:
        if self.data.dtype == torch.float8_e4m3fn and not hardware.has_fp8(target):
            return self._matrices._replace(data=_strided(self.data.view(torch.uint8)))
        return self._matrices


def descriptor(tensor: Tensor, block: list[int]) -> TensorDescriptor | None:
    """For loads by TMA; None if the tensor is not laid out as that needs."""
    *outer, inner = tensor.stride()
    aligned = tensor.data_ptr() % 16 == 0 and all(stride and stride * tensor.itemsize % 16 == 0 for stride in outer)
    return TensorDescriptor.from_tensor(tensor, block) if aligned and inner == 1 else None


def _strided(tensor: Tensor) -> Strided:
    return Strided(tensor, *constants(*(*tensor.stride(), 0)[:3]))
