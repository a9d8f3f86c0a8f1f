// The producer warpgroup loads weights by TMA, and rows by cp.async, which can gather them.
#pragma once

#include <cute/arch/copy_sm90_tma.hpp>

#include "../ptx/copy.cuh"
#include "pipeline.cuh"
#include "scheduler.cuh"

namespace moe {

using Hint = cute::TMA::CacheHintSm90;

// Copies so many bytes of each of the tile's weight rows, or of their scales.
template <int kHalfN, int kBytes>
CUTE_DEVICE void load_halves(const CUtensorMap (&maps)[3], const Tile& tile, int first_byte, Hint hint,
                             cutlass::arch::ClusterTransactionBarrier& full, uint8_t* to) {
  for (int half : {0, 1}) {
    cute::SM90_TMA_LOAD_3D::copy(&maps[tile.projection(half)], reinterpret_cast<uint64_t*>(&full), uint64_t(hint),
                                 to + half * kHalfN * kBytes, first_byte, tile.first_output(half, kHalfN), tile.expert);
  }
}

// Copies one half of a step's weights into the stages of both blocks. The other block copies the other half.
CUTE_DEVICE void load_half_for_both(const CUtensorMap (&maps)[3], const Tile& tile, int first_byte,
                                    cutlass::arch::ClusterTransactionBarrier& full, uint8_t* to) {
  const int half = cute::block_rank_in_cluster();
  cute::SM90_TMA_LOAD_MULTICAST_3D::copy(&maps[tile.projection(half)], reinterpret_cast<uint64_t*>(&full), kBothBlocks,
                                         uint64_t(Hint::EVICT_NORMAL), to + half * kHalfN * kPanelWidth, first_byte,
                                         tile.first_output(half, kHalfN), tile.expert);
}

// Eight threads copy a row of a panel, so the warpgroup copies 16 rows at once. A step must take it less time than it
// takes the tensor cores, which a few branches here are enough to undo.
template <class Weights, int kHeight>
class RowLoader {
 public:
  CUTE_DEVICE RowLoader(const Params& params, const Tile& tile) {
    const Gemm& gemm = params.gemms[tile.is_down()];
    const int first = threadIdx.x / 8, chunk = threadIdx.x % 8;
    CUTE_UNROLL
    for (int iter = 0; iter < kIters; ++iter) {
      offsets_[iter] = tile.source(params, first + iter * kAtOnce) * unsigned(gemm.input_bytes) + 16 * chunk;
    }
    to_ = opaque(first / 8 * kPanels * kPanelBytes + first % 8 * kPanelWidth + swizzled(first, chunk));
    from_ = gemm.inputs, rows_left_ = tile.rows - first, bytes_left_ = gemm.input_bytes - 16 * chunk;
    keep(rows_left_);
  }

  // What lies past an edge becomes zeros.
  CUTE_DEVICE void copy_next(uint8_t* stage) {
    CUTE_UNROLL
    for (int iter = 0; iter < kIters; ++iter) {
      CUTE_UNROLL
      for (int panel = 0; panel < kPanels; ++panel) {
        const bool is_whole =
            Weights::Inputs::kConverted && panel * kPanelWidth < kGroupSize * Weights::Inputs::kValueBytes;
        copy_async<uint4>(from_ + offsets_[iter] + panel * kPanelWidth,
                          stage + to_ + iter * kAtOnce * kBlockKBytes + panel * kPanelBytes,
                          iter * kAtOnce < rows_left_ && (is_whole || panel * kPanelWidth < bytes_left_));
      }
    }
    from_ += kBlockKBytes, bytes_left_ -= kBlockKBytes;
    keep(from_);
  }

 private:
  static constexpr int kPanels = SharedStorage<Weights>::kPanels, kBlockKBytes = kPanels * kPanelWidth;
  static constexpr int kAtOnce = kWarpgroup / 8, kIters = kHeight / kAtOnce;

