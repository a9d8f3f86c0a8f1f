// Shared memory: the ring of stages between the loading warpgroup and the two multiplying ones.
#pragma once

#include <cutlass/arch/barrier.h>

#include <cute/arch/cluster_sm90.hpp>

#include "wgmma.cuh"

namespace moe {

enum Barrier : uint32_t { kLoaders, kMultipliers, kFirstWarpgroup };

CUTE_DEVICE void sync(uint32_t barrier, int threads) { cutlass::arch::NamedBarrier::sync(threads, barrier); }

template <class Weights>
constexpr bool kConvertsRows = Weights::Inputs::kScaling == Scaling::by_row;

// Of a weight row with so many inputs.
template <class Weights, class Size>
CUTE_HOST_DEVICE Size weight_bytes(Size width) {
  return width * Weights::kStepBytes / Weights::kStep;
}

template <class Weights>
struct Shared {
  // A stage is a step or two of the tile's weights, and after them the same of its rows.
  static constexpr int kWeightRowBytes = Weights::kStepsPerStage * Weights::kStepBytes;
  static constexpr int kWeightBytes = 2 * kHalf * kWeightRowBytes;
  static constexpr int kPanels = Weights::kStepsPerStage * Weights::kStep * Weights::Inputs::kValueBytes / kPanelWidth;

  // Short tiles leave the tensor cores and the decoding units waiting on each other, so two blocks share an SM.
  static constexpr int kResidents = Weights::kMostRows <= kShortRows ? 2 : 1;
  static constexpr int kMostStages = Weights::kMostStages;

  struct Notes {
    typename Weights::Scales scales;
    alignas(16) Tile tile;
  };

  alignas(kPanelBytes) uint8_t stages[192 * 1024 / kResidents];
  typename Weights::Staging staging;
  Notes notes[kMostStages];
  cutlass::arch::ClusterTransactionBarrier full[kMostStages];
  cutlass::arch::ClusterBarrier empty[kMostStages];
  int next_tile[2];  // used in turn, so one barrier a tile is enough

  static CUTE_HOST_DEVICE constexpr int stage_bytes(int tile_rows) {
    return kWeightBytes + tile_rows * kPanels * kPanelWidth;
  }

  CUTE_DEVICE void initialize() {
    for (int stage = 0; stage < kMostStages; ++stage) {
      full[stage].init(kWarpgroup + 1);  // each loading thread's cp.async, and the TMA's bytes
      empty[stage].init(kMultiplyingWarps);
    }
    cutlass::arch::fence_barrier_init();
  }
};

// One side's place in the ring.
template <class Weights>
class Ring {
 public:
  CUTE_DEVICE Ring(const Work& work, Shared<Weights>& shared) : work_(work), shared_(shared) {}

  CUTE_DEVICE uint8_t* weights() const { return shared_.stages + stage_ * (kIsFixed ? kMostBytes : work_.stage_bytes); }
  CUTE_DEVICE uint8_t* inputs() const { return weights() + shared_.kWeightBytes; }
  CUTE_DEVICE auto& scales() const { return shared_.notes[stage_].scales; }
  CUTE_DEVICE Tile& tile() const { return shared_.notes[stage_].tile; }
  CUTE_DEVICE auto& full() const { return shared_.full[stage_]; }

  CUTE_DEVICE void wait_until_empty() const {
    shared_.empty[stage_].wait(phase_ ^ 1);
    keep_order();
  }

  // As in CUTLASS's own cp.async mainloops, this barrier alone orders the copies before wgmma's reads.
  CUTE_DEVICE void pass_filled() {
    cutlass::arch::cpasync_barrier_arrive_noinc(reinterpret_cast<uint64_t*>(&full()));
    advance();
  }

  CUTE_DEVICE void wait_until_full() const {
    full().wait(phase_);
    keep_order();
  }

  CUTE_DEVICE void pass_emptied() {
    __syncwarp();
    if (cute::elect_one_sync()) shared_.empty[stage_].arrive();
    advance();
  }

 private:
  // Where the tallest tiles have room for every stage, constants shorten the tensor cores' wait between steps.
  static constexpr int kMostBytes = Shared<Weights>::stage_bytes(Weights::kMostRows);
  static constexpr bool kIsFixed = Weights::kMostStages * kMostBytes <= sizeof(Shared<Weights>::stages);

  // CUTLASS's barriers don't tell the compiler that memory changes across them.
  static CUTE_DEVICE void keep_order() { asm volatile("" ::: "memory"); }

  CUTE_DEVICE void advance() {
    if (++stage_ == (kIsFixed ? Weights::kMostStages : work_.stages)) stage_ = 0, phase_ ^= 1;
  }

  const Work& work_;
  Shared<Weights>& shared_;
  int stage_ = 0, phase_ = 0;
};

}  // namespace moe
