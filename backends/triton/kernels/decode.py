"""Decodes stored numbers to floats, exactly, in registers. A new element is a branch here."""

import triton
import triton.language as tl

from .operands import by_runs

# Takes four bytes, and gives a word for each, with a nibble in either half. A selector of 8 copies a sign, here 0.
SPREAD = tl.constexpr("""{ .reg .b32 low, high;
    and.b32 low, $4, 0x0F0F0F0F; shr.b32 high, $4, 4; and.b32 high, high, 0x0F0F0F0F;
    prmt.b32 $0, low, high, 0x8480; prmt.b32 $1, low, high, 0x8581;
    prmt.b32 $2, low, high, 0x8682; prmt.b32 $3, low, high, 0x8783; }""")


@triton.jit
def decode(tile: tl.tensor, KIND: tl.constexpr, dtype: tl.constexpr, beside: tl.tensor = 0.0) -> tl.tensor:
    """Returns a tile of weights or scales as `dtype`. One of nibbles becomes twice as wide.

    `beside` holds int4's zero points, or e4m7's exponents.
    """
    half: tl.constexpr = tl.bfloat16 if dtype == tl.bfloat16 else tl.float16
    if KIND == "e4m7":
        shift: tl.constexpr = half.fp_mantissa_width - 7
        signed = (tile.to(tl.int8, bitcast=True).to(tl.int16) << shift).to(tl.uint16, bitcast=True)
        exponents = nibble_bits(beside, "int4", half).to(tl.uint16, bitcast=True)
        bits = signed & (0x8000 | 0x7F << shift) | exponents << half.fp_mantissa_width
        return (bits.to(half, bitcast=True) * tl.full([], 2.0 ** (half.exponent_bias - 7), half)).to(dtype)
    elif KIND == "int4" or KIND == "e2m1":
        values = nibble_bits(tile, KIND, half) * tl.full([], 2.0**126 if half == tl.bfloat16 else 2.0**14, half)
        if KIND == "int4":  # It counts in steps of the last bit.
            values = values * (1 << half.fp_mantissa_width) - by_runs(values, tl.cast(beside, half) + 8)
        return values.to(dtype)
    elif KIND == "e8m0":  # The smallest is a subnormal.
        return tl.maximum(tile.to(tl.int32) << 23, 1 << 22).to(tl.float32, bitcast=True).to(dtype)
    elif KIND == "e4m3" and tile.dtype == tl.uint8:  # This GPU lacks the type.
        bits = tile.to(tl.uint16)
        # Moved into fp16's fields, an e4m3 number reads 256 times too small, subnormals included.
        small = (((bits & 0x80) << 8) | ((bits & 0x7F) << 7)).to(tl.uint16).to(tl.float16, bitcast=True)
        return tl.where((bits & 0x7F) == 0x7F, float("nan"), small * 256).to(dtype)
    elif tile.dtype.is_fp8() and dtype == tl.bfloat16:
        # Triton 3.6 keeps the direct cast that it chose for a process's first card, which an older card may lack.
        return tile.to(tl.float16).to(dtype)
    else:
        return tile.to(dtype)


@triton.jit
def nibble_bits(tile: tl.tensor, KIND: tl.constexpr, half: tl.constexpr) -> tl.tensor:
    """Moves nibbles into the fields of 16-bit floats, where they read too small: an int4 is a subnormal."""
    pairs = tl.inline_asm_elementwise(SPREAD, "=r,=r,=r,=r,r", [tile], tl.uint32, is_pure=True, pack=4)
    if KIND == "e2m1":
        pairs = (pairs * 0x1040) & 0x81C081C0 if half == tl.bfloat16 else (pairs << 9 | pairs << 12) & 0x8E008E00
    # Given a shift instead, LLVM may pair the halves the other way round, and spend two instructions to swap them.
    low, high = tl.inline_asm_elementwise("mov.b32 {$0, $1}, $2;", "=h,=h,r", [pairs], (tl.uint16, tl.uint16), True, 1)
    return tl.join(low, high).reshape(tile.shape[0], 2 * tile.shape[1]).to(half, bitcast=True)
