"""`run` as torch.compile sees it: one op of tensors and plain values, with selection and caches inside it."""

from collections.abc import Sequence
from contextlib import nullcontext
from typing import cast

import torch
from torch import Tensor

from ..backend.derived import not_kept
from ..base.activations import Activation
from ..base.gradients import forward_only, needs_grad, refuse_backward_of
from ..quant.formats import Format
from ..quant.tensor import Layout, Matrices, QuantizedTensor
from ..runtime.dispatch import Options, execute, output_shape
from ..runtime.memo import memo_of
from .weights import ExpertWeights


def run(hidden: Tensor, weights: ExpertWeights, topk_weights: Tensor, topk_ids: Tensor, options: Options) -> Tensor:
    activation, format, matrices = weights.activation, weights.format, weights.matrices()
    if not isinstance(activation, Activation):  # a callable is no plain value, so the graph breaks here
        uncompiled = torch.compiler.disable(_run_uncompiled)
        return cast(Tensor, uncompiled(hidden, weights, topk_weights, topk_ids, options))
    # The compiler reuses its own buffers without counting the writes, so nothing derived from one may be kept.
    lasting = not weights._made_in_graph or all(isinstance(m, torch.nn.Parameter) for m in weights.tensors())
    result: Tensor = _run_op(
        hidden,
        topk_weights,
        topk_ids,
        [m if isinstance(m, Tensor) else m.data for m in matrices],
        [m.scales for m in matrices if isinstance(m, QuantizedTensor)],
        [m.zero_points if isinstance(m, QuantizedTensor) else None for m in matrices],
        [m.global_scales if isinstance(m, QuantizedTensor) else None for m in matrices],
        format.scale if format else "",
        format.element if format else None,
        (format.block[0] if format else None),
        (format.block[1] if format else None),
        weights.bias13,
        weights.bias2,
        weights.interleaved,
        weights.shared,
        list(weights.input_scales or ()),
        lasting,
        weights.layout_owner(),
        weights.w2.shape[2],
        activation.name,
        bool(activation.gated),
        activation.alpha,
        activation.limit,
        activation.clamp_after,
        activation.up_offset,
        activation.gate_cap,
        activation.up_cap,
        weights._quant if options.quant is None and format else options.quant,
        options.backend if options.backend is None or isinstance(options.backend, str) else ",".join(options.backend),
        options.routed_scaling_factor,
        options.expert_map,
        options.weight_on_input,
        options.combine,
    )
    return result


def _run_uncompiled(
    hidden: Tensor, weights: ExpertWeights, topk_weights: Tensor, topk_ids: Tensor, options: Options
) -> Tensor:
    tracked = needs_grad(hidden, topk_weights, *weights.tensors())
    return forward_only(lambda: execute(hidden, weights, memo_of(weights), topk_weights, topk_ids, options), tracked)


@torch.library.custom_op("moe_dispatch::run", mutates_args=())
def _run_op(
    hidden: Tensor,
    topk_weights: Tensor,
    topk_ids: Tensor,
    data: Sequence[Tensor],
    scales: Sequence[Tensor],
    zero_points: Sequence[Tensor | None],
    global_scales: Sequence[Tensor | None],
    scale_kind: str,
    element: str | None,
    block_rows: int | None,
    block_columns: int | None,
    bias13: Tensor | None,
    bias2: Tensor | None,
    interleaved: bool,
    shared: int,
    input_scales: Sequence[Tensor],
    lasting: bool,
    layout_owner: str | None,
    intermediate: int,
    activation: str,
    gated: bool,
    alpha: float,
    limit: float | None,
    clamp_after: bool,
    up_offset: float,
    gate_cap: float | None,
    up_cap: float | None,
    quant: str | None,
    backend: str | None,
    routed_scaling_factor: float,
    expert_map: Tensor | None,
    weight_on_input: bool,
    combine: bool,
) -> Tensor:
    matrices: Sequence[Matrices] = data
    if element is not None:
        format = Format(element, (block_rows, block_columns), scale_kind)
        layouts = Layout.of_layer(layout_owner, hidden.shape[-1], intermediate) if layout_owner else [None] * len(data)
        matrices = [
            QuantizedTensor(values, grid, format, zero_points=zeros, global_scales=whole, layout=layout)
            for values, grid, zeros, whole, layout in zip(
                data, scales, zero_points, global_scales, layouts, strict=True
            )
        ]
    weights = ExpertWeights(
        (matrices[0], matrices[1]) if len(matrices) == 3 else matrices[0],
        matrices[-1],
        activation=Activation(
            activation,
            gated=gated,
            alpha=alpha,
            limit=limit,
            clamp_after=clamp_after,
            up_offset=up_offset,
            gate_cap=gate_cap,
            up_cap=up_cap,
        ),
        bias13=bias13,
        bias2=bias2,
        interleaved=interleaved,
        shared=shared,
        input_scales=(input_scales[0], input_scales[1]) if input_scales else None,
    )
    options = Options(quant, backend, routed_scaling_factor, expert_map, weight_on_input, combine)
    with nullcontext() if lasting else not_kept():
        return execute(hidden, weights, memo_of(weights), topk_weights, topk_ids, options)


@_run_op.register_fake
def _(hidden: Tensor, topk_weights: Tensor, topk_ids: Tensor, *others: object) -> Tensor:
    shared, combine = cast(int, others[11]), cast(bool, others[-1])
    return hidden.new_empty(output_shape(hidden, topk_ids, shared, combine))


refuse_backward_of(_run_op)
