"""`python -m tests.support.compile_ahead sm80` compiles the real launches for a GPU that need not be here.

With `formula` after the architecture, it compiles the formula's configs for every format instead.
With `training`, it compiles the largest tiles of a training step.
With `lora`, it compiles the kernels that add a low-rank term.
With `older`, it compiles the builds for older cards, as the parity suite runs them on that GPU.
It is a program because a process that has Triton's interpreter on can't compile.
"""

import json
import re
import subprocess
import sys
import tempfile
from dataclasses import replace
from itertools import product
from unittest.mock import Mock, patch

import torch
import triton

from moe_dispatch import Activation, ExpertWeights, Format, QuantizedTensor, explain, ops
from moe_dispatch.backend import Backward, RoutingRule, Target
from moe_dispatch.layer.lora import Factors
from moe_dispatch.ops import conversion_kernels, with_kernels
from moe_dispatch.ops.launch import Launch, sample_call
from moe_dispatch.quant.schemes import SCHEMES
from moe_dispatch.quant.tensor import quantize
from moe_dispatch_backends.cutlass.blackwell import BlackwellLayer
from moe_dispatch_backends.triton import backward, routing, tiles
from moe_dispatch_backends.triton.compilers import AbsentGPU
from moe_dispatch_backends.triton.kernels.grouped import grouped_down
from moe_dispatch_backends.triton.kernels.operands import LowRank
from moe_dispatch_backends.triton.layer import TritonLayer
from moe_dispatch_backends.triton.plan import GemmPlan
from tests.support import older_builds
from tests.support.tiles import FOREIGN

WITH_FORMULA = ("sm80", "sm89", "sm90")  # Their usual layers are compiled in every format.


def empty(*shape, dtype=torch.bfloat16):
    return torch.empty(shape, dtype=dtype, device="meta")


def launches(architecture):
    plain = ExpertWeights(empty(32, 1024, 1024), empty(32, 1024, 512))
    gpt_oss = ExpertWeights(
        empty(33, 2880, 5760).mT,
        empty(33, 2880, 2880).mT,
        activation=Activation(alpha=1.702, limit=7.0, up_offset=1.0),
        bias13=empty(33, 5760),
        bias2=empty(33, 2880),
        interleaved=True,
        shared=1,
    )
    fp32 = plain.dequantize(torch.float32)
    int4 = plain.dequantize(torch.float16).quantize("w4a16")
    by_row = Format("e4m3", (1, None))
    data = (empty(8, 1024, 1536, dtype=torch.float8_e4m3fn).mT, empty(8, 768, 1024, dtype=torch.float8_e4m3fn).mT)
    small_blocks = Format("e4m3", (1, 16))
    fine_fp8 = ExpertWeights(*(quantize(matrices, small_blocks) for matrices in (plain.w13, plain.w2)))
    transposed_fp8 = ExpertWeights(*(QuantizedTensor(d, empty(*d.shape[:2], 1), by_row) for d in data))
    usual = (
        (plain, (1, 16, 256, 4096)),
        (plain.quantize("fp8"), (1, 16, 256, 4096)),
        (plain.quantize("int8"), (4096,)),
        (plain.quantize("nvfp4"), (1, 4096)),
    )
    for weights, batches in (
        *(() if architecture in WITH_FORMULA else usual),
        (transposed_fp8, (4096,)),
        (fine_fp8, (16,)),
        (gpt_oss, (1, 4096)),
        (gpt_oss.quantize("mxfp4"), (16,)),
        (ExpertWeights(*(replace(m, zero_points=m.scales.to(torch.int8)) for m in (int4.w13, int4.w2))), (256,)),
        (gpt_oss.dequantize(torch.float16).quantize("fp8"), (4096,)),
        (fp32, (4096,)),
        (fp32.quantize("fp8"), (16,)),
    ):
        for tokens in batches:
            call = sample_call(explain(weights, tokens=tokens, k=8, device=architecture).problem)
            if weights.shared:
                call = replace(call, expert_map=empty(64, dtype=torch.int64), weight_on_input=True)
            yield from TritonLayer(weights).launches(call)

    one_step = ExpertWeights(empty(32, 128, 1024), empty(32, 1024, 64))  # the loop along K folds away
    for weights, name in ((plain.quantize("fp8"), "K of 256"), (plain, "147,456 bytes"), (one_step, "147,456 bytes")):
        problem = explain(weights, tokens=256, k=8, device=architecture).problem
        legal = (tiles.legalize(FOREIGN[name], problem, step) for step in ("up", "down"))
        yield from TritonLayer(weights).launches(sample_call(problem), GemmPlan(*legal, name))

    options = {"k": 8, "renormalize": True, "softcap": 30.0, "groups": 8, "top_groups": 4, "routed_scaling_factor": 1.0}
    rule = RoutingRule(target=Target(architecture=architecture), scoring="sigmoid", **options)
    with patch.object(routing, "start_all") as start_all:
        routing.route(empty(4, 1024), empty(1024), rule)
    yield from start_all.call_args.args[0]

    if architecture == "sm100":
        yield from around_cutlass(plain.quantize("fp8"))
    yield from conversions(Target(architecture=architecture))
    yield from of_ops(with_e4m3=architecture != "sm80")


