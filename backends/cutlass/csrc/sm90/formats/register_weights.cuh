// Weights that are decoded, and so reach wgmma through registers. A thread may then take any of a tile's weight rows,
// and takes those that are the easiest to store.
#pragma once

#include "../gemm/producer.cuh"
#include "decode.cuh"

namespace moe {

// Their operands are always swapped, since only wgmma's left operand can come from registers.
struct RegisterWeights {
  static constexpr int kBlockK = 4 * kLaneValues, kBlockKBytes = kBlockK * kWeightBits / 8, kRowsPerShape = 32;
  static constexpr int kHalfN = moe::kHalfN, kWindow = 16, kWindowsBytes = kBlockN * kWindow;
  static constexpr bool kStreamsWindows = false;  // the rest of a window's line is for much later stages
  static constexpr bool kLoadsFarAhead = kBlockKBytes == kPanelWidth, kPairs = false, kTakesTurns = false;

  struct Staging {};
};

// Copies, of each weight row, the aligned windows that hold its scales and zero points of a stage, a warp for each.
// It uses TMA, since gathering them with cp.async would hold up every load from shared memory.
template <class Weights>
struct WindowLoader {
  static constexpr int kWindow = Weights::kWindow, kWindowsBytes = Weights::kWindowsBytes;
  const int warp;

  CUTE_DEVICE WindowLoader(const Params&, const Tile&, int warp) : warp(warp) {}

  CUTE_DEVICE void copy_next(const Params& params, const Tile& tile, const Pipeline<Weights>& pipeline,
                             int step) const {
    const bool is_second = Weights::kWindows > 1 && warp == kZeroPoints && has_zero_points(params.layer);
    as_one_of_warp((Weights::kWindows > 0 && warp == kScales) || is_second, [&] {
      const Projection& like = params.layer.projections[tile.projection(0)];
      const unsigned byte = (step * Weights::kBlockK >> like.scale_shift) * (is_second ? 1 : like.scales.column_bytes);
      const bool is_last = step + Weights::kStepsPerStage >= params.gemms[tile.is_down()].steps;
      const Hint hint = (is_last || Weights::kStreamsWindows) && tile.is_alone ? Hint::EVICT_FIRST : Hint::EVICT_NORMAL;
      pipeline.full().expect_transaction(kWindowsBytes);
      load_halves<Weights::kHalfN, kWindow>(params.maps[kScales + is_second], tile, byte / kWindow * kWindow, hint,
                                            pipeline.full(), pipeline.scales().windows + is_second * kWindowsBytes);
    });
  }
};

// Returns where a row's n'th 16 bytes lie in a stage whose rows have so many. It is linear in the bits of both.
template <int kRowBytes>
CUTE_DEVICE unsigned chunk_at(unsigned row, int n) {
  return row * kRowBytes + (kRowBytes == kPanelWidth ? swizzled(row, n) : 16 * n);
}

// Calls `store` with each of the thread's first `rows` rows in `out`, and the index of the first of its two values.
template <class Acc, class Value, class Function>
CUTE_DEVICE void for_each_row(const Acc& acc, int rows, Value* out, int width, Function store) {
  auto* first = reinterpret_cast<const uint8_t*>(out + acc.row(0) * width);
  int rows_left = rows - acc.row(0), row_bytes = width * sizeof(Value);
  keep(first, rows_left, row_bytes);
  CUTE_UNROLL
  for (int i = 0; i < Acc::kValues; ++i) {
    const int row = i / 4 * 8 + i % 2;
    Value* at = (Value*)advanced(first, row, row_bytes);
    __builtin_assume(__isGlobal(at));
    if (i % 4 < 2 && row < rows_left) store(at, i);
  }
}

}  // namespace moe
