"""What is worked out once for an `ExpertWeights`, and holds until its tensors or attributes change."""

import functools
import operator
from collections.abc import Hashable
from typing import TYPE_CHECKING, Any, NamedTuple

from torch import Tensor

from ..backend.derived import fingerprint
from ..base.activations import Activation
from ..layer.checks import check_weights
from ..quant.tensor import Matrices, QuantizedTensor

if TYPE_CHECKING:
    from ..api.weights import ExpertWeights


class Memo(NamedTuple):
    attributes: tuple[Any, ...]
    tensors: list[Tensor]
    fingerprint: Hashable
    facts: dict[Hashable, Any]  # they hold no tensors, so all weights in this state share them
    prepared: dict[Hashable, Any]  # by backend and format


_attributes = operator.attrgetter(
    "w13", "w2", "bias13", "bias2", "input_scales", "activation", "interleaved", "shared", "_quant"
)


def memo_of(weights: "ExpertWeights") -> Memo:
    """Checks the weights if they have changed."""
    memo, attributes = weights._memo, _attributes(weights)
    if memo and all(map(operator.is_, attributes, memo.attributes)) and fingerprint(memo.tensors) == memo.fingerprint:
        return memo
    tensors, activation = weights.tensors(), weights.activation
    facts = _facts(
        state := fingerprint(tensors),
        *map(_kind, weights.matrices()),
        (weights.bias13 is None, weights.bias2 is None, weights.interleaved, weights.shared, weights._quant),
        activation if isinstance(activation, Activation) else callable(activation),  # a callable may hold a model
    )
    if not facts:
        check_weights(weights)
    memo = weights._memo = Memo(attributes, tensors, state, facts, {})
    return memo


def _kind(m: Matrices) -> Hashable:
    return (m.format, m.dtype, m.layout, m.zero_points is None) if isinstance(m, QuantizedTensor) else None


@functools.lru_cache(maxsize=1024)
def _facts(*state: Hashable) -> dict[Hashable, Any]:
    """transformers and torch.compile pair the same tensors anew for every call."""
    return {}
