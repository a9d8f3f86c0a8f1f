"""Finds a projection in a quantization config, whose names may be the model's and not the file's."""

import re
from itertools import chain

from ..base.errors import InvalidInputError
from .config import Config
from .tensors import LONG, SHORT

MAX_PATTERNS = 1024  # Each is tried on each projection.
OTHER_SPELLING = dict(zip(LONG + SHORT, SHORT + LONG, strict=True))


def spellings(module: str) -> list[str]:
    """Returns a projection's name and then its experts' module's, as the file and as transformers have them."""
    in_model = re.sub(r"(layers\.\d+\.)\w+(?=\.(shared_)?expert)", r"\1mlp", module)
    names = [module, in_model]
    names += [re.sub(r"\w+$", lambda last: OTHER_SPELLING.get(last[0], last[0]), name) for name in names]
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
        self._patterns = _compile({target: target[3:] for target in patterns}, self._where)

    def find(self, module: str) -> Config:
        """Returns the module's group. As in compressed-tensors, a name wins over a pattern, and that over a class."""
        for name in spellings(module):
            for target in (name, *(target for target, pattern in self._patterns.items() if pattern.match(name))):
                if target in self._group_of:
                    return self._group_of[target]
        if "Linear" not in self._group_of:
            raise InvalidInputError(f"{self._where} has no target that matches {module}, which is quantized")
        return self._group_of["Linear"]


class Overrides:
    """Applies the settings that AutoRound's `extra_config` or GPTQModel's `dynamic` gives to some modules."""

    def __init__(self, config: Config) -> None:
        key = config.first("extra_config", "dynamic")
        self._config, self._entries = config, config.section(key) or Config({}, "")
        if key == "dynamic":  # Those that begin with "-:" name floats.
            patterns = {name: name.removeprefix("+:") for name in self._entries.values if not name.startswith("-:")}
        else:
            patterns = {name: f".*?(?:{name})" for name in self._entries.values if not re.fullmatch(r"[\w.]+", name)}
        self._patterns = _compile(patterns, config.where + key)

    def find(self, module: str) -> Config:
        """Returns the config as it holds for the module. A name wins over a pattern."""
        names = spellings(module) if self._entries.values else []
        matches = (key for name in names for key, pattern in self._patterns.items() if pattern.match(name))
        if entry := next(filter(None, map(self._entries.section, chain(names, matches))), None):
            given = {key: value for key, value in entry.values.items() if value is not None}
            return Config(self._config.values | given, entry.where)
        return self._config


def _compile(patterns: dict[str, str], where: str) -> dict[str, re.Pattern[str]]:
    if len(patterns) > MAX_PATTERNS:
        raise InvalidInputError(f"{where} has {len(patterns)} patterns, and the limit is {MAX_PATTERNS}")
    try:
        return {key: re.compile(pattern) for key, pattern in patterns.items()}
    except re.error as error:
        raise InvalidInputError(f"{where} has the bad pattern {error.pattern!r}: {error}") from None
