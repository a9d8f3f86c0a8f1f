// The loading warpgroup: weights by TMA, and rows by cp.async, which can gather them.
#pragma once

#include <cute/arch/copy_sm80.hpp>
#include <cute/arch/copy_sm90_tma.hpp>

#include "pipeline.cuh"

namespace moe {

template <class T>
CUTE_DEVICE void copy_async(const void* from, void* to) {
  cute::SM80_CP_ASYNC_CACHEALWAYS<T>::copy(*static_cast<const T*>(from), *static_cast<T*>(to));
}

template <class Weights, Projection kProjection>
CUTE_DEVICE void load_tile(const Gemm& gemm, const CUtensorMap* maps, const Tile& tile, Ring<Weights>& ring) {
  // Eight threads copy a row's 128 bytes, so the warpgroup copies 16 rows at once.
  constexpr int kAtOnce = kWarpgroup / 8, kTurns = kRows / kAtOnce;
  const int thread = threadIdx.x, first = thread / 8, chunk = thread % 8;
  unsigned offsets[kTurns];  // a chunk of a batch is under 4 GiB
  CUTE_UNROLL
  for (int turn = 0; turn < kTurns; ++turn) {
    const int row = tile.first_row + min(first + turn * kAtOnce, tile.rows - 1);
    const unsigned source =
        kProjection == Projection::down ? row : unsigned(gemm.slot_of_row[row]) / gemm.slots_per_token;
    offsets[turn] = source * gemm.width + chunk * 16;
  }

  const int steps = blocks(gemm.width, kStep);
  const float* scale = gemm.input_scales + tile.first_scale(Weights::kScalesEachStep ? steps : 1, 0) + thread;
  // The last two warps fetch the halves' weight scales; the first has the TMA to issue.
  using Piece = typename Weights::ScalePiece;
  const int scale_half = thread / 32 % 2, first_output = tile.first_output<kProjection>(scale_half);
  const Matrices& matrices = gemm.halves[scale_half];
  const uint8_t* weight_scale =
      thread < 64 ? nullptr : Weights::find_scales(matrices, tile.expert, first_output, gemm.outputs - first_output);

  using Hint = cute::TMA::CacheHintSm90;
  const Hint hint = tile.expert_rows <= kRows ? Hint::EVICT_FIRST : Hint::EVICT_NORMAL;  // no other tile reads them
  CUTE_NO_UNROLL
  for (int step = 0; step < steps; ++step) {
    ring.wait_until_empty();
    auto& operands = ring.operands();
    auto& notes = ring.notes();
    if (thread == 0) {
      notes.tile = tile;
      ring.full().arrive_and_expect_tx(sizeof operands.weights);
      CUTE_UNROLL
      for (int half = 0; half < 2; ++half) {
        cute::SM90_TMA_LOAD_3D::copy(&maps[half], reinterpret_cast<uint64_t*>(&ring.full()), uint64_t(hint),
                                     operands.weights[half], step * Weights::kStepBytes,
                                     tile.first_output<kProjection>(half), tile.expert);
      }
    }

    // Columns past the edge become zeros. Nobody stores the sums of rows past the end, whatever they hold.
    const bool inside = step * kStep + chunk * 16 < gemm.width;
    const uint8_t* from = gemm.inputs + step * kStep;
    uint8_t* to = operands.inputs + first * kStep + swizzled(first, chunk);
    CUTE_UNROLL
    for (int turn = 0; turn < kTurns; ++turn) {
      if (turn % 2 == 0 && turn * kAtOnce >= tile.rows) break;
      cute::SM80_CP_ASYNC_CACHEGLOBAL_ZFILL<uint4>::copy(*reinterpret_cast<const uint4*>(from + offsets[turn]),
                                                         *reinterpret_cast<uint4*>(to + turn * kAtOnce * kStep),
                                                         inside);
    }

    if (thread < tile.rows && (Weights::kScalesEachStep || step == steps - 1)) {
      copy_async<float>(scale, &notes.input_scales[thread]);
    }
    if (Weights::kScalesEachStep) scale += tile.expert_rows;
    if (weight_scale != nullptr) {
      copy_async<Piece>(weight_scale + (step >> matrices.scale_shift) * matrices.scale_step_bytes,
                        reinterpret_cast<Piece*>(&notes.weight_scales[scale_half]) + thread % 32);
    }
    ring.pass_filled();
  }
}

// Blocks take tiles as they come free, because a tile's cost depends on its rows.
template <class Weights, Projection kProjection>
CUTE_DEVICE void load_tiles(const Gemm& gemm, const CUtensorMap* maps, Shared<Weights>& shared) {
  Ring<Weights> ring(shared);
  TileFinder finder(gemm, column_count(kProjection, gemm.outputs));
  int number = blockIdx.x;
  for (int turn = 0;; turn ^= 1) {
    const Tile tile = finder.find(number);
    if (tile.rows == 0) break;
    load_tile<Weights, kProjection>(gemm, maps, tile, ring);
    if (threadIdx.x == 0) shared.next_tile[turn] = gridDim.x + atomicAdd(gemm.tiles_taken, 1);
    sync(kLoaders, kWarpgroup);
    number = shared.next_tile[turn];
  }

  ring.wait_until_empty();
  if (threadIdx.x == 0) {
    ring.notes().tile.rows = 0;
    ring.full().arrive();
  }
  ring.pass_filled();
  asm volatile("cp.async.wait_all;" ::: "memory");
}

}  // namespace moe
