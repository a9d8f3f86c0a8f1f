// The loading warpgroup: weights by TMA, and rows by cp.async, which can gather them.
#pragma once

#include <cute/arch/copy_sm90_tma.hpp>

#include "pipeline.cuh"

namespace moe {

// Copies the first `bytes` of a T, and fills up with zeros. Small pieces stay in L1 for the steps that follow.
template <class T, bool kCached = sizeof(T) < 16>
CUTE_DEVICE void copy_async(const void* from, void* to, int bytes = sizeof(T)) {
  const uint32_t target = __cvta_generic_to_shared(to);
  if constexpr (kCached) {
    asm volatile("cp.async.ca.shared.global.L2::128B [%0], [%1], %2, %3;" ::"r"(target), "l"(from), "n"(sizeof(T)),
                 "r"(bytes));
  } else {
    asm volatile("cp.async.cg.shared.global.L2::128B [%0], [%1], 16, %2;" ::"r"(target), "l"(from), "r"(bytes));
  }
}

// Eight threads copy a row of a panel, so the warpgroup copies 16 rows at once.
template <int kPanels>
class RowLoader {
 public:
  CUTE_DEVICE RowLoader(const Work& work, const Tile& tile) {
    CUTE_UNROLL
    for (int turn = 0; turn < kTurns; ++turn) {
      offsets_[turn] = tile.source(work, first() + turn * kAtOnce) * unsigned(work.gemms[tile.is_down].input_bytes);
    }
  }

  // What lies past an edge becomes zeros.
  CUTE_DEVICE void copy(const Gemm& gemm, int rows, int step, uint8_t* stage) const {
    const int chunk = threadIdx.x % 8, byte = step * kPanels * kPanelWidth + 16 * chunk;
    const int rows_left = kPanels > 1 || byte < gemm.input_bytes ? rows - first() : 0;  // wide steps have whole groups
    const uint8_t* from = gemm.inputs + byte;
    uint8_t* to = stage + first() / 8 * kPanels * kPanelBytes + first() % 8 * kPanelWidth + swizzled(first(), chunk);
    CUTE_UNROLL
    for (int turn = 0; turn < kTurns; ++turn) {
      if ((turn == 2 || turn == 4) && turn * kAtOnce >= rows) break;
      const int size = turn * kAtOnce < rows_left ? 16 : 0;
      CUTE_UNROLL
      for (int panel = 0; panel < kPanels; ++panel) {
        copy_async<uint4>(from + offsets_[turn] + panel * kPanelWidth,
                          to + turn * kAtOnce * kPanels * kPanelWidth + panel * kPanelBytes, size);
      }
    }
  }

 private:
  static constexpr int kAtOnce = kWarpgroup / 8, kTurns = kRows / kAtOnce;
  static CUTE_DEVICE int first() { return threadIdx.x / 8; }

  unsigned offsets_[kTurns];  // a chunk of a batch is under 4 GiB
};

// Unlike atomicAdd, which the compiler shares out over a warp, it waits for its result only where that is used.
CUTE_DEVICE int take_tile(const Work& work) { return atomicInc(reinterpret_cast<unsigned*>(work.tiles_taken), INT_MAX); }

// Returns, in the first thread, the number of the block's next tile.
template <class Weights>
CUTE_DEVICE int load_tile(const Work& work, const Tile& tile, Ring<Weights>& ring) {
  const Gemm& gemm = work.gemms[tile.is_down];
  const RowLoader<Shared<Weights>::kPanels> rows(work, tile);
  const typename Weights::ScaleLoader scales(work, tile);
  using Hint = cute::TMA::CacheHintSm90;
  const Hint hint = tile.is_alone && !(work.flags & 8) ? Hint::EVICT_FIRST : Hint::EVICT_NORMAL;

  int next_tile = 0;
  CUTE_NO_UNROLL
  for (int step = 0; step < gemm.steps; ++step) {
    // Early enough to hide the atomic's latency; any earlier would keep the tile from a block that is free.
    if (threadIdx.x == 0 && step == max(gemm.steps - 2, 0)) next_tile = take_tile(work);
    ring.wait_until_empty();
    if (const int lines = work.flags >> 8; lines && step * Weights::kStepBytes % (lines * 128) == 0) {
      const int shift = __ffs(lines) - 1, byte = step * Weights::kStepBytes + (threadIdx.x & (lines - 1)) * 128;
      for (int half = 0; half < 2; ++half) {
        const Matrices& of = work.layer.matrices[tile.matrix(half)];
        if (byte >= gemm.steps * Weights::kStepBytes) break;
        CUTE_NO_UNROLL
        for (int row = threadIdx.x >> shift; row < kHalf; row += kWarpgroup >> shift) {
          const uint8_t* at = of.data + tile.expert * of.expert_bytes + (tile.first_output(half) + row) * of.row_bytes + byte;
          if (!(work.flags & 32)) asm volatile("prefetch.global.L2 [%0];" ::"l"(at));
          else if ((threadIdx.x & (lines - 1)) == 0) asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(at), "r"(min(lines * 128, gemm.steps * Weights::kStepBytes - byte)));
        }
      }
    }
    if (threadIdx.x == 0) {
      ring.tile() = tile;
      ring.full().arrive_and_expect_tx(Shared<Weights>::kWeightBytes);
      CUTE_UNROLL
      for (int half = 0; half < 2; ++half) {
        cute::SM90_TMA_LOAD_3D::copy(&work.maps[tile.matrix(half)], reinterpret_cast<uint64_t*>(&ring.full()),
                                     uint64_t(hint), ring.weights() + half * kHalf * Weights::kStepBytes,
                                     step * Weights::kStepBytes, tile.first_output(half), tile.expert);
      }
    }
    rows.copy(gemm, tile.rows, step, ring.inputs());
    scales.copy(work, tile, step, ring.scales());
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
    const Tile tile = finder.find(shared.next_tile[turn]);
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
