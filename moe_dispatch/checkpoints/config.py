"""A JSON file whose errors name the file and the key."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from ..base.errors import InvalidInputError, UnsupportedError

Value = TypeVar("Value")
KINDS = {bool: "true or false", int: "an integer", float: "a number", str: "text", list: "a list", dict: "an object"}


@dataclass(frozen=True)
class Config:
    """A key whose value is null counts as absent."""

    values: dict[str, Any]
    where: str  # the file and the enclosing keys, ready for a key to follow

    @classmethod
    def read(cls, path: Path) -> "Config":
        try:
            values = json.loads(path.read_bytes())
        except (OSError, ValueError) as error:
            raise InvalidInputError(f"{path} can't be read as JSON: {error}") from error
        if not isinstance(values, dict):
            raise InvalidInputError(f"{path} must hold a JSON object, got a {type(values).__name__}")
        return cls(values, f"{path}: ")

    def get(self, key: str, kind: type[Value]) -> Value | None:
        value = self.values.get(key)
        if kind is float and type(value) is int:
            value = float(value)
        if value is not None and type(value) is not kind:
            raise InvalidInputError(f"{self.where}{key} must be {KINDS[kind]}, got {json.dumps(value)}")
        return value

    def need(self, key: str, kind: type[Value], default: Value | None = None) -> Value:
        for value in (self.get(key, kind), default):
            if value is not None:
                return value
        raise InvalidInputError(f"{self.where}{key} is missing")

    def count(self, key: str, default: int | None = None) -> int:
        if (value := self.need(key, int, default)) < 1:
            raise InvalidInputError(f"{self.where}{key} must be at least 1, got {value}")
        return value

    def choice(self, key: str, known: tuple[str, ...], default: str | None = None) -> str:
        """One of `known`, in whichever case the file spells it."""
        value = self.need(key, str, default).lower()
        if value not in known:
            raise self.unsupported(key, f"only {', '.join(known)} can be loaded")
        return value

    def first(self, *keys: str) -> str:
        """The one that is present among several spellings of a key; failing that, the first."""
        return next((key for key in keys if self.values.get(key) is not None), keys[0])

    def section(self, key: str) -> "Config | None":
        values = self.get(key, dict)
        return Config(values, f"{self.where}{key}.") if values else None

    def unsupported(self, key: str, why: str) -> UnsupportedError:
        return UnsupportedError(f"{self.where}{key} is {json.dumps(self.values.get(key))[:80]}; {why}")
