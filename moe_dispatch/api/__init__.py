"""What users call. `moe_dispatch` exports it."""
