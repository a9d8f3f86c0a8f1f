// Two blocks that form a cluster take neighbouring tiles, and go through their stages in step. Where the tiles have the
// same weights, each block loads half of them for both. Long batches run at the power limit, and that saves power.
#pragma once

#include <cutlass/arch/barrier.h>

#include <cute/arch/cluster_sm90.hpp>

#include "tiles.cuh"

namespace moe {

constexpr int kPair = 2, kBothBlocks = 0b11;

template <class Weights>
CUTE_DEVICE bool runs_in_pairs(const Params& params) {
  return Weights::kPairs && params.cluster_size == kPair;
}

// Hands the number that the first block has drawn to the second. Both send, so that neither gets two turns ahead.
class Mailbox {
 public:
  CUTE_DEVICE void initialize() {
    for (auto& barrier : full_) barrier.init(1);
  }

  // Returns the number of this block's tile.
  CUTE_DEVICE int share(int drawn, unsigned turn) {
    const int rank = cute::block_rank_in_cluster(), slot = turn % 2;
    full_[slot].arrive_and_expect_tx(sizeof drawn);
    cute::store_shared_remote(drawn, __cvta_generic_to_shared(&received_[slot]), __cvta_generic_to_shared(&full_[slot]),
                              rank ^ 1);
    full_[slot].wait(turn / 2 % 2);
    keep_order();
    return kPair * (rank == 0 ? drawn : received_[slot]) + rank;
  }

 private:
  cutlass::arch::ClusterTransactionBarrier full_[2];
  int received_[2];
};

}  // namespace moe
