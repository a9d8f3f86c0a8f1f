"""Offers backends the steps around a grouped GEMM. They run as kernels on NVIDIA GPUs, else in torch.

A slot is one use of an expert by a token: each token has its K routed slots, then one for each shared expert.
No step waits for the GPU, so every result has room for all the slots; past the last expert's rows it is undefined.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..base.devices import target_of
from ..base.errors import (
    FLOAT_DTYPES,
    ID_DTYPES,
    InvalidInputError,
    check_count,
    check_device,
    check_expert_map,
    check_number,
    check_tensor,
    summary,
)
from ..base.gradients import Result, forward_only, needs_grad
from . import with_torch
from .alignment import Alignment
from .compiler import has_kernels

__all__ = ["Alignment", "align", "expand", "finalize", "permute", "problem_sizes", "quantize", "transpose_scales"]

_MAX_INDICES = 2**31 - 2**16  # 32 bits, less the last block's overhang
_MAX_EXPERTS = 1 << 16
_REFUSAL = "backward through moe_dispatch.ops is not supported; run and route have one"
_WEIGHT_DTYPES = (*FLOAT_DTYPES, torch.float64)
_ROW_DTYPES = (*FLOAT_DTYPES, torch.float8_e4m3fn, torch.int8, torch.uint8, torch.int32)


def align(topk_ids: Tensor, experts: int, *, shared: int = 0, expert_map: Tensor | None = None) -> Alignment:
    """Sorts the slots of `topk_ids` [T, K] among `experts` local routed experts and the `shared` ones after them.

    A slot is skipped if its id is out of range, or `expert_map` says that its expert is held elsewhere.
    """
    _check_matrix("topk_ids", topk_ids, ID_DTYPES)
    check_count("experts", experts, 1)
    check_count("shared", shared, 0)
    if experts + shared > _MAX_EXPERTS:
        raise InvalidInputError(f"experts and shared must add up to at most {_MAX_EXPERTS}, got {experts + shared}")
    _check_indices("topk_ids", len(topk_ids) * (topk_ids.shape[1] + shared), "slots")
    if expert_map is not None:
        check_expert_map(expert_map, beside=("topk_ids", topk_ids.device))
    offsets, slot_of_row, row_of_slot = _run(with_torch.align, topk_ids, experts, shared, expert_map)
    return Alignment(offsets=offsets, slot_of_row=slot_of_row, row_of_slot=row_of_slot, shared=shared)


def problem_sizes(alignment: Alignment, outputs: int, inputs: int, *, swap: bool = False) -> Tensor:
    """Returns int32 [experts + shared, 3]: each expert's (rows, outputs, inputs). `swap` exchanges the first two."""
    _check_alignment(alignment)
    for name, size in (("outputs", outputs), ("inputs", inputs)):
        check_count(name, size, 1)
        _check_indices(name, size, "columns")
    return _run(with_torch.problem_sizes, alignment.offsets, outputs, inputs, bool(swap))


def expand(token_rows: Tensor, alignment: Alignment) -> Tensor:
    """Turns [T, width] into [slots, width] in the experts' order, copying a token's row for each of its slots."""
    _check_rows("token_rows", token_rows, _ROW_DTYPES, "token", alignment)
    return _run(with_torch.permute, token_rows, alignment, alignment.row_of_slot.shape[1])


def permute(slot_rows: Tensor, alignment: Alignment) -> Tensor:
    """Moves [slots, width] from the slots' order into the experts'."""
    _check_rows("slot_rows", slot_rows, _ROW_DTYPES, "slot", alignment)
    return _run(with_torch.permute, slot_rows, alignment, 1)


