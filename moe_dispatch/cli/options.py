"""Declares and checks the options that commands share, above all those that name a layer."""

import difflib
import functools
import math
import re
from collections.abc import Callable, Collection
from dataclasses import replace
from typing import Any

import click
import torch

from ..api.weights import ExpertWeights
from ..base.activations import FUNCTIONS, Activation
from ..base.devices import default_device, find_device
from ..base.errors import InvalidInputError
from ..checkpoints import load, read_config
from ..quant.schemes import SCHEMES
from ..runtime.selection import parse_request
from .presets import ALIASES, PRESETS
from .workload import META, Shape, Workload

MAX_TOKENS = 1 << 31
DEFAULT_SHAPE = Shape(128, 8, 2048, 768)
DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}
FLOATS = "none"  # This is --quant's name for unquantized weights.
# These patterns match what other tools call our formats.
QUANT_SPELLINGS = {
    r"u?int4(.w4a16)?|w4|4.?bit|gptq|awq": "w4a16",
    r"w4afp8|int4.w4a8": "w4a8",
    r"float8.*|(fp8.)?e4m3.*|fp8.(w8a8|block.*)": "fp8",
    r"w8a8|8.?bit": "int8 or fp8",
    r"b?(f|fp|float)(16|32)?": FLOATS,
}

count_option = functools.partial(click.option, type=click.IntRange(1, 1 << 16), metavar="N")
device_option = click.option("--device", metavar="NAME", help="cpu or cuda:N. By default the GPU, if there is one.")
backends_option = click.option("--backend", metavar="A,B", help="The backends that take part. By default all.")
preference_option = click.option("--backend", metavar="A,B", help="Backends to force, in order of preference.")
WORKLOAD_OPTIONS = (
    click.argument("model", required=False),
    count_option("--layer", type=click.IntRange(0, 1 << 16), help="Makes MODEL a checkpoint's folder or hub name."),
    click.option("--revision", metavar="NAME", help="A branch, tag or commit on the hub."),
    count_option("--experts", help="E, the routed experts. Without --layer, MODEL is a preset that sets the sizes."),
    count_option("-k", "--k", help="K, the experts of each token."),
    count_option("--hidden", type=click.IntRange(1, 1 << 20), help="H, the model's width."),
    count_option("--intermediate", type=click.IntRange(1, 1 << 20), help="I, an expert's width."),
    click.option("--activation", metavar="NAME", help=f"One of {', '.join(FUNCTIONS)}."),
    click.option("--dtype", type=click.Choice(list(DTYPES)), help="The dtype of the hidden states."),
    click.option("--quant", metavar="NAME", help=f"The format, such as fp8; {FLOATS} for floats."),
    click.option("--calibrate", is_flag=True, help="Give the format static activation scales."),
    click.option("--shared", is_flag=True, help="Include the model's shared experts."),
    count_option("--tp", default=1, help="Take one rank's share of I, among N."),
    count_option("--ep", default=1, help="Take one rank's share of the experts, among N."),
)


def workload_options(command: Callable[..., Any]) -> Callable[..., Any]:
    """Gives a command the options that `find_workload` takes."""
    return functools.reduce(lambda decorated, option: option(decorated), reversed(WORKLOAD_OPTIONS), command)


def find_workload(
    model: str | None = None,
    layer: int | None = None,
    revision: str | None = None,
    calibrate: bool = False,
    shared: bool = False,
    tp: int = 1,
    ep: int = 1,
    **overrides: Any,
) -> Workload:
    """Returns the first rank's share of the layer that the options name, as a layer of its own."""
    given = {name: value for name, value in overrides.items() if value is not None}
    if "quant" in given:
        check_quant(given["quant"], [*SCHEMES, "fp4", FLOATS])
        given["quant"] = None if given["quant"] == FLOATS else given["quant"]
    if layer is None and revision is None:
        workload = _random_workload(model, given, shared, tp, ep)
    elif model is None or layer is None:
        raise InvalidInputError("a checkpoint needs its folder or hub name and --layer, as in: ./model --layer 3")
    else:
        workload = _stored_workload(model, layer, revision, given, shared, tp, ep)
    share = "".join(f" {name}{ranks}" for name, ranks in (("tp", tp), ("ep", ep)) if ranks > 1)
    workload = replace(workload, name=workload.name + share)

    static = [scheme.name for scheme in SCHEMES.values() if scheme.static]
    if calibrate and workload.quant not in static:
        raise InvalidInputError(f"--calibrate needs --quant {' or '.join(static)}, got {workload.quant or FLOATS}")
    return workload.calibrated() if calibrate else workload


def check_quant(name: str, known: Collection[str]) -> None:
    usual = [ours for theirs, ours in QUANT_SPELLINGS.items() if re.fullmatch(theirs, name.lower())]
    check_known("--quant", name, known, close=[ours for ours in usual if ours.split()[0] in known])


