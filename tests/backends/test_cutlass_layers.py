"""What the CUTLASS backends hand to their native code, on any machine.

Stand-ins take the native functions' place, and compute from nothing but the structs that they are given.
"""

import ctypes
import subprocess
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch

from moe_dispatch import Activation, ExpertWeights, Format, explain
from moe_dispatch.ops.launch import sample_call
from moe_dispatch.ops.sizes import cdiv
from moe_dispatch.runtime import registry
from moe_dispatch.testing.cases import make_case, same_bits
from moe_dispatch.testing.suite.checks import check_accepted, check_gradients
from moe_dispatch_backends import cutlass
from moe_dispatch_backends.cutlass import blackwell, builder, hopper, native, schedule, toolchain
from tests.support import hopper_library
from tests.support.backends import DEVICE, UNDER_TEST
from tests.support.hopper_cases import (
    ACTIVATIONS,
    KINDS,
    SCALE_LAYOUTS,
    check_uncounted_writes,
    each_decoder,
    each_kind_of_scale,
    every_kind,
    kinds,
    layer,
    with_scale_dtypes,
    with_scale_layout,
    with_small_tensors,
)
from tests.support.hopper_library import at

E4M3, BLOCKS, GROUPS = torch.float8_e4m3fn, Format("e4m3", (128, 128)), Format("e4m3", (1, 128))
SM100_TILES = ("swapped", "one_sm", "two_sms")
GPT_OSS = Activation(alpha=1.702, limit=0.7, up_offset=1.0)


