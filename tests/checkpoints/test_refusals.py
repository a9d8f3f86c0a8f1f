"""What can't be honoured gets an error that names the file or tensor, and the cause."""

import copy
import functools

import pytest
import torch

from moe_dispatch import InvalidInputError, MoEDispatchError, UnsupportedError, load
from tests.checkpoints import writers
from tests.checkpoints.writers import BLOCK, E, H, I

UP = f"{BLOCK}experts.1.up_proj"
WEIGHTS = "quantization_config.config_groups.group_0.weights"


def routed():
    checkpoint = writers.unquantized()
    checkpoint.config |= {"num_experts_per_tok": 2, "n_group": 1, "topk_group": 1, "routed_scaling_factor": 1}
    checkpoint.tensors |= {
        f"{BLOCK}gate.weight": torch.randn(E, H),
        f"{BLOCK}gate.e_score_correction_bias": torch.ones(E),
    }
    return checkpoint


def fused_fp8():
    checkpoint = writers.Checkpoint(writers.model_config({"quant_method": "fp8", "weight_block_size": [128, 128]}))
    for name, shape, grid in (("gate_up_proj", (192, 128), (2, 1)), ("down_proj", (128, 96), (1, 1))):
        checkpoint.tensors[f"{BLOCK}experts.{name}"] = torch.ones(E, *shape).to(torch.float8_e4m3fn)
        checkpoint.tensors[f"{BLOCK}experts.{name}_scale_inv"] = torch.ones(E, *grid)
    return checkpoint


WRITERS = {
    "float": writers.unquantized,
    "routed": routed,
    "unlisted": lambda: set_key(writers.unquantized(), "model_type", "novel"),
    "fused": fused_fp8,
    "fp8": writers.transformers_fp8,
    "gptq": writers.gptq,
    "8 bits": lambda: writers.gptq(bits=8),
    "auto-round": lambda: writers.auto_round(writers.gptq(), "auto_round:auto_gptq"),
    "awq": writers.awq,
    "v4": writers.deepseek_v4_fp4,
    "nvfp4": lambda: writers.by_matrix(writers.nvfp4_matrix, {"quant_method": "modelopt", "quant_algo": "NVFP4"}),
} | {preset: functools.partial(writers.compressed, preset) for preset in ("FP8", "W8A8", "W4A16_ASYM", "NVFP4")}


@functools.cache
def _written(kind):
    return WRITERS[kind]()


def written(kind):
    original = _written(kind)
    return writers.Checkpoint(copy.deepcopy(original.config), dict(original.tensors))


def set_key(checkpoint, path, value):
    *sections, key = path.split(".")
    functools.reduce(dict.get, sections, checkpoint.config)[key] = value
    return checkpoint


