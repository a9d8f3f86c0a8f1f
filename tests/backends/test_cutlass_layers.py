"""What the CUTLASS backends hand to their native code, on any machine.

Stand-ins take the native functions' place, and compute from nothing but the structs that they are given.
"""

import ctypes
import re
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch

from moe_dispatch import Activation, ExpertWeights, Format, explain
from moe_dispatch.backend import Target
from moe_dispatch.testing.cases import make_case, same_bits
from moe_dispatch.testing.suite.checks import check_accepted
from moe_dispatch_backends import cutlass
from moe_dispatch_backends.cutlass import blackwell, builder, hopper, schedule
from tests.support import hopper_library
from tests.support.backends import DEVICE, UNDER_TEST
from tests.support.hopper_cases import (
    KINDS,
    SCALE_LAYOUTS,
    each_decoder,
    each_kind_of_scale,
    every_kind,
    kinds,
    layer,
    with_scale_dtypes,
    with_scale_layout,
)
from tests.support.hopper_library import at

E4M3, BLOCKS, GROUPS = torch.float8_e4m3fn, Format("e4m3", (128, 128)), Format("e4m3", (1, 128))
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
    gate_up=lambda gemm, num_sms: on_blackwell(gemm._obj, torch.float32),
    down=lambda gemm, num_sms: on_blackwell(gemm._obj, torch.bfloat16),
)


@pytest.fixture
def stand_in(install, monkeypatch):
    """Installs the backend of a library as it is on an architecture, and gives its name."""
    if DEVICE.type != "cpu":
        pytest.skip("the stand-ins read host memory")
    for module in (hopper, blackwell):
        monkeypatch.setattr(module, "launch", lambda function, *arguments, device: function(*arguments))
        monkeypatch.setattr(module, "num_sms", lambda device: 132)

    def make(name, architecture="sm90"):
        backend = {backend.name: backend for backend in cutlass.moe_dispatch_backends()}[f"cutlass_{name}"]
        native = hopper_library.library(name) if architecture == "sm90" else BLACKWELL_LIBRARY
        library = SimpleNamespace(name=name, architecture=architecture, load=lambda: native, is_built=lambda: True)
        backend.libraries = {"cpu": library}
        backend.capabilities = replace(backend.capabilities, architectures=None)
        monkeypatch.setattr(cutlass, "target_of", lambda device: Target(architecture="cpu"))
        install(backend, UNDER_TEST["torch"])
        return backend.name

    return make


@pytest.mark.parametrize("combine", [True, False])
def test_a_layer_on_blackwell(stand_in, combine):
    options = {"routed_scaling_factor": 2.5, "expert_map": torch.tensor([2, -1, 0, 3]), "combine": combine}
    case = make_case(11, hidden=384, intermediate=256, quant="fp8", shared=1, activation=GPT_OSS, **options)
    check_accepted(case, stand_in("fp8", "sm100"))


@every_kind
@pytest.mark.parametrize("combine", [True, False])
def test_a_layer_on_hopper(stand_in, kind, combine):
    options = {"routed_scaling_factor": 2.5, "expert_map": torch.tensor([2, -1, 0, 3]), "combine": combine}
    check_accepted(layer(kind, 11, 384, 256, shared=1, activation=GPT_OSS, **options), stand_in(kind.library))


@each_decoder
@pytest.mark.parametrize(
    "activation",
    ["gelu_tanh", Activation(limit=0.5, clamp_after=True), Activation(gate_cap=0.8, up_cap=2.0)],
    ids=["gelu_tanh", "clamp last", "soft cap"],
)
def test_what_only_hopper_takes(stand_in, kind, activation):
    case = layer(kind, 7, 320, 192, activation=activation, bias=True, interleaved=True, weight_on_input=True)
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
    monkeypatch.setattr(hopper, "_max_tokens", lambda *_: 5)
    check_accepted(make_case(11, shared=1, combine=combine), stand_in("w16a16"))
    assert lengths == [4, 4, 3]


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


@kinds("fp8", "w4a8")
def test_scales_of_other_types(stand_in, kind):
    case = with_scale_dtypes(layer(kind, 7, 320, 192), (torch.float16, torch.float32, torch.bfloat16))
    check_accepted(case, stand_in(kind.library))


