"""Defines what a backend declares, and turns a declaration into reasons to decline."""

import importlib.util
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Annotated, Any, get_type_hints

import torch
from msgspec import Meta

from ..base.devices import Target
from ..base.errors import InvalidInputError, dtype_name, summary
from ..base.validation import validate
from ..quant.formats import Format
from .problem import CONDITIONS, FEATURES, Problem

Count = Annotated[int, Meta(ge=1)]
Module = Annotated[str, Meta(pattern=r"^\w+$")]  # a top-level one


@dataclass(frozen=True, kw_only=True)
class Capabilities:
    """Declares what a backend can run. What is not listed is not supported."""

    architectures: Collection[str] | None  # such as "sm90" or "cpu"; None for every device
    dtypes: Collection[torch.dtype]  # of `hidden`
    formats: Collection[Format | None] | None = (None,)  # None in the list is float weights; None itself, all
    activations: Collection[str] = ("silu",)
    features: Collection[str] = ()  # keys of FEATURES
    size_multiple: Count = 1  # of H and I
    requires: Collection[Module] = ()
    untested: Collection[str] = ()  # architectures that it has never run on
    scorings: Collection[str] = ()  # those that its `route` takes
    most_routed_experts: Annotated[int, Meta(ge=0)] = 0  # the largest E that its `route` takes
    needs: Collection[str] = ()  # keys of CONDITIONS
    on_trial: Collection[str] = ()  # architectures where it is chosen automatically only after matching the reference
    most_experts: Count | None = None  # held here, the shared ones included
    most_slots: Count | None = None  # K plus the shared experts
    own_layout: bool = False  # it rearranges quantized, gated weights: see `Backend.rearranged`
    # `prepare` reads no values, so its result may serve later calls, and `run` reads only the experts in use.
    prepares_views: bool = False
    scale_alignment: Count = 1  # bytes; it is fastest if each row of scales starts at a multiple
    data_alignment: Count = 1  # the same for packed data, where padding costs little
    # Further limits, by architecture or by the weights' Format.
    narrower: Mapping[Any, "Capabilities"] = field(default_factory=dict, hash=False)

    def __post_init__(self) -> None:
        """Refuses a wrong declaration as its plugin loads, and not in everyone's calls."""
        for name, kind in get_type_hints(Capabilities, include_extras=True).items():
            value = getattr(self, name)
            is_list = isinstance(value, Collection) and not isinstance(value, str) and name != "narrower"
            if name == "formats" and is_list and (wrong := [f for f in value if not isinstance(f, Format | None)]):
                raise InvalidInputError(f"formats must list Formats, or None for floats, got {summary(wrong[0])}")
            validate(list(value) if is_list else value, kind, name)
        for name, known in (("features", FEATURES), ("needs", CONDITIONS)):
            if unknown := set(getattr(self, name)) - set(known):
                raise InvalidInputError(f"{name} must be among {', '.join(known)}, got {unknown.pop()!r}")


def objections(declared: Capabilities, problem: Problem) -> Iterator[str]:
    """Yields each reason why the problem is outside the declaration."""
    yield from device_objections(declared, problem.target)
    general = list(_layer_objections(declared, problem))
    yield from general
    for key, link in ((problem.target.architecture, "on"), (problem.format, "for weights of")):
        if not general and (narrower := declared.narrower.get(key)):
            yield from (f"{reason}, {link} {key}" for reason in _layer_objections(narrower, problem))


def _layer_objections(declared: Capabilities, problem: Problem) -> Iterator[str]:
    takes_format = declared.formats is None or problem.format in declared.formats
    if not takes_format:
        yield f"does not support weights of {problem.format or 'plain floats'}"
    if problem.dtype not in declared.dtypes:
        yield f"takes {', '.join(map(dtype_name, declared.dtypes))}, not {dtype_name(problem.dtype)}"
    if problem.activation and problem.activation.name not in declared.activations:
        yield f"does not support the {problem.activation.name} activation"
    for feature in sorted(problem.features.difference(declared.features)):
        yield f"does not support {FEATURES[feature]}"
    if problem.hidden % declared.size_multiple or problem.intermediate % declared.size_multiple:
        sizes = f"{problem.hidden} and {problem.intermediate}"
        yield f"needs H and I to be multiples of {declared.size_multiple}, not {sizes}"
    for most, count, things in (
        (declared.most_experts, problem.experts + problem.shared, "experts"),
        (declared.most_slots, problem.slots_per_token, "experts a token"),
    ):
        if most is not None and count > most:
            yield f"takes at most {most} {things}, not {count}"
    if takes_format:  # for any other, meeting a need would not help, and its advice may not even work
        yield from (f"needs {CONDITIONS[name]}" for name in declared.needs if name not in problem.conditions)


def device_objections(declared: Capabilities, target: Target) -> Iterator[str]:
    if declared.architectures is not None and target.architecture not in declared.architectures:
        yield f"runs on {', '.join(declared.architectures)}, not on {target.architecture}"
    elif not target.described:
        yield from (f"needs the {name} package" for name in declared.requires if not importlib.util.find_spec(name))
