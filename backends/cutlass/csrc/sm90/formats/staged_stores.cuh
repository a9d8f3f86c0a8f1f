// The epilogues whose results pass through shared memory, to be stored as rows. They serve the weights that wgmma reads
// from there, and tall tiles.
#pragma once

#include <cute/arch/copy_sm90.hpp>

#include "../gemm/pipeline.cuh"
#include "numbers.cuh"

namespace moe {

struct alignas(128) Staging {
  uint8_t bytes[2][64 * kHalfN * 2];
};

struct StagedWeights {
  using Staging = moe::Staging;
  static constexpr int kBlockKBytes = kPanelWidth, kStepsPerStage = 1, kMaxRows = kBlockM, kWindows = 0, kWindow = 0;
  static constexpr int kHalfN = moe::kHalfN;
  static constexpr bool kLoadsFarAhead = true, kPairs = false, kTakesTurns = false;
};

// Stores the activated values as bytes. A tile's row is one scale group; past the edge it holds activate(0) = 0.
template <class Acc>
CUTE_DEVICE void store_quantized(const Activated& to, const Tile& tile, int first_output, Acc& acc, Staging& staging) {
  const auto& values = acc.values[0];
  const int lane = threadIdx.x % 32;
  uint8_t* out = to.at<uint8_t>(tile.first_row) + first_output;
  float* scales = to.scales + first_output / kHalfN * to.scale_stride + tile.first_row;

  if constexpr (Acc::kSwapped) {  // a row is spread over both warpgroups, so it is put together first
    static_assert(Acc::kWidth * kHalfN * sizeof(float) <= sizeof staging);
    auto* rows = reinterpret_cast<float (*)[kHalfN]>(&staging);
    sync(kConsumers, 2 * kWarpgroup);
    CUTE_UNROLL
    for (int i = 0; i < Acc::kValues; ++i) rows[acc.row(i)][acc.weight_row(0, i)] = values[i];
    sync(kConsumers, 2 * kWarpgroup);
    for (int row = uniform(threadIdx.x / 32 % 8); row < tile.rows; row += 8) {
      const float4 four = reinterpret_cast<float4*>(rows[row])[lane];
      const auto quantize = Quantizer::fitting<32>(largest_of(four));
      if (lane == 0) scales[row] = quantize.scale;
      reinterpret_cast<uint32_t*>(out + row * to.width)[lane] = quantize(four);
    }
    sync(kConsumers, 2 * kWarpgroup);
  } else {  // a row lies in four lanes, and a warp stores its own 16 rows
    auto* rows = reinterpret_cast<uint8_t (*)[kHalfN]>(staging.bytes[acc.warpgroup]);
    CUTE_UNROLL
    for (int first = 0; first < 4; first += 2) {
      float largest = 0.f;
      CUTE_UNROLL
      for (int i = first; i < Acc::kValues; i += 4)
        largest = larger(largest, larger(fabsf(values[i]), fabsf(values[i + 1])));
      const auto quantize = Quantizer::fitting<4>(largest);
      const int row = acc.row(first);
      if (lane % 4 == 0 && row < tile.rows) scales[row] = quantize.scale;
      CUTE_UNROLL
      for (int i = first; i < Acc::kValues; i += 4) {
        uint8_t* pair = rows[row] + swizzled(row, i / 8) + acc.weight_row(0, i) % 16;
        *reinterpret_cast<uint16_t*>(pair) = quantize(values[i], values[i + 1]);
      }
    }
    __syncwarp();
    CUTE_UNROLL
    for (int iter = 0; iter < 4; ++iter) {
      const int row = acc.first_row() + threadIdx.x / 32 % 4 * 16 + iter * 4 + lane / 8, chunk = lane % 8;
      if (row < tile.rows) {
        reinterpret_cast<uint4*>(out + row * to.width)[chunk] =
            *reinterpret_cast<uint4*>(rows[row] + swizzled(row, chunk));
      }
    }
    __syncwarp();
  }
}

// Writes eight of the thread's values in 16 bits, by one of the stmatrix instructions.
template <class Instruction>
CUTE_DEVICE void stage_eight(Instruction instruction, const float* eight, cute::uint128_t& to) {
  instruction.copy(pack(eight[0], eight[1]), pack(eight[2], eight[3]), pack(eight[4], eight[5]),
                   pack(eight[6], eight[7]), to);
}

// Stores the first kBlocks blocks in 16 bits. A warpgroup lays out 64 rows of 128 values at a time, then copies.
// `row_at` says where a row of the tile goes, and `column_of` where in it a weight row's value does, or -1.
template <int kBlocks, class Acc, class RowAt, class ColumnOf>
CUTE_DEVICE void store_staged(const Tile& tile, Acc& acc, Staging& staging, RowAt row_at, ColumnOf column_of) {
  auto* rows = reinterpret_cast<uint8_t (*)[2 * kHalfN]>(staging.bytes[acc.warpgroup]);
  const int lane = threadIdx.x % 32, warp = threadIdx.x / 32 % 4;
  auto stage = [&](auto instruction, const float* eight, int row, int chunk) {
    stage_eight(instruction, eight, *reinterpret_cast<cute::uint128_t*>(rows[row] + swizzled(row, chunk)));
  };

  constexpr int kPasses = Acc::kSwapped ? cdiv(Acc::kWidth, 64) : kBlocks;
  CUTE_UNROLL
  for (int pass = 0; pass < kPasses; ++pass) {
    const int height = Acc::kSwapped ? min(Acc::kWidth - 64 * pass, 64) : 64;
    sync(kFirstWarpgroup + acc.warpgroup, kWarpgroup);
    if constexpr (Acc::kSwapped) {
      CUTE_UNROLL
      for (int block = 0; block < kBlocks; ++block) {
        CUTE_UNROLL
        for (int row = 0; row < height; row += 16) {
          stage(cute::SM90_U16x8_STSM_T{}, &acc.values[block][(64 * pass + row) / 2], row + lane / 16 * 8 + lane % 8,
                8 * block + 2 * warp + lane / 8 % 2);
        }
      }
    } else {
      CUTE_UNROLL
      for (int chunk = 0; chunk < kHalfN / 8; chunk += 2) {
        stage(cute::SM90_U32x4_STSM_N{}, &acc.values[pass][4 * chunk], 16 * warp + lane % 16, chunk + lane / 16);
      }
    }
    sync(kFirstWarpgroup + acc.warpgroup, kWarpgroup);

    const int first_row = Acc::kSwapped ? 64 * pass : acc.first_row(), chunk = lane % 16;
    const int block = Acc::kSwapped ? chunk / 8 : pass;
    const int column = column_of(acc.first_weight_row(block) + 8 * (Acc::kSwapped ? chunk % 8 : chunk));
    const bool inside = block < kBlocks && column >= 0;
    CUTE_UNROLL
    for (int iter = 0; iter < height / 8; ++iter) {
      const int row = 8 * iter + 2 * warp + lane / 16;
      const uint4 eight = *reinterpret_cast<uint4*>(rows[row] + swizzled(row, chunk));
      uint16_t* out = row_at(first_row + row) + column;
      if (inside && first_row + row < tile.rows) *reinterpret_cast<uint4*>(out) = eight;
    }
  }
}

// Stores them in consecutive rows, up to so many outputs.
template <int kBlocks, class Acc>
CUTE_DEVICE void store_rows(uint16_t* corner, int width, int outputs, const Tile& tile, Acc& acc, Staging& staging) {
  store_staged<kBlocks>(
      tile, acc, staging, [&](int row) { return corner + row * width; },
      [&](int weight_row) { return weight_row < outputs ? weight_row : -1; });
}

// Returns which of its warpgroup's 32 outputs a quad has, if neighbouring quads have those of two eights in turn.
CUTE_DEVICE int zipped_output(int quad) { return quad / 16 * 16 + quad % 2 * 8 + quad % 16 / 2; }

// Stores one block of a tall tile in consecutive rows. A warp has only half a sector of each, and a warpgroup two.
template <bool kIsZipped, int kValues>
CUTE_DEVICE void store_tall(uint16_t* corner, int width, const Tile& tile, const float (&values)[kValues],
                            int warpgroup, Staging& staging) {
  static_assert(kValues * kWarpgroup * sizeof(uint16_t) <= sizeof staging.bytes[0]);
  auto* rows = reinterpret_cast<cute::uint128_t(*)[4]>(staging.bytes[warpgroup]);
  auto staged = [&](int row, int chunk) -> auto& { return rows[row][chunk ^ row / 2 % 4]; };
  const int thread = threadIdx.x % kWarpgroup;
  sync(kFirstWarpgroup + warpgroup, kWarpgroup);
  CUTE_UNROLL
  for (int i = 0; i < kValues; i += 8) {
    stage_eight(cute::SM90_U16x8_STSM_T{}, values + i, staged(4 * i + thread % 32, thread / 32));
  }
  sync(kFirstWarpgroup + warpgroup, kWarpgroup);
  CUTE_UNROLL
  for (int i = 0; i < kValues; i += 8) {
    const int row = 4 * i + thread / 4, chunk = thread % 4;
    uint4 eight = reinterpret_cast<uint4&>(staged(row, chunk));
    if constexpr (kIsZipped) {
      const uint4 first = reinterpret_cast<uint4&>(staged(row, chunk & 2)),
                  second = reinterpret_cast<uint4&>(staged(row, chunk | 1));
      auto own = [&](uint32_t low, uint32_t high) { return __byte_perm(low, high, chunk % 2 ? 0x7632 : 0x5410); };
      eight = {own(first.x, first.y), own(first.z, first.w), own(second.x, second.y), own(second.z, second.w)};
    }
    if (row < tile.rows) reinterpret_cast<uint4*>(corner + row * width)[4 * warpgroup + chunk] = eight;
  }
}

struct StagedConsumer {
  template <class Scales, class Acc>
  CUTE_DEVICE void finish(const Scales&, Acc&) const {}

  template <class Acc>
  CUTE_DEVICE int weight_row(const Acc& acc, int block, int i) const {
    return acc.weight_row(block, i);
  }

  template <class Acc>
  CUTE_DEVICE void store_down(const Params& params, const Tile& tile, Acc& acc, Staging& staging) const {
    store_rows<2>(params.down_rows.at(tile.n_block, tile.first_row), params.down_rows.row_stride,
                  params.layer.hidden - tile.n_block * kBlockN, tile, acc, staging);
  }
};

}  // namespace moe
