"""Copies the chosen experts of a layer into stacks, one matrix at a time."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch

from ..base.errors import InvalidInputError, UnsupportedError
from .layouts import Layout
from .matrices import Matrix, Stack
from .quantization import Quantization

RELEASES_PER_PROJECTION = 8  # bounds the mapped pages; each costs one more parse of the files' headers


@dataclass(frozen=True)
class Stacks:
    first: list[Stack]  # w13, or the pair (gate, up)
    down: Stack
    shared: int
    quant: str | None


@dataclass(frozen=True)
class ExpertReader:
    layout: Layout
    quantization: Quantization
    roles: tuple[str, ...]  # the sections of w13: gate and up, up alone, or gate_up if their rows alternate

    def read(self, experts: list[int], with_shared: bool, device: torch.device) -> Stacks:
        sample = self._routed(experts[0], "down")
        (hidden, intermediate), kind, format, quant = sample.shape, sample.kind, sample.format, sample.quant
        like = f"{sample.name.rpartition(' ')[2]} is {kind}"
        del sample  # it keeps its file mapped
        shared = self._count_shared(intermediate) if with_shared else 0
        slots = len(experts) + shared

        height = format.block[0] if format else 1
        shares_grid = height is not None and intermediate % height == 0 and not (format and format.has_global_scale)
        if shares_grid:
            first = [Stack(slots, len(self.roles), device)]
            places = [(first[0], section) for section in range(len(self.roles))]
        else:
            first = [Stack(slots, 1, device) for _ in self.roles]
            places = [(stack, 0) for stack in first]
        down = Stack(slots, 1, device)

        shapes = {"down": (hidden, intermediate), "gate_up": (2 * intermediate, hidden)}
        for role, (stack, section) in zip((*self.roles, "down"), (*places, (down, 0)), strict=True):
            shape = shapes.get(role, (intermediate, hidden))
            for slot, matrix in enumerate(self._matrices(role, experts, shared)):
                if matrix.kind != kind:
                    raise UnsupportedError(f"{matrix.name} is {matrix.kind}, but {like}; a layer runs in one format")
                if matrix.shape != shape:
                    raise InvalidInputError(
                        f"{matrix.name} must be {list(shape)} for H={hidden} and I={intermediate}, "
                        f"which the first down projection has, got {list(matrix.shape)}"
                    )
                stack.put(slot, section, matrix)
                del matrix
                if slot % -(-slots // RELEASES_PER_PROJECTION) == 0:
                    self.layout.files.release()
        return Stacks(first, down, shared, quant)

    def _matrices(self, role: str, experts: list[int], shared: int) -> Iterator[Matrix]:
        for expert in experts:
            yield self._routed(expert, role)
        for index in range(shared):  # one wide expert is the sum of its slices along I
            yield self.quantization.read(self.layout.shared(role)).piece(index, shared, axis=int(role == "down"))

    def _routed(self, expert: int, role: str) -> Matrix:
        if role in ("gate", "up") and self.layout.has("gate_up"):
            return self.quantization.read(self.layout.routed(expert, "gate_up")).piece(int(role == "up"), 2, axis=0)
        return self.quantization.read(self.layout.routed(expert, role))

    def _count_shared(self, intermediate: int) -> int:
        down = self.quantization.read(self.layout.shared("down"))
        count, rest = divmod(down.shape[1], intermediate)
        if rest:
            raise UnsupportedError(f"{down.name} has I={down.shape[1]}, no multiple of the routed I={intermediate}")
        return count