def on_blackwell(gemm, dtype):
    n, k, bounds = gemm.outputs, gemm.width, at(gemm.expert_offsets, torch.int32, gemm.experts + 1).tolist()
    for expert, first in enumerate(bounds[:-1]):
        if not (rows := bounds[expert + 1] - first):
            continue
        weight_scales = at(gemm.weight_scales + 4 * expert * (n // 128) * (k // 128), torch.float32, n // 128, k // 128)
        weights = BLOCKS.decode(at(gemm.weights + expert * n * k, E4M3, n, k), weight_scales)
        scales = at(gemm.input_scales + 4 * first * k // 128, torch.float32, rows, k // 128)  # as they are
        inputs = GROUPS.decode(at(gemm.inputs + first * k, E4M3, rows, k), scales)
        at(gemm.out + first * n * dtype.itemsize, dtype, rows, n).copy_(inputs @ weights.T)


BLACKWELL_LIBRARY = SimpleNamespace(
    gate_up=lambda gemm: on_blackwell(gemm._obj, torch.float32),
    down=lambda gemm: on_blackwell(gemm._obj, torch.bfloat16),
)


@pytest.fixture
def stand_in(install, monkeypatch):
    """Installs the backend of a library as it is on an architecture, and gives its name."""
    if DEVICE.type != "cpu":
        pytest.skip("the stand-ins read host memory")
    monkeypatch.setattr(native, "launch", lambda function, *arguments, device: function(*arguments))
    monkeypatch.setattr(native, "num_sms", lambda device: 132)

    def make(name, architecture="sm90"):
        backend = {backend.name: backend for backend in cutlass.moe_dispatch_backends()}[f"cutlass_{name}"]
        stock = backend.variant_for

        def moved(problem):
            return replace(problem, target=replace(problem.target, architecture=architecture))

        def load(library):
            return hopper_library.library(library) if architecture == "sm90" else BLACKWELL_LIBRARY

        monkeypatch.setattr(builder.Library, "load", load)
        monkeypatch.setattr(cutlass.CutlassBackend, "is_compiled", lambda backend, target: True)
        backend.variant_for = lambda problem: stock(moved(problem))
        backend._schedule = lambda problem: type(backend)._schedule(backend, moved(problem))
        backend.capabilities = replace(backend.capabilities, architectures=None)
        install(backend, UNDER_TEST["torch"])
        return backend.name

    return make


@pytest.mark.parametrize("tokens", [1, 40])
def test_a_bound_call_on_hopper(stand_in, tokens, monkeypatch):
    case, name = layer(KINDS["awq"], tokens, 256, 128, routed_scaling_factor=2.5), stand_in("w4a16")
    case.weights.expert_map = torch.tensor([2, -1, 0, 3])
    check_accepted(case, name)
    monkeypatch.delattr(hopper.HopperLayer, "run")
    check_accepted(case.but(hidden=-case.hidden, ids=3 - case.ids), name)


@pytest.mark.parametrize("combine", [True, False])
def test_a_layer_on_blackwell(stand_in, combine):
    options = {"routed_scaling_factor": 2.5, "expert_map": torch.tensor([2, -1, 0, 3]), "combine": combine}
    case = make_case(11, hidden=384, intermediate=256, quant="fp8", shared=1, activation=GPT_OSS, **options)
    check_accepted(case, stand_in("fp8", "sm100"))


@pytest.mark.parametrize("chunks", [1, 2])
def test_the_trial_reaches_every_tile_on_blackwell(chunks, monkeypatch):
    """Its batches have 3, 48 and 200 rows for each expert."""
    monkeypatch.setattr(native, "num_sms", lambda device: 132)
    monkeypatch.setattr(blackwell, "tokens_that_fit", lambda problem, *_: cdiv(problem.tokens, chunks))
    weights, reached = make_case(experts=8).weights.quantize("fp8"), set()
    prepared = blackwell.BlackwellLayer(weights, SimpleNamespace(gate_up="gate_up", down="down"))
    for rows in (3, 48, 200):
        call = sample_call(explain(weights, tokens=4 * rows, k=2, device="sm100").problem)
        gemms = [step for step in prepared._launches(call) if isinstance(step, blackwell.NativeLaunch)]
        assert len(gemms) == 2 * chunks
        reached |= {(step.function, step.gemm.tile) for step in gemms}
    assert reached == {(gemm, tile) for gemm in ("gate_up", "down") for tile in range(len(SM100_TILES))}


def test_blackwell_follows_uncounted_writes_to_scales_that_are_not_fp32(stand_in):
    case = make_case(3, quant="fp8")
    packed = case.weights.quantize("fp8")
    w13, w2 = (replace(matrices, scales=matrices.scales.bfloat16()) for matrices in (packed.w13, packed.w2))
    tensors = {"w13": w13.scales, "w2": w2.scales}
    check_uncounted_writes(case.but(weights=ExpertWeights(w13, w2)), tensors, stand_in("fp8", "sm100"))


@kinds("bf16", "int4_g64", "fp8")
@pytest.mark.parametrize("tokens", [1, 11, 80])
def test_triton_goes_back_from_what_hopper_keeps(stand_in, install, kind, tokens, monkeypatch):
    monkeypatch.setattr(hopper, "_max_tokens", lambda *_: 48)  # Alone, such a chunk would get short tiles.
    name = stand_in(kind.library)
    install(*registry.installed().backends.values(), UNDER_TEST["triton"])
    check_gradients(layer(kind, tokens, 128, 128, experts=2, k=1), name, ["hidden", "scores"])


@every_kind
@pytest.mark.parametrize("combine", [True, False])
def test_a_layer_on_hopper(stand_in, kind, combine):
    options = {"routed_scaling_factor": 2.5, "expert_map": torch.tensor([2, -1, 0, 3]), "combine": combine}
    check_accepted(layer(kind, 11, 384, 256, shared=1, activation=GPT_OSS, **options), stand_in(kind.library))


@each_decoder
@pytest.mark.parametrize("activation", ACTIVATIONS.values(), ids=ACTIVATIONS)
def test_what_only_hopper_takes(stand_in, kind, activation):
    case = layer(
        kind, 7, 320, 192, activation=activation, bias=True, interleaved=activation.gated, weight_on_input=True
    )
    check_accepted(case, stand_in(kind.library))


@pytest.mark.parametrize("scores", [torch.bfloat16, torch.float16, torch.float64], ids=str)
def test_the_types_of_the_routing(stand_in, scores):
    case = make_case(7, expert_map=torch.tensor([2, -1, 0, 3], dtype=torch.int32))
    check_accepted(case.but(scores=case.scores.to(scores), ids=case.ids.long()), stand_in("w16a16"))


def test_a_short_last_chunk_is_quantized_like_the_others(stand_in, monkeypatch):
    monkeypatch.setattr(hopper, "_max_tokens", lambda problem, kind: 20)
    check_accepted(make_case(41, quant="fp8"), stand_in("fp8"))


def test_hidden_and_out_that_are_not_aligned(stand_in):
    case, backend = make_case(7), stand_in("w16a16")
    hidden, out = (torch.cat([case.hidden[0, :1], case.hidden.flatten()])[1:].view_as(case.hidden) for _ in range(2))
    assert same_bits(case.but(hidden=hidden).run(backend, out=out), check_accepted(case, backend))


@pytest.mark.parametrize("combine", [True, False])
def test_a_long_batch_goes_in_chunks(stand_in, combine, monkeypatch):
    lengths, run = [], hopper_library.run
    monkeypatch.setattr(hopper_library, "run", lambda *given: lengths.append(given[-1].tokens) or run(*given))
    monkeypatch.setattr(hopper, "_max_tokens", lambda *_: 64)
    check_accepted(make_case(130, shared=1, combine=combine), stand_in("w16a16"))
    assert lengths == [48, 48, 34]


def test_static_scales(stand_in):
    case = make_case(7, quant="w4a8")
    case.weights.input_scales = (torch.tensor(2 / 448), torch.tensor([0.25 / 448]))
    check_accepted(case, stand_in("w4a8"))


@pytest.mark.parametrize("group", [256, 1024, None])
def test_long_groups(stand_in, group):
    check_accepted(layer(KINDS["w4a8"]._replace(format=Format("int4", (1, group))), 7, 1312, 288), stand_in("w4a8"))


@each_kind_of_scale
@pytest.mark.parametrize("layout", SCALE_LAYOUTS)
def test_scales_at_other_strides(stand_in, kind, layout):
    check_accepted(with_scale_layout(layer(kind, 7, 320, 192), layout), stand_in(kind.library))


@kinds("fp8", "fp8_channel", "w4a8", "awq")
def test_scales_of_other_types(stand_in, kind):
    case = with_scale_dtypes(layer(kind, 7, 320, 192), (torch.float16, torch.float32, torch.bfloat16))
    check_accepted(case, stand_in(kind.library))


@each_decoder
def test_uncounted_writes_are_followed(stand_in, kind):
    check_uncounted_writes(*with_small_tensors(kind, 3, torch.float16, aligned=False), stand_in(kind.library))


def layout_assertions(struct):
    """Yields what must hold of a C++ struct, and of those in it, if this ctypes struct mirrors it."""
    name, fields = struct.__name__, dict(struct._fields_)
    yield f"static_assert(sizeof({name}) == {ctypes.sizeof(struct)});"
    yield f"{{ auto [{', '.join(fields)}] = {name}{{}}; }}"  # no other field hides in the padding
    for field, kind in fields.items():
        place, member = getattr(struct, field), f"decltype({name}::{field})"
        yield f"static_assert(offsetof({name}, {field}) == {place.offset} && sizeof({member}) == {place.size});"
        yield f"static_assert(std::is_floating_point_v<{member}> == {int(kind is ctypes.c_float)});"
        if issubclass(inner := kind._type_ if issubclass(kind, ctypes.Array) else kind, ctypes.Structure):
            yield from layout_assertions(inner)


def enum_assertions(enum, numbers):
    """Yields a switch, which the compiler refuses if it leaves a value out, and each value's number."""
    yield f"switch ({enum}{{}}) {{ {' '.join(f'case {enum}::{name}:' for name in numbers)}; }}"
    yield from (f"static_assert(int({enum}::{name}) == {number});" for name, number in numbers.items())


@pytest.mark.skipif(isinstance(toolchain.find("sm90"), str), reason="needs nvcc and the nvidia-cutlass package")
def test_the_compiler_lays_out_the_structs_and_enums_as_python_does(tmp_path):
    dtypes = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32, "e8m0": torch.float8_e8m0fnu}
    dtypes |= {"e4m3": E4M3, "int32": torch.int32, "int64": torch.int64, "uint8": torch.uint8, "int8": torch.int8}
    functions = {"sigmoid_form": "silu", "gelu": "gelu", "relu2": "relu2"}
    lines = [
        *(f"#include <{name}>" for name in ("cstddef", "type_traits", "sm90/arguments.cuh", "sm100/arguments.cuh")),
        "using namespace moe; void check() {",
        *(line for struct in (native.Layer, native.Call, native.GroupedGemm) for line in layout_assertions(struct)),
        *enum_assertions("Dtype", {name: native.DTYPES[dtype] for name, dtype in dtypes.items()}),
        *enum_assertions("Function", {name: native.FUNCTIONS[function] for name, function in functions.items()}),
        *enum_assertions("TileShape", {name: number for number, name in enumerate(SM100_TILES)}),
        "}",
    ]
    (tmp_path / "check.cpp").write_text("\n".join(lines))
    (tmp_path / "csrc").symlink_to(builder.SOURCES)
    command = [toolchain.find("sm90").nvcc, "-std=c++17", "-Xcompiler=-Werror=switch", "-Icsrc", "-c", "check.cpp"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize(("tokens", "ranks", "gemv"), [(1, 8, True), (2, 8, False), (2, 1, True)])
def test_a_rank_sorts_sooner_since_its_tokens_have_unequal_work(tokens, ranks, gemv):
    shapes = ((4096, 7168), (7168, 2048))
    weights = ExpertWeights(*(torch.empty(256 // ranks, *s, dtype=torch.bfloat16, device="meta") for s in shapes))
    places = torch.empty(256, dtype=torch.int32, device="meta")
    problem = explain(weights, tokens=tokens, k=8, quant="fp8", expert_map=places, device="sm90").problem
    assert schedule.of(problem, cutlass.CutlassFp8.kernels).gemv == gemv


@pytest.mark.parametrize(
    ("backend", "intermediate", "tokens", "block_m"),
    [
        (cutlass.CutlassW4a16, 4096, 128, 32),
        (cutlass.CutlassW4a16, 4096, 132, 128),
        (cutlass.CutlassW4a16, 7168, 64, 128),
        (cutlass.CutlassW12a16, 1024, 64, 32),
        (cutlass.CutlassW12a16, 2048, 64, 128),
        (cutlass.CutlassW12a16, 2048, 508, 128),
        (cutlass.CutlassW12a16, 2048, 512, 256),
        (cutlass.CutlassW4a16, 2048, 8192, 128),
    ],
)
def test_the_height_of_tiles_goes_by_the_rows_of_an_expert_and_its_width(backend, intermediate, tokens, block_m):
    shapes = ((2 * intermediate, 4096), (4096, intermediate))
    weights = ExpertWeights(*(torch.empty(8, *shape, dtype=torch.bfloat16, device="meta") for shape in shapes))
    problem = explain(weights, tokens=tokens, k=2, device="sm90").problem
    assert schedule.of(problem, backend.kernels).block_m == block_m


def test_a_schedule_has_the_fields_of_its_struct():
    assert list(schedule.Schedule._fields) == [name for name, _ in native.Schedule._fields_]


@pytest.mark.parametrize(
    ("quant", "intermediate", "tokens", "splits"),
    [
        ("fp8", 512, 128, 1),
        ("fp8", 512, 1152, 3),
        ("fp8", 640, 1152, 1),
        ("w4a16", 512, 1152, 1),
        ("fp8", 512, 2048, 4),
        ("fp8", 512, 2049, 2),
    ],
)
def test_splits_keep_narrow_fp8_rows_in_l2_and_halve_long_batches(quant, intermediate, tokens, splits):
    """A token's eight rows take 64 KiB. They have 16 N blocks, which don't make five splits."""
    shapes = ((2 * intermediate, 4096), (4096, intermediate))
    weights = ExpertWeights(*(torch.empty(16, *shape, dtype=torch.bfloat16, device="meta") for shape in shapes))
    problem = explain(weights, tokens=tokens, k=8, quant=quant, device="sm90").problem
    kernels = {"fp8": cutlass.CutlassFp8, "w4a16": cutlass.CutlassW4a16}[quant].kernels
    assert schedule.of(problem, kernels).n_splits == splits
