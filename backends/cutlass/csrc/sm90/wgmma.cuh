// The tensor cores' instruction, and where it leaves its sums.
#pragma once

#include <cute/arch/mma_sm90.hpp>
#include <utility>

#include "tiles.cuh"

namespace moe {

namespace gmma = cute::SM90::GMMA;

using E4m3 = cutlass::float_e4m3_t;
using Bf16 = cutlass::bfloat16_t;
using Fp16 = cutlass::half_t;

// An operand in shared memory is made of panels of eight rows of 128 bytes, whose 16-byte chunks are permuted by the
// row's number. One instruction takes 32 bytes of each row.
constexpr int kPanelWidth = 128, kPanelBytes = 8 * kPanelWidth, kInstructionsPerPanel = kPanelWidth / 32;

CUTE_DEVICE int swizzled(unsigned row, int chunk) { return (chunk ^ (row % 8)) * 16; }

// The descriptor of rows that are kPanels panels wide.
template <int kPanels = 1>
class Operand {
 public:
  CUTE_DEVICE explicit Operand(const uint8_t* rows) : start_(uint32_t(__cvta_generic_to_shared(rows)) / 16) {}

  CUTE_DEVICE uint64_t operator[](int instruction) const {
    constexpr uint64_t kSwizzle = uint64_t(1) << 62, kStride = uint64_t(kPanels * kPanelBytes / 16) << 32;
    const int byte = instruction / kInstructionsPerPanel * kPanelBytes + instruction % kInstructionsPerPanel * 32;
    return kSwizzle | kStride | (start_ + byte / 16);
  }

 private:
  uint32_t start_;
};

// sums = left [64, 32 bytes] times right [kWidth, 32 bytes], plus the old sums if `adds`. It runs asynchronously.
template <class Element, int kWidth>
struct Wgmma {
  static CUTE_DEVICE void start(uint64_t left, uint64_t right, float* sums, bool adds = true) {
    issue<decltype(gmma::ss_op_selector<Element, Element, float, Shape>())>(sums, adds, Each{}, left, right);
  }

  static CUTE_DEVICE void start(const uint32_t (&left)[4], uint64_t right, float* sums, bool adds = true) {
    issue<decltype(gmma::rs_op_selector<Element, Element, float, Shape>())>(sums, adds, Each{}, left[0], left[1],
                                                                            left[2], left[3], right);
  }

 private:
  using Shape = cute::tuple<cute::_64, cute::Int<kWidth>, cute::Int<32 / sizeof(Element)>>;
  using Each = std::make_index_sequence<kWidth / 2>;

  template <class Instruction, size_t... kEach, class... Operands>
  static CUTE_DEVICE void issue(float* sums, bool adds, std::index_sequence<kEach...>, Operands... operands) {
    Instruction::fma(operands..., sums[kEach]..., adds ? gmma::ScaleOut::One : gmma::ScaleOut::Zero);
  }
};

// Keeps the compiler from moving other work on these registers in among the asynchronous instructions.
template <class Value, int kCount>
CUTE_DEVICE void pin(Value (&registers)[kCount]) {
  CUTE_UNROLL
  for (auto& one : registers) {
    if constexpr (std::is_array_v<Value>) {
      pin(one);
    } else {
      cute::warpgroup_fence_operand(one);
    }
  }
}

template <class Registers>
CUTE_DEVICE void await(Registers& sums) {
  cute::warpgroup_wait<0>();
  pin(sums);
}

// A thread's part of a tile's sums. Each of the two multiplying warpgroups holds two blocks of 64 x kWidth.
// Unswapped, a warpgroup has 64 of the rows. Swapped, the weights are wgmma's left operand and the rows its right
// one, whose width can be small. Either way a thread holds the gate and the up value of the same place.
template <bool swapped, int width>
struct Sums {
  static constexpr bool kSwapped = swapped;
  static constexpr int kWidth = width, kValues = width / 2;

  float values[2][kValues] = {};
  int warpgroup;

  // Among the tile's weight rows, where wgmma reads those from shared memory.
  CUTE_DEVICE int first_weight_row(int block) const { return block * kHalf + (kSwapped ? 64 * warpgroup : 0); }
  CUTE_DEVICE int weight_row(int block, int i) const {
    return first_weight_row(block) + (kSwapped ? left(i) : right(i));
  }

  // Within the tile.
  CUTE_DEVICE int first_row() const { return kSwapped ? 0 : 64 * warpgroup; }
  CUTE_DEVICE int row(int i) const { return first_row() + (kSwapped ? right(i) : left(i)); }

 private:
  // Where wgmma leaves a thread's i'th value.
  static CUTE_DEVICE int left(int i) { return threadIdx.x / 32 % 4 * 16 + threadIdx.x % 32 / 4 + i / 2 % 2 * 8; }
  static CUTE_DEVICE int right(int i) { return i / 4 * 8 + threadIdx.x % 4 * 2 + i % 2; }
};

// Calls `work` with swapped sums of the first width that holds the rows: 16, 32, 64, 96 or 128.
template <int kMostRows, int kWidth = 16, class Function>
CUTE_DEVICE void with_swapped_sums(int rows, Function work) {
  if constexpr (kWidth < kMostRows) {
    if (rows > kWidth) return with_swapped_sums<kMostRows, kWidth == 16 ? 32 : kWidth + 32>(rows, work);
  }
  work(Sums<true, kWidth>{});
}

}  // namespace moe
