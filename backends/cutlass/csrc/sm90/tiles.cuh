// What a launch of the grouped GEMM does, how that is cut into tiles, and which tile a block takes next.
#pragma once

#include <cuda.h>

#include "sort.cuh"

namespace moe {

// A tile is two halves of kHalf weight rows, times up to kRows sorted rows.
// The halves are a block of gate and the same one of up, or two neighbouring blocks of down.
constexpr int kHalf = 128, kRows = 128, kShortRows = 32;
constexpr int kMultiplyingWarps = 8;

// One projection.
struct Gemm {
  const uint8_t* inputs;  // a row per token for gate and up, and the sorted rows for down
  const float* input_scales;
  void* out;  // a row for each sorted row, from `first_column` on
  float* out_scales;
  int input_bytes, scale_row_stride, scale_step_stride, out_width, out_scale_stride;
  int outputs, width, steps;
  int first_column, columns;  // of tiles; a launch may have none
};

struct Work {
  CUtensorMap maps[3], scale_maps[3];
  Layer layer;
  Gemm gemms[2];  // gate and up, and down
  Order order;
  int* tiles_taken;
  int* warps_done;  // with each expert's gate and up tiles, then with all; null unless down's are in the same launch
  int tile_rows, stages, stage_bytes;
  Number type;
};

struct Tile {
  int expert, column;
  int first_row, rows;  // no rows: the work is done
  int is_down;
  int is_alone;  // no other tile reads its weights

  CUTE_DEVICE int matrix(int half) const { return is_down ? 2 : half; }
  CUTE_DEVICE int first_output(int half) const { return (is_down ? 2 * column + half : column) * kHalf; }

  // The row of the inputs that a row of the tile reads. Rows past the end repeat the last.
  CUTE_DEVICE int source(const Work& work, int row) const {
    const int sorted = first_row + min(row, rows - 1);
    return is_down ? sorted : work.order.token_of_row[sorted];
  }
};

// Finds tiles by rising number: all of gate and up, then all of down. A warp holds 32 experts, one in each lane.
class TileFinder {
 public:
  CUTE_DEVICE explicit TileFinder(const Work& work) : work_(work), is_down_(work.gemms[0].columns == 0) {
    next_bound_ = bound_after(0);
  }

  // Waits until the tile's inputs are there. Only tiles of lower numbers write them, and those are all running.
  CUTE_DEVICE Tile find(int number) {
    while (number >= __shfl_sync(kWholeWarp, end_, 31)) {
      first_expert_ += 32;
      if (first_expert_ >= expert_count(work_.layer)) {
        if (is_down_ || work_.gemms[1].columns == 0) return Tile{};
        is_down_ = true, first_expert_ = 0;
        if (work_.warps_done) warps_awaited_ = __shfl_sync(kWholeWarp, end_, 31) * kMultiplyingWarps;
      }
      take_experts();
    }
    const int lane = __ffs(__ballot_sync(kWholeWarp, number < end_)) - 1;
    while (warps_awaited_ > 0 && !is_activated(lane)) continue;

    const Gemm& gemm = work_.gemms[is_down_];
    const int first_row = __shfl_sync(kWholeWarp, first_row_, lane), rows = __shfl_sync(kWholeWarp, rows_, lane);
    const int row_blocks = row_blocks_of(rows);
    const int place = number - (__shfl_sync(kWholeWarp, end_, lane) - row_blocks * gemm.columns);
    if (row_blocks == 1) return Tile{first_expert_ + lane, gemm.first_column + place, first_row, rows, is_down_, true};

    // A band of row blocks takes each column together, so that they share its weights in L2.
    const int band_start = unsigned(place) / (kBand * gemm.columns) * kBand;
    const unsigned in_band = place - band_start * gemm.columns, height = min(row_blocks - band_start, kBand);
    const int skipped = (band_start + in_band % height) * work_.tile_rows, column = in_band / height;
    return Tile{first_expert_ + lane,
                gemm.first_column + column,
                first_row + skipped,
                min(rows - skipped, work_.tile_rows),
                is_down_,
                false};
  }

 private:
  static constexpr int kBand = 16;

  CUTE_DEVICE int row_blocks_of(int rows) const { return (rows + work_.tile_rows - 1) >> (__ffs(work_.tile_rows) - 1); }

  CUTE_DEVICE void take_experts() {
    const int rows_before = first_expert_ > 0 ? __shfl_sync(kWholeWarp, first_row_ + rows_, 31) : 0;
    const int bound = next_bound_, previous = __shfl_up_sync(kWholeWarp, bound, 1);
    next_bound_ = bound_after(first_expert_ + 32 < expert_count(work_.layer) ? first_expert_ + 32 : 0);
    first_row_ = threadIdx.x % 32 > 0 ? previous : rows_before, rows_ = bound - first_row_;
    end_ = __shfl_sync(kWholeWarp, end_, 31) + sum_up_to_lane(row_blocks_of(rows_) * work_.gemms[is_down_].columns);
  }

  CUTE_DEVICE int bound_after(int first_expert) const {
    return work_.order.bounds[min(first_expert + int(threadIdx.x % 32) + 1, expert_count(work_.layer))];
  }

  // The other lanes look at the count over all experts. Once that is full, no tile has to ask again.
  CUTE_DEVICE bool is_activated(int lane) {
    const bool is_own = threadIdx.x % 32 == lane;
    const int* counter = work_.warps_done + (is_own ? first_expert_ + lane : expert_count(work_.layer));
    int done;
    asm volatile("ld.acquire.gpu.global.b32 %0, [%1];" : "=r"(done) : "l"(counter) : "memory");
    const int wanted = is_own ? row_blocks_of(rows_) * work_.gemms[0].columns * kMultiplyingWarps : warps_awaited_;
    if (__any_sync(kWholeWarp, !is_own && done == wanted)) warps_awaited_ = 0;
    return __any_sync(kWholeWarp, done == wanted);
  }

  const Work& work_;
  bool is_down_;
  int warps_awaited_ = 0;
  int first_expert_ = -32, next_bound_;     // which is loaded ahead
  int first_row_ = 0, rows_ = 0, end_ = 0;  // of this lane's expert; end_ is one past its last tile's number
};

// What a multiplying warp does once it has stored its part of a gate and up tile.
CUTE_DEVICE void announce_activated(const Work& work, const Tile& tile) {
  if (work.warps_done == nullptr) return;
  __syncwarp();
  const int lane = threadIdx.x % 32;
  int* counter = work.warps_done + (lane == 0 ? tile.expert : expert_count(work.layer));
  if (lane < 2) asm volatile("red.release.gpu.global.add.s32 [%0], 1;" ::"l"(counter) : "memory");
}

}  // namespace moe
