// Weights as 16-bit floats, in registers. From 16 bytes of a weight row, a decoder gives the n'th pair of values, in
// the type kMultiplied and kGain times too small.
#pragma once

#include <type_traits>

#include "numbers.cuh"

namespace moe {

using Pair = std::conditional_t<kIsFp16, __half2, __nv_bfloat162>;
using Chunk = uint32_t[4];

constexpr int kChunkValues = 128 / kWeightBits, kChunkPairs = kChunkValues / 2;

CUTE_DEVICE Pair both(float value) { return as<Pair>(pack(value, value)); }

// Where the scale and the zero point of a thread's run of weights lie in shared memory.
struct Group {
  const uint8_t* aligned;
  unsigned scale_at, zero_point_at;
  Dtype scale_type;
  bool has_zero_point;

  template <class Stored>
  CUTE_DEVICE Stored scale() const {
    return *reinterpret_cast<const Stored*>(aligned + scale_at);
  }

  CUTE_DEVICE float float_scale() const { return float_in(aligned, scale_at, scale_type); }
  CUTE_DEVICE int zero_point() const { return has_zero_point ? int8_t(aligned[zero_point_at]) : 0; }
};

struct PlainDecoder {
  static constexpr Dtype kMultiplied = kType;
  static constexpr float kGain = 1.f;

  CUTE_DEVICE explicit PlainDecoder(const Group& = {}) {}

  CUTE_DEVICE uint32_t operator()(const Chunk& words, int n) const { return words[n]; }

  // Gives a quad's pairs of inputs the order and type of the decoded weights. Returns what must multiply their sums.
  template <int kCount>
  static CUTE_DEVICE float adapt(uint32_t (&)[kCount]) {
    return 1.f;
  }
};

// Gives e4m3 or int8 exactly. The scales are left to multiply the sums.
template <Dtype multiplied>
struct ByteDecoder : PlainDecoder {
  using PlainDecoder::PlainDecoder;
  static constexpr Dtype kMultiplied = multiplied;
  static constexpr float kGain = kIsInt8 && kMultiplied == Dtype::bf16 ? 64.f : 1.f;

  CUTE_DEVICE uint32_t operator()(const Chunk& words, int n) const {
    if constexpr (kIsInt8) {  // under 0x64, a byte counts from 1024 in fp16; under 0, in steps of 2^-133 in bf16
      const uint32_t top = kMultiplied == Dtype::fp16 ? 0x64 : 0;
      const uint32_t raised = __byte_perm(words[n / 2] ^ 0x80808080, top, n % 2 ? 0x4342 : 0x4140);
      if (kMultiplied == Dtype::fp16) return as<uint32_t>(as<__half2>(raised) - __float2half2_rn(1024 + 128));
      return as<uint32_t>(__hfma2(as<Pair>(raised), both(0x1p127f), both(-128 / kGain)));
    }
    const __half2 halves = __nv_cvt_fp8x2_to_halfraw2(words[n / 2] >> n % 2 * 16, __NV_E4M3);
    return kMultiplied == Dtype::fp16 ? as<uint32_t>(halves) : pack(__low2float(halves), __high2float(halves));
  }

  // With its largest value moved to 2^14, a quad's bf16 is exact in fp16 down to 2^-31 of that.
  template <int kCount>
  static CUTE_DEVICE float adapt(uint32_t (&pairs)[kCount]) {
    if (kType == kMultiplied) return 1.f;
    Pair largest = both(0x1p-100f);
    CUTE_UNROLL
    for (uint32_t pair : pairs) largest = __hmax2(largest, __habs2(as<Pair>(pair)));
    for (int distance : {1, 2}) largest = __hmax2(largest, __shfl_xor_sync(kWholeWarp, largest, distance));
    const uint32_t unit = (as<uint32_t>(fmaxf(__low2float(largest), __high2float(largest))) & 0x7F800000) - (14 << 23);
    const Pair inverse = both(as<float>((254 << 23) - unit));
    CUTE_UNROLL
    for (uint32_t& pair : pairs) {
      pair = as<uint32_t>(__float22half2_rn(unpack(kType, as<uint32_t>(as<Pair>(pair) * inverse))));
    }
    return as<float>(unit);
  }
};

// Gives e4m3 or int8 times its group's scale, rounded once.
struct ScaledByteDecoder : PlainDecoder {
  CUTE_DEVICE explicit ScaledByteDecoder(const Group& group) : scale_(group.float_scale()) {}

