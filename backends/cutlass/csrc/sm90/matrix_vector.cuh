// Tiny batches of 4-bit weights, in two launches and with no sort: every slot streams its expert's weights from global
// memory to registers, past one row. A block has 16 weight rows, and its warps share out their slots and columns.
#pragma once

#include "activation.cuh"
#include "decode.cuh"
#include "layer.cuh"

namespace moe {

constexpr int kMostVectorWarps = 16, kGroupsInFlight = 4;

// Two weight rows for each quad of a warp, which reads a group of both at a time.
template <class Decoder>
class Dot {
 public:
  float sums[2] = {};

  CUTE_DEVICE void point(int which, const Matrices& matrices, int expert, int row) {
    data_[which] = matrices.data + expert * matrices.expert_bytes + row * matrices.row_bytes;
    scales_[which] = matrices.scales + expert * matrices.scale_expert_bytes + row * matrices.scale_output_bytes;
  }

  // Sums the products with one of `parts` ranges of the row. `before_row` runs once the first weights are on their way.
  template <class Function>
  CUTE_DEVICE void sum(const Matrices& like, const uint16_t* row, int width, int part, int parts, Function before_row) {
    const int share = blocks(blocks(width, kGroup), parts) * kGroup, first = part * share;
    const int quad = threadIdx.x % 32 / 4, own = threadIdx.x % 4 * 32, scale_stride = scale_byte<Decoder>(like, kGroup);
    for (int which : {0, 1}) data_[which] += (first + own) / 2, scales_[which] += scale_byte<Decoder>(like, first + own);
    auto* pairs = reinterpret_cast<const uint32_t*>(row + first + own + quad / 2 * 8 + quad % 2 * 2);

    float products[4] = {};
    CUTE_NO_UNROLL
    for (int left = min(share, width - first); left > 0; left -= kGroupsInFlight * kGroup) {
      uint32_t words[kGroupsInFlight][2][4], scales[kGroupsInFlight][2], inputs[kGroupsInFlight][2];
      CUTE_UNROLL
      for (int group = 0; group < kGroupsInFlight; ++group) {
        const bool inside = group * kGroup + own < left;  // outside, a scale of zero makes any words zeros
        for (int which : {0, 1}) {
          stream(data_[which] + group * kGroup / 2, inside, words[group][which]);
          scales[group][which] = inside ? __ldg(reinterpret_cast<const Stored*>(scales_[which])) : 0;
          scales_[which] += scale_stride;
        }
      }
      before_row();
      CUTE_UNROLL
      for (int group = 0; group < kGroupsInFlight; ++group) {
        for (int i : {0, 1}) inputs[group][i] = group * kGroup + own < left ? pairs[group * kGroup / 2 + 2 * i] : 0;
      }
      CUTE_UNROLL
      for (int group = 0; group < kGroupsInFlight; ++group) {
        if (group * kGroup < left) multiply(words[group], scales[group], inputs[group], products);
      }
      for (int which : {0, 1}) data_[which] += kGroupsInFlight * kGroup / 2;
      pairs += kGroupsInFlight * kGroup / 2;
    }
    for (int which : {0, 1}) {
      sums[which] = products[2 * which] + products[2 * which + 1];
      for (int distance : {1, 2}) sums[which] += __shfl_xor_sync(kWholeWarp, sums[which], distance);
    }
  }

 private:
  using Stored = typename Decoder::Stored;

