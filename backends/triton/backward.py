"""Starts the launches that make up one backward pass."""

from dataclasses import replace

import torch
from torch import Tensor
from torch.nn import functional

from moe_dispatch.backend import Backward
from moe_dispatch.ops import steps
from moe_dispatch.ops.kernels.rows import Rows
from moe_dispatch.ops.launch import Launch, pointers, start_all
from moe_dispatch.ops.sizes import cdiv

from . import hardware, plan, products
from .kernels import backward
from .kernels.operands import LowRank
from .kernels.schedule import Indexed
from .layer import TritonLayer
from .products import Products, indexed, low_rank, plain


class BackwardPass:
    """Works from the result back to `hidden`. It allocates each tensor late, and lets it go early."""

    def __init__(self, layer: TritonLayer, asked: Backward) -> None:
        call = self.call = asked.call
        self.layer, self.asked, self.wanted = layer, asked, asked.wanted
        self.problem = replace(call.problem, activation_format=None)
        self.slots = steps.slots_of(call)
        self.routing = steps.new_routing(self.slots, inverse=call.weight_on_input)
        self.products = Products(self.problem, self.routing)
        self.row_sets = layer.halves if layer.weights.interleaved else (slice(None),)  # of w13, as d_kept has them
        self.found: dict[str, Tensor] = {}

        tensors = pointers(call.hidden, call.topk_weights, call.topk_ids, call.expert_map, call.out, asked.kept)
        specs = (*layer.specs, *(part.spec for part in layer.w13_parts), plan.gemm_plan(self.problem))
        self._signature = (specs, self.problem, self.wanted, tensors, layer.training_signature(call))
        self._started = 0

    def run(self) -> dict[str, Tensor]:
        call, wanted, per_token = self.call, self.wanted, self.slots.per_token
        self._start(steps.sort_and_quantize(self.slots, self.routing, call.hidden, Rows(call.hidden, None)))
        d_out = indexed(call.out.view(-1, self.problem.hidden), per_token if call.combine else 1)
        if "bias2" in wanted:
            weights = torch.ones_like(call.topk_weights) if call.weight_on_input else call.topk_weights
            weights = functional.pad(weights.float() * call.routed_scaling_factor, (0, self.problem.shared), value=1.0)
            column = indexed(weights.view(-1, 1).to(self.problem.dtype), 1)
            self.found["bias2"] = self._outer(d_out, column, dtype=torch.float32)[..., 0]
        if wanted - {"bias2"} and (d_kept := self._back_through_down(d_out)) is not None:
            self._back_through_gate_and_up(d_kept)
        return self.found

    def _back_through_down(self, d_out: Indexed) -> Tensor | None:
        """Returns the gradient of what the activation took, in the sorted order, if anything needs it."""
        call, problem, wanted, down = self.call, self.problem, self.wanted, self.layer.down
        _, _, a, b = call.lora
        to_output = set() if call.weight_on_input else wanted & {"topk_weights"}
        update = None if a is None or b is None else low_rank(self._times(d_out, b), a.mT)
        config, programs, tile = self.products.plan("down", down, update)
        columns = cdiv(problem.intermediate, config.k)

        d_kept = (
            self._new_rows(self.layer.weights.w13_rows()) if wanted - {"w2", "bias2", "a2", "b2", *to_output} else None
        )
        weighted = self._new_rows(problem.intermediate) if wanted & {"w2", "a2", "b2"} else None
        terms = self._new_rows(columns, torch.float32).zero_() if to_output else None  # Skipped slots stay zero.
        operand = down.operand(hardware.has_fp8(problem.target))
        weights = (operand, down.descriptor(config.n, config.k) if config.tma else None, update)
        others = (self.slots, self.routing, self.layer.form, tile)
        arguments = (d_out, *weights, backward.Activated(self._take_kept(), d_kept, weighted, terms), *others)
        self._start(products.launch(backward.grouped_back_down, programs, arguments, config))
        del arguments

        if terms is not None:
            sums = terms.sum(1)
            if (bias := self.layer.weights.bias2) is not None:
                of_bias = torch.zeros_like(sums)[:, None]
                self._start(self.products.back(d_out, [plain(bias[..., None])], indexed(of_bias, 1)))
                sums += of_bias[:, 0]
            sums = sums.view(problem.tokens, -1)[:, : problem.k]
            factor = call.routed_scaling_factor
            self.found["topk_weights"] = sums if factor == 1 else sums * factor
        if weighted is not None:
            if "w2" in wanted:
                self.found["w2"] = self._outer(d_out, indexed(weighted), down.spec.is_transposed)
            if "a2" in wanted and update:
                self.found["a2"] = self._outer(indexed(update.rows), indexed(weighted))
            if "b2" in wanted and a is not None:
                self.found["b2"] = self._outer(d_out, indexed(self._times(indexed(weighted), a.mT)))
        return d_kept

    def _take_kept(self) -> Tensor:
        kept, self.asked.kept = self.asked.kept, None
        if kept is None:
            call = replace(
                self.call, problem=self.problem, kept=(kept := self._new_rows(self.layer.weights.w13_rows()))
            )
            for launch in self.layer.recompute(call, self.routing):
                self._start(launch)
        return kept

    def _back_through_gate_and_up(self, d_kept: Tensor) -> None:
        call, wanted, per_token = self.call, self.wanted, self.slots.per_token
        a, b, _, _ = call.lora
        update = None
        if a is not None and b is not None:
            update = low_rank(self._times(indexed(d_kept), *(b[:, rows] for rows in self.row_sets)), a.mT)
        if "hidden" in wanted or ("topk_weights" in wanted and call.weight_on_input):
            self._back_to_hidden(d_kept, update)

        inputs = indexed(call.hidden, per_token)
        if call.weight_on_input and wanted & {"w13", "a13", "b13"}:
            weights = functional.pad(call.topk_weights.float(), (0, self.problem.shared), value=1.0)
            inputs = indexed((call.hidden[:, None] * weights[..., None]).to(d_kept.dtype).flatten(0, 1), 1)
        if "a13" in wanted and update:
            self.found["a13"] = self._outer(indexed(update.rows), inputs)
        if "b13" in wanted and a is not None:
            self.found["b13"] = self._outer_of_w13(d_kept, indexed(self._times(inputs, a.mT)))
        if "bias13" in wanted:
            ones = indexed(self._new_rows(1).fill_(1))
            self.found["bias13"] = self._outer_of_w13(d_kept, ones, dtype=torch.float32)[..., 0]
        if "w13" in wanted:
            self.found["w13"] = self._outer_of_w13(d_kept, inputs, self.layer.up.spec.is_transposed)

    def _back_to_hidden(self, d_kept: Tensor, update: LowRank | None) -> None:
        call, problem, rows = self.call, self.problem, self._new_rows(self.problem.hidden)
        self._start(self.products.back(indexed(d_kept), self.layer.w13_parts, indexed(rows, 1), update))
        if "hidden" in self.wanted:
            # The weights that `finalize` leaves out are those that the forward pass had on this side.
            slots = steps.slots_of(replace(call, routed_scaling_factor=1.0, weight_on_input=not call.weight_on_input))
            self.found["hidden"] = torch.empty_like(call.hidden)
            self._start(steps.finalize(rows, self.found["hidden"], slots, None, True))
        if "topk_weights" in self.wanted and self.routing.row_of_slot is not None:
            sums = (rows.view(problem.tokens, -1, problem.hidden) * call.hidden.float()[:, None]).sum(2)
            self.found["topk_weights"] = sums.where(self.routing.row_of_slot.view_as(sums) >= 0, 0.0)[:, : problem.k]

    def _times(self, x: Indexed, *factors: Tensor) -> Tensor:
        """Returns the sorted rows of x times these [experts, rows, rank], which lie one below the other."""
        out = self._new_rows(factors[0].shape[2])
        self._start(self.products.back(x, list(map(plain, factors)), indexed(out)))
        return out

    def _outer(
        self, left: Indexed, right: Indexed, transposed: bool = False, dtype: torch.dtype | None = None
    ) -> Tensor:
        out = self._new_matrices(left.WIDTH.value, right.WIDTH.value, transposed, dtype)
        self._start(self.products.outer(left, right, out))
        return out

    def _outer_of_w13(
        self, d_kept: Tensor, right: Indexed, transposed: bool = False, dtype: torch.dtype | None = None
    ) -> Tensor:
        """Returns a gradient whose rows are in w13's order, which `d_kept`'s columns need not be."""
        row_sets = self.row_sets
        out = self._new_matrices(d_kept.shape[1], right.WIDTH.value, transposed, dtype)
        for columns, rows in zip(d_kept.chunk(len(row_sets), 1), row_sets, strict=True):
            self._start(self.products.outer(indexed(columns), right, out[:, rows]))
        return out

    def _new_rows(self, width: int, dtype: torch.dtype | None = None) -> Tensor:
        return self.call.hidden.new_empty(len(self.routing.slot_of_row), width, dtype=dtype)

    def _new_matrices(
        self, rows: int, columns: int, transposed: bool = False, dtype: torch.dtype | None = None
    ) -> Tensor:
        """Lays a gradient out as its weight is, or autograd would copy it."""
        new, experts = self.call.hidden.new_empty, self.problem.experts + self.problem.shared
        return new(experts, columns, rows, dtype=dtype).mT if transposed else new(experts, rows, columns, dtype=dtype)

    def _start(self, launch: Launch) -> None:
        self._started += 1
        start_all([launch], self.problem.target, (self._signature, self._started))