@pytest.mark.parametrize(
    "kind, key, value, error, message",
    [
        ("float", "hidden_act", "mish", UnsupportedError, 'config.json: hidden_act is "mish"'),
        ("float", "n_routed_experts", E + 1, InvalidInputError, f"experts.{E}.gate_proj are missing"),
        ("float", "n_routed_experts", E - 1, InvalidInputError, f"experts.{E - 1}.*n_routed_experts is {E - 1}"),
        ("float", "n_routed_experts", None, InvalidInputError, "number of experts is missing"),
        ("float", "n_routed_experts", "3", InvalidInputError, "n_routed_experts: Expected `int`"),
        ("float", "swiglu_limit", 0.5, UnsupportedError, "swiglu_limit is 0.5; how the family"),
        ("gptq", "quantization_config.sym", True, InvalidInputError, "qzeros is off centre"),
        ("auto-round", "quantization_config.data_type", "mx_fp", UnsupportedError, 'data_type is "mx_fp"'),
        ("auto-round", "quantization_config.packing_format", "gguf", UnsupportedError, 'packing_format is "gguf"'),
        (
            "auto-round",
            "quantization_config.rotation_config",
            {"size": 32},
            UnsupportedError,
            "rotation_config.*rotated",
        ),
        ("auto-round", "quantization_config.extra_config", {UP: {"bits": 2}}, UnsupportedError, f"{UP}.bits is 2"),
        ("auto-round", "quantization_config.extra_config", {"(": {}}, InvalidInputError, "extra_config has the bad"),
        ("8 bits", "quantization_config.sym", False, UnsupportedError, "gate_proj is int8.*only int4 experts"),
        ("float", "model_type", "muse_spark", UnsupportedError, "end in a norm"),
        ("float", "model_type", "hy_v4", UnsupportedError, "activation is clamped"),
        ("float", "model_type", "nemotron_h", UnsupportedError, "have a gate projection"),
        ("float", "quantization_config", {"quant_method": "hqq"}, UnsupportedError, 'quant_method is "hqq"'),
        ("unlisted", "swiglu_limit", 7, UnsupportedError, "swiglu_limit is 7"),
        ("unlisted", "mlp_gate_softcap", 7, UnsupportedError, "mlp_gate_softcap is 7"),
        ("unlisted", "hidden_act", None, InvalidInputError, "hidden_act is missing"),
        ("routed", "routed_scaling_factor", None, InvalidInputError, "routed_scaling_factor is missing"),
        ("routed", "num_experts_per_tok", E + 1, InvalidInputError, "config.json: the routing settings.*k must be"),
        ("fused", "model_type", "novel", UnsupportedError, "order of gate and up rows"),
        ("fused", "model_type", "qwen3_moe", UnsupportedError, "gate_up_proj.*can't be cut into 2"),
        ("fused", "n_routed_experts", E + 1, InvalidInputError, f"down_proj must hold the config's {E + 1} experts"),
        ("fp8", "quantization_config", None, InvalidInputError, "weight is float8_e4m3fn, but.*no quantization_config"),
        ("fp8", "quantization_config.weight_block_size", [64, 64], InvalidInputError, r"scale_inv must be \[4, 2\]"),
        ("fp8", "quantization_config.weight_block_size", [128], InvalidInputError, "block_size: Expected.*length 2"),
        ("fp8", "quantization_config.activation_scheme", "static", InvalidInputError, "input_scale is missing"),
        ("v4", "expert_dtype", None, InvalidInputError, "weight must be float8_e4m3fn, got int8"),
        ("nvfp4", "quantization_config.quant_algo", "NVFP4_AWQ", UnsupportedError, 'quant_algo is "NVFP4_AWQ"'),
        ("gptq", "quantization_config.desc_act", True, UnsupportedError, "desc_act is true; act-order"),
        ("gptq", "quantization_config.bits", 3, UnsupportedError, "bits is 3"),
        ("gptq", "quantization_config.checkpoint_format", "marlin", UnsupportedError, 'format is "marlin"'),
        ("awq", "quantization_config.version", "gemv", UnsupportedError, 'version is "gemv"'),
        ("awq", "quantization_config.group_size", 32, InvalidInputError, "scales must be"),
        ("W4A16_ASYM", f"{WEIGHTS}.actorder", "group", UnsupportedError, "actorder.*act-order"),
        ("W4A16_ASYM", f"{WEIGHTS}.num_bits", 2, UnsupportedError, "num_bits is 2"),
        ("W4A16_ASYM", f"{WEIGHTS}.symmetric", True, UnsupportedError, "weight_zero_point is no part"),
        ("W8A8", f"{WEIGHTS}.symmetric", False, UnsupportedError, "symmetric is false"),
        ("W8A8", f"{WEIGHTS}.num_bits", 4, InvalidInputError, "weight must hold.*4-bit values"),
        ("W8A8", "quantization_config.transform_config", {"config_groups": {}}, UnsupportedError, "rotated"),
    ],
)
def test_a_config(tmp_path, kind, key, value, error, message):
    with pytest.raises(error, match=message):
        load(set_key(written(kind), key, value).save(tmp_path), 1)


@pytest.mark.parametrize(
    "kind, name, change, error, message",
    [
        ("float", f"{UP}.weight", lambda t: t[1:], InvalidInputError, rf"{UP} must be \[{I}, {H}\]"),
        ("float", f"{UP}.weight", lambda t: t.half(), UnsupportedError, f"{UP} is float16, but"),
        ("float", f"{UP}.bias", lambda _: torch.ones(I), InvalidInputError, f"{UP}: a bias is missing"),
        ("float", f"{UP}.weight_scale", lambda _: torch.ones(1), UnsupportedError, f"{UP}.weight_scale is no part"),
        ("float", f"{BLOCK}experts.norm.weight", lambda _: torch.ones(H), UnsupportedError, "experts.norm.weight"),
        ("float", f"{BLOCK}experts.down_proj", lambda _: torch.ones(E, H, I), InvalidInputError, "also stored fused"),
        ("float", "draft.layers.1.mlp.experts.0.w1.weight", lambda _: torch.ones(1), UnsupportedError, "ambiguous"),
        ("fused", f"{BLOCK}experts.up_proj", lambda _: torch.ones(E, 96, 128), InvalidInputError, "also joined"),
        ("routed", f"{BLOCK}gate.weight", lambda t: t[1:], InvalidInputError, "gate.weight must hold floats for"),
        ("fp8", f"{UP}.weight_scale_inv", lambda t: t / 0, InvalidInputError, f"{UP}.weight_scale_inv.*not finite"),
        ("v4", f"{UP}.scale", lambda t: 3 * t.float(), InvalidInputError, f"{UP}.scale must hold powers of two"),
        ("gptq", f"{UP}.g_idx", lambda t: t.flip(0), UnsupportedError, f"{UP}.g_idx.*act-order"),
        ("W4A16_ASYM", f"{UP}.weight_g_idx", lambda _: torch.arange(H), UnsupportedError, f"{UP}.weight_g_idx"),
        ("nvfp4", f"{UP}.pre_quant_scale", lambda _: torch.ones(H), UnsupportedError, f"{UP}.pre_quant_scale"),
        ("NVFP4", f"{UP}.weight_global_scale", lambda t: 0 * t, InvalidInputError, "global_scale must be a finite"),
    ],
)
def test_a_tensor(tmp_path, kind, name, change, error, message):
    checkpoint = written(kind)
    checkpoint.tensors[name] = change(checkpoint.tensors.get(name))
    with pytest.raises(error, match=message):
        load(checkpoint.save(tmp_path), 1)


