"""Chooses the config of one grouped GEMM by a formula, and makes any config legal."""

import math
from typing import Annotated, Literal

import msgspec
import torch
from msgspec.structs import replace

from moe_dispatch import Format
from moe_dispatch.backend import Problem
from moe_dispatch.ops.sizes import ACTIVATION_GROUP, next_power_of_2

from . import hardware

Step = Literal["up", "down"]
STEPS: tuple[Step, Step] = ("up", "down")
Size = Annotated[int, msgspec.Meta(gt=0)]
MIN_K = 32
MIN_LOW_RANK_WIDTH = 64  # A transposed factor's rows are as wide as the tile, and `add_low_rank` needs 128 bytes.
MAX_SUMS_PER_THREAD = 128  # More fp32 accumulators spill out of 255 registers.
# The tables' names for the fields of a config.
KEYS = {"m": "BLOCK_SIZE_M", "n": "BLOCK_SIZE_N", "k": "BLOCK_SIZE_K", "group_m": "GROUP_SIZE_M"}
KEYS |= {"warps": "num_warps", "stages": "num_stages"}
OPTIONAL_KEYS = {"swap": "SWAP_AB", "tma": "USE_TMA", "span": "TILES_PER_PROGRAM"}


class GemmConfig(msgspec.Struct, frozen=True, omit_defaults=True, rename=KEYS | OPTIONAL_KEYS):
    m: Size
    n: Size  # gate and up together, as in vLLM's and SGLang's tables
    k: Size
    group_m: Size
    warps: Size
    stages: Size
    swap: bool = False
    tma: bool = False
    span: Size = 1

    def __str__(self) -> str:
        extras = ", swapped" * self.swap + ", TMA" * self.tma + f", {self.span} a program" * (self.span > 1)
        return f"{self.m}x{self.n}x{self.k}, {self.warps} warps, {self.stages} stages{extras}"


def default_config(problem: Problem, step: Step) -> GemmConfig:
    """Returns the config of a formula that was fitted to searches on an H100."""
    rows, format, is_hopper = problem.rows_per_expert, problem.format, problem.target.architecture == "sm90"
    quantized, k = format is not None, 128 if format else 64
    narrow = step == "down" and quantized and problem.intermediate <= 4 * k
    crowded = hardware.has_only_mma_sync(problem.target)  # Hopper's largest tiles would spill.
    if scales_first(problem):  # On the left, decoded weights stay in registers.
        m = 16 if rows <= 8 else 32 if rows <= 40 else 64 if rows <= 96 or narrow else 128
        k = 64 if m == 128 or (m == 64 and (step == "down" or crowded or not is_4bit(problem))) else 128
        by_bits = format and format.element == "e4m3" and not hardware.has_fp8(problem.target)  # It takes registers.
        n = 64 if by_bits and step == "down" and m >= 64 else 128
        warps = 8 if m == 128 and crowded else 4
        stages = 3 if m == 128 or (narrow and m < 64) else 4
        return GemmConfig(m, n, k, 16, warps, stages, swap=True, tma=True, span=4 if narrow else 1)
    if rows <= 16:  # Memory is the bound.
        m, stages = 16 if rows <= 8 else 32, 5 if step == "up" and quantized else 3
        return GemmConfig(m, 128, 128, 16, 4, stages, swap=True, tma=True, span=2 if narrow else 1)
    if not is_hopper and not multiplies_quantized(problem):
        k = 64  # The decoded weights of a whole step are held in registers.
    if step == "down" and quantized:  # Two programs share an SM, so one scales while the other multiplies.
        warps = 8 if crowded and not (multiplies_quantized(problem) or is_row_scaled(format)) else 4
        return GemmConfig(64, 128, k, 16, warps, 4, tma=True, span=(4 if rows <= 96 else 8) if narrow else 1)
    # 128 rows of 8-bit weights spill without wgmma, or with fine scales.
    if rows <= 96 or (quantized and not is_hopper) or has_fine_scales(format):
        return GemmConfig(64, 256, k, 16, 8, 4) if quantized else GemmConfig(64, 128, k, 16, 4, 3, tma=True)
    return GemmConfig(128, 128 if crowded else 256, k, 16, 8, 4, tma=step == "down")


