// The tensor cores' instruction, and the layout of its operands in shared memory.
#pragma once

#include <cute/arch/mma_sm90.hpp>
#include <utility>

#include "../formats/variant.cuh"
#include "basics.cuh"

namespace moe {

namespace gmma = cute::SM90::GMMA;

using E4m3 = cutlass::float_e4m3_t;
using Half = std::conditional_t<kIsFp16, cutlass::half_t, cutlass::bfloat16_t>;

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

// Starts acc = left [64, 32 bytes] times right [kWidth, 32 bytes], plus the old acc if `adds`. It runs asynchronously.
template <class Element, int kWidth>
struct Wgmma {
  using Sum = std::conditional_t<std::is_integral_v<Element>, uint32_t, float>;  // CUTLASS holds an int32 so

  template <class Sums>
  static CUTE_DEVICE void start(uint64_t left, uint64_t right, Sums&& acc, bool adds = true) {
    issue<decltype(gmma::ss_op_selector<Element, Element, Signed, Shape>())>(acc, adds, Each{}, left, right);
  }

  template <class Sums>
  static CUTE_DEVICE void start(const uint32_t (&left)[4], uint64_t right, Sums&& acc, bool adds = true) {
    issue<decltype(gmma::rs_op_selector<Element, Element, Signed, Shape>())>(acc, adds, Each{}, left[0], left[1],
                                                                             left[2], left[3], right);
  }

 private:
  using Shape = cute::tuple<cute::_64, cute::Int<kWidth>, cute::Int<32 / sizeof(Element)>>;
  using Signed = std::conditional_t<std::is_integral_v<Element>, int32_t, float>;
  using Each = std::make_index_sequence<kWidth / 2>;

  template <class Instruction, class Sums, size_t... kEach, class... Operands>
  static CUTE_DEVICE void issue(Sums& acc, bool adds, std::index_sequence<kEach...>, Operands... operands) {
    Instruction::fma(operands..., acc[kEach]..., adds ? gmma::ScaleOut::One : gmma::ScaleOut::Zero);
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
CUTE_DEVICE void await(Registers& acc) {
  cute::warpgroup_wait<0>();
  pin(acc);
}

}  // namespace moe
