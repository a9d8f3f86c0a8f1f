"""Checkpoints whose packed tensors, and the values that those stand for, come from outside libraries."""

import importlib
import importlib.util
import json
import sys
import types
from dataclasses import dataclass, field
from pathlib import Path

import torch
from compressed_tensors.compressors import ModelCompressor
from compressed_tensors.compressors.pack_quantized.helpers import pack_to_int32
from compressed_tensors.quantization import (
    QuantizationArgs,
    QuantizationConfig,
    apply_quantization_config,
    preset_name_to_scheme,
)
from compressed_tensors.quantization.lifecycle.forward import dequantize, quantize
from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam
from safetensors.torch import save_file
from torch import nn
from torchao.prototype.mx_formats.mx_tensor import MXTensor
from torchao.prototype.mx_formats.nvfp4_tensor import NVFP4Tensor, per_tensor_amax_to_scale
from transformers import FineGrainedFP8Config
from transformers.integrations.finegrained_fp8 import Fp8Dequantize, Fp8Quantize

E, H, I = 3, 256, 128  # noqa: E741
BLOCK = "model.layers.1.mlp."
PROJECTIONS = ("gate_proj", "up_proj", "down_proj")


@dataclass
class Checkpoint:
    config: dict
    tensors: dict = field(default_factory=dict)
    values: dict = field(default_factory=dict)  # by module: what the writer's library decodes
    files: dict = field(default_factory=dict)  # other JSON files

    def save(self, folder, shard_of=None):
        """shard_of: from a tensor's name to its file's."""
        folder.mkdir(exist_ok=True)
        file_of = {name: shard_of(name) if shard_of else "model.safetensors" for name in self.tensors}
        for file in set(file_of.values()):
            held = {name: self.tensors[name].detach().contiguous().clone() for name in file_of if file_of[name] == file}
            save_file(held, folder / file)
        index = {"model.safetensors.index.json": {"weight_map": file_of}} if shard_of else {}
        for name, content in ({"config.json": self.config} | index | self.files).items():
            (folder / name).write_text(json.dumps(content))
        return folder

    def stacked(self, projection):
        return torch.stack([self.values[f"{BLOCK}experts.{expert}.{projection}"] for expert in range(E)])


def float_weights(hidden=H, intermediate=I, shared=0):
    """Every matrix has a magnitude of its own, and so has every row, so a scale in the wrong place shows."""
    widths = {f"experts.{expert}": intermediate for expert in range(E)}
    widths |= {"shared_experts": shared * intermediate} if shared else {}
    weights = {}
    for owner, width in widths.items():
        for projection in PROJECTIONS:
            rows, columns = (hidden, width) if projection == "down_proj" else (width, hidden)
            size = 0.02 * (1 + 2 * torch.rand(())) * (0.5 + torch.rand(rows, 1))
            weights[f"{BLOCK}{owner}.{projection}"] = (size * torch.randn(rows, columns)).bfloat16()
    return weights


def model_config(quantization=None):
    config = {"model_type": "deepseek_v3", "n_routed_experts": E, "hidden_act": "silu", "dtype": "bfloat16"}
    return config | ({"quantization_config": quantization} if quantization else {})


def by_matrix(write, quantization, **sizes):
    """write: from a float matrix to its tensors by suffix, and their value."""
    checkpoint = Checkpoint(model_config(quantization))
    for module, weight in float_weights(**sizes).items():
        tensors, checkpoint.values[module] = write(weight)
        checkpoint.tensors |= {f"{module}.{suffix}": tensor for suffix, tensor in tensors.items()}
    return checkpoint


def unquantized(**sizes):
    return by_matrix(lambda weight: ({"weight": weight}, weight), None, **sizes)


def compressed(preset, *, format=None, weights=None, inputs=None, **sizes):
    """Through compressed-tensors' whole path, config included. `weights` and `inputs` change the preset."""
    model, floats = nn.Module(), float_weights(**sizes)
    for name, weight in floats.items():
        parent = model
        for step in name.split(".")[:-1]:
            if not hasattr(parent, step):
                parent.add_module(step, nn.Module())
            parent = getattr(parent, step)
        parent.add_module(name.rpartition(".")[2], _linear(weight))
    scheme = preset_name_to_scheme(preset, ["Linear"])
    scheme.weights = QuantizationArgs(**scheme.weights.model_dump() | (weights or {}))
    if inputs:
        scheme.input_activations = QuantizationArgs(**inputs)
    apply_quantization_config(model, QuantizationConfig(config_groups={"group_0": scheme}), show_progress=False)
    for name in floats:
        _calibrate(model.get_submodule(name), scheme.weights)
    compressor = ModelCompressor.from_pretrained_model(model, format)
    compressor.compress_model(model)
    described = json.loads(compressor.quantization_config.model_dump_json())
    checkpoint = Checkpoint(model_config(described), {name: t.clone() for name, t in model.state_dict().items()})
    compressor.decompress_model(model)
    checkpoint.values = {name: model.get_submodule(name).weight.detach() for name in floats}
    return checkpoint


