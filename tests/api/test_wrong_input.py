"""Each mistake gets an error that names the argument, before anything is written."""

import pytest
import torch

from moe_dispatch import (
    Activation,
    ExpertWeights,
    Format,
    InvalidInputError,
    MoEDispatchError,
    QuantizedTensor,
    explain,
    route,
    run,
)
from moe_dispatch.testing.cases import make_case
from tests.support.backends import DEVICE

hidden, w13, w2 = (torch.ones(shape) for shape in ((4, 256), (4, 256, 256), (4, 256, 128)))
scores, ids, logits = torch.ones(4, 2), torch.zeros(4, 2, dtype=torch.int32), torch.ones(4, 8)
fp8, blocks = w13.to(torch.float8_e4m3fn), Format("e4m3", (128, 128))
GOOD_RUN = {"hidden": hidden, "weights": (w13, w2), "topk": (scores, ids)}


def each(*mistakes):
    return pytest.mark.parametrize(("change", "message"), mistakes, ids=[message for _, message in mistakes])


def refused(message, call, **arguments):
    with pytest.raises(MoEDispatchError, match=message) as raised:
        call(**arguments)
    assert isinstance(raised.value, ValueError)


@each(
    ({"hidden": hidden[:, :255]}, "hidden must be .* H=256"),
    ({"hidden": hidden[:3]}, "topk must have a row for each token"),
    ({"hidden": hidden.double()}, "hidden must be bfloat16, float16 or float32"),
    ({"hidden": hidden.half(), "out": None}, "hidden is float16 but the weights are float32"),
    ({"hidden": hidden.numpy()}, "hidden must be a tensor, got a numpy.ndarray"),
    ({"hidden": hidden.to_sparse()}, "hidden must be a dense tensor"),
    ({"out": hidden.clone().requires_grad_()}, "out is a leaf that requires grad"),
    ({"out": torch.inference_mode()(hidden.clone)()}, "out was made in inference mode"),
    ({"hidden": hidden.to("meta")}, "weights is on cpu but hidden is on meta"),
    ({"weights": w13}, "weights must be ExpertWeights or a pair"),
    ({"weights": (w2, w13)}, "w13 must be"),
    ({"topk": ids}, "topk must be a pair"),
    ({"topk": (ids, scores)}, "topk must be .* swap the two"),
    ({"topk": (scores, scores)}, "topk ids must be int32 or int64, got float32"),
    ({"topk": (ids, ids)}, "topk weights must be floats"),
    ({"topk": (scores[:, :1], ids)}, "topk weights and ids must both be"),
    ({"topk": (scores, ids.to("meta"))}, "topk ids is on meta"),
    ({"topk": (scores.repeat(1, 3), ids.repeat(1, 3))}, "topk must choose k = 1 to 4 experts a token, got 6"),
    ({"topk": (scores[:, :0], ids[:, :0])}, "topk must choose .* got 0"),
    ({"quant": "fp7"}, "quant must be one of fp8.* got 'fp7'"),
    ({"backend": "tritn"}, "backend must name installed backends .*triton.* got 'tritn'"),
    ({"backend": []}, "backend must name installed"),
    ({"backend": 3}, "backend must be a name or a list"),
    ({"routed_scaling_factor": float("nan")}, "routed_scaling_factor must be a finite number"),
    ({"expert_map": [0, 1, 2, 3]}, "expert_map must be an int32 or int64 tensor"),
    ({"expert_map": torch.arange(4, device="meta")}, "expert_map is on meta"),
    ({"out": hidden[:2]}, r"out must be float32 of shape \[4, 256\]"),
    ({"combine": False}, r"out must be float32 of shape \[4, 2, 256\]"),
    ({"out": hidden[:1].expand(4, 256)}, "out must have memory for each element"),
)
def test_run(change, message):
    out = torch.zeros_like(hidden)
    refused(message, run, **GOOD_RUN | {"out": out} | change)
    assert not out.any()


