"""Adapts vLLM, whose runner routes, scales, reduces and runs the shared experts around its quant method's `apply`."""

import functools
from collections.abc import Callable
from typing import Any

from torch import Tensor
from vllm import envs
from vllm.config import get_current_vllm_config
from vllm.model_executor.layers.fused_moe.runner.moe_runner import MoERunner
from vllm.model_executor.model_loader import ShardedStateLoader
from vllm.model_executor.model_loader.reload import direct, layerwise
from vllm.platforms import current_platform

from ..base.activations import Activation
from ..base.errors import UnsupportedError
from . import QUANT_VARIABLE, packing
from .layer import CANT_BE_SAVED, ServedLayer
from .packing import Packing
from .takeover import LOAD_FORMATS, Takeover, refuse

# Other subclasses belong to models that run their own kernels on the repacked weights.
RUNNERS = ("MoERunner", "TransformersMoERunner")
MODULES = ("RoutedExperts", "GptOssRoutedExperts", "TransformersRoutedExperts")
ON_HOPPER_ONLY = ("flint", "zaya")  # On Blackwell, these do so with the stock classes.

PACKINGS: dict[str, Callable[[Any], Packing]] = {
    "UnquantizedFusedMoEMethod": lambda _: packing.FLOATS,
    "Fp8MoEMethod": lambda method: packing.fp8(method.moe_block_shape, method.weight_scale_name),
    "ModelOptFp8MoEMethod": lambda _: packing.fp8(None),
    "ModelOptNvFp4FusedMoE": lambda _: packing.MODELOPT_NVFP4,
    "AutoAWQMoEMethod": lambda method: packing.awq(method.quant_config),
    "AutoGPTQMoEMethod": lambda method: packing.gptq(method.quant_config),
    "GptOssMxfp4MoEMethod": lambda _: packing.mxfp4(),
    "Mxfp4MoEMethod": lambda _: packing.mxfp4(),
    "PackedMxfp4MoEMethod": lambda _: packing.mxfp4("weight_packed"),
    "CompressedTensorsW4A4Mxfp4MoEMethod": lambda _: packing.mxfp4("weight_packed"),
    "CompressedTensorsW4A8Mxfp4MoEMethod": lambda _: packing.mxfp4("weight_packed"),
    "CompressedTensorsW4A4Nvfp4MoEMethod": lambda _: packing.COMPRESSED_NVFP4,
    "CompressedTensorsW8A8Fp8MoEMethod": lambda method: packing.compressed_fp8(method.weight_quant),
    "CompressedTensorsW8A8Int8MoEMethod": lambda _: packing.INT8,
    "CompressedTensorsWNA16MoEMethod": lambda m: packing.in_words(m.num_bits, m.group_size, m.symmetric),
    "CompressedTensorsW4A8Fp8MoEMethod": lambda method: packing.in_words(
        4, method.group_size, quant="w4a8"
    ),  # W4AFP8 too
}

_loaded: set[str] = set()  # the names of the layers that we run


class Overrides:
    served: ServedLayer
    is_monolithic = False  # So vLLM routes.
    skip_forward_padding = True
    has_unpadded_output = False

    def get_fused_moe_quant_config(self, layer: Any) -> None:
        return None

    def process_weights_after_loading(self, layer: Any) -> None:
        if layer._loaded_expert_biases:  # GPTQ has these parameters whether or not the checkpoint fills them.
            self.served.bias = "bias"
        if self.served.packing.converts and self.served.weights:
            _complete_update(layer, self.served)
        self.served.load(layer)
        _loaded.add(self.served.name)

    def apply(self, layer: Any, x: Tensor, topk_weights: Tensor, topk_ids: Tensor, *_: Any, **__: Any) -> Tensor:
        return self.served.run(x, topk_weights, topk_ids)


@functools.cache
def plug_in() -> None:
    """Wraps the runner's constructor. A registered layer would miss the subclasses of `RoutedExperts`, as gpt-oss's."""
    takeover, construct = Takeover("vLLM", describe, Overrides), MoERunner.__init__

    @functools.wraps(construct)
    def construct_and_offer(runner: Any, *arguments: Any, **options: Any) -> None:
        construct(runner, *arguments, **options)
        takeover.offer(runner.routed_experts, runner, get_current_vllm_config())

    MoERunner.__init__ = construct_and_offer
    # vLLM keys its compiled graphs by these values. Those for its own kernels pad the hidden states, and ours don't.
    envs.environment_variables["MOE_DISPATCH_LAYERS"] = lambda: sorted(_loaded)
    direct._module_refusal = functools.partial(_why_not_reload_directly, direct._module_refusal)
    ShardedStateLoader.save_model = staticmethod(functools.partial(_save, ShardedStateLoader.save_model))


