// Shared memory: the ring of stages between the loading warpgroup and the two multiplying ones.
#pragma once

#include <cutlass/arch/barrier.h>

#include <cutlass/pipeline/pipeline.hpp>

#include "tiles.cuh"

namespace moe {

using E4m3 = cutlass::float_e4m3_t;

enum Barrier : uint32_t { kLoaders, kMultipliers, kFirstWarpgroup };

CUTE_DEVICE void sync(uint32_t barrier, int threads) { cutlass::arch::NamedBarrier::sync(threads, barrier); }

// Rows of 128 bytes lie as wgmma's 128-byte swizzle wants them: their 16-byte chunks permuted by the row's number.
CUTE_DEVICE int swizzled(int row, int chunk) { return (chunk ^ (row % 8)) * 16; }

// wgmma's view of some such rows of e4m3.
template <int kCount>
CUTE_DEVICE auto operand(const uint8_t* rows) {
  using namespace cute;
  const auto layout = tile_to_shape(GMMA::Layout_K_SW128_Atom<E4m3>{}, Shape<Int<kCount>, Int<kStep>>{});
  return make_tensor(make_smem_ptr(reinterpret_cast<const E4m3*>(rows)), layout);
}

// What the epilogue passes its results through, to store whole rows.
struct alignas(128) Staging {
  uint8_t bytes[2][64 * kHalf * 2];
};

template <class Weights>
struct Shared {
  struct alignas(1024) Operands {
    uint8_t weights[2][kHalf * Weights::kStepBytes];
    uint8_t inputs[kRows * kStep];
  };
  struct alignas(16) Notes {
    float input_scales[kRows];
    typename Weights::Scales weight_scales[2];
    Tile tile;
  };

  Operands operands[Weights::kStages];
  Staging staging;
  Notes notes[Weights::kStages];
  cutlass::arch::ClusterTransactionBarrier full[Weights::kStages];
  cutlass::arch::ClusterBarrier empty[Weights::kStages];
  int next_tile[2];  // used in turn, so one barrier a tile is enough

  CUTE_DEVICE void initialize() {
    for (int stage = 0; stage < Weights::kStages; ++stage) {
      full[stage].init(kWarpgroup + 1);  // each loading thread's cp.async, and the TMA's bytes
      empty[stage].init(2 * kWarpgroup / 32);
    }
    cutlass::arch::fence_barrier_init();
  }
};

// One side's place in the ring.
template <class Weights>
class Ring {
 public:
  CUTE_DEVICE explicit Ring(Shared<Weights>& shared) : shared_(shared) {}

  CUTE_DEVICE auto& operands() const { return shared_.operands[place_.index()]; }
  CUTE_DEVICE auto& notes() const { return shared_.notes[place_.index()]; }
  CUTE_DEVICE auto& full() const { return shared_.full[place_.index()]; }

  CUTE_DEVICE void wait_until_empty() const {
    shared_.empty[place_.index()].wait(place_.phase() ^ 1);
    keep_order();
  }

  // As in CUTLASS's own cp.async mainloops, this barrier alone orders the copies before wgmma's reads.
  CUTE_DEVICE void pass_filled() {
    cutlass::arch::cpasync_barrier_arrive_noinc(reinterpret_cast<uint64_t*>(&full()));
    ++place_;
  }

  CUTE_DEVICE void wait_until_full() const {
    full().wait(place_.phase());
    keep_order();
  }

  CUTE_DEVICE void pass_emptied() {
    __syncwarp();
    if (threadIdx.x % 32 == 0) shared_.empty[place_.index()].arrive();
    ++place_;
  }

 private:
  // CUTLASS's barriers don't tell the compiler that memory changes across them.
  static CUTE_DEVICE void keep_order() { asm volatile("" ::: "memory"); }

  Shared<Weights>& shared_;
  cutlass::PipelineState<Weights::kStages> place_;
};

}  // namespace moe
