"""The quick ways to decode give exactly what the formats' definitions do."""

import pytest
import torch

from moe_dispatch import ExpertWeights, Format, QuantizedTensor, run
from moe_dispatch.ops import reference
from moe_dispatch.quant.elements import E2M1_MAGNITUDES, ELEMENTS
from moe_dispatch.quant.schemes import MXFP4, NVFP4, SCHEMES
from moe_dispatch.quant.tensor import quantize

VIEWS = {
    "whole": lambda data: data,
    "few": lambda data: data[:2],
    "odd width": lambda data: data[:, 1:],
    "odd offset": lambda data: data.flatten()[1:-255].view(-1, 256),
    "every other row": lambda data: data[::2],
    "transposed": lambda data: data.mT,
}
ONE_PLANE = [name for name, element in ELEMENTS.items() if len(element.planes) == 1]


def by_definition(element, data):
    if ELEMENTS[element].per_item == 1:
        return data.float()
    nibbles = torch.stack([data & 15, data >> 4], -1).flatten(1).long()
    return nibbles - 8.0 if element == "int4" else torch.tensor(E2M1_MAGNITUDES)[nibbles % 8] * (1 - nibbles // 8 * 2)


@pytest.mark.parametrize("view", VIEWS)
@pytest.mark.parametrize("element, nans", [*((name, ()) for name in ONE_PLANE), ("e4m3", [0x7F]), ("e4m3", [0xFF])])
def test_every_pair_of_bytes(element, nans, view):
    data = torch.arange(1 << 16).to(torch.uint16).view(torch.uint8).view(-1, 256)
    for code in {0x7F, 0xFF} - set(nans) if element == "e4m3" else ():
        data[data == code] = 0
    data = VIEWS[view](data).view(ELEMENTS[element].storage)
    before = data.view(torch.uint8).clone()
    torch.testing.assert_close(
        ELEMENTS[element].decode(data), by_definition(element, data), rtol=0, atol=0, equal_nan=True
    )
    assert torch.equal(data.view(torch.uint8), before)


@pytest.mark.parametrize(
    "format",
    [NVFP4, MXFP4, Format("int4", (1, 96)), Format("int8", (None, 32)), *(Format("e4m3", (n, n)) for n in (48, None))],
    ids=str,
)
@pytest.mark.parametrize("count", [1, 50, 1000])
def test_rows_are_scaled_by_their_own_blocks(format, count):
    packed = quantize(torch.randn(2, 200, 1024) * torch.rand(2, 200, 1), format)
    if format.element == "int4":
        zero_points = torch.randint_like(packed.scales, -8, 8, dtype=torch.int8)
        packed = QuantizedTensor(packed.data, packed.scales, format, zero_points=zero_points)
    height, width = format.block_of(200, 1024)
    block = 1, torch.arange(200)[:, None] // height, torch.arange(1024) // width
    wanted = by_definition(format.element, packed.data[1])
    wanted = (wanted if packed.zero_points is None else wanted - packed.zero_points[block]) * packed.scales.float()[
        block
    ]
    wanted = wanted if packed.global_scales is None else wanted * packed.global_scales[1]
    assert torch.equal(torch.cat(list(packed.decode_rows(1, count))), wanted)


@pytest.mark.parametrize("quant", [None, *(name for name, scheme in SCHEMES.items() if not scheme.activations)])
def test_the_layer_does_not_depend_on_the_size_of_the_pieces(quant, monkeypatch):
    weights = ExpertWeights(torch.randn(3, 320, 256), torch.randn(3, 256, 160), bias2=torch.randn(3, 256))
    batch = (
        torch.randn(5, 256),
        weights.quantize(quant) if quant else weights,
        (torch.rand(5, 2), torch.randint(3, (5, 2))),
    )
    whole = run(*batch, backend="torch")
    monkeypatch.setattr(reference, "CACHED_VALUES", 10_000)
    assert (run(*batch, backend="torch") - whole).norm() < 1e-6 * whole.norm()
