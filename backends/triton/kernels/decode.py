"""Decodes stored numbers to floats, exactly, in registers. A new element is a branch here."""

import triton
import triton.language as tl


@triton.jit
def decode(tile: tl.tensor, KIND: tl.constexpr, dtype: tl.constexpr) -> tl.tensor:
    """Returns a tile of weights or scales as `dtype`. One of nibbles becomes twice as wide."""
    if KIND == "int4" or KIND == "e2m1":
        return _from_nibbles(tile, KIND, tl.bfloat16 if dtype == tl.bfloat16 else tl.float16).to(dtype)
    elif KIND == "e8m0":  # The smallest is a subnormal.
        return tl.maximum(tile.to(tl.int32) << 23, 1 << 22).to(tl.float32, bitcast=True).to(dtype)
    elif KIND == "e4m3" and tile.dtype == tl.uint8:  # This GPU lacks the type.
        bits = tile.to(tl.uint16)
        # Moved into fp16's fields, an e4m3 number reads 256 times too small, subnormals included.
        half = (((bits & 0x80) << 8) | ((bits & 0x7F) << 7)).to(tl.uint16).to(tl.float16, bitcast=True)
        return tl.where((bits & 0x7F) == 0x7F, float("nan"), half * 256).to(dtype)
    else:
        return tile.to(dtype)


@triton.jit
def _from_nibbles(tile: tl.tensor, KIND: tl.constexpr, half: tl.constexpr) -> tl.tensor:
    """Moves a byte's nibbles to the two halves of a word, where they become 16-bit floats together."""
    pairs = (tile.to(tl.uint32) * 0x1001) & 0x000F000F
    if KIND == "int4":  # They become the last bits of 128 or 1024, whose step is 1.
        values = _split(pairs | (0x43004300 if half == tl.bfloat16 else 0x64006400), half)
        return values - tl.full([], 136 if half == tl.bfloat16 else 1032, half)
    elif half == tl.bfloat16:  # In the float's own fields, they read too small by the difference of the biases.
        return _split((pairs * 0x1040) & 0x81C081C0, half) * tl.full([], 2.0**126, half)
    else:
        return _split(((pairs << 9) | (pairs << 12)) & 0x8E008E00, half) * tl.full([], 2.0**14, half)


@triton.jit
def _split(words: tl.tensor, half: tl.constexpr) -> tl.tensor:
    both = tl.join(words.to(tl.uint16), (words >> 16).to(tl.uint16))
    return both.reshape(words.shape[0], 2 * words.shape[1]).to(half, bitcast=True)
