"""Runs peft's LoRA on the experts as low-rank products. Experts that don't call us pass straight through.

peft keeps its own layers, and so its own files. It takes custom layers only through each `LoraConfig`, and has no way
to adapt what is not a parameter, so a few of its methods are wrapped.
"""

from contextlib import ExitStack
from typing import Any, NamedTuple

import torch
from peft.tuners.lora import ParamWrapper
from peft.tuners.tuners_utils import BaseTuner, check_adapters_to_merge
from peft.utils import ModulesToSaveWrapper
from torch import Tensor, nn

from ..base.errors import UnsupportedError
from ..layer.lora import LoRA
from .llama4 import RoutedExperts
from .overrides import _wraps
from .packed import PackedExperts, pack, packed_modules, unpack
from .quantizer import Quantizer
from .reading import CONVERTED, NAME, is_fp8_class, read_weights, tensor_names

KEYWORDS = {"gate_up_proj": "lora13", "up_proj": "lora13", "down_proj": "lora2"}  # as `experts_forward` takes them
UNMERGED = "_moe_dispatch_unmerged"


class Unmerged(NamedTuple):
    """Holds packed experts while adapters are merged into their floats, so that unmerging is exact."""

    packed: PackedExperts
    merged: set[str]  # the names of the parameters that have an adapter in them


# Adding adapters


@_wraps(BaseTuner)
def inject_adapter(self: Any, model: nn.Module, *arguments: Any, **options: Any) -> None:
    """Shows peft the experts as the stock float model has them, so that an adapter fits both."""
    # `prepare_model_for_kbit_training` casts tensor by tensor, which packed experts don't notice.
    is_in_fp32 = all(tensor.dtype not in (torch.float16, torch.bfloat16) for tensor in model.parameters())
    with ExitStack() as undo:
        for experts in packed_modules(model).values():
            if is_in_fp32 and read_weights(experts).dtype != torch.float32:
                experts.float()
            for name in tensor_names(experts):  # peft passes over a target that it doesn't find, such as a bias.
                experts.register_parameter(name, _stand_in(experts, name) if name in KEYWORDS else nn.Parameter())
                undo.callback(delattr, experts, name)
        for experts in model.modules():
            if isinstance(experts, RoutedExperts):  # Stock Llama-4 lacks the flag, so peft swaps its A and B.
                experts.is_transposed = False
                undo.callback(setattr, experts, "is_transposed", True)
        inject_adapter.__wrapped__(self, model, *arguments, **options)


@_wraps(ModulesToSaveWrapper)
def update(self: Any, *arguments: Any, **options: Any) -> None:
    if packed_modules(self.original_module):
        raise UnsupportedError(
            f"modules_to_save names a {type(self.original_module).__name__} with packed experts, which stay frozen; "
            "adapt them with target_parameters, or call the model's dequantize() first"
        )
    update.__wrapped__(self, *arguments, **options)


@_wraps(ParamWrapper)
def get_param(self: Any) -> Any:
    if hasattr(self.get_base_layer(), CONVERTED) and self.parameter_name not in KEYWORDS:
        raise UnsupportedError(
            f"target_parameters names {self.parameter_name}, but packed experts take adapters only on their matrices; "
            "leave it out, or call the model's dequantize() first"
        )
    return _stand_in(self.get_base_layer(), self.parameter_name) if _is_packed(self) else get_param.__wrapped__(self)


def _stand_in(experts: Any, name: str) -> nn.Parameter:
    """Returns a parameter with the shape, dtype and device of the float one, in the memory of one NaN."""
    weights = read_weights(experts)
    count, hidden, intermediate = weights.w2.shape
    shape = (hidden, intermediate) if name == "down_proj" else (weights.w13_rows(), hidden)
    is_transposed = experts.is_transposed or isinstance(experts, RoutedExperts)
    nothing = torch.full((), torch.nan, dtype=weights.dtype, device=weights.device)
    return nn.Parameter(nothing.expand(count, *(shape[::-1] if is_transposed else shape)), requires_grad=False)


