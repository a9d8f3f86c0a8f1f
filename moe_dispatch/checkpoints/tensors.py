"""Finds the tensors that make up each projection of each expert of a layer."""

import re
from dataclasses import dataclass, field, replace
from functools import cached_property

import torch
from torch import Tensor

from ..base.errors import FLOAT_DTYPES, InvalidInputError, UnsupportedError, dtype_name, summary
from .config import Config
from .source import Source

LONG, SHORT = ("gate_proj", "up_proj", "down_proj"), ("w1", "w3", "w2")
ROLES = dict(zip(LONG + SHORT, ("gate", "up", "down") * 2, strict=True))
FUSED_ROLES = {"gate_up_proj": "gate_up", "input_linear": "gate_up", "output_linear": "down"} | ROLES
FUSED_OWNER, SHARED_OWNER = "experts", "shared_experts"
COUNT_KEYS = ("num_local_experts", "num_experts", "n_routed_experts", "moe_num_experts")
SHARED_SIZE_KEYS = re.compile("shared.*(size|experts)$")
LOOKALIKES = re.compile("mtp|vision|visual|audio|shared_mlp")  # other stacks of layers, and Granite's shared expert
LAYER = re.compile(r"(?:.*\.)?\blayers\.(\d{1,9})\.")
STACKED = r"(?<=\.moe\.)(?:gate|up|down)_proj\."  # Step's fused experts lie in the block itself.
BLOCK = re.compile(rf"((?:.*?\.)?layers\.\d{{1,9}}\.(?:\w+\.)?)(?:(?:experts|input_linear|output_linear)\.|{STACKED})")
ROUTED = re.compile(rf"\.experts\.|moe\.(in|out)put_linear\.|{STACKED}")
WEIGHTS = ("weight", "weight_packed", "qweight", "blocks")
BESIDE_WEIGHTS = ("bias", "k_scale", "v_scale", "k_bias", "v_bias")  # ModelOpt files the KV cache's under k_proj.
SEPARATE = re.compile(rf"(experts\.\d+|shared_experts?)\.({'|'.join(ROLES)})\.(.+)")
FUSED = re.compile(rf"(?:experts\.|(?=\w+_linear|{STACKED}))({'|'.join(FUSED_ROLES)})(?:[._](.+))?")
# Within a layer, this matches a shared expert, or any dense MLP beside the experts.
SHARED = re.compile(rf"(?!.*(attn|attention|router|\bexperts\.|{STACKED})).*\b(shared?_(?!head)|(down_proj|w2)\b)")


@dataclass
class Stored:
    """Gives the tensors of one projection by suffix, and keeps count so that none is left unread."""

    source: Source
    module: str
    names: dict[str, str] = field(default_factory=dict)
    fused_at: tuple[int, int] | None = None  # (expert, of how many) within fused tensors
    transposed: bool = False
    taken: set[str] = field(default_factory=set, init=False)

    def __contains__(self, suffix: str) -> bool:
        return suffix in self.names

    def first(self, *suffixes: str) -> str:
        """Returns the first of these spellings that is present, or else the first."""
        return next((suffix for suffix in suffixes if suffix in self), suffixes[0])

    def name(self, suffix: str) -> str:
        return self.names.get(suffix, f"{self.module}.{suffix}")

    def weight_dtype(self) -> torch.dtype | None:
        return self.source.read(self.name("weight")).dtype if "weight" in self else None

    def holds_floats(self) -> bool:
        return self.weight_dtype() in FLOAT_DTYPES

    def take(self, suffix: str, *dtypes: torch.dtype, dims: int | None = None) -> Tensor:
        tensor = self.source.read(self.name(suffix))
        self.taken.add(suffix)
        if dtypes and tensor.dtype not in dtypes:
            raise self.wrong(suffix, f"must be {' or '.join(map(dtype_name, dtypes))}, got {dtype_name(tensor.dtype)}")
        if self.fused_at is not None and tensor.numel() != 1:
            expert, count = self.fused_at
            if len(tensor) != count:
                raise self.wrong(suffix, f"must hold the config's {count} experts, got {summary(tensor)}")
            tensor = tensor[expert].mT if self.transposed and tensor.dim() == 3 else tensor[expert]
        if tensor.numel() == 0 or dims not in (None, tensor.dim()):
            raise self.wrong(suffix, f"must be {dims or 1}-dimensional and not empty, got {summary(tensor)}")
        return tensor

    def wrong(self, suffix: str, cause: str, kind: type[Exception] = InvalidInputError) -> Exception:
        return kind(f"{self.source}: the tensor {self.name(suffix)} {cause}")


