"""Adapts SGLang, whose layer dispatches and reduces around its quant method's `apply`."""

import functools
import itertools
from collections.abc import Callable
from typing import Any

import torch
from sglang.srt.distributed.device_communicators.pynccl_allocator import use_symmetric_memory
from sglang.srt.layers.dp_attention import is_allocation_symmetric
from sglang.srt.layers.moe.token_dispatcher import StandardCombineInput
from sglang.srt.layers.moe.utils import get_moe_a2a_backend
from sglang.srt.plugins.hook_registry import HookRegistry, HookType
from sglang.srt.runtime_context import get_exec, get_lora, get_model, get_parallel
from sglang.srt.utils import is_cuda

from ..base.activations import Activation
from ..base.errors import InvalidInputError, UnsupportedError
from . import packing
from .layer import CANT_BE_SAVED, FLOATS_ARE_FREED, ServedLayer
from .packing import Packing
from .takeover import LOAD_FORMATS, Takeover, refuse

RUNNERS = ("triton", "marlin")  # The others change the form of the routing, or the order of gate and up.


def _fp8(method: Any) -> Packing:
    if method.is_fp4_expert:
        return packing.mxfp4(scales="weight_scale_inv")
    block, rows = method.weight_block_size, method.moe_runner_config.intermediate_size_per_partition
    shares_ranks = get_parallel().enable_prefill_cp and get_parallel().enable_cp_tp_group_sharing
    refuse(
        {
            "it is quantized as it loads": not method.quant_config.is_checkpoint_fp8_serialized,
            "we don't read the scales of mxfp8": method.use_mxfp8,
            "w13 and w2 have different blocks": method.w2_weight_block_size not in (None, block),
            "tensor parallelism has cut its blocks": block and rows % block[0],
            # GLM-5-Next then gathers only the quantized rows, and passes hidden states that it has never written.
            "context parallelism may send rows in fp8": block and shares_ranks,
        }
    )
    return packing.fp8(block, "weight_scale_inv" if block else "weight_scale")


def _nvfp4(method: Any) -> Packing:
    refuse({"it is quantized as it loads": not method.quant_config.is_checkpoint_nvfp4_serialized})
    return packing.MODELOPT_NVFP4


def _integers(scheme: Any) -> Packing:
    refuse({"act-order scatters each group's columns": scheme.actorder not in (None, "static")})
    return packing.in_words(scheme.num_bits, scheme.group_size, scheme.sym, transposed=True)


# Each takes the layer's scheme, or its quant method if it has none.
PACKINGS: dict[str, Callable[[Any], Packing]] = {
    "UnquantizedFusedMoEMethod": lambda _: packing.FLOATS,
    "Fp8MoEMethod": _fp8,
    "ModelOptFp8MoEMethod": lambda _: packing.fp8(None),
    "ModelOptNvFp4FusedMoEMethod": _nvfp4,
    "W4AFp8MoEMethod": lambda method: packing.w4afp8(method.quant_config.group_size),
    "W8A8Int8MoEMethod": lambda _: packing.INT8,
    "Mxfp4MoEMethod": lambda _: packing.mxfp4(),
    "Mxfp4MarlinMoEMethod": lambda _: packing.mxfp4(scales="weight_scale_inv"),
    "AWQMoEScheme": lambda scheme: packing.awq(scheme.quant_config),
    "GPTQMarlinMoEScheme": lambda scheme: packing.gptq(scheme.quant_config),
    "CompressedTensorsWNA16MoE": _integers,
    "CompressedTensorsWNA16TritonMoE": _integers,
    "CompressedTensorsW8A8Fp8MoE": lambda scheme: packing.compressed_fp8(scheme.weight_quant),
    "CompressedTensorsW4AFP8MoE": lambda scheme: packing.in_words(4, scheme.group_size, quant="w4a8"),
    "CompressedTensorsW4A16Nvfp4MoE": lambda _: packing.COMPRESSED_NVFP4,
    "CompressedTensorsW4A16Mxfp4MoE": lambda _: packing.mxfp4("weight_packed"),
}


class Overrides:
    """An update may write to any part of the model, or to none, and then runs every layer's post-load step."""

    served: ServedLayer
    unwritten: dict[str, torch.Tensor]  # a sample of each parameter that no loader has been given yet
    shards: set[str]  # those of w13 that its loader has been given, of "w1", "w3" and "w13"

    def restore_weights_before_loading(self, layer: Any) -> None:
        self.served.restore()

    def process_weights_after_loading(self, layer: Any) -> None:
        if self.served.weights is None:
            _check_written(layer, self.unwritten, self.shards)
        self.served.restore()
        self.served.load(layer)
        if self.served.packing.converts:  # SGLang then declines every update before it writes anything.
            layer._derived_weight_cache_error = FLOATS_ARE_FREED
        if not self.served.packing.can_be_saved:
            layer._weight_export_error = CANT_BE_SAVED

    def apply(self, layer: Any, dispatch_output: Any) -> Any:
        hidden, topk = dispatch_output.hidden_states, dispatch_output.topk_output
        with use_symmetric_memory(get_parallel().tp_group, disabled=not is_allocation_symmetric()):
            out = torch.empty_like(hidden)  # The all-reduce is faster from there.
        return StandardCombineInput(self.served.run(hidden, topk.topk_weights, topk.topk_ids, out))


