"""Reads a projection by what its tensors show and the quantization config says. The two must agree."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import cast

import torch

from ..base.errors import FLOAT_DTYPES, InvalidInputError, dtype_name
from ..quant.formats import Format
from ..quant.schemes import MXFP4, NVFP4, PER_TENSOR, PER_TOKEN, SCHEMES
from . import packings
from .config import BlockSide, Config
from .matrices import Matrix
from .sources import Source
from .targets import ConfigGroups, spellings
from .tensors import Stored

Block = tuple[BlockSide, BlockSide]
FP8_QUANTS = {PER_TENSOR: "fp8_tensor", PER_TOKEN: "fp8_channel"}


@dataclass(frozen=True)
class Recipe:
    unpack: Callable[[Stored, Format], packings.Parts]
    format: Format
    quant: str | None = None  # the scheme of the activations; None leaves them to the format's default
    needs_input_scale: bool = False


class Quantization:
    def __init__(self, source: Source, *configs: Config) -> None:
        """Takes the first `quantization_config` of these configs, or else ModelOpt's own file."""
        self._config = next(filter(None, (config.section("quantization_config") for config in configs)), None)
        method = None
        if self._config is None and (path := source.find("hf_quant_config.json")):
            file = Config.read(path)
            self._config, method = file.section("quantization") or file, "modelopt"
        if self._config is None:
            return
        if "quant_algo" in self._config.values:
            method = "modelopt"
        # DeepSeek-V4 says this outside of its quantization_config. Writers put null for what they don't use.
        outer = [("expert_dtype", config.values.get("expert_dtype")) for config in configs]
        values = {key: value for key, value in (*outer, *self._config.values.items()) if value is not None}
        self._config = replace(self._config, values=values)
        self._method = self._config.choice("quant_method", tuple(METHODS), method)
        if self._config.section("transform_config"):
            raise self._config.unsupported("transform_config", "rotated weights can't be loaded")

    def read(self, stored: Stored) -> Matrix:
        name = f"{stored.files.source}: {stored.module}"
        suffix = stored.first("weight", "weight_packed", "qweight", "blocks")
        if suffix not in stored:
            raise InvalidInputError(f"{name} has {', '.join(stored.names)}, but its weights are missing")
        if _weight_dtype(stored) in FLOAT_DTYPES:  # Configs list exclusions in many ways, so the tensor decides.
            matrix = Matrix(name, None, {"data": stored.take("weight", dims=2)})
        elif self._config is None:
            found = dtype_name(stored.take(suffix).dtype)
            raise stored.wrong(suffix, f"is {found}, but config.json has no quantization_config to say how to read it")
        else:
            config = self._groups.find(stored.module) if self._method == "compressed-tensors" else self._config
            recipe = METHODS[self._method](config, stored)
            parts = recipe.unpack(stored, recipe.format)
            matrix = Matrix(name, recipe.format, parts, _input_scale(stored, recipe), recipe.quant)
        if "bias" in stored:
            bias = matrix.parts["bias"] = stored.take("bias", *FLOAT_DTYPES)
            if bias.shape != matrix.shape[:1]:
                raise stored.wrong("bias", f"must be [{matrix.shape[0]}] for each expert, got {list(bias.shape)}")
        stored.check_all_taken()
        return matrix

    @cached_property
    def _groups(self) -> ConfigGroups:
        return ConfigGroups(cast(Config, self._config))


def _weight_dtype(stored: Stored) -> torch.dtype | None:
    return stored.files.read(stored.name("weight")).dtype if "weight" in stored else None


def _input_scale(stored: Stored, recipe: Recipe) -> float | None:
    suffix = stored.first("input_scale", "input_global_scale", "activation_scale")
    if suffix not in stored and not recipe.needs_input_scale:
        return None
    scale = packings.scalar(stored, suffix, is_divisor=suffix == "input_global_scale").item()
    if "input_zero_point" in stored:
        stored.take("input_zero_point")
    # The other schemes scale activations per token or not at all, which is more precise.
    return scale if recipe.quant and SCHEMES[recipe.quant].static else None


def _fp8(config: Config, stored: Stored) -> Recipe:
    """Returns the recipe of the method fp8, which also heads DeepSeek-V4's 4-bit experts."""
    if "weight_scale_2" in stored:
        return Recipe(packings.modelopt_nvfp4, NVFP4, "nvfp4")
    is_fp4 = config.choice("expert_dtype", ("fp8", "fp4"), "fp8") == "fp4"
    if is_fp4 and _weight_dtype(stored) != packings.E4M3:  # Its shared experts stay fp8.
        return Recipe(packings.mxfp4, MXFP4)
    is_static = config.choice("activation_scheme", ("dynamic", "static"), "dynamic") == "static"
    format = Format("e4m3", config.get("weight_block_size", Block) or PER_TENSOR.block)
    return Recipe(packings.fp8, format, FP8_QUANTS.get(format), is_static)


def _w4afp8(config: Config, stored: Stored) -> Recipe:
    if _weight_dtype(stored) == packings.E4M3:  # Only routed experts have 4 bits.
        return Recipe(packings.fp8, SCHEMES["fp8"].weights)
    return Recipe(packings.twos_complement_int4, Format("int4", (1, config.need("group_size", BlockSide, 128))), "w4a8")


