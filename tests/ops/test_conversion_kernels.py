"""The fused conversion gives `quantize`'s bits, for the experts in use and no others."""

from dataclasses import replace

import pytest
import torch

from moe_dispatch.backend import Target
from moe_dispatch.ops import conversion_kernels
from moe_dispatch.quant.schemes import SCHEMES
from moe_dispatch.quant.tensor import quantize
from tests.support.backends import DEVICE

FORMATS = list(dict.fromkeys(scheme.weights for scheme in SCHEMES.values()))
each_format = pytest.mark.parametrize("format", FORMATS, ids=str)
UNTOUCHED = 0x5A


@pytest.fixture(autouse=True)
def on_hopper(monkeypatch):
    if DEVICE.type == "cpu":
        plan_for("sm90", monkeypatch)


def plan_for(architecture, monkeypatch):
    monkeypatch.setattr(conversion_kernels, "target_of", lambda device: Target(architecture=architecture))


def floats(experts, rows, columns, dtype):
    """Rows and columns differ in size. There are zeros, subnormals and, in the last expert, many exact ties."""
    values = (
        torch.randn(experts, rows, columns) * 2.0 ** (torch.arange(rows) % 7 - torch.arange(columns)[:, None] % 9).T
    )
    values[:, 1], values[:, 2], values[:, 3] = 0.0, -0.0, values[:, 3] * 1e-39
    values[-1] = torch.randint(-56, 57, (rows, columns)) / 8
    values[-1, :, ::16] = 7
    return values.to(DEVICE, dtype)


def bytes_of(tensor):
    return tensor.view(torch.uint8).view(len(tensor), -1)


def converted(sources, format, ids, shared=0, expert_map=None):
    wanted = [quantize(source, format) for source in sources]
    targets = [replace(one, **{name: torch.empty_like(part) for name, part in one.parts().items()}) for one in wanted]
    for part in (part for target in targets for part in target.parts().values()):
        bytes_of(part).fill_(UNTOUCHED)
    conversion_kernels.convert(sources, targets, torch.as_tensor(ids, device=DEVICE), shared, expert_map)
    return targets, wanted


def check(sources, format, ids, used, **options):
    unused = [expert for expert in range(len(sources[0])) if expert not in used]
    for target, wanted in zip(*converted(sources, format, ids, **options), strict=True):
        for name, part in target.parts().items():
            assert torch.equal(bytes_of(part)[used], bytes_of(wanted.parts()[name])[used]), name
            assert (bytes_of(part)[unused] == UNTOUCHED).all(), name


@each_format
def test_any_strides_dtypes_and_edges(format):
    plain, transposed = floats(3, 130, 298, torch.bfloat16), floats(3, 70, 258, torch.float32).mT.contiguous().mT
    every_other_row = floats(3, 24, 32, torch.float16)[:, 1::2]
    check([plain, transposed, every_other_row], format, [[2, 0], [0, 2]], used=[0, 2])


@pytest.mark.parametrize("quant", ["fp8", "fp8_tensor"])
def test_without_an_e4m3_type(quant, monkeypatch):
    plan_for("sm80", monkeypatch)
    every_half = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(torch.float16).nan_to_num().clamp(-448, 448)
    source = every_half.view(1, 256, 256).to(DEVICE)
    source[:, ::128, ::128] = 448
    check([source, floats(2, 40, 64, torch.float32)[:1]], SCHEMES[quant].weights, [[0]], used=[0])


def test_rows_longer_than_a_tile():
    check([floats(2, 4, 9000, torch.bfloat16)], SCHEMES["int8"].weights, [[0]], used=[0])


@pytest.mark.parametrize(
    ("ids", "shared", "expert_map", "used"),
    [
        ([[-1, 5, 1 << 32]], 0, None, []),
        ([[3, 4, 1]], 2, None, [1, 3, 4]),
        ([[0, 1, 2], [3, 4, -2]], 1, [-1, 2, 4, 0], [0, 2, 4]),
        ([[1]] * 1100 + [[4]], 0, None, [1, 4]),
    ],
)
def test_only_the_experts_in_use(ids, shared, expert_map, used):
    expert_map = expert_map and torch.tensor(expert_map, device=DEVICE)
    check([floats(5, 8, 32, torch.bfloat16)], SCHEMES["nvfp4"].weights, ids, used, shared=shared, expert_map=expert_map)


@each_format
def test_a_weight_that_is_not_finite_stays_so(format):
    source = floats(2, 8, 32, torch.bfloat16)
    source[0, 4, 5], source[1, 4, 5] = torch.nan, -torch.inf
    (target,), _ = converted([source], format, [[0, 1]])
    assert not target.dequantize()[:, 4, 5].isfinite().any()


@pytest.mark.gpu
@pytest.mark.parametrize("quant", ["fp8", "nvfp4"])
def test_a_graph_follows_the_weights_and_the_ids(quant):
    source, ids = floats(64, 512, 1024, torch.bfloat16), torch.zeros(1, 2, dtype=torch.int32, device=DEVICE)
    (target,), _ = converted([source], SCHEMES[quant].weights, ids)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        conversion_kernels.convert([source], [target], ids, 0, None)
    for factor in (4, 0.1):
        source.mul_(factor), ids.copy_(torch.tensor([[7, 63]])), graph.replay()
        for name, part in quantize(source, target.format).parts().items():
            assert torch.equal(bytes_of(target.parts()[name])[[7, 63]], bytes_of(part)[[7, 63]])