@pytest.mark.parametrize("kind", ["float", "fp8", "gptq", "awq", "v4", "nvfp4", "FP8", "W8A8", "W4A16_ASYM", "NVFP4"])
def test_any_tensor_missing_or_misshapen(tmp_path, kind):
    damages = [None, lambda t: t.flatten()[0], lambda t: t[None].repeat_interleave(2, 0), lambda t: t.flatten()[:0]]
    for name, tensor in _written(kind).tensors.items():
        for damage in damages if name.startswith(UP) else ():
            if name.endswith(("g_idx", "weight_shape")) and not damage:
                continue  # they only confirm the others
            if kind.lower() == "nvfp4" and "input_" in name and not damage:
                continue  # as for an expert that calibration never reached
            checkpoint = written(kind)
            del checkpoint.tensors[name]
            if damage and (damaged := damage(tensor)).numel() == tensor.numel():
                continue
            checkpoint.tensors |= {name: damaged} if damage else {}
            with pytest.raises(MoEDispatchError, match=UP):
                load(checkpoint.save(tmp_path), 1)


def test_a_layer_without_experts(tmp_path):
    checkpoint = written("float")
    checkpoint.tensors["model.layers.11.mlp.up_proj.weight"] = torch.ones(1)
    with pytest.raises(InvalidInputError, match=r"layer 11 is dense.*: 1$"):
        load(checkpoint.save(tmp_path), 11)
    with pytest.raises(InvalidInputError, match=r"there is no layer 2.*: 1$"):
        load(tmp_path, 2)


def test_shared_experts_that_cannot_join_the_routed_ones(tmp_path):
    checkpoint = written("fp8")
    with pytest.raises(InvalidInputError, match=r"shared_experts\.down_proj are missing"):
        load(checkpoint.save(tmp_path), 1, shared=True)
    for width, message in ((I, "shared_experts.gate_proj is bfloat16, but"), (I + 8, "no multiple of the routed")):
        floats = writers.unquantized(intermediate=width, shared=1).tensors
        checkpoint.tensors |= {name: tensor for name, tensor in floats.items() if "shared" in name}
        assert load(checkpoint.save(tmp_path), 1).shared == 0
        with pytest.raises(UnsupportedError, match=message):
            load(tmp_path, 1, shared=True)


@pytest.mark.parametrize("name", ["shared_experts.norm.weight", "shared_expert_gate.weight", "shared_mlp.w2.weight"])
def test_no_tensor_of_the_shared_experts_is_dropped(tmp_path, name):
    checkpoint = writers.unquantized(hidden=16, intermediate=8, shared=1)
    checkpoint.tensors[BLOCK + name] = torch.ones(16)
    assert load(checkpoint.save(tmp_path), 1, shared=False).shared == 0
    with pytest.raises(UnsupportedError, match=name):
        load(tmp_path, 1, shared=True)


@pytest.mark.parametrize(
    "argument, value",
    [("layer", -1), ("layer", "1"), ("device", "nowhere"), ("revision", "main"), ("revision", 1), ("shared", "no")]
    + [("experts", ids) for ids in ([], [0, 0], [E], [-1], [0.0], 2, [True, False], torch.tensor([True, False]))],
)
def test_an_argument(tmp_path, argument, value):
    with pytest.raises(InvalidInputError, match=f"{argument} must be"):
        load(written("float").save(tmp_path), **{"layer": 1, argument: value})


@pytest.mark.parametrize("hidden", [torch.ones(2, H + 1), torch.ones(2, H).int(), torch.ones(H, device="meta"), None])
def test_what_the_router_is_given(tmp_path, hidden):
    with pytest.raises(InvalidInputError, match=r"^hidden "):
        load(written("routed").save(tmp_path), 1).router(hidden)


@pytest.mark.parametrize(
    "kind, suffix, value", [("NVFP4", "weight_global_scale", torch.inf), ("nvfp4", "weight_scale_2", 0.0)]
)
def test_a_global_scale_that_would_zero_a_matrix(tmp_path, kind, suffix, value):
    checkpoint = written(kind)
    checkpoint.tensors[f"{UP}.{suffix}"] = torch.tensor(value)
    with pytest.raises(InvalidInputError, match=f"{UP}.{suffix} must be a finite scale above 0"):
        load(checkpoint.save(tmp_path), 1)
