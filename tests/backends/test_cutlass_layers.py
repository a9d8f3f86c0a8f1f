"""What the CUTLASS backends hand to their native code, on any machine.

Stand-ins take the native functions' place, and compute from nothing but the structs that they are given.
"""

import ctypes
import math
import re
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch

from moe_dispatch import Activation, Format
from moe_dispatch.backend import Target
from moe_dispatch.testing.cases import make_case
from moe_dispatch.testing.suite.checks import check_accepted
from moe_dispatch_backends import cutlass
from moe_dispatch_backends.cutlass import blackwell, builder, hopper
from moe_dispatch_backends.cutlass.layer import NativeLaunch
from tests.support.backends import DEVICE, UNDER_TEST

pytestmark = pytest.mark.skipif(DEVICE.type != "cpu", reason="the stand-ins read host memory")
E4M3, FLOATS = torch.float8_e4m3fn, (torch.bfloat16, torch.float16, torch.float32)
BLOCKS, GROUPS = Format("e4m3", (128, 128)), Format("e4m3", (1, 128))


def at(address, dtype, *shape, row_bytes=None):
    """The memory at an address, as a vector or a matrix."""
    *rows, width = shape
    stride = row_bytes // dtype.itemsize if row_bytes else width
    size = ((math.prod(rows) - 1) * stride + width) * dtype.itemsize
    flat = torch.frombuffer((ctypes.c_byte * size).from_address(address), dtype=dtype)
    return flat.as_strided(shape, (stride, 1)[-len(shape) :])


def experts_of(gemm):
    bounds = at(gemm.bounds, torch.int32, gemm.experts + 1).tolist()
    return [(e, bounds[e], bounds[e + 1] - bounds[e]) for e in range(gemm.experts) if bounds[e + 1] > bounds[e]]


