"""A layer's own router, as `load` reads it from a checkpoint."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor


@dataclass(frozen=True, eq=False)
class Router:
    weight: Tensor  # [E, H]

    def to(self, device: torch.device) -> "Router":
        return replace(self, weight=self.weight.to(device))
