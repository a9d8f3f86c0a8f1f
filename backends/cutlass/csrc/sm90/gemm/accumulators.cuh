// Where a tile's fp32 results lie in the consumers' registers.
#pragma once

#include "tiles.cuh"

namespace moe {

// A thread's part of a tile. Each of the two consumer warpgroups holds two blocks of 64 x kWidth.
// Unswapped, a warpgroup has 64 of the rows. Swapped, the weights are wgmma's left operand and the rows its right
// one, whose width can be small. Either way a thread holds the gate and the up value of the same place.
// Of a tall tile, which is swapped, the blocks are 32 x kWidth. One instruction makes both, eight rows of each in turn.
template <bool swapped, int width, bool tall = false>
struct Accumulators {
  static constexpr bool kSwapped = swapped;
  static constexpr int kLeftRows = tall ? 1 : 2;  // that a thread has of a block
  static constexpr int kWidth = width, kValues = kLeftRows * width / 4;

  float values[2][kValues] = {};
  int warpgroup;

  // Returns the n'th sum of the instruction that makes both blocks.
  CUTE_DEVICE float& operator[](int n) {
    return tall ? values[n / 2 % 2][n / 4 * 2 + n % 2] : values[n / kValues][n % kValues];
  }

  // Among the tile's weight rows, where wgmma reads those from shared memory.
  CUTE_DEVICE int first_weight_row(int block) const { return block * kHalfN + (kSwapped ? 64 * warpgroup : 0); }
  CUTE_DEVICE int weight_row(int block, int i) const {
    return first_weight_row(block) + (kSwapped ? left(i) : right(i));
  }

  // Returns the first of the thread's values that has the same weight row as its i'th.
  static CUTE_DEVICE int first_in_weight_row(int i) { return !kSwapped ? i & ~2 : tall ? 0 : i & 2; }

  // Within the tile.
  CUTE_DEVICE int first_row() const { return kSwapped ? 0 : 64 * warpgroup; }
  CUTE_DEVICE int row(int i) const { return first_row() + (kSwapped ? right(i) : left(i)); }

 private:
  // Where wgmma leaves a thread's i'th value.
  static CUTE_DEVICE int left(int i) { return threadIdx.x / 32 % 4 * 16 + threadIdx.x % 32 / 4 + i / 2 % 2 * 8; }
  static CUTE_DEVICE int right(int i) { return i / (2 * kLeftRows) * 8 + threadIdx.x % 4 * 2 + i % 2; }
};

// Calls `use` with accumulators that hold the rows. Swapped ones double in width up to kRowsPerShape, and then grow by
// that. Tall ones start there.
template <class Weights, int kWidth = kHasTallTiles<Weights> ? Weights::kRowsPerShape : 16, class Function>
CUTE_DEVICE void with_accumulators(int rows, Function use) {
  if constexpr (kWidth == 16 && Weights::kMaxSwappedRows < Weights::kMaxRows) {
    if (rows > Weights::kMaxSwappedRows) return use(Accumulators<false, kHalfN>{});
  }
  if constexpr (kWidth < Weights::kMaxSwappedRows) {
    constexpr int kNext = kWidth < Weights::kRowsPerShape ? 2 * kWidth : kWidth + Weights::kRowsPerShape;
    if (rows > kWidth) return with_accumulators<Weights, kNext>(rows, use);
  }
  use(Accumulators<true, kWidth, kHasTallTiles<Weights>>{});
}

}  // namespace moe
