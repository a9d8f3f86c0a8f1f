// The gated activations, in fp32.
#pragma once

#include "arguments.cuh"
#include "ptx/basics.cuh"

namespace moe {

CUTE_DEVICE float sigmoid(float x) { return __fdividef(1.f, 1.f + __expf(-x)); }

// The sigmoid form of tanh would be faster, but it cancels near zero.
CUTE_DEVICE float soft_cap(float x, float cap) { return cap == 0.f ? x : cap * tanhf(__fdividef(x, cap)); }

// Unlike fminf, it lets a NaN through.
CUTE_DEVICE float at_most(float x, float limit) { return x > limit ? limit : x; }

// Leaves the results in `gates`.
template <int kCount>
CUTE_DEVICE void activate(const Activation& form, float (&gates)[kCount], const float (&ups)[kCount]) {
  if (form.cubic == 0.f && form.up_limit == INFINITY && form.gate_cap == 0.f && form.up_cap == 0.f) {
    CUTE_UNROLL
    for (int i = 0; i < kCount; ++i) gates[i] *= sigmoid(form.linear * gates[i]) * (ups[i] + form.up_offset);
    return;
  }
  CUTE_UNROLL
  for (int i = 0; i < kCount; ++i) {
    const float gate = at_most(gates[i], form.limit_before);
    const float up = -at_most(-at_most(ups[i], form.up_limit), form.up_limit);
    const float opening = soft_cap(gate, form.gate_cap) * sigmoid(gate * (form.linear + form.cubic * gate * gate));
    gates[i] = at_most(opening, form.limit_after) * (soft_cap(up, form.up_cap) + form.up_offset);
  }
}

}  // namespace moe
