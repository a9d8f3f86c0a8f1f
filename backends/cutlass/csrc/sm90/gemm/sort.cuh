// The first launch: some blocks sort the slots by expert, while the others put `hidden` in the form that is multiplied.
#pragma once

#include <type_traits>

#include "../../host.cuh"
#include "../formats/inputs.cuh"
#include "../slots.cuh"
#include "routing.cuh"

namespace moe {

constexpr int kMaxSorters = 64;

// Counts each expert's ids before and from `here`.
template <class Id>
CUTE_DEVICE void count(const Layer& layer, const Call& call, int here, int* before, int* from_here) {
  constexpr int kInFlight = 64 / sizeof(Id);
  const int total = call.tokens * call.k;
  for (int first = threadIdx.x; first < total; first += kInFlight * kInputThreads) {
    Id ids[kInFlight];
    CUTE_UNROLL
    for (int i = 0; i < kInFlight; ++i) {
      const int index = first + i * kInputThreads;
      ids[i] = index < total ? static_cast<const Id*>(call.ids)[index] : -1;
    }
    if (call.expert_map) {
      CUTE_UNROLL
      for (Id& id : ids) id = local_expert(layer, call, id);
    }
    CUTE_UNROLL
    for (int i = 0; i < kInFlight; ++i) {
      int* counts = first + i * kInputThreads < here ? before : from_here;
      if (std::make_unsigned_t<Id>(ids[i]) < layer.routed_experts) atomicAdd(counts + int(ids[i]), 1);
    }
  }
}

// Every sorter counts all the ids, so that none has to wait for another. It then places its own tokens' slots.
CUTE_DEVICE void sort(const Layer& layer, const Call& call, const SortedRouting& routing, int sorters) {
  extern __shared__ int counts[];
  const int experts = expert_count(layer), per_token = slots_per_token(layer, call), thread = threadIdx.x;
  int *before = counts, *from_here = counts + experts;
  auto* starts = reinterpret_cast<Totals*>(counts + 2 * experts);  // of each expert, and of none past the last
  const int block_m = call.schedule.block_m;
  const int share = cdiv(call.tokens, sorters);
  const int first_token = min(blockIdx.x * share, call.tokens), end_token = min(first_token + share, call.tokens);

  for (int expert = thread; expert < experts; expert += kInputThreads) {
    const bool is_shared = expert >= layer.routed_experts;
    before[expert] = is_shared ? first_token : 0;
    from_here[expert] = is_shared ? call.tokens - first_token : 0;
  }
  __syncthreads();
  if (call.id_type == Dtype::int64) {
    count<int64_t>(layer, call, first_token * call.k, before, from_here);
  } else {
    count<int>(layer, call, first_token * call.k, before, from_here);
  }
  __syncthreads();

  int* next_row = before;
  if (thread < 32) {  // a lane has some neighbouring experts
    const int per_lane = cdiv(experts, 32), first = thread * per_lane, end = min(first + per_lane, experts);
    Totals own{};
    for (int expert = first; expert < end; ++expert) {
      const int rows = before[expert] + from_here[expert];
      own.rows += rows, own.m_blocks += m_blocks_of(rows, block_m);
    }
    Totals start{sum_up_to_lane(own.rows) - own.rows, sum_up_to_lane(own.m_blocks) - own.m_blocks};
    for (int expert = first; expert < end; ++expert) {
      const int rows = before[expert] + from_here[expert];
      starts[expert] = start, next_row[expert] += start.rows;
      start.rows += rows, start.m_blocks += m_blocks_of(rows, block_m);
    }
    if (thread == 31) starts[experts] = start;
    if (thread == 31 && blockIdx.x == 0) *routing.totals = start;
  } else if (blockIdx.x == 0) {
    for (int i = thread - 32; i < routing.counter_count; i += kInputThreads - 32) routing.counters[i] = 0;
  }
  __syncthreads();

  for (int index = first_token * per_token + thread; index < end_token * per_token; index += kInputThreads) {
    const int token = index / per_token;
    const Slot slot(layer, call, {call, token, index % per_token});
    const int row = slot.expert < 0 ? -1 : atomicAdd(&next_row[slot.expert], 1);
    routing.terms[index] = {row, slot.output_weight};
    if (row < 0) continue;
    routing.token_of_row[row] = token;
    if (routing.weight_of_row) routing.weight_of_row[row] = slot.input_weight;
    if (routing.slot_of_row) routing.slot_of_row[row] = index;
    const Totals start = starts[slot.expert];
    if (const int in_expert = row - start.rows; (in_expert & (block_m - 1)) == 0) {
      routing.expert_of_block[start.m_blocks + m_blocks_of(in_expert, block_m)] = {
          slot.expert, start.rows, starts[slot.expert + 1].rows - start.rows, start.m_blocks};
    }
  }
}

template <class Inputs>
__global__ void __launch_bounds__(kInputThreads)
    sort_and_convert(const Layer layer, const Call call, const SortedRouting routing, const Conversion hidden,
                     int sorters) {
  cudaGridDependencySynchronize();
  cudaTriggerProgrammaticLaunchCompletion();  // only now, since the GEMM reads the ids before its own wait
  if (blockIdx.x < sorters) {
    sort(layer, call, routing, sorters);
  } else {
    Inputs::convert(hidden, blockIdx.x - sorters);
  }
}

template <class Inputs>
void launch_sort(Launcher& launch, const Layer& layer, const Call& call, const SortedRouting& routing,
                 const Conversion& hidden) {
  const int sorters = min(cdiv(call.tokens * slots_per_token(layer, call), kInputThreads), kMaxSorters);
  launch(sort_and_convert<Inputs>, sorters + Inputs::parts(hidden), kInputThreads,
         (4 * expert_count(layer) + 2) * sizeof(int), layer, call, routing, hidden, sorters);
}

}  // namespace moe