def quantize(rows: Tensor, *, group: int | None = 128) -> tuple[Tensor, Tensor]:
    """Returns e4m3 [rows, width], and fp32 scales [rows, groups]. `group` is 128 columns, or None for the whole row."""
    _check_matrix("rows", rows, FLOAT_DTYPES)
    if group not in (128, None):
        raise InvalidInputError(f"group must be 128 or None, got {summary(group)}")
    _check_indices("rows", len(rows) * -(-rows.shape[1] // 128), "groups")
    return _run(with_torch.quantize, rows, group is None, min_capability=89)


def transpose_scales(scales: Tensor, alignment: Alignment) -> Tensor:
    """Flattens fp32 [slots, groups] in the experts' order, so that each expert's stretch holds [groups, its rows].

    That is how Hopper's block-scaled GEMMs read them.
    """
    _check_rows("scales", scales, (torch.float32,), "slot", alignment)
    _check_indices("scales", scales.numel(), "values")
    return _run(with_torch.transpose_scales, scales, alignment)


def finalize(
    rows: Tensor,
    alignment: Alignment,
    topk_weights: Tensor | None,
    *,
    routed_scaling_factor: float = 1.0,
    combine: bool = True,
) -> Tensor:
    """Gathers [slots, H] from the experts' order, weights the routed slots, and sums each token's in fp32: [T, H].

    topk_weights: [T, K], or None if they have multiplied the inputs.
    combine: False returns the weighted rows unsummed, [T, K + shared, H]; skipped slots are zero.
    """
    _check_rows("rows", rows, FLOAT_DTYPES, "slot", alignment)
    _check_indices("rows", len(rows) * -(-rows.shape[1] // 1024), "runs of 1024 values")
    check_number("routed_scaling_factor", routed_scaling_factor)
    tokens, k = len(alignment.row_of_slot), alignment.row_of_slot.shape[1] - alignment.shared
    if topk_weights is None:
        topk_weights = rows.new_ones((tokens, k))
    check_tensor("topk_weights", topk_weights, _WEIGHT_DTYPES, {"T": tokens, "K": k}, ("rows", rows.device))
    return _run(with_torch.finalize, rows, topk_weights, alignment, float(routed_scaling_factor), bool(combine))


def _run(step: Callable[..., Result], *arguments: Any, min_capability: int = 80) -> Result:
    """Runs a step, or else the kernel of its name, on contiguous tensors. Backward raises, since kernels have none."""
    if _has_kernels(arguments[0], min_capability):
        from . import with_kernels  # It imports Triton.

        step = getattr(with_kernels, step.__name__)
    given = [value.detach().contiguous() if isinstance(value, Tensor) else value for value in arguments]
    return forward_only(lambda: step(*given), needs_grad(*filter(torch.is_tensor, arguments)), _REFUSAL)


def _has_kernels(tensor: Tensor, min_capability: int) -> bool:
    return tensor.numel() > 0 and has_kernels(target_of(tensor.device), min_capability)


def _check_alignment(alignment: Alignment) -> None:
    if not isinstance(alignment, Alignment):
        raise InvalidInputError(f"alignment must be what ops.align returned, got {summary(alignment)}")


def _check_matrix(name: str, matrix: Tensor, dtypes: tuple[torch.dtype, ...]) -> None:
    check_tensor(name, matrix, dtypes)
    if matrix.dim() != 2 or not matrix.shape[1]:
        raise InvalidInputError(f"{name} must be a matrix with at least one column, got {summary(matrix)}")
    _check_indices(name, matrix.shape[1], "columns")


def _check_rows(name: str, matrix: Tensor, dtypes: tuple[torch.dtype, ...], unit: str, alignment: Alignment) -> None:
    """Raises unless it has a row for each "token", or each "slot", of the alignment."""
    _check_alignment(alignment)
    _check_matrix(name, matrix, dtypes)
    if len(matrix) != (count := len(alignment.row_of_slot if unit == "token" else alignment.slot_of_row)):
        raise InvalidInputError(f"{name} must have {count} rows, one for each {unit}, got {summary(matrix)}")
    check_device(name, matrix.device, "alignment", alignment.offsets.device)


def _check_indices(name: str, count: int, things: str) -> None:
    if count > _MAX_INDICES:
        raise InvalidInputError(f"{name} has {count} {things}, but 32-bit indices allow {_MAX_INDICES}; split it")