def _modelopt(config: Config, stored: Stored) -> Recipe:
    algorithm = config.choice("quant_algo", ("fp8", "nvfp4", "w4a16_nvfp4", "mixed_precision"))
    dtype = _weight_dtype(stored)
    if algorithm == "mixed_precision" and "weight_scale_inv" in stored:
        return _w4afp8(config, stored)
    if algorithm == "fp8" or (algorithm == "mixed_precision" and dtype == packings.E4M3):
        return Recipe(packings.fp8, PER_TENSOR, "fp8_tensor")
    layers = config.section("quantized_layers") or Config({}, "")
    names = [name.rsplit(".", cut)[0] for name in spellings(stored.module) for cut in range(name.count(".") + 1)]
    own = map(layers.section, names)
    algorithms = [algorithm, *(layer.need("quant_algo", str).lower() for layer in own if layer)]
    return Recipe(packings.modelopt_nvfp4, NVFP4, None if "w4a16_nvfp4" in algorithms else "nvfp4")


def _gptq(config: Config, stored: Stored) -> Recipe:
    format = _int4_groups(config)
    if config.get("desc_act", bool) and format.block[1] and not config.get("static_groups", bool):
        raise config.unsupported("desc_act", "act-order scatters each group's columns, and can't be loaded")
    version = config.choice(config.first("checkpoint_format", "format"), ("gptq", "gptq_v2"), "gptq")
    unpack = packings.gptq if version == "gptq" else packings.gptq_v2
    return Recipe(partial(packings.symmetric, unpack) if config.get("sym", bool) else unpack, format)


def _awq(config: Config, stored: Stored) -> Recipe:
    config.choice(config.first("version", "format"), ("gemm",), "gemm")
    return Recipe(packings.awq, _int4_groups(config))


def _compressed_tensors(group: Config, stored: Stored) -> Recipe:
    weights, inputs = group.section("weights"), group.section("input_activations")
    if weights is None:
        raise InvalidInputError(f"{group.where}weights is missing, but {stored.module} is quantized")
    if weights.values.get("actorder") in (True, "group", "dynamic"):
        raise weights.unsupported("actorder", "act-order scatters each group's columns, and can't be loaded")
    number, input_number = _number(weights), inputs and _number(inputs)
    if number not in ("float8", "float4", "int8", "int4"):
        raise weights.unsupported("num_bits", "only weights of 4 and 8 bits can be loaded")
    is_packed, is_symmetric = "weight_packed" in stored, weights.need("symmetric", bool, True)
    if not is_symmetric and not (number == "int4" and is_packed):
        raise weights.unsupported("symmetric", "only packed int4 weights can have zero points")

    if number == "float4":
        if weights.count("group_size") == 32:
            return Recipe(packings.mxfp4, MXFP4)
        return Recipe(packings.compressed_nvfp4, NVFP4, "nvfp4" if inputs else None)
    format = _strategy(weights, "e4m3" if number == "float8" else number)
    is_static = inputs is not None and not inputs.values.get("dynamic")
    is_by_token = inputs is not None and inputs.values.get("strategy") in ("token", "tensor")
    if number == "float8":
        return Recipe(packings.fp8, format, FP8_QUANTS.get(format) if is_by_token else None, is_static)
    if number == "int8":
        is_w8a8 = inputs is not None and input_number == "int8" and inputs.need("symmetric", bool, True)
        return Recipe(packings.int8_in_words if is_packed else packings.int8, format, "int8" if is_w8a8 else None)
    if not is_symmetric:
        return Recipe(packings.asymmetric_int4_in_words, format)
    unpack = packings.int4_in_words if is_packed else packings.int4_in_bytes
    return (
        Recipe(unpack, format, "w4a8", is_static)
        if input_number == "float8" and is_by_token
        else Recipe(unpack, format)
    )


def _number(arguments: Config) -> str:
    return f"{arguments.choice('type', ('int', 'float'), 'int')}{arguments.need('num_bits', int, 8)}"


def _strategy(weights: Config, element: str) -> Format:
    strategy = weights.choice("strategy", ("tensor", "channel", "group", "block"))
    if strategy == "block":
        return Format(element, weights.need("block_structure", Block))
    if strategy == "group":
        return Format(element, (1, weights.need("group_size", BlockSide)))
    return Format(element, (1 if strategy == "channel" else None, None))


def _int4_groups(config: Config) -> Format:
    if config.need("bits", int) != 4:
        raise config.unsupported("bits", "only 4 can be loaded")
    is_by_row = config.need("group_size", int) == -1
    return Format("int4", (1, None if is_by_row else config.need("group_size", BlockSide)))


METHODS: dict[str, Callable[[Config, Stored], Recipe]] = {
    "fp8": _fp8,
    "compressed-tensors": _compressed_tensors,
    "modelopt": _modelopt,
    "w4afp8": _w4afp8,
    "gptq": _gptq,
    "awq": _awq,
    "mxfp4": lambda config, stored: Recipe(packings.mxfp4, MXFP4),
}
