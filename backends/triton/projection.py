"""Puts one projection's weights in the forms that kernels take."""

import functools
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from moe_dispatch import Format
from moe_dispatch.backend import Projection
from moe_dispatch.ops.launch import constants, pointers
from moe_dispatch.ops.sizes import has_aligned_rows

from .kernels.operands import Operand, Strided
from .tiles import is_row_scaled


class ProjectionViews:
    """Holds only views, since the kernels read the caller's tensors where they are."""

    def __init__(self, projection: Projection) -> None:
        weight, bias = projection.weight, projection.bias
        self._tensors: tuple[Tensor | None, ...]
        if isinstance(weight, Tensor):
            self.data, format = weight.detach() if weight.requires_grad else weight, None
            self._tensors = (self.data, None, None, None, None, bias)
        else:
            (self.data, exponents, *_), format = (*weight.planes(), None), weight.format
            self._tensors = (self.data, exponents, weight.scales, weight.zero_points, weight.global_scales, bias)
        strides = [None if tensor is None else tensor.stride() for tensor in self._tensors]
        self.shape, self.is_packed = weight.shape[1:], format is not None
        in_words = all(grid is None or grid.untyped_storage().nbytes() % 4 == 0 for grid in self._tensors[2:4])
        self.spec = _specialize(weight.shape, self.data.shape[2], format, in_words, pointers(*self._tensors), *strides)
        self._descriptors: dict[tuple[int, int], TensorDescriptor | None] = {}

    def descriptor(self, rows: int, columns: int) -> TensorDescriptor | None:
        if (rows, columns) not in self._descriptors:
            self._descriptors[rows, columns] = descriptor(self.data, [1, rows, columns // self.spec.per_item])
        return self._descriptors[rows, columns]

    def operand(self, has_fp8: bool) -> Operand:
        parts = zip(self._tensors, self.spec.strides, strict=True)
        strided = [None if part is None else Strided(_typed(part, has_fp8), *strides) for part, strides in parts]
        return Operand._make(strided + self.spec.sizes)


@dataclass(frozen=True, eq=False)
class Spec:
    """Holds all that kernels are compiled for in a projection. Those that are alike share one, which hashes fast."""

    per_item: int
    is_transposed: bool
    strides: list[list[Any]]
    sizes: list[Any]


@functools.lru_cache(maxsize=1024)
def _specialize(
    shape: torch.Size, items: int, format: Format | None, in_words: bool, pointers: Any, *strides: Any
) -> Spec:
    _, outputs, inputs = shape
    block = format.block_of(outputs, inputs) if format else (outputs, inputs)
    kinds = (format.element, format.scale) if format else ("float", "float")
    is_symmetric_bf16 = kinds[0] == "int4" and pointers[2][0] == torch.bfloat16 and not pointers[3]
    folds = (kinds[0] == "e2m1" or is_symmetric_bf16) and not is_row_scaled(format)
    return Spec(
        per_item=inputs // items,
        is_transposed=strides[0][2] > strides[0][1],
        strides=[constants(*(*of_part, 0, 0)[:3]) if of_part else [] for of_part in strides],
        sizes=constants(outputs, inputs, *block, *kinds, inputs // items, is_row_scaled(format), folds, in_words),
    )


def descriptor(tensor: Tensor, block: list[int]) -> TensorDescriptor | None:
    """Returns a descriptor for loads by TMA, or None if the tensor is not laid out as that needs."""
    return TensorDescriptor.from_tensor(tensor, block) if has_aligned_rows(tensor, 16) else None


def _typed(tensor: Tensor, has_fp8: bool) -> Tensor:
    has_no_type = tensor.dtype == torch.float8_e8m0fnu or (not has_fp8 and tensor.dtype == torch.float8_e4m3fn)
    return tensor.view(torch.uint8) if has_no_type else tensor
