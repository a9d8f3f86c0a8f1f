"""Device code, by the conventions of `common.kernels`."""

from . import grouped, route, vector

for _kernel in (grouped.grouped_up, grouped.grouped_down, vector.vector_up, vector.vector_down, route.route):
    hash(_kernel)
