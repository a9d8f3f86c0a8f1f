// Which tile a block takes next, and when it may start on it.
#pragma once

#include "../slots.cuh"
#include "pipeline.cuh"

namespace moe {

// Finds tiles by rising number, job after job.
template <class Weights>
class TileScheduler {
 public:
  CUTE_DEVICE explicit TileScheduler(const Params& params)
      : params_(params), m_blocks_(params.routing.totals->m_blocks) {}

  // Waits until the tile's inputs are there. Only tiles of lower numbers write them, and those are all running.
  CUTE_DEVICE Tile find(int number) {
    while (number - first_number_ >= m_blocks_ * job().n_blocks) {
      if (job_ == kDown) return Tile{};
      first_number_ += m_blocks_ * job().n_blocks, ++job_;
      must_ask_ = job().awaited.tiles_done != nullptr;
    }
    int place, n_block;  // if tiles went M block by M block
    job().by_n_blocks(place, n_block, number - first_number_);
    const ExpertRows own = params_.routing.expert_of_block[place];
    const int m_blocks = m_blocks_of(own.rows, block_m());
    while (must_ask_ && !is_ready(own.expert, m_blocks)) continue;
    __syncwarp();  // a vote orders no memory, so this hands what one lane acquired to the others
    if (m_blocks == 1) return Tile{own.expert, job().first_n_block + n_block, own.first_row, own.rows, job_, true};

    // A group of M blocks takes each N block together, so that they share its weights in L2.
    const unsigned in_expert = place - own.first_block, group_start = in_expert / kGroupM * kGroupM;
    const unsigned in_group = in_expert % kGroupM * job().n_blocks + n_block,
                   height = min(m_blocks - group_start, kGroupM);
    const int block = group_start + in_group % height;
    const int first = start_of(block, m_blocks, own.rows), end = start_of(block + 1, m_blocks, own.rows);
    const int own_n_block = in_group / height;
    const bool is_paired = runs_in_pairs<Weights>(params_) && (in_group ^ 1) / height == own_n_block;
    return Tile{own.expert, job().first_n_block + own_n_block, own.first_row + first, end - first, job_, false,
                is_paired};
  }

 private:
  static constexpr int kGroupM = kHasTallTiles<Weights> ? 8 : 16;

  CUTE_DEVICE const Job& job() const { return params_.jobs[job_]; }
  CUTE_DEVICE int block_m() const { return params_.call.schedule.block_m; }

  // A short tile costs more than its share, so the blocks before the last take the next smaller shape if they can.
  CUTE_DEVICE int start_of(int block, int m_blocks, int rows) const {
    const int shortened = min((m_blocks * block_m() - rows) / Weights::kRowsPerShape, m_blocks);
    return min(block * block_m() - Weights::kRowsPerShape * max(block - (m_blocks - shortened), 0), rows);
  }

  // The other lanes look at the count over all experts. Once that is full, no tile has to ask again.
  CUTE_DEVICE bool is_ready(int expert, int m_blocks) {
    const bool is_own = threadIdx.x % 32 == 0;
    const int* counter = job().awaited.tiles_done + (is_own ? expert : expert_count(params_.layer));
    int done;
    asm volatile("ld.acquire.gpu.global.b32 %0, [%1];" : "=r"(done) : "l"(counter) : "memory");
    const bool is_full = done == (is_own ? m_blocks : m_blocks_) * job().awaited.tiles_per_m_block;
    must_ask_ = !__any_sync(kWholeWarp, is_full && !is_own);
    return __any_sync(kWholeWarp, is_full);
  }

  const Params& params_;
  const int m_blocks_;
  int job_ = kGateUp, first_number_ = 0;
  bool must_ask_ = false;
};

// Tells the schedulers that the consumers have stored a tile that others wait for. The release lasts until the stores
// are in L2, so one warp does it for all, while the first warpgroup starts on the next tile.
template <class Weights>
CUTE_DEVICE void announce(const Params& params, const Pipeline<Weights>& pipeline, const Tile& tile, int warpgroup) {
  __syncwarp();
  if (warpgroup == 0) return arrive(pipeline.stored(), 2 * kWarpgroup);
  sync(pipeline.stored(), 2 * kWarpgroup);
  const int thread = threadIdx.x % kWarpgroup;
  int* counter = params.jobs[tile.job].tiles_done + (thread == 0 ? tile.expert : expert_count(params.layer));
  if (thread < 2) asm volatile("red.release.gpu.global.add.s32 [%0], 1;" ::"l"(counter) : "memory");
}

}  // namespace moe
