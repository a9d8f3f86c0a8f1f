// The loading warpgroup: weights by TMA, and rows by cp.async, which can gather them.
#pragma once

#include <cute/arch/copy_sm90_tma.hpp>

#include "copy.cuh"
#include "finder.cuh"
#include "pipeline.cuh"

namespace moe {

using Hint = cute::TMA::CacheHintSm90;

// In this form ptxas sees that it is one thread. Otherwise it wraps each TMA instruction in a loop over the lanes.
template <class Function>
CUTE_DEVICE void as_one_of_warp(bool is_this_warp, Function act) {
  if (!is_this_warp) return;
  if (cute::elect_one_sync()) act();
}

// So many bytes of each of the tile's weight rows, or of their scales.
template <int kBytes>
CUTE_DEVICE void load_halves(const CUtensorMap (&maps)[3], const Tile& tile, int first_byte, Hint hint,
                             cutlass::arch::ClusterTransactionBarrier& full, uint8_t* to) {
  for (int half : {0, 1}) {
    cute::SM90_TMA_LOAD_3D::copy(&maps[tile.matrix(half)], reinterpret_cast<uint64_t*>(&full), uint64_t(hint),
                                 to + half * kHalf * kBytes, first_byte, tile.first_output(half), tile.expert);
  }
}

// Eight threads copy a row of a panel, so the warpgroup copies 16 rows at once. A step must take it less time than it
// takes the tensor cores, which a few branches here are enough to undo.
template <class Weights, int kHeight>
class RowLoader {
 public:
  CUTE_DEVICE RowLoader(const Work& work, const Tile& tile) {
    const Gemm& gemm = work.gemms[tile.is_down()];
    const int first = threadIdx.x / 8, chunk = threadIdx.x % 8;
    CUTE_UNROLL
    for (int turn = 0; turn < kTurns; ++turn) {
      offsets_[turn] = tile.source(work, first + turn * kAtOnce) * unsigned(gemm.input_bytes) + 16 * chunk;
    }
    to_ = opaque(first / 8 * kPanels * kPanelBytes + first % 8 * kPanelWidth + swizzled(first, chunk));
    from_ = gemm.inputs, rows_left_ = tile.rows - first, bytes_left_ = gemm.input_bytes - 16 * chunk;
    keep(rows_left_);
  }

  // What lies past an edge becomes zeros.
  CUTE_DEVICE void copy_next(uint8_t* stage) {
    CUTE_UNROLL
    for (int turn = 0; turn < kTurns; ++turn) {
      CUTE_UNROLL
      for (int panel = 0; panel < kPanels; ++panel) {
        const bool is_whole =
            Weights::Inputs::kConverted && panel * kPanelWidth < kGroup * Weights::Inputs::kValueBytes;
        copy_async<uint4>(from_ + offsets_[turn] + panel * kPanelWidth,
                          stage + to_ + turn * kAtOnce * kStepBytes + panel * kPanelBytes,
                          turn * kAtOnce < rows_left_ && (is_whole || panel * kPanelWidth < bytes_left_));
      }
    }
    from_ += kStepBytes, bytes_left_ -= kStepBytes;
    keep(from_);
  }

 private:
  static constexpr int kPanels = Shared<Weights>::kPanels, kStepBytes = kPanels * kPanelWidth;
  static constexpr int kAtOnce = kWarpgroup / 8, kTurns = kHeight / kAtOnce;

  const uint8_t* from_;
  unsigned offsets_[kTurns];  // a call's rows take under 4 GiB
  int to_, rows_left_, bytes_left_;
};

constexpr int kTaker = kWarpgroup - 1;  // the first warp has enough to do

// Unlike atomicAdd, which the compiler shares out over a warp, it waits for its result only where that is used.
CUTE_DEVICE int take_tile(const Work& work) {
  return atomicInc(reinterpret_cast<unsigned*>(work.tiles_taken), INT_MAX);
}

// Returns, in kTaker, the number of the block's next tile.
template <class Weights, int kHeight = Weights::kMostRows>
CUTE_DEVICE int load_tile(const Work& work, const Tile& tile, Ring<Weights>& ring, int warp) {
  if constexpr (kHeight > kShortRows) {
    if (tile.rows <= kHeight / 2) return load_tile<Weights, kHeight / 2>(work, tile, ring, warp);
  }
  const int steps = work.gemms[tile.is_down()].steps;
  RowLoader<Weights, kHeight> rows(work, tile);
  typename Weights::ScaleLoader scales(work, tile, warp);
  const Hint hint = tile.is_alone && work.gemms[tile.is_down()].evicts_first ? Hint::EVICT_FIRST : Hint::EVICT_NORMAL;
  constexpr int kStride = Weights::kStepsPerStage;

  // Early enough to hide the atomic's latency; any earlier would keep the tile from a block that is free.
  const int taking_step = warp == kTaker / 32 ? max(steps - 2, 0) / kStride * kStride : -1;
  int next_tile = 0;
  CUTE_NO_UNROLL
  for (int step = 0; step < steps; step += kStride) {
    if (step == taking_step && threadIdx.x == kTaker) next_tile = take_tile(work);
    ring.wait_until_empty();
    as_one_of_warp(warp == 0, [&] {
      if (step == 0 || step + kStride >= steps) ring.tile() = tile;
      ring.full().arrive_and_expect_tx(Shared<Weights>::kWeightBytes + 2 * kHalf * Weights::kScaleWindow);
      load_halves<Shared<Weights>::kWeightRowBytes>(work.maps, tile, step * Weights::kStepBytes, hint, ring.full(),
                                                    ring.weights());
    });
    rows.copy_next(ring.inputs());
    scales.copy_next(work, tile, ring, step);
    ring.pass_filled();
  }
  return next_tile;
}

// A stage with nothing in it but the tile.
template <class Weights>
CUTE_DEVICE void pass_on(const Tile& tile, Ring<Weights>& ring) {
  ring.wait_until_empty();
  if (threadIdx.x == 0) {
    ring.tile() = tile;
    ring.full().arrive();
  }
  ring.pass_filled();
}

// Blocks take tiles as they come free, because a tile's cost depends on its rows. Where tiles wait for each other,
// the first is taken so too: a block that the GPU has no room for yet must hold none.
template <class Weights>
CUTE_DEVICE void load_tiles(const Work& work, Shared<Weights>& shared, int warp) {
  Ring<Weights> ring(work, shared);
  TileFinder<Weights> finder(work);
  int number = threadIdx.x == kTaker ? take_tile(work) : 0;
  for (int turn = 0;; turn ^= 1) {
    if (threadIdx.x == kTaker) shared.next_tile[turn] = number;
    sync(kLoaders, kWarpgroup);
    const Tile tile = finder.find(uniform(shared.next_tile[turn]));
    if (tile.rows == 0) break;
    if (kConvertsRows<Weights> && tile.job == kConversion) {
      pass_on(tile, ring);
      if (threadIdx.x == kTaker) number = take_tile(work);
    } else {
      number = load_tile(work, tile, ring, warp);
    }
    __syncwarp();
  }
  pass_on(Tile{}, ring);
  asm volatile("cp.async.wait_all;" ::: "memory");
}

}  // namespace moe
