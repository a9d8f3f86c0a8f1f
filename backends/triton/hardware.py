"""What differs between the architectures."""

from moe_dispatch.backend import Target

# The most that one block may use, in bytes.
SHARED_MEMORY = {
    "sm80": 166_912,
    "sm86": 101_376,
    "sm87": 166_912,
    "sm89": 101_376,
    "sm90": 232_448,
    "sm100": 232_448,
    "sm103": 232_448,
    "sm107": 232_448,
    "sm110": 232_448,
    "sm120": 101_376,
    "sm121": 101_376,
}


def has_fp8(target: Target) -> bool:
    return (target.capability or 0) >= 89


def has_tma(target: Target) -> bool:
    return (target.capability or 0) >= 90
