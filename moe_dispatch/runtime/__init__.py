"""The way of a call: check, describe, select, prepare and launch."""
