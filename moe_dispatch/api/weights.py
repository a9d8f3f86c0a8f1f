"""The experts of one layer."""

import copy
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, cast

import torch
from torch import Tensor

from ..backend.derived import derived, not_kept, refresh
from ..base.activations import Activation
from ..base.devices import find_device
from ..base.errors import InvalidInputError, check_dtype
from ..layer.checks import check_weights
from ..layer.sharding import shard
from ..quant.formats import Format
from ..quant.schemes import SCHEMES, Scheme, find_scheme
from ..quant.tensor import Layout, Matrices, QuantizedTensor, format_of, layout_of, quantize, take_rows
from ..runtime.memo import Memo

if TYPE_CHECKING:
    from ..backend.capabilities import Backend
    from .router import Router


@dataclass(frozen=True, kw_only=True, eq=False)
class Projection:
    """One linear map of every expert: a view of the caller's weights."""

    weight: Matrices  # [experts, outputs, inputs]
    bias: Tensor | None  # [experts, outputs]
    input_scale: Tensor | None = None  # one value, for a problem with the feature "static_scales"


class ExpertWeights:
    """The experts of one layer. It holds the tensors that it is given, and copies none.

    w13: [E, 2I, H] with the gate rows first, a pair (gate, up), or [E, I, H] if the activation is ungated.
    w2: [E, H, I].
    activation: a name, an `Activation`, or a function of the first projection's output.
    bias13, bias2: [E, rows of w13] and [E, H].
    interleaved: gate and up rows alternate, in w13 and bias13.
    shared: the last `shared` experts run for every token, at weight 1.
    input_scales: static scales for the inputs of w13 and w2, one value each, where the quant can use them.
    expert_map: what `run` takes by default, for weights that hold only some of a layer's experts.
    """

    # Defaults, which also serve weights that were pickled without them.
    input_scales: tuple[Tensor, Tensor] | None = None
    expert_map: Tensor | None = None
    router: "Router | None" = None  # set by `load`
    _quant: str | None = None  # the name that `quantize` was given

    def __init__(
        self,
        w13: Matrices | tuple[Matrices, Matrices],
        w2: Matrices,
        *,
        activation: str | Activation | Callable[[Tensor], Tensor] = "silu",
        bias13: Tensor | None = None,
        bias2: Tensor | None = None,
        interleaved: bool = False,
        shared: int = 0,
        input_scales: tuple[Tensor, Tensor] | None = None,
        expert_map: Tensor | None = None,
    ) -> None:
        if not isinstance(activation, Activation) and not callable(activation):
            activation = Activation(activation)
        self.w13 = tuple(w13) if isinstance(w13, list) else w13
        self.w2 = w2
        self.activation = activation
        self.bias13 = bias13
        self.bias2 = bias2
        self.interleaved = bool(interleaved)
        self.shared = shared
        self.input_scales = tuple(input_scales) if isinstance(input_scales, list) else input_scales
        self.expert_map = expert_map
        self._memo: Memo | None = None
        self._made_in_graph = torch.compiler.is_compiling()
        check_weights(self)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_memo": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _memo=None)

    def __copy__(self) -> "ExpertWeights":  # several times faster than the default, which calls may wait for
        twin = object.__new__(type(self))
        twin.__setstate__(vars(self))
        return twin

    def __repr__(self) -> str:
        experts, hidden, intermediate = self.w2.shape
        sizes = f"E={experts - self.shared}, shared={self.shared}, H={hidden}, I={intermediate}"
        return f"ExpertWeights({sizes}, {self.format or self.dtype}, {self.device})"

    @property
    def device(self) -> torch.device:
        return self.w2.device

    @property
    def dtype(self) -> torch.dtype:
        """The float type that the weights have or, if quantized, stand for."""
        return self.w2.dtype

    @property
    def format(self) -> Format | None:
        """None for float weights."""
        return format_of(self.w2)

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in set(self.tensors()))

    def quantize(self, name: str, *, calibration: Any = None) -> "ExpertWeights":
        """A quantized copy, which `run` takes as `quant=name`. Weights already of that kind are not copied.

        calibration: a sample `(hidden, topk)`, whose largest activations give the `input_scales`.
        """
        scheme = None if name is None else self.scheme(name)
        if scheme is None:
            raise InvalidInputError('quantize needs the name of a format, such as "fp8", got None')
        if calibration is None and self.format and self.scheme(None) == scheme:
            return self
        scales = self.input_scales
        if calibration is not None:
            if scheme.static is None:
                able = ", ".join(other.name for other in SCHEMES.values() if other.static)
                raise InvalidInputError(f"calibration must be None for {name}; only {able} use static scales")
            from .calibration import input_scales  # it imports this module

            scales = input_scales(self, calibration, scheme.static)
        with not_kept():
            result = copy.copy(self) if self.format else self._quantized(scheme.weights)
        result._quant, result.input_scales = scheme.name, scales
        return result if self.format else result.with_matrices(result.matrices(), unshared=True)

    def dequantize(self, dtype: torch.dtype | None = None) -> "ExpertWeights":
        """Float weights with w13 in one tensor, by default in the dtype that they were quantized from."""
        dtype = dtype or self.dtype
        check_dtype("dtype", dtype)
        *parts, w2 = (m.to(dtype) if isinstance(m, Tensor) else m.dequantize(dtype) for m in self.matrices())
        w13 = torch.stack(parts, 2 if self.interleaved else 1).flatten(1, 2) if len(parts) == 2 else parts[0]
        result = self.with_matrices([w13, w2], unshared=self.format is not None)
        if self.format:  # they are in that format's units, and another would misread them
            result.input_scales = None
        return result

    def to(self, device: torch.device | str | int) -> "ExpertWeights":
        device = find_device(device, "call dequantize() to change the dtype")
        return self.with_matrices([matrices.to(device) for matrices in self.matrices()])

    def shard(self, rank: int, ranks: int, *, by: str = "experts") -> "ExpertWeights":
        """A copy of one rank's part. Given the same tokens and `topk`, the ranks' results sum to the layer's.

        by: "experts" gives each rank some of the experts, and "intermediate" a slice of every expert along I.
        """
        return shard(self, rank, ranks, by)

    def prepare(self, backend: str | Sequence[str] | None = None) -> "ExpertWeights":
        """Checks the weights and builds their kernels now, so that `run` need not."""
        from .run import prepare  # it imports this module

        return prepare(copy.copy(self), backend)

    def refresh(self) -> "ExpertWeights":
        """Drops all that was derived from these tensors. Call it after a write that torch does not count."""
        refresh(self.tensors())
        return self

    def projections(self) -> tuple[Projection | None, Projection, Projection]:
        """The gate (None if ungated), up and down projections, however w13 is laid out."""
        scale13, scale2 = self.input_scales or (None, None)
        down = Projection(weight=self.w2, bias=self.bias2, input_scale=scale2)
        if not self.is_gated():
            return None, Projection(weight=self.matrices()[0], bias=self.bias13, input_scale=scale13), down
        gate, up = (
            Projection(
                weight=self.w13[half] if isinstance(self.w13, tuple) else take_rows(self.w13, rows),
                bias=None if self.bias13 is None else self.bias13[:, rows],
                input_scale=scale13,
            )
            for half, rows in enumerate(self.halves())
        )
        return gate, up, down

    def activate(self, gate: Tensor | None, up: Tensor) -> Tensor:
        """The activation, whatever its kind, of the fp32 results of the gate and up projections."""
        if isinstance(self.activation, Activation):
            return self.activation.apply(gate, up)
        joined = up if gate is None else torch.stack([gate, up], 2 if self.interleaved else 1).flatten(1)
        result = self.activation(joined)
        shape = list(result.shape) if isinstance(result, Tensor) else type(result).__name__
        if shape == list(up.shape):
            return result.float()
        if shape == list(joined.shape):  # an elementwise function, which stands where silu would
            return (result[:, ::2] if self.interleaved else result[:, : up.shape[1]]).float() * up
        raise InvalidInputError(f"activation must turn {list(joined.shape)} into {list(up.shape)}, but gave {shape}")

    def _prepared_for(self, backend: "Backend", format: Format | None) -> Any:
        """The backend's view of these weights in `format`."""
        # A backend may keep what it is given. Were that `self`, only the cycle collector could free the weights.
        given = self._quantized(format) if format and not self.format else copy.copy(self)
        # The reference reads by `decode`, which undoes a layout one expert at a time.
        readable = self.layout_owner() in (None, backend.name) or backend.name == "torch"
        return backend.prepare(given if readable else given.restored())

    def layout_owner(self) -> str | None:
        """The backend whose own layout these weights are in."""
        layout = layout_of(self.w2)
        return None if layout is None else layout.backend

    def _rearranged(self, backend: "Backend", prepared: Any) -> "ExpertWeights":
        """Weights that hold their data and scales only as this backend has prepared them."""
        first, second = backend.rearranged(prepared)
        plain = (cast(QuantizedTensor, cast(Projection, projection).weight) for projection in self.projections())
        layouts = Layout.of_layer(backend.name, *self.w2.shape[1:])
        parts = zip(plain, (first, first, second), layouts, strict=True)
        return self.with_matrices(
            [replace(m, data=data, scales=scales, layout=layout) for m, (data, scales), layout in parts]
        )

    def restored(self) -> "ExpertWeights":
        """Rearranged weights in the plain layout, which is kept for as long as they are."""

        def restore(m: QuantizedTensor) -> QuantizedTensor:
            data = derived(m.data, m.layout, lambda: m.restored().data)
            return replace(m, data=data, scales=derived(m.scales, m.layout, lambda: m.restored().scales), layout=None)

        return self.with_matrices([restore(m) for m in cast(list[QuantizedTensor], self.matrices())])

    def scheme(self, quant: str | None) -> Scheme | None:
        name = self._quant if quant is None and self.format else quant
        return find_scheme(name, self.format, self.has_zero_points(), self.input_scales is not None)

    def has_zero_points(self) -> bool:
        return any(isinstance(m, QuantizedTensor) and m.zero_points is not None for m in self.matrices())

    def _quantized(self, format: Format) -> "ExpertWeights":
        def convert(source: Tensor, rows: slice = slice(None)) -> QuantizedTensor:
            tag = (format, rows.indices(source.shape[1]))
            return derived(source, tag, lambda: quantize(source[:, rows], format))

        *w13, w2 = cast(list[Tensor], self.matrices())
        if len(w13) == 1 and self._splits_for(format):
            parts = [convert(w13[0], rows) for rows in self.halves()]
        else:
            parts = [convert(part) for part in w13]
        return self.with_matrices([*parts, convert(w2)])

    def _splits_for(self, format: Format) -> bool:
        """Whether a scale would span gate and up, whose magnitudes can differ a lot."""
        return self._has_blocks_across_halves(format) or (self.is_gated() and format.has_global_scale)

    def _has_blocks_across_halves(self, format: Format) -> bool:
        _, hidden, intermediate = self.w2.shape
        height, _ = format.block_of(2 * intermediate, hidden)
        return self.is_gated() and height > 1 and (self.interleaved or intermediate % height != 0)

    def with_matrices(self, matrices: Sequence[Matrices], *, unshared: bool = False) -> "ExpertWeights":
        """The other tensors follow these to their device.

        unshared: they are copied, so that a state that is loaded into the result does not reach these weights.
        """
        device, scales = matrices[0].device, self.input_scales

        def follow(tensor: Tensor) -> Tensor:
            return tensor.detach().to(device, copy=True) if unshared else tensor.to(device)

        optional = (self.bias13, self.bias2, self.expert_map)
        bias13, bias2, expert_map = (None if tensor is None else follow(tensor) for tensor in optional)
        result = ExpertWeights(
            (matrices[0], matrices[1]) if len(matrices) == 3 else matrices[0],
            matrices[-1],
            activation=self.activation,
            bias13=bias13,
            bias2=bias2,
            interleaved=self.interleaved,
            shared=self.shared,
            input_scales=None if scales is None else (follow(scales[0]), follow(scales[1])),
            expert_map=expert_map,
        )
        result.router = None if self.router is None else self.router._changed(follow)
        result._quant = self._quant if result.format == self.format else None
        return result

    def matrices(self) -> list[Matrices]:
        return [*self.w13, self.w2] if isinstance(self.w13, tuple) else [self.w13, self.w2]

    def tensors(self) -> list[Tensor]:
        tensors = [bias for bias in (self.bias13, self.bias2) if bias is not None]
        tensors += self.input_scales or ()
        for matrices in self.matrices():
            tensors += [matrices] if isinstance(matrices, Tensor) else list(matrices.parts().values())
        return tensors

    def halves(self) -> tuple[slice, slice]:
        width = self.w2.shape[2]
        return (slice(0, None, 2), slice(1, None, 2)) if self.interleaved else (slice(width), slice(width, None))

    def is_gated(self) -> bool:
        if isinstance(self.activation, Activation):
            return bool(self.activation.gated)
        return isinstance(self.w13, tuple) or self.w13.shape[1] != self.w2.shape[2]
