// Tiny batches, in two launches and with no sort: every slot streams its expert's weights past one row.
// A launch has one block to an SM and fills half of it, so down's first weights arrive while gate and up finish.
#pragma once

#include "activation.cuh"
#include "layer.cuh"
#include "row_stream.cuh"

namespace moe {

// The block's share of so many pairs of weight rows.
CUTE_DEVICE Pairs share_of(int pairs, int block, int block_count) {
  const int share = blocks(pairs, block_count);
  return {block * share, min((block + 1) * share, pairs)};
}

// Writes some of the activated row of one of a token's slots. A pair is a row of gate and the same one of up.
template <class Decoder>
__global__ void __launch_bounds__(kStreamThreads, 2)
    vector_gate_up(const __grid_constant__ Layer layer, const __grid_constant__ Call call, const Warps warps,
                   uint16_t* activated) {
  const Matrices &gate = layer.matrices[0], &up = layer.matrices[1];
  const int per_token = slots_per_token(layer, call), token = blockIdx.y, lane = threadIdx.x % 32;
  stamp(0);
  RowStream<Decoder, 1> stream(warps);
  stream.aim(gate, up, static_cast<const uint16_t*>(call.hidden) + token * layer.hidden, layer.hidden, stream.piece(0));

  // The blocks are shared out among the slots that are not skipped. While it waits, lane n plans for n + 1 of them.
  const int blocks_per_slot = max(gridDim.x / (lane + 1), 1);
  int rank = blockIdx.x / blocks_per_slot;
  if (call.schedule.flags & 16) rank %= lane + 1;
  Pairs pairs = share_of(layer.intermediate, blockIdx.x % blocks_per_slot, blocks_per_slot);
  keep(rank, pairs.first, pairs.end);

  cudaGridDependencySynchronize();
  stamp(1);
  if (call.schedule.flags & 1) cudaTriggerProgrammaticLaunchCompletion();
  const SlotEntry entry(call, token, min(lane, per_token - 1));
  stream.load_inputs();
  const Slot of_lane(layer, call, entry);
  const unsigned live = __ballot_sync(kWholeWarp, lane < per_token && of_lane.expert >= 0);
  for (int* planned : {&rank, &pairs.first, &pairs.end}) *planned = __shfl_sync(kWholeWarp, *planned, __popc(live) - 1);
  const int column = __ffs(__ballot_sync(kWholeWarp, __popc(live << (31 - lane)) > rank)) - 1;
  if (column < 0) return;
  const int expert = __shfl_sync(kWholeWarp, of_lane.expert, column), output = pairs.first + stream.thread();
  __builtin_assume(expert >= 0);
  stamp(2);
  stream.start(gate, up, expert, pairs);
  stamp(3);

  const float weight = __shfl_sync(kWholeWarp, of_lane.input_weight, column);
  const float2 gains{weight * gain_of<Decoder>(gate, expert), weight * gain_of<Decoder>(up, expert)};
  bool prefetches = call.schedule.flags & 32 && stream.thread() == 0;
  stream.multiply(gate, up, pairs, 0, gains, [&] {
    if (prefetches) {
      prefetches = false;
      const Matrices& down = layer.matrices[2];
      const int per = gridDim.x / __popc(live), share = blocks(layer.hidden, per), first = min(blockIdx.x % per * share, layer.hidden - share);
      const int rows = min(share, 98304 / down.row_bytes);
      asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(down.data + expert * down.expert_bytes + first * down.row_bytes), "r"(rows * down.row_bytes));
      if (Decoder::kPairsPerWord == 4) asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(down.scales + expert * down.scale_expert_bytes + first * down.scale_output_bytes), "r"(rows * down.scale_output_bytes));
    }
    if (!(call.schedule.flags & 2)) cudaTriggerProgrammaticLaunchCompletion();
  });

  stamp(5);
  float halves[2][1] = {};
  for (int which : {0, 1}) {
    const float* bias = layer.matrices[which].bias;
    if (bias && output < pairs.end) halves[which][0] = bias[expert * layer.intermediate + output];
  }
  __syncthreads();
  stamp(6);
  if (output >= pairs.end) return;
  const float2 sums = stream.total();
  halves[0][0] += sums.x, halves[1][0] += sums.y;
  activate(layer.activation, halves[0], halves[1]);
  activated[(token * per_token + column) * layer.intermediate + output] = pack(Decoder::kType, halves[0][0], 0.f);
  dump(call, 0);
}

