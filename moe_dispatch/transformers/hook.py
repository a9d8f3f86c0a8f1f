"""What transformers calls in place of an experts module's forward."""

import weakref
from collections.abc import Hashable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..api.run import run
from ..api.weights import ExpertWeights
from ..backend.derived import fingerprint, refresh
from ..base.activations import Activation
from ..base.gradients import needs_grad
from .activation import activation_of
from .reading import check_plain, read_weights, tensors_of

NAME = "moe_dispatch"
CONVERTED = "quantized"  # the child in which `quantize_experts` leaves a module's weights


class Kept(NamedTuple):
    state: Hashable  # of the module's parameters
    weights: ExpertWeights  # borrows their memory, so it is valid only in that state


_kept: "weakref.WeakKeyDictionary[torch.nn.Module, Kept]" = weakref.WeakKeyDictionary()


def experts_forward(module: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
    weights = weights_of(module)
    experts, k, dtype = weights.w2.shape[0], top_k_index.shape[-1], hidden_states.dtype
    # With expert parallelism a rank may hold fewer than k experts. The ids past them are skipped.
    expert_map = torch.arange(k, device=hidden_states.device).clamp(max=experts) if k > experts else None
    if dtype != weights.dtype and not weights.format:  # as under autocast
        hidden_states = hidden_states.to(weights.dtype)

    if module.__dict__.get("has_post_expert_norm"):  # getattr is slow where it is missing
        unweighted = (torch.ones_like(top_k_weights), top_k_index)
        rows = run(hidden_states, weights, unweighted, expert_map=expert_map, combine=False)
        normed = module._apply_post_expert_norm(rows.flatten(0, -2), top_k_index.flatten().clamp(0, experts - 1))
        held = ((top_k_index >= 0) & (top_k_index < experts))[..., None]
        out: Tensor = (normed.view_as(rows).float() * top_k_weights[..., None]).where(held, 0).sum(-2)
    else:
        out = run(hidden_states, weights, (top_k_weights, top_k_index), expert_map=expert_map)
    return out if out.dtype == dtype else out.to(dtype)


def weights_of(module: Any) -> ExpertWeights:
    """The module's weights as they are now. They are kept, since decoding waits for the host to build them."""
    if CONVERTED in module._modules:
        converted: ExpertWeights = module._modules[CONVERTED].weights
        return converted
    if torch.compiler.is_compiling():
        return read_weights(module, tensors_of(module))
    parameters = [tensor for tensor in module._parameters.values() if tensor is not None]
    kept = _kept.get(module)
    if kept and fingerprint(parameters) == kept.state and not needs_grad(*parameters):
        return kept.weights

    tensors = tensors_of(module)
    check_plain(tensors)
    if any(map(Tensor.is_inference, tensors.values())) and _refresh not in module._load_state_dict_post_hooks.values():
        module.register_load_state_dict_post_hook(_refresh)
    if needs_grad(*tensors.values()) or not _can_keep(module, tensors):
        return read_weights(module, tensors)
    weights = read_weights(module, {name: _borrowed(tensor) for name, tensor in tensors.items()})
    _kept[module] = Kept(fingerprint(parameters), weights)
    return weights


def _refresh(module: Any, incompatible_keys: object) -> None:
    """torch counts no writes to tensors that were made in inference mode."""
    refresh(tensors_of(module).values())


def _can_keep(module: Any, tensors: dict[str, Tensor]) -> bool:
    """Not tensors that are computed on each access, nor a method, which would keep the module alive."""
    are_stored = all(module._parameters.get(name) is tensor and not tensor.is_meta for name, tensor in tensors.items())
    return are_stored and isinstance(activation_of(module), Activation)


def _borrowed(tensor: Tensor) -> Tensor:
    """The same memory, but not owned. A view would go on holding it after `.to()` or offloading has let it go."""
    owner = tensor.untyped_storage()
    storage = torch._C._construct_storage_from_data_pointer(owner.data_ptr(), tensor.device, owner.nbytes())
    return tensor.new_empty(0).set_(storage, tensor.storage_offset(), tensor.shape, tensor.stride())
