// The last launch: the weighted sum over each token's slots, in fp32 and a fixed order.
#pragma once

#include "sort.cuh"

namespace moe {

// A range of columns. Each row of `out` is the sum of `terms_per_row` consecutive slots.
struct Combination {
  const Term* terms;
  const uint4* rows;  // in chunks of eight values, as are the strides
  uint4* out;
  int row_stride, out_stride, chunks, out_rows, terms_per_row;
};

constexpr int kCombineThreads = 256, kTermsInFlight = 10;

template <Number kType>
__global__ void __launch_bounds__(kCombineThreads) combine(const Combination job) {
  const unsigned index = blockIdx.x * kCombineThreads + threadIdx.x;
  const unsigned out_row = index / job.chunks, chunk = index % job.chunks;
  if (out_row >= job.out_rows) return;

  float sums[8] = {};
  const Term* terms = job.terms + out_row * job.terms_per_row;
  for (int first = 0; first < job.terms_per_row; first += kTermsInFlight) {
    Term some[kTermsInFlight];
    uint4 eights[kTermsInFlight];
    CUTE_UNROLL
    for (int i = 0; i < kTermsInFlight; ++i) some[i] = first + i < job.terms_per_row ? terms[first + i] : Term{-1};
    cudaGridDependencySynchronize();  // only the rows come from the launch before
    CUTE_UNROLL
    for (int i = 0; i < kTermsInFlight; ++i) {
      eights[i] = some[i].row < 0 ? uint4{} : __ldcs(job.rows + int64_t(some[i].row) * job.row_stride + chunk);
    }
    CUTE_UNROLL
    for (int i = 0; i < kTermsInFlight; ++i) {
      const float weight = some[i].row < 0 ? 0.f : some[i].weight;  // a skipped slot's may be NaN
      const uint32_t pairs[] = {eights[i].x, eights[i].y, eights[i].z, eights[i].w};
      CUTE_UNROLL
      for (int pair = 0; pair < 4; ++pair) {
        const float2 values = unpack(kType, pairs[pair]);
        sums[2 * pair] += weight * values.x, sums[2 * pair + 1] += weight * values.y;
      }
    }
  }
  job.out[int64_t(out_row) * job.out_stride + chunk] = {pack(kType, sums[0], sums[1]), pack(kType, sums[2], sums[3]),
                                                        pack(kType, sums[4], sums[5]), pack(kType, sums[6], sums[7])};
}

inline void launch_combine(Launcher& launch, Number type, const Combination& job) {
  launch(type == Number::bf16 ? combine<Number::bf16> : combine<Number::fp16>,
         blocks(job.out_rows * job.chunks, kCombineThreads), kCombineThreads, 0, job);
}

}  // namespace moe
