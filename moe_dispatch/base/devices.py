"""Describes a device for selection, whether or not the device is here."""

import functools
import re
from dataclasses import dataclass

import torch

from .errors import InvalidInputError, summary

# These are the driver's names, by which tile tables are filed. A short name means its first match.
CARDS = {
    "sm70": ("Tesla V100-SXM2-32GB",),
    "sm75": ("Tesla T4", "NVIDIA GeForce RTX 2080 Ti"),
    "sm80": ("NVIDIA A100-SXM4-80GB", "NVIDIA A100-SXM4-40GB", "NVIDIA A800-SXM4-80GB", "NVIDIA A30"),
    "sm86": ("NVIDIA A10", "NVIDIA A10G", "NVIDIA A40", "NVIDIA RTX A6000", "NVIDIA GeForce RTX 3090"),
    "sm89": ("NVIDIA L4", "NVIDIA L40", "NVIDIA L40S", "NVIDIA RTX 6000 Ada Generation", "NVIDIA GeForce RTX 4090"),
    "sm90": ("NVIDIA H100 80GB HBM3", "NVIDIA H100 NVL", "NVIDIA H100 PCIe", "NVIDIA H200", "NVIDIA H20", "NVIDIA H800",
             "NVIDIA GH200 480GB"),
    "sm100": ("NVIDIA B200", "NVIDIA GB200"),
    "sm103": ("NVIDIA B300", "NVIDIA GB300"),
    "sm120": ("NVIDIA GeForce RTX 5090", "NVIDIA GeForce RTX 5080", "NVIDIA RTX PRO 6000 Blackwell Server Edition"),
    "sm121": ("NVIDIA GB10",),
    "rocm": ("AMD Instinct MI250X", "AMD Instinct MI300X", "AMD Instinct MI325X", "AMD Instinct MI355X"),
}  # fmt: skip


@dataclass(frozen=True, kw_only=True)
class Target:
    """Describes the device that a problem is to run on."""

    architecture: str  # "sm90" for an NVIDIA GPU, "rocm" for an AMD one, else torch's device type
    card: str | None = None
    described: bool = False  # It need not be here.

    def __str__(self) -> str:
        return f"{self.card} ({self.architecture})" if self.card else self.architecture

    @property
    def capability(self) -> int | None:
        """Returns 90 for sm90, or None unless it is an NVIDIA GPU."""
        return int(self.architecture[2:]) if self.architecture.startswith("sm") else None


@functools.cache
def target_of(device: torch.device) -> Target:
    if device.type != "cuda":
        return Target(architecture=device.type)
    card = torch.cuda.get_device_properties(device)
    return Target(architecture="rocm" if torch.version.hip else f"sm{card.major}{card.minor}", card=card.name)


def find_target(device: torch.device | str | int) -> Target:
    """Returns the target that a torch device, an architecture such as "sm90", or a card's name stands for."""
    if isinstance(device, str):
        if match := re.fullmatch(r"sm_?([1-9]\d{1,2})[af]?|rocm|gfx[0-9a-f]{3,4}", device.lower()):
            return Target(architecture=f"sm{match[1]}" if match[1] else "rocm", described=True)
        name = "GB10" if " spark " in _words(device) else device  # The DGX Spark is known by its box's name.
        for architecture, cards in CARDS.items():
            if card := next((card for card in cards if names_card(name, card)), None):
                return Target(architecture=architecture, card=card, described=True)
        try:
            torch.device(device)
        except RuntimeError:
            known = ", ".join(card.removeprefix("NVIDIA ") for cards in CARDS.values() for card in cards)
            raise InvalidInputError(
                f'unknown device {device!r}; give "cpu", "cuda:N", an architecture such as "sm90" or "rocm", '
                f"or one of these cards: {known}"
            ) from None
    return target_of(find_device(device, 'describe an architecture such as "sm90", or a card such as "H100"'))


def find_device(device: torch.device | str | int, otherwise: str) -> torch.device:
    """Returns the torch device, which must be here. `otherwise` tells the caller what else would work."""
    try:
        device = torch.device(device)
    except (RuntimeError, TypeError):
        raise InvalidInputError(f"device must be a torch device, got {summary(device)}; or {otherwise}") from None
    if device.type == "cuda" and (device.index or 0) >= torch.cuda.device_count():
        raise InvalidInputError(f"device {device} is not here; name one that is, or {otherwise}")
    return default_device() if device.type == "cuda" and device.index is None else device


def default_device() -> torch.device:
    return torch.device("cuda", torch.cuda.current_device()) if torch.cuda.is_available() else torch.device("cpu")


def is_capturing(device: torch.device) -> bool:
    """Tells whether a graph is being captured on this device, which must be the current one."""
    return device.type == "cuda" and torch.cuda.is_current_stream_capturing()


def names_card(name: str, card: str) -> bool:
    """Returns whether `name` is the card's name, or a part of it with a number, such as "h100"."""
    return _words(name) == _words(card) or (_words(name) in _words(card) and bool(re.search(r"\d", name)))


def _words(name: str) -> str:
    return f" {' '.join(re.findall('[a-z0-9]+', name.lower()))} "