// Writes some of a row of `out`: the weighted sum of the projections of `terms` consecutive slots, whose rows count as
// one long one. Only the activated rows come from the launch before, which has itself waited for everything else.
template <class Decoder>
__global__ void __launch_bounds__(kStreamThreads, 2)
    vector_down(const __grid_constant__ Layer layer, const __grid_constant__ Call call, const Warps warps,
                const uint16_t* activated, int terms) {
  const Matrices& down = layer.matrices[2];
  const int per_token = slots_per_token(layer, call), token = blockIdx.y * terms / per_token;
  const int first_column = blockIdx.y * terms % per_token, pieces = RowStream<Decoder, 2>::pieces(layer.intermediate);
  const Pairs pairs = share_of(layer.hidden / 2, blockIdx.x, gridDim.x);
  stamp(0);
  RowStream<Decoder, 2> stream(warps);
  const int output = pairs.first + stream.thread();
  if (!(call.schedule.flags & 4)) cudaTriggerProgrammaticLaunchCompletion();

  float2 bias{};
  for (int pass = 0; pass < warps.passes; ++pass) {
    const int term = min(stream.piece(pass) / pieces, terms - 1);  // the last one's pieces go on past its edge
    const SlotEntry entry(call, token, first_column + term);
    const uint16_t* row = activated + (blockIdx.y * terms + term) * layer.intermediate;
    stream.aim(down, down, row, layer.intermediate, stream.piece(pass) - term * pieces);
    const Slot slot(layer, call, entry);
    stream.start(down, down, slot.expert, pairs);
    stamp(1);
    const float gain = slot.output_weight * gain_of<Decoder>(down, max(slot.expert, 0));
    if (pass == 0 && down.bias && output < pairs.end) {
      for (int column = first_column; column < first_column + terms; ++column) {
        const Slot each(layer, call, {call, token, column});
        if (each.expert < 0) continue;
        const float* two = down.bias + each.expert * layer.hidden + 2 * output;
        bias.x += each.output_weight * two[0], bias.y += each.output_weight * two[1];
      }
    }
    cudaGridDependencySynchronize();
    stamp(2);
    if (call.schedule.flags & 64) cudaTriggerProgrammaticLaunchCompletion();
    stream.load_inputs();
    stamp(3);
    stream.multiply(down, down, pairs, pass, {gain, gain}, [] {});
  }

  stamp(5);
  __syncthreads();
  stamp(6);
  if (output >= pairs.end) return;
  const float2 sums = stream.total();
  static_cast<uint32_t*>(call.out)[blockIdx.y * layer.hidden / 2 + output] =
      pack(Decoder::kType, sums.x + bias.x, sums.y + bias.y);
  dump(call, 1);
}

template <class Decoder>
class VectorCall {
 public:
  VectorCall(const Layer& layer, const Call& call, Arena& arena)
      : layer_(layer),
        call_(call),
        per_token_(slots_per_token(layer, call)),
        activated_(arena.take<uint16_t>(int64_t(call.tokens) * per_token_ * layer.intermediate)) {}

  void start(Launcher& launch) const {
    using Stream = RowStream<Decoder, 1>;
    const Warps up = Warps::covering(Stream::pieces(layer_.hidden));
    const int per_slot = blocks_for(layer_.intermediate, up, call_.tokens * per_token_);
    launch(vector_gate_up<Decoder>, dim3(call_.schedule.flags & 16 ? max(layer_.processors, per_slot * per_token_) : per_slot * per_token_, call_.tokens), up.threads(), Stream::kSharedBytes,
           layer_, call_, up, activated_);

    const int terms = call_.combine ? per_token_ : 1, out_rows = call_.tokens * per_token_ / terms;
    const Warps down = Warps::covering(terms * Stream::pieces(layer_.intermediate));
    launch(vector_down<Decoder>, dim3(blocks_for(layer_.hidden / 2, down, out_rows), out_rows), down.threads(),
           Stream::kSharedBytes, layer_, call_, down, activated_, terms);
  }

 private:
  // For each of so many jobs: its share of the SMs, or as many as its sums need.
  int blocks_for(int pairs, const Warps& warps, int jobs) const {
    return max(min(layer_.processors * (call_.schedule.flags & 8 ? 2 : 1) / jobs, pairs), blocks(pairs, warps.most_pairs()));
  }

  const Layer& layer_;
  const Call& call_;
  const int per_token_;
  uint16_t* const activated_;
};

// The kind of call that the schedule asks for.
template <class Decoder, class Weights>
void run_scheduled(const Layer& layer, const Call& call, Arena& arena, Launcher* launch) {
  if (call.schedule.matrix_vector) return run_as<VectorCall<Decoder>>(layer, call, arena, launch);
  run_as<GroupedCall<Weights>>(layer, call, arena, launch);
}

}  // namespace moe
