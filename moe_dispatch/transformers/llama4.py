"""Gives Llama-4 an experts hook. In transformers it has none, and sends every token through every expert."""

from collections.abc import Iterator
from contextlib import contextmanager
from types import MethodType
from typing import Any

from torch import Tensor, nn
from transformers.models.llama4.modeling_llama4 import Llama4TextDecoderLayer, Llama4TextExperts, Llama4TextMoe

from .hook import experts_forward
from .reading import NAME

FLAGS = {"has_gate": True, "has_bias": False, "is_transposed": True, "is_concatenated": True, "weight_on_input": True}


class RoutedExperts(Llama4TextExperts):
    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor, **lora: Any) -> Tensor:
        if self.config._experts_implementation == NAME:
            return experts_forward(self, hidden_states, top_k_index, top_k_weights, **lora)
        scores = top_k_weights.new_zeros(len(hidden_states), self.num_experts).scatter(1, top_k_index, top_k_weights)
        rows: Tensor = super().forward((scores.T[..., None] * hidden_states).flatten(0, 1).contiguous())
        return rows.view(self.num_experts, *hidden_states.shape).sum(0)

    def _apply_gate(self, gate_up: Tensor) -> Any:
        gate, up = gate_up.chunk(2, dim=-1)
        return up * self.act_fn(gate)


class RoutedMoe(Llama4TextMoe):
    def forward(self, hidden_states: Tensor) -> tuple[Tensor, Tensor]:
        hidden_states = hidden_states.reshape(-1, self.hidden_dim)
        scores, logits = self.router(hidden_states)
        ids = logits.topk(self.top_k, dim=1).indices
        return self.shared_expert(hidden_states) + self.experts(hidden_states, ids, scores.gather(1, ids)), logits


def adapt(model: nn.Module) -> None:
    """Lets the model's Llama-4 layers hand their routing to the experts. Sharded ones are left as they are."""
    if getattr(getattr(model, "config", None), "distributed_config", None):
        return
    for layer in model.modules():
        block: Any = layer.feed_forward if isinstance(layer, Llama4TextDecoderLayer) else None
        experts: Any = block.experts if type(block) is Llama4TextMoe else None
        if hasattr(experts, "get_base_layer"):  # peft has wrapped them
            experts = experts.get_base_layer()
        if type(experts) is Llama4TextExperts:
            vars(experts).update(FLAGS, config=layer.get_submodule("self_attn").config)
            _become(experts, RoutedExperts)
            _become(block, RoutedMoe)


@contextmanager
def as_stock(model: nn.Module) -> Iterator[None]:
    """Shows transformers' quantizers the classes that they know by name, and adapts the experts that they leave."""
    for block in model.modules():
        if type(block) is RoutedMoe:
            _become(block.experts, Llama4TextExperts)
            _become(block, Llama4TextMoe)
    yield
    adapt(model)


def follow(config: Any, request: Any) -> None:
    """Does the work of `set_experts_implementation`, which passes over a family that has no hook."""
    for key, part in {"": config, "text_config": config.get_text_config()}.items():
        wanted = request.get(key) if isinstance(request, dict) else request
        if part.model_type in ("llama4", "llama4_text") and wanted in (NAME, "eager"):
            part._experts_implementation_internal = wanted


def _become(module: Any, kind: Any) -> None:
    module.__class__ = kind
    if "_old_forward" in vars(module):  # where accelerate keeps the method that it has wrapped
        module._old_forward = MethodType(kind.forward, module)
