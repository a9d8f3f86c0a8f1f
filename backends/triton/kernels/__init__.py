"""Device code, by the conventions of `common.kernels`."""

from . import gemv, grouped, route

for _kernel in (grouped.grouped_gate_up, grouped.grouped_down, gemv.gemv_gate_up, gemv.gemv_down, route.route):
    hash(_kernel)
