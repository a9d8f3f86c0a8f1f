// The first launch: some blocks sort the slots by expert, while the others put `hidden` in the form that is multiplied.
#pragma once

#include <type_traits>

#include "inputs.cuh"
#include "slots.cuh"

namespace moe {

struct alignas(8) Term {
  int row;  // -1 for a slot that is skipped
  float weight;
};

// Expert e has the rows from bounds[e] to bounds[e + 1]. Their order varies, which no row's result depends on.
struct Order {
  int* bounds;
  int* token_of_row;
  float* weight_of_row;  // null unless the routing weights multiply the inputs
  Term* terms;           // of each slot
  int* counters;         // zeroed here for the launches that follow
  int counter_count;
};

constexpr int kMostSorters = 64;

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
CUTE_DEVICE void sort(const Layer& layer, const Call& call, const Order& order, int sorters) {
  extern __shared__ int counts[];
  const int experts = expert_count(layer), per_token = slots_per_token(layer, call), thread = threadIdx.x;
  int *before = counts, *from_here = counts + experts;
  const int share = blocks(call.tokens, sorters);
  const int first_token = min(blockIdx.x * share, call.tokens), end_token = min(first_token + share, call.tokens);

  for (int expert = thread; expert < experts; expert += kInputThreads) {
    const bool is_shared = expert >= layer.routed_experts;
    before[expert] = is_shared ? first_token : 0;
    from_here[expert] = is_shared ? call.tokens - first_token : 0;
  }
  __syncthreads();
  if (call.id_type == Number::int64) {
    count<int64_t>(layer, call, first_token * call.k, before, from_here);
  } else {
    count<int>(layer, call, first_token * call.k, before, from_here);
  }
  __syncthreads();

  int* next_row = before;
  if (thread < 32) {  // a lane has a run of experts
    const int run = blocks(experts, 32), first = thread * run, end = min(first + run, experts);
    int rows = 0;
    for (int expert = first; expert < end; ++expert) rows += before[expert] + from_here[expert];
    int row = sum_up_to_lane(rows) - rows;
    for (int expert = first; expert < end; ++expert) {
      next_row[expert] += row;
      row = next_row[expert] + from_here[expert];
      if (blockIdx.x == 0) order.bounds[expert + 1] = row;
    }
  } else if (blockIdx.x == 0) {
    if (thread == 32) order.bounds[0] = 0;
    for (int i = thread - 32; i < order.counter_count; i += kInputThreads - 32) order.counters[i] = 0;
  }
  __syncthreads();

  for (int index = first_token * per_token + thread; index < end_token * per_token; index += kInputThreads) {
    const int token = index / per_token;
    const Slot slot(layer, call, {call, token, index % per_token});
    const int row = slot.expert < 0 ? -1 : atomicAdd(&next_row[slot.expert], 1);
    order.terms[index] = {row, slot.output_weight};
    if (row < 0) continue;
    order.token_of_row[row] = token;
    if (order.weight_of_row) order.weight_of_row[row] = slot.input_weight;
  }
}

template <class Inputs>
__global__ void __launch_bounds__(kInputThreads)
    sort_and_convert(const Layer layer, const Call call, const Order order, const Conversion hidden, int sorters) {
  cudaGridDependencySynchronize();
  cudaTriggerProgrammaticLaunchCompletion();
  if (blockIdx.x < sorters) {
    sort(layer, call, order, sorters);
  } else {
    Inputs::convert(hidden, blockIdx.x - sorters);
  }
}

template <class Inputs>
void launch_sort(Launcher& launch, const Layer& layer, const Call& call, const Order& order, const Conversion& hidden) {
  const int sorters = min(blocks(call.tokens * slots_per_token(layer, call), kInputThreads), kMostSorters);
  launch(sort_and_convert<Inputs>, sorters + Inputs::parts(hidden), kInputThreads,
         2 * expert_count(layer) * sizeof(int), layer, call, order, hidden, sorters);
}

}  // namespace moe
