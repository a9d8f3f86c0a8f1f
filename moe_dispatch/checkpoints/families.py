"""Describes what a model's code knows and its tensors don't: the activation, the row order and the routing rule."""

import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Annotated

from msgspec import Meta

from ..base.activations import Activation
from ..base.errors import InvalidInputError
from .config import Config
from .routers import Rule
from .tensors import COUNT_KEYS

Limit = Annotated[float, Meta(ge=0)]
ACTIVATIONS = {
    "silu": "silu",
    "swish": "silu",
    "gelu": "gelu",
    "gelu_new": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
    "relu2": "relu2",
}
ACTIVATION_KEYS = re.compile(r"((mlp|moe|experts?|ffn|hidden)_)+act(ivation)?(_fn|_func|_function|_type)?")
MODIFIER_KEYS = re.compile(r"swiglu|(mlp|moe|expert|ffn|hidden_act|activation).*(clamp|clip|limit|softcap)")
WITH_POST_EXPERT_NORM = ("ergo", "muse_spark")
WITH_OWN_ACTIVATION = ("aria", "glm5_next", "hy_v4", "inkling2", "openai_privacy_filter")
WITH_TEXT_CONFIG = ("gemma4", "llama4", "minimax_m3_vl", "qwen3_5_moe", "qwen3_vl_moe", "qwen4_exp", "step3p7")


def _named_activation(config: Config, key: str = "hidden_act", default: str | None = "silu") -> Activation:
    name = config.choice(key, (*ACTIVATIONS, "situ"), default)
    if name == "situ":
        up_cap = config.get("activation_situ_linear_beta", float)
        return Activation(gate_cap=config.need("activation_situ_beta", float), up_cap=up_cap)
    return Activation(ACTIVATIONS[name], gated=True)


def _unlisted_activation(config: Config) -> Activation:
    """Returns the activation that the config names. All its keys must agree, since any may be the experts'."""
    key = config.first("hidden_act", "hidden_activation", "mlp_hidden_act")
    activation = _named_activation(config, key, None)
    for other in filter(ACTIVATION_KEYS.fullmatch, config.values):
        if config.values[other] and _named_activation(config, other) != activation:
            raise config.unsupported(other, f"{key} differs, and which of them the experts use is not known")
    return activation


def _gpt_oss_activation(config: Config) -> Activation:
    """Returns gpt-oss's clamped form, whatever `hidden_act` says."""
    alpha, limit = config.need("swiglu_alpha", float, 1.702), config.need("swiglu_limit", float, 7.0)
    return Activation(alpha=alpha, limit=limit, up_offset=1.0)


def _deepseek_v4_activation(config: Config) -> Activation:
    if (limit := config.need("swiglu_limit", float, 10.0)) <= 0:
        raise config.unsupported("swiglu_limit", "only a limit above 0 can be loaded")
    return replace(_named_activation(config), limit=limit)


@dataclass(frozen=True, kw_only=True)
class Family:
    activation: Callable[[Config], Activation] = _named_activation
    modifiers: tuple[str, ...] = ()  # the keys that `activation` reads, of those that would change it
    limits_key: str | None = None  # a list of each layer's limit, which applies after the function; 0 is none
    router: Rule | None = None  # only where it is tested against transformers
    interleaved: bool = False  # in fused tensors
    weight_on_input: bool = False
    hidden_keys: tuple[str, ...] = ("hidden_size",)  # The first that has a value gives the experts' H.
    intermediate_key: str | None = "moe_intermediate_size"
    shared_key: str | None = None  # the number or width of shared experts, if they are simply added

    def activation_in(self, config: Config, layer: int) -> Activation:
        activation = self.activation(config)
        if not self.limits_key or not (limits := config.get(self.limits_key, list[Limit | None])):
            return activation
        if layer >= len(limits):
            raise InvalidInputError(f"{config.where}{self.limits_key} has no entry for layer {layer}")
        return replace(activation, limit=limits[layer], clamp_after=True) if limits[layer] else activation

    def check_adds_shared(self, config: Config) -> None:
        if self.shared_key is None:
            raise config.unsupported("model_type", "shared=True needs a family whose shared experts are simply added")
        if (key := config.first(*self.hidden_keys)) != "hidden_size" and config.values.get(key):
            raise config.unsupported(key, "the shared experts work outside that space, so run them yourself")

    def check_sizes(self, config: Config, hidden: int, intermediate: int, shared: int) -> None:
        config.check_size(config.first(*self.hidden_keys), hidden)
        if self.intermediate_key:
            config.check_size(self.intermediate_key, intermediate)
        if self.shared_key and shared:
            config.check_size(self.shared_key, shared * intermediate if self.shared_key.endswith("size") else shared)


