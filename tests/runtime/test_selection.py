"""Which backend runs, and what `explain` says about it."""

import copy
import logging
import re
from dataclasses import replace

import pytest
import torch

from moe_dispatch import (
    Activation,
    ExpertWeights,
    Format,
    InvalidInputError,
    UnsupportedError,
    explain,
)
from moe_dispatch.backend import Backend, Capabilities, Target
from moe_dispatch.backend.problem import CONDITIONS, FEATURES
from moe_dispatch.base.log import warn_once
from moe_dispatch.quant.tensor import quantize
from moe_dispatch.runtime import registry, selection
from moe_dispatch.testing.cases import make_case

W13 = torch.empty(128, 1536, 2048, dtype=torch.bfloat16, device="meta")
WEIGHTS = ExpertWeights(W13, W13.new_empty(128, 2048, 768))


class Marking(Backend):
    """Declares the least that it can, and fills the result with its priority."""

    def __init__(self, name, priority, **declared):
        self.name, self.priority = name, priority
        self.capabilities = Capabilities(**{"architectures": None, "dtypes": [torch.bfloat16]} | declared)

    def run(self, prepared, call):
        call.out.fill_(self.priority)


@pytest.fixture
def three(install):
    install(Marking("low", 1), Marking("high", 2), Marking("absent", 3, architectures=["sm12"]))


def chosen(case, backend=None):
    name = case.explain(backend).backend
    assert case.run(backend)[0, 0] == registry.installed().backends[name].priority
    return name


def test_the_argument_beats_the_variable_which_beats_priority(three, monkeypatch):
    case = make_case()
    assert chosen(case) == "high"
    monkeypatch.setenv("MOE_DISPATCH_BACKEND", " absent, low ")
    assert chosen(case) == "low" and "MOE_DISPATCH_BACKEND" in case.explain(None).reason
    assert chosen(case, "high") == chosen(case, ["absent", "high", "low"]) == "high"
    monkeypatch.setenv("MOE_DISPATCH_BACKEND", "")
    assert chosen(case) == "high"
    monkeypatch.setenv("MOE_DISPATCH_BACKEND", "middle")
    with pytest.raises(InvalidInputError, match=r"MOE_DISPATCH_BACKEND must name .*absent, high, low"):
        case.run()


