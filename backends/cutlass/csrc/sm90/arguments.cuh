// What a library is given. hopper.py mirrors these structs.
#pragma once

#include <cstdint>

namespace moe {

enum class Dtype : int { bf16, fp16, fp32, int32, int64, e4m3, e8m0 };

// One projection of every expert, [experts, outputs, inputs].
struct Projection {
  const uint8_t* data;
  const uint8_t* scales;  // [experts, blocks of outputs, blocks of inputs]
  int64_t expert_bytes, scale_expert_bytes;
  uint32_t row_bytes, scale_output_bytes, scale_input_bytes;
  Dtype scale_type;
  int scale_shift;             // along the inputs, a scale lasts 2^scale_shift values
  const float* global_scales;  // [experts], or null
  const float* bias;           // [experts, outputs], or null
};

// min(cap(g) * sigmoid(g * (linear + cubic * g^2)), limit_after) * (cap(clamp(up)) + up_offset),
// where g = min(gate, limit_before). An absent limit is infinite, and an absent cap is 0.
struct Activation {
  float linear, cubic, limit_before, limit_after, up_limit, up_offset, gate_cap, up_cap;
};

struct Layer {
  Projection projections[3];  // gate, up and down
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
  const float *static_hidden_scale, *static_activated_scale;  // or null
  void *out, *scratch;
  Dtype type, id_type, weight_type, map_type;
  int tokens, k, mapped_ids, weight_on_input, combine;
  float scaling_factor;
  Schedule schedule;
};

}  // namespace moe
