"""Gives a checkpoint's config and its tensors by name, wherever they lie."""

from collections.abc import Callable, Mapping

from torch import Tensor

from ..base.errors import InvalidInputError
from .config import Config


class Source:
    """Reads tensors that the caller holds. `Files` reads them from safetensors files."""

    def __init__(self, name: str, config: Config, tensors: Mapping[str, Tensor]) -> None:
        self.name, self.config, self.tensors = name, config, tensors

    def __str__(self) -> str:
        return self.name

    def read(self, name: str) -> Tensor:
        if name not in self.tensors:
            raise InvalidInputError(f"{self}: the tensor {name} is missing")
        return self.tensors[name].detach()

    def modelopt_config(self) -> Config | None:
        """Returns the file in which ModelOpt describes its quantization, if there is one."""
        return None

    def check_listed(self, matters: Callable[[str], bool]) -> None:
        """Raises for a tensor that is there but not among `tensors`."""

    def release(self) -> None:
        """Frees the memory that reading has taken."""
