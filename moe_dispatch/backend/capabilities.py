"""What a backend declares, and the one function that turns a declaration into reasons."""

import importlib.util
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch

from ..base.devices import Target
from ..base.errors import InvalidInputError, check_count, dtype_name, summary
from ..quant.formats import Format
from .problem import CONDITIONS, FEATURES, Problem

# The fields of Capabilities that are lists: the type of their items, and an example.
_LISTS: dict[str, tuple[Any, str]] = {
    "architectures": (str, '"sm90"'),
    "dtypes": (torch.dtype, "torch.bfloat16"),
    "formats": (Format | None, 'Format("e4m3", (128, 128))'),
    "activations": (str, '"silu"'),
    "features": (str, '"bias"'),
    "requires": (str, '"triton"'),
    "untested": (str, '"sm100"'),
    "scorings": (str, '"softmax"'),
    "needs": (str, '"aligned_rows"'),
    "on_trial": (str, '"sm100"'),
}


@dataclass(frozen=True, kw_only=True)
class Capabilities:
    """What a backend can run. What is not listed is not supported."""

    architectures: Collection[str] | None  # such as "sm90" or "cpu"; None for every device
    dtypes: Collection[torch.dtype]  # of `hidden`
    formats: Collection[Format | None] | None = (None,)  # None in the list is float weights; None itself, all
    activations: Collection[str] = ("silu",)
    features: Collection[str] = ()  # keys of FEATURES
    size_multiple: int = 1  # of H and I
    requires: Collection[str] = ()  # top-level modules
    untested: Collection[str] = ()  # architectures that it has never run on
    scorings: Collection[str] = ()  # those that its `route` takes
    most_routed_experts: int = 0  # the largest E that its `route` takes
    needs: Collection[str] = ()  # keys of CONDITIONS
    on_trial: Collection[str] = ()  # architectures where it is chosen automatically only after matching the reference
    most_experts: int | None = None  # held here, the shared ones included
    most_slots: int | None = None  # K plus the shared experts
    own_layout: bool = False  # it rearranges quantized, gated weights: see `Backend.rearranged`
    # `prepare` reads no values, so its result may serve later calls, and `run` reads only the experts in use.
    prepares_views: bool = False
    scale_alignment: int = 1  # bytes; it is fastest if each row of scales starts at a multiple
    # Further limits, by architecture or by the weights' Format.
    narrower: Mapping[Any, "Capabilities"] = field(default_factory=dict, hash=False)

    def __post_init__(self) -> None:
        """Refuses a wrong declaration as its plugin loads, and not in everyone's calls."""
        for name, (kind, example) in _LISTS.items():
            listed = getattr(self, name)
            is_list = isinstance(listed, Collection) and not isinstance(listed, str)
            if not is_list and not (listed is None and name in ("architectures", "formats")):
                raise InvalidInputError(f"{name} must be a list, got {summary(listed)}")
            if wrong := [item for item in listed or () if not isinstance(item, kind)]:
                raise InvalidInputError(f"{name} must list values such as {example}, got {summary(wrong[0])}")
        for name, known in (("features", FEATURES), ("needs", CONDITIONS)):
            if unknown := set(getattr(self, name)) - set(known):
                raise InvalidInputError(f"{name} must be among {', '.join(known)}, got {unknown.pop()!r}")
        if not isinstance(self.narrower, Mapping) or not all(
            isinstance(c, Capabilities) for c in self.narrower.values()
        ):
            raise InvalidInputError(
                f"narrower must map architectures or formats to Capabilities, got {summary(self.narrower)}"
            )
        if not all(name.isidentifier() for name in self.requires):
            raise InvalidInputError(f"requires must name top-level modules, got {self.requires}")
        check_count("size_multiple", self.size_multiple, 1)
        check_count("scale_alignment", self.scale_alignment, 1)
        check_count("most_routed_experts", self.most_routed_experts, 0)
        for name in ("most_experts", "most_slots"):
            if getattr(self, name) is not None:
                check_count(name, getattr(self, name), 1)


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
