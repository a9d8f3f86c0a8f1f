"""Holds one expert's projection in this library's packing, and the stack that many are copied into."""

from dataclasses import dataclass, replace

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
        return rows, ELEMENTS[self.format.element].columns_of(items) if self.format else items

    @property
    def kind(self) -> str:
        """Describes what the matrices of a layer must have in common."""
        if self.format is None:
            return dtype_name(self.parts["data"].dtype)
        stored = f"{self.format} ({dtype_name(self.parts['scales'].dtype)} scales)"
        return stored + ", with zero points" * ("zero_points" in self.parts)

    def decode(self) -> Tensor:
        """Returns the weight in fp32, or as it is if it is stored as floats."""
        if self.format is None:
            return self.parts["data"]
        values = self.format.decode(self.parts["data"], self.parts["scales"], self.parts.get("zero_points"))
        return values.mul_(self.parts["global_scales"]) if "global_scales" in self.parts else values

    def split(self, count: int, axis: int) -> list["Matrix"]:
        """Returns `count` equal runs of rows (axis 0) or columns (axis 1). They are views wherever they can be."""
        if count == 1:
            return [self]
        block = self.format.block[axis] if self.format else None
        if self.parts["data"].shape[axis] % count or self.shape[axis] % (count * (block or 1)):
            raise UnsupportedError(f"{self.name}: {list(self.shape)} of {self.kind} can't be cut into {count} parts")
        cut = {"data", *(("scales", "zero_points") if block else ()), *(("bias",) if axis == 0 else ())}
        runs = {key: part.chunk(count, axis) if key in cut else [part] * count for key, part in self.parts.items()}
        if axis == 1 and self.format and len(planes := ELEMENTS[self.format.element].split(self.parts["data"])) > 1:
            runs["data"] = [torch.cat(run, 1) for run in zip(*(plane.chunk(count, 1) for plane in planes), strict=True)]
        if axis == 1 and "bias" in runs:  # The pieces' results are summed, so only one has the bias.
            runs["bias"] = [self.parts["bias"], *[torch.zeros_like(self.parts["bias"])] * (count - 1)]
        return [replace(self, parts={key: run[index] for key, run in runs.items()}) for index in range(count)]


class Stack:
    """Collects the experts' matrices. It is allocated once, so that loading never holds a second copy."""

    def __init__(self, experts: int, roles: tuple[str, ...], device: torch.device) -> None:
        self.roles, self.device = roles, device  # Each expert has a matrix for each role, one below the other.
        self.parts: dict[str, Tensor] = {}
        self.input_scales = torch.zeros(experts, len(roles), dtype=torch.float32, device="cpu")
        self.needs_zero_points = False
        self.quants: set[str | None] = set()

    def put(self, local_expert: int, role: str, matrix: Matrix) -> None:
        if not self.parts:
            self.format = matrix.format
            for key, part in matrix.parts.items():
                self.parts[key] = part.new_empty(*self.input_scales.shape, *part.shape, device=self.device)
        if ("bias" in matrix.parts) != ("bias" in self.parts):
            raise InvalidInputError(f"{matrix.name}: a bias is missing, here or from the other experts")
        place = local_expert, self.roles.index(role)
        for key, part in matrix.parts.items():
            self.parts[key][place] = part
        self.input_scales[place] = matrix.input_scale or 0.0
        self.quants.add(matrix.quant)
        if "zero_points" in matrix.parts and matrix.parts["zero_points"].any():
            if matrix.format and matrix.format.element != "int4":
                raise UnsupportedError(f"{matrix.name} is {matrix.kind}; only int4 experts can have those")
            self.needs_zero_points = True

    def weight(self, dtype: torch.dtype, with_zero_points: bool) -> Tensor | QuantizedTensor:
        if self.format is None:
            return self.joined("data")
        return QuantizedTensor(
            self.joined("data"),
            self.joined("scales"),
            self.format,
            dtype=dtype,
            zero_points=self.joined("zero_points") if with_zero_points else None,
            global_scales=self.parts["global_scales"].flatten() if "global_scales" in self.parts else None,
        )

    def joined(self, key: str) -> Tensor:
        return self.parts[key].flatten(1, 2)