def _is_ours(wrapper: Any) -> bool:
    """Tells whether it adapts the matrices of experts that call us."""
    experts = wrapper.get_base_layer()
    has_hook = wrapper.parameter_name in KEYWORDS and hasattr(experts, "is_concatenated")
    return has_hook and experts.config._experts_implementation == NAME


def _is_packed(wrapper: Any) -> bool:
    experts = wrapper.get_base_layer()
    return _is_ours(wrapper) and (hasattr(experts, CONVERTED) or is_fp8_class(experts))


# Running them


@_wraps(ParamWrapper)
def forward(self: Any, x: Tensor, *arguments: Any, **options: Any) -> Any:
    if not _is_ours(self) or self.disable_adapters or self.merged or "adapter_names" in options:
        return forward.__wrapped__(self, x, *arguments, **options)
    if active := [_as_lora(self, name) for name in self.active_adapters if name in self.lora_A]:
        options[KEYWORDS[self.parameter_name]] = active[0] if len(active) == 1 else _join(active)
    return self.base_layer(x, *arguments, **options)


def _as_lora(wrapper: Any, adapter: str) -> LoRA:
    a = wrapper.lora_A[adapter].weight.unflatten(0, (wrapper.num_experts, -1))
    b = wrapper.lora_B[adapter].weight.unflatten(1, (-1, wrapper.num_experts)).permute(2, 0, 1)
    if isinstance(wrapper.get_base_layer(), RoutedExperts):
        a, b = b.mT, a.mT
    return LoRA(a, b, wrapper.scaling[adapter])


def _join(adapters: list[LoRA]) -> LoRA:
    return LoRA(torch.cat([one.a for one in adapters], 1), torch.cat([one.b * one.scale for one in adapters], 2))


# Merging them


@_wraps(BaseTuner)
def _check_merge_allowed(self: Any) -> None:
    _check_merge_allowed.__wrapped__(self)
    for path, wrapper in self.model.named_modules():
        if isinstance(wrapper, ParamWrapper) and _is_packed(wrapper):
            experts = wrapper.get_base_layer()
            is_fp8 = is_fp8_class(experts)
            if is_fp8 or any(tensor.is_meta for tensor in getattr(experts, CONVERTED).parameters()):
                raise UnsupportedError(
                    f"{path} is {'in FP8' if is_fp8 else 'packed and offloaded'}, and takes no merge; "
                    "load the adapter on the float model, and merge it there"
                )


@_wraps(ParamWrapper)
def merge(self: Any, safe_merge: bool = False, adapter_names: list[str] | None = None) -> None:
    """Decodes packed experts first. Rounding the sum back to their format would lose most of a small update."""
    experts = self.get_base_layer()
    if _is_packed(self) and any(name in self.lora_A for name in check_adapters_to_merge(self, adapter_names)):
        vars(experts)[UNMERGED] = Unmerged(getattr(experts, CONVERTED), set())
        unpack(experts, read_weights(experts).dequantize())
        experts.requires_grad_(False)
    try:
        merge.__wrapped__(self, safe_merge, adapter_names)
    finally:
        _note_merge(self)


@_wraps(ParamWrapper)
def unmerge(self: Any) -> None:
    unmerge.__wrapped__(self)
    _note_merge(self)


def _note_merge(wrapper: Any) -> None:
    """Packs the experts again once nothing is merged into them."""
    experts = wrapper.get_base_layer()
    if unmerged := vars(experts).get(UNMERGED):
        (unmerged.merged.add if wrapper.merged else unmerged.merged.discard)(wrapper.parameter_name)
        if not unmerged.merged:
            floats = experts.down_proj  # The model may have been moved or cast meanwhile.
            pack(experts, vars(experts).pop(UNMERGED).packed.to(floats.device, floats.dtype))


@_wraps(BaseTuner)
def _unload_and_optionally_merge(self: Any, *arguments: Any, **options: Any) -> Any:
    """Lets go of the packed experts that are merged for good. A model with none left is a float model."""
    model = _unload_and_optionally_merge.__wrapped__(self, *arguments, **options)
    decoded = [vars(module).pop(UNMERGED) for module in model.modules() if UNMERGED in vars(module)]
    if decoded and not packed_modules(model):
        Quantizer(None).dequantize(model)
    return model
