// The epilogues for weights that wgmma reads from shared memory. Results pass through it too, to be stored as rows.
#pragma once

#include <cute/arch/copy_sm90.hpp>

#include "pipeline.cuh"

namespace moe {

struct alignas(128) Staging {
  uint8_t bytes[2][64 * kHalf * 2];
};

struct SharedWeights {
  using Staging = moe::Staging;
  static constexpr int kStepBytes = kPanelWidth, kStepsPerStage = 1, kMostRows = kRows, kScaleWindow = 0;
  static constexpr bool kLoadsFarAhead = true;
};

// Stores the activated values as e4m3. A tile's row is one scale group; past the edge it holds activate(0) = 0.
template <class Sums>
CUTE_DEVICE void store_quantized(const Activated& to, const Tile& tile, Sums& sums, Staging& staging) {
  const auto& values = sums.values[0];
  const int lane = threadIdx.x % 32;
  uint8_t* out = to.at<uint8_t>(tile.first_row) + tile.column * kHalf;
  float* scales = to.scales + tile.column * to.scale_stride + tile.first_row;

  if constexpr (Sums::kSwapped) {  // a row is spread over both warpgroups, so it is put together first
    static_assert(Sums::kWidth * kHalf * sizeof(float) <= sizeof staging);
    auto* rows = reinterpret_cast<float (*)[kHalf]>(&staging);
    sync(kMultipliers, 2 * kWarpgroup);
    CUTE_UNROLL
    for (int i = 0; i < Sums::kValues; ++i) rows[sums.row(i)][sums.weight_row(0, i)] = values[i];
    sync(kMultipliers, 2 * kWarpgroup);
    for (int row = uniform(threadIdx.x / 32 % 8); row < tile.rows; row += 8) {
      const float4 four = reinterpret_cast<float4*>(rows[row])[lane];
      const auto quantize = Quantizer::fitting<32>(largest_of(four));
      if (lane == 0) scales[row] = quantize.scale;
      reinterpret_cast<uint32_t*>(out + row * to.width)[lane] = quantize(four);
    }
    sync(kMultipliers, 2 * kWarpgroup);
  } else {  // a row lies in four lanes, and a warp stores its own 16 rows
    auto* rows = reinterpret_cast<uint8_t (*)[kHalf]>(staging.bytes[sums.warpgroup]);
    CUTE_UNROLL
    for (int first = 0; first < 4; first += 2) {
      float largest = 0.f;
      CUTE_UNROLL
      for (int i = first; i < Sums::kValues; i += 4)
        largest = fmaxf(largest, fmaxf(fabsf(values[i]), fabsf(values[i + 1])));
      const auto quantize = Quantizer::fitting<4>(largest);
      const int row = sums.row(first);
      if (lane % 4 == 0 && row < tile.rows) scales[row] = quantize.scale;
      CUTE_UNROLL
      for (int i = first; i < Sums::kValues; i += 4) {
        uint8_t* pair = rows[row] + swizzled(row, i / 8) + sums.weight_row(0, i) % 16;
        *reinterpret_cast<uint16_t*>(pair) = quantize(values[i], values[i + 1]);
      }
    }
    __syncwarp();
    CUTE_UNROLL
    for (int turn = 0; turn < 4; ++turn) {
      const int row = sums.first_row() + threadIdx.x / 32 % 4 * 16 + turn * 4 + lane / 8, chunk = lane % 8;
      if (row < tile.rows) {
        reinterpret_cast<uint4*>(out + row * to.width)[chunk] =
            *reinterpret_cast<uint4*>(rows[row] + swizzled(row, chunk));
      }
    }
    __syncwarp();
  }
}

// Stores the first kBlocks blocks in 16 bits. A warpgroup lays out 64 rows of 128 values at a time, and copies them
// out.
template <Number kType, int kBlocks, class Sums>
CUTE_DEVICE void store_rows(uint16_t* corner, int width, int outputs, const Tile& tile, Sums& sums, Staging& staging) {
  auto* rows = reinterpret_cast<uint8_t (*)[2 * kHalf]>(staging.bytes[sums.warpgroup]);
  const int lane = threadIdx.x % 32, warp = threadIdx.x / 32 % 4;
  auto stage = [&](auto instruction, const float* eight, int row, int chunk) {
    instruction.copy(pack(kType, eight[0], eight[1]), pack(kType, eight[2], eight[3]), pack(kType, eight[4], eight[5]),
                     pack(kType, eight[6], eight[7]),
                     *reinterpret_cast<cute::uint128_t*>(rows[row] + swizzled(row, chunk)));
  };

  constexpr int kPasses = Sums::kSwapped ? blocks(Sums::kWidth, 64) : kBlocks;
  CUTE_UNROLL
  for (int pass = 0; pass < kPasses; ++pass) {
    const int height = Sums::kSwapped ? min(Sums::kWidth - 64 * pass, 64) : 64;
    sync(kFirstWarpgroup + sums.warpgroup, kWarpgroup);
    if constexpr (Sums::kSwapped) {
      CUTE_UNROLL
      for (int block = 0; block < kBlocks; ++block) {
        CUTE_UNROLL
        for (int row = 0; row < height; row += 16) {
          stage(cute::SM90_U16x8_STSM_T{}, &sums.values[block][(64 * pass + row) / 2], row + lane / 16 * 8 + lane % 8,
                8 * block + 2 * warp + lane / 8 % 2);
        }
      }
    } else {
      CUTE_UNROLL
      for (int chunk = 0; chunk < kHalf / 8; chunk += 2) {
        stage(cute::SM90_U32x4_STSM_N{}, &sums.values[pass][4 * chunk], 16 * warp + lane % 16, chunk + lane / 16);
      }
    }
    sync(kFirstWarpgroup + sums.warpgroup, kWarpgroup);

    const int first_row = Sums::kSwapped ? 64 * pass : sums.first_row(), chunk = lane % 16;
    const int block = Sums::kSwapped ? chunk / 8 : pass;
    const int in_tile = sums.first_weight_row(block) + 8 * (Sums::kSwapped ? chunk % 8 : chunk);
    const bool inside = block < kBlocks && tile.column * kBlocks * kHalf + in_tile < outputs;
    uint16_t* out = corner + first_row * width + in_tile;
    CUTE_UNROLL
    for (int turn = 0; turn < height / 8; ++turn) {
      const int row = 8 * turn + 2 * warp + lane / 16;
      const uint4 eight = *reinterpret_cast<uint4*>(rows[row] + swizzled(row, chunk));
      if (inside && first_row + row < tile.rows) *reinterpret_cast<uint4*>(out + row * width) = eight;
    }
  }
}

template <Number kType, class Sums>
CUTE_DEVICE void store_down_rows(const Work& work, const Tile& tile, Sums& sums, Staging& staging) {
  uint16_t* corner = work.down_rows.at(tile.column, tile.first_row);
  store_rows<kType, 2>(corner, work.down_rows.row_stride, work.layer.hidden, tile, sums, staging);
}

}  // namespace moe