  static CUTE_DEVICE void stream(const uint8_t* from, bool wanted, uint32_t (&words)[4]) {
    asm volatile(
        "{ .reg .pred wanted; setp.ne.b32 wanted, %5, 0;"
        "  @wanted ld.global.nc.L1::no_allocate.L2::128B.v4.u32 {%0, %1, %2, %3}, [%4]; }"
        : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])
        : "l"(from), "r"(int(wanted)));
  }

  // The right operand has eight columns, and a quad holds each. Of a group's eight instructions, the n'th has its inputs
  // in column n and zeros elsewhere, so a quad needs only an eighth of the inputs.
  static CUTE_DEVICE void multiply(const uint32_t (&words)[2][4], const uint32_t (&scales)[2],
                                   const uint32_t (&inputs)[2], float (&products)[4]) {
    const int quad = threadIdx.x % 32 / 4;
    const uint32_t right[] = {__byte_perm(inputs[0], inputs[1], 0x5410), __byte_perm(inputs[0], inputs[1], 0x7632)};
    const Decoder upper(scales[0]), lower(scales[1]);
    CUTE_UNROLL
    for (int n = 0; n < 8; ++n) {
      const int word = n / 2, pair = n % 2 * 2;
      asm("mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, "
          "{%0, %1, %2, %3};"
          : "+f"(products[0]), "+f"(products[1]), "+f"(products[2]), "+f"(products[3])
          : "r"(upper(words[0], word, pair)), "r"(lower(words[1], word, pair)), "r"(upper(words[0], word, pair + 1)),
            "r"(lower(words[1], word, pair + 1)), "r"(quad == n ? right[0] : 0), "r"(quad == n ? right[1] : 0));
    }
  }

  const uint8_t *data_[2], *scales_[2];
};

// Adds up the warps' sums in a fixed order. The first warp gets the result.
CUTE_DEVICE void sum_over_warps(float (&sums)[2]) {
  __shared__ float2 of_warps[kMostVectorWarps][8];
  const int warp = threadIdx.x / 32, quad = threadIdx.x % 32 / 4;
  if (threadIdx.x % 4 == 0) of_warps[warp][quad] = {sums[0], sums[1]};
  __syncthreads();
  if (warp > 0) return;
  sums[0] = sums[1] = 0.f;
  CUTE_UNROLL
  for (int other = threadIdx.x % 4; other < kMostVectorWarps; other += 4) {
    if (other < blockDim.x / 32) sums[0] += of_warps[other][quad].x, sums[1] += of_warps[other][quad].y;
  }
  for (float& sum : sums) {
    for (int distance : {1, 2}) sum += __shfl_xor_sync(kWholeWarp, sum, distance);
  }
}

// Asks L2 for a block's share of so many bytes.
CUTE_DEVICE void prefetch_share(const uint8_t* start, int bytes) {
  const int share = blocks(blocks(bytes, 128), gridDim.x), first = blockIdx.x * share;
  for (int line = first + threadIdx.x; line < first + share && line * 128 < bytes; line += blockDim.x) {
    asm volatile("prefetch.global.L2 [%0];" ::"l"(start + line * 128));
  }
}

// Writes eight values of a slot's activated row.
template <class Decoder>
__global__ void __maxnreg__(80)
    vector_gate_up(const __grid_constant__ Layer layer, const __grid_constant__ Call call, __nv_bfloat16* activated) {
  const int per_token = slots_per_token(layer, call), token = blockIdx.y / per_token;
  const int output = 8 * blockIdx.x + threadIdx.x % 32 / 4;
  cudaGridDependencySynchronize();
  if (call.schedule.flags & 1) cudaTriggerProgrammaticLaunchCompletion();
  const Slot slot(layer, call, token, blockIdx.y % per_token);
  if (slot.expert < 0) return;

  Dot<Decoder> dot;
  float gains[2];
  for (int which : {0, 1}) {
    dot.point(which, layer.matrices[which], slot.expert, output);
    gains[which] = gain_of<Decoder>(layer.matrices[which], slot.expert) * slot.input_weight;
  }
  const uint16_t* row = static_cast<const uint16_t*>(call.hidden) + token * layer.hidden;
  dot.sum(layer.matrices[0], row, layer.hidden, threadIdx.x / 32, blockDim.x / 32, [] {});
  if (call.schedule.flags & 8) {
    const Matrices& down = layer.matrices[2];
    prefetch_share(down.data + slot.expert * down.expert_bytes, layer.hidden * down.row_bytes);
    prefetch_share(down.scales + slot.expert * down.scale_expert_bytes, layer.hidden * down.scale_output_bytes);
  }
  if (call.schedule.flags & 2) cudaTriggerProgrammaticLaunchCompletion();
  sum_over_warps(dot.sums);
  if (threadIdx.x >= 32 || threadIdx.x % 4 > 0) return;

  float halves[2][1];
  for (int which : {0, 1}) {
    const float* bias = layer.matrices[which].bias;
    halves[which][0] = dot.sums[which] * gains[which] + (bias ? bias[slot.expert * layer.intermediate + output] : 0.f);
  }
  activate(layer.activation, halves[0], halves[1]);
  activated[blockIdx.y * layer.intermediate + output] = __float2bfloat16_rn(halves[0][0]);
}

