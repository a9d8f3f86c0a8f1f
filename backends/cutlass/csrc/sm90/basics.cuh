// Sizes, numbers and launches, as every kernel uses them.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_fp8.h>

#include <cfloat>
#include <cute/config.hpp>
#include <initializer_list>

#include "arguments.cuh"

namespace moe {

constexpr int kWarpgroup = 128;
constexpr unsigned kWholeWarp = ~0u;
constexpr int kGroup = 128;  // neighbouring inputs that share a scale or are reordered together

CUTE_HOST_DEVICE constexpr int blocks(int size, int block) { return (size + block - 1) / block; }

CUTE_HOST_DEVICE constexpr int in_whole_groups(int width) { return blocks(width, kGroup) * kGroup; }

// Tells the compiler that a warp agrees on it.
CUTE_DEVICE int uniform(int value) { return __shfl_sync(kWholeWarp, value, 0); }

// Hides where a thread's value came from, so that ptxas neither makes it anew later nor starts on it earlier.
CUTE_DEVICE int opaque(int value) { return __shfl_sync(kWholeWarp, value, threadIdx.x); }

// Computes values here and keeps them in registers. The compiler would rather work them out again at each use.
template <class... Values>
CUTE_DEVICE void keep(Values&... values) {
  auto one = [](auto& value) {
    if constexpr (sizeof value == 8) {
      asm volatile("mov.b64 %0, %0;" : "+l"(value));
    } else {
      asm volatile("mov.b32 %0, %0;" : "+r"(value));
    }
  };
  (one(values), ...);
}

// start + count * stride, in one instruction.
CUTE_DEVICE const uint8_t* advanced(const uint8_t* start, unsigned count, unsigned stride) {
  asm("mad.wide.u32 %0, %1, %2, %0;" : "+l"(start) : "r"(count), "r"(stride));
  return start;
}

CUTE_DEVICE int sum_up_to_lane(int value) {
  CUTE_UNROLL
  for (int distance = 1; distance < 32; distance *= 2) {
    const int earlier = __shfl_up_sync(kWholeWarp, value, distance);
    if (threadIdx.x % 32 >= distance) value += earlier;
  }
  return value;
}

template <class To, class From>
CUTE_DEVICE To as(From bits) {
  static_assert(sizeof(To) == sizeof(From));
  To value;
  memcpy(&value, &bits, sizeof value);
  return value;
}

CUTE_DEVICE void load_words(const uint8_t* from, uint32_t (&words)[4]) {
  const uint4 four = *reinterpret_cast<const uint4*>(from);
  words[0] = four.x, words[1] = four.y, words[2] = four.z, words[3] = four.w;
}

CUTE_DEVICE uint32_t pack(Number type, float first, float second) {
  return type == Number::bf16 ? as<uint32_t>(__floats2bfloat162_rn(first, second))
                              : as<uint32_t>(__floats2half2_rn(first, second));
}

CUTE_DEVICE float2 unpack(Number type, uint32_t pair) {
  return type == Number::bf16 ? float2{as<float>(pair << 16), as<float>(pair & 0xFFFF0000)}
                              : __half22float2(as<__half2>(pair));
}

// The arithmetic of Format.encode.
struct Quantizer {
  float scale, inverse;

  static CUTE_DEVICE Quantizer at(float scale) { return {scale, __frcp_rn(scale)}; }

  // For values that lie in kLanes neighbouring lanes.
  template <int kLanes>
  static CUTE_DEVICE Quantizer fitting(float largest) {
    CUTE_UNROLL
    for (int distance = 1; distance < kLanes; distance *= 2) {
      largest = fmaxf(largest, __shfl_xor_sync(kWholeWarp, largest, distance));
    }
    return at(fmaxf(largest * (1.f / 448), FLT_MIN));
  }

  CUTE_DEVICE uint16_t operator()(float first, float second) const {
    return __nv_cvt_float2_to_fp8x2({first * inverse, second * inverse}, __NV_SATFINITE, __NV_E4M3);
  }

  CUTE_DEVICE uint32_t operator()(float4 four) const {
    return (*this)(four.x, four.y) | uint32_t((*this)(four.z, four.w)) << 16;
  }
};

CUTE_DEVICE float largest_of(float4 four) {
  return fmaxf(fmaxf(fabsf(four.x), fabsf(four.y)), fmaxf(fabsf(four.z), fabsf(four.w)));
}

// Starts kernels, each set up while the one before it drains, and remembers the first failure.
// So a kernel calls cudaGridDependencySynchronize before it reads what the last one wrote. It may read older data
// sooner, if that one lets it start only after its own wait.
struct Launcher {
  cudaStream_t stream;
  const char* failed = nullptr;

  template <class... Parameters, class... Arguments>
  void operator()(void (*kernel)(Parameters...), dim3 grid, dim3 threads, int shared_bytes, const Arguments&... given) {
    if (shared_bytes > 32 * 1024) {  // threads share a kernel's limit, so the sort's must not vary with the layer
      note(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, max(shared_bytes, 96 * 1024)));
    }
    cudaLaunchAttribute overlap{};
    overlap.id = cudaLaunchAttributeProgrammaticStreamSerialization;
    overlap.val.programmaticStreamSerializationAllowed = 1;
    const cudaLaunchConfig_t config{grid, threads, size_t(shared_bytes), stream, &overlap, 1};
    if (!failed) note(cudaLaunchKernelEx(&config, kernel, given...));
  }

  void note(cudaError_t status) {
    if (!failed && status != cudaSuccess) failed = cudaGetErrorString(status);
  }
};

}  // namespace moe