def test_a_named_backend_never_falls_back(three):
    case = make_case()
    assert case.explain("absent").backend is None
    for call in (case.run, case.weights.prepare):
        with pytest.raises(UnsupportedError, match="absent: runs on sm12, not on") as raised:
            call("absent")
        assert isinstance(raised.value, RuntimeError)


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"bias": True}, FEATURES["bias"]),
        ({"shared": 1}, FEATURES["shared_experts"]),
        ({"interleaved": True}, FEATURES["interleaved"]),
        ({"activation": "relu2"}, FEATURES["ungated"]),
        ({"activation": "gelu"}, "the gelu activation"),
        ({"activation": torch.tanh}, FEATURES["callable_activation"]),
        ({"routed_scaling_factor": 2.0}, FEATURES["scaling_factor"]),
        ({"expert_map": torch.arange(4)}, FEATURES["expert_map"]),
        ({"weight_on_input": True}, FEATURES["weight_on_input"]),
        ({"combine": False}, FEATURES["uncombined"]),
        ({"quant": "fp8"}, "weights of e4m3 in 128x128 blocks"),
        ({"quant": "fp8", "intermediate": 192}, FEATURES["split_gate_up"]),
        ({"dtype": torch.float16}, "takes bfloat16, not float16"),
        ({"hidden": 160}, "multiples of 64, not 160 and 128"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_is_not_declared_is_declined(install, options, reason):
    install(Marking("plain", 1, size_multiple=64))
    assert make_case().explain(None).backend == "plain"
    decision = make_case(**options).explain(None)
    assert decision.backend is None and reason in decision.rejected["plain"]


def test_a_missing_package_declines_here_but_not_on_a_described_device(install):
    install(Marking("needy", 1, requires=["no_such_package"]))
    assert "needs the no_such_package package" in make_case().explain(None).rejected["needy"]
    assert explain(WEIGHTS, tokens=1, k=8, device="sm90").backend == "needy"


@pytest.mark.parametrize(
    ("device", "backend", "quantized"),
    [
        ("cpu", "torch", True),
        ("sm75", "torch", True),
        ("sm80", "triton", False),
        ("A100", "triton", False),
        ("sm89", "triton", True),
        ("sm90", "cutlass_fp8", True),
        ("sm_100a", "cutlass_fp8", True),
        ("sm103", "triton", True),
        ("sm121", "triton", True),
        ("sm130", "torch", True),  # newer is not a superset
    ],
)
def test_fp8_by_device(device, backend, quantized):
    decision = explain(WEIGHTS, tokens=128, k=8, quant="fp8", device=device)
    assert decision.backend == backend and backend not in decision.rejected
    assert decision.activation_format == (Format("e4m3", (1, 128)) if quantized else None)


@pytest.mark.parametrize(
    ("quant", "dtype", "backend", "quantized"),
    [
        (None, torch.bfloat16, "cutlass_w16a16", False),
        (None, torch.float16, "cutlass_w16a16", False),
        (None, torch.float32, "triton", False),
        ("w4a8", torch.bfloat16, "cutlass_w4a8", True),
        ("w4a16", torch.bfloat16, "cutlass_w4a16", False),
        ("w4a16", torch.float16, "cutlass_w4a16", False),
        ("nvfp4", torch.bfloat16, "cutlass_w4a16", False),
        ("mxfp4", torch.bfloat16, "cutlass_w4a16", False),
        ("int8", torch.bfloat16, "cutlass_int8", True),
        ("w8a16", torch.bfloat16, "cutlass_w8a16", False),
        ("fp8_channel", torch.bfloat16, "cutlass_fp8", True),
        ("fp8_tensor", torch.float16, "cutlass_fp8", True),
        ("fp8_w8a16", torch.bfloat16, "cutlass_w8a16", False),
    ],
    ids=str,
)
def test_priorities_on_sm90(quant, dtype, backend, quantized):
    decision = explain(WEIGHTS.dequantize(dtype), tokens=128, k=8, quant=quant, device="sm90")
    assert (decision.backend, decision.activation_format is not None) == (backend, quantized)


def stored(element, block, hidden=256, intermediate=128, change=lambda data: data, **options):
    format = Format(element, block)
    floats = make_case(hidden=hidden, intermediate=intermediate).weights
    w13, w2 = (quantize(matrices, format) for matrices in (floats.w13, floats.w2))
    return ExpertWeights(w13, replace(w2, data=change(w2.data)), **options)


def shifted(data):
    return torch.cat([data.flatten()[:8], data.flatten()])[8:].view_as(data)


@pytest.mark.parametrize(
    ("weights", "quant", "device", "reason"),
    [
        (lambda: stored("int4", (1, 64)), "w4a8", "sm90", "does not support weights of int4 in 1x64 blocks"),
        (lambda: stored("int4", (1, 192)), "w4a8", "sm90", "does not support weights of int4 in 1x192 blocks"),
        (lambda: stored("int4", (1, 128), hidden=144), "w4a8", "sm90", "multiples of 32, not 144 and 128"),
        (lambda: stored("int4", (1, 128)), "w4a16", "sm90", CONDITIONS["quantized_activations"]),
        (lambda: stored("int4", (1, 128), change=shifted), "w4a8", "sm90", CONDITIONS["aligned_rows"]),
        (lambda: stored("e4m3", (128, 128), change=lambda d: d.mT.contiguous().mT), "fp8", "sm90", "contiguous"),
        (lambda: stored("e4m3", (128, 128), interleaved=True), "fp8", "sm90", CONDITIONS["unmixed_blocks"]),
        (lambda: stored("e4m3", (128, 128), intermediate=192), "fp8", "sm90", CONDITIONS["unmixed_blocks"]),
        (lambda: stored("e4m3", (128, 128), hidden=160), "fp8", "sm100", "not 160 and 128, on sm100"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_the_cutlass_kernels_would_misread_is_declined(weights, quant, device, reason):
    decision = explain(weights(), tokens=64, k=2, quant=quant, device=device)
    assert reason in decision.rejected["cutlass_fp8" if quant == "fp8" else "cutlass_w4a8"]


@pytest.mark.parametrize(
    ("weights", "backend", "reason"),
    [
        (lambda: stored("int4", (1, 96)), "cutlass_w4a16", "does not support weights of int4 in 1x96 blocks"),
        (lambda: stored("int4", (1, 32), hidden=144), "cutlass_w4a16", "multiples of 32, not 144 and 128"),
        (lambda: stored("int4", (1, 32), change=shifted), "cutlass_w4a16", CONDITIONS["aligned_rows"]),
        (lambda: (W13[..., :2044], WEIGHTS.w2[:, :2044]), "cutlass_w16a16", "multiples of 8, not 2044 and 768"),
        (lambda: (W13, WEIGHTS.w2.mT.contiguous().mT), "cutlass_w16a16", CONDITIONS["aligned_rows"]),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_the_kernels_for_16_bit_rows_would_misread_is_declined(weights, backend, reason):
    assert reason in explain(weights(), tokens=64, k=2, device="sm90").rejected[backend]


def fp4_layer(experts=128, hidden=2048, scaled=True, bias=False, **options):
    scales = (W13.new_empty(()),) * 2 if scaled else None
    w13, w2 = W13.new_empty(experts, 1536, hidden), W13.new_empty(experts, hidden, 768)
    return ExpertWeights(w13, w2, input_scales=scales, bias2=w2[:, :, 0] if bias else None, **options)


@pytest.mark.parametrize("quant", ["nvfp4", "mxfp4"])
@pytest.mark.parametrize("device", ["sm90", "sm100", "sm103", "sm107", "sm110", "sm120", "sm121"])
def test_flashinfer_runs_on_exactly_three_architectures(quant, device):
    decision = explain(fp4_layer(experts=2047, shared=1), tokens=128, k=31, quant=quant, device=device)
    if device in ("sm100", "sm103", "sm107"):
        assert decision.backend == "flashinfer_fp4" and "not run on hardware" in str(decision)
    else:
        assert decision.rejected["flashinfer_fp4"] == f"runs on sm100, sm103, sm107, not on {device}"


@pytest.mark.parametrize(
    ("quant", "layer", "call", "reason"),
    [
        ("nvfp4", {"scaled": False}, {}, "calibration=(hidden, topk)"),
        ("nvfp4", {"bias": True}, {}, "biases, for weights of e2m1 in 1x16 blocks"),
        ("nvfp4", {"activation": Activation(limit=7.0)}, {}, FEATURES["modified_activation"]),
        ("mxfp4", {"activation": Activation(limit=7.0, clamp_after=True)}, {}, CONDITIONS["clamps_only_inputs"]),
        ("mxfp4", {"activation": Activation(gate_cap=4.0)}, {}, CONDITIONS["clamps_only_inputs"]),
        ("mxfp4", {"activation": Activation(up_cap=4.0)}, {}, CONDITIONS["clamps_only_inputs"]),
        ("mxfp4", {"experts": 2049, "shared": 1}, {}, "at most 2048 experts, not 2049"),
        ("mxfp4", {"shared": 1}, {"k": 32}, "at most 32 experts a token, not 33"),
        ("mxfp4", {"hidden": 2064}, {}, "multiples of 32"),
        ("mxfp4", {}, {"dtype": torch.float16}, "takes bfloat16"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_flashinfer_would_misread_is_declined(quant, layer, call, reason):
    decision = explain(fp4_layer(**layer), quant=quant, device="sm100", **{"tokens": 1, "k": 8} | call)
    assert reason in decision.rejected["flashinfer_fp4"]


def test_explanations_read_well():
    text = str(explain(WEIGHTS, tokens=1, k=8, quant="fp8", device="sm100"))
    assert text.splitlines() == [
        "problem: T=1 K=8 E=128 H=2048 I=768, bfloat16, weights e4m3 in 128x128 blocks, on sm100",
        "backend: cutlass_fp8, the highest priority of those that can run it",
        "activations: e4m3 in 1x128 blocks",
        "not flashinfer_fp4: does not support weights of e4m3 in 128x128 blocks",
        *(
            f"not cutlass_{name}: runs on sm90, not on sm100; does not support weights of e4m3 in 128x128 blocks"
            for name in ("int8", "w4a8", "w12a16", "w16a16")
        ),
        "not cutlass_w8a16: runs on sm90, not on sm100",
        "not cutlass_w4a16: runs on sm90, not on sm100; does not support weights of e4m3 in 128x128 blocks",
        "not triton: has a lower priority than cutlass_fp8",
        "not torch_int4: runs on cpu, not on sm100; does not support weights of e4m3 in 128x128 blocks",
        "not torch: has a lower priority than cutlass_fp8",
        "note: cutlass_fp8 is compiled, not run on hardware, for sm100",
        "note: it is chosen automatically only after a small batch matches the reference",
        "note: a described device; assumes packages installed, kernels built and checks passed",
    ]


def test_a_decision_is_the_callers_own():
    decision = explain(WEIGHTS, tokens=1, k=8)
    twin = copy.deepcopy(decision)
    decision.rejected.clear()
    assert explain(WEIGHTS, tokens=1, k=8) == twin != decision


def test_a_card_has_tables_and_an_architecture_has_none():
    card, architecture = (explain(WEIGHTS, tokens=128, k=8, device=d, backend="triton") for d in ("h100", "sm90"))
    assert "E=128,N=768,device_name=NVIDIA_H100" in str(card) and "from the formula" in str(architecture)


def test_torch_on_an_accelerator_warns_once(caplog):
    warn_once.cache_clear()
    problem = replace(explain(WEIGHTS, tokens=1, k=8).problem, target=Target(architecture="rocm"))
    with caplog.at_level(logging.WARNING, "moe_dispatch"):
        selection.choose(problem, selection.parse_request("torch"))
        assert not caplog.records
        for tokens in (1, 2):
            assert selection.choose(replace(problem, tokens=tokens), selection.Request()).name == "torch"
    assert len(caplog.records) == 1 and "not on rocm" in caplog.text


@pytest.mark.parametrize(
    ("format", "quant", "backend"),
    [(("e4m3", (128, 128)), "fp8_w8a16", "cutlass_fp8"), (("int4", (1, 128)), "w4a16", "cutlass_w4a8")],
)
def test_the_advice_for_quantized_activations_works(format, quant, backend):
    weights, call = stored(*format), {"tokens": 64, "k": 2, "device": "H100", "backend": backend}
    reason = explain(weights, quant=quant, **call).rejected[backend]
    advised = re.search(rf'"(\w+)" for {format[0]}', reason)
    assert advised and explain(weights, quant=advised[1], **call).backend == backend
