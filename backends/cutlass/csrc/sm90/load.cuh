// The loading warpgroup: weights by TMA, and rows by cp.async, which can gather them.
#pragma once

#include <cute/arch/copy_sm90_tma.hpp>

#include "copy.cuh"
#include "pipeline.cuh"

namespace moe {

using Hint = cute::TMA::CacheHintSm90;

// So many bytes of each of the tile's weight rows, or of their scales.
template <int kBytes>
CUTE_DEVICE void load_halves(const CUtensorMap (&maps)[3], const Tile& tile, int first_byte, Hint hint,
                             cutlass::arch::ClusterTransactionBarrier& full, uint8_t* to) {
  for (int half : {0, 1}) {
    cute::SM90_TMA_LOAD_3D::copy(&maps[tile.matrix(half)], reinterpret_cast<uint64_t*>(&full), uint64_t(hint),
                                 to + half * kHalf * kBytes, first_byte, tile.first_output(half), tile.expert);
  }
}

// Eight threads copy a row of a panel, so the warpgroup copies 16 rows at once.
template <class Weights>
class RowLoader {
 public:
  CUTE_DEVICE RowLoader(const Work& work, const Tile& tile) {
    const Gemm& gemm = work.gemms[tile.is_down];
    const int first = threadIdx.x / 8, chunk = threadIdx.x % 8;
    CUTE_UNROLL
    for (int turn = 0; turn < kTurns; ++turn) sources_[turn] = tile.source(work, first + turn * kAtOnce);
    from_ = gemm.inputs + 16 * chunk, row_bytes_ = gemm.input_bytes, bytes_left_ = row_bytes_ - 16 * chunk;
    to_ = first / 8 * kPanels * kPanelBytes + first % 8 * kPanelWidth + swizzled(first, chunk);
    rows_left_ = tile.rows - first;
    keep(from_, row_bytes_, to_, rows_left_);
  }

  // What lies past an edge becomes zeros.
  CUTE_DEVICE void copy_next(int rows, uint8_t* stage) {
    CUTE_UNROLL
    for (int turn = 0; turn < kTurns; ++turn) {
      if (turn > 0 && (turn % 2 == 0 || kTurns == 2) && turn * kAtOnce >= rows) break;
      const uint8_t* from = advanced(from_, sources_[turn], row_bytes_);
      CUTE_UNROLL
      for (int panel = 0; panel < kPanels; ++panel) {
        const bool is_whole =
            Weights::Inputs::kConverted && panel * kPanelWidth < kGroup * Weights::Inputs::kValueBytes;
        copy_async<uint4>(from + panel * kPanelWidth, stage + to_ + turn * kAtOnce * kStepBytes + panel * kPanelBytes,
                          turn * kAtOnce < rows_left_ && (is_whole || panel * kPanelWidth < bytes_left_));
      }
    }
    from_ += kStepBytes, bytes_left_ -= kStepBytes;
  }

 private:
  static constexpr int kPanels = Shared<Weights>::kPanels, kStepBytes = kPanels * kPanelWidth;
  static constexpr int kAtOnce = kWarpgroup / 8, kTurns = Weights::kMostRows / kAtOnce;

  const uint8_t* from_;
  int sources_[kTurns], row_bytes_, to_, rows_left_, bytes_left_;
};

// Unlike atomicAdd, which the compiler shares out over a warp, it waits for its result only where that is used.
CUTE_DEVICE int take_tile(const Work& work) {
  return atomicInc(reinterpret_cast<unsigned*>(work.tiles_taken), INT_MAX);
}

// Returns, in the first thread, the number of the block's next tile.
template <class Weights>
CUTE_DEVICE int load_tile(const Work& work, const Tile& tile, Ring<Weights>& ring) {
  const int steps = work.gemms[tile.is_down].steps;
  RowLoader<Weights> rows(work, tile);
  typename Weights::ScaleLoader scales(work, tile);
  const Hint hint = tile.is_alone && Weights::kEvictsFirst ? Hint::EVICT_FIRST : Hint::EVICT_NORMAL;
  constexpr int kStride = Weights::kStepsPerStage;

  int next_tile = 0;
  CUTE_NO_UNROLL
  for (int step = 0; step < steps; step += kStride) {
    // Early enough to hide the atomic's latency; any earlier would keep the tile from a block that is free.
    if (threadIdx.x == 0 && step == max(steps - 2, 0) / kStride * kStride) next_tile = take_tile(work);
    ring.wait_until_empty();
    if (threadIdx.x == 0) {
      if (step == 0 || step + kStride >= steps) ring.tile() = tile;
      ring.full().arrive_and_expect_tx(Shared<Weights>::kWeightBytes + 2 * kHalf * Weights::kScaleWindow);
      load_halves<Shared<Weights>::kWeightRowBytes>(work.maps, tile, step * Weights::kStepBytes, hint, ring.full(),
                                                    ring.weights());
    }
    scales.copy_next(work, tile, ring, step);
    rows.copy_next(tile.rows, ring.inputs());
    ring.pass_filled();
  }
  return next_tile;
}

// Blocks take tiles as they come free, because a tile's cost depends on its rows. Where tiles wait for each other,
// the first is taken so too: a block that the GPU has no room for yet must hold none.
template <class Weights>
CUTE_DEVICE void load_tiles(const Work& work, Shared<Weights>& shared) {
  Ring<Weights> ring(work, shared);
  TileFinder finder(work);
  int number = threadIdx.x == 0 ? take_tile(work) : 0;
  for (int turn = 0;; turn ^= 1) {
    if (threadIdx.x == 0) shared.next_tile[turn] = number;
    sync(kLoaders, kWarpgroup);
    const Tile tile = finder.find(uniform(shared.next_tile[turn]));
    if (tile.rows == 0) break;
    number = load_tile(work, tile, ring);
  }

  ring.wait_until_empty();
  if (threadIdx.x == 0) {
    ring.tile().rows = 0;
    ring.full().arrive();
  }
  ring.pass_filled();
  asm volatile("cp.async.wait_all;" ::: "memory");
}

}  // namespace moe
