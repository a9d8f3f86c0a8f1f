// Memory would be idle until the sort is done, so the GEMM spends that wait fetching weights into L2.
#pragma once

#include "../slots.cuh"
#include "tiles.cuh"

namespace moe {

constexpr unsigned kPrefetchedBytes = 10 << 20;

// Returns the rank'th lowest expert among the call's first slots, or -1. Low experts' tiles come first.
CUTE_DEVICE int low_expert(const Layer& layer, const Call& call, int rank) {
  int experts[4];
  CUTE_UNROLL
  for (int i = 0; i < 4; ++i) {
    const int slot = 32 * i + threadIdx.x % 32;
    experts[i] = local_expert(layer, call, slot < call.tokens * call.k ? integer_at(call.ids, call.id_type, slot) : -1);
  }
  int expert = -1;
  do {
    unsigned next = ~0u;
    for (int other : experts) next = other > expert ? min(next, other) : next;
    expert = __reduce_min_sync(kWholeWarp, next);
  } while (rank-- > 0 && expert >= 0);
  return expert;
}

// A warp of each block takes some rows of gate, and the same of up. The sort has already waited for the ids.
CUTE_DEVICE void prefetch_first_weights(const Params& params) {
  const int row_bytes = weight_bytes(params.layer.hidden), gated = params.layer.activation.gated;
  const int rows = kPrefetchedBytes / gridDim.x / row_bytes >> gated, outputs = params.layer.intermediate;
  if (rows == 0) return;
  const int blocks_per_expert = cdiv(outputs, rows), first = blockIdx.x % blocks_per_expert * rows;
  const int expert = low_expert(params.layer, params.call, blockIdx.x / blocks_per_expert);
  const View& weights = params.layer.projections[threadIdx.x % 2].weights;
  for (int row = first + (threadIdx.x % 32 >> gated); expert >= 0 && row < min(first + rows, outputs);
       row += 32 >> gated) {
    asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(row_of(weights, expert, row)), "r"(row_bytes));
  }
}

}  // namespace moe
