// Conversions between fp32, 16-bit floats and bytes.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_fp8.h>

#include <cfloat>

#include "../ptx/basics.cuh"
#include "variant.cuh"

namespace moe {

constexpr int kGroupSize = 128;  // neighbouring inputs that share a scale or are reordered together

constexpr int kLaneValues = kHasExponents ? 16 : 32;  // neighbouring weights of a row that a thread decodes in a step
constexpr bool kReadsNibbles = kWeightBits == 4 || kHasExponents;

CUTE_HOST_DEVICE constexpr int in_whole_groups(int width) { return cdiv(width, kGroupSize) * kGroupSize; }

CUTE_HOST_DEVICE constexpr int weight_bytes(int width) { return width * kWeightBits / 8; }

CUTE_DEVICE uint32_t pack(float first, float second) {
  return kIsFp16 ? as<uint32_t>(__floats2half2_rn(first, second)) : as<uint32_t>(__floats2bfloat162_rn(first, second));
}

CUTE_DEVICE float2 unpack(Dtype type, uint32_t pair) {
  return type == Dtype::bf16 ? float2{as<float>(pair << 16), as<float>(pair & 0xFFFF0000)}
                             : __half22float2(as<__half2>(pair));
}

// Starts the load of a float of any type. Only `widened` waits for it, so a kernel can do other work in between.
CUTE_DEVICE uint32_t load_bits(Dtype type, const uint8_t* at) {
  __builtin_assume(__isGlobal(at));
  if (kHasExponents && type == Dtype::e8m0) return *at;
  return type == Dtype::fp32 ? *reinterpret_cast<const uint32_t*>(at) : *reinterpret_cast<const uint16_t*>(at);
}

CUTE_DEVICE float widened(Dtype type, uint32_t bits) {
  if (kHasExponents && type == Dtype::e8m0) return as<float>(max(bits << 23, 1u << 22));
  return type == Dtype::fp32 ? as<float>(bits) : unpack(type, bits).x;
}

CUTE_DEVICE float load_float(Dtype type, const uint8_t* at) { return widened(type, load_bits(type, at)); }

// Reads a float of any type with no branch, which would come between wgmma instructions.
CUTE_DEVICE float float_in(const uint8_t* aligned, unsigned at, Dtype type) {
  const unsigned to_top = type == Dtype::fp32 ? 0x3210 : at & 2 ? 0x3244 : 0x1044;
  const uint32_t bits = __byte_perm(*reinterpret_cast<const uint32_t*>(aligned + (at & ~3u)), 0, to_top);
  return type == Dtype::fp16 ? __high2float(as<__half2>(bits)) : as<float>(bits);
}

CUTE_DEVICE const uint8_t* row_of(const View& view, unsigned expert, unsigned row = 0) {
  return view.data + expert * view.expert_bytes + uint64_t(row) * view.row_bytes;
}

// Unlike fmaxf, it keeps a NaN, which int8 can only pass on in its scale.
CUTE_DEVICE float larger(float first, float second) {
  asm("max.NaN.f32 %0, %0, %1;" : "+f"(first) : "f"(second));
  return first;
}

// Gives e4m3, or int8 for weights of that. It repeats the arithmetic of Format.encode in Python.
struct Quantizer {
  float scale, inverse;

  static CUTE_DEVICE Quantizer at(float scale) { return {scale, __frcp_rn(scale)}; }

  // For values that lie in kLanes neighbouring lanes.
  template <int kLanes>
  static CUTE_DEVICE Quantizer fitting(float largest) {
    CUTE_UNROLL
    for (int distance = 1; distance < kLanes; distance *= 2) {
      largest = larger(largest, __shfl_xor_sync(kWholeWarp, largest, distance));
    }
    return at(larger(largest * (1.f / (kIsInt8 ? 127 : 448)), FLT_MIN));
  }

  CUTE_DEVICE uint16_t operator()(float first, float second) const {
    if (kIsInt8) return __byte_perm(__float2int_rn(first * inverse), __float2int_rn(second * inverse), 0x40);
    return __nv_cvt_float2_to_fp8x2({first * inverse, second * inverse}, __NV_SATFINITE, __NV_E4M3);
  }

  CUTE_DEVICE uint32_t operator()(float4 four) const {
    return (*this)(four.x, four.y) | uint32_t((*this)(four.z, four.w)) << 16;
  }
};

CUTE_DEVICE float largest_of(float4 four) {
  return larger(larger(fabsf(four.x), fabsf(four.y)), larger(fabsf(four.z), fabsf(four.w)));
}

}  // namespace moe
