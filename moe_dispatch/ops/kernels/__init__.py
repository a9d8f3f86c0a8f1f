"""Holds the kernels of the shared steps. Names in capitals are known at compile time.

Triton 3.6 limits what a tuple argument may do: one that holds None can't itself be compared with None,
and it can't hold a tensor descriptor.
"""

from . import combine, convert, permute, quantize, sort

# Triton's hash of a kernel depends on which kernels it has hashed before. A fixed order lets every process find
# what another has compiled.
hash((sort.sort_and_quantize, sort.problem_sizes, quantize.quantize_rows, quantize.quantize_activated))
hash((permute.permute_rows, permute.transpose_scales, combine.combine, convert.list_experts, convert.convert))
