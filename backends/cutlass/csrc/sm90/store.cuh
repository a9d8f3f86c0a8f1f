// The epilogues: what a multiplying warpgroup does with a tile's sums.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_fp8.h>

#include <cfloat>
#include <cute/arch/copy_sm90.hpp>

#include "pipeline.cuh"

namespace moe {

template <Projection kProjection, class Sums>
CUTE_DEVICE void add_bias(const Gemm& gemm, const Tile& tile, Sums& sums) {
  if (gemm.halves[0].bias == nullptr) return;
  CUTE_UNROLL
  for (int block = 0; block < 2; ++block) {
    const int half = sums.half(block);
    const float* bias = gemm.halves[half].bias + int64_t(tile.expert) * gemm.outputs;
    CUTE_UNROLL
    for (int i = 0; i < Sums::kValues; ++i) {
      const int output = tile.first_output<kProjection>(half) + sums.output(block, i);
      sums.values[block][i] += output < gemm.outputs ? __ldg(bias + output) : 0.f;
    }
  }
}

CUTE_DEVICE float sigmoid(float x) { return __fdividef(1.f, 1.f + __expf(-x)); }

CUTE_DEVICE float soft_cap(float x, float cap) {
  return cap == 0.f ? x : cap * (2.f * sigmoid(__fdividef(2.f * x, cap)) - 1.f);
}

// Unlike fminf, it lets a NaN through.
CUTE_DEVICE float at_most(float x, float limit) { return x > limit ? limit : x; }

// Leaves the activated values in the first block.
template <class Sums>
CUTE_DEVICE void activate(const Activation& form, Sums& sums) {
  auto& [gates, ups] = sums.values;
  if (form.cubic == 0.f && form.up_limit == INFINITY && form.gate_cap == 0.f && form.up_cap == 0.f) {
    CUTE_UNROLL
    for (int i = 0; i < Sums::kValues; ++i) gates[i] *= sigmoid(form.linear * gates[i]) * (ups[i] + form.up_offset);
    return;
  }
  CUTE_UNROLL
  for (int i = 0; i < Sums::kValues; ++i) {
    const float gate = at_most(gates[i], form.limit_before);
    const float up = -at_most(-at_most(ups[i], form.up_limit), form.up_limit);
    const float opening = soft_cap(gate, form.gate_cap) * sigmoid(gate * (form.linear + form.cubic * gate * gate));
    gates[i] = at_most(opening, form.limit_after) * (soft_cap(up, form.up_cap) + form.up_offset);
  }
}

// The arithmetic of Format.encode, for a group whose values lie in kLanes neighbouring lanes.
template <int kLanes>
struct Quantizer {
  float scale, inverse;

  CUTE_DEVICE explicit Quantizer(float largest) {
    CUTE_UNROLL
    for (int distance = 1; distance < kLanes; distance *= 2) {
      largest = fmaxf(largest, __shfl_xor_sync(kWholeWarp, largest, distance));
    }
    scale = fmaxf(largest * (1.f / 448), FLT_MIN);
    inverse = __frcp_rn(scale);
  }

