// A persistent grouped GEMM for Hopper, with one producer warpgroup and two consumers. M counts an expert's sorted
// rows, N the weights' rows, and K the inputs, of which a step takes kBlockK. `Weights` supplies the format:
//   Inputs                 the form of the rows, from formats/inputs.cuh
//   kBlockK, kBlockKBytes  the inputs of one step, and the bytes of a weight row in it
//   kStepsPerStage         two make the rows of 4-bit weights whole cache lines
//   kLoadsFarAhead         a weight row's next 128 bytes are asked for soon after the last
//   kMaxRows               of a tile
//   kMaxSwappedRows        of a tile whose weights are wgmma's left operand
//   kRowsPerShape          between the tallest shape of the accumulators and the next
//   kMaxStages             in flight, if they fit
//   kProducerRegisters     the consumers get the rest
//   Scales, ScaleLoader    a stage's scales in shared memory, and what copies them there
//   kScaleWindow           the bytes of each weight row's scales that it copies by TMA; if 0, scales must be fp32
//   Staging                the shared memory of its epilogues
//   Consumer               of one tile: adds each step to the accumulators, and stores them
#pragma once

#include <cutlass/arch/reg_reconfig.h>

#include "../activation.cuh"
#include "accumulators.cuh"
#include "prefetch.cuh"
#include "producer.cuh"

