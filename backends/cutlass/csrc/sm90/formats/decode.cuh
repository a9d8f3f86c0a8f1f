// Weights as 16-bit floats, in registers. A decoder turns each of four words into kPairsPerWord pairs of kMultiplied,
// which are kGain times too small.
#pragma once

#include "numbers.cuh"

namespace moe {

using Pair = __nv_bfloat162;

CUTE_DEVICE Pair both(float value) { return __float2bfloat162_rn(value); }

template <Dtype type>
struct PlainDecoder {
  static constexpr Dtype kType = type, kMultiplied = type;
  static constexpr int kPairsPerWord = 1;
  static constexpr int kRowsPerScale = 0;  // none
  static constexpr bool kFp32Scales = false;
  static constexpr float kGain = 1.f;

  CUTE_DEVICE uint32_t operator()(const uint32_t (&words)[4], int word, int) const { return words[word]; }

  // Gives a quad's pairs of inputs the order and type of the decoded weights. Returns what must multiply their sums.
  template <int kCount>
  static CUTE_DEVICE float adapt(uint32_t (&)[kCount]) {
    return 1.f;
  }
};

// A block's scale is left to multiply the sums. Unless all scales are fp32, their type is looked up at run time.
template <Dtype kType, bool fp32_scales>
struct E4m3Decoder : PlainDecoder<kType> {
  static constexpr int kPairsPerWord = 2, kRowsPerScale = kGroupSize;
  static constexpr Dtype kMultiplied = Dtype::fp16;
  static constexpr bool kFp32Scales = fp32_scales;

  CUTE_DEVICE uint32_t operator()(const uint32_t (&words)[4], int word, int pair) const {
    return as<uint32_t>(__nv_cvt_fp8x2_to_halfraw2(words[word] >> 16 * pair, __NV_E4M3));
  }

  // Only fp16 is one instruction away from e4m3. With its largest value moved to 2^14, a quad's bf16 is exact in it
  // down to 2^-31 of that.
  template <int kCount>
  static CUTE_DEVICE float adapt(uint32_t (&pairs)[kCount]) {
    if (kType == Dtype::fp16) return 1.f;
    Pair largest = both(0x1p-100f);
    CUTE_UNROLL
    for (uint32_t pair : pairs) largest = __hmax2(largest, __habs2(as<Pair>(pair)));
    for (int distance : {1, 2}) largest = __hmax2(largest, __shfl_xor_sync(kWholeWarp, largest, distance));
    const uint32_t unit = (as<uint32_t>(fmaxf(__low2float(largest), __high2float(largest))) & 0x7F800000) - (14 << 23);
    const Pair inverse = both(as<float>((254 << 23) - unit));
    CUTE_UNROLL
    for (uint32_t& pair : pairs) {
      const float2 moved = unpack(Dtype::bf16, as<uint32_t>(as<Pair>(pair) * inverse));
      pair = pack(Dtype::fp16, moved.x, moved.y);
    }
    return as<float>(unit);
  }
};

// Made from the stored scale of 32 weights, which come out times it. Pair p of a word is nibbles p and p + 4.
//
// Masked into a bf16's low bits, a nibble reads as a tiny number, subnormals included. One multiplication both lifts
// and scales it, and rounds once. It leaves the weights kGain times too small, so that scales up to 2^23 don't
// overflow.
struct NibbleDecoder : PlainDecoder<Dtype::bf16> {
  static constexpr int kPairsPerWord = 4, kRowsPerScale = 1;

  template <int kCount>
  static CUTE_DEVICE float adapt(uint32_t (&pairs)[kCount]) {
    CUTE_UNROLL
    for (int first = 0; first < kCount; first += 4) {
      const uint32_t stored[] = {pairs[first], pairs[first + 1], pairs[first + 2], pairs[first + 3]};
      CUTE_UNROLL
      for (int p = 0; p < 4; ++p)
        pairs[first + p] = __byte_perm(stored[p / 2], stored[p / 2 + 2], p % 2 ? 0x7632 : 0x5410);
    }
    return 1.f;
  }
};

struct Int4Decoder : NibbleDecoder {
  using Stored = uint16_t;  // a bf16
  static constexpr float kGain = 0x1p29f;

  // Bits 0 to 3 count in steps of 2^-133, and bits 4 to 7 in steps of 2^-129. A nibble is its value plus 8.
  CUTE_DEVICE explicit Int4Decoder(Stored stored) {
    const Pair scale = as<Pair>(__byte_perm(stored, 0, 0x1010));
    low_ = scale * both(0x1p104f), high_ = scale * both(0x1p100f), offset_ = scale * both(-8 / kGain);
  }

  CUTE_DEVICE uint32_t operator()(const uint32_t (&words)[4], int word, int pair) const {
    const uint32_t nibbles = (words[word] >> pair / 2 * 8) & (pair % 2 ? 0x00F000F0 : 0x000F000F);
    return as<uint32_t>(__hfma2(as<Pair>(nibbles), pair % 2 ? high_ : low_, offset_));
  }

 private:
  Pair low_, high_, offset_;
};

// An e2m1's sign goes to bit 15, and its other bits to 6 to 8, where they read 2^126 times too small.
CUTE_DEVICE Pair spread_e2m1(uint32_t word, int pair) {
  const uint32_t bytes = word >> pair / 2 * 8;
  return as<Pair>((pair % 2 ? (bytes & 0x00F000F0) * 0x104 : (bytes & 0x000F000F) * 0x1040) & 0x81C081C0);
}

struct Nvfp4Decoder : NibbleDecoder {
  using Stored = uint16_t;  // two e4m3, for 16 weights each
  static constexpr float kGain = 0x1p26f;

  CUTE_DEVICE explicit Nvfp4Decoder(Stored stored) {
    const float2 scales = __half22float2(__nv_cvt_fp8x2_to_halfraw2(stored, __NV_E4M3));
    scales_ = __float22bfloat162_rn(scales) * both(0x1p100f);
  }

  CUTE_DEVICE uint32_t operator()(const uint32_t (&words)[4], int word, int pair) const {
    const Pair scale = word < 2 ? __low2bfloat162(scales_) : __high2bfloat162(scales_);
    return as<uint32_t>(spread_e2m1(words[word], pair) * scale);
  }

 private:
  Pair scales_;
};

struct Mxfp4Decoder : NibbleDecoder {
  using Stored = uint8_t;  // an e8m0, which is a bf16's exponent
  static constexpr float kGain = 0x1p26f;

  CUTE_DEVICE explicit Mxfp4Decoder(Stored stored) { scale_ = as<Pair>(stored * 0x00800080u) * both(0x1p100f); }

  CUTE_DEVICE uint32_t operator()(const uint32_t (&words)[4], int word, int pair) const {
    return as<uint32_t>(spread_e2m1(words[word], pair) * scale_);
  }

 private:
  Pair scale_;
};

// Returns where an input's scale lies in its row.
CUTE_DEVICE unsigned scale_byte(const Projection& of, int input) {
  return (input >> of.scale_shift) * of.scales.column_bytes;
}

CUTE_DEVICE float global_scale_of(const Projection& of, int expert) {
  return of.global_scales.data ? load_float(Dtype::fp32, row_of(of.global_scales, expert)) : 1.f;
}

}  // namespace moe
