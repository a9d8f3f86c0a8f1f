"""Takes a short call straight to its kernels if one like it has run, since decoding waits for Python, not the GPU.

Calls are alike if checks, description and selection read the same of both. None of those reads a tensor's values.
"""

import weakref
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..backend import Bound
from ..base.devices import is_capturing
from ..base.gradients import in_forward_mode
from ..layer.experts import Experts, Flat
from . import arguments, selection
from .arguments import Options, Routing

MAX_TOKENS = 64  # Longer batches seldom have the same length twice.
MAX_REPEATS_PER_STORAGE = 1024  # Many layers may be views of one.


class Repeat(NamedTuple):
    guards: Any  # torch.compile's own, which check each tensor's type, shape, strides and autograd state in one call
    launch: Bound


_repeats: weakref.WeakKeyDictionary[Any, dict[Hashable, Repeat]] = weakref.WeakKeyDictionary()


def may_apply(hidden: Any) -> bool:
    """Tells whether `hidden` is a short matrix, and torch is in no mode that a call must see to."""
    if torch.compiler.is_compiling() or in_forward_mode():
        return False
    if torch._C._is_any_autocast_enabled() or torch._C._are_functorch_transforms_active():
        return False
    # A nested tensor would make the guards abort the process.
    return type(hidden) is Tensor and not hidden.is_nested and hidden.dim() == 2 and hidden.shape[0] <= MAX_TOKENS


def run_again(hidden: Tensor, weights: Experts, topk: Routing, options: Options) -> Tensor | None:
    """Returns the result, or None if no such call is remembered. `hidden` need not have been checked."""
    flat = weights.flatten()
    repeats = _repeats.get(flat.tensors[0].untyped_storage())
    repeat = repeats and repeats.get(_key(flat, topk, options, selection.state()))
    if not repeat or not repeat.guards.check(hidden, *topk, *flat.tensors) or not _is_usual(hidden, *topk):
        return None
    out = torch.empty_like(hidden)
    repeat.launch(hidden, *topk, out)
    return out


def remember(
    hidden: Tensor, weights: Experts, topk: Routing, options: Options, state: Hashable, bind: Callable[[], Bound | None]
) -> None:
    """Notes a call that has run. `state` is selection's from before the call, since another thread may change it."""
    flat = weights.flatten()
    guarded = (hidden, *topk, *flat.tensors)
    if not _is_usual(hidden, *topk) or len(set(guarded)) < len(guarded):  # The guards refuse a tensor given twice.
        return
    if not all(tensor is None or tensor.is_contiguous() for tensor in (hidden, *topk, options.expert_map)):
        return
    if (launch := bind()) is None:  # Only now, since it may take longer than the call.
        return
    guards = torch._C._dynamo.guards.TensorGuards(*guarded, dynamic_dims_sizes=None, dynamic_dims_strides=None)
    repeats = _repeats.setdefault(flat.tensors[0].untyped_storage(), {})
    if len(repeats) >= MAX_REPEATS_PER_STORAGE:
        repeats.clear()
    repeats[_key(flat, topk, options, state)] = Repeat(guards, launch)


def _key(flat: Flat, topk: Routing, options: Options, state: Hashable) -> Hashable:
    """Returns what the guards leave out, and the kind of routing, so that each kind has guards of its own."""
    routing, modes = (topk[0].dtype, topk[1].dtype, topk[1].shape), (torch.is_grad_enabled(), state)
    return flat.spec, routing, options._replace(expert_map=None), modes, *map(Tensor.data_ptr, flat.tensors)


def _is_usual(hidden: Tensor, topk_weights: Tensor, topk_ids: Tensor) -> bool:
    """Tells whether a call is aligned, and needs no checks of its values, no other device and no care for a capture."""
    if (hidden.data_ptr() | topk_weights.data_ptr() | topk_ids.data_ptr()) % 16 or arguments.checks_values():
        return False
    if hidden.is_cuda and hidden.get_device() != torch.cuda.current_device():
        return False
    return not is_capturing(hidden.device)