def block_fp8(**sizes):
    """DeepSeek's names for compressed-tensors' blocks, which may be partial."""
    checkpoint = compressed("FP8_BLOCK", **sizes)
    checkpoint.config["quantization_config"] = FineGrainedFP8Config().to_dict()
    checkpoint.tensors = {name.replace("_scale", "_scale_inv"): t for name, t in checkpoint.tensors.items()}
    return checkpoint


def transformers_fp8(suffix="weight_scale_inv", as_bytes=False, **options):
    config = FineGrainedFP8Config(**options)
    quantizer = types.SimpleNamespace(quantization_config=config)

    def write(weight):
        data, scales = Fp8Quantize(quantizer)._quantize_one("weight", weight).values()
        tensors = {"weight": data, suffix: scales.view(torch.uint8) if as_bytes else scales}
        tensors |= {"input_scale": _input_scale()} if config.activation_scheme == "static" else {}
        return tensors, Fp8Dequantize(quantizer)._dequantize_one(data, tensors[suffix], torch.float32)

    return by_matrix(write, config.to_dict())


def modelopt(checkpoint, algorithm):
    """Moves the description to ModelOpt's own file."""
    checkpoint.config.pop("quantization_config", None)
    checkpoint.files["hf_quant_config.json"] = {"quantization": {"quant_algo": algorithm}}
    return checkpoint


def as_mixtral(checkpoint):
    """Renames the tensors as Mixtral's files have them."""
    checkpoint.config["model_type"] = "mixtral"
    for old, new in {"mlp": "block_sparse_moe", "gate_proj": "w1", "down_proj": "w2", "up_proj": "w3"}.items():
        checkpoint.tensors = {name.replace(old, new): tensor for name, tensor in checkpoint.tensors.items()}
    return checkpoint


def nvfp4_matrix(weight):
    packed = NVFP4Tensor.to_nvfp4(weight, per_tensor_scale=per_tensor_amax_to_scale(weight.abs().max().float()))
    scales = {
        "weight_scale": packed.scale,
        "weight_scale_2": packed.per_tensor_scale,
        "input_scale": _input_scale(6 * 448),
    }
    return {"weight": packed.qdata.view(torch.uint8)} | scales, packed.dequantize(torch.float32)


def mxfp4_matrix(weight):
    packed = MXTensor.to_mx(weight, torch.float4_e2m1fn_x2, 32)
    return {"weight": packed.qdata.view(torch.int8), "scale": packed.scale}, packed.dequantize(torch.float32)


def deepseek_v4_fp4():
    def write(weight):
        tensors, _ = mxfp4_matrix(weight)
        return tensors, Fp8Dequantize(None)._dequantize_one(tensors["weight"], tensors["scale"], torch.float32)

    checkpoint = by_matrix(write, {"quant_method": "fp8", "weight_block_size": [128, 128], "scale_fmt": "ue8m0"})
    checkpoint.config["expert_dtype"] = "fp4"
    return checkpoint


def w4afp8():
    """No library writes it: it is compressed-tensors' int4 with each byte XOR 0x88, as vLLM's loader has it."""
    arguments = QuantizationArgs(num_bits=4, group_size=128, strategy="group")

    def write(weight):
        scales, _ = calculate_qparams(*_ranges(weight.float(), arguments), arguments)
        values = quantize(weight.float(), scales, None, arguments, dtype=torch.int8)
        data = (pack_to_int32(values, 4).view(torch.uint8) ^ 0x88).view(torch.int8)
        return {"weight": data, "weight_scale_inv": scales}, dequantize(values, scales, args=arguments)

    checkpoint = by_matrix(write, {"quant_method": "w4afp8"})
    for expert in range(E):
        checkpoint.tensors |= {f"{BLOCK}experts.{expert}.w{n}.input_scale": _input_scale() for n in (1, 2, 3)}
    return checkpoint


