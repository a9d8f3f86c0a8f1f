"""Holds the experts of one layer, as data."""

import copy
import functools
import operator
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self, TypeVar, cast

import torch
from torch import Tensor

from ..base.activations import Activation
from ..base.devices import find_device
from ..base.errors import InvalidInputError, check_dtype, dtype_name
from ..quant.formats import Format
from ..quant.schemes import Scheme, find_scheme
from ..quant.tensor import PARTS, Layout, Matrices, QuantizedTensor, format_of, layout_of, take_rows
from .checks import check_experts
from .spec import SETTINGS, LayerSpec

Weights = TypeVar("Weights", bound="Experts")
MATRICES = ("w13", "gate", "up", "w2")  # the names of their tensors begin with these


@dataclass(frozen=True, kw_only=True, eq=False)
class Projection:
    """Holds one linear map of every expert, as a view of the caller's weights."""

    weight: Matrices  # [experts, outputs, inputs]
    bias: Tensor | None  # [experts, outputs]
    input_scale: Tensor | None = None  # for a problem with the feature "static_scales"


class Flat(NamedTuple):
    spec: str
    tensors: tuple[Tensor, ...]  # in the order of the spec's names


class Experts:
    """Holds a layer's tensors and settings. `ExpertWeights` adds the methods that need a backend."""

    __slots__ = ("__dict__", "__weakref__", "_flat")  # so that `vars` gives the layer, and not the cached `_flat`
    _flat: tuple[tuple[Any, ...], Flat] | None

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
        weight_on_input: bool = False,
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
        self.weight_on_input = bool(weight_on_input)
        self.quant: str | None = None  # the name that `quantize` was given
        self.prepared = False  # whether `prepare` returned these weights
        self._flat = None
        if torch.compiler.is_compiling():
            check_experts(self)
        else:
            self.flatten()

    def __getstate__(self) -> dict[str, Any]:
        return vars(self)

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._flat = None

    def __copy__(self) -> Self:  # several times as fast as the default, which calls would wait for
        twin = object.__new__(type(self))
        Experts.__setstate__(twin, vars(self))
        return twin

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.sizes()}, {self.format or self.dtype}, {self.device})"

    # What it holds

    @property
    def device(self) -> torch.device:
        return self.w2.device

    @property
    def dtype(self) -> torch.dtype:
        """Returns the float type that the weights have or, if quantized, stand for."""
        return self.w2.dtype

    @property
    def format(self) -> Format | None:
        """Returns the format of quantized weights, or None for floats."""
        return format_of(self.w2)

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in set(self.tensors()))

    def sizes(self) -> str:
        held, hidden, intermediate = self.w2.shape
        return f"E={held - self.shared}, shared={self.shared}, H={hidden}, I={intermediate}"

    def matrices(self) -> list[Matrices]:
        return [*self.w13, self.w2] if isinstance(self.w13, tuple) else [self.w13, self.w2]

    def tensors(self) -> list[Tensor]:
        """Returns the tensors that the experts compute with."""
        return [tensor for name, tensor in self.named_tensors().items() if name != "expert_map"]

    def layout_owner(self) -> str | None:
        """Returns the backend whose own layout the matrices are in, if any."""
        layout = layout_of(self.w2)
        return None if layout is None else layout.backend

    def scheme(self, quant: str | None) -> Scheme | None:
        """Returns the scheme by which `run` takes these weights and this `quant`."""
        name = self.quant if quant is None and self.format else quant
        return find_scheme(name, self.format, self.has_zero_points(), self.input_scales is not None)

    def has_zero_points(self) -> bool:
        return any(isinstance(m, QuantizedTensor) and m.zero_points is not None for m in self.matrices())

    # Gate, up and down

    def projections(self) -> tuple[Projection | None, Projection, Projection]:
        """Returns the gate (None if ungated), up and down projections, however w13 is laid out."""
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
        """Applies the activation, whatever its kind, to the fp32 results of the gate and up projections."""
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

    def is_gated(self) -> bool:
        if isinstance(self.activation, Activation):
            return bool(self.activation.gated)
        return isinstance(self.w13, tuple) or self.w13.shape[1] != self.w2.shape[2]

    def w13_rows(self) -> int:
        return self.w2.shape[2] * (2 if self.is_gated() else 1)

    def halves(self) -> tuple[slice, slice]:
        """Returns the rows of gate and of up in a gated w13."""
        width = self.w2.shape[2]
        return (slice(0, None, 2), slice(1, None, 2)) if self.interleaved else (slice(width), slice(width, None))

    def mixes_halves(self, format: Format | None) -> bool:
        """Tells whether a scale block of `format` would hold rows of both gate and up."""
        if format is None or isinstance(self.w13, tuple) or not self.is_gated():
            return False
        _, hidden, intermediate = self.w2.shape
        height, _ = format.block_of(2 * intermediate, hidden)
        return height > 1 and (self.interleaved or intermediate % height != 0)

    def floats_for(self, format: Format) -> list[Tensor]:
        """Returns the float matrices to convert. No scale may span gate and up, whose sizes can differ a lot."""
        *w13, w2 = cast(list[Tensor], self.matrices())
        if len(w13) == 1 and (self.mixes_halves(format) or (self.is_gated() and format.has_global_scale)):
            w13 = [w13[0][:, rows] for rows in self.halves()]
        return [*w13, w2]

    # To named tensors and a spec, and back

    def named_tensors(self) -> dict[str, Tensor]:
        """Returns every tensor, by the name that it is saved under."""
        named: dict[str, Tensor | None] = {}
        for name, matrices in zip(_matrix_names(isinstance(self.w13, tuple)), self.matrices(), strict=True):
            parts = {"data": matrices} if isinstance(matrices, Tensor) else matrices.parts()
            named.update({_part_name(name, part): tensor for part, tensor in parts.items()})
        scale13, scale2 = self.input_scales or (None, None)
        named.update(bias13=self.bias13, bias2=self.bias2, input_scale13=scale13, input_scale2=scale2)
        named.update(expert_map=self.expert_map)
        return {name: tensor for name, tensor in named.items() if tensor is not None}

    def spec(self) -> LayerSpec:
        return self._spec(tuple(self.named_tensors()))

    def flatten(self) -> Flat:
        """Returns the spec and the tensors. It checks them first, and again after an attribute is assigned to."""
        if torch.compiler.is_compiling():
            return Flat(str(self.spec()), tuple(self.named_tensors().values()))
        if self._flat is None or not all(map(operator.is_, vars(self).values(), self._flat[0])):
            check_experts(self)
            named = self.named_tensors()
            self._flat = tuple(vars(self).values()), Flat(_as_text(self._spec(tuple(named))), tuple(named.values()))
        return self._flat[1]

    def _spec(self, names: tuple[str, ...]) -> LayerSpec:
        owner = self.layout_owner()
        return LayerSpec(
            tensors=names,
            dtype=cast(Any, dtype_name(self.dtype)),
            format=self.format,
            activation=self.activation if isinstance(self.activation, Activation) else None,
            layout=None if owner is None else (owner, self.w2.shape[1], self.w2.shape[2]),
            **{name: getattr(self, name) for name in SETTINGS},
        )

    @classmethod
    def unflatten(
        cls,
        spec: LayerSpec,
        tensors: Mapping[str, Tensor],
        function: Callable[[Tensor], Tensor] | None = None,
        layouts: Sequence[Layout | None] | None = None,
    ) -> Self:
        """Undoes `spec` and `named_tensors`. `function` is the activation, if the spec has none. It checks little."""

        def read_matrices(name: str, layout: Layout | None) -> Matrices:
            if spec.format is None:
                return tensors[name]
            parts: dict[str, Any] = {part: tensors.get(_part_name(name, part)) for part in PARTS}
            return QuantizedTensor(**parts, format=spec.format, dtype=getattr(torch, spec.dtype), layout=layout)

        *w13, w2 = map(read_matrices, _matrix_names("gate" in tensors), layouts or [None] * 3)
        attributes = {
            "w13": tuple(w13) if len(w13) == 2 else w13[0],
            "w2": w2,
            "activation": spec.activation or function,
            "input_scales": (tensors["input_scale13"], tensors["input_scale2"]) if "input_scale13" in tensors else None,
            **{name: tensors.get(name) for name in ("bias13", "bias2", "expert_map")},
            **{name: getattr(spec, name) for name in SETTINGS},
        }
        experts = object.__new__(cls)
        for name, value in (attributes | {"_flat": None}).items():  # Unlike `vars`, torch.compile can trace this.
            setattr(experts, name, value)
        return experts

    # The same layer, of other tensors

    def map_tensors(self, change: Callable[[str, Tensor], Tensor], dtype: torch.dtype | None = None) -> Self:
        """Returns the layer of `change(name, tensor)`. Quantized matrices then stand for `dtype`, if it is given."""
        spec = replace(self.spec(), dtype=cast(Any, dtype_name(dtype or self.dtype)))
        tensors = {name: change(name, tensor) for name, tensor in self.named_tensors().items()}
        function = None if isinstance(self.activation, Activation) else self.activation
        return self.unflatten(spec, tensors, function, [layout_of(matrices) for matrices in self.matrices()])

    def with_matrices(self, matrices: Sequence[Matrices]) -> Self:
        """Returns the layer with these for w13, or for gate and up, and for w2."""
        result = copy.copy(self)
        result.w13, result.w2 = (matrices[0], matrices[1]) if len(matrices) == 3 else matrices[0], matrices[-1]
        result.quant = self.quant if result.format == self.format else None
        return result

    def with_own_matrices(self, matrices: Sequence[Matrices]) -> Self:
        """Returns a layer that owns its memory: these new matrices, and copies of all the other tensors."""
        result = self.with_matrices(matrices).map_tensors(
            lambda name, tensor: tensor if name.startswith(MATRICES) else tensor.detach().clone()
        )
        result.prepared = False
        return result.take_ownership()

    def take_ownership(self) -> Self:
        """Notes that nobody else holds the packed tensors, so `prepare` may pad their scales in place."""
        for matrices in self.matrices():
            if isinstance(matrices, QuantizedTensor):
                matrices.take_ownership()
        return self

    def restored(self) -> Self:
        """Returns the layer in the plain layout, which takes a copy if a backend has rearranged it."""
        if self.layout_owner() is None:
            return self
        return self.with_matrices([cast(QuantizedTensor, matrices).restored() for matrices in self.matrices()])

    def to(self, device: torch.device | str | int) -> Self:
        """Returns the layer on that device."""
        device = find_device(device, "call dequantize() to change the dtype")
        if device == self.device:
            return copy.copy(self)
        return self.restored().map_tensors(lambda _, tensor: tensor.to(device=device)).take_ownership()

    def dequantize(self, dtype: torch.dtype | None = None) -> Self:
        """Returns float weights with w13 in one tensor, by default in the dtype that they were quantized from."""
        dtype = dtype or self.dtype
        check_dtype("dtype", dtype)
        *parts, w2 = (m.to(dtype) if isinstance(m, Tensor) else m.dequantize(dtype) for m in self.matrices())
        w13 = torch.stack(parts, 2 if self.interleaved else 1).flatten(1, 2) if len(parts) == 2 else parts[0]
        if self.format is None:
            return self.with_matrices([w13, w2])
        result = self.with_own_matrices([w13, w2])
        result.input_scales = None  # they are in the format's units, and another would misread them
        return result


_as_text = functools.lru_cache(maxsize=1024)(LayerSpec.__str__)


def _matrix_names(is_pair: bool) -> tuple[str, ...]:
    return ("gate", "up", "w2") if is_pair else ("w13", "w2")


def _part_name(matrices: str, part: str) -> str:
    return matrices if part == "data" else f"{matrices}_{part}"