  CUTE_DEVICE uint32_t operator()(const Chunk& words, int n) const {
    const float2 values = unpack(Dtype::fp16, ByteDecoder<Dtype::fp16>()(words, n));
    return pack(values.x * scale_, values.y * scale_);
  }

 private:
  float scale_;
};

// The 4-bit decoders give a group's weights times its scale, rounded once. Pair p of a word is nibbles p and p + 4.
//
// Masked into a float's low bits, a nibble reads as a tiny number, subnormals included. Where one multiplication both
// lifts and scales it, the weights are left kGain times too small, so that scales up to 2^23 don't overflow.
struct NibbleDecoder : PlainDecoder {
  // Returns the n'th pair at bits 0 to 3 of each half if n is even, and else at bits 4 to 7, with `top` around it.
  static CUTE_DEVICE uint32_t masked(const Chunk& words, int n, uint32_t top = 0) {
    uint32_t bits = words[n / 4] >> n / 2 % 2 * 8;
    asm("lop3.b32 %0, %0, %1, %2, 0xEA;" : "+r"(bits) : "r"(n % 2 ? 0x00F000F0 : 0x000F000F), "r"(top));
    return bits;
  }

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

// A nibble is its value plus 8, and 8 times a scale is exact. So one FMA does it all.
struct SymmetricInt4Decoder : NibbleDecoder {
  static constexpr float kGain = 0x1p29f;

  // In bf16, bits 0 to 3 count in steps of 2^-133, and bits 4 to 7 in steps of 2^-129.
  CUTE_DEVICE explicit SymmetricInt4Decoder(const Group& group) {
    const Pair scale = as<Pair>(__byte_perm(group.scale<uint16_t>(), 0, 0x1010));
    low_ = scale * both(0x1p104f), high_ = scale * both(0x1p100f), offset_ = scale * both(-8 / kGain);
  }

  CUTE_DEVICE uint32_t operator()(const Chunk& words, int n) const {
    return as<uint32_t>(__hfma2(as<Pair>(masked(words, n)), n % 2 ? high_ : low_, offset_));
  }

 private:
  Pair low_, high_, offset_;
};

// One FMA gives the integer less its zero point exactly, in steps of kUnit, and then the scale multiplies it.
// A scale of another type is split into two of this one. In fp16, a small kUnit keeps the second from underflowing.
struct Int4Decoder : NibbleDecoder {
  static constexpr bool kSplitsScale = kFormat == Format::int4_any_scale;
  static constexpr float kUnit = !kIsFp16 ? 0x1p-6f : kSplitsScale ? 0x1p-4f : 1.f, kGain = kIsFp16 ? 1.f : 1 / kUnit;

  CUTE_DEVICE explicit Int4Decoder(const Group& group) {
    offsets_[0] = both((-8 - group.zero_point()) * kUnit - (kIsFp16 ? 1024 * kUnit : 0));
    offsets_[1] = kIsFp16 ? offsets_[0] + both((1024 - 64) * kUnit) : offsets_[0];
    if constexpr (kSplitsScale) {
      const float scale = group.float_scale() / (kUnit * kGain);
      scale_ = both(scale), rest_ = both(scale - __low2float(scale_));
    } else {
      scale_ = as<Pair>(__byte_perm(group.scale<uint16_t>(), 0, 0x1010));
    }
  }

  // In fp16, bits 0 to 3 count from 1024 under 0x64, and bits 4 to 7 from 64 under 0x54.
  CUTE_DEVICE uint32_t operator()(const Chunk& words, int n) const {
    const Pair raised = as<Pair>(masked(words, n, !kIsFp16 ? 0 : n % 2 ? 0x54005400 : 0x64006400));
    const Pair whole = __hfma2(raised, both(kIsFp16 ? kUnit : n % 2 ? 0x1p123f : 0x1p127f), offsets_[n % 2]);
    return as<uint32_t>(kSplitsScale ? __hfma2(whole, scale_, whole * rest_) : whole * scale_);
  }

 private:
  Pair offsets_[2], scale_, rest_;
};

struct E2m1Decoder : NibbleDecoder {
  // The sign goes to bit 15, and the other bits to where they read 2^14 times too small in fp16, or 2^126 in bf16.
  static CUTE_DEVICE Pair spread(const Chunk& words, int n) {
    if (!kIsFp16) return as<Pair>(masked(words, n) * (n % 2 ? 0x104 : 0x1040) & 0x81C081C0);
    const uint32_t at_top = words[n / 4] << (12 - n % 4 * 4);
    return as<Pair>((at_top & 0x80008000) | (at_top >> 3 & 0x0E000E00));
  }
};

// A group has two e4m3 scales, for 16 weights each.
struct Nvfp4Decoder : E2m1Decoder {
  static constexpr float kGain = kIsFp16 ? 0x1p7f : 0x1p26f;

