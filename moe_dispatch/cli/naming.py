"""The one way to name a layer on the command line: a preset, a shape, or a checkpoint's folder and layer."""

import os
from collections.abc import Callable
from dataclasses import replace
from enum import StrEnum
from typing import Annotated, Any, TypeVar

import torch
import typer

from ..base.activations import FUNCTIONS, Activation
from ..base.errors import InvalidInputError
from ..quant.schemes import SCHEMES
from .layers import Layer, Shape, calibrated
from .options import FLOATS, check_known
from .presets import ALIASES, PRESETS
from .shares import Share
from .signatures import parameters_of, with_parameters
from .stored import stored_layer

Result = TypeVar("Result")
DEFAULT = Shape(128, 8, 2048, 768)


class Dtype(StrEnum):
    bf16 = "bf16"
    fp16 = "fp16"
    fp32 = "fp32"


DTYPES = {Dtype.bf16: torch.bfloat16, Dtype.fp16: torch.float16, Dtype.fp32: torch.float32}


def _option(text: str, *flags: str, **more: Any) -> Any:
    return typer.Option(*flags, help=text, rich_help_panel="The layer", show_default=False, **more)


def _count(text: str, *flags: str, least: int = 1, most: int) -> Any:
    return _option(text, *flags, min=least, max=most, metavar="N")


def name_layer(
    model: Annotated[str | None, typer.Argument(help="A preset, or a checkpoint's folder with --layer.")] = None,
    number: Annotated[int | None, _count("Which of the checkpoint's.", "--layer", least=0, most=1 << 16)] = None,
    experts: Annotated[int | None, _count("E, the routed experts.", most=1 << 16)] = None,
    k: Annotated[int | None, _count("K, the experts of each token.", "--k", "-k", most=1 << 16)] = None,
    hidden: Annotated[int | None, _count("H, the model's width.", most=1 << 20)] = None,
    intermediate: Annotated[int | None, _count("I, an expert's width.", most=1 << 20)] = None,
    activation: Annotated[str | None, _option(f"{', '.join(FUNCTIONS)}.", metavar="NAME")] = None,
    dtype: Annotated[Dtype | None, _option("Of the hidden states: bf16, fp16 or fp32.", metavar="NAME")] = None,
    quant: Annotated[str | None, _option(f"The format, such as fp8; {FLOATS} for floats.", metavar="NAME")] = None,
    calibrate: Annotated[bool, _option("Give the format static activation scales.", "--calibrate")] = False,
    shared: Annotated[bool, _option("Include the model's shared experts.", "--shared")] = False,
    tp: Annotated[int, _count("One rank's share of I, among N.", most=1 << 16)] = 1,
    ep: Annotated[int, _count("One rank's share of the experts, among N.", most=1 << 16)] = 1,
) -> Layer:
    if quant is not None:
        check_known("--quant", quant, [*SCHEMES, "fp4", FLOATS])
    if activation is not None:
        check_known("--activation", activation, FUNCTIONS)
    given = {"experts": experts, "hidden": hidden, "intermediate": intermediate}
    given_kinds = {"activation": activation and Activation(activation), "dtype": dtype and DTYPES[dtype]}
    changes: dict[str, Any] = {name: value for name, value in (given | given_kinds).items() if value}
    share = Share(tp, ep)

    if number is None:
        changes |= ({"k": k} if k else {}) | ({"quant": None if quant == FLOATS else quant} if quant else {})
        layer = _random_layer(model, changes, shared, share)
    elif model is None:
        raise InvalidInputError("--layer needs a checkpoint's folder, as in: moe-dispatch explain ./model --layer 3")
    elif changes:
        raise InvalidInputError(f"--{next(iter(changes))} can't be given with a checkpoint, which has its own")
    else:
        layer = stored_layer(model, number, k, quant, shared, share)

    static = [scheme.name for scheme in SCHEMES.values() if scheme.static]
    if calibrate and layer.quant not in static:
        raise InvalidInputError(f"--calibrate needs --quant {' or '.join(static)}, got {layer.quant or FLOATS}")
    return calibrated(layer) if calibrate else layer


def takes_layer(command: Callable[..., Result]) -> Callable[..., Result]:
    """Gives a command the options of `name_layer`, and passes it their `Layer` as its parameter `layer`."""
    naming, own = parameters_of(name_layer), parameters_of(command)
    del own["layer"]

    def run(**options: Any) -> Result:
        layer = name_layer(**{name: options.pop(name) for name in naming})
        return command(layer=layer, **options)

    return with_parameters(run, like=command, parameters=naming | own)


def _random_layer(model: str | None, changes: dict[str, Any], shared: bool, share: Share) -> Layer:
    shape = replace(DEFAULT if model is None else _find_preset(model), **changes)
    if shared and not shape.shared:
        raise InvalidInputError(f"--shared needs a model with shared experts to add; {model or 'a shape'} has none")
    experts, k = share.of_experts(shape.experts, shape.k)
    shape = replace(
        shape,
        experts=experts,
        k=k,
        intermediate=share.of_intermediate(shape.intermediate),
        shared=shape.shared * shared,
        interleaved=shape.interleaved and bool(shape.activation.gated),
    )
    return shape.layer(f"{model or 'random weights'}{share}")


def _find_preset(model: str) -> Shape:
    name = ALIASES.get(model.lower(), model.lower())
    if name not in PRESETS and (os.path.exists(model) or os.sep in model):
        raise InvalidInputError(f"{model} is no preset; for a checkpoint, give its folder and --layer")
    check_known("the model", name, [*PRESETS, *ALIASES], listed="a preset (see `moe-dispatch presets`)")
    return PRESETS[name]