def legalize(tile: GemmConfig, problem: Problem, step: Step) -> GemmConfig:
    """Returns the nearest config that compiles and fits here. Tables may come from other cards, kernels or formats."""
    halves = weights_per_tile(problem, step)
    outputs, inputs = matrix_shape(problem, step)
    max_k = min(256, max(MIN_K, next_power_of_2(inputs)))
    if (run := scale_run(problem, ACTIVATION_GROUP)) >= MIN_K and problem.format and not scales_first(problem):
        max_k = min(max_k, run)  # A step along K then has one scale, which multiplies its sums.
    min_n = MIN_LOW_RANK_WIDTH if "lora" in problem.features else 16
    tile = GemmConfig(
        m=power_between(tile.m, 16, 256),
        n=power_between(tile.n // halves, min_n, min(256, next_power_of_2(outputs))) * halves,
        k=power_between(tile.k, MIN_K, max_k),
        group_m=min(tile.group_m, 64),
        warps=power_between(tile.warps, 2, 8),
        stages=min(tile.stages, 8),
        swap=tile.swap,
        tma=tile.tma and hardware.has_tma(problem.target),
        span=min(tile.span, 64) if step == "down" else 1,
    )
    if "lora" in problem.features and tile.m * tile.n // halves <= 16 * 64:
        tile = replace(tile, warps=min(tile.warps, 4))  # With 8, wgmmas are 8 wide, which ptxas 12.8 gets wrong too.
    max_sums, is_strided = MAX_SUMS_PER_THREAD, "strided_weights" in problem.features
    if problem.dtype == torch.float32 and not multiplies_quantized(problem):
        # Without tensor cores a step is unrolled into scalar products, and its operands need registers too.
        tile, max_sums = replace(tile, k=32, swap=False, tma=False), 32
    elif problem.format and not (scales_first(problem) and tile.swap) and (halves == 1 or is_strided):
        max_sums //= 2  # A whole step's product, or transposed weights, are held beside the total.
    while tile.m * tile.n > max_sums * 32 * tile.warps:
        tile = replace(tile, warps=2 * tile.warps) if tile.warps < 8 else _halved(tile, halves)
    while shared_memory(tile, problem, step) > hardware.SHARED_MEMORY[problem.target.architecture]:
        if tile.span > 1:
            tile = replace(tile, span=1)
        elif tile.stages > 3:
            tile = replace(tile, stages=tile.stages - 1)
        else:
            tile = replace(tile, k=tile.k // 2) if tile.k > 64 else _halved(tile, halves)
    return tile


def shared_memory(tile: GemmConfig, problem: Problem, step: Step) -> int:
    """Returns the bytes that Triton allocates, estimated from above."""
    x_bytes = 1 if multiplies_quantized(problem) else problem.dtype.itemsize
    scale_bytes = 4 * (1 + ("zero_points" in problem.features)) * tile.n * (tile.k // run_of(tile, problem))
    scales = 4 * tile.m + scale_bytes if problem.format else 0
    loop = tile.stages * (tile.k * (tile.m * x_bytes + tile.n * weight_bits(problem) // 8) + scales)
    if problem.format and (x_bytes > 1 or "strided_weights" in problem.features):
        loop += tile.n * tile.k * x_bytes  # Decoded or transposed weights pass through once more.
    stored_bytes = 4 if step == "up" and problem.format else problem.dtype.itemsize
    width = tile.n // weights_per_tile(problem, step)
    store, low_rank = tile.m * width * stored_bytes, 128 * (tile.m + width) if "lora" in problem.features else 0
    # Across tiles, Triton may pipeline a low-rank term's operands too.
    return 3072 + (loop + store + tile.stages * low_rank if tile.span > 1 else max(loop, store, low_rank))


def multiplies_quantized(problem: Problem) -> bool:
    """Tells whether both operands go to the tensor cores in 8 bits. Else weights are decoded to `hidden`'s dtype."""
    stored, allowed = problem.format, problem.activation_format
    if not stored or not allowed or scales_first(problem) or scale_run(problem, ACTIVATION_GROUP) < MIN_K:
        return False
    return stored.element == "int8" or hardware.has_fp8(problem.target)


def must_drain(tile: GemmConfig, problem: Problem) -> bool:
    """Tells whether wgmma takes decoded weights from registers, and adds to the total with nothing waiting for it.

    Triton 3.6 to 3.8 then let the next step overwrite those registers while they are read (its issue 9433).
    """
    scaled_first = run_of(tile, problem) < tile.k
    scaled_last = is_row_scaled(problem.format) and not multiplies_quantized(problem)
    return problem.target.architecture == "sm90" and tile.warps >= 4 and tile.swap and (scaled_first or scaled_last)


def deal(tile: GemmConfig, problem: Problem, width: int) -> int:
    """Returns the kernel's DEAL. wgmma's activations must then pass through registers, which slows a tall tile."""
    takes_mma_sync = hardware.has_only_mma_sync(problem.target) or tile.warps < 4 or width < 64
    pays = tile.m <= 64 or "strided_weights" in problem.features  # Transposed weights would spill otherwise.
    columns = 8 if takes_mma_sync else 2 if problem.target.architecture == "sm90" and pays else 0
    return columns if scales_first(problem) and tile.swap else 0


def halves_last_tile(tile: GemmConfig, problem: Problem) -> bool:
    """Tells whether gate and up get a second tile, half as tall. Without it, up to a third of the rows are padding."""
    return scales_first(problem) and tile.swap and tile.m == 128 and problem.target.architecture == "sm90"


def run_of(tile: GemmConfig, problem: Problem) -> int:
    """Returns the kernel's RUN. With only one in a step, Triton sends decoded weights through shared memory."""
    return scale_run(problem, tile.k // 2 if scales_first(problem) else tile.k)


def scales_first(problem: Problem) -> bool:
    """Tells whether scales multiply the decoded weights. With a row's own groups, scaling the sums would cost more."""
    height, width = problem.format.block if problem.format else (None, None)
    return is_4bit(problem) or (height == 1 and width is not None)


def is_row_scaled(format: Format | None) -> bool:
    return format is not None and format.block[1] is None


def has_fine_scales(format: Format | None) -> bool:
    """Tells whether scales change both from step to step and among a tile's weight rows."""
    return format is not None and not is_row_scaled(format) and (format.block[0] or 128) < 128


def weight_bits(problem: Problem) -> int:
    return problem.format.bits if problem.format else 8 * problem.dtype.itemsize


def is_4bit(problem: Problem) -> bool:
    return weight_bits(problem) == 4


def scale_run(problem: Problem, columns: int) -> int:
    """Returns how many neighbours are sure to share a scale, in an aligned step of this many columns."""
    return math.gcd(columns, (problem.format and problem.format.block[1]) or columns)


def most_row_blocks(problem: Problem, height: int) -> int:
    """Returns enough for any routing, whose counts stay on the device."""
    count = problem.tokens * problem.slots_per_token
    return (count + min(count, problem.experts + problem.shared) * (height - 1)) // height


def weights_per_tile(problem: Problem, step: Step) -> int:
    return 2 if step == "up" and "ungated" not in problem.features else 1


def matrix_shape(problem: Problem, step: Step) -> tuple[int, int]:
    return (problem.intermediate, problem.hidden) if step == "up" else (problem.hidden, problem.intermediate)


def _halved(tile: GemmConfig, halves: int) -> GemmConfig:
    return replace(tile, n=tile.n // 2) if tile.n >= tile.m and tile.n > 16 * halves else replace(tile, m=tile.m // 2)


def power_between(size: int, low: int, high: int) -> int:
    return 1 << (max(low, min(size, high)).bit_length() - 1)
