"""Holds the backend's kernels, which follow the conventions of `moe_dispatch.ops.kernels`."""

from . import backward, gemv, grouped, route

hash((grouped.grouped_gate_up, grouped.grouped_down, gemv.gemv_gate_up, gemv.gemv_down, route.route))
hash((backward.grouped_back_down, backward.grouped_back, backward.grouped_outer))
