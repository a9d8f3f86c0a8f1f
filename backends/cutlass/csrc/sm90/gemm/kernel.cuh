// A persistent grouped GEMM for Hopper, with one producer warpgroup and two consumers. M counts an expert's sorted
// rows, N the weights' rows, and K the inputs, of which a step takes kBlockK. `Weights` supplies the format:
//   Inputs                 the form of the rows, from formats/inputs.cuh
//   kBlockK, kBlockKBytes  the inputs of one step, and the bytes of a weight row in it
//   kStepsPerStage         two make the rows of 4-bit weights whole cache lines
//   kLoadsFarAhead         a weight row's next 128 bytes are asked for soon after the last
//   kMaxRows, kHalfN       a tile's rows, and the weight rows of each of its halves
//   kMaxSwappedRows        of a tile whose weights are wgmma's left operand
//   kRowsPerShape          between the tallest shape of the accumulators and the next
//   kMaxStages             in flight, if they fit
//   kPairs                 blocks gain from sharing their loads, as in pair.cuh
//   kTakesTurns            its consumers call await_turn and pass_turn around their products
//   kProducerRegisters     the consumers get the rest
//   Scales, ScaleLoader    a stage's scales in shared memory, and what copies them there
//   kWindows, kWindow      that it copies by TMA for each weight row (none, of scales, of zero points too), and bytes
//   Staging                the shared memory of its epilogues
//   Consumer               of one tile: adds each step to the accumulators, and stores them
#pragma once

#include <cutlass/arch/reg_reconfig.h>

#include "../activation.cuh"
#include "../formats/decode.cuh"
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

// Calls `use` with each of the thread's values, and its weight row's entry in a vector such as the bias, or 0 past the
// edge. Unswapped, a thread has a quarter of the weight rows, so its warp loads them together.
template <class Weights, class Acc, class Function>
CUTE_DEVICE void with_entries(const Params& params, const Tile& tile, View Projection::* vector,
                              const typename Weights::Consumer& consumer, Acc& acc, Function use) {
  constexpr int kHeld = Acc::kSwapped ? Acc::kLeftRows : 4;
  const int outputs = params.gemms[tile.is_down()].outputs;
  float held[2][kHeld], entries[Acc::kValues];
  CUTE_UNROLL
  for (int n = 0; n < 2 * kHeld; ++n) {
    const int block = n / kHeld, j = n % kHeld;
    const View& view = params.layer.projections[tile.projection(block)].*vector;
    const int in_half =
        Acc::kSwapped ? consumer.weight_row(acc, block, 2 * j) - block * Weights::kHalfN : 32 * j + threadIdx.x % 32;
    const int output = tile.first_output(block, Weights::kHalfN) + in_half;
    const float entry = load_float(view.type, row_of(view, tile.expert, min(output, outputs - 1)));
    held[block][j] = output < outputs ? entry : 0.f;
  }
  CUTE_UNROLL
  for (int block = 0; block < 2; ++block) {
    CUTE_UNROLL
    for (int i = 0; i < Acc::kValues; ++i) {
      const int like = Acc::first_in_weight_row(i);
      if (i == like) {
        entries[i] =
            Acc::kSwapped ? held[block][i / 2] : __shfl_sync(kWholeWarp, held[block][i / 16], acc.weight_row(0, i));
      }
      use(acc.values[block][i], entries[like]);
    }
  }
}

// Asks for the scales that the epilogue will need, a weight row's by each consumer thread.
template <int kHalfN>
CUTE_DEVICE void prefetch_row_scales(const Params& params, const Tile& tile, int half) {
  const int output =
      min(tile.first_output(half, kHalfN) + threadIdx.x % kHalfN, params.gemms[tile.is_down()].outputs - 1);
  prefetch_to_l1(row_of(params.layer.projections[tile.projection(half)].*kSumScales, tile.expert, output));
}

template <class Weights, class Acc>
CUTE_DEVICE void multiply_tile(const Params& params, Pipeline<Weights>& pipeline, Acc& acc,
                               typename Weights::Staging& staging) {
  constexpr int kHalfN = Weights::kHalfN;
  const int steps = params.gemms[pipeline.tile().is_down()].steps;
  const typename Weights::Consumer consumer(params, pipeline.tile(), acc.warpgroup);
  if (kRowScales) prefetch_row_scales<kHalfN>(params, pipeline.tile(), acc.warpgroup);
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
  if (kRowScales) {
    with_entries<Weights>(params, tile, kSumScales, consumer, acc, [](float& value, float scale) { value *= scale; });
  }
  if (params.layer.projections[tile.projection(0)].bias.data) {
    with_entries<Weights>(params, tile, &Projection::bias, consumer, acc,
                          [](float& value, float bias) { value += bias; });
  }
  if (tile.is_down()) return consumer.store_down(params, tile, acc, staging);

  // Kernels of short tiles have no registers for it.
  if constexpr (Weights::Inputs::kScaling == Scaling::none && Weights::kMaxRows > kShortBlockM) {
    if (params.call.kept) consumer.store_kept(params, tile, acc, staging);
  }
  if (tile.job == kGateUp) {
    activate_gated(params.layer.activation, acc.values[0], acc.values[1]);
  } else {
    CUTE_UNROLL
    for (auto& block : acc.values) activate(params.layer.activation, block);
  }
  consumer.store_activated(params, tile, tile.first_output(0, kHalfN), acc, staging);
  if (tile.job == kUp && tile.first_output(1, kHalfN) < params.layer.intermediate) {
    CUTE_UNROLL
    for (int i = 0; i < Acc::kValues; ++i) acc.values[0][i] = acc.values[1][i];
    consumer.store_activated(params, tile, tile.first_output(1, kHalfN), acc, staging);
  }
  announce(params, pipeline, tile, acc.warpgroup);
}