def formula_launches(architecture):
    """Gives each distinct kernel that multiplies, by a name. A regime's most rows take its largest tile."""
    wide, narrow = (ExpertWeights(empty(64, 2 * width, 4096), empty(64, 4096, width)) for width in (1536, 384))
    regimes = [(wide, tokens, tiles.STEPS) for tokens in (1, 128, 768, 4096)] + [(narrow, 4096, ["down"])]
    found = {}
    # On sm89, formats without e4m3 take sm80's instructions, in tiles that are no larger.
    quants = [name for name in SCHEMES if architecture != "sm89" or name.startswith(("fp8", "nvfp4"))]
    cases = [
        (quant, floats.quantize(quant) if quant else floats, *regime)
        for quant, (floats, *regime) in product((None, *quants), regimes)
    ]
    mxfp8, int8 = wide.quantize("fp8_w8a16", group_size=32), wide.quantize("w8a16", group_size=128)
    int8 = int8.with_matrices([replace(matrices, scales=matrices.scales.half()) for matrices in int8.matrices()])
    cases += [("mxfp8", mxfp8, 768, ["down"]), ("mxfp8", mxfp8, 4096, tiles.STEPS), ("int8 groups", int8, 768, ["up"])]
    for quant, weights, tokens, steps in cases:
        layer, problem = TritonLayer(weights), explain(weights, tokens=tokens, k=8, device=architecture).problem
        for launch, step in product(layer.launches(sample_call(problem)), steps):
            if launch.kernel.__name__.endswith(step):
                found.setdefault(f"{quant} {step}: {getattr(layer.plan(problem), step)}", launch)
    return found


def training_launches(architecture):
    """Gives the GEMMs that train floats, and those that train a factor beside packed experts."""
    floats, found = ExpertWeights(empty(8, 1024, 1024), empty(8, 1024, 512)), []
    factors = Factors(a2=empty(8, 16, 512), b2=empty(8, 1024, 16))
    for weights, lora, learned in ((floats, Factors(), "w13"), (floats.quantize("w4a16"), factors, "b2")):
        call = replace(sample_call(explain(weights, tokens=4096, k=2, device=architecture).problem), lora=lora)
        asked = Backward(call=call, wanted=frozenset({"hidden", "topk_weights", learned}), kept=empty(4096, 2, 1024))
        with patch.object(backward, "start_all", lambda launches, *_: found.extend(launches)):
            backward.BackwardPass(TritonLayer(weights), asked).run()
    return [launch for launch in found if launch.kernel.__name__.startswith("grouped")]


def lora_launches(architecture):
    """Gives the GEMMs that add a low-rank term to narrow experts: the down projection, and both that go back."""
    found = []
    wide, spanning = tiles.GemmConfig(16, 256, 64, 1, 4, 3, swap=True), tiles.GemmConfig(256, 64, 64, 1, 4, 4, span=4)
    crowded = tiles.GemmConfig(16, 128, 64, 1, 8, 3, swap=True)
    cases = ((256, 9, 24, None), (256, 9, 8, wide), (256, 4096, 32, spanning), (16, 9, 32, crowded))
    for hidden, tokens, rank, tile in cases:
        layer = TritonLayer(ExpertWeights(empty(8, 128, hidden), empty(8, hidden, 64)))
        problem = explain(layer.weights, tokens=tokens, k=2, device=architecture).problem
        lora = Factors(empty(8, rank, hidden), empty(8, 128, rank), empty(8, rank, 64), empty(8, hidden, rank))
        call = replace(sample_call(replace(problem, features=problem.features | {"lora"})), lora=lora)
        forced = tile and GemmPlan(*(tiles.legalize(tile, call.problem, step) for step in tiles.STEPS), "")
        found += [launch for launch in layer.launches(call, forced) if launch.kernel is grouped_down]
    with patch.object(backward, "start_all", lambda launches, *_: found.extend(launches)):
        backward.BackwardPass(layer, Backward(call=call, wanted=frozenset({"hidden"}), kept=empty(9, 2, 128))).run()
    return [launch for launch in found if any(isinstance(argument, LowRank) for argument in launch.arguments)]