def _random_workload(model: str | None, given: dict[str, Any], shared: bool, tp: int, ep: int) -> Workload:
    shape = DEFAULT_SHAPE
    if model is not None:
        name = ALIASES.get(model.lower(), model.lower())
        listed = "one of `moe-dispatch presets` (for a checkpoint's folder or hub name, add --layer)"
        check_known("the model", name if name in PRESETS else model, [*PRESETS, *ALIASES], listed)
        shape = PRESETS[name]
    if shared and not shape.shared:
        raise InvalidInputError(f"--shared needs a model with shared experts to add; {model or 'a shape'} has none")
    if "activation" in given:
        check_known("--activation", given["activation"], FUNCTIONS)
        given["activation"] = Activation(given["activation"])
    given["dtype"] = DTYPES[given.get("dtype", "bf16")]
    shape = replace(shape, shared=shape.shared * shared, **given)
    experts, k, intermediate = _share(shape.experts, shape.k, shape.intermediate, tp, ep)
    return replace(shape, experts=experts, k=k, intermediate=intermediate).workload(model or "random weights")


def _stored_workload(
    model: str, layer: int, revision: str | None, given: dict[str, Any], shared: bool, tp: int, ep: int
) -> Workload:
    if fixed := sorted(given.keys() - {"k", "quant"}):
        raise InvalidInputError(f"--{fixed[0]} can't be given with a checkpoint, which has its own")
    config, quant = read_config(model, revision=revision), given.get("quant")
    read = functools.partial(load, model, layer, shared=shared, revision=revision)
    whole, key = read(device=META), config.first("num_experts_per_tok", "top_k_experts")
    if "k" not in given and config.values.get(key) is None:
        raise InvalidInputError(f"{config.where}{key} is missing; give the experts of each token with -k")
    held, _, width = whole.w2.shape
    experts, k, width = _share(held - whole.shared, given.get("k") or config.count(key), width, tp, ep)
    if whole.format and tp > 1 and any(width % (size or 1) for size in whole.format.block):
        raise InvalidInputError(f"--tp {tp} leaves I={width}, which cuts through {whole.format}; try --ep")
    if whole.format and "quant" in given:
        try:
            whole.scheme(quant or FLOATS)
        except InvalidInputError:
            message = f"--quant is {quant or FLOATS} but the checkpoint is {whole.format}; leave it out"
            raise InvalidInputError(message) from None

    def make(device: torch.device) -> ExpertWeights:
        weights = read(device=device, experts=range(experts))
        weights.expert_map = weights.router = None
        weights = weights.shard(0, tp, by="intermediate") if tp > 1 else weights
        return weights.quantize(quant) if quant else weights

    is_copied = tp > 1 or (quant is not None and whole.format is None)
    source_bytes = whole.nbytes * (experts + whole.shared) // held if is_copied else 0
    return Workload(name=f"{model} layer {layer}", k=k, meta=make(META), make=make, source_bytes=source_bytes)


def _share(experts: int, k: int, intermediate: int, tp: int, ep: int) -> tuple[int, int, int]:
    """Returns the first rank's E, K and I. Every slot goes to an expert that the rank holds."""
    for flag, count in (("-k", k), ("--ep", ep)):
        if count > experts:
            raise InvalidInputError(f"{flag} must be at most the layer's {experts} experts, got {count}")
    if intermediate % tp:
        raise InvalidInputError(f"--tp must divide the layer's I={intermediate}, got {tp}")
    held = math.ceil(experts / ep)
    return held, min(k, held), intermediate // tp


def check_known(option: str, given: str, known: Collection[str], listed: str = "", close: Collection[str] = ()) -> None:
    """Raises unless the value is known, and suggests `close` or else the nearest known values."""
    if given not in known:
        containing = [name for name in known if given and given.lower() in name]
        close = close or containing[:3] or difflib.get_close_matches(given.lower(), known)
        hint = f"; did you mean {' or '.join(close)}?" if close else ""
        raise InvalidInputError(f"{option} must be {listed or 'one of ' + ', '.join(known)}, got {given!r}{hint}")


def backend_names(text: str | None) -> tuple[str, ...]:
    """Returns the backends that --backend names, each once."""
    return () if text is None else tuple(dict.fromkeys(parse_request(text).names))


def batch_sizes(text: str) -> list[int]:
    if not all(re.fullmatch(r" *\d{1,10} *", size) and 1 <= int(size) <= MAX_TOKENS for size in text.split(",")):
        raise InvalidInputError(f"--tokens must be numbers from 1 to {MAX_TOKENS}, such as 1,16,128; got {text!r}")
    return list(dict.fromkeys(map(int, text.split(","))))


def use_device(name: str | None) -> torch.device:
    """Returns the device that --device names, and makes it the current one."""
    otherwise = "ask `explain` about a card that is not here"
    if name is not None and not re.fullmatch(r"(cpu|cuda)(:\d+)?", name):
        raise InvalidInputError(f"--device must be cpu or cuda:N, got {name!r}; or {otherwise}")
    device = default_device() if name is None else find_device(name, otherwise)
    if device.type == "cuda":
        torch.cuda.set_device(device)
    return device