  CUTE_DEVICE uint16_t operator()(float first, float second) const {
    return __nv_cvt_float2_to_fp8x2({first * inverse, second * inverse}, __NV_SATFINITE, __NV_E4M3);
  }
};

// Stores the activated values as e4m3. A tile's row is one scale group; past the edge it holds activate(0) = 0.
template <class Sums>
CUTE_DEVICE void store_quantized(const Gemm& gemm, const Tile& tile, Sums& sums, Staging& staging) {
  const auto& values = sums.values[0];
  const int lane = threadIdx.x % 32, first_output = tile.column * kHalf;
  uint8_t* out = static_cast<uint8_t*>(gemm.out) + int64_t(tile.first_row) * gemm.outputs + first_output;
  float* scales = gemm.out_scales + tile.first_scale(blocks(gemm.outputs, kHalf), tile.column);

  if constexpr (Sums::kSwapped) {  // a row is spread over both warpgroups, so it is put together first
    static_assert(Sums::kWidth * kHalf * sizeof(float) <= sizeof staging);
    auto* rows = reinterpret_cast<float (*)[kHalf]>(&staging);
    sync(kMultipliers, 2 * kWarpgroup);
    CUTE_UNROLL
    for (int i = 0; i < Sums::kValues; ++i) rows[sums.row(i)][sums.output(0, i)] = values[i];
    sync(kMultipliers, 2 * kWarpgroup);
    for (int row = threadIdx.x / 32 % 8; row < tile.rows; row += 8) {
      const float4 four = reinterpret_cast<float4*>(rows[row])[lane];
      const Quantizer<32> quantize(fmaxf(fmaxf(fabsf(four.x), fabsf(four.y)), fmaxf(fabsf(four.z), fabsf(four.w))));
      if (lane == 0) scales[row] = quantize.scale;
      if (first_output + 4 * lane < gemm.outputs) {
        reinterpret_cast<ushort2*>(out + row * gemm.outputs)[lane] = {quantize(four.x, four.y),
                                                                      quantize(four.z, four.w)};
      }
    }
    sync(kMultipliers, 2 * kWarpgroup);
  } else {  // a row lies in four lanes, and a warp stores its own 16 rows
    auto* rows = reinterpret_cast<uint8_t (*)[kHalf]>(&staging);
    CUTE_UNROLL
    for (int first = 0; first < 4; first += 2) {
      float largest = 0.f;
      CUTE_UNROLL
      for (int i = first; i < Sums::kValues; i += 4)
        largest = fmaxf(largest, fmaxf(fabsf(values[i]), fabsf(values[i + 1])));
      const Quantizer<4> quantize(largest);
      const int row = sums.row(first);
      if (lane % 4 == 0 && row < tile.rows) scales[row] = quantize.scale;
      CUTE_UNROLL
      for (int i = first; i < Sums::kValues; i += 4) {
        uint8_t* pair = rows[row] + swizzled(row, i / 8) + sums.output(0, i) % 16;
        *reinterpret_cast<uint16_t*>(pair) = quantize(values[i], values[i + 1]);
      }
    }
    __syncwarp();
    CUTE_UNROLL
    for (int turn = 0; turn < 4; ++turn) {
      const int row = sums.first_row() + threadIdx.x / 32 % 4 * 16 + turn * 4 + lane / 8, chunk = lane % 8;
      if (row < tile.rows && first_output + 16 * chunk < gemm.outputs) {
        reinterpret_cast<uint4*>(out + row * gemm.outputs)[chunk] =
            *reinterpret_cast<uint4*>(rows[row] + swizzled(row, chunk));
      }
    }
    __syncwarp();
  }
}

// Stores the activated values as fp32, for a scale that spans more than a tile. Eight lanes fill a sector.
template <class Sums>
CUTE_DEVICE void store_exact(const Gemm& gemm, const Tile& tile, Sums& sums) {
  static_assert(Sums::kSwapped);
  const int first_output = tile.column * kHalf;
  float* out = static_cast<float*>(gemm.out) + int64_t(tile.first_row) * gemm.outputs + first_output;
  CUTE_UNROLL
  for (int i = 0; i < Sums::kValues; ++i) {
    const int row = sums.row(i), output = sums.output(0, i);
    if (row < tile.rows && first_output + output < gemm.outputs) out[row * gemm.outputs + output] = sums.values[0][i];
  }
}

template <Float kType>
CUTE_DEVICE uint32_t pack(float first, float second) {
  if constexpr (kType == Float::bf16) {
    const __nv_bfloat162 pair = __floats2bfloat162_rn(first, second);
    return reinterpret_cast<const uint32_t&>(pair);
  } else {
    const __half2 pair = __floats2half2_rn(first, second);
    return reinterpret_cast<const uint32_t&>(pair);
  }
}

// Stores the down projection in 16 bits. A warpgroup lays out 64 rows of one half at a time, and copies them out.
template <Float kType, class Sums>
CUTE_DEVICE void store_rows(const Gemm& gemm, const Tile& tile, Sums& sums, Staging& staging) {
  auto* rows = reinterpret_cast<uint8_t (*)[2 * kHalf]>(staging.bytes[sums.warpgroup]);
  const int lane = threadIdx.x % 32, warp = threadIdx.x / 32 % 4;
  auto stage = [&](auto instruction, const float* eight, int row, int chunk) {
    instruction.copy(pack<kType>(eight[0], eight[1]), pack<kType>(eight[2], eight[3]), pack<kType>(eight[4], eight[5]),
                     pack<kType>(eight[6], eight[7]),
                     *reinterpret_cast<cute::uint128_t*>(rows[row] + swizzled(row, chunk)));
  };

  constexpr int kPasses = Sums::kSwapped ? blocks(Sums::kWidth, 64) : 2;
  CUTE_UNROLL
  for (int pass = 0; pass < kPasses; ++pass) {
    const int height = Sums::kSwapped ? min(Sums::kWidth - 64 * pass, 64) : 64;
    sync(kFirstWarpgroup + sums.warpgroup, kWarpgroup);
    if constexpr (Sums::kSwapped) {
      CUTE_UNROLL
      for (int block = 0; block < 2; ++block) {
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
    const int output = tile.first_output<Projection::down>(sums.half(pass)) + 8 * chunk;
    uint16_t* out = static_cast<uint16_t*>(gemm.out) + int64_t(tile.first_row + first_row) * gemm.outputs + output;
    CUTE_UNROLL
    for (int turn = 0; turn < height / 8; ++turn) {
      const int row = 8 * turn + 2 * warp + lane / 16;
      const uint4 eight = *reinterpret_cast<uint4*>(rows[row] + swizzled(row, chunk));
      if (first_row + row < tile.rows && output < gemm.outputs)
        *reinterpret_cast<uint4*>(out + row * gemm.outputs) = eight;
    }
  }
}

template <class Weights, Projection kProjection, class Sums>
CUTE_DEVICE void store_tile(const Gemm& gemm, const Tile& tile, Sums& sums, Staging& staging) {
  add_bias<kProjection>(gemm, tile, sums);
  if constexpr (kProjection == Projection::gate_up) {
    activate(gemm.activation, sums);
    if constexpr (Weights::kScalesEachStep) {
      store_quantized(gemm, tile, sums, staging);
    } else {
      store_exact(gemm, tile, sums);
    }
  } else if (gemm.out_type == Float::bf16) {
    store_rows<Float::bf16>(gemm, tile, sums, staging);
  } else {
    store_rows<Float::fp16>(gemm, tile, sums, staging);
  }
}

}  // namespace moe
