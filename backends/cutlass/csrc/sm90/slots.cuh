// What a call says of each slot.
#pragma once

#include "arguments.cuh"
#include "formats/numbers.cuh"

namespace moe {

CUTE_HOST_DEVICE int slots_per_token(const Layer& layer, const Call& call) { return call.k + layer.shared_experts; }

CUTE_HOST_DEVICE int expert_count(const Layer& layer) { return layer.routed_experts + layer.shared_experts; }

CUTE_DEVICE int64_t integer_at(const void* array, Dtype type, int64_t index) {
  return type == Dtype::int64 ? static_cast<const int64_t*>(array)[index] : static_cast<const int*>(array)[index];
}

// Returns the expert's place here, or -1 for a slot that is skipped.
CUTE_DEVICE int local_expert(const Layer& layer, const Call& call, int64_t id) {
  if (call.expert_map) id = 0 <= id && id < call.mapped_ids ? integer_at(call.expert_map, call.map_type, id) : -1;
  return 0 <= id && id < layer.routed_experts ? id : -1;
}

// A slot's id and weight as they are stored. Making one only starts the loads.
struct SlotEntry {
  int column;
  uint32_t id_words[2] = {}, weight_bits = 0;

  CUTE_DEVICE SlotEntry(const Call& call, int token, int column) : column(column) {
    if (column >= call.k) return;
    const int index = token * call.k + column, is_wide = call.id_type == Dtype::int64;
    const uint32_t* words = static_cast<const uint32_t*>(call.ids) + (index << is_wide);
    id_words[0] = words[0], id_words[1] = words[is_wide];
    weight_bits = call.weight_type == Dtype::fp32 ? static_cast<const uint32_t*>(call.weights)[index]
                                                  : static_cast<const uint16_t*>(call.weights)[index];
  }
};

struct Slot {
  int expert;
  float input_weight = 1.f, output_weight = 1.f;

  CUTE_DEVICE Slot(const Layer& layer, const Call& call, const SlotEntry& entry) {
    if (entry.column >= call.k) {
      expert = layer.routed_experts + entry.column - call.k;
      return;
    }
    const auto [low, high] = entry.id_words;
    const float weight = widened(call.weight_type, entry.weight_bits);
    expert = local_expert(layer, call, call.id_type == Dtype::int64 ? int64_t(uint64_t(high) << 32 | low) : int(low));
    input_weight = call.weight_on_input ? weight : 1.f;
    output_weight = call.scaling_factor * (call.weight_on_input ? 1.f : weight);
  }
};

}  // namespace moe
