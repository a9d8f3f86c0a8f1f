// 4-bit weights, which reach wgmma through registers. So a thread may take any four of a tile's weight rows, and takes
// those that let it store its results straight from its registers.
#pragma once

#include "../ptx/wgmma.cuh"
#include "numbers.cuh"

namespace moe {

// Their operands are always swapped, since only wgmma's left operand can come from registers.
struct NibbleWeights {
  static constexpr int kBlockK = kGroupSize, kBlockKBytes = kBlockK / 2, kRowsPerShape = 32;
  static constexpr bool kLoadsFarAhead = false;

  struct Staging {};
};

// Returns where a row's n'th 16 bytes lie in a stage. It is linear in the bits of both.
template <int kStepsPerStage>
CUTE_DEVICE unsigned nibbles_at(unsigned row, int n) {
  return kStepsPerStage == 1 ? row * NibbleWeights::kBlockKBytes + 16 * n : row * kPanelWidth + swizzled(row, n);
}

// Calls `store` with each of the thread's first `rows` rows in `out`, and the index of the first of its two values.
template <class Accumulators, class Value, class Function>
CUTE_DEVICE void for_each_row(const Accumulators& acc, int rows, Value* out, int width, Function store) {
  auto* first = reinterpret_cast<const uint8_t*>(out + acc.row(0) * width);
  int rows_left = rows - acc.row(0), row_bytes = width * sizeof(Value);
  keep(first, rows_left, row_bytes);
  CUTE_UNROLL
  for (int i = 0; i < Accumulators::kValues; ++i) {
    const int row = i / 4 * 8 + i % 2;
    Value* at = (Value*)advanced(first, row, row_bytes);
    __builtin_assume(__isGlobal(at));
    if (i % 4 < 2 && row < rows_left) store(at, i);
  }
}

}  // namespace moe