  CUTE_DEVICE explicit Nvfp4Decoder(const Group& group) {
    const float2 scales = __half22float2(__nv_cvt_fp8x2_to_halfraw2(group.scale<uint16_t>(), __NV_E4M3));
    scales_ = as<Pair>(pack(scales.x, scales.y)) * both(kIsFp16 ? 0x1p7f : 0x1p100f);
  }

  CUTE_DEVICE uint32_t operator()(const Chunk& words, int n) const {
    return as<uint32_t>(spread(words, n) * as<Pair>(__byte_perm(as<uint32_t>(scales_), 0, n < 8 ? 0x1010 : 0x3232)));
  }

 private:
  Pair scales_;
};

// An e8m0 scale is a bf16's exponent. fp16 has no range to spare, so it lifts and scales in turn.
struct Mxfp4Decoder : E2m1Decoder {
  static constexpr float kGain = kIsFp16 ? 1.f : 0x1p26f;

  CUTE_DEVICE explicit Mxfp4Decoder(const Group& group) {
    const uint32_t bits = group.scale<uint8_t>() * 0x00800080u;
    scale_ = kIsFp16 ? both(as<float>(bits << 16)) : as<Pair>(bits) * both(0x1p100f);
  }

  CUTE_DEVICE uint32_t operator()(const Chunk& words, int n) const {
    return as<uint32_t>((kIsFp16 ? spread(words, n) * both(0x1p14f) : spread(words, n)) * scale_);
  }

 private:
  Pair scale_;
};

// Put together in a 16-bit float's fields, e4m7 reads too small by the difference of the exponents' biases.
struct E4m7Decoder : NibbleDecoder {
  static constexpr float kGain = kIsFp16 ? 0x1p8f : 1.f;

  CUTE_DEVICE explicit E4m7Decoder(const Group& group) : exponents_(group.scale<uint2>()) {}

  CUTE_DEVICE uint32_t operator()(const Chunk& words, int n) const {
    constexpr int kMantissaBits = kIsFp16 ? 10 : 7;
    const uint32_t doubled = __byte_perm(words[n / 4 * 2], words[n / 4 * 2 + 1], 0x4400 + n % 4 * 0x1111);
    const uint32_t nibbles = n < 4 ? exponents_.x : exponents_.y;
    const int shift = kMantissaBits - n % 4 * 4;
    const uint32_t exponents = (shift > 0 ? nibbles << shift : nibbles >> -shift) & 0x000F000F << kMantissaBits;
    if (kIsFp16) return (doubled & 0x80008000) | (doubled << 3 & 0x03F803F8) | exponents;
    return as<uint32_t>(as<Pair>((doubled & 0x807F807F) | exponents) * both(0x1p120f));
  }

 private:
  uint2 exponents_;
};

using FourBitDecoder =
    std::conditional_t<kFormat == Format::nvfp4, Nvfp4Decoder,
                       std::conditional_t<kFormat == Format::mxfp4, Mxfp4Decoder,
                                          std::conditional_t<kTakesZeroPoints, Int4Decoder, SymmetricInt4Decoder>>>;
template <Dtype kBytesAs>
using EightBitDecoder = std::conditional_t<kHasExponents, E4m7Decoder,
                                           std::conditional_t<kGroupScales, ScaledByteDecoder, ByteDecoder<kBytesAs>>>;

// The decoder of this library's format. Unscaled bytes can become either type, and fp16 is the nearer.
template <Dtype kBytesAs>
using DecoderOf = std::conditional_t<kWeightBits == 4, FourBitDecoder,
                                     std::conditional_t<kWeightBits == 8, EightBitDecoder<kBytesAs>, PlainDecoder>>;

// Returns where an input's scale lies in its row.
CUTE_HOST_DEVICE unsigned scale_byte(const Projection& of, int input) {
  return (input >> of.scale_shift) * of.scales.column_bytes;
}

// After the gather, either every projection has them or none.
CUTE_HOST_DEVICE bool has_zero_points(const Layer& layer) {
  return kTakesZeroPoints && layer.projections[0].zero_points.data;
}

CUTE_DEVICE float global_scale_of(const Projection& of, int expert) {
  return kFormat == Format::nvfp4 ? load_float(Dtype::fp32, row_of(of.global_scales, expert)) : 1.f;
}

}  // namespace moe
