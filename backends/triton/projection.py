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
        format, grids = None, list[Tensor | None]([None] * 3)
        if isinstance(weight, Tensor):
            self.data = weight.detach()
        else:
            self.data, format = weight.data, weight.format
            grids = [weight.scales, weight.zero_points, weight.global_scales]
        self.per_item, self.is_transposed = inputs // self.data.shape[2], self.data.stride(2) > self.data.stride(1)
        self._tensors = (self.data, *grids, projection.bias)
        block = format.block_of(outputs, inputs) if format else (outputs, inputs)
        kinds = (format.element, format.scale) if format else ("float", "float")
        self._facts = constants(outputs, inputs, *block, *kinds, self.per_item)
        self._matrices: dict[bool, Matrices] = {}

    def matrices(self, target: Target) -> Matrices:
        if (has_fp8 := hardware.has_fp8(target)) not in self._matrices:
            self._matrices[has_fp8] = Matrices._make([*(_strided(t, has_fp8) for t in self._tensors), *self._facts])
        return self._matrices[has_fp8]


def descriptor(tensor: Tensor, block: list[int]) -> TensorDescriptor | None:
    """For loads by TMA; None if the tensor is not laid out as that needs."""
    *outer, inner = tensor.stride()
    aligned = tensor.data_ptr() % 16 == 0 and all(stride and stride * tensor.itemsize % 16 == 0 for stride in outer)
    return TensorDescriptor.from_tensor(tensor, block) if aligned and inner == 1 else None


def _strided(tensor: Tensor | None, has_fp8: bool) -> Strided | None:
    if tensor is None:
        return None
    if tensor.dtype == torch.float8_e8m0fnu or (tensor.dtype == torch.float8_e4m3fn and not has_fp8):
        tensor = tensor.view(torch.uint8)
    return Strided(tensor, *constants(*(*tensor.stride(), 0, 0)[:3]))
