"""Every shape of tile in the sm90 CUTLASS kernels, with scales that differ by row, block and group."""

import pytest
import torch

from moe_dispatch import ExpertWeights
from moe_dispatch.testing.cases import make_case, same_bits
from moe_dispatch.testing.suite.checks import check_accepted
from tests.support.backends import DEVICE, UNDER_TEST

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.skipif("cutlass_w4a8" not in UNDER_TEST, reason="needs an sm90 card, and CUTLASS or a filled cache"),
    pytest.mark.parametrize("quant", ["fp8", "w4a8"]),
]

# Both sides of each change of shape, alone and after full tiles; 2,200 rows are more than a band.
ROWS = (1, 16, 17, 32, 0, 33, 64, 65, 96, 97, 128, 129, 145, 161, 200, 256, 257, 2200)


def with_rows(rows, **options):
    ids = torch.arange(len(rows)).repeat_interleave(torch.tensor(rows))[torch.randperm(sum(rows)), None]
    case = make_case(len(ids), experts=len(rows), k=1, **options).routed(ids.int())
    case.hidden *= 0.5 ** (torch.arange(len(ids), device=DEVICE) % 5)[:, None]
    return case


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize(("hidden", "intermediate"), [(768, 384), (416, 160), (96, 800)])
def test_every_tile(quant, hidden, intermediate, dtype):
    check_accepted(
        with_rows(ROWS, hidden=hidden, intermediate=intermediate, dtype=dtype, quant=quant), f"cutlass_{quant}"
    )


def test_every_tile_with_biases_and_weights_on_the_input(quant):
    case = with_rows(ROWS, hidden=416, intermediate=160, quant=quant, bias=True, weight_on_input=True)
    check_accepted(case.but(scores=torch.rand_like(case.scores)), f"cutlass_{quant}")


def test_the_shape_of_its_tile_does_not_change_a_row(quant):
    case = with_rows([128], hidden=384, intermediate=256, quant=quant)
    whole = check_accepted(case, f"cutlass_{quant}")
    for rows in (1, 17, 33, 65):
        part = case.but(hidden=case.hidden[:rows], scores=case.scores[:rows], ids=case.ids[:rows])
        assert same_bits(part.run(f"cutlass_{quant}"), whole[:rows])


def test_many_more_tiles_than_sms_give_equal_bits_every_time(quant):
    case = make_case(1500, hidden=1024, intermediate=512, experts=70, k=4, quant=quant)
    first = check_accepted(case, f"cutlass_{quant}")
    assert all(same_bits(case.run(f"cutlass_{quant}"), first) for _ in range(50))


def test_preparing_copies_no_weights(quant):
    floats = make_case(hidden=2048, intermediate=1024, experts=8).weights
    weights = ExpertWeights(floats.w13, floats.w2).quantize(quant)
    before = torch.cuda.memory_allocated()
    prepared = weights.prepare(f"cutlass_{quant}")
    assert prepared.w2.data.data_ptr() == weights.w2.data.data_ptr()
    assert torch.cuda.memory_allocated() - before <= 0.05 * weights.nbytes
