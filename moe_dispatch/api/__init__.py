"""Holds what users call. `moe_dispatch` exports it."""
