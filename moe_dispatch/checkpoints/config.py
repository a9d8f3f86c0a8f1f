"""Reads a JSON file's values, with errors that name the file and the key."""

import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any, TypeVar

from msgspec import Meta

from ..base.errors import InvalidInputError, UnsupportedError
from ..base.validation import validate

Value = TypeVar("Value")
Count = Annotated[int, Meta(ge=1, le=65_536)]
BlockSide = Annotated[int, Meta(ge=1, le=16_384)]  # Decoding pads a matrix to whole blocks.
MAX_JSON_MIB = 256


@dataclass(frozen=True)
class Config:
    """Holds one JSON object. A value is validated when it is read, so that unused keys may hold anything."""

    values: dict[str, Any]
    where: str  # the file and the enclosing keys, ready for a key to follow
    _sections: dict[str, "Config | None"] = field(default_factory=dict, init=False)

    @classmethod
    def read(cls, path: Path) -> "Config":
        if path.stat().st_size > MAX_JSON_MIB << 20:
            raise InvalidInputError(f"{path} is larger than {MAX_JSON_MIB} MiB, the limit for a JSON file")
        try:
            values = json.loads(path.read_bytes())
        except (OSError, ValueError, RecursionError) as error:
            raise InvalidInputError(f"{path} can't be read as JSON: {error}") from error
        return cls(validate(values, dict, path), f"{path}: ")

    def get(self, key: str, schema: type[Value]) -> Value | None:
        """Returns the key's value, or None if it is absent or null."""
        return None if self.values.get(key) is None else self.need(key, schema)

    def need(self, key: str, schema: type[Value], default: Value | None = None) -> Value:
        """Returns the key's value. As in transformers, the default stands for an absent key but not for null."""
        if (value := self.values.get(key, default)) is None:
            raise InvalidInputError(f"{self.where}{key} is missing or null")
        return validate(value, schema, self.where + key)

    def count(self, key: str) -> int:
        return self.need(key, Count)

    def choice(self, key: str, known: tuple[str, ...], default: str | None = None) -> str:
        """Returns one of `known`, in whichever case the file spells it."""
        value = self.need(key, str, default).lower()
        if value not in known:
            raise self.unsupported(key, f"only {', '.join(known)} can be loaded")
        return value

    def first(self, *keys: str) -> str:
        """Returns the first of these spellings that has a value, or else the first."""
        return next((key for key in keys if self.values.get(key) is not None), keys[0])

    def section(self, key: str) -> "Config | None":
        """Returns a nested object. It is kept, since it may list every matrix of the model."""
        if key not in self._sections:
            values = self.get(key, dict)
            self._sections[key] = Config(values, f"{self.where}{key}.") if values else None
        return self._sections[key]

    def check_size(self, key: str, found: int) -> None:
        if self.get(key, int) not in (None, found):
            raise InvalidInputError(f"{self.where}{key} is {self.values[key]}, but the tensors have {found}")

    def unsupported(self, key: str, why: str) -> UnsupportedError:
        return UnsupportedError(f"{self.where}{key} is {json.dumps(self.values.get(key))[:80]}; {why}")
