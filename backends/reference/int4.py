"""Declares `torch_int4`, which runs 4-bit weights on a CPU with torch's own kernel, in that kernel's layout."""

import functools
from dataclasses import replace
from typing import cast

import torch
from torch import Tensor

from moe_dispatch import Format, QuantizedTensor
from moe_dispatch.backend import Backend, Call, Capabilities, Experts, Problem
from moe_dispatch.ops.reference import FEATURES, Rounding, pack_nibbles, run_chunks, unpack_nibbles

BLOCK_ROWS = 64  # The kernel's blocks have this many rows, or half as many.
FORMATS = {Format("int4", (1, group)): group for group in (32, 64, 128, 256)}
ANY_GROUP = Capabilities(
    architectures=("cpu",),
    dtypes=(torch.bfloat16,),
    formats=tuple(FORMATS),
    activations=("silu", "gelu", "gelu_tanh", "relu2"),
    features=FEATURES - {"zero_points", "ungated"},
    size_multiple=BLOCK_ROWS,
    own_layout=True,
    prepares_views=True,
)


class TorchInt4(Backend):
    name = "torch_int4"
    priority = 1
    capabilities = replace(
        ANY_GROUP, narrower={f: replace(ANY_GROUP, size_multiple=n) for f, n in FORMATS.items() if n > BLOCK_ROWS}
    )

    def activation_format(self, problem: Problem) -> None:
        return None

    def rearranged(self, prepared: Experts) -> tuple[tuple[Tensor, Tensor], tuple[Tensor, Tensor]]:
        gate, up, down = (cast(QuantizedTensor, side.weight) for side in prepared.projections() if side)
        return _rearrange(gate, up), _rearrange(down)

    def restore(self, matrices: QuantizedTensor) -> tuple[Tensor, Tensor]:
        data, scales = _own_rows(matrices)
        (_, rows, columns), places = matrices.shape, _places_of_rows()
        plain = torch.empty_like(data, memory_format=torch.contiguous_format)
        for target, packed in zip(plain, data, strict=True):
            blocks = unpack_nibbles(packed).view(-1, columns, len(places)).mT[:, places].reshape(rows, columns)
            target.copy_(pack_nibbles(blocks.view(torch.uint8)))
        return plain, scales.clone(memory_format=torch.contiguous_format)

    def run(self, prepared: Experts, call: Call) -> None:
        run_chunks(prepared, call, Rounding(None), _product)


def _product(x: Tensor, weight: Tensor | QuantizedTensor, expert: int) -> Tensor:
    weight = cast(QuantizedTensor, weight)
    if weight.layout is None:  # The backend was named for weights that aren't prepared.
        data, scales = _pack(unpack_nibbles(weight.data[expert])), weight.scales[expert]
    else:
        data, scales = (part[expert] for part in _own_rows(weight))
    # The kernel takes [groups, rows] pairs of a scale and an offset. Widening puts a zero after each scale.
    pairs = scales.T.bfloat16().view(torch.uint16).to(torch.int32, memory_format=torch.contiguous_format)
    pairs = pairs[..., None].view(torch.bfloat16)
    kernel = torch._weight_int4pack_mm_for_cpu  # noqa: SLF001
    return kernel(x.bfloat16().contiguous(), data, FORMATS[weight.format], pairs).float()


def _rearrange(*halves: QuantizedTensor) -> tuple[Tensor, Tensor]:
    """Returns the data and scales of these projections, one below the other."""
    data = torch.cat([half.data for half in halves], 1).contiguous()
    for matrix in data:
        matrix.copy_(_pack(unpack_nibbles(matrix)))
    return data, torch.cat([half.scales for half in halves], 1)


def _own_rows(matrices: QuantizedTensor) -> tuple[Tensor, Tensor]:
    """Returns a rearranged projection's share of its data and scales, which gate and up hold together."""
    count = matrices.shape[1]
    rows = slice(count, None) if matrices.layout and matrices.layout.projection == "up" else slice(count)
    return matrices.data[:, rows], matrices.scales[:, rows]


def _pack(codes: Tensor) -> Tensor:
    return torch._convert_weight_to_int4pack_for_cpu(codes.int().contiguous(), 1)  # noqa: SLF001


@functools.cache
def _places_of_rows() -> Tensor:
    """Returns where each row of a block lies among a column's nibbles. That depends on the CPU, so it asks torch."""
    rows, columns = torch.meshgrid(*(torch.arange(n, device="cpu") for n in (BLOCK_ROWS, 2)), indexing="ij")
    high, low, column = (unpack_nibbles(_pack(digits)).flatten() for digits in (rows // 16, rows % 16, columns))
    return (16 * high + low)[: int(column.argmax())].argsort()
