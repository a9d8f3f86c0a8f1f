"""Each family's router, as transformers computes it. A reader gives None where that can't be vouched for."""

from collections.abc import Callable
from dataclasses import replace

from torch import Tensor

from ..api.router import Router
from ..base.errors import FLOAT_DTYPES, InvalidInputError, summary
from .config import Config
from .layouts import Layout

Reader = Callable[[Config, Layout, Router], Router | None]  # it completes a softmax router that renormalizes
WEIGHT_NAMES = ("gate.weight", "router.weight", "router.layer.weight")


def read_router(reader: Reader | None, config: Config, layout: Layout) -> Router | None:
    names = [name for name in WEIGHT_NAMES if layout.block + name in layout.files.names]
    if reader is None or not names or layout.files.read(layout.block + names[0]).dtype not in FLOAT_DTYPES:
        return None
    plain = Router(weight=_read(layout, names[0], dims=2), k=config.count("num_experts_per_tok"))
    router = reader(config, layout, plain)
    if router is None or config.need("scoring_func", str, router.scoring) != router.scoring:
        return None
    try:
        router(router.weight[:0])
    except InvalidInputError as error:
        raise InvalidInputError(f"{config.where}the routing settings can't work: {error}") from None
    return router


def mixtral(config: Config, layout: Layout, plain: Router) -> Router:
    return plain


granite = mixtral  # a softmax of the best logits is a renormalized softmax of all


def gpt_oss(config: Config, layout: Layout, plain: Router) -> Router:
    return replace(plain, logit_bias=_read(layout, "router.bias"))


def qwen(config: Config, layout: Layout, plain: Router) -> Router:
    return replace(plain, renormalize=config.need("norm_topk_prob", bool, False))


def qwen3_next(config: Config, layout: Layout, plain: Router) -> Router:
    return replace(plain, renormalize=config.need("norm_topk_prob", bool, True))


def minimax_m2(config: Config, layout: Layout, plain: Router) -> Router:
    return replace(plain, scoring="sigmoid", bias=_read(layout, "e_score_correction_bias"))


def deepseek_v2(config: Config, layout: Layout, plain: Router) -> Router | None:
    method = config.need("topk_method", str, "greedy")
    if config.get("norm_topk_prob", bool) or method not in ("greedy", "group_limited_greedy"):
        return None  # transformers has no such rule
    router = replace(_scaled(config, plain), weight=plain.weight.float(), renormalize=False)
    return router if method == "greedy" else _grouped(config, router)


def deepseek_v3(config: Config, layout: Layout, plain: Router) -> Router:
    return replace(
        _grouped(config, _scaled(config, plain)),
        weight=plain.weight.float(),
        scoring="sigmoid",
        renormalize=config.need("norm_topk_prob", bool, True),
        bias=_read(layout, "gate.e_score_correction_bias"),
    )


def deepseek_v4(config: Config, layout: Layout, plain: Router) -> Router | None:
    if f"{layout.block}gate.tid2eid" in layout.files.names:
        return None  # this layer routes by token id
    bias = "gate.bias" if f"{layout.block}gate.bias" in layout.files.names else "gate.e_score_correction_bias"
    return replace(_scaled(config, plain), scoring="sqrtsoftplus", bias=_read(layout, bias))


def _scaled(config: Config, router: Router) -> Router:
    return replace(router, routed_scaling_factor=config.need("routed_scaling_factor", float))


def _grouped(config: Config, router: Router) -> Router:
    if config.values.get("n_group", 0) is None:  # an absent key has a default in the model's code; null is no groups
        return router
    groups, top_groups = config.count("n_group"), config.count("topk_group")
    return router if groups == top_groups else replace(router, groups=groups, top_groups=top_groups)


def _read(layout: Layout, name: str, dims: int = 1) -> Tensor:
    tensor = layout.files.read(layout.block + name)
    if tensor.dim() != dims or len(tensor) != layout.count or tensor.dtype not in FLOAT_DTYPES:
        raise InvalidInputError(
            f"{layout.files.source}: the tensor {layout.block}{name} must hold floats for the config's "
            f"{layout.count} experts, got {summary(tensor)}"
        )
    return tensor.clone()
