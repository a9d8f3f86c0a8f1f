import pytest
import torch

from moe_dispatch import ExpertWeights, InvalidInputError
from moe_dispatch.layer import checks

W13, W2 = torch.zeros(4, 256, 128), torch.zeros(4, 128, 128)
BIAS, SCALE, MAP = torch.zeros(4, 128), torch.ones(4), torch.arange(4)
GOOD = {"w13": W13, "w2": W2, "bias2": BIAS, "input_scales": (SCALE, SCALE), "expert_map": MAP, "shared": 1}
PACKED = ExpertWeights(W13, W2).quantize("fp8")


@pytest.mark.parametrize(
    ("good", "bad"),
    [
        ({}, {"w13": W13[:3]}),
        ({}, {"w13": W13.half()}),
        ({}, {"w2": W2.to("meta")}),
        ({}, {"bias2": BIAS.to_sparse()}),
        ({}, {"bias13": BIAS, "bias2": None}),
        ({}, {"input_scales": (SCALE, SCALE[:2])}),
        ({}, {"expert_map": MAP.float()}),
        ({}, {"activation": "relu2"}),
        *(({}, {"shared": shared}) for shared in (4, True, 1.0, [1])),
        ({"w13": W2, "activation": "relu2"}, {"interleaved": True}),
        ({"w13": PACKED.w13, "w2": PACKED.w2}, {"w2": ExpertWeights(W13, W2).quantize("fp8_channel").w2}),
    ],
)
def test_a_layer_that_differs_from_a_checked_one_in_one_thing_is_refused(good, bad):
    ExpertWeights(**GOOD | good)
    for _ in range(2):
        with pytest.raises(InvalidInputError):
            ExpertWeights(**GOOD | good | bad)


def test_a_layer_like_a_checked_one_is_not_checked_again(monkeypatch):
    ExpertWeights(**GOOD)
    monkeypatch.setattr(checks, "check_experts", lambda weights: pytest.fail("checked"))
    ExpertWeights(**GOOD | {"w13": W13.clone()})