class Index:
    """Sorts a checkpoint's names by layer, once, since it may have a hundred thousand."""

    def __init__(self, source: Source) -> None:
        self._source = source
        self.names: dict[int, list[str]] = {}
        self.blocks: dict[int, set[str]] = {}  # the prefixes of experts' names
        for layer, name in sorted((int(match[1]), name) for name in source.tensors if (match := LAYER.match(name))):
            self.names.setdefault(layer, []).append(name)
            if (block := BLOCK.match(name)) and not LOOKALIKES.search(block[1]):
                self.blocks.setdefault(layer, set()).add(block[1])

    def block(self, layer: int) -> str:
        if len(blocks := sorted(self.blocks.get(layer, ()))) == 1:
            return blocks[0]
        if blocks:
            both = " and ".join(blocks)
            raise UnsupportedError(f"{self._source}: layer {layer} is ambiguous: {both} both have experts")
        exists = layer in self.names
        cause = f"layer {layer} is dense, or in no known layout" if exists else f"there is no layer {layer}"
        others = ", ".join(map(str, self.blocks)) or "none"
        raise InvalidInputError(f"{self._source}: {cause}. Layers with experts in a known layout: {others}")


class LayerTensors:
    """Sorts a layer's tensors by expert and role. Fused experts are stacked in one tensor, as gate and up may be."""

    def __init__(self, source: Source, config: Config, index: Index, layer: int) -> None:
        self.source, self.layer = source, layer
        self.block = index.block(layer)  # the prefix of the experts' names, with the final dot
        self._layer = "".join(self.block.rpartition(f"layers.{layer}.")[:2])
        count_key = config.first(*COUNT_KEYS)
        if config.values.get(count_key) is None:
            raise InvalidInputError(f"{config.where}the number of experts is missing: one of {', '.join(COUNT_KEYS)}")
        self.count = config.count(count_key)
        self._count_claim = f"{count_key} is {self.count}"
        self._projections: dict[tuple[str, str], Stored] = {}  # by owner and role
        self._unknown: list[str] = []
        for name in index.names[layer]:
            if name.startswith(self.block):
                self._enter(name)
        self._shared = set(filter(self._is_shared, index.names[layer]))
        self.roles = {role for owner, role in self._projections if owner != SHARED_OWNER}
        self.is_fused = any(owner == FUSED_OWNER for owner, _ in self._projections)
        self.has_gate = bool(self.roles & {"gate", "gate_up"})
        if not self.roles or any(re.search(r"experts\.\d", name) for name in self._unknown):
            self.check_all_known()
        self._check_owners()

    def __str__(self) -> str:
        return f"{self.source}: {self.block}experts"

    def find(self, *spellings: str) -> str | None:
        """Returns the full name of the first of these tensors that lies beside the experts."""
        return next((self.block + name for name in spellings if self.block + name in self.source.tensors), None)

    def routed_names(self) -> list[str]:
        routed = (stored for (owner, _), stored in self._projections.items() if owner != SHARED_OWNER)
        return [name for stored in routed for name in stored.names.values()]

    def is_part(self, name: str) -> bool:
        """Tells whether a tensor of this name belongs to the layer's experts or router."""
        return name.startswith(self.block) or self._is_shared(name)

    def has_shared(self, config: Config) -> bool:
        """Tells whether the layer has shared experts. transformers saves empty tensors where their size is 0."""
        may_be_empty = any(value == 0 for key, value in config.values.items() if SHARED_SIZE_KEYS.search(key))
        return any(not may_be_empty or self.source.read(name).numel() for name in self._shared)

    def check_all_known(self) -> None:
        if self._unknown:
            raise UnsupportedError(
                f"{self.source}: the tensor {self._unknown[0]} is part of no known layout of experts"
            )

    def check_shared_are(self, *roles: str) -> None:
        known = {name for role in roles for name in self.stored(SHARED_OWNER, role).names.values()}
        if left := sorted(self._shared - known):
            raise UnsupportedError(f"{self.source}: shared=True would leave out the tensor {left[0]}")

    def routed(self, expert: int, role: str) -> Stored:
        if not self.is_fused:
            return self.stored(f"experts.{expert}", role)
        return replace(self.stored(FUSED_OWNER, role), fused_at=(expert, self.count), transposed=self._is_transposed)

    def _is_shared(self, name: str) -> bool:
        return name.startswith(self._layer) and bool(SHARED.match(name, len(self._layer)))

    def _enter(self, name: str) -> None:
        start = len(self.block)
        if match := SEPARATE.fullmatch(name, start):
            owner = SHARED_OWNER if match[1].startswith("shared") else match[1]
            key, suffix, module = (owner, ROLES[match[2]]), match[3], name[: match.end(2)]
        elif match := FUSED.fullmatch(name, start):
            key, suffix, module = (FUSED_OWNER, FUSED_ROLES[match[1]]), match[2] or "weight", name[: match.end(1)]
        elif name.startswith("experts.", start):
            self._unknown.append(name)
            return
        else:
            return
        stored = self._projections.setdefault(key, Stored(self.source, module))
        if stored.names.setdefault(suffix, name) != name:
            raise stored.wrong(suffix, f"and {name} name the same tensor")
        if suffix != "input_scale":  # W4AFP8 files those under w1, w2 and w3.
            stored.module = module

    def _check_owners(self) -> None:
        expected = {FUSED_OWNER} if self.is_fused else {f"experts.{expert}" for expert in range(self.count)}
        for (owner, _), stored in self._projections.items():
            if owner != SHARED_OWNER and owner not in expected:
                cause = "the experts are also stored fused" if self.is_fused else self._count_claim
                raise InvalidInputError(f"{self.source} has {stored.module}, but {cause}")
        if "gate_up" in self.roles and self.roles & {"gate", "up"}:
            raise InvalidInputError(f"{self} have gate or up alone, and also joined")
        self.routed(self.count - 1, min(self.roles - {"down"}, default="down"))  # It must exist, read or not.

    def stored(self, owner: str, role: str) -> Stored:
        """Returns a projection of "experts.<e>", of "experts" if those are fused, or of "shared_experts"."""
        if (owner, role) not in self._projections:
            others = (stored.module for (_, found), stored in self._projections.items() if found == role)
            spelling = next(others, f"{role}_proj").rpartition(".")[2]
            missing = f"the tensors of {self.block}{owner}.{spelling} are missing"
            raise InvalidInputError(f"{self.source}: {missing}, and {self._count_claim}")
        return self._projections[owner, role]

    @cached_property
    def _is_transposed(self) -> bool:
        """Tells from both shapes, since either can be square: the outputs span 2I x H, the inputs only H x I."""
        if "gate_up" not in self.roles or "weight" not in self.stored(FUSED_OWNER, "gate_up"):
            return False
        first, down = (self.source.read(self.stored(FUSED_OWNER, role).name("weight")) for role in ("gate_up", "down"))
        return first.dim() == down.dim() == 3 and first.shape[1] * down.shape[1] < first.shape[2] * down.shape[2]


def find_linears(source: Source) -> dict[str, Stored]:
    """Returns the quantized linears, except for routed experts."""
    modules: dict[str, Stored] = {}
    for name in source.tensors:
        module, _, suffix = name.rpartition(".")
        if not ROUTED.search(name) and suffix not in BESIDE_WEIGHTS:
            modules.setdefault(module, Stored(source, module)).names[suffix] = name
    scaled = (stored for stored in modules.values() if any("scale" in suffix for suffix in stored.names))
    return {
        stored.module: stored for stored in scaled if stored.first(*WEIGHTS) in stored and not stored.holds_floats()
    }
