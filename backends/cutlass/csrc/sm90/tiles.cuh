// How the work is cut into tiles, and which tile a block takes next.
#pragma once

#include <cute/tensor.hpp>

#include "arguments.cuh"

namespace moe {

enum class Projection { gate_up, down };

// A tile is two halves of kHalf weight rows, times up to kRows sorted rows, taken kStep inputs at a step.
// The halves are a scale block of gate and the same one of up, or two neighbouring blocks of down.
constexpr int kHalf = 128, kRows = 128, kStep = 128;
constexpr int kWarpgroup = 128;
constexpr unsigned kWholeWarp = ~0u;

CUTE_HOST_DEVICE constexpr int blocks(int size, int block) { return (size + block - 1) / block; }

struct Tile {
  int expert, column;
  int first_row, rows;  // no rows: the work is done
  int expert_first_row, expert_rows;

  template <Projection projection>
  CUTE_DEVICE int first_output(int half) const {
    return (projection == Projection::down ? 2 * column + half : column) * kHalf;
  }

  // Each expert's scales are [groups, its rows], so a tile's scales for one group lie side by side.
  CUTE_DEVICE int64_t first_scale(int groups, int group) const {
    return int64_t(expert_first_row) * groups + int64_t(group) * expert_rows + (first_row - expert_first_row);
  }
};

CUTE_HOST_DEVICE int column_count(Projection projection, int outputs) {
  return blocks(outputs, projection == Projection::down ? 2 * kHalf : kHalf);
}

// Finds tiles by rising number. A warp holds 32 experts at a time, one in each lane.
class TileFinder {
 public:
  CUTE_DEVICE TileFinder(const Gemm& gemm, int columns) : gemm_(gemm), columns_(columns) {}

  CUTE_DEVICE Tile find(int number) {
    while (number >= __shfl_sync(kWholeWarp, end_, 31)) {
      if (first_expert_ + 32 >= gemm_.experts) return Tile{};
      take_next_experts();
    }
    const int lane = __ffs(__ballot_sync(kWholeWarp, number < end_)) - 1;
    const int first_row = __shfl_sync(kWholeWarp, first_row_, lane), rows = __shfl_sync(kWholeWarp, rows_, lane);
    const int row_blocks = blocks(rows, kRows);
    const int place = number - (__shfl_sync(kWholeWarp, end_, lane) - row_blocks * columns_);

    // A band of row blocks takes each column together, so that they share its weights in L2.
    const int band_start = place / (kBand * columns_) * kBand, in_band = place - band_start * columns_;
    const int height = min(row_blocks - band_start, kBand);
    const int skipped = (band_start + in_band % height) * kRows;
    return Tile{first_expert_ + lane,       in_band / height, first_row + skipped,
                min(rows - skipped, kRows), first_row,        rows};
  }

 private:
  static constexpr int kBand = 16;

  CUTE_DEVICE void take_next_experts() {
    const int lane = threadIdx.x % 32, tiles_before = __shfl_sync(kWholeWarp, end_, 31);
    first_expert_ += 32;
    first_row_ = gemm_.bounds[min(first_expert_ + lane, gemm_.experts)];
    rows_ = gemm_.bounds[min(first_expert_ + lane + 1, gemm_.experts)] - first_row_;
    end_ = blocks(rows_, kRows) * columns_;
    for (int distance = 1; distance < 32; distance *= 2) {
      const int earlier = __shfl_up_sync(kWholeWarp, end_, distance);
      if (lane >= distance) end_ += earlier;
    }
    end_ += tiles_before;
  }

  const Gemm& gemm_;
  const int columns_;
  int first_expert_ = -32;
  int first_row_ = 0, rows_ = 0, end_ = 0;  // of this lane's expert; end_ is one past its last tile's number
};

// A thread's part of a tile's sums. Each of the two multiplying warpgroups holds two blocks of 64 x kWidth.
// Unswapped, a warpgroup has 64 of the rows. Swapped, the weights are wgmma's left operand and the rows its right
// one, whose width can be small. Either way a thread holds the gate and the up value of the same place.
template <Projection kProjection, bool swapped, int width>
struct Sums {
  static constexpr bool kSwapped = swapped;
  static constexpr int kWidth = width, kValues = width / 2;

  float values[2][kValues] = {};
  int warpgroup;

  CUTE_DEVICE int half(int block) const { return kSwapped && kProjection == Projection::down ? warpgroup : block; }

  // Within its half.
  CUTE_DEVICE int first_output(int block) const {
    return !kSwapped ? 0 : 64 * (kProjection == Projection::down ? block : warpgroup);
  }
  CUTE_DEVICE int output(int block, int i) const { return first_output(block) + (kSwapped ? left(i) : right(i)); }

  // Within the tile.
  CUTE_DEVICE int first_row() const { return kSwapped ? 0 : 64 * warpgroup; }
  CUTE_DEVICE int row(int i) const { return first_row() + (kSwapped ? right(i) : left(i)); }

 private:
  // Where wgmma leaves a thread's i'th value.
  static CUTE_DEVICE int left(int i) { return threadIdx.x / 32 % 4 * 16 + threadIdx.x % 32 / 4 + i / 2 % 2 * 8; }
  static CUTE_DEVICE int right(int i) { return i / 4 * 8 + threadIdx.x % 4 * 2 + i % 2; }
};

}  // namespace moe
