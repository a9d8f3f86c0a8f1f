"""Holds packed experts in a model, in place of an experts module's float parameters."""

import copy
from collections.abc import Callable, Mapping
from typing import Any, Self

import torch
from torch import Tensor, nn

from ..api import state
from ..api.module import MoELayer
from ..api.weights import ExpertWeights
from .reading import CONVERTED, NAME, tensor_names, uses_hook


class PackedExperts(nn.Module):
    """Holds a layer as frozen parameters, which accelerate counts and offloads. Its state is a `MoELayer`'s."""

    _weights: ExpertWeights

    def __init__(self, weights: ExpertWeights) -> None:
        super().__init__()
        self.hold(weights)

    @property
    def weights(self) -> ExpertWeights:
        """The parameters as `ExpertWeights`. Offloaded ones are fetched, and last as long as the result."""
        if "_hf_hook" not in vars(self):
            return self._follow()
        fetched: ExpertWeights = self()  # accelerate fetches them for the time of a call
        self._follow()
        return fetched

    def forward(self) -> ExpertWeights:
        return self._follow()

    def hold(self, weights: ExpertWeights) -> None:
        frozen = {tensor: _frozen(tensor) for tensor in weights.named_tensors().values()}  # Gate and up may be one.
        self._weights = weights.map_tensors(lambda _, tensor: frozen[tensor]).take_ownership()
        self._held = self._weights.named_tensors()
        vars(self)["_parameters"] = dict(self._held)

    def count_values(self) -> int:
        """Returns the number of parameters that the layer has in floats."""
        biases = [bias for bias in (self._weights.bias13, self._weights.bias2) if bias is not None]
        return sum(part.shape.numel() for part in (*self._weights.matrices(), *biases))

    def extra_repr(self) -> str:
        return repr(self._follow())

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_weights": self._follow(), "_held": {}, "_parameters": {}}

    def __setstate__(self, attributes: dict[str, Any]) -> None:
        super().__setstate__(attributes)
        self.hold(self._weights)

    def _follow(self) -> ExpertWeights:
        """Returns the layer of the parameters as they are now, since others assign to them."""
        if any(self._parameters[name] is not tensor for name, tensor in self._held.items()):
            self.hold(self._weights.map_tensors(lambda name, _: getattr(self, name)))
        return self._weights

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        self.hold(MoELayer(self._follow())._apply(fn, recurse=False).weights)
        return self

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        destination.update({prefix + name: tensor for name, tensor in state.save(self._follow()).items()})

    def _load_from_state_dict(
        self,
        state_dict: dict[str, Any],
        prefix: str,
        local_metadata: Mapping[str, Any],
        strict: bool,
        missing_keys: list[str],
        unexpected_keys: list[str],
        error_msgs: list[str],
    ) -> None:
        if prefix + state.DESCRIPTION in state_dict:  # Release 0.1 saved the float parameters beside it, emptied.
            emptied = tuple(f"{prefix.removesuffix(f'{CONVERTED}.')}{name}_proj" for name in ("gate_up", "up", "down"))
            unexpected_keys[:] = [key for key in unexpected_keys if not key.startswith(emptied)]
        layer, findings = MoELayer(self._follow()), (missing_keys, unexpected_keys, error_msgs)
        layer._load_from_state_dict(state_dict, prefix, local_metadata, strict, *findings)
        self.hold(layer.weights)


def packed_modules(model: nn.Module) -> dict[str, Any]:
    """Returns the experts modules that hold packed weights, by path."""
    return {path: module for path, module in model.named_modules() if uses_hook(module) and hasattr(module, CONVERTED)}


def remove_floats(module: Any) -> None:
    for name in tensor_names(module):
        module._parameters.pop(name, None)
    module._is_hf_initialized = True  # or transformers would look for them, to fill them


def pack(module: Any, packed: PackedExperts) -> None:
    """Makes these the weights of an experts module."""
    remove_floats(module)
    if "_model_config" not in vars(module):
        # Nothing else can run it now, so it no longer follows `set_experts_implementation`.
        module._model_config, module.config = module.config, copy.copy(module.config)
        module.config._experts_implementation_internal = NAME
    module.add_module(CONVERTED, packed.train(module.training))


def unpack(module: Any, floats: ExpertWeights) -> None:
    """Gives a packed experts module these float weights."""
    *halves, down = filter(None, floats.projections())

    def joined(part: str) -> Tensor:  # A checkpoint may have held apart what the module interleaves.
        return torch.stack([getattr(half, part) for half in halves], 1 if module.is_concatenated else 2).flatten(1, 2)

    tensors: list[Any] = [joined("weight"), down.weight]
    tensors = [matrices.mT for matrices in tensors] if module.is_transposed else tensors
    tensors += [joined("bias"), down.bias] if module.has_bias else []
    for name, tensor in zip(tensor_names(module), tensors, strict=True):
        module.register_parameter(name, nn.Parameter(tensor.to(floats.dtype).contiguous()))
    delattr(module, CONVERTED)
    module.config = vars(module).pop("_model_config")


def _frozen(tensor: Tensor) -> nn.Parameter:
    return tensor if isinstance(tensor, nn.Parameter) else nn.Parameter(tensor, requires_grad=False)
