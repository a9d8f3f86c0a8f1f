"""From a folder or a hub name to `ExpertWeights`."""

import operator
import os
from collections.abc import Iterable
from typing import Any

import torch

from ..api.weights import ExpertWeights
from ..base.activations import Activation
from ..base.devices import find_device
from ..base.errors import FLOAT_DTYPES, InvalidInputError, check_count, dtype_name, summary
from .config import Config
from .experts import ExpertReader, Stacks
from .families import check_adds_shared, check_gating, find_family
from .files import Files
from .layouts import Layout
from .quantization import Quantization
from .routers import read_router
from .sources import open_source


def load(
    folder_or_hub_name: str | os.PathLike[str],
    layer: int,
    *,
    device: torch.device | str | int = "cpu",
    experts: Iterable[int] | None = None,
    shared: bool = False,
) -> ExpertWeights:
    """The experts of one layer of a safetensors checkpoint, still packed, with a `.router` for known families.

    experts: the ids to read, in the order of their slots. `run` still takes global ids, and skips the others.
    shared: also read the shared experts, which are otherwise the caller's to run.
    """
    check_count("layer", layer, 0)
    device = find_device(device, 'pass "cpu"')
    source = open_source(folder_or_hub_name)
    if (path := source.find("config.json")) is None:
        raise InvalidInputError(f"{source} has no config.json, which tells the activation and the quantization")
    outer = Config.read(path)
    config = outer.section("text_config") or outer
    quantization = Quantization(source, outer, config)
    layout = Layout(Files(source), config, layer)
    chosen = list(range(layout.count)) if experts is None else _check_ids(experts, layout.count)

    family = find_family(config if "model_type" in config.values else outer, layout.is_fused)
    activation = family.activation(config)
    check_gating(activation, layout.has("gate") or layout.has("gate_up"), f"{source}: {layout.block}")
    if shared:
        check_adds_shared(family, config)
    interleaved = family.interleaved and layout.has("gate_up")
    roles = ("gate_up",) if interleaved else ("gate", "up") if activation.gated else ("up",)
    router = read_router(family.router, config, layout)

    stacks = ExpertReader(layout, quantization, roles).read(chosen, shared, device)
    weights = _assemble(stacks, _float_dtype(config, outer), activation, interleaved, f"{source}: {layout.block}")
    weights.router = None if router is None else router.to(device)
    if experts is not None:
        slots = {expert: slot for slot, expert in enumerate(chosen)}
        slot_of = [slots.get(expert, -1) for expert in range(layout.count)]
        weights.expert_map = torch.tensor(slot_of, dtype=torch.int32, device=device)
    return weights.quantize(stacks.quant) if stacks.quant else weights


def _assemble(
    stacks: Stacks, dtype: torch.dtype, activation: Activation, interleaved: bool, where: str
) -> ExpertWeights:
    every = (*stacks.first, stacks.down)
    with_zero_points = any(stack.needs_zero_points for stack in every)
    *w13, w2 = (stack.weight(dtype, with_zero_points) for stack in every)
    biases = [bias for stack in stacks.first if (bias := stack.bias()) is not None]
    if 0 < len(biases) < len(w13):
        raise InvalidInputError(f"{where}experts have a bias for one of gate and up; the other's is missing")
    input_scales = None
    if stacks.down.input_scale is not None:
        largest = (max(stack.input_scale or 0.0 for stack in stacks.first), stacks.down.input_scale)
        if min(largest) == 0:
            raise InvalidInputError(f"{where}experts have a projection whose every input_scale is 0: not calibrated")
        scale13, scale2 = (torch.tensor(scale, dtype=torch.float32, device=w2.device) for scale in largest)
        input_scales = (scale13, scale2)
    return ExpertWeights(
        (w13[0], w13[1]) if len(w13) == 2 else w13[0],
        w2,
        activation=activation,
        bias13=torch.cat(biases, 1) if biases else None,
        bias2=stacks.down.bias(),
        interleaved=interleaved,
        shared=stacks.shared,
        input_scales=input_scales,
    )


def _float_dtype(*configs: Config) -> torch.dtype:
    """What quantized weights stand for."""
    names = [config.values.get(key) for config in configs for key in ("dtype", "torch_dtype")]
    return next((dtype for name in names for dtype in FLOAT_DTYPES if dtype_name(dtype) == name), torch.bfloat16)


def _check_ids(experts: Any, count: int) -> list[int]:
    try:
        given = list(experts.tolist() if isinstance(experts, torch.Tensor) else experts)
        ids = [operator.index(expert) for expert in given]
    except TypeError:
        raise InvalidInputError(f"experts must be a sequence of integer ids, got {summary(experts)}") from None
    if any(isinstance(expert, bool) for expert in given):
        raise InvalidInputError("experts must be a sequence of integer ids, got a mask")
    if not ids or len(set(ids)) < len(ids) or min(ids) < 0 or max(ids) >= count:
        raise InvalidInputError(f"experts must be one or more distinct ids from 0 to {count - 1}, got {ids}")
    return ids
