// 4-bit weights, which reach wgmma through registers. So a thread may take any four of a tile's weight rows, and takes
// those that let it store its results straight from its registers.
#pragma once

#include "pipeline.cuh"

namespace moe {

constexpr int kNibbleStepBytes = kGroup / 2;

struct NoStaging {};

// A thread's weight rows: two in each block. Neighbouring quads read rows of opposite parity, and so different banks.
struct WeightRows {
  int first, block_stride, pair_stride;

  // Four neighbours.
  static CUTE_DEVICE WeightRows of_down(int warpgroup) {
    const int quad = 32 * warpgroup + threadIdx.x % kWarpgroup / 4;
    return {4 * quad + quad % 2, 2, quad % 2 ? -1 : 1};
  }

  CUTE_DEVICE int operator()(int block, int which) const { return first + block * block_stride + which * pair_stride; }

  // The thread's 32 weights of a step.
  CUTE_DEVICE void load(const uint8_t* weights, int block, int which, uint32_t (&words)[4]) const {
    const uint4 four = reinterpret_cast<const uint4*>(weights + (*this)(block, which) * kNibbleStepBytes)[threadIdx.x % 4];
    words[0] = four.x, words[1] = four.y, words[2] = four.z, words[3] = four.w;
  }
};

// Calls `store` with each of the thread's rows that exists, and the index of the first of its two values in a block.
template <class Sums, class Function>
CUTE_DEVICE void for_each_row(const Tile& tile, const Sums& sums, Function store) {
  CUTE_UNROLL
  for (int i = 0; i < Sums::kValues; ++i) {
    if (i % 4 < 2 && sums.row(i) < tile.rows) store(sums.row(i), i);
  }
}

// Stores the sums of WeightRows::of_down in 16 bits. Eight lanes fill two sectors.
template <Number kType, class Sums>
CUTE_DEVICE void store_fours(const Gemm& gemm, const Tile& tile, const Sums& sums) {
  const WeightRows rows = WeightRows::of_down(sums.warpgroup);
  const int first = rows.first / 4 * 4, in_order = rows.pair_stride > 0 ? 0x3210 : 0x1032;
  if (tile.first_output(0) + first >= gemm.outputs) return;
  uint16_t* out = static_cast<uint16_t*>(gemm.out) + int64_t(tile.first_row) * gemm.out_width +
                  (tile.column - gemm.first_column) * 2 * kHalf + first;
  for_each_row(tile, sums, [&](int row, int i) {
    auto pair = [&](const float* block) { return __byte_perm(pack(kType, block[i], block[i + 2]), 0, in_order); };
    *reinterpret_cast<uint2*>(out + row * gemm.out_width) = {pair(sums.values[0]), pair(sums.values[1])};
  });
}

}  // namespace moe
