"""Checks decoded JSON against a type. Every file that users may edit goes through it."""

from typing import Any, TypeVar

import msgspec

from .errors import InvalidInputError

Schema = TypeVar("Schema")


def validate(value: Any, schema: type[Schema], where: object) -> Schema:
    """Converts `value` to `schema`, or raises an error that names `where` and the key at fault."""
    try:
        return msgspec.convert(value, schema, str_keys=True)
    except msgspec.ValidationError as error:
        raise InvalidInputError(f"{where}: {error}") from None
