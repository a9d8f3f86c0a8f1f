"""transformers' FP8Experts, which has a registry of its own. Its kernels need a GPU, so a float model is the oracle."""

import gc
import inspect
import weakref

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import FineGrainedFP8Config
from transformers.integrations.finegrained_fp8 import Fp8Dequantize, FP8Experts, replace_with_fp8_linear

import moe_dispatch
from moe_dispatch import ExpertWeights, Format, UnsupportedError
from moe_dispatch.quant.tensor import quantize
from moe_dispatch.runtime import registry
from moe_dispatch.testing.cases import make_topk, normal, same_bits, uneven
from moe_dispatch.transformers import quantize_experts
from moe_dispatch.transformers.reading import read_weights
from tests.support.backends import DEVICE
from tests.support.models import count_calls, experts_of, tiny_model

E, H = 8, 256
BLOCKS, WHOLE, MXFP4 = Format("e4m3", (128, 128)), Format("e4m3", (None, None)), Format("e2m1", (1, 32), "e8m0")

pytestmark = pytest.mark.usefixtures("no_grad")


def fp8_model(format=BLOCKS, width=128, *, by_half=True, scale_dtype=None, scheme="dynamic"):
    """Returns a model whose experts transformers has replaced, that module, and the weights that fill it."""
    model = tiny_model("mixtral", hidden_size=H, intermediate_size=width, num_hidden_layers=1)
    config = FineGrainedFP8Config(activation_scheme=scheme, weight_block_size=None if format == WHOLE else (128, 128))
    if format == MXFP4:
        in_config = "expert_dtype" in inspect.signature(FP8Experts).parameters
        (config if in_config else model.config).expert_dtype = "fp4"
    replace_with_fp8_linear(model, ["lm_head", *(f"{x}_proj" for x in "qkvo")], config)
    model.set_experts_implementation("moe_dispatch")
    (module,) = experts_of(model)

    def packed(rows, columns):
        values = quantize(uneven(E, rows, columns, block=(1, 32, 32)) * columns**-0.5, format)
        if scale_dtype == torch.float8_e8m0fnu and format != MXFP4:
            values.scales.copy_(values.scales.to(scale_dtype))
        return values

    w13, w2 = (packed(width, H), packed(width, H)) if by_half else (packed(2 * width, H),), packed(H, width)
    for name, parts in (("gate_up_proj", w13), ("down_proj", (w2,))):
        data = torch.cat([part.data.view(torch.int8) for part in parts], 1).view(getattr(module, name).dtype)
        scales = torch.cat([part.scales.float() for part in parts], 1).to(scale_dtype or w2.scales.dtype)
        setattr(module, name, torch.nn.Parameter(data, requires_grad=False))
        setattr(module, f"{name}_scale_inv", torch.nn.Parameter(scales))
    for name in ("gate_up_proj", "down_proj") if scheme == "static" else ():
        setattr(module, f"{name}_activation_scale", torch.nn.Parameter(torch.full((E,), 0.001, device=DEVICE)))
    return model, module, ExpertWeights(w13 if by_half else w13[0], w2)


def batch():
    scores, ids = make_topk(6, E + 1, 3)  # with expert parallelism's sentinel
    return normal(6, H).bfloat16(), ids.long(), scores


@pytest.mark.parametrize(
    ("format", "options"),
    [
        (BLOCKS, {}),
        (BLOCKS, {"scale_dtype": torch.float8_e8m0fnu}),
        (BLOCKS, {"width": 192}),
        (BLOCKS, {"width": 192, "by_half": False}),
        (BLOCKS, {"scheme": "static"}),
        (WHOLE, {}),
        (WHOLE, {"by_half": False}),
        (MXFP4, {}),
        (MXFP4, {"scale_dtype": torch.float32}),
    ],
    ids=str,
)
def test_packed_experts_run_as_stored(format, options, monkeypatch):
    monkeypatch.setenv("MOE_DISPATCH_BACKEND", "torch")
    calls = count_calls(monkeypatch, registry.installed().backends["torch"])
    (_, module, weights), (hidden, ids, scores) = fp8_model(format, **options), batch()
    assert same_bits(module(hidden, ids, scores), moe_dispatch.run(hidden, weights, (scores, ids)))
    assert [call.problem.format for call in calls] == [format] * 2


@pytest.mark.parametrize("format", [BLOCKS, WHOLE], ids=str)
def test_scales_may_lack_their_axes_of_size_1(format):
    (_, module, _), arguments = fp8_model(format), batch()
    wanted = module(*arguments)
    for scales in (module.gate_up_proj_scale_inv, module.down_proj_scale_inv):
        scales.data = scales.flatten(1).squeeze()  # gate's and up's, each squeezed and then joined
    assert module.down_proj_scale_inv.dim() < 3 and same_bits(module(*arguments), wanted)


def test_fp4_experts_mean_what_transformers_expands_them_to():
    (_, module, _), (hidden, ids, scores) = fp8_model(MXFP4), batch()
    plain = experts_of(tiny_model("mixtral", hidden_size=H, intermediate_size=128))[0]
    for name in ("gate_up_proj", "down_proj"):
        data, scales = getattr(module, name), getattr(module, f"{name}_scale_inv")
        getattr(plain, name).copy_(Fp8Dequantize(None)._dequantize_one(data, scales.float()))
    got, wanted = (experts(hidden.float(), ids % E, scores) for experts in (module, plain))
    assert (got - wanted).abs().max() <= 2.0**-16 * wanted.abs().max()


