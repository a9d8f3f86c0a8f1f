// The activations, in fp32.
#pragma once

#include "arguments.cuh"
#include "ptx/basics.cuh"

namespace moe {

CUTE_DEVICE float sigmoid(float x) { return __fdividef(1.f, 1.f + __expf(-x)); }

// The sigmoid form of tanh would be faster, but it cancels near zero.
CUTE_DEVICE float soft_cap(float x, float cap) { return cap == 0.f ? x : cap * tanhf(__fdividef(x, cap)); }

// Unlike fminf, it lets a NaN through.
CUTE_DEVICE float at_most(float x, float limit) { return x > limit ? limit : x; }

// Applies the activation's function alone.
template <int kCount>
CUTE_DEVICE void activate(const Activation& form, float (&values)[kCount]) {
  auto each = [&](auto function) {
    CUTE_UNROLL
    for (float& value : values) value = function(value);
  };
  if (form.function == Function::relu2) return each([](float x) { return x < 0.f ? 0.f : x * x; });
  if (form.function == Function::gelu) return each([](float x) { return 0.5f * x * (1.f + erff(0.70710678f * x)); });
  each([&](float x) { return soft_cap(x, form.gate_cap) * sigmoid(x * (form.linear + form.cubic * x * x)); });
}

// Leaves the results in `gates`.
template <int kCount>
CUTE_DEVICE void activate_gated(const Activation& form, float (&gates)[kCount], const float (&ups)[kCount]) {
  const bool is_silu = form.function == Function::sigmoid_form && form.cubic == 0.f;
  if (is_silu && form.up_limit == INFINITY && form.gate_cap == 0.f && form.up_cap == 0.f) {
    CUTE_UNROLL
    for (int i = 0; i < kCount; ++i) gates[i] *= sigmoid(form.linear * gates[i]) * (ups[i] + form.up_offset);
    return;
  }
  CUTE_UNROLL
  for (float& gate : gates) gate = at_most(gate, form.limit_before);
  activate(form, gates);
  CUTE_UNROLL
  for (int i = 0; i < kCount; ++i) {
    const float up = -at_most(-at_most(ups[i], form.up_limit), form.up_limit);
    gates[i] = at_most(gates[i], form.limit_after) * (soft_cap(up, form.up_cap) + form.up_offset);
  }
}

}  // namespace moe
