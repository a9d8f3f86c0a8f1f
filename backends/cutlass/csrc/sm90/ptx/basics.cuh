// Sizes, and small helpers for warps and registers.
#pragma once

#include <cstdint>
#include <cute/config.hpp>
#include <initializer_list>

namespace moe {

constexpr int kWarpgroup = 128;
constexpr unsigned kWholeWarp = ~0u;

CUTE_HOST_DEVICE constexpr int cdiv(int size, int block) { return (size + block - 1) / block; }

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

// CUTLASS's barriers don't tell the compiler that memory changes across them.
CUTE_DEVICE void keep_order() { asm volatile("" ::: "memory"); }

// Returns start + count * stride, in one instruction.
CUTE_DEVICE const uint8_t* advanced(const uint8_t* start, unsigned count, unsigned stride) {
  asm("mad.wide.u32 %0, %1, %2, %0;" : "+l"(start) : "r"(count), "r"(stride));
  return start;
}

CUTE_DEVICE void prefetch_to_l1(const void* at) { asm volatile("prefetch.global.L1 [%0];" ::"l"(at)); }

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

}  // namespace moe
