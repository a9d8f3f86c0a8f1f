"""Turns a folder or a hub name into `ExpertWeights`."""

import os
from collections.abc import Iterable

import torch

from ..api.weights import ExpertWeights
from .checkpoint import Checkpoint
from .config import Config
from .families import language_config
from .files import Files


def load(
    folder_or_hub_name: str | os.PathLike[str],
    layer: int,
    *,
    device: torch.device | str | int = "cpu",
    experts: Iterable[int] | None = None,
    shared: bool | None = None,
    revision: str | None = None,
) -> ExpertWeights:
    """Reads the experts of one layer of a safetensors checkpoint, still packed, with a `.router` for known families.

    experts: the ids to read, in the order of the local experts. `run` still takes global ids, and skips the others.
    shared: True reads the shared experts too, and False leaves them to the caller. None also leaves them, but
        `MoELayer` then refuses a layer that has any.
    revision: a branch, tag or commit on the hub.
    """
    checkpoint = Checkpoint.open(folder_or_hub_name, revision=revision)
    return checkpoint.read_layer(layer, device=device, experts=experts, shared=shared)


def read_config(folder_or_hub_name: str | os.PathLike[str], *, revision: str | None = None) -> Config:
    """Returns the language model's config, as `load` reads it. From the hub it downloads only config.json."""
    return language_config(Files(folder_or_hub_name, revision).config)