def _served_layers(model: Any) -> list[ServedLayer]:
    layers = (getattr(getattr(module, "quant_method", None), "served", None) for module in model.modules())
    return [layer for layer in layers if layer]


def _save(stock: Callable[..., None], model: Any, *arguments: Any, **options: Any) -> None:
    refuse({CANT_BE_SAVED: not all(layer.packing.can_be_saved for layer in _served_layers(model))})
    stock(model, *arguments, **options)


def _why_not_reload_directly(stock: Callable[[Any], str | None], model: Any) -> str | None:
    """Freed floats can't be written to. Given a reason, vLLM reloads through temporary ones, a layer at a time."""
    return QUANT_VARIABLE if any(layer.packing.converts for layer in _served_layers(model)) else stock(model)


def _complete_update(module: Any, served: ServedLayer) -> None:
    """Those temporary parameters start as zeros. If an update left any, this makes it again over the present values."""
    update = layerwise.get_layerwise_info(module)
    if not update.loaded_weights or update.load_numel >= update.load_numel_total:
        return
    served.write_floats(module)
    for name, present in update.kernel_tensors[0].items():
        if present.numel():  # a bias
            getattr(module, name).data.copy_(present)
    for name, given in update.loaded_weights:
        getattr(module, name).weight_loader(*given.args, **given.kwargs)


def describe(module: Any, runner: Any, config: Any) -> ServedLayer:
    moe, method = module.moe_config, type(module.quant_method).__name__
    offload, load_format = config.offload_config, config.load_config.load_format
    family = config.model_config and config.model_config.hf_text_config.model_type
    is_hopper = current_platform.is_device_capability(90)
    refuse(
        {
            "LoRA is enabled": moe.is_lora_enabled,
            "experts are load-balanced": moe.moe_parallel_config.enable_eplb,
            "tokens are dispatched between ranks": moe.dp_size > 1 or moe.pcp_size > 1 or moe.is_sequence_parallel,
            "weights are offloaded": offload.uva.cpu_offload_gb or offload.prefetch.offload_group_size,
            "batch invariance is asked for": envs.VLLM_BATCH_INVARIANT,
            f"the load format is {load_format}": load_format not in LOAD_FORMATS,
            f"the model has its own {type(runner).__name__}": type(runner).__name__ not in RUNNERS,
            f"the model has its own {type(module).__name__}": type(module).__name__ not in MODULES,
            f"{family} has its own kernels for this GPU": family in ON_HOPPER_ONLY and not is_hopper,
            "--monokernel runs the model's own kernels": config.kernel_config.monokernel,
            "the model combines the experts' rows itself": moe._defer_moe_finalize,
            "shared experts are quantized as they load": module.shared_expert_online_loader,
            f"we don't read the weights of {method}": method not in PACKINGS,
        }
    )
    expert_map = module.expert_map
    if expert_map is not None:  # Fused shared experts have the last ids, and every rank holds them.
        shared = module.expert_map_manager.num_fused_shared_experts
        expert_map = [
            *expert_map.tolist()[: moe.num_experts],
            *range(moe.num_local_experts - shared, moe.num_local_experts),
        ]
    return ServedLayer(
        name=module.layer_name,
        packing=PACKINGS[method](module.quant_method),
        experts=moe.num_local_experts,
        hidden=moe.hidden_dim_unpadded,
        intermediate=moe.intermediate_size // moe.tp_size,
        k=moe.experts_per_token,
        dtype=module.params_dtype,
        activation=_activation(moe),
        interleaved=moe.activation.value == "swigluoai",
        bias="bias" if moe.has_bias and hasattr(module, "w2_bias") else None,
        expert_map=expert_map,
        weight_on_input=module.apply_router_weight_on_input,
    )


def _activation(moe: Any) -> Activation:
    name, limit, alpha, offset = moe.activation.value, moe.swiglu_limit, moe.swiglu_alpha, moe.swiglu_beta
    match name:
        case "swigluoai":
            return Activation(alpha=1.702, limit=7.0, up_offset=1.0)
        case "swigluoai_uninterleave":
            return Activation(alpha=alpha or 1.0, limit=limit, up_offset=offset or 0.0)
        case "swiglustep":
            return Activation(limit=limit or 7.0, clamp_after=True)
        case "situ":
            return Activation(gate_cap=moe.activation_situ_beta, up_cap=moe.activation_situ_linear_beta)
        case "silu" if alpha in (None, 1) and not offset:
            return Activation(limit=limit)
        case "gelu" | "gelu_tanh" | "silu_no_mul" | "gelu_no_mul" | "gelu_tanh_no_mul" | "relu2_no_mul" if not limit:
            return Activation(name.removesuffix("_no_mul"), gated=moe.activation.is_gated)
    raise UnsupportedError(f"we don't know this form of {name}")
