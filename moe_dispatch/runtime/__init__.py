"""Takes a call through its steps: check, describe, select, prepare and launch."""
