// 4-bit weights, which reach wgmma through registers. So a thread may take any four of a tile's weight rows, and takes
// those that let it store its results straight from its registers.
#pragma once

#include "../gemm/producer.cuh"
#include "decode.cuh"

namespace moe {

// Their operands are always swapped, since only wgmma's left operand can come from registers.
struct NibbleWeights {
  static constexpr int kBlockK = kGroupSize, kBlockKBytes = kBlockK / 2, kRowsPerShape = 32, kScaleWindow = 16;
  static constexpr bool kLoadsFarAhead = false;

  struct Staging {};
};

// Copies, of each weight row, the aligned window that holds its scales of a stage.
// It uses TMA, since gathering them with cp.async would hold up every load from shared memory.
template <class Weights>
struct WindowLoader {
  static constexpr int kWindow = NibbleWeights::kScaleWindow;
  const int warp;

  CUTE_DEVICE WindowLoader(const Params&, const Tile&, int warp) : warp(warp) {}

  CUTE_DEVICE void copy_next(const Params& params, const Tile& tile, const Pipeline<Weights>& pipeline,
                             int step) const {
    as_one_of_warp(warp == 1, [&] {
      const unsigned byte = scale_byte(params.layer.projections[tile.projection(0)], step * Weights::kBlockK);
      load_halves<kWindow>(params.scale_maps, tile, byte / kWindow * kWindow, Hint::EVICT_NORMAL, pipeline.full(),
                           pipeline.scales().windows);
    });
  }
};

// Returns where a row's n'th 16 bytes lie in a stage. It is linear in the bits of both.
template <int kStepsPerStage>
CUTE_DEVICE unsigned nibbles_at(unsigned row, int n) {
  return kStepsPerStage == 1 ? row * NibbleWeights::kBlockKBytes + 16 * n : row * kPanelWidth + swizzled(row, n);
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