def on_blackwell(gemm, dtype):
    n, k = gemm.outputs, gemm.width
    for expert, first, rows in experts_of(gemm):
        weight_scales = at(gemm.weight_scales + 4 * expert * (n // 128) * (k // 128), torch.float32, n // 128, k // 128)
        weights = BLOCKS._decode(at(gemm.weights + expert * n * k, E4M3, n, k), weight_scales)
        scales = at(gemm.input_scales + 4 * first * k // 128, torch.float32, rows, k // 128)  # as they are
        inputs = GROUPS._decode(at(gemm.inputs + first * k, E4M3, rows, k), scales)
        at(gemm.out + first * n * dtype.itemsize, dtype, rows, n).copy_(inputs @ weights.T)


def on_hopper(gemm, is_down, is_int4):
    n, k, steps = gemm.outputs, gemm.width, -(-gemm.width // 128)
    assert at(gemm.tiles_taken, torch.int32, 1).item() == 0
    at(gemm.tiles_taken, torch.int32, 1).fill_(99)

    def project(inputs, half, expert):
        data, scales = half.data + expert * half.expert_bytes, half.scales + expert * half.scale_expert_bytes
        assert data % 16 == half.row_bytes % 16 == 0
        if is_int4:
            dtype, groups = FLOATS[half.scale_type], ((steps - 1) >> half.scale_shift) + 1
            assert scales % 16 == half.scale_step_bytes % 16 == 0 and half.scale_output_bytes == dtype.itemsize
            grid = at(scales, dtype, groups, n, row_bytes=half.scale_step_bytes)
            format = Format("int4", (1, 128 << half.scale_shift))
            weights = format._decode(at(data, torch.uint8, n, k // 2, row_bytes=half.row_bytes), grid.T)
        else:
            grid = at(scales, torch.float32, -(-n // 128), steps, row_bytes=half.scale_output_bytes)
            weights = BLOCKS._decode(at(data, E4M3, n, k, row_bytes=half.row_bytes), grid)
        return inputs @ weights.T + (at(half.bias + 4 * expert * n, torch.float32, n) if half.bias else 0)

    for expert, first, rows in experts_of(gemm):
        tokens = at(gemm.slot_of_row + 4 * first, torch.int32, rows) // gemm.slots_per_token
        sources = range(first, first + rows) if is_down else tokens.tolist()
        data, groups = torch.stack([at(gemm.inputs + s * k, E4M3, k) for s in sources]), 1 if is_int4 else steps
        scales = at(gemm.input_scales + 4 * first * groups, torch.float32, groups, rows).T  # transposed
        inputs = Format("e4m3", (1, None if is_int4 else 128))._decode(data, scales)
        gate, up = (project(inputs, half, expert) for half in gemm.halves)
        if is_down:
            at(gemm.out + 2 * first * n, FLOATS[gemm.out_type], rows, n).copy_(gate)
        elif is_int4:
            at(gemm.out + 4 * first * n, torch.float32, rows, n).copy_(activate(gemm.activation, gate, up))
        else:
            data, scales = GROUPS.encode(activate(gemm.activation, gate, up))
            at(gemm.out + first * n, E4M3, rows, n).copy_(data)
            at(gemm.out_scales + 4 * first * scales.shape[1], torch.float32, *scales.T.shape).copy_(scales.T)


def activate(form, gate, up):
    def cap(x, limit):
        return limit * torch.tanh(x / limit) if limit else x

    gate = gate.clamp(max=form.limit_before)
    opened = cap(gate, form.gate_cap) * torch.sigmoid(gate * (form.linear + form.cubic * gate**2))
    return opened.clamp(max=form.limit_after) * (
        cap(up.clamp(-form.up_limit, form.up_limit), form.up_cap) + form.up_offset
    )


NATIVE = {
    ("fp8", "sm90"): (lambda g: on_hopper(g, False, False), lambda g: on_hopper(g, True, False)),
    ("w4a8", "sm90"): (lambda g: on_hopper(g, False, True), lambda g: on_hopper(g, True, True)),
    ("fp8", "sm100"): (lambda g: on_blackwell(g, torch.float32), lambda g: on_blackwell(g, torch.bfloat16)),
}


@pytest.fixture
def stand_in(install, monkeypatch):
    """Installs a CUTLASS backend as it is on an architecture."""

    def make(quant, architecture):
        gate_up, down = NATIVE[quant, architecture]
        library = SimpleNamespace(architecture=architecture, load=lambda: SimpleNamespace(gate_up=gate_up, down=down))
        backend = {"fp8": cutlass.CutlassFp8, "w4a8": cutlass.CutlassW4a8}[quant](library)
        backend.capabilities, backend.is_compiled = replace(backend.capabilities, architectures=None), lambda _: True
        monkeypatch.setattr(cutlass, "target_of", lambda device: Target(architecture=architecture))
        monkeypatch.setattr(NativeLaunch, "start", lambda launch, target: launch.function(launch.arguments))
        install(backend, UNDER_TEST["torch"])
        return backend.name

    return make


@pytest.mark.parametrize(("quant", "architecture"), NATIVE)
@pytest.mark.parametrize("combine", [True, False])
def test_a_layer(stand_in, quant, architecture, combine):
    options = {"routed_scaling_factor": 2.5, "expert_map": torch.tensor([2, -1, 0, 3]), "combine": combine}
    form = Activation(alpha=1.702, limit=0.7, up_offset=1.0)
    case = make_case(11, hidden=384, intermediate=256, quant=quant, shared=1, activation=form, **options)
    check_accepted(case, stand_in(quant, architecture))


@pytest.mark.parametrize("quant", ["fp8", "w4a8"])
@pytest.mark.parametrize(
    "activation",
    ["gelu_tanh", Activation(limit=0.5, clamp_after=True), Activation(gate_cap=0.8, up_cap=2.0)],
    ids=["gelu_tanh", "clamp last", "soft cap"],
)
def test_what_only_hopper_takes(stand_in, quant, activation):
    options = {"bias": True, "interleaved": True, "weight_on_input": True, "dtype": torch.float16}
    case = make_case(7, hidden=160, intermediate=192, quant=quant, activation=activation, **options)
    check_accepted(case, stand_in(quant, "sm90"))


def test_static_scales(stand_in):
    case = make_case(7, quant="w4a8")
    case.weights.input_scales = (torch.tensor(2 / 448), torch.tensor([0.25 / 448]))
    check_accepted(case, stand_in("w4a8", "sm90"))


def test_scales_that_are_not_transposed_would_be_caught(stand_in, monkeypatch):
    def gather_only(scales, out, order, slots):
        return hopper.steps.permute_rows(scales, out, order, slots.per_token)

    monkeypatch.setattr(hopper.steps, "transpose_scales", gather_only)
    with pytest.raises(AssertionError, match="too far"):
        check_accepted(make_case(11, quant="fp8"), stand_in("fp8", "sm90"))


@pytest.mark.parametrize(
    ("file", "name", "mirror"),
    [
        ("sm90/arguments.cuh", "Matrices", hopper.Matrices),
        ("sm90/arguments.cuh", "Activation", hopper.ActivationForm),
        ("sm90/arguments.cuh", "Gemm", hopper.Gemm),
        ("fp8_sm100.cu", "Gemm", blackwell.Gemm),
    ],
)
def test_the_structs_mirror_the_sources(file, name, mirror):
    kinds = {"int": ctypes.c_int, "Float": ctypes.c_int, "int64_t": ctypes.c_int64, "float": ctypes.c_float}
    kinds |= {"Matrices": hopper.Matrices * 2, "Activation": hopper.ActivationForm}
    source = re.sub("//.*", "", (builder.SOURCES / file).read_text())
    fields = []
    for kind, names in re.findall(
        r"(\w+\*?) ([\w, ]+)(?:\[2\])?;", re.search(rf"struct {name} {{(.*?)}}", source, re.S)[1]
    ):
        fields += [(field, ctypes.c_void_p if "*" in kind else kinds[kind]) for field in names.split(", ")]
    assert list(mirror._fields_) == fields
