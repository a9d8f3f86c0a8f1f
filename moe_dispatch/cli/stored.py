"""A layer of a checkpoint. Its outline comes from a load onto the meta device, which copies no weights."""

from pathlib import Path

import torch

from ..checkpoints import load
from ..checkpoints.config import Config
from ..errors import InvalidInputError
from ..weights import ExpertWeights
from .layers import META, Layer
from .shares import Share


def stored_layer(folder: str, number: int, k: int | None, quant: str | None, shared: bool, share: Share) -> Layer:
    path = Path(folder)  # not text, which `load` might take for a name on the hub
    whole = load(path, number, device=META, shared=shared)
    outer = Config.read(path.expanduser() / "config.json")
    config = outer.section("text_config") or outer
    key = config.first("num_experts_per_tok", "top_k_experts")
    if k is None and config.get(key, int) is None:
        raise InvalidInputError(f"{config.where}{key} is missing; give the experts of each token with -k")
    experts, k = share.of_experts(whole.w2.shape[0] - whole.shared, k or config.count(key))
    if share.tp > 1:
        raise InvalidInputError("--tp can't be given with a checkpoint")

    def make(device: torch.device) -> ExpertWeights:
        weights = load(path, number, device=device, experts=range(experts), shared=shared)
        weights.expert_map = weights.router = None
        return weights.quantize(quant) if quant else weights

    return Layer(
        name=f"{folder} layer {number}{share}",
        k=k,
        outline=make(META),
        make=make,
        weight_on_input=config.need("model_type", str, "").startswith("llama4"),
    )
