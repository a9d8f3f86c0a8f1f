"""What selection needs to know about a device, whether it is here or only described."""

import difflib
import functools
import re
from dataclasses import dataclass

import torch

from .errors import InvalidInputError, summary

# Names as the driver reports them, which is how tile tables are filed. A short name means its first match.
CARDS = {
    "NVIDIA A100-SXM4-80GB": "sm80",
    "NVIDIA A10": "sm86",
    "NVIDIA GeForce RTX 3090": "sm86",
    "NVIDIA L4": "sm89",
    "NVIDIA L40S": "sm89",
    "NVIDIA GeForce RTX 4090": "sm89",
    "NVIDIA H100 80GB HBM3": "sm90",
    "NVIDIA H100 NVL": "sm90",
    "NVIDIA H100 PCIe": "sm90",
    "NVIDIA H200": "sm90",
    "NVIDIA H20": "sm90",
    "NVIDIA H800": "sm90",
    "NVIDIA B200": "sm100",
    "NVIDIA GB200": "sm100",
    "NVIDIA B300": "sm103",
    "NVIDIA GeForce RTX 5090": "sm120",
    "NVIDIA GB10": "sm121",
}


@dataclass(frozen=True, kw_only=True)
class Target:
    """The device that a problem is to run on."""

    architecture: str  # "sm90" for an NVIDIA GPU, "rocm" for an AMD one, else torch's device type
    card: str | None = None
    described: bool = False  # it need not be here

    def __str__(self) -> str:
        return f"{self.card} ({self.architecture})" if self.card else self.architecture

    @property
    def capability(self) -> int | None:
        """90 for sm90; None unless it is an NVIDIA GPU."""
        return int(self.architecture[2:]) if self.architecture.startswith("sm") else None


@functools.cache
def target_of(device: torch.device) -> Target:
    if device.type != "cuda":
        return Target(architecture=device.type)
    card = torch.cuda.get_device_properties(device)
    return Target(architecture="rocm" if torch.version.hip else f"sm{card.major}{card.minor}", card=card.name)


def find_target(device: torch.device | str | int) -> Target:
    """Takes a torch device, an architecture such as "sm90", or a card's name."""
    if isinstance(device, str):
        if match := re.fullmatch(r"sm_?([1-9]\d{1,2})[af]?", device.lower()):
            return Target(architecture=f"sm{match[1]}", described=True)
        for card, architecture in CARDS.items():
            if names_card(device, card):
                return Target(architecture=architecture, card=card, described=True)
    otherwise = f'describe an architecture such as "sm90", or one of {", ".join(CARDS)}{_guess_card(device)}'
    return target_of(find_device(device, otherwise))


def find_device(device: torch.device | str | int, otherwise: str) -> torch.device:
    """A device that is here. `otherwise` tells the caller what else would work."""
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
    if device.type != "cuda":
        return False
    if device.index == torch.cuda.current_device():  # changing devices takes microseconds
        return torch.cuda.is_current_stream_capturing()
    with torch.cuda.device(device):
        return torch.cuda.is_current_stream_capturing()


def names_card(name: str, card: str) -> bool:
    """Whether it is the card's name, or a part of it with a number, such as "h100"."""
    return _words(name) == _words(card) or (_words(name) in _words(card) and bool(re.search(r"\d", name)))


def _guess_card(name: object) -> str:
    """The end of a message about a misspelt card."""
    if not isinstance(name, str):
        return ""
    models = {word for card in CARDS for word in _words(card).split() if re.fullmatch(r"[a-z]*\d+s?", word)}
    close = difflib.get_close_matches(name.lower(), sorted(models), n=1)
    return f"; did you mean {close[0].upper()}?" if close else ""


def _words(name: str) -> str:
    return f" {' '.join(re.findall('[a-z0-9]+', name.lower()))} "
