"""Finds a projection in a quantization config, whose names may be the model's and not the file's."""

import re

from ..base.errors import InvalidInputError
from .config import Config
from .tensors import ROLES

MAX_PATTERNS = 1024  # Each is tried on each projection.


def spellings(module: str) -> list[str]:
    """Returns a projection's name and then its experts' module's, as the file and as transformers have them."""
    in_model = re.sub(r"(layers\.\d+\.)\w+(?=\.(shared_)?expert)", r"\1mlp", module)
    names = [module, in_model]
    names += [re.sub(r"w[123]$", lambda short: f"{ROLES[short[0]]}_proj", name) for name in names]
    names += [re.sub(r"(\.\d+)?\.\w+$", "", name) for name in (module, in_model)]
    return list(dict.fromkeys(names))


class ConfigGroups:
    """Indexes compressed-tensors' `config_groups` by their targets."""

    def __init__(self, config: Config) -> None:
        self._where = f"{config.where}config_groups"
        groups = Config(config.need("config_groups", dict), f"{self._where}.")
        sections = list(filter(None, map(groups.section, groups.values)))
        if len(sections) == 1:
            self._group_of = {"Linear": sections[0]}
        else:
            self._group_of = {target: group for group in sections for target in group.need("targets", list[str])}
        patterns = sorted(target for target in self._group_of if target.startswith("re:"))
        if len(patterns) > MAX_PATTERNS:
            raise InvalidInputError(f"{self._where} has {len(patterns)} patterns, and the limit is {MAX_PATTERNS}")
        try:
            self._patterns = {target: re.compile(target[3:]) for target in patterns}
        except re.error as error:
            raise InvalidInputError(f"{self._where} has the bad pattern {error.pattern!r}: {error}") from None

    def find(self, module: str) -> Config:
        """Returns the module's group. As in compressed-tensors, a name wins over a pattern, and that over a class."""
        for name in spellings(module):
            for target in (name, *(target for target, pattern in self._patterns.items() if pattern.match(name))):
                if target in self._group_of:
                    return self._group_of[target]
        if "Linear" not in self._group_of:
            raise InvalidInputError(f"{self._where} has no target that matches {module}, which is quantized")
        return self._group_of["Linear"]
