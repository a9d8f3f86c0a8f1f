"""Keeps what is computed from a weight tensor for as long as that tensor's storage lives and is unchanged."""

import contextlib
import threading
import weakref
from collections.abc import Callable, Hashable, Iterable, Iterator
from contextvars import ContextVar
from typing import Any, TypeVar, cast

import torch
from torch import Tensor

from ..base.devices import is_capturing
from ..base.errors import UnsupportedError

Value = TypeVar("Value")

_entries: "weakref.WeakKeyDictionary[torch.UntypedStorage, dict[Hashable, tuple[Hashable, Any]]]"
_entries = weakref.WeakKeyDictionary()
_unfinished: list[torch.cuda.Event] = []
_refreshes = 0
_lock = threading.RLock()
_keeping = ContextVar("keeping", default=True)


def derived(source: Tensor, tag: Hashable, make: Callable[[], Value]) -> Value:
    """The result of `make()`, computed once for each `tag` and each state of `source`.

    The result must not hold `source` or a view of it, or neither is ever freed.
    """
    if not _keeping.get():
        return make()
    view = (tag, source.storage_offset(), source.shape, source.stride(), source.dtype)
    state = (source.data_ptr(), _version(source))
    with _lock:
        entries = _entries.setdefault(source.untyped_storage(), {})
        if view not in entries or entries[view][0] != state:
            if is_capturing(source.device):
                raise UnsupportedError(
                    "the weights would have to be converted during CUDA graph capture; "
                    "warm up with the same call first, or pass weights.quantize(...).prepare()"
                )
            entries.pop(view, None)
            with torch.no_grad():
                entries[view] = (state, make())
            if source.is_cuda:
                _unfinished.append(torch.cuda.current_stream(source.device).record_event())
        return cast(Value, entries[view][1])


@contextlib.contextmanager
def not_kept() -> Iterator[None]:
    """Within it, `derived` neither reads nor writes what is kept."""
    before = _keeping.set(False)
    try:
        yield
    finally:
        _keeping.reset(before)


def wait_for_derived(device: torch.device) -> None:
    """Makes the current stream wait for conversions that another stream may still be running."""
    if _unfinished and device.type == "cuda" and not is_capturing(device):
        with _lock:
            _unfinished[:] = [event for event in _unfinished if not event.query()]
            for event in _unfinished:
                torch.cuda.current_stream(device).wait_event(event)


def refresh(sources: Iterable[Tensor]) -> None:
    """Forgets what was derived, and outdates every fingerprint: other objects may hold the same tensors."""
    global _refreshes
    with _lock:
        for source in sources:
            _entries.pop(source.untyped_storage(), None)
        _refreshes += 1


def fingerprint(tensors: Iterable[Tensor]) -> Hashable:
    """Differs whenever something derived from these tensors may be out of date."""
    states = [
        (weakref.ref(t.untyped_storage()), t.data_ptr(), _version(t), t.shape, t.stride(), t.dtype) for t in tensors
    ]
    return _refreshes, *states


def _version(tensor: Tensor) -> int:
    return 0 if tensor.is_inference() else tensor._version
