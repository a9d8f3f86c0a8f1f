"""Checks decoded JSON against a type. Every file that users may edit goes through it."""

from typing import Any, TypeVar

import msgspec

from .errors import InvalidInputError

Schema = TypeVar("Schema")


def validate(value: Any, schema: type[Schema], where: object, *, strict: bool = True) -> Schema:
    """Converts `value` to `schema`, or raises an error that names `where` and the key at fault.

    strict: False lets 0 and 1 stand for booleans, and text for numbers.
    """
    try:
        return msgspec.convert(value, schema, strict=strict, str_keys=True)
    except msgspec.ValidationError as error:
        raise InvalidInputError(f"{where}: {error}") from None
