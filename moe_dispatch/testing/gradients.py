"""Holds a backend's gradients against float64 autograd on a plain layer, which shares no product with the reference."""

from collections.abc import Collection
from dataclasses import replace

import torch
from torch import Tensor

from ..base.activations import Activation
from ..layer.lora import LoRA
from ..ops.with_torch import local_experts
from ..quant.formats import Format
from ..runtime.selection import Decision, Preference
from .cases import Case
from .oracle import FP32_ROUNDOFF

SIGMAS = 3  # A score's gradient is one number, whose error does not average out as a row's does.


def trainable(case: Case, names: Collection[str] | None = None) -> tuple[Case, dict[str, Tensor]]:
    """Returns the case on new leaves of the same memory, and those of them that require grad: by default all floats."""
    leaves = {}

    def leaf(name: str, tensor: Tensor) -> Tensor:
        is_float = name in ("w13", "gate", "up", "w2") and not case.weights.format
        can_learn = is_float or name in ("hidden", "scores", "bias13", "bias2", "a13", "b13", "a2", "b2")
        if can_learn and (names is None or name in names):
            leaves[name] = tensor = tensor.detach().requires_grad_()
        return tensor

    options = dict(case.options)
    if lora := options.get("lora"):
        pairs = zip(lora, ("13", "2"), strict=True)
        options["lora"] = [one and LoRA(leaf(f"a{n}", one.a), leaf(f"b{n}", one.b), one.scale) for one, n in pairs]
    hidden, scores, weights = leaf("hidden", case.hidden), leaf("scores", case.scores), case.weights.map_tensors(leaf)
    return case.but(hidden=hidden, scores=scores, weights=weights, options=options), leaves


def both_passes(
    case: Case, backend: Preference, d_out: Tensor, names: Collection[str] | None = None
) -> tuple[Tensor, dict[str, Tensor]]:
    """Returns the result, and the gradients of these names, or all."""
    case, leaves = trainable(case, names)
    out = case.run(backend)
    return out.detach(), dict(zip(leaves, torch.autograd.grad(out, list(leaves.values()), d_out), strict=True))


def gradients(
    case: Case, backend: Preference, d_out: Tensor, names: Collection[str] | None = None
) -> dict[str, Tensor]:
    return both_passes(case, backend, d_out, names)[1]


def expected_gradients(case: Case, decision: Decision, d_out: Tensor) -> dict[str, tuple[Tensor, Tensor]]:
    """Returns each gradient in float64 on the CPU, and a bound on the `distances` from it."""
    problem, case, d_out = decision.problem, case.to("cpu"), d_out.cpu()
    exact, info = plain_gradients(case, d_out), torch.finfo(problem.dtype)
    # At most nine roundings to hidden's dtype lie on any path, and add up as a random walk. So do the fp32 sums.
    roundings = 9 + 3 * len(_updates(case))  # A LoRA adds those of its two factors, and of the rows between them.
    steps = problem.hidden**0.5 + problem.intermediate**0.5 + (problem.tokens * problem.k) ** 0.5
    relative = roundings**0.5 * info.eps / 2 + 4 * steps * FP32_ROUNDOFF
    doubts = []
    if problem.activation_format:  # A backend may take each activation as rounded, or as it was.
        doubts.append((plain_gradients(case, d_out, rounding=problem.activation_format), exact))
    if problem.activation and problem.activation.limit:  # Rounded, a value near a clamp may lie on either side.
        # A backend may also round each weight times its scale, which moves such values further.
        rounded = [case.but(weights=case.packed().weights.dequantize(problem.dtype), quant=None)] * bool(problem.format)
        for each in (case, *rounded):
            above, below = (plain_gradients(each, d_out, nudge=side * relative / 3) for side in (1, -1))
            doubts += [(above, below)] if each is case else [(above, exact), (below, exact)]

    sizes = {name: _size(name, terms) for name, terms in exact.items()}
    # A factor's gradient is the matrix's times the other factor. At a low rank, those few sums may all but cancel.
    for n, one in _updates(case).items():
        squares, a, b = exact[f"w{n}"].square(), one.a.detach().double().square(), one.b.detach().double().square()
        for name, products in ((f"a{n}", b.mT @ squares), (f"b{n}", squares @ a.mT)):
            sizes[name] = sizes[name].maximum(abs(one.scale) * products.sum((1, 2)).sqrt())

    expected = {}
    for name, terms in exact.items():
        size = sizes[name]
        underflow = info.tiny * info.eps * (terms.numel() / size.numel()) ** 0.5 * (size > 0)
        doubt = sum(_size(name, one[name] - other[name]).square() for one, other in doubts) ** 0.5 * 1.5
        total = terms.sum(1) if name == "hidden" else terms.sum(2) if name == "scores" else terms
        expected[name] = total, relative * size + doubt + underflow
    return expected