def test_an_expert_does_not_depend_on_the_static_scale_of_another():
    (_, module, _), (hidden, ids, scores) = fp8_model(WHOLE, scheme="static"), batch()
    wanted = module(hidden, ids.clamp(min=1), scores)
    module.gate_up_proj_activation_scale[0] = module.down_proj_activation_scale[0] = 1e3
    assert same_bits(module(hidden, ids.clamp(min=1), scores), wanted)
    assert read_weights(module).input_scales[1].data_ptr() == module.down_proj_activation_scale.data_ptr()


STORED = [
    {"format": WHOLE, "scheme": "static"},
    {"scale_dtype": torch.float8_e8m0fnu},
    {"width": 192, "by_half": False},
    {"format": MXFP4},
    {"format": MXFP4, "scale_dtype": torch.float32},
]


@pytest.mark.parametrize("options", STORED, ids=str)
def test_writes_that_torch_does_not_count_are_followed(options):
    (_, module, _), (_, other, _), arguments = fp8_model(**options), fp8_model(**options), batch()
    module(*arguments)
    for ours, theirs in zip(module.parameters(), other.parameters(), strict=True):
        ours.data.copy_(theirs)
    assert same_bits(module(*arguments), other(*arguments))


@pytest.mark.parametrize("options", STORED, ids=str)
def test_reading_brings_no_value_to_the_host(options):
    class TensorsOnly(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, arguments=(), keywords=None):
            result = function(*arguments, **keywords or {})
            assert not isinstance(result, int | float), function
            return result

    _, module, weights = fp8_model(**options)
    read_weights(module)  # probes the activation, on the CPU
    with TensorsOnly():
        assert read_weights(module).format == weights.format


@pytest.mark.parametrize("let_go", ["convert", "move", "offload"])
@pytest.mark.parametrize("options", STORED[:2], ids=str)
def test_a_model_that_has_run_leaks_nothing(options, let_go, all_backends):
    def storages():
        """Those that own their memory. A backend's view only borrows it, and so can't resize it."""
        tensors = (found for found in gc.get_objects() if type(found) is torch.Tensor and not found.is_sparse)
        return {tensor.untyped_storage() for tensor in tensors if tensor.untyped_storage().resizable()}

    module, arguments = fp8_model(**options)[1], batch()
    originals, before = [weakref.ref(tensor.untyped_storage()) for tensor in module.parameters()], storages()
    module(*arguments)
    assert not storages() - before
    del before
    if let_go == "convert":
        quantize_experts(module, "w4a16")
    elif let_go == "move":
        module.to("meta")
    else:
        pytest.importorskip("accelerate").hooks.attach_align_device_hook(module, offload=True, weights_map={})
    assert not any(storage() for storage in originals)


@pytest.mark.parametrize(("format", "dtype"), [(BLOCKS, torch.float8_e8m0fnu), (MXFP4, None), (MXFP4, torch.float32)])
def test_compiles_whole(format, dtype):
    (_, module, _), arguments = fp8_model(format, scale_dtype=dtype), batch()
    assert same_bits(torch.compile(module, fullgraph=True, backend="aot_eager")(*arguments), module(*arguments))


def test_what_could_be_misread_is_refused():
    _, unclear, _ = fp8_model(width=224)
    _, cut, _ = fp8_model(width=192)
    cut.intermediate_dim *= 4
    _, cast, _ = fp8_model()
    reasons = {unclear: "share a block", cut: "cuts the scale blocks", cast.bfloat16(): "a cast"}
    for module, reason in reasons.items():
        with pytest.raises(UnsupportedError, match=reason):
            module(*batch())


def test_fp4_scales_that_are_no_powers_of_two_are_refused():
    module = fp8_model(MXFP4, scale_dtype=torch.float32)[1].cpu()  # on a GPU it is a device-side assertion
    module.down_proj_scale_inv[3, 5, 1] = 0.3
    with pytest.raises(UnsupportedError, match="of two"):
        module(*(tensor.cpu() for tensor in batch()))


def test_converting_keeps_what_is_packed_already_and_warns_of_rounding_twice(caplog, monkeypatch):
    monkeypatch.setenv("MOE_DISPATCH_BACKEND", "torch")  # on a GPU, preparing would run nvcc
    (model, module, weights), (hidden, ids, scores) = fp8_model(), batch()
    before, address = module(hidden, ids, scores), module.down_proj.data_ptr()
    quantize_experts(model, "fp8")
    assert module.quantized.w2.data_ptr() == address and same_bits(module(hidden, ids, scores), before)
    assert "second time" not in caplog.text
    quantize_experts(model, "w4a16")
    wanted = moe_dispatch.run(hidden, weights.dequantize(torch.float32).quantize("w4a16"), (scores, ids))
    assert same_bits(module(hidden, ids, scores), wanted) and caplog.text.count("second time") == 1


@pytest.mark.parametrize(
    "options", [{"format": WHOLE, "scheme": "static"}, {"scale_dtype": torch.float8_e8m0fnu}], ids=str
)
@torch.inference_mode()
def test_a_model_made_in_inference_mode_follows_a_loaded_state(options):
    (_, module, _), (_, other, _), arguments = fp8_model(**options), fp8_model(**options), batch()
    for name, tensor in other.named_parameters():
        if "activation_scale" in name:
            tensor.fill_(0.02)
    module(*arguments)
    torch.nn.Sequential(module).load_state_dict(torch.nn.Sequential(other).state_dict())
    assert same_bits(module(*arguments), other(*arguments))