@each(
    ({"w13": w13[:, :255]}, r"w13 must be \[E, 2I, H\] = \[4, 256, 256\] .* got \[4, 255, 256\]"),
    ({"w13": w13[:3]}, r"w13 must be .* got \[3, 256, 256\]"),
    ({"w13": w13[..., :200]}, r"w13 must be .* got \[4, 256, 200\]"),
    ({"w13": w13[0]}, r"w13 must be a tensor of \[experts, rows, columns\]"),
    ({"w13": (w13, w13, w13)}, "w13 must be one tensor or a pair"),
    ({"w13": w13.half()}, "w13 is torch.float16 but w2 is torch.float32"),
    ({"w13": w13.to("meta")}, "w13 is on meta but w2 is on cpu"),
    ({"w13": fp8}, "w13 is .* pass it with its scales"),
    ({"w13": QuantizedTensor(fp8, torch.ones(4, 2, 2), blocks)}, "give both in one format"),
    ({"w2": None}, "w2 must be a tensor"),
    ({"activation": "swish"}, "activation must be one of silu"),
    ({"activation": "relu2"}, r"w13 must be \[E, I, H\] .* an ungated activation"),
    ({"activation": "relu2", "interleaved": True}, "the activation is ungated"),
    ({"bias13": torch.ones(4, 128)}, r"bias13 must be \[E, outputs\] = \[4, 256\]"),
    ({"bias2": torch.ones(256)}, r"bias2 must be \[E, outputs\] = \[4, 256\]"),
    ({"shared": 4}, "shared must leave a routed expert"),
    ({"shared": -1}, "shared must be an integer of at least 0"),
)
def test_weights(change, message):
    refused(message, ExpertWeights, **{"w13": w13, "w2": w2} | change)


@each(
    ({"data": w13}, "data must be float8_e4m3fn"),
    ({"scales": torch.ones(4, 2)}, r"scales must be \[experts, blocks down, blocks across\] = \[4, 2, 2\]"),
    ({"scales": torch.ones(4, 2, 2, dtype=torch.int32)}, "scales must be bfloat16"),
    ({"format": "fp8"}, "format must be a Format"),
)
def test_quantized_tensors(change, message):
    refused(message, QuantizedTensor, **{"data": fp8, "scales": torch.ones(4, 2, 2), "format": blocks} | change)


@each(
    ({"k": 9}, "k must be at most the 8 experts"),
    ({"k": 3, "groups": 4, "top_groups": 1}, "k must be at most the 2 experts"),
    ({"k": 0}, "k must be an integer of at least 1"),
    ({"logits": ids}, "logits must be bfloat16"),
    ({"scoring": "relu"}, "scoring must be one of softmax"),
    ({"bias": torch.ones(4)}, r"bias must be \[E\] = \[8\]"),
    ({"softcap": 0}, "softcap must be a finite number above 0"),
    ({"groups": 2}, "groups and top_groups go together"),
    ({"groups": 3, "top_groups": 1}, "groups must divide the 8 experts"),
    ({"groups": 2, "top_groups": 3}, "top_groups must be at most"),
)
def test_route(change, message):
    refused(message, route, **{"logits": logits, "k": 2} | change)


@each(
    ({"tokens": -1}, "tokens must be an integer of at least 0"),
    ({"k": 5}, "k = 1 to 4"),
    ({"device": "H1000"}, "unknown device 'H1000'.* one of these cards"),
    ({"device": "cuda:63"}, "device cuda:63 is not here"),
    ({"dtype": torch.int8}, "dtype must be bfloat16"),
)
def test_explain(change, message):
    refused(message, explain, **{"weights": (w13, w2), "tokens": 1, "k": 2} | change)


def test_values_and_methods():
    refused("limit must be a finite number above 0", Activation, limit=-1)
    refused("forms of silu", Activation, name="gelu", alpha=2.0)
    refused("must be gated", Activation, name="relu2", limit=1.0)
    refused("element must be one of e4m3", Format, element="e5m2", block=(1, 1))
    refused("block must be", Format, element="e4m3", block=128)
    weights = ExpertWeights(w13, w2)
    refused("quantize needs the name", weights.quantize, name=None)
    refused("calibration must be None", weights.quantize, name="fp8", calibration=(hidden, (scores, ids)))
    refused("dequantize.. to change the dtype", weights.to, device=torch.float16)
    refused("device must be a torch device, got 'gpu'", weights.to, device="gpu")
    refused("device cuda:63 is not here", weights.to, device="cuda:63")
    refused("meta device", weights.to("meta").prepare)
    weights.activation = "gelu"
    refused("set .activation to an Activation", run, **GOOD_RUN | {"weights": weights})


def test_checks_that_read_values_are_opt_in(monkeypatch):
    case = make_case(2, quant="fp8")
    stray, skipped = case.routed([[0, 1], [5, 2]]), case.routed([[0, -1], [4, 2]])
    infinite = case.but(weights=case.weights.quantize("fp8"))
    infinite.weights.w2.scales[3, 1] = torch.inf
    stray.run(), infinite.run()
    monkeypatch.setenv("MOE_DISPATCH_CHECK", "1")
    skipped.run()
    with pytest.raises(InvalidInputError, match=r"topk ids must be in \[0, 4\), or -1 or 4 to skip, got 5"):
        stray.run()
    with pytest.raises(InvalidInputError, match="expert_map must be in"):
        case.run(expert_map=torch.tensor([0, 1, 2, 7], device=DEVICE))
    for call in (infinite.run, infinite.weights.prepare):
        with pytest.raises(InvalidInputError, match="scales of w2 must be finite, but expert 3"):
            call()