namespace moe {

template <class Acc>
CUTE_DEVICE void weigh_inputs(const Params& params, const Tile& tile, Acc& acc) {
  if (params.routing.weight_of_row == nullptr) return;
  CUTE_UNROLL
  for (int i = 0; i < Acc::kValues; ++i) {
    const float weight = params.routing.weight_of_row[tile.first_row + min(acc.row(i), tile.rows - 1)];
    acc.values[0][i] *= weight, acc.values[1][i] *= weight;
  }
}

template <class Consumer, class Acc>
CUTE_DEVICE void add_bias(const Params& params, const Tile& tile, const Consumer& consumer, Acc& acc) {
  if (params.layer.projections[tile.projection(0)].bias.data == nullptr) return;
  const int outputs = params.gemms[tile.is_down()].outputs;
  CUTE_UNROLL
  for (int block = 0; block < 2; ++block) {
    const View bias = params.layer.projections[tile.projection(block)].bias;
    const uint8_t* of_expert = row_of(bias, tile.expert);
    const int first = tile.first_output(block) - block * kHalfN;
    float biases[Acc::kValues];
    CUTE_UNROLL
    for (int i = 0; i < Acc::kValues; ++i) {
      const int output = first + consumer.weight_row(acc, block, i), like = Acc::first_in_weight_row(i);
      if (i == like) biases[i] = load_float(bias.type, advanced(of_expert, min(output, outputs - 1), bias.row_bytes));
      acc.values[block][i] += output < outputs ? biases[like] : 0.f;
    }
  }
}

template <class Weights, class Acc>
CUTE_DEVICE void multiply_tile(const Params& params, Pipeline<Weights>& pipeline, Acc& acc,
                               typename Weights::Staging& staging) {
  const int steps = params.gemms[pipeline.tile().is_down()].steps;
  const typename Weights::Consumer consumer(params, pipeline.tile(), acc.warpgroup);
  CUTE_NO_UNROLL
  for (int step = 0;;) {
    consumer.add(pipeline, step, acc);
    if (++step == steps) break;
    if (step % Weights::kStepsPerStage > 0) continue;
    pipeline.consumer_release();
    pipeline.consumer_wait();
  }
  consumer.finish(pipeline.scales(), acc);
  const Tile tile = pipeline.tile();  // read only now: the loop has no registers to spare
  pipeline.consumer_release();

  if (!tile.is_down()) weigh_inputs(params, tile, acc);
  add_bias(params, tile, consumer, acc);
  if (tile.is_down()) {
    consumer.store_down(params, tile, acc, staging);
  } else {
    activate(params.layer.activation, acc.values[0], acc.values[1]);
    consumer.store_activated(params, tile, acc, staging);
    announce(params, kGateUp, tile.expert);
  }
}

// Quantizes activated rows. The kConversionBlocks tiles of an M block share them out, a warp to a row.
template <class Weights>
CUTE_DEVICE void convert_tile(const Params& params, Pipeline<Weights>& pipeline) {
  const Tile tile = pipeline.tile();
  pipeline.consumer_release();
  const int first = tile.n_block * kConsumerWarps + uniform(threadIdx.x / 32 % kConsumerWarps);
  for (int row = first; row < tile.rows; row += params.jobs[kConversion].n_blocks * kConsumerWarps) {
    RowScaledInputs::convert_activated(params.conversion, tile.first_row + row);
  }
  announce(params, kConversion, tile.expert);
}

template <class Weights>
CUTE_DEVICE void run_consumer(const Params& params, SharedStorage<Weights>& shared, int warpgroup) {
  Pipeline<Weights> pipeline(params, shared);
  while (true) {
    pipeline.consumer_wait();
    if (pipeline.tile().rows == 0) return;
    if (kConvertsRows<Weights> && pipeline.tile().job == kConversion) {
      convert_tile(params, pipeline);
    } else {
      with_accumulators<Weights>(pipeline.tile().rows, [&](auto acc) __attribute__((always_inline)) {
        acc.warpgroup = warpgroup;
        multiply_tile(params, pipeline, acc, shared.staging);
      });
    }
    // Unless ptxas sees that the warp has come together again, it uses no uniform registers in the whole loop.
    __syncwarp();
  }
}

template <class Weights>
__global__ void __launch_bounds__(3 * kWarpgroup, SharedStorage<Weights>::kBlocksPerSm)
    grouped_gemm(const __grid_constant__ Params params) {
  using Storage = SharedStorage<Weights>;
  constexpr int kRegisters = Storage::kBlocksPerSm == 1 ? 504 : 240;  // of a thread in each warpgroup, together
  constexpr int kConsumerRegisters = (kRegisters - Weights::kProducerRegisters) / 2;
  static_assert(Weights::kProducerRegisters % 8 == 0 && kConsumerRegisters % 8 == 0, "setmaxnreg counts in eights");
  static_assert(Weights::kMaxRows == 32 || Weights::kMaxRows == 64 || Weights::kMaxRows == kBlockM,
                "the producer halves a tile's height down to kShortBlockM");
  static_assert(Weights::kMaxRows % Weights::kRowsPerShape == 0, "the scheduler shortens tiles by whole shapes");
  static_assert(Storage::kWeightRowBytes == 64 || Storage::kWeightRowBytes == kPanelWidth,
                "a stage holds a swizzled panel of each weight row, or a plain half of one");
  static_assert(Weights::kBlockK * Weights::Inputs::kValueBytes % kPanelWidth == 0, "a step's inputs are whole panels");
  static_assert(Weights::kMaxStages >= 2 && 2 * Storage::stage_bytes(Weights::kMaxRows) <= sizeof(Storage::stages),
                "the producer must be able to fill one stage while the consumers read another");
  static_assert(Weights::kScaleWindow % 16 == 0 && sizeof(typename Weights::Scales) >= kBlockN * Weights::kScaleWindow,
                "TMA copies multiples of 16 bytes, into a window for each weight row");
  static_assert(Storage::kBlocksPerSm * (sizeof(Storage) + 1024) <= 228 * 1024, "the blocks must fit in an SM");

  extern __shared__ __align__(1024) uint8_t memory[];
  auto& shared = *reinterpret_cast<Storage*>(memory);
  if (threadIdx.x == 0) {
    for (const CUtensorMap& map : params.maps) cute::prefetch_tma_descriptor(&map);
    for (const CUtensorMap& map : params.scale_maps) {
      if (Weights::kScaleWindow > 0) cute::prefetch_tma_descriptor(&map);
    }
    shared.initialize();
  }
  __syncthreads();
  const unsigned warp = uniform(threadIdx.x / 32);
  if (warp == 4 && params.jobs[kGateUp].n_blocks > 0) {
    prefetch_first_weights(params, weight_bytes<Weights>(params.layer.hidden));
  }
  __syncwarp();
  cudaGridDependencySynchronize();

  if (warp < 4) {
    cutlass::arch::warpgroup_reg_dealloc<Weights::kProducerRegisters>();
    run_producer(params, shared, warp);
  } else {
    cutlass::arch::warpgroup_reg_alloc<kConsumerRegisters>();
    run_consumer(params, shared, warp / 4 - 1);
  }
}

}  // namespace moe
