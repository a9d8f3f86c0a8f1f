// A persistent grouped GEMM for Hopper. One warpgroup loads and two multiply; `Weights` supplies what depends on
// the format:
//   Inputs                the form of the rows, from inputs.cuh
//   kStep, kStepBytes     the inputs of one step, and the bytes of a weight row in it
//   kStepsPerStage        two make the rows of 4-bit weights whole cache lines
//   kLoadsFarAhead        a weight row's next 128 bytes are asked for soon after the last
//   kMostRows             of a tile
//   kRowsPerShape         between the tallest shape of the sums and the next
//   kMostStages           in flight, if they fit
//   kLoaderRegisters      the multiplying threads get the rest
//   Scales, ScaleLoader   a stage's scales in shared memory, and what copies them there
//   kScaleWindow          the bytes of each weight row's scales that it copies by TMA, or 0
//   Staging               the shared memory of its epilogues
//   with_sums             picks the shape of the sums from a tile's rows
//   Multiplier            of one tile: adds each step to the sums, and stores them
#pragma once

#include <cutlass/arch/reg_reconfig.h>

#include "activation.cuh"
#include "load.cuh"
#include "prefetch.cuh"

namespace moe {

template <class Sums>
CUTE_DEVICE void weigh_inputs(const Work& work, const Tile& tile, Sums& sums) {
  if (work.order.weight_of_row == nullptr) return;
  CUTE_UNROLL
  for (int i = 0; i < Sums::kValues; ++i) {
    const float weight = work.order.weight_of_row[tile.first_row + min(sums.row(i), tile.rows - 1)];
    sums.values[0][i] *= weight, sums.values[1][i] *= weight;
  }
}

template <class Multiplier, class Sums>
CUTE_DEVICE void add_bias(const Work& work, const Tile& tile, const Multiplier& multiplier, Sums& sums) {
  if (work.layer.matrices[tile.matrix(0)].bias == nullptr) return;
  const int outputs = work.gemms[tile.is_down()].outputs;
  CUTE_UNROLL
  for (int block = 0; block < 2; ++block) {
    const float* bias = work.layer.matrices[tile.matrix(block)].bias + int64_t(tile.expert) * outputs;
    const int first = tile.first_output(block) - block * kHalf;
    CUTE_UNROLL
    for (int i = 0; i < Sums::kValues; ++i) {
      const int output = first + multiplier.weight_row(sums, block, i);
      sums.values[block][i] += output < outputs ? __ldg(bias + output) : 0.f;
    }
  }
}

template <class Weights, class Sums>
CUTE_DEVICE void multiply_tile(const Work& work, Ring<Weights>& ring, Sums& sums, typename Weights::Staging& staging) {
  const int steps = work.gemms[ring.tile().is_down()].steps;
  const typename Weights::Multiplier multiplier(work, ring.tile(), sums.warpgroup);
  CUTE_NO_UNROLL
  for (int step = 0;;) {
    multiplier.add(ring, step, sums);
    if (++step == steps) break;
    if (step % Weights::kStepsPerStage > 0) continue;
    ring.pass_emptied();
    ring.wait_until_full();
  }
  multiplier.finish(ring.scales(), sums);
  const Tile tile = ring.tile();  // read only now: the loop has no registers to spare
  ring.pass_emptied();

  if (!tile.is_down()) weigh_inputs(work, tile, sums);
  add_bias(work, tile, multiplier, sums);
  if (tile.is_down()) {
    multiplier.store_down(work, tile, sums, staging);
  } else {
    activate(work.layer.activation, sums.values[0], sums.values[1]);
    multiplier.store_activated(work, tile, sums, staging);
    announce(work, kGateUp, tile.expert);
  }
}

// The columns of such tiles take the rows in turns.
template <class Weights>
CUTE_DEVICE void convert_tile(const Work& work, Ring<Weights>& ring) {
  const Tile tile = ring.tile();
  ring.pass_emptied();
  const int first = tile.column * kMultiplyingWarps + uniform(threadIdx.x / 32 % kMultiplyingWarps);
  for (int row = first; row < tile.rows; row += work.jobs[kConversion].columns * kMultiplyingWarps) {
    RowScaledInputs::convert_activated(work.conversion, tile.first_row + row);
  }
  announce(work, kConversion, tile.expert);
}

template <class Weights>
CUTE_DEVICE void multiply_tiles(const Work& work, Shared<Weights>& shared, int warpgroup) {
  Ring<Weights> ring(work, shared);
  while (true) {
    ring.wait_until_full();
    if (ring.tile().rows == 0) return;
    if (kConvertsRows<Weights> && ring.tile().job == kConversion) {
      convert_tile(work, ring);
    } else {
      Weights::with_sums(ring.tile().rows, [&](auto sums) __attribute__((always_inline)) {
        sums.warpgroup = warpgroup;
        multiply_tile(work, ring, sums, shared.staging);
      });
    }
    // Unless ptxas sees that the warp has come together again, it uses no uniform registers in the whole loop.
    __syncwarp();
  }
}

template <class Weights>
__global__ void __launch_bounds__(3 * kWarpgroup, Shared<Weights>::kResidents)
    grouped_gemm(const __grid_constant__ Work work) {
  extern __shared__ __align__(1024) uint8_t memory[];
  auto& shared = *reinterpret_cast<Shared<Weights>*>(memory);
  if (threadIdx.x == 0) {
    for (const CUtensorMap& map : work.maps) cute::prefetch_tma_descriptor(&map);
    for (const CUtensorMap& map : work.scale_maps) {
      if (Weights::kScaleWindow > 0) cute::prefetch_tma_descriptor(&map);
    }
    shared.initialize();
  }
  __syncthreads();
  const unsigned warp = uniform(threadIdx.x / 32);
  if (warp == 4 && work.jobs[kGateUp].columns > 0) {
    prefetch_first_weights(work, weight_bytes<Weights>(work.layer.hidden));
  }
  __syncwarp();
  cudaGridDependencySynchronize();

  constexpr int kRegisters = Shared<Weights>::kResidents == 1 ? 504 : 240;  // of a thread in each warpgroup, together
  if (warp < 4) {
    cutlass::arch::warpgroup_reg_dealloc<Weights::kLoaderRegisters>();
    load_tiles(work, shared, warp);
  } else {
    cutlass::arch::warpgroup_reg_alloc<(kRegisters - Weights::kLoaderRegisters) / 2>();
    multiply_tiles(work, shared, warp / 4 - 1);
  }
}

}  // namespace moe