def distances(name: str, error: Tensor) -> Tensor:
    """Returns the norm of each score's error, each token's, or each expert's."""
    return error.abs() if name == "scores" else error.flatten(1).norm(dim=1)


def _size(name: str, terms: Tensor) -> Tensor:
    """Returns what errors are a share of, for each of the `distances`. Terms that cancel each keep their own error."""
    norms: Tensor = terms.norm(dim=-1)
    return SIGMAS * norms if name == "scores" else norms.sum(1) if name == "hidden" else distances(name, terms)


def _updates(case: Case) -> dict[str, LoRA]:
    return {n: one for n, one in zip(("13", "2"), case.options.get("lora") or (None, None), strict=True) if one}


@torch.enable_grad()
def plain_gradients(case: Case, d_out: Tensor, rounding: Format | None = None, nudge: float = 0.0) -> dict[str, Tensor]:
    """Returns the gradients, with a term for each slot of `hidden` and for each column that a score multiplies.

    nudge: moves the activation's limit by this share.
    """
    options, given = case.options, case.weights
    packed = case.packed().weights
    floats = packed.with_matrices(
        [m if isinstance(m, Tensor) else m.dequantize(torch.float32) for m in packed.matrices()]
    )
    *w13, w2 = (matrices.double() for matrices in floats.matrices() if isinstance(matrices, Tensor))
    (tokens, k), (held, width, _) = case.ids.shape, w2.shape
    expert_map = given.expert_map if options.get("expert_map") is None else options["expert_map"]
    on_input = given.weight_on_input if options.get("weight_on_input") is None else options["weight_on_input"]
    experts = local_experts(case.ids, held - given.shared, given.shared, expert_map)

    tensors = {"hidden": case.hidden[:, None].expand(-1, k + given.shared, -1)}
    tensors |= {"scores": case.scores[..., None].expand(-1, -1, width), "w2": w2}
    tensors["w13"] = torch.stack(w13, 2 if given.interleaved else 1).flatten(1, 2)
    tensors |= {name: bias for name in ("bias13", "bias2") if (bias := getattr(given, name)) is not None}
    updates = _updates(case)
    tensors |= {f"{factor}{n}": getattr(one, factor) for n, one in updates.items() for factor in "ab"}
    leaves = {name: tensor.detach().double().requires_grad_() for name, tensor in tensors.items()}
    if nudge and isinstance(floats.activation, Activation) and floats.activation.limit:
        floats.activation = replace(floats.activation, limit=floats.activation.limit * (1 + nudge))

    def rounded(x: Tensor) -> Tensor:
        return x if rounding is None else x + (rounding.round(x.detach().float()) - x).detach()

    def linear(x: Tensor, n: str, expert: int) -> Tensor:
        matrix = leaves[f"w{n}"][expert]
        if n in updates:
            matrix = matrix + updates[n].scale * leaves[f"b{n}"][expert] @ leaves[f"a{n}"][expert]
        return x @ matrix.T + (leaves[f"bias{n}"][expert] if f"bias{n}" in leaves else 0)

    d_rows = d_out.double().view(tokens, -1, width).expand_as(leaves["hidden"])
    for expert in experts[experts >= 0].unique().tolist():
        token, slot = (experts == expert).nonzero(as_tuple=True)
        is_routed = expert < held - given.shared
        score = leaves["scores"][token, slot] if is_routed else 1.0
        first = linear(rounded(leaves["hidden"][token, slot]) * (score if on_input else 1.0), "13", expert)
        gate, up = (first[:, rows] for rows in given.halves()) if given.is_gated() else (None, first)
        rows = linear(rounded(floats.activate(gate, up).double()), "2", expert) * (1.0 if on_input else score)
        rows.backward(d_rows[token, slot] * (options.get("routed_scaling_factor", 1.0) if is_routed else 1.0))
    found = {name: torch.zeros_like(leaf) if leaf.grad is None else leaf.grad for name, leaf in leaves.items()}
    if given.is_gated():
        found["gate"], found["up"] = (found["w13"][:, rows] for rows in given.halves())
    return found
