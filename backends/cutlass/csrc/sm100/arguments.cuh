// What the sm100 library is given. native.py mirrors it.
#pragma once

#include <cstdint>

namespace moe {

enum class TileShape : int { swapped, one_sm, two_sms };

// Every tensor is contiguous, and `outputs` and `width` are multiples of 128.
struct GroupedGemm {
  const void* weights;         // e4m3 [experts, outputs, width]
  const float* weight_scales;  // [experts, outputs / 128, width / 128]
  const void* inputs;          // e4m3 [sorted rows, width]
  const float* input_scales;   // [sorted rows, width / 128]
  const int* expert_offsets;   // expert e has the sorted rows from entry e to entry e + 1
  void *out, *workspace;       // `out` is [sorted rows, outputs]
  int64_t workspace_bytes;
  int experts, outputs, width, num_sms;
  TileShape tile;
};

}  // namespace moe
