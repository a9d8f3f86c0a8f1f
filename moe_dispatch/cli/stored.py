"""A layer of a checkpoint. Its outline comes from a load onto the meta device, which copies no weights."""

from pathlib import Path

import torch

from ..api.weights import ExpertWeights
from ..base.errors import InvalidInputError
from ..checkpoints import load
from ..checkpoints.config import Config
from .layers import META, Layer
from .options import FLOATS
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

    def read(device: torch.device) -> ExpertWeights:
        weights = load(path, number, device=device, experts=range(experts), shared=shared)
        weights.expert_map = weights.router = None
        return weights

    stored = read(META)
    _check_share(stored, share)
    _check_quant(stored, quant)
    quant = None if quant == FLOATS else quant

    def make(device: torch.device) -> ExpertWeights:
        weights = stored if device == META else read(device)
        if share.tp > 1:
            weights = weights.shard(0, share.tp, by="intermediate")
        return weights.quantize(quant) if quant else weights

    is_copied = share.tp > 1 or (quant is not None and stored.format is None)

    return Layer(
        name=f"{folder} layer {number}{share}",
        k=k,
        outline=make(META),
        make=make,
        source_bytes=stored.nbytes if is_copied else 0,
        weight_on_input=config.need("model_type", str, "").startswith("llama4"),
    )


def _check_share(stored: ExpertWeights, share: Share) -> None:
    width = share.of_intermediate(stored.w2.shape[2])
    if share.tp > 1 and stored.format and any(width % (size or 1) for size in stored.format.block):
        raise InvalidInputError(f"--tp {share.tp} leaves I={width}, which cuts through {stored.format}; try --ep")


def _check_quant(stored: ExpertWeights, quant: str | None) -> None:
    try:
        stored.scheme(quant if stored.format else None)
    except InvalidInputError:
        raise InvalidInputError(f"--quant is {quant} but the checkpoint is {stored.format}; leave it out") from None