GATE_BIAS = "gate.e_score_correction_bias"
MIXTRAL = Family(router=Rule(), intermediate_key="intermediate_size")
QWEN = Family(router=Rule(norm_topk_prob=False))
DEEPSEEK_V3 = Family(
    router=Rule(scoring="sigmoid", bias=(GATE_BIAS,), norm_topk_prob=True, is_scaled=True, has_groups=True),
    shared_key="n_shared_experts",
)
DEEPSEEK_V4 = Family(activation=_deepseek_v4_activation, modifiers=("swiglu_limit",), shared_key="n_shared_experts")
CLAMPED = Family(
    activation=_gpt_oss_activation, modifiers=("swiglu_alpha", "swiglu_limit"), intermediate_key="intermediate_size"
)
STEP = Family(
    activation=lambda config: Activation("silu"),
    modifiers=("swiglu_limits", "swiglu_limits_shared"),
    limits_key="swiglu_limits",
)
UNLISTED = Family(
    activation=_unlisted_activation,
    hidden_keys=("moe_latent_size", "routed_expert_hidden_size", "hidden_size"),
    intermediate_key=None,
)
FAMILIES = {
    "deepseek_ref": DEEPSEEK_V4,
    "deepseek_v2": replace(
        DEEPSEEK_V3, router=Rule(norm_topk_prob=False, is_scaled=True, has_groups=True, has_topk_method=True)
    ),
    "deepseek_v3": DEEPSEEK_V3,
    "deepseek_v32": DEEPSEEK_V3,
    "deepseek_v4": replace(
        DEEPSEEK_V4, router=Rule(scoring="sqrtsoftplus", bias=("gate.bias", GATE_BIAS), is_scaled=True)
    ),
    "deepseek_v41": DEEPSEEK_V4,
    "gemma4": Family(activation=partial(_named_activation, key="hidden_activation", default="gelu_pytorch_tanh")),
    "glm4_moe": DEEPSEEK_V3,
    "glm4_moe_lite": DEEPSEEK_V3,
    "glm_moe_dsa": DEEPSEEK_V3,
    "gpt_oss": replace(CLAMPED, router=Rule(logit_bias=("router.bias",)), interleaved=True),
    "granitemoe": MIXTRAL,  # A softmax of the best logits is a renormalized softmax of all.
    "granitemoehybrid": MIXTRAL,
    "granitemoeshared": MIXTRAL,
    "kimi_k2": DEEPSEEK_V3,
    "lfm2_moe": Family(activation=lambda config: Activation("silu")),
    "llama4": Family(weight_on_input=True, intermediate_key="intermediate_size", shared_key="intermediate_size"),
    "minimax_m2": replace(MIXTRAL, router=Rule(scoring="sigmoid", bias=("e_score_correction_bias",))),
    "minimax_m3": CLAMPED,
    "minimax_m3_vl": CLAMPED,
    "mistral4": Family(shared_key="n_shared_experts"),
    "mixtral": MIXTRAL,
    "nemotron_h": Family(
        activation=lambda config: replace(_named_activation(config, "mlp_hidden_act", "relu2"), gated=False),
        router=DEEPSEEK_V3.router,
        hidden_keys=("moe_latent_size", "hidden_size"),
        shared_key="moe_shared_expert_intermediate_size",
    ),
    "olmoe": replace(MIXTRAL, router=QWEN.router),
    "qwen2_moe": QWEN,
    "qwen3_5_moe": Family(router=Rule()),
    "qwen3_moe": QWEN,
    "qwen3_next": Family(router=Rule(norm_topk_prob=True)),
    "qwen3_vl_moe": Family(router=Rule()),
    "qwen4_exp": Family(router=Rule(norm_topk_prob=True)),
    "step3p5": STEP,
    "step3p7": STEP,
}


def language_config(outer: Config) -> Config:
    """Returns the language model's config. As in transformers, a known outer `model_type` decides its family."""
    name, text = outer.get("model_type", str) or "", outer.section("text_config")
    is_complete = name in FAMILIES and name not in WITH_TEXT_CONFIG and outer.first(*COUNT_KEYS) in outer.values
    if text is None or is_complete:
        return outer
    if name in FAMILIES or name.startswith(WITH_POST_EXPERT_NORM + WITH_OWN_ACTIVATION):
        return replace(text, values=text.values | {"model_type": name})
    return replace(text, values=text.values | {"model_type": text.get("model_type", str) or name})


def family_name(config: Config) -> str:
    return (config.get("model_type", str) or "").removesuffix("_text")


def listed_family(config: Config) -> Family:
    return FAMILIES.get(family_name(config), UNLISTED)


def find_family(config: Config, outer: Config, is_fused: bool) -> Family:
    """Returns the family. An unlisted one is taken at its config's word, unless there is a sign of more."""
    name = family_name(config)
    if name.startswith(WITH_POST_EXPERT_NORM):
        raise config.unsupported("model_type", "its experts end in a norm, which can't be loaded")
    if name.startswith(WITH_OWN_ACTIVATION):
        raise config.unsupported("model_type", "its activation is clamped or fixed, and is not read from the config")
    if is_fused and name not in FAMILIES:
        raise config.unsupported("model_type", "the order of gate and up rows in its fused tensors is not known")
    family = listed_family(config)
    applied = {key: config.values.get(key) for key in family.modifiers}
    for level in (config, outer):
        for key, value in level.values.items():
            if value and MODIFIER_KEYS.search(key) and value != applied.get(key):
                raise level.unsupported(key, f"how the family {name!r} applies it to the activation is not known")
    return family