def gptq(group_size=32, sym=False, checkpoint_format="gptq", bits=4):
    module = "qlinear_torch_zp" if checkpoint_format == "gptq" else "qlinear_torch"
    packer = _from_auto_round(f"auto_round_extension.torch.{module}").QuantLinear

    def write(weight):
        rows, columns = weight.shape
        packed = packer(bits, group_size, columns, rows, False)
        packed.device = "cpu"  # the second version's packer reads it, and nothing sets it
        packed.pack(_linear(weight.half()), *_int_grids(weight, group_size, sym, bits))
        groups = packer(bits, group_size, columns, rows, False, g_idx=True).g_idx  # its forward then needs a square
        return packed.state_dict() | {"g_idx": groups}, packed(torch.eye(columns)).T.half()

    config = {"bits": bits, "group_size": group_size, "sym": sym, "checkpoint_format": checkpoint_format}
    return by_matrix(write, {"quant_method": "gptq", "desc_act": False} | config)


def awq(group_size=64, **sizes):
    library = _from_auto_round("auto_round.export.export_to_awq.utils")

    def write(weight):
        scales, zeros = (grid.T.contiguous() for grid in _int_grids(weight, group_size, sym=False))
        packed = library.WQLinear_GEMM.from_linear(_linear(weight.half()), 4, group_size, scales=scales, zeros=zeros)
        values = library.dequantize_gemm(packed.qweight, packed.qzeros, packed.scales, 4, group_size)
        return packed.state_dict(), values.T

    config = {"quant_method": "awq", "bits": 4, "group_size": group_size, "zero_point": True, "version": "GEMM"}
    return by_matrix(write, config, **sizes)


def auto_round(checkpoint, packing_format):
    """Describes GPTQ's or AWQ's tensors as AutoRound's own format does."""
    given = checkpoint.config["quantization_config"]
    described = {key: given.get(key, False) for key in ("bits", "group_size", "sym")} | {"data_type": "int"}
    checkpoint.config["quantization_config"] = described | {
        "quant_method": "auto-round",
        "packing_format": packing_format,
    }
    checkpoint.tensors = {name: tensor for name, tensor in checkpoint.tensors.items() if "g_idx" not in name}
    return checkpoint


def mxfp8_matrix(weight, suffix="weight_scale"):
    packed = MXTensor.to_mx(weight, torch.float8_e4m3fn, 32)
    return {"weight": packed.qdata, suffix: packed.scale.view(torch.uint8)}, packed.dequantize(torch.float32)


def _from_auto_round(module):
    """Its packers need only torch, but its __init__ files import datasets and accelerate, and patch transformers."""
    if "auto_round" not in sys.modules:
        root = Path(importlib.util.find_spec("auto_round").origin).parents[1]
        for name in ("auto_round", "auto_round.utils", "auto_round.export", "auto_round.export.export_to_awq"):
            sys.modules[name] = types.ModuleType(name)
            sys.modules[name].__path__ = [str(root.joinpath(*name.split(".")))]
        sys.modules["auto_round.utils"].get_packing_device = lambda device: "cpu"
    return importlib.import_module(module)


def _linear(weight):
    linear = nn.Linear(*weight.shape[::-1], bias=False, device="meta")
    linear.weight = nn.Parameter(weight, requires_grad=False)
    return linear


def _input_scale(reach=448):
    """For inputs of up to 9 to 18, in a format whose largest value is `reach`."""
    return 9 * (1 + torch.rand(())) / reach


def _int_grids(weight, group_size, sym, bits=4):
    arguments = QuantizationArgs(num_bits=bits, group_size=group_size, symmetric=sym)
    scales, zeros = calculate_qparams(*_ranges(weight.half(), arguments), arguments)
    return scales, zeros.int() + 2 ** (bits - 1)


def _ranges(weight, arguments):
    rows, columns = weight.shape
    blocks = {"tensor": (rows, columns), "channel": (1, columns), "block": arguments.block_structure}
    block = blocks.get(arguments.strategy, (1, arguments.group_size))
    low, high = (
        sign * nn.functional.max_pool2d(sign * weight[None].float(), block, ceil_mode=True)[0] for sign in (-1, 1)
    )
    return low.to(weight.dtype), high.to(weight.dtype)


@torch.no_grad()
def _calibrate(linear, arguments):
    global_scale = None
    if hasattr(linear, "weight_global_scale"):
        global_scale = linear.weight_global_scale.copy_(generate_gparam(*linear.weight.aminmax()))
    scales, zero_points = calculate_qparams(*_ranges(linear.weight, arguments), arguments, global_scale)
    linear.weight_scale.copy_(scales.view_as(linear.weight_scale))
    if hasattr(linear, "weight_zero_point"):
        linear.weight_zero_point.copy_(zero_points.view_as(linear.weight_zero_point))
    if hasattr(linear, "input_scale"):
        linear.input_scale.fill_(_input_scale())
    if hasattr(linear, "input_global_scale"):
        linear.input_global_scale.fill_(1 / _input_scale(6 * 448))
