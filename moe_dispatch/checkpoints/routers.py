"""Builds each family's router as transformers computes it, or gives None where that can't be vouched for."""

from collections.abc import Callable
from dataclasses import replace

from torch import Tensor

from ..api.router import Router
from ..base.errors import FLOAT_DTYPES, InvalidInputError, summary
from .config import Config
from .tensors import LayerTensors

Reader = Callable[[Config, LayerTensors, Router], Router | None]  # It completes a renormalizing softmax router.
WEIGHT_NAMES = ("gate.weight", "router.weight", "router.layer.weight")


def read_router(reader: Reader | None, config: Config, tensors: LayerTensors) -> Router | None:
    names = [name for name in WEIGHT_NAMES if tensors.block + name in tensors.files.file_of]
    if reader is None or not names or tensors.files.read(tensors.block + names[0]).dtype not in FLOAT_DTYPES:
        return None
    plain = Router(weight=_read(tensors, names[0], dims=2), k=config.count("num_experts_per_tok"))
    config.check_size("hidden_size", plain.weight.shape[1])
    router = reader(config, tensors, plain)
    if router is None or config.get("scoring_func", str) not in (None, router.scoring):
        return None
    try:
        router(router.weight[:0])
    except InvalidInputError as error:
        raise InvalidInputError(f"{config.where}the routing settings can't work: {error}") from None
    return router


def mixtral(config: Config, tensors: LayerTensors, plain: Router) -> Router:
    return plain


def gpt_oss(config: Config, tensors: LayerTensors, plain: Router) -> Router:
    return replace(plain, logit_bias=_read(tensors, "router.bias"))


def qwen(config: Config, tensors: LayerTensors, plain: Router, default: bool = False) -> Router:
    return replace(plain, renormalize=_renormalizes(config, default))


def minimax_m2(config: Config, tensors: LayerTensors, plain: Router) -> Router:
    return replace(plain, scoring="sigmoid", bias=_read(tensors, "e_score_correction_bias"))


def deepseek_v2(config: Config, tensors: LayerTensors, plain: Router) -> Router | None:
    method = config.need("topk_method", str, "greedy")
    if _renormalizes(config, False) or method not in ("greedy", "group_limited_greedy"):
        return None  # transformers has no such rule.
    router = replace(_scaled(config, plain), weight=plain.weight.float(), renormalize=False)
    return router if method == "greedy" else _grouped(config, router)


def deepseek_v3(config: Config, tensors: LayerTensors, plain: Router) -> Router:
    return replace(
        _grouped(config, _scaled(config, plain)),
        weight=plain.weight.float(),
        scoring="sigmoid",
        renormalize=_renormalizes(config, True),
        bias=_read(tensors, "gate.e_score_correction_bias"),
    )


def deepseek_v4(config: Config, tensors: LayerTensors, plain: Router) -> Router | None:
    if f"{tensors.block}gate.tid2eid" in tensors.files.file_of:
        return None  # This layer routes by token id.
    bias = "gate.bias" if f"{tensors.block}gate.bias" in tensors.files.file_of else "gate.e_score_correction_bias"
    return replace(_scaled(config, plain), scoring="sqrtsoftplus", bias=_read(tensors, bias))


def _renormalizes(config: Config, default: bool) -> bool:
    """Reads `norm_topk_prob`, whose null is false in the models' code."""
    return bool(config.get("norm_topk_prob", bool)) if "norm_topk_prob" in config.values else default


def _scaled(config: Config, router: Router) -> Router:
    return replace(router, routed_scaling_factor=config.need("routed_scaling_factor", float))


def _grouped(config: Config, router: Router) -> Router:
    if config.values.get("n_group", 0) is None:  # Null means no groups, but an absent key has a default.
        return router
    groups, top_groups = config.count("n_group"), config.count("topk_group")
    return router if groups == top_groups else replace(router, groups=groups, top_groups=top_groups)


def _read(tensors: LayerTensors, name: str, dims: int = 1) -> Tensor:
    tensor = tensors.files.read(tensors.block + name)
    if tensor.dim() != dims or len(tensor) != tensors.count or tensor.dtype not in FLOAT_DTYPES:
        raise InvalidInputError(
            f"{tensors.files.source}: the tensor {tensors.block}{name} must hold floats for the config's "
            f"{tensors.count} experts, got {summary(tensor)}"
        )
    return tensor.clone()