  const uint8_t* from_;
  unsigned offsets_[kIters];  // a call's rows take under 4 GiB
  int to_, rows_left_, bytes_left_;
};

constexpr int kTaker = kWarpgroup - 1;  // the first warp has enough to do

// Unlike atomicAdd, which the compiler shares out over a warp, it waits for its result only where that is used.
template <class Weights>
CUTE_DEVICE int take_tile(const Params& params) {
  if (Weights::kPairs && cute::block_rank_in_cluster() > 0) return 0;  // the first block draws for both
  return atomicInc(reinterpret_cast<unsigned*>(params.tiles_taken), INT_MAX);
}

// Returns, in kTaker, the number of the block's next tile.
template <class Weights, int kHeight = Weights::kMaxRows>
CUTE_DEVICE int load_tile(const Params& params, const Tile& tile, Pipeline<Weights>& pipeline, int warp) {
  if constexpr (kHeight > kShortBlockM) {
    if (tile.rows <= kHeight / 2) return load_tile<Weights, kHeight / 2>(params, tile, pipeline, warp);
  }
  const int steps = params.gemms[tile.is_down()].steps;
  RowLoader<Weights, kHeight> rows(params, tile);
  typename Weights::ScaleLoader scales(params, tile, warp);
  const Hint hint = tile.is_alone && params.gemms[tile.is_down()].evicts_first ? Hint::EVICT_FIRST : Hint::EVICT_NORMAL;
  constexpr int kStride = Weights::kStepsPerStage;

  // Early enough to hide the atomic's latency; any earlier would keep the tile from a block that is free.
  const int taking_step = warp == kTaker / 32 ? max(steps - 2, 0) / kStride * kStride : -1;
  int next_tile = 0;
  CUTE_NO_UNROLL
  for (int step = 0; step < steps; step += kStride) {
    if (step == taking_step && threadIdx.x == kTaker) next_tile = take_tile<Weights>(params);
    pipeline.producer_acquire();
    as_one_of_warp(warp == 0, [&] {
      if (step == 0 || step + kStride >= steps) pipeline.tile() = tile;
      // Nothing that a short tile's last stage fetches is left for another.
      const bool frees = Weights::kMaxRows == kShortBlockM && step + kStride >= steps && tile.is_alone;
      pipeline.full().arrive_and_expect_tx(SharedStorage<Weights>::kWeightBytes);
      const int first_byte = step * Weights::kBlockKBytes;
      if (Weights::kPairs && tile.is_paired) {
        return load_half_for_both(params.maps[kWeights], tile, first_byte, pipeline.full(), pipeline.weights());
      }
      load_halves<Weights::kHalfN, SharedStorage<Weights>::kWeightRowBytes>(params.maps[kWeights], tile, first_byte,
                                                                            frees ? Hint::EVICT_FIRST : hint,
                                                                            pipeline.full(), pipeline.weights());
    });
    rows.copy_next(pipeline.inputs());
    scales.copy_next(params, tile, pipeline, step);
    pipeline.producer_commit();
  }
  return next_tile;
}

// Fills a stage with nothing in it but the tile.
template <class Weights>
CUTE_DEVICE void send_empty_tile(const Tile& tile, Pipeline<Weights>& pipeline) {
  pipeline.producer_acquire();
  if (threadIdx.x == 0) {
    pipeline.tile() = tile;
    pipeline.full().arrive();
  }
  pipeline.producer_commit();
}

// Blocks take tiles as they come free, because a tile's cost depends on its rows. Where tiles wait for each other,
// the first is taken so too: a block that the GPU has no room for yet must hold none.
template <class Weights>
CUTE_DEVICE void run_producer(const Params& params, SharedStorage<Weights>& shared, int warp) {
  Pipeline<Weights> pipeline(params, shared);
  TileScheduler<Weights> scheduler(params);
  int number = threadIdx.x == kTaker ? take_tile<Weights>(params) : 0;
  for (unsigned turn = 0;; ++turn) {
    if (threadIdx.x == kTaker) {
      shared.next_tile[turn % 2] = runs_in_pairs<Weights>(params) ? shared.mailbox.share(number, turn) : number;
    }
    __syncwarp();
    sync(kProducers, kWarpgroup);
    const Tile tile = scheduler.find(uniform(shared.next_tile[turn % 2]));
    if (tile.rows == 0) break;
    if (kConvertsRows<Weights> && tile.job == kConversion) {
      send_empty_tile(tile, pipeline);
      if (threadIdx.x == kTaker) number = take_tile<Weights>(params);
    } else {
      number = load_tile(params, tile, pipeline, warp);
    }
    __syncwarp();
  }
  send_empty_tile(Tile{}, pipeline);
  asm volatile("cp.async.wait_all;" ::: "memory");
}

}  // namespace moe
