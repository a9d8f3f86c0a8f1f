// Shared memory: the ring of stages between the producer warpgroup and the two consumers.
#pragma once

#include <cutlass/arch/barrier.h>

#include <cute/arch/cluster_sm90.hpp>

#include "../ptx/wgmma.cuh"
#include "pair.cuh"

namespace moe {

// __syncthreads has the first of a block's 16. CUTLASS's NamedBarrier would leave us only eight.
enum Barrier : int {
  kProducers = 1,
  kConsumers,
  kFirstWarpgroup,
  kFirstStored = kFirstWarpgroup + 2,
  kFirstTurn = 14,
  kBarriers = 16
};

CUTE_DEVICE void sync(int barrier, int threads) {
  asm volatile("bar.sync %0, %1;" ::"r"(barrier), "r"(threads) : "memory");
}

CUTE_DEVICE void arrive(int barrier, int threads) {
  asm volatile("bar.arrive %0, %1;" ::"r"(barrier), "r"(threads) : "memory");
}

// Where the consumers take turns at starting their products, one scales its sums while the other's are made.
CUTE_DEVICE void await_turn(int warpgroup) { sync(kFirstTurn + warpgroup, 2 * kWarpgroup); }
CUTE_DEVICE void pass_turn(int warpgroup) { arrive(kFirstTurn + 1 - warpgroup, 2 * kWarpgroup); }

template <class Weights>
constexpr bool kConvertsRows = Weights::Inputs::kScaling == Scaling::by_row;

template <class Weights>
struct SharedStorage {
  // A stage is a step or two of the tile's weights, and after them the same of its rows.
  static constexpr int kWeightRowBytes = Weights::kStepsPerStage * Weights::kBlockKBytes;
  static constexpr int kWeightBytes = 2 * Weights::kHalfN * kWeightRowBytes;
  static constexpr int kPanels =
      Weights::kStepsPerStage * Weights::kBlockK * Weights::Inputs::kValueBytes / kPanelWidth;

  // Short tiles leave the tensor cores and the decoding units waiting on each other, so two blocks share an SM.
  static constexpr int kBlocksPerSm = Weights::kMaxRows <= kShortBlockM ? 2 : 1;
  static constexpr int kMaxStages = Weights::kMaxStages;

  struct Notes {
    typename Weights::Scales scales;
    alignas(16) Tile tile;
  };

  // Exponents take room from the stages.
  alignas(kPanelBytes) uint8_t stages[(kHasExponents ? 160 : 192) * 1024 / kBlocksPerSm];
  typename Weights::Staging staging;
  Notes notes[kMaxStages];
  cutlass::arch::ClusterTransactionBarrier full[kMaxStages];
  cutlass::arch::ClusterBarrier empty[kMaxStages];
  int next_tile[2];  // used in turn, so one barrier a tile is enough
  Mailbox mailbox;

  static CUTE_HOST_DEVICE constexpr int stage_bytes(int block_m) {
    return kWeightBytes + block_m * kPanels * kPanelWidth;
  }

  CUTE_DEVICE void initialize(int cluster_size) {
    for (int stage = 0; stage < kMaxStages; ++stage) {
      full[stage].init(kWarpgroup + 1);  // each producer thread's cp.async, and the TMA's bytes
      empty[stage].init(cluster_size * kConsumerWarps);
    }
    if (Weights::kPairs) mailbox.initialize();
    cutlass::arch::fence_barrier_init();
  }
};

// The producer's or a consumer's place in the ring.
template <class Weights>
class Pipeline {
 public:
  CUTE_DEVICE Pipeline(const Params& params, SharedStorage<Weights>& shared) : params_(params), shared_(shared) {}

  CUTE_DEVICE uint8_t* weights() const {
    return shared_.stages + stage_ * (kIsFixed ? kMaxStageBytes : params_.stage_bytes);
  }
  CUTE_DEVICE uint8_t* inputs() const { return weights() + shared_.kWeightBytes; }
  CUTE_DEVICE auto& scales() const { return shared_.notes[stage_].scales; }
  CUTE_DEVICE Tile& tile() const { return shared_.notes[stage_].tile; }
  CUTE_DEVICE auto& full() const { return shared_.full[stage_]; }

  // Returns the barrier of the tile that has just ended. One consumer may be a whole ring ahead of the other.
  CUTE_DEVICE int stored() const {
    static_assert(kFirstStored + 2 * Weights::kMaxStages <= (Weights::kTakesTurns ? kFirstTurn : kBarriers));
    return kFirstStored + 2 * stage_ + phase_;
  }

  CUTE_DEVICE void producer_acquire() const {
    shared_.empty[stage_].wait(phase_ ^ 1);
    keep_order();
  }

  // As in CUTLASS's own cp.async mainloops, this barrier alone orders the copies before wgmma's reads.
  CUTE_DEVICE void producer_commit() {
    cutlass::arch::cpasync_barrier_arrive_noinc(reinterpret_cast<uint64_t*>(&full()));
    advance();
  }

  CUTE_DEVICE void consumer_wait() const {
    full().wait(phase_);
    keep_order();
  }

  CUTE_DEVICE void consumer_release() {
    __syncwarp();
    if constexpr (Weights::kPairs) {  // either block's producer may write to the stage
      const int rank = threadIdx.x % 32;
      shared_.empty[stage_].arrive(rank, rank < params_.cluster_size);
    } else if (cute::elect_one_sync()) {
      shared_.empty[stage_].arrive();
    }
    advance();
  }

 private:
  // Where the tallest tiles have room for every stage, constants shorten the tensor cores' wait between steps.
  static constexpr int kMaxStageBytes = SharedStorage<Weights>::stage_bytes(Weights::kMaxRows);
  static constexpr bool kIsFixed = Weights::kMaxStages * kMaxStageBytes <= sizeof(SharedStorage<Weights>::stages);

  CUTE_DEVICE void advance() {
    if (++stage_ == (kIsFixed ? Weights::kMaxStages : params_.stages)) stage_ = 0, phase_ ^= 1;
  }

  const Params& params_;
  SharedStorage<Weights>& shared_;
  int stage_ = 0, phase_ = 0;
};

}  // namespace moe
