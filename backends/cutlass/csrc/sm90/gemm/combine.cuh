// The last launch: the weighted sum over each token's slots, in fp32 and a fixed order.
#pragma once

#include "../../host.cuh"
#include "../formats/numbers.cuh"
#include "tiles.cuh"

namespace moe {

// Each row of `out` is the sum of `terms_per_row` consecutive slots.
struct Combination {
  DownRows rows;
  const Term* terms;
  uint16_t* out;
  int out_rows, width, terms_per_row, n_blocks;
};

constexpr int kCombineWarps = 8, kTermsInFlight = 10;

// A warp sums one N block of one row.
__global__ void __launch_bounds__(32 * kCombineWarps) combine(const Combination job) {
  const unsigned warp = uniform(blockIdx.x * kCombineWarps + threadIdx.x / 32), lane = threadIdx.x % 32;
  const int out_row = warp / job.n_blocks, n_block = job.rows.first_n_block + warp % job.n_blocks;
  if (out_row >= job.out_rows) return;

  float sums[8] = {};
  for (int first = 0; first < job.terms_per_row; first += kTermsInFlight) {
    const bool has_term = lane < min(job.terms_per_row - first, kTermsInFlight);
    const Term own = has_term ? job.terms[out_row * job.terms_per_row + first + lane] : Term{-1};
    cudaGridDependencySynchronize();  // only the rows come from the launch before
    uint4 eights[kTermsInFlight];
    CUTE_UNROLL
    for (int i = 0; i < kTermsInFlight; ++i) {
      const int row = __shfl_sync(kWholeWarp, own.row, i);
      eights[i] = row < 0 ? uint4{} : __ldcs(reinterpret_cast<const uint4*>(job.rows.at(n_block, row)) + lane);
    }
    CUTE_UNROLL
    for (int i = 0; i < kTermsInFlight; ++i) {
      const float weight = __shfl_sync(kWholeWarp, own.row < 0 ? 0.f : own.weight, i);  // a skipped slot's may be NaN
      const uint32_t pairs[] = {eights[i].x, eights[i].y, eights[i].z, eights[i].w};
      CUTE_UNROLL
      for (int pair = 0; pair < 4; ++pair) {
        const float2 values = unpack(kType, pairs[pair]);
        sums[2 * pair] += weight * values.x, sums[2 * pair + 1] += weight * values.y;
      }
    }

    // Or L2 would write them to memory, though nothing reads them again.
    __syncwarp();
    CUTE_UNROLL
    for (int line = 0; line < kBlockN; line += 64) {
      if (own.row >= 0)
        asm volatile("discard.global.L2 [%0], 128;" ::"l"(job.rows.at(n_block, own.row) + line) : "memory");
    }
  }
  if (const int output = n_block * kBlockN + 8 * lane; output < job.width) {
    const uint4 eight = {pack(sums[0], sums[1]), pack(sums[2], sums[3]), pack(sums[4], sums[5]),
                         pack(sums[6], sums[7])};
    __stcs(reinterpret_cast<uint4*>(job.out + int64_t(out_row) * job.width + output), eight);
  }
}

inline void launch_combine(Launcher& launch, const Combination& job) {
  launch(combine, cdiv(job.out_rows * job.n_blocks, kCombineWarps), 32 * kCombineWarps, 0, job);
}

}  // namespace moe
