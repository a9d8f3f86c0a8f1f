// Asynchronous copies from global to shared memory.
#pragma once

#include <cute/arch/cluster_sm90.hpp>

#include "basics.cuh"

namespace moe {

// Copies a T, or writes zeros. Small pieces stay in L1 for the steps that follow.
template <class T>
CUTE_DEVICE void copy_async(const void* from, void* to, bool wanted = true) {
  const uint32_t target = __cvta_generic_to_shared(to), bytes = wanted ? sizeof(T) : 0;
  if constexpr (sizeof(T) == 4) {
    asm volatile(
        "{ .reg .pred zeros; setp.eq.b32 zeros, %2, 0; cp.async.ca.shared.global.L2::128B [%0], [%1], 4, zeros; }" ::
            "r"(target),
        "l"(from), "r"(bytes));
  } else {
    static_assert(sizeof(T) == 16);
    asm volatile(
        "{ .reg .pred zeros; setp.eq.b32 zeros, %2, 0; cp.async.cg.shared.global.L2::128B [%0], [%1], 16, zeros; }" ::
            "r"(target),
        "l"(from), "r"(bytes));
  }
}

// Calls `act` in one thread, in a form that ptxas knows. Otherwise it wraps each TMA instruction in a loop over lanes.
template <class Function>
CUTE_DEVICE void as_one_of_warp(bool is_this_warp, Function act) {
  if (!is_this_warp) return;
  if (cute::elect_one_sync()) act();
}

}  // namespace moe