def conversions(target):
    """The formats take turns, since they compile alike for every card but in how they round to e4m3."""
    source, ids = empty(3, 200, 288), empty(4, 2, dtype=torch.int32)
    for quant in {80: ("fp8", "nvfp4"), 90: ("fp8", "mxfp4"), 120: ("int8", "w12a16")}.get(
        target.capability, ("w4a16",)
    ):
        with patch.multiple(conversion_kernels, start_all=(start_all := Mock()), target_of=lambda device: target):
            conversion_kernels.convert([source], [quantize(source, SCHEMES[quant].weights)], ids, 1, None)
        yield from start_all.call_args.args[0]


def around_cutlass(weights):
    call = sample_call(explain(weights, tokens=16, k=8, device="sm100").problem)
    with patch("moe_dispatch_backends.cutlass.native.num_sms", return_value=148):
        return [launch for launch in BlackwellLayer(weights, Mock())._launches(call) if isinstance(launch, Launch)]


def of_ops(with_e4m3):
    ids, rows = empty(4, 2, dtype=torch.int64), empty(8, 200, dtype=torch.float32)
    alignment = ops.align(ids, 3)
    with patch.object(with_kernels, "_start") as start:
        with_kernels.align(ids, 3, 0, None)
        with_kernels.problem_sizes(alignment.offsets, 1, 256, True)
        with_kernels.permute(rows.to(torch.float8_e4m3fn), alignment, 1)
        with_kernels.transpose_scales(rows, alignment)
        if with_e4m3:
            with_kernels.quantize(rows, whole_row=True)
    return [call.args[0] for call in start.call_args_list]


def branches_while_reading_registers(ptx):
    """Whether a wgmma that takes its left operand from registers can outlast its turn of a loop."""
    marks = re.finditer(r"(?P<R>mma_async\S* \{[^}]*\}, \{)|(?P<W>wait_group\S*aligned\s+0)|(?P<B>bra\S*\s+\$L)", ptx)
    return "RB" in "".join(mark.lastgroup for mark in marks)


def last_swizzles(ttgir):
    """Returns the swizzles' widths of the operands that the last wgmma takes from shared memory."""
    widths = dict(re.findall(r"(#shared\d*) = .*swizzlingByteWidth = (\d+)", ttgir))
    *_, last = "", *re.findall(r"warp_group_dot .*", ttgir)
    return [int(widths[layout]) for layout in re.findall(r"#shared\d*", last)]


def dump(kernel, option):
    with tempfile.NamedTemporaryFile() as file:
        file.write(kernel.asm["cubin"]), file.flush()
        return subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, option, file.name], text=True)


def stack_bytes(kernel):
    return int(re.search(r"STACK:(\d+)", dump(kernel, "-res-usage"))[1])


def older_facts(architecture):
    target, weights = Target(architecture=architecture), ExpertWeights(empty(8, 512, 256), empty(8, 256, 256))
    for stored in (weights.quantize("fp8"), weights.quantize("w4a16")):
        call = sample_call(explain(stored, tokens=64, k=2, device=architecture).problem)
        up = next(launch for launch in TritonLayer(stored).launches(call) if launch.kernel.__name__.endswith("up"))
        kernel = up.start(target, only_compile=True)
        yield {
            "ptx": older_builds.architecture_of(kernel),
            "cubin": re.search(r"\.(sm_\d+)a?\.cubin", dump(kernel, "-lelf"))[1],
            "instructions": sorted(set(re.findall(r"\b(mma\.sync|wgmma|cp\.async\.bulk)", kernel.asm["ptx"]))),
        }


def facts_of(kernel):
    ptx = kernel.asm["ptx"]
    return {
        "name": kernel.name,
        "shared": kernel.metadata.shared,
        "stack": stack_bytes(kernel),
        "tensor_cores": "mma" in ptx,
        "may_overwrite_operand": branches_while_reading_registers(ptx),
        "wgmma_widths": sorted(set(map(int, re.findall(r"mma_async\S*\.m64n(\d+)", ptx)))),
        "last_swizzles": last_swizzles(kernel.asm["ttgir"]),
    }


if __name__ == "__main__":
    target = Target(architecture=sys.argv[1])
    triton.runtime.driver.set_active(AbsentGPU(target.capability))
    if "formula" in sys.argv:
        named = formula_launches(target.architecture)
        facts = {name: facts_of(launch.start(target, only_compile=True)) for name, launch in named.items()}
    elif "older" in sys.argv:
        older_builds.install()
        facts = {name: list(older_facts(name)) for name in older_builds.ARCHITECTURES}
    else:
        chosen = {"training": training_launches, "lora": lora_launches}.get(sys.argv[-1], launches)
        facts = [facts_of(launch.start(target, only_compile=True)) for launch in chosen(target.architecture)]
    json.dump(facts, sys.stdout)
