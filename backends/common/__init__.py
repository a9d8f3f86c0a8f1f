"""The steps around a grouped GEMM, which the backends share and `moe_dispatch.ops` offers to plugins."""