@functools.cache
def plug_in() -> None:
    takeover = Takeover("SGLang", describe, Overrides)

    def offer(_: None, module: Any, *arguments: Any, **options: Any) -> None:
        if served := takeover.offer(module):
            module.quant_method.unwritten = unwritten = {}
            module.quant_method.shards = set()
            for prefix, (key, suffix) in itertools.product(("w13_", "w2_"), served.packing.by_part().items()):
                parameter = getattr(module, name := prefix + suffix)
                if key == "data":  # Reused memory may hold the very weights that are about to be written.
                    parameter.data.zero_()
                unwritten[name] = _sample(parameter)
                _watch(module.quant_method, name, parameter)

    HookRegistry.register("sglang.srt.layers.moe.fused_moe_triton.layer.FusedMoE.__init__", offer, HookType.AFTER)


def _watch(method: Any, name: str, parameter: Any) -> None:
    """Notes each write by the parameter's loader. Updates over IPC give no other notice."""
    loader = parameter.weight_loader

    @functools.wraps(loader)
    def restore_and_load(*arguments: Any, **options: Any) -> None:
        method.unwritten.pop(name, None)
        if name.startswith("w13_"):
            method.shards.update(arguments[3:4] or [options.get("shard_id")])
        if method.served:
            method.served.restore()
        loader(*arguments, **options)

    # ModelOpt's parameters have it as a property that can't be set.
    setattr(parameter, "_weight_loader" if hasattr(parameter, "_weight_loader") else "weight_loader", restore_and_load)


def _sample(parameter: torch.Tensor) -> torch.Tensor:
    """Returns a few of its bytes, which show a write that went around its loader."""
    values = parameter.data.flatten()
    return values[:: len(values) // 257 + 1].clone(memory_format=torch.contiguous_format).view(torch.uint8)


def _check_written(layer: Any, unwritten: dict[str, torch.Tensor], shards: set[str]) -> None:
    """SGLang's models silently skip the tensors whose names they don't know."""
    missing = [name for name, sample in unwritten.items() if torch.equal(_sample(getattr(layer, name)), sample)]
    if layer.moe_runner_config.is_gated and shards in ({"w1"}, {"w3"}):
        missing.append(f"the {'up' if 'w1' in shards else 'gate'} rows")
    if missing and get_model().load_format != "dummy":
        raise InvalidInputError(
            f"SGLang loaded nothing into {', '.join(missing)} of {layer.layer_name}: "
            "the checkpoint lacks these tensors, or this model's loader does not know their names"
        )


def describe(module: Any) -> ServedLayer:
    config, stored, settings = module.moe_runner_config, module.scheme or module.quant_method, get_exec()
    runner, all_to_all = module.runner_backend and module.runner_backend.value, get_moe_a2a_backend().value
    load_format, method = get_model().load_format, type(stored).__name__
    refuse(
        {
            "LoRA is enabled": get_lora().enable_lora or get_lora().lora_paths,
            "experts are load-balanced": settings.moe.enable_eplb or settings.moe.elastic_ep_backend,
            f"tokens are dispatched by {all_to_all}": all_to_all != "none",
            "weights are offloaded": settings.offload.cpu_offload_gb or settings.offload.offload_group_size > 0,
            "weights are paged or moved": settings.moe.enable_paged_experts or get_parallel().dwdp_size > 1,
            "weights come from a cache": get_model().weight_cache_mode != "off",
            "deterministic inference is asked for": settings.deterministic.enable_deterministic_inference,
            f"the load format is {load_format}": load_format not in LOAD_FORMATS,
            f"the model has its own {type(module).__name__}": type(module).__name__ != "FusedMoE",
            "experts also run on the CPU": type(module.quant_method).__name__ == "KTEPWrapperMethod",
            f"we don't read the weights of {method}": method not in PACKINGS,
            f"--moe-runner-backend is {runner}, not {' or '.join(RUNNERS)}": runner and runner not in RUNNERS,
            "the model combines the experts' rows itself": config.no_combine,
            "the model orders gate and up itself": hasattr(module, "inference_moe_w13_interleaved"),
        }
    )
    # The ids arrive local. This map only tells us what share of them stays here, which sets the tiles.
    held, absent = module.num_local_experts, module.num_experts - module.num_local_experts
    # Without a GPU, the models apply the routed scale themselves.
    is_scaled_here = is_cuda() and not module.should_fuse_routed_scaling_factor_in_topk
    activation = _activation(config)
    return ServedLayer(
        name=module.layer_name,
        packing=PACKINGS[method](stored),
        experts=held,
        hidden=module.hidden_size,
        intermediate=module.intermediate_size_per_partition,
        k=module.top_k or 1,
        dtype=module.params_dtype,
        activation=activation,
        interleaved=bool(activation.up_offset) and config.gate_up_interleaved,  # SGLang ignores it otherwise.
        bias="weight_bias" if module.with_bias and hasattr(module, "w2_weight_bias") else None,
        expert_map=[*range(held), *[-1] * absent] if absent else None,
        weight_on_input=config.apply_router_weight_on_input,
        routed_scaling_factor=(is_scaled_here and config.routed_scaling_factor) or 1.0,
    )


def _activation(config: Any) -> Activation:
    name, alpha, limit = config.activation, config.gemm1_alpha, config.gemm1_clamp_limit
    match name, config.is_gated:
        case "silu", True if alpha is not None:
            if config.gemm1_beta in (None, 1):
                return Activation(alpha=alpha, limit=limit, up_offset=1.0)
        case "silu" | "silu_rounded", True:
            return Activation(limit=limit, clamp_after=True) if limit else Activation(limit=config.swiglu_limit or None)
        case "situ", True:
            return Activation(gate_cap=alpha or 4.0, up_cap=limit)
        case ("gelu" | "gelu_tanh", True) | ("silu" | "gelu" | "relu2", False) if not (limit or config.swiglu_limit):
            return Activation(name, gated=config.is_gated)
    raise UnsupportedError(f"we don't know this form of {name}")
