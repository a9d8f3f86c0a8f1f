"""Reads a projection by what its tensors show and the quantization config says. The two must agree."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any, cast

from ..base.errors import FLOAT_DTYPES, InvalidInputError, UnsupportedError, dtype_name
from ..quant.formats import Format
from ..quant.schemes import MXFP4, NVFP4, PER_TENSOR, PER_TOKEN, SCHEMES
from . import packings
from .config import BlockSide, Config
from .matrices import Matrix
from .source import Source
from .targets import ConfigGroups, Overrides, spellings
from .tensors import WEIGHTS, Stored

Block: Any = tuple[BlockSide, BlockSide]
INPUT_SCALES = ("input_scale", "input_global_scale", "activation_scale")
EXPERT_DTYPES = ("expert_dtype", "store_dtype", "routed_experts_quant_method")
ROTATIONS = ("transform_config", "rotation_config", "spinquant_config")
MXFP8_BLOCKS = Format("e4m3", (1, 32))
FP8_QUANTS = {PER_TENSOR: "fp8_tensor", PER_TOKEN: "fp8_channel"}
OWN_METHOD, OWN_VERSION = "moe_dispatch", 1  # This is a stored format: every later release must read each version.
WITH_GROUPS = ("compressed-tensors", OWN_METHOD)


@dataclass(frozen=True)
class Recipe:
    unpack: Callable[[Stored, Format], packings.Parts]
    format: Format
    quant: str | None = None  # the scheme; None is the format's default, without static scales
    is_static: bool | None = None  # None if the config leaves it to the tensors


MODELOPT_FP8 = {
    "fp8_per_channel_per_token": Recipe(packings.fp8, PER_TOKEN, "fp8_channel", is_static=False),
    "fp8_block_scales": Recipe(packings.fp8, SCHEMES["fp8"].weights, "fp8"),
    "fp8_pb_wo": Recipe(packings.fp8, SCHEMES["fp8"].weights, "fp8_w8a16"),
    "w8a16_fp8": Recipe(packings.fp8, PER_TENSOR, "fp8_w8a16"),
    "mxfp8": Recipe(packings.fp8, MXFP8_BLOCKS, "fp8_w8a16"),
}


@dataclass(frozen=True)
class OwnWeights:
    element: str
    block: tuple[BlockSide | None, BlockSide | None]
    scale: str


class Quantization:
    def __init__(self, source: Source, *configs: Config) -> None:
        """Takes the first `quantization_config` of these configs, or else ModelOpt's own file."""
        self._config = next(filter(None, (config.section("quantization_config") for config in configs)), None)
        method = None
        if self._config is None and (file := source.modelopt_config()):
            self._config, method = file.section("quantization") or file, "modelopt"
        self.is_described = self._config is not None
        if self._config is None:
            return
        if "quant_algo" in self._config.values:
            method = "modelopt"
        # DeepSeek-V4 says this outside of its quantization_config. Writers put null for what they don't use.
        outer = [(key, config.values.get(key)) for config in configs for key in EXPERT_DTYPES]
        values = {key: value for key, value in (*outer, *self._config.values.items()) if value is not None}
        self._config = replace(self._config, values=values)
        self._method = self._config.choice("quant_method", tuple(METHODS), method)
        if self._method == OWN_METHOD and self._config.need("version", int) != OWN_VERSION:
            raise self._config.unsupported("version", f"this release reads {OWN_VERSION}, so upgrade moe_dispatch")
        if key := next((key for key in ROTATIONS if self._config.values.get(key)), None):
            raise self._config.unsupported(key, "rotated weights can't be loaded")

    def read(self, stored: Stored) -> Matrix:
        name = f"{stored.source}: {stored.module}"
        suffix = stored.first(*WEIGHTS)
        if suffix not in stored:
            raise InvalidInputError(f"{name} has {', '.join(stored.names)}, but its weights are missing")
        if stored.holds_floats():  # Configs list exclusions in many ways, so the tensor decides.
            matrix = Matrix(name, None, {"data": stored.take("weight", dims=2)})
        elif self._config is None:
            found = dtype_name(stored.take(suffix).dtype)
            raise stored.wrong(suffix, f"is {found}, but config.json has no quantization_config to say how to read it")
        else:
            recipe = METHODS[self._method](self._by_module.find(stored.module), stored)
            parts = recipe.unpack(stored, recipe.format)
            matrix = Matrix(name, recipe.format, parts, _input_scale(stored, recipe), recipe.quant)
        if "bias" in stored:
            bias = matrix.parts["bias"] = stored.take("bias", *FLOAT_DTYPES)
            if bias.shape != matrix.shape[:1]:
                raise stored.wrong("bias", f"must be [{matrix.shape[0]}] for each expert, got {list(bias.shape)}")
        if left := sorted(stored.names.keys() - stored.taken):
            raise stored.wrong(left[0], "is no part of the format that the config describes", UnsupportedError)
        return matrix

    @cached_property
    def _by_module(self) -> ConfigGroups | Overrides:
        return (ConfigGroups if self._method in WITH_GROUPS else Overrides)(cast(Config, self._config))


