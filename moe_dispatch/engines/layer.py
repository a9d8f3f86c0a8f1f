"""Presents an engine's layer as `ExpertWeights`, through its first load and every reload."""

from dataclasses import dataclass, field
from typing import Any, cast

import torch
from torch import Tensor, nn

from ..api.run import run
from ..api.weights import ExpertWeights
from ..base.activations import Activation
from ..base.errors import UnsupportedError
from ..ops.sizes import cdiv
from ..quant.tensor import QuantizedTensor, empty_quantized
from ..runtime.arguments import check_scales
from . import QUANT_VARIABLE, VARIABLE
from .packing import Packing
from .parameters import Parameters, write

FLOATS_ARE_FREED = (
    f"the experts can't be updated in place, as {QUANT_VARIABLE} has freed their floats; start without it"
)
CANT_BE_SAVED = f"the experts can't be saved, as they are not in the engine's own layout; start without {VARIABLE}"


@dataclass(kw_only=True, eq=False)
class ServedLayer:
    """Runs the routed experts of one rank. An adapter describes them, and passes on its engine's loads and calls."""

    name: str
    packing: Packing
    experts: int  # held here; fused shared experts count as routed ones
    hidden: int  # without the padding that the engine adds for its own kernels
    intermediate: int  # likewise
    k: int
    dtype: torch.dtype
    activation: Activation
    interleaved: bool = False
    bias: str | None = None  # the suffix of its parameters
    expert_map: list[int] | None = None
    weight_on_input: bool = False
    routed_scaling_factor: float = 1.0

    weights: ExpertWeights | None = field(default=None, init=False)  # None until the first load
    is_loaded: bool = field(default=False, init=False)

    def __post_init__(self) -> None:
        self._w13, self._w2 = (Parameters(prefix, self.packing) for prefix in ("w13_", "w2_"))
        # A rank gets whole blocks, so it may have more than an even share.
        width = (self.packing.format and self.packing.format.block[1]) or 1
        self._most_intermediate = cdiv(self.intermediate, width) * width

    def device(self, module: nn.Module) -> torch.device:
        return torch.device(getattr(module, f"w2_{self.packing.suffixes[0]}").device)

    def describe(self) -> ExpertWeights:
        """Returns weights like the layer's on the meta device, for choosing a backend before any are loaded."""
        width, format = self._most_intermediate, self.packing.format
        shapes = ((width * (2 if self.activation.gated else 1), self.hidden), (self.hidden, width))
        floats = [torch.empty(self.experts, *shape, dtype=self.dtype, device="meta") for shape in shapes]
        w13, w2 = (empty_quantized(matrices, format) if format else matrices for matrices in floats)
        return self._quantized(self._with_settings(w13, w2))

    @torch.no_grad()
    def load(self, module: nn.Module) -> ExpertWeights:
        """Takes in what the engine has loaded. The first load builds the kernels, and later ones keep every address."""
        self.is_loaded = False
        loaded = self._quantized(self._take_in(module))
        if self.weights is None:
            self._source, self.weights = loaded, loaded.prepare()
        else:
            for kept, new in zip(self._source.flatten().tensors, loaded.flatten().tensors, strict=True):
                write(kept, new)
            check_scales(self._source)
            self.weights.refresh()
        if self.packing.converts:
            self._w13.free(module)
            self._w2.free(module)
        self.is_loaded = True
        return self.weights

    @torch.no_grad()
    def write_floats(self, module: nn.Module) -> None:
        """Fills temporary parameters with the converted layer that we run, so that an update may leave parts out."""
        floats = self._take_in(module)
        for target, kept in zip(floats.projections(), self._source.projections(), strict=True):
            if target and kept:
                cast(Tensor, target.weight).copy_(cast(QuantizedTensor, kept.weight).dequantize())

    @torch.no_grad()
    def restore(self) -> None:
        """Makes the parameters ready for a write to only some of them. `load` must follow."""
        if self.weights is not None and self.packing.converts:
            raise UnsupportedError(FLOATS_ARE_FREED)
        if self.packing.repack:
            self._w13.restore()
            self._w2.restore()
            self.is_loaded = False

    def run(self, hidden: Tensor, topk_weights: Tensor, topk_ids: Tensor, out: Tensor | None = None) -> Tensor:
        if self.weights is None or not self.is_loaded:
            raise UnsupportedError(f"{self.name} was called before the engine had finished loading its weights")
        topk = (topk_weights, topk_ids)
        return run(hidden, self.weights, topk, routed_scaling_factor=self.routed_scaling_factor, out=out)

    def _take_in(self, module: nn.Module) -> ExpertWeights:
        self._w13.load(module, f"{self.name}.w13")
        self._w2.load(module, f"{self.name}.w2")
        format, is_gated = self.packing.format, self.activation.gated
        allotted = self._w13.parts["data"].shape[1] // (2 if is_gated else 1)
        width = min(self._most_intermediate, allotted)
        together = [slice(2 * width if is_gated else width)]
        if self.interleaved:
            apart, bias_rows = [slice(0, 2 * width, 2), slice(1, 2 * width, 2)], together
        else:
            apart = [slice(width), slice(allotted, allotted + width)]
            bias_rows = apart if is_gated and width < allotted else together
        has_two_scales = is_gated and format and (format.has_global_scale or format.block[0] is None)
        halves = apart if has_two_scales else bias_rows
        w13 = [self._w13.matrices(rows, self.hidden, self.dtype, half) for half, rows in enumerate(halves)]
        biases = {}
        if self.bias:
            pieces = [getattr(module, f"w13_{self.bias}").data[:, rows] for rows in bias_rows]
            biases["bias13"] = torch.cat(pieces, 1) if len(pieces) > 1 else pieces[0]
            biases["bias2"] = getattr(module, f"w2_{self.bias}").data[:, : self.hidden]
        w2 = self._w2.matrices(slice(self.hidden), width, self.dtype)
        return self._with_settings(w13 if len(w13) > 1 else w13[0], w2, **biases)

    def _with_settings(self, w13: Any, w2: Any, **biases: Any) -> ExpertWeights:
        expert_map = torch.tensor(self.expert_map, dtype=torch.int32, device=w2.device) if self.expert_map else None
        settings: Any = {name: getattr(self, name) for name in ("activation", "interleaved", "weight_on_input")}
        return ExpertWeights(w13, w2, expert_map=expert_map, **settings, **biases)

    def _quantized(self, weights: ExpertWeights) -> ExpertWeights:
        return weights.quantize(self.packing.quant) if self.packing.quant else weights
