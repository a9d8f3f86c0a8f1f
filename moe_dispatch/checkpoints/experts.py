"""Copies the chosen experts of a layer into `ExpertWeights`, one matrix at a time."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from ..api.weights import ExpertWeights
from ..base.activations import Activation
from ..base.errors import InvalidInputError, UnsupportedError
from .matrices import Matrix, Stack
from .quantization import Quantization
from .tensors import SHARED_OWNER, LayerTensors

RELEASES_PER_PROJECTION = 2  # This bounds the mapped pages. Each release costs a parse of the files' headers.


@dataclass(frozen=True)
class ExpertReader:
    tensors: LayerTensors
    quantization: Quantization
    activation: Activation | Callable[[Tensor], Tensor]
    interleaved: bool
    dtype: torch.dtype  # what quantized weights stand for

    def read(self, experts: list[int], with_shared: bool, device: torch.device) -> ExpertWeights:
        roles = ("gate_up",) if self.interleaved else ("gate", "up") if self.tensors.has_gate else ("up",)
        sample = self._routed(experts[0], "down")
        (hidden, intermediate), kind, format = sample.shape, sample.kind, sample.format
        like = f"{sample.name.rpartition(' ')[2]} is {kind}"
        del sample  # It keeps its file mapped.
        shared = self._count_shared(roles, intermediate) if with_shared else 0
        held = len(experts) + shared

        height = format.block[0] if format else 1
        shares_grid = height is not None and intermediate % height == 0 and not (format and format.has_global_scale)
        groups = [roles] if shares_grid else [(role,) for role in roles]
        stacks = [Stack(held, group, device) for group in (*groups, ("down",))]
        stack_of = {role: stack for stack in stacks for role in stack.roles}
        shapes = {"down": (hidden, intermediate), "gate_up": (2 * intermediate, hidden)}
        for role, stack in stack_of.items():
            shape = shapes.get(role, (intermediate, hidden))
            for local_expert, matrix in enumerate(self._matrices(role, experts, shared)):
                if matrix.kind != kind:
                    raise UnsupportedError(f"{matrix.name} is {matrix.kind}, but {like}; a layer runs in one format")
                if matrix.shape != shape:
                    raise InvalidInputError(
                        f"{matrix.name} must be {list(shape)} for H={hidden} and I={intermediate}, "
                        f"which the first down projection has, got {list(matrix.shape)}"
                    )
                stack.put(local_expert, role, matrix)
                del matrix
                if (local_expert + 1) % -(-held // RELEASES_PER_PROJECTION) == 0 or local_expert + 1 == held:
                    self.tensors.source.release()
        weights = self._assemble(stacks, shared)
        quant, *others = {quant for stack in stacks for quant in stack.quants}
        if others:  # The matrices differ in their activations, so none are quantized.
            quant = "fp8_w8a16" if format and format.element == "e4m3" else None
        return weights.quantize(quant) if quant else weights

    def _matrices(self, role: str, experts: list[int], shared: int) -> Iterator[Matrix]:
        for expert in experts:
            yield self._routed(expert, role)
        if shared:  # One wide expert is the sum of its slices along I.
            wide = self.quantization.read(self.tensors.stored(SHARED_OWNER, role))
            yield from wide.split(shared, axis=int(role == "down"))

    def _routed(self, expert: int, role: str) -> Matrix:
        if role in ("gate", "up") and "gate_up" in self.tensors.roles:
            return self.quantization.read(self.tensors.routed(expert, "gate_up")).split(2, axis=0)[role == "up"]
        return self.quantization.read(self.tensors.routed(expert, role))

    def _count_shared(self, roles: tuple[str, ...], intermediate: int) -> int:
        self.tensors.check_shared_are("down", *roles)
        down = self.quantization.read(self.tensors.stored(SHARED_OWNER, "down"))
        count, rest = divmod(down.shape[1], intermediate)
        if rest:
            raise UnsupportedError(f"{down.name} has I={down.shape[1]}, no multiple of the routed I={intermediate}")
        return count

    def _assemble(self, stacks: list[Stack], shared: int) -> ExpertWeights:
        with_zero_points = any(stack.needs_zero_points for stack in stacks)
        *w13, w2 = (stack.weight(self.dtype, with_zero_points) for stack in stacks)
        biases = [stack.joined("bias") for stack in stacks[:-1] if "bias" in stack.parts]
        if 0 < len(biases) < len(w13):
            raise InvalidInputError(f"{self.tensors} have a bias for one of gate and up; the other's is missing")
        return ExpertWeights(
            (w13[0], w13[1]) if len(w13) == 2 else w13[0],
            w2,
            activation=self.activation,
            bias13=torch.cat(biases, 1) if biases else None,
            bias2=stacks[-1].joined("bias") if "bias" in stacks[-1].parts else None,
            interleaved=self.interleaved,
            shared=shared,
            input_scales=_input_scales(stacks),
        )


def _input_scales(stacks: list[Stack]) -> tuple[Tensor, Tensor] | None:
    """Returns the static scales for w13 and w2. Each has one value if all the experts agree, or else one for each."""
    *gate_up, down = (stack.input_scales for stack in stacks)
    scales = torch.stack([torch.cat(gate_up, 1).amax(1), down[:, 0]])
    if not scales.all():  # An expert that has none, or that calibration never reached, must be scaled dynamically.
        return None
    scale13, scale2 = (row[0] if (row == row[0]).all() else row for row in scales)
    return scale13.to(stacks[0].device, copy=True), scale2.to(stacks[0].device, copy=True)
