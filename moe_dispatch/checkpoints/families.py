"""What a model's code knows and its tensors don't: the activation, the row order and the routing rule."""

import re
from collections.abc import Callable
from dataclasses import dataclass, replace

from ..base.activations import Activation
from ..base.errors import InvalidInputError, UnsupportedError
from . import routers
from .config import Config

ACTIVATIONS = {
    "silu": "silu",
    "swish": "silu",
    "gelu": "gelu",
    "gelu_new": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
    "relu2": "relu2",
}
MODIFIER_KEYS = re.compile(r"swiglu|(mlp|moe|expert|ffn).*(clamp|clip|limit|softcap)")
WITH_POST_EXPERT_NORM = ("ergo", "muse_spark")
WITH_OWN_ACTIVATION = ("glm5_next", "hy_v4", "inkling2", "minimax_m3")  # even where the config leaves it to defaults


def named_activation(config: Config, default: str | None = None, gated: bool = True) -> Activation:
    key = next((key for key in ("mlp_hidden_act", "hidden_activation") if config.values.get(key)), "hidden_act")
    name = config.choice(key, (*ACTIVATIONS, "situ"), default)
    if name == "situ":
        up_cap = config.get("activation_situ_linear_beta", float)
        return Activation(gate_cap=config.need("activation_situ_beta", float), up_cap=up_cap)
    return Activation(ACTIVATIONS[name], gated=gated)


def _gpt_oss_activation(config: Config) -> Activation:
    """Its config says silu."""
    alpha, limit = config.need("swiglu_alpha", float, 1.702), config.need("swiglu_limit", float, 7.0)
    return Activation(alpha=alpha, limit=limit, up_offset=1.0)


def _deepseek_v4_activation(config: Config) -> Activation:
    if (limit := config.need("swiglu_limit", float, 10.0)) <= 0:
        raise config.unsupported("swiglu_limit", "only a limit above 0 can be loaded")
    return replace(named_activation(config, "silu"), limit=limit)


@dataclass(frozen=True, kw_only=True)
class Family:
    activation: Callable[[Config], Activation] = lambda config: named_activation(config, "silu")
    modifiers: tuple[str, ...] = ()  # the keys that `activation` reads, of those that would change it
    router: routers.Reader | None = None  # only where it is tested against transformers
    interleaved: bool = False  # in fused tensors
    adds_shared: bool = False  # its shared experts see the routed ones' input, and are added at weight 1


DEEPSEEK_V3 = Family(router=routers.deepseek_v3, adds_shared=True)
FAMILIES = {
    "deepseek_v2": Family(router=routers.deepseek_v2, adds_shared=True),
    "deepseek_v3": DEEPSEEK_V3,
    "deepseek_v32": DEEPSEEK_V3,
    "deepseek_v4": Family(
        activation=_deepseek_v4_activation, modifiers=("swiglu_limit",), router=routers.deepseek_v4, adds_shared=True
    ),
    "gemma4": Family(activation=lambda config: named_activation(config, "gelu_pytorch_tanh")),
    "glm4_moe": DEEPSEEK_V3,
    "glm4_moe_lite": DEEPSEEK_V3,
    "glm_moe_dsa": DEEPSEEK_V3,
    "gpt_oss": Family(
        activation=_gpt_oss_activation,
        modifiers=("swiglu_alpha", "swiglu_limit"),
        router=routers.gpt_oss,
        interleaved=True,
    ),
    "granitemoe": Family(router=routers.granite),
    "granitemoehybrid": Family(router=routers.granite),
    "granitemoeshared": Family(router=routers.granite),
    "kimi_k2": DEEPSEEK_V3,
    "llama4": Family(adds_shared=True),  # with a router, a call that forgot weight_on_input would be silently wrong
    "minimax_m2": Family(router=routers.minimax_m2),
    "mixtral": Family(router=routers.mixtral),
    "nemotron_h": Family(
        activation=lambda config: named_activation(config, "relu2", gated=False),
        router=routers.deepseek_v3,
        adds_shared=True,
    ),
    "olmoe": Family(router=routers.qwen),
    "qwen2_moe": Family(router=routers.qwen),
    "qwen3_5_moe": Family(router=routers.mixtral),
    "qwen3_moe": Family(router=routers.qwen),
    "qwen3_next": Family(router=routers.qwen3_next),
    "qwen3_vl_moe": Family(router=routers.mixtral),
}


def find_family(config: Config, is_fused: bool) -> Family:
    name = config.need("model_type", str, "").removesuffix("_text")
    family = FAMILIES.get(name) or _unlisted(name, config, is_fused)
    for key, value in config.values.items():
        if value and MODIFIER_KEYS.search(key) and key not in family.modifiers:
            raise config.unsupported(key, f"how the family {name!r} applies it to the activation is not known")
    return family


def _unlisted(name: str, config: Config, is_fused: bool) -> Family:
    """It is taken at its config's word, unless there is a sign that the word is not all."""
    if name.startswith(WITH_POST_EXPERT_NORM):
        raise config.unsupported("model_type", "its experts end in a norm, which can't be loaded")
    if name.startswith(WITH_OWN_ACTIVATION):
        raise config.unsupported("model_type", "its activation is clamped or capped, and is not read from the config")
    if is_fused:
        raise config.unsupported("model_type", "the order of gate and up rows in its fused tensors is not known")
    return Family(activation=named_activation)


def check_adds_shared(family: Family, config: Config) -> None:
    if not family.adds_shared:
        raise config.unsupported("model_type", "shared=True needs a family whose shared experts are simply added")
    if config.get("moe_latent_size", int):
        raise config.unsupported("moe_latent_size", "the shared experts work outside that space, so run them yourself")


def check_gating(activation: Activation, has_gate: bool, where: str) -> None:
    if activation.gated and not has_gate:
        raise InvalidInputError(f"{where}experts have no gate projection, but this family's {activation.name} is gated")
    if has_gate and not activation.gated:
        raise UnsupportedError(f"{where}experts have a gate projection, but this family's activation is ungated")