@kinds("w4a8", "int4_g32")
def test_scales_that_are_not_rearranged_would_be_caught(stand_in, kind, monkeypatch):
    monkeypatch.setattr(hopper, "conformed", lambda tensor, *_: tensor)
    with pytest.raises(AssertionError) as raised:
        with_scale_layout(layer(kind, 7, 320, 192), "late start").run(stand_in(kind.library))
    assert raised.traceback[-1].name == "check_scales"


C_TYPES = {
    **{name: getattr(ctypes, f"c_{name}") for name in ("bool", "int", "float")},
    **{f"{u}int{bits}_t": getattr(ctypes, f"c_{u}int{bits}") for u in ("", "u") for bits in (8, 16, 32, 64)},
    "unsigned": ctypes.c_uint,
    "Dtype": ctypes.c_int,
}


def source_of(file):
    return re.sub("//.*", "", (builder.SOURCES / file).read_text())


def declared(source, struct):
    """A C++ struct's fields, as (name, type). A struct's type is its fields, and an array's is (type, length)."""
    fields = []
    for statement in re.search(rf"struct {struct} {{(.*?)}};", source, re.S)[1].split(";")[:-1]:
        base, declarators = re.fullmatch(r"\s*(?:const )?(\w+)(.+)", statement, re.S).groups()
        for declarator in declarators.split(","):
            pointer, name, length = re.fullmatch(r"\s*(\*?)\s*(\w+)(?:\[(\d+)\])?(?: = .+)?", declarator).groups()
            kind = ctypes.c_void_p if pointer else C_TYPES.get(base) or declared(source, base)
            fields.append((name, (kind, int(length)) if length else kind))
    return fields


def mirrored(kind):
    """A ctypes type, in the form that `declared` gives."""
    if issubclass(kind, ctypes.Structure):
        return [(name, mirrored(field)) for name, field in kind._fields_]
    return (mirrored(kind._type_), kind._length_) if issubclass(kind, ctypes.Array) else kind


@pytest.mark.parametrize(
    ("file", "struct", "mirror"),
    [
        ("sm90/arguments.cuh", "Layer", hopper.NativeLayer),
        ("sm90/arguments.cuh", "Call", hopper.NativeCall),
        ("fp8_sm100.cu", "Gemm", blackwell.Gemm),
    ],
)
def test_the_structs_mirror_the_sources(file, struct, mirror):
    assert mirrored(mirror) == declared(source_of(file), struct)


def test_a_schedule_has_the_fields_of_its_struct():
    assert list(schedule.Schedule._fields) == [
        name for name, _ in declared(source_of("sm90/arguments.cuh"), "Schedule")
    ]


@pytest.mark.parametrize(
    ("quant", "intermediate", "tokens", "slabs"),
    [
        ("fp8", 512, 128, 1),
        ("fp8", 512, 1152, 3),
        ("fp8", 640, 1152, 1),
        ("w4a16", 512, 1152, 1),
        ("fp8", 512, 2048, 4),
        ("fp8", 512, 2049, 2),
    ],
)
def test_slabs_keep_narrow_fp8_rows_in_l2_and_halve_long_batches(quant, intermediate, tokens, slabs):
    """A token's eight rows take 64 KiB. They have 16 columns, which don't make five slabs."""
    shapes = ((2 * intermediate, 4096), (4096, intermediate))
    weights = ExpertWeights(*(torch.empty(16, *shape, dtype=torch.bfloat16, device="meta") for shape in shapes))
    problem = explain(weights, tokens=tokens, k=8, quant=quant, device="sm90").problem
    assert schedule.of(problem, quant).n_splits == slabs


def test_types_have_the_numbers_of_the_enum():
    spelled = {
        "bf16": "bfloat16",
        "fp16": "float16",
        "fp32": "float32",
        "e4m3": "float8_e4m3fn",
        "e8m0": "float8_e8m0fnu",
    }
    names = re.findall(r"\w+", re.search(r"enum class Dtype : int {(.*?)}", source_of("sm90/arguments.cuh"), re.S)[1])
    assert {getattr(torch, spelled.get(name, name)): number for number, name in enumerate(names)} == hopper.NUMBERS
