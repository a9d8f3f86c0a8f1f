// A library is built for one format of the weights and one type of `hidden`, so that a user waits only for their own.
#pragma once

#include "../arguments.cuh"

namespace moe {

enum class Format {
  plain,           // in the type of `hidden`
  e4m3_blocks,     // with a scale for each 128x128 block
  e4m3_rows,       // with a scale for each row, or one for all
  int8_rows,       // the same
  e4m3_groups,     // with a scale for each group, or a block's for each of its rows
  int8_groups,     // the same
  e4m7,            // a byte of sign and mantissa, whose `scales` are the exponents, and a global scale for each row
  int4_symmetric,  // with bf16 scales and `hidden`, and no zero points
  int4,            // with scales in the type of `hidden`, and zero points or none
  int4_any_scale,  // the same, with scales in any float type
  nvfp4,
  mxfp4,
};

constexpr Format kFormat = Format::MOE_FORMAT;
constexpr Dtype kType = Dtype::MOE_DTYPE;
constexpr bool kIsFp16 = kType == Dtype::fp16, kIsInt8 = kFormat == Format::int8_rows || kFormat == Format::int8_groups;
constexpr bool kHasExponents = kFormat == Format::e4m7;
constexpr int kWeightBits = kFormat == Format::plain ? 16 : kFormat <= Format::e4m7 ? 8 : 4;  // without the exponents

// Where a format's scales are applied: to each group of decoded weights, or to the sums of a block or a whole row.
constexpr bool kGroupScales = kFormat >= Format::e4m3_groups, kBlockScales = kFormat == Format::e4m3_blocks;
constexpr bool kRowScales = kFormat == Format::e4m3_rows || kFormat == Format::int8_rows || kHasExponents;
constexpr auto kSumScales = kHasExponents ? &Projection::global_scales : &Projection::scales;
constexpr bool kTakesZeroPoints = kFormat == Format::int4 || kFormat == Format::int4_any_scale;

}  // namespace moe
