// What one launch is given. hopper.py mirrors these structs.
#pragma once

#include <cstdint>

namespace moe {

enum class Float : int { bf16, fp16, fp32 };

// One projection of every expert, [experts, outputs, inputs].
struct Matrices {
  const uint8_t* data;
  int64_t expert_bytes, row_bytes;
  const uint8_t* scales;  // [experts, blocks of outputs, blocks of inputs]; for int4, outputs lie side by side
  int64_t scale_expert_bytes, scale_output_bytes, scale_step_bytes;
  const float* bias;  // [experts, outputs], or null
  Float scale_type;
  int scale_shift;  // along the inputs, a scale lasts 2^scale_shift steps
};

// min(cap(g) * sigmoid(g * (linear + cubic * g^2)), limit_after) * (cap(clamp(up)) + up_offset),
// where g = min(gate, limit_before). An absent limit is infinite, and an absent cap is 0.
struct Activation {
  float linear, cubic, limit_before, limit_after, up_limit, up_offset, gate_cap, up_cap;
};

struct Gemm {
  Matrices halves[2];         // gate and up; or the down projection, twice
  const uint8_t* inputs;      // e4m3: a row per token for the first GEMM, and the sorted rows for the second
  const float* input_scales;  // of the sorted rows, transposed within each expert
  const int* bounds;          // expert e has the sorted rows from bounds[e] to bounds[e + 1]
  const int* slot_of_row;
  int* tiles_taken;                              // zero at launch
  void* out;                                     // a row for each sorted row
  float* out_scales;                             // laid out as input_scales, where `out` is e4m3
  int experts, outputs, width, slots_per_token;  // an input row has `width` values
  Float out_type;                                // of the second GEMM
  Activation activation;
};

}  // namespace moe
