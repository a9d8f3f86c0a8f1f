"""Shows `run` to torch.compile as one op, with selection and the prepared state inside it."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from ..layer.spec import LayerSpec
from ..quant.tensor import Layout
from ..runtime import registry
from ..runtime.arguments import Options, output_shape
from ..runtime.dispatch import execute
from .weights import ExpertWeights


def rebuild_weights(layer: LayerSpec, tensors: Mapping[str, Tensor], function: Any = None) -> ExpertWeights:
    layouts = layer.layout and Layout.of_layer(*layer.layout, registry.installed().backends[layer.layout[0]].restore)
    return ExpertWeights.unflatten(layer, tensors, function, layouts)


@torch.library.custom_op("moe_dispatch::run", mutates_args=())
def run_op(
    hidden: Tensor,
    topk_weights: Tensor,
    topk_ids: Tensor,
    spec: str,
    tensors: Sequence[Tensor],
    quant: str | None,
    backend: str | None,
    routed_scaling_factor: float,
    expert_map: Tensor | None,
    weight_on_input: bool,
    combine: bool,
) -> Tensor:
    layer = LayerSpec.parse(spec)
    weights = rebuild_weights(layer, dict(zip(layer.tensors, tensors, strict=True)))
    options = Options(quant, backend, routed_scaling_factor, expert_map, weight_on_input, combine)
    return execute(hidden, weights, (topk_weights, topk_ids), options)


@run_op.register_fake
def _(hidden: Tensor, topk_weights: Tensor, topk_ids: Tensor, spec: str, tensors: object, *options: object) -> Tensor:
    combine = Options._make(options).combine
    return hidden.new_empty(output_shape(hidden, topk_ids, LayerSpec.parse(spec).shared, combine))