def _input_scale(stored: Stored, recipe: Recipe) -> float | None:
    suffix = stored.first(*INPUT_SCALES)
    if suffix not in stored and not recipe.is_static:
        return None
    scale = packings.scalar(stored, suffix).item()
    if "input_zero_point" in stored:
        stored.take("input_zero_point")
    # The other schemes scale activations per token or not at all, which is more precise.
    return scale if recipe.is_static is not False and recipe.quant and SCHEMES[recipe.quant].static else None


def _fp8(config: Config, stored: Stored, default: Format = PER_TENSOR) -> Recipe:
    """Returns the recipe of the method fp8, which also heads the 4-bit experts of DeepSeek-V4 and others."""
    if "weight_scale_2" in stored:
        is_w4a4 = config.need("moe_quant_algo", str, "nvfp4").lower() == "nvfp4"
        return Recipe(packings.nvfp4, NVFP4, "nvfp4" if is_w4a4 else None)
    is_fp4 = config.choice(config.first(*EXPERT_DTYPES), ("fp8", "fp4", "mxfp4"), "fp8") != "fp8"
    if is_fp4 and stored.weight_dtype() != packings.E4M3:  # Its shared experts stay fp8.
        return Recipe(packings.mxfp4, MXFP4)
    is_static = config.choice("activation_scheme", ("dynamic", "static"), "dynamic") == "static"
    format = Format("e4m3", config.get("weight_block_size", Block) or default.block)
    return Recipe(packings.fp8, format, FP8_QUANTS.get(format) or _fp8_in_groups(format.block[1]), is_static)


def _fp8_in_groups(width: int | None) -> str:
    """Returns a scheme that is no coarser than fp8 activations with a scale per `width` columns, or than floats."""
    return "fp8" if width and width % 128 == 0 else "fp8_w8a16"


def _w4afp8(config: Config, stored: Stored) -> Recipe:
    if stored.weight_dtype() == packings.E4M3:  # Only routed experts have 4 bits.
        return Recipe(packings.fp8, SCHEMES["fp8"].weights, "fp8")
    return Recipe(packings.twos_complement_int4, Format("int4", (1, config.need("group_size", BlockSide, 128))), "w4a8")


def _modelopt(config: Config, stored: Stored) -> Recipe:
    algorithm = config.choice("quant_algo", ("fp8", "nvfp4", "w4a16_nvfp4", "mixed_precision", *MODELOPT_FP8))
    layers = config.section("quantized_layers") or Config({}, "")
    names = [name.rsplit(".", cut)[0] for name in spellings(stored.module) for cut in range(name.count(".") + 1)]
    own = next(filter(None, map(layers.section, names)), config).need("quant_algo", str).lower()
    if own in MODELOPT_FP8:
        return MODELOPT_FP8[own]
    is_weight_only = "a16" in own or "a16" in algorithm
    if algorithm == "mixed_precision" and "weight_scale_inv" in stored:
        recipe = _w4afp8(config, stored)
        return replace(recipe, quant="fp8_w8a16" if recipe.quant == "fp8" else None) if is_weight_only else recipe
    if algorithm == "fp8" or (algorithm == "mixed_precision" and stored.weight_dtype() == packings.E4M3):
        # Its activations are static, so it writes no scale only where it leaves them unquantized.
        is_w8a8 = stored.first(*INPUT_SCALES) in stored and not is_weight_only
        return Recipe(packings.fp8, PER_TENSOR, "fp8_tensor" if is_w8a8 else "fp8_w8a16")
    return Recipe(packings.nvfp4, NVFP4, None if is_weight_only or "a8" in own else "nvfp4")


def _gptq(config: Config, stored: Stored) -> Recipe:
    format = _int_groups(config, 4, 8)
    if config.get("desc_act", bool) and format.block[1] and not config.get("static_groups", bool):
        raise config.unsupported("desc_act", "act-order scatters each group's columns, and can't be loaded")
    version = config.choice(config.first("checkpoint_format", "format"), ("gptq", "gptq_v2"), "gptq")
    return Recipe(partial(packings.gptq, is_v1=version == "gptq", is_symmetric=bool(config.get("sym", bool))), format)


def _awq(config: Config, stored: Stored) -> Recipe:
    config.choice(config.first("version", "format"), ("gemm",), "gemm")
    return Recipe(packings.awq, _int_groups(config, 4))