// Quantizes activated rows. The kConversionBlocks tiles of an M block share them out, a warp to a row.
template <class Weights>
CUTE_DEVICE void convert_tile(const Params& params, Pipeline<Weights>& pipeline, int warpgroup) {
  const Tile tile = pipeline.tile();
  pipeline.consumer_release();
  const int first = tile.n_block * kConsumerWarps + uniform(threadIdx.x / 32 % kConsumerWarps);
  for (int row = first; row < tile.rows; row += params.jobs[kConversion].n_blocks * kConsumerWarps) {
    RowScaledInputs::convert_activated(params.conversion, tile.first_row + row);
  }
  announce(params, pipeline, tile, warpgroup);
}

template <class Weights>
CUTE_DEVICE void run_consumer(const Params& params, SharedStorage<Weights>& shared, int warpgroup) {
  Pipeline<Weights> pipeline(params, shared);
  if (Weights::kTakesTurns && warpgroup == 1) pass_turn(warpgroup);
  while (true) {
    pipeline.consumer_wait();
    if (pipeline.tile().rows == 0) break;
    if (kConvertsRows<Weights> && pipeline.tile().job == kConversion) {
      convert_tile(params, pipeline, warpgroup);
    } else {
      with_accumulators<Weights>(pipeline.tile().rows, [&](auto acc) __attribute__((always_inline)) {
        acc.warpgroup = warpgroup;
        multiply_tile(params, pipeline, acc, shared.staging);
      });
    }
    // Unless ptxas sees that the warp has come together again, it uses no uniform registers in the whole loop.
    __syncwarp();
  }
  if (Weights::kTakesTurns && warpgroup == 0) await_turn(warpgroup);  // so that no barrier is left half full
}

template <class Weights>
__global__ void __launch_bounds__(3 * kWarpgroup, SharedStorage<Weights>::kBlocksPerSm)
    grouped_gemm(const __grid_constant__ Params params) {
  using Storage = SharedStorage<Weights>;
  constexpr int kRegisters = Storage::kBlocksPerSm == 1 ? 504 : 240;  // of a thread in each warpgroup, together
  constexpr int kConsumerRegisters = (kRegisters - Weights::kProducerRegisters) / 2;
  static_assert(Weights::kProducerRegisters % 8 == 0 && kConsumerRegisters % 8 == 0, "setmaxnreg counts in eights");
  static_assert(Weights::kMaxRows >= kShortBlockM && kTallBlockM % Weights::kMaxRows == 0,
                "the producer halves a tile's height down to kShortBlockM");
  static_assert(Weights::kMaxRows % Weights::kRowsPerShape == 0, "the scheduler shortens tiles by whole shapes");
  static_assert(Storage::kWeightRowBytes == 64 || Storage::kWeightRowBytes == kPanelWidth,
                "a stage holds a swizzled panel of each weight row, or a plain half of one");
  static_assert(!Weights::kPairs || Storage::kWeightRowBytes == kPanelWidth, "a pair's blocks share whole panels");
  static_assert(Weights::kBlockK * Weights::Inputs::kValueBytes % kPanelWidth == 0, "a step's inputs are whole panels");
  static_assert(Weights::kMaxStages >= 2 && 2 * Storage::stage_bytes(Weights::kMaxRows) <= sizeof(Storage::stages),
                "the producer must be able to fill one stage while the consumers read another");
  static_assert(sizeof(typename Weights::Scales) >= Weights::kWindows * 2 * Weights::kHalfN * Weights::kWindow,
                "TMA fills the windows");
  static_assert(Storage::kBlocksPerSm * (sizeof(Storage) + 1024) <= 228 * 1024, "the blocks must fit in an SM");

  extern __shared__ __align__(1024) uint8_t memory[];
  auto& shared = *reinterpret_cast<Storage*>(memory);
  if (threadIdx.x == 0) {
    for (int part = kWeights; part <= min(Weights::kWindows, kScales + has_zero_points(params.layer)); ++part) {
      for (const CUtensorMap& map : params.maps[part]) cute::prefetch_tma_descriptor(&map);
    }
    shared.initialize(runs_in_pairs<Weights>(params) ? kPair : 1);
  }
  __syncthreads();
  if (runs_in_pairs<Weights>(params)) cute::cluster_sync();
  const unsigned warp = uniform(threadIdx.x / 32);
  if (warp == 4 && params.jobs[kGateUp].n_blocks + params.jobs[kUp].n_blocks > 0) prefetch_first_weights(params);
  __syncwarp();
  cudaGridDependencySynchronize();

  if (warp < 4) {
    cutlass::arch::warpgroup_reg_dealloc<Weights::kProducerRegisters>();
    run_producer(params, shared, warp);
  } else {
    cutlass::arch::warpgroup_reg_alloc<kConsumerRegisters>();
    run_consumer(params, shared, warp / 4 - 1);
  }
  if (runs_in_pairs<Weights>(params)) {  // a block's barriers must last as long as the other arrives at them
    __syncwarp();
    cute::cluster_arrive_relaxed();
    cute::cluster_wait();
  }
}

}  // namespace moe
