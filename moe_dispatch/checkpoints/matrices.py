"""One expert's projection in this library's packing, and the stack that many are copied into."""

from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from ..base.errors import InvalidInputError, UnsupportedError, dtype_name
from ..quant.elements import ELEMENTS
from ..quant.formats import Format
from ..quant.tensor import QuantizedTensor


@dataclass(frozen=True)
class Matrix:
    name: str  # for messages: the checkpoint and the module
    format: Format | None
    parts: dict[str, Tensor]  # "data", and what it has of "scales", "zero_points", "global_scales" and "bias"
    input_scale: float | None = None
    quant: str | None = None  # set where the checkpoint quantizes activations

    @property
    def shape(self) -> tuple[int, int]:
        rows, items = self.parts["data"].shape
        return rows, items * (ELEMENTS[self.format.element].per_item if self.format else 1)

    @property
    def kind(self) -> str:
        """What the matrices of a layer must have in common."""
        if self.format is None:
            return dtype_name(self.parts["data"].dtype)
        extras = {
            "zero points": "zero_points" in self.parts,
            "an input scale": self.input_scale is not None,
            f"{self.quant} activations": self.quant is not None,
        }
        stored = f"{self.format} ({dtype_name(self.parts['scales'].dtype)} scales)"
        return ", ".join([stored, *(f"with {extra}" for extra, present in extras.items() if present)])

    def piece(self, index: int, count: int, axis: int) -> "Matrix":
        """One of `count` equal runs of rows (axis 0) or columns (axis 1)."""
        if count == 1:
            return self
        block = self.format.block[axis] if self.format else None
        if self.parts["data"].shape[axis] % count or self.shape[axis] % (count * (block or 1)):
            raise UnsupportedError(f"{self.name}: {list(self.shape)} of {self.kind} can't be cut into {count} parts")
        cut = {"data", *(("scales", "zero_points") if block else ()), *(("bias",) if axis == 0 else ())}
        parts = {key: part.chunk(count, axis)[index] if key in cut else part for key, part in self.parts.items()}
        if axis == 1 and index and "bias" in parts:  # the pieces' results are summed
            parts["bias"] = torch.zeros_like(parts["bias"])
        return replace(self, parts=parts)


@dataclass
class Stack:
    """Allocated once at its full size, so that loading never holds a second copy."""

    experts: int
    sections: int  # matrices that each expert has here, one below the other
    device: torch.device
    format: Format | None = None
    parts: dict[str, Tensor] = field(default_factory=dict)
    input_scale: float | None = None
    needs_zero_points: bool = False

    def put(self, slot: int, section: int, matrix: Matrix) -> None:
        if not self.parts:
            self.format = matrix.format
            for key, part in matrix.parts.items():
                shape = (self.experts, self.sections, *part.shape)
                self.parts[key] = torch.empty(shape, dtype=part.dtype, device=self.device)
        if ("bias" in matrix.parts) != ("bias" in self.parts):
            raise InvalidInputError(f"{matrix.name}: a bias is missing, here or from the other experts")
        for key, part in matrix.parts.items():
            self.parts[key][slot, section] = part
        if matrix.input_scale is not None:
            self.input_scale = max(self.input_scale or 0.0, matrix.input_scale)
        if "zero_points" in matrix.parts:
            self.needs_zero_points |= bool(matrix.parts["zero_points"].any())

    def bias(self) -> Tensor | None:
        return self._joined("bias") if "bias" in self.parts else None

    def weight(self, dtype: torch.dtype, with_zero_points: bool) -> Tensor | QuantizedTensor:
        if self.format is None:
            return self._joined("data")
        return QuantizedTensor(
            self._joined("data"),
            self._joined("scales"),
            self.format,
            dtype=dtype,
            zero_points=self._joined("zero_points") if with_zero_points else None,
            global_scales=self.parts["global_scales"].flatten() if "global_scales" in self.parts else None,
        )

    def _joined(self, key: str) -> Tensor:
        return self.parts[key].flatten(1, 2)
