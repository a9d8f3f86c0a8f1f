"""Says what differs between the architectures."""

from moe_dispatch.backend import Target

# The most that one block may use, in bytes.
SHARED_MEMORY = {"sm80": 166_912, "sm86": 101_376, "sm87": 166_912, "sm89": 101_376}
SHARED_MEMORY |= dict.fromkeys(("sm90", "sm100", "sm103", "sm107", "sm110"), 232_448)
SHARED_MEMORY |= dict.fromkeys(("sm120", "sm121"), 101_376)


def has_fp8(target: Target) -> bool:
    return (target.capability or 0) >= 89


def has_tma(target: Target) -> bool:
    return (target.capability or 0) >= 90


def has_only_mma_sync(target: Target) -> bool:
    """Tells whether the tensor cores take both operands from registers, which leaves fewer for the sums."""
    return not 90 <= (target.capability or 0) < 120