def _auto_round(config: Config, stored: Stored) -> Recipe:
    """Returns the recipe of AutoRound's integers, which are packed as GPTQ's or as AWQ's."""
    config.choice("data_type", ("int",), "int")
    v1, awq, *v2 = "auto_round:auto_gptq", "auto_round:auto_awq", "auto_round", "auto_round:gptqmodel"
    if (packing := config.choice("packing_format", (v1, awq, *v2), v1)) == awq:
        return Recipe(packings.awq, _int_groups(config, 4))
    unpack = partial(packings.gptq, is_v1=packing == v1, is_symmetric=bool(config.get("sym", bool)))
    return Recipe(unpack, _int_groups(config, 4, 8))


def _compressed_tensors(group: Config, stored: Stored) -> Recipe:
    weights, inputs = group.section("weights"), group.section("input_activations") or Config({}, "")
    if weights is None:
        raise InvalidInputError(f"{group.where}weights is missing, but {stored.module} is quantized")
    if weights.values.get("actorder") in (True, "group", "dynamic"):
        raise weights.unsupported("actorder", "act-order scatters each group's columns, and can't be loaded")
    if (number := _number(weights)) not in ("float8", "float4", "int8", "int4"):
        raise weights.unsupported("num_bits", "only weights of 4 and 8 bits can be loaded")
    is_packed, is_symmetric = "weight_packed" in stored, weights.need("symmetric", bool, True)
    if not is_symmetric and not (number == "int4" and is_packed):
        raise weights.unsupported("symmetric", "only packed int4 weights can have zero points")

    input_number = _number(inputs) if inputs.get("symmetric", bool) is not False and inputs.values else None
    # Our schemes with a scale per token are too coarse for a config that has one per group.
    by_token = input_number if inputs.get("strategy", str) in ("token", "tensor") else None
    is_static = bool(inputs.values) and not inputs.values.get("dynamic")
    if number == "float4" and weights.count("group_size") == 32:
        return Recipe(packings.mxfp4, MXFP4)
    if number == "float4":
        return Recipe(partial(packings.nvfp4, divides=True), NVFP4, "nvfp4" if input_number == number else None)
    format = _strategy(weights, "e4m3" if number == "float8" else number)
    if number == "float8":
        width = inputs.get("group_size", int) if input_number == number else None
        quant = FP8_QUANTS.get(format, "fp8") if by_token == number else _fp8_in_groups(width)
        return Recipe(packings.fp8, format, quant, is_static)
    if number == "int8":
        return Recipe(packings.int8, format, "int8" if by_token == number else None)
    unpack = partial(packings.int4_in_words, is_symmetric=is_symmetric) if is_packed else packings.int4_in_bytes
    is_w4a8 = is_symmetric and by_token == "float8"
    return Recipe(unpack, format, "w4a8", is_static) if is_w4a8 else Recipe(unpack, format)


def _own(group: Config, stored: Stored) -> Recipe:
    """Returns the recipe of a group of our own method, whose other groups are compressed-tensors'."""
    if group.get("format", str) != OWN_METHOD:
        return _compressed_tensors(group, stored)
    weights = group.need("weights", OwnWeights)
    format = Format(weights.element, weights.block, weights.scale)
    quant = group.choice("quant", tuple(SCHEMES))
    if not SCHEMES[quant].matches(format, has_zero_points=False):
        raise group.unsupported("quant", f"it can't run the group's weights, which are {format}")
    return Recipe(packings.plain, format, quant)


def _number(arguments: Config) -> str:
    return f"{arguments.choice('type', ('int', 'float'), 'int')}{arguments.need('num_bits', int, 8)}"


def _strategy(weights: Config, element: str) -> Format:
    strategy = weights.choice("strategy", ("tensor", "channel", "group", "block"))
    if strategy == "block":
        return Format(element, weights.need("block_structure", Block))
    if strategy == "group":
        return Format(element, (1, weights.need("group_size", BlockSide)))
    return Format(element, (1 if strategy == "channel" else None, None))


def _int_groups(config: Config, *known_bits: int) -> Format:
    if (bits := config.need("bits", int)) not in known_bits:
        raise config.unsupported("bits", f"only {' or '.join(map(str, known_bits))} can be loaded")
    is_by_row = config.need("group_size", int) == -1
    return Format(f"int{bits}", (1, None if is_by_row else config.need("group_size", BlockSide)))


METHODS: dict[str, Callable[[Config, Stored], Recipe]] = {
    "fp8": _fp8,
    "mxfp8": partial(_fp8, default=MXFP8_BLOCKS),
    "compressed-tensors": _compressed_tensors,
    OWN_METHOD: _own,
    "modelopt": _modelopt,
    "w4afp8": _w4afp8,
    "gptq": _gptq,
    "awq": _awq,
    "auto-round": _auto_round,
    "mxfp4": lambda config, stored: Recipe(packings.mxfp4, MXFP4),
}
