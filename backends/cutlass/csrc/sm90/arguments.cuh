// What a library is given. native.py mirrors these structs.
#pragma once

#include <cstdint>

namespace moe {

enum class Dtype : int { bf16, fp16, fp32, int32, int64, e4m3, e8m0, uint8, int8 };

// A tensor of [experts, rows, columns] as the caller holds it. It may lack the last axes, or be null.
struct View {
  const uint8_t* data;
  int64_t expert_bytes;
  uint32_t row_bytes, column_bytes;
  Dtype type;
};

// One projection of every expert. A row is an output, or in `scales` a block of them.
struct Projection {
  View weights, scales, zero_points, global_scales, bias;
  int scale_rows, scale_columns;
  int scale_shift, scale_row_shift;  // a scale lasts 2^scale_shift inputs, and 2^scale_row_shift outputs
};

enum class Function : int { sigmoid_form, gelu, relu2 };

// min(f(g), limit_after) * (cap(clamp(up)) + up_offset), where g = min(gate, limit_before). Ungated, it is f(up).
// The sigmoid form is cap(g) * sigmoid(g * (linear + cubic * g^2)). An absent limit is infinite, and an absent cap is
// 0.
struct Activation {
  Function function;
  int gated;
  float linear, cubic, limit_before, limit_after, up_limit, up_offset, gate_cap, up_cap;
};

struct Layer {
  Projection projections[3];  // gate, up and down; without a gate, up comes twice
  View input_scales[2];       // of `hidden` and of the activated rows, for a call with static_scales
  Activation activation;
  int routed_experts, shared_experts, hidden, intermediate;
  int num_sms;  // of the device that holds it
};

// How a call is cut up. None of it changes a result's bits, except `gemv`.
struct Schedule {
  int gemv;      // every slot reads its own weights, and nothing is sorted
  int block_m;   // the most; shorter tiles leave room for more steps in flight
  int n_splits;  // the down projection and the sum over slots take turns, on this many ranges of N
};

// A slot is one use of an expert by a token. Each token has its k routed slots, then one per shared expert.
struct Call {
  const void *hidden, *ids, *weights, *expert_map;
  void *out, *kept, *scratch;  // `kept` is null, or gets what each slot's activation takes: gate, then up
  Dtype id_type, weight_type, map_type;
  int tokens, k, mapped_ids, weight_on_input, combine, static_scales;
  float scaling_factor;
  Schedule schedule;
};
static_assert(sizeof(Call) <= 128, "with a larger one, nvcc leaves branches on its fields in the sort's loops");

}  // namespace moe
