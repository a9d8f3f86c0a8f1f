"""typer reads a command's options from its signature, so options that commands share are spliced into it."""

import functools
from collections.abc import Callable
from inspect import Parameter, Signature, signature
from typing import Any, TypeVar

Result = TypeVar("Result")


def parameters_of(function: Callable[..., Any]) -> dict[str, Parameter]:
    named = (p for p in signature(function).parameters.values() if p.kind != Parameter.VAR_KEYWORD)
    return {p.name: p.replace(kind=Parameter.KEYWORD_ONLY) for p in named}


def with_parameters(
    wrapper: Callable[..., Result], *, like: Callable[..., Any], parameters: dict[str, Parameter]
) -> Callable[..., Result]:
    functools.update_wrapper(wrapper, like)
    vars(wrapper)["__signature__"] = Signature(list(parameters.values()))
    wrapper.__annotations__ = {name: parameter.annotation for name, parameter in parameters.items()}
    return wrapper
