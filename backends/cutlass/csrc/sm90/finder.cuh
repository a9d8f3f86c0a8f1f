// Which tile a block takes next, and when it may start on it.
#pragma once

#include "tiles.cuh"

namespace moe {

// Finds tiles by rising number, job after job.
template <class Weights>
class TileFinder {
 public:
  CUTE_DEVICE explicit TileFinder(const Work& work) : work_(work), row_blocks_(work.order.totals->row_blocks) {}

  // Waits until the tile's inputs are there. Only tiles of lower numbers write them, and those are all running.
  CUTE_DEVICE Tile find(int number) {
    while (number - first_number_ >= row_blocks_ * job().columns) {
      if (job_ == kDown) return Tile{};
      first_number_ += row_blocks_ * job().columns, ++job_;
      must_ask_ = job().awaited.warps_done != nullptr;
    }
    int place, column;  // if tiles went row block by row block
    job().by_columns(place, column, number - first_number_);
    const Run run = work_.order.run_of_block[place];
    const int row_blocks = row_blocks_of(run.rows, tile_rows());
    while (must_ask_ && !is_ready(run.expert, row_blocks)) continue;
    if (row_blocks == 1) return Tile{run.expert, job().first_column + column, run.first_row, run.rows, job_, true};

    // A band of row blocks takes each column together, so that they share its weights in L2.
    const unsigned in_run = place - run.first_block, band_start = in_run / kBand * kBand;
    const unsigned in_band = in_run % kBand * job().columns + column, height = min(row_blocks - band_start, kBand);
    const int block = band_start + in_band % height;
    const int first = start_of(block, row_blocks, run.rows), end = start_of(block + 1, row_blocks, run.rows);
    return Tile{run.expert, job().first_column + int(in_band / height), run.first_row + first, end - first, job_,
                false};
  }

 private:
  static constexpr int kBand = 16;

  CUTE_DEVICE const Job& job() const { return work_.jobs[job_]; }
  CUTE_DEVICE int tile_rows() const { return work_.call.schedule.tile_rows; }

  // A short tile costs more than its share, so the blocks before the last take the next smaller shape if they can.
  CUTE_DEVICE int start_of(int block, int row_blocks, int rows) const {
    const int shortened = min((row_blocks * tile_rows() - rows) / Weights::kRowsPerShape, row_blocks);
    return min(block * tile_rows() - Weights::kRowsPerShape * max(block - (row_blocks - shortened), 0), rows);
  }

  // The other lanes look at the count over all experts. Once that is full, no tile has to ask again.
  CUTE_DEVICE bool is_ready(int expert, int row_blocks) {
    const bool is_own = threadIdx.x % 32 == 0;
    const int* counter = job().awaited.warps_done + (is_own ? expert : expert_count(work_.layer));
    int done;
    asm volatile("ld.acquire.gpu.global.b32 %0, [%1];" : "=r"(done) : "l"(counter) : "memory");
    const bool is_full = done == (is_own ? row_blocks : row_blocks_) * job().awaited.warps_per_row_block;
    must_ask_ = !__any_sync(kWholeWarp, is_full && !is_own);
    return __any_sync(kWholeWarp, is_full);
  }

  const Work& work_;
  const int row_blocks_;
  int job_ = kGateUp, first_number_ = 0;
  bool must_ask_ = false;
};

// What a multiplying warp does once it has stored its part of a tile that others wait for.
CUTE_DEVICE void announce(const Work& work, JobName job, int expert) {
  __syncwarp();
  const int lane = threadIdx.x % 32;
  int* counter = work.jobs[job].warps_done + (lane == 0 ? expert : expert_count(work.layer));
  if (lane < 2) asm volatile("red.release.gpu.global.add.s32 [%0], 1;" ::"l"(counter) : "memory");
}

}  // namespace moe