// Writes 16 values of a row of `out`: the weighted sum of the projections of `terms` consecutive slots.
// Only the activated rows come from the launch before, which has itself waited for everything else.
template <class Decoder>
__global__ void __maxnreg__(80)
    vector_down(const __grid_constant__ Layer layer, const __grid_constant__ Call call, const uint16_t* activated,
                int terms, int parts) {
  const Matrices& down = layer.matrices[2];
  const int per_token = slots_per_token(layer, call), output = 16 * blockIdx.x + threadIdx.x % 32 / 4 * 2;
  if (call.schedule.flags & 4) cudaTriggerProgrammaticLaunchCompletion();
  float sums[2] = {};
  for (int job = threadIdx.x / 32; job < terms * parts; job += blockDim.x / 32) {
    const int index = blockIdx.y * terms + job / parts, part = job % parts;
    const Slot slot(layer, call, index / per_token, index % per_token);
    if (slot.expert < 0) continue;
    Dot<Decoder> dot;
    for (int which : {0, 1}) dot.point(which, down, slot.expert, output + which);
    const float gain = gain_of<Decoder>(down, slot.expert);
    dot.sum(down, activated + index * layer.intermediate, layer.intermediate, part, parts,
            [] { cudaGridDependencySynchronize(); });
    for (int which : {0, 1}) {
      const float bias = down.bias && part == 0 ? down.bias[slot.expert * layer.hidden + output + which] : 0.f;
      sums[which] += (dot.sums[which] * gain + bias) * slot.output_weight;
    }
  }
  cudaGridDependencySynchronize();  // `out` may be `hidden`, which that launch reads
  sum_over_warps(sums);
  if (threadIdx.x < 32 && threadIdx.x % 4 == 0) {
    static_cast<uint32_t*>(call.out)[(blockIdx.y * layer.hidden + output) / 2] = pack(Number::bf16, sums[0], sums[1]);
  }
}

template <class Decoder>
class VectorCall {
 public:
  VectorCall(const Layer& layer, const Call& call, Arena& arena)
      : layer_(layer),
        call_(call),
        slots_(call.tokens * slots_per_token(layer, call)),
        activated_(arena.take<uint16_t>(int64_t(slots_) * layer.intermediate)) {}

  void start(Launcher& launch) const {
    const int up_warps = min(blocks(layer_.hidden, kGroupsInFlight * kGroup), call_.schedule.tile_rows);
    launch(vector_gate_up<Decoder>, dim3(layer_.intermediate / 8, slots_), 32 * up_warps, 0, layer_, call_,
           reinterpret_cast<__nv_bfloat16*>(activated_));

    const int terms = call_.combine ? slots_per_token(layer_, call_) : 1, most = call_.schedule.slabs;
    const int parts = max(1, min(blocks(layer_.intermediate, kGroupsInFlight * kGroup), most / terms));
    const int warps = blocks(terms * parts, blocks(terms * parts, most));
    launch(vector_down<Decoder>, dim3(layer_.hidden / 16, slots_ / terms), 32 * warps, 0, layer_, call_, activated_,
           terms, parts);
  }

 private:
  const Layer& layer_;
  const Call& call_;
  const int slots_;
  uint16_t* const activated_;
};

}  // namespace moe
