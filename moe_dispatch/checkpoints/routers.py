"""Builds a layer's router as transformers computes it, or gives None where that can't be vouched for."""

from dataclasses import dataclass

from torch import Tensor

from ..api.router import Router
from ..base.errors import FLOAT_DTYPES, InvalidInputError, summary
from .config import Config
from .tensors import LayerTensors

WEIGHT_NAMES = ("gate.weight", "router.weight", "router.layer.weight")


@dataclass(frozen=True, kw_only=True)
class Rule:
    """Says how a family's router differs from a renormalized softmax."""

    scoring: str = "softmax"
    bias: tuple[str, ...] = ()  # the tensor's spellings
    logit_bias: tuple[str, ...] = ()
    norm_topk_prob: bool | None = None  # that key's default, if the family reads it
    is_scaled: bool = False
    has_groups: bool = False  # These routers also compute in fp32.
    has_topk_method: bool = False  # That key may then turn the groups off.


def read_router(rule: Rule, config: Config, tensors: LayerTensors) -> Router | None:
    weight, has_groups = tensors.find(*WEIGHT_NAMES), rule.has_groups
    if not weight or tensors.source.read(weight).dtype not in FLOAT_DTYPES or tensors.find("gate.tid2eid"):
        return None  # The weight is absent or quantized, or the layer routes by token id.
    renormalize = rule.norm_topk_prob is not False
    if rule.norm_topk_prob is not None and "norm_topk_prob" in config.values:
        renormalize = bool(config.get("norm_topk_prob", bool))  # Null is false in the models' code.
    if rule.has_topk_method:
        has_groups = (method := config.need("topk_method", str, "greedy")) == "group_limited_greedy"
        if renormalize or not (has_groups or method == "greedy"):
            return None  # transformers has no such rule.
    groups = top_groups = None
    if has_groups and config.values.get("n_group", 0) is not None:  # Null means none, but an absent key has a default.
        groups, top_groups = config.count("n_group"), config.count("topk_group")

    matrix = _read(tensors, WEIGHT_NAMES, dims=2)
    config.check_size("hidden_size", matrix.shape[1])
    router = Router(
        weight=matrix.float() if rule.has_groups else matrix,
        k=config.count("num_experts_per_tok"),
        scoring=rule.scoring,
        renormalize=renormalize,
        bias=_read(tensors, rule.bias) if rule.bias else None,
        logit_bias=_read(tensors, rule.logit_bias) if rule.logit_bias else None,
        groups=None if groups == top_groups else groups,
        top_groups=None if groups == top_groups else top_groups,
        routed_scaling_factor=config.need("routed_scaling_factor", float) if rule.is_scaled else 1.0,
    )
    if config.get("scoring_func", str) not in (None, rule.scoring):
        return None
    try:
        router(router.weight[:0])
    except InvalidInputError as error:
        raise InvalidInputError(f"{config.where}the routing settings can't work: {error}") from None
    return router


def _read(tensors: LayerTensors, spellings: tuple[str, ...], dims: int = 1) -> Tensor:
    tensor = tensors.source.read(name := tensors.find(*spellings) or tensors.block + spellings[-1])
    if tensor.dim() != dims or len(tensor) != tensors.count or tensor.dtype not in FLOAT_DTYPES:
        wanted = f"floats for the config's {tensors.count} experts"
        raise InvalidInputError(f"{tensors.source}: the tensor {name} must hold {wanted}, got {summary(tensor)}")
    return tensor.clone()
