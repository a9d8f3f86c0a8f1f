"""Defines the errors that this library raises, and the checks that several modules share."""

import math
from collections.abc import Collection, Mapping
from typing import Any

import torch

FLOAT_DTYPES = (torch.bfloat16, torch.float16, torch.float32)
ID_DTYPES = (torch.int32, torch.int64)


class MoEDispatchError(Exception):
    """Catches every error that this library raises."""


class InvalidInputError(MoEDispatchError, ValueError):
    """An argument, a variable or a table is wrong."""


class UnsupportedError(MoEDispatchError, RuntimeError):
    """The input is valid, but what it asks for can't be done here."""


class BuildError(UnsupportedError):
    """A backend's native code could not be compiled or loaded."""


def summary(value: Any) -> str:
    """Describes a value, briefly enough for a message."""
    if isinstance(value, torch.Tensor):
        return f"a {dtype_name(value.dtype)} tensor of shape {list(value.shape)}"
    if value is None or isinstance(value, str | int | float | torch.dtype):
        return repr(value)
    kind = type(value)
    return f"a {kind.__module__}.{kind.__name__}".replace("builtins.", "")


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def check_count(name: str, value: Any, least: int) -> None:
    if isinstance(value, bool) or not isinstance(value, int | torch.SymInt) or value < least:
        raise InvalidInputError(f"{name} must be an integer of at least {least}, got {summary(value)}")


def check_number(name: str, value: Any, *, positive: bool = False) -> None:
    if not isinstance(value, int | float) or not (0 if positive else -math.inf) < value < math.inf:
        raise InvalidInputError(f"{name} must be a finite number{' above 0' * positive}, got {summary(value)}")


def check_choice(name: str, value: Any, known: Collection[str]) -> None:
    if not isinstance(value, str) or value not in known:
        raise InvalidInputError(f"{name} must be one of {', '.join(known)}, got {summary(value)}")


def check_dtype(name: str, dtype: Any, allowed: Collection[torch.dtype] = FLOAT_DTYPES) -> None:
    if dtype not in allowed:
        wanted = " or ".join(", ".join(map(dtype_name, allowed)).rsplit(", ", 1))
        raise InvalidInputError(f"{name} must be {wanted}, got {summary(dtype).removeprefix('torch.')}")


def check_tensor(
    name: str,
    value: Any,
    dtypes: Collection[torch.dtype] = FLOAT_DTYPES,
    shape: Mapping[str, int] | None = None,
    beside: tuple[str, torch.device] | None = None,
) -> None:
    """Raises unless it is a dense tensor of one of these dtypes.

    shape: each axis's name and size.
    beside: the name and the device of what it must go with.
    """
    if not isinstance(value, torch.Tensor):
        raise InvalidInputError(f"{name} must be a tensor, got {summary(value)}")
    if value.layout != torch.strided:
        raise InvalidInputError(f"{name} must be a dense tensor, got {value.layout}")
    check_dtype(name, value.dtype, dtypes)
    if beside:
        check_device(name, value.device, *beside)
    if shape and value.shape != tuple(shape.values()):
        raise InvalidInputError(f"{name} must be [{', '.join(shape)}] = {[*shape.values()]}, got {list(value.shape)}")


def check_expert_map(expert_map: Any, beside: tuple[str, torch.device] | None = None) -> None:
    if not isinstance(expert_map, torch.Tensor) or expert_map.dim() != 1 or expert_map.dtype not in ID_DTYPES:
        raise InvalidInputError(f"expert_map must be an int32 or int64 tensor of [global E], got {summary(expert_map)}")
    if beside:
        check_device("expert_map", expert_map.device, *beside)


def check_device(name: str, device: torch.device, other: str, wanted: torch.device) -> None:
    if device != wanted:
        raise InvalidInputError(f"{name} is on {device} but {other} is on {wanted}; move them to one device")
