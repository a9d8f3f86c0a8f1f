// Tiny batches, in two launches and with no sort: every slot streams its expert's weights past one row.
// A launch has one block to an SM and fills half of it, so down's first weights arrive while gate and up finish.
#pragma once

#include "activation.cuh"
#include "layer.cuh"
#include "row_stream.cuh"

namespace moe {

// Two blocks of gate and up don't fit an SM, and one of each kind does.
constexpr int kGateUpBytes = 121 * 1024, kDownBytes = 102 * 1024;

// The block's share of so many pairs of weight rows.
CUTE_DEVICE Pairs share_of(int pairs, int block, int block_count) {
  const int share = blocks(pairs, block_count);
  return {block * share, min((block + 1) * share, pairs)};
}

// Writes some of the activated row of one of a token's slots.
template <class Decoder>
__global__ void __launch_bounds__(kStreamThreads, 2)
    vector_gate_up(const __grid_constant__ Layer layer, const __grid_constant__ Call call, const __grid_constant__ Cut cut,
                   uint16_t* activated) {
  const int per_token = slots_per_token(layer, call), token = blockIdx.y, lane = threadIdx.x % 32;
  const uint16_t* row = static_cast<const uint16_t*>(call.hidden) + token * layer.hidden;
  stamp(0);
  RowStream<Decoder, false> stream(layer, cut, layer.hidden);
  stream.make_ring(false);

  // The blocks are shared out among the slots that are not skipped. While it waits, lane n plans for n + 1 of them.
  // Blocks that are left over repeat the first ones' work: on an idle SM, two blocks of down would land.
  const int blocks_per_slot = max(gridDim.x / (lane + 1), 1);
  int rank = blockIdx.x / blocks_per_slot % (lane + 1);
  Pairs pairs = share_of(layer.intermediate, blockIdx.x % blocks_per_slot, blocks_per_slot);
  keep(rank, pairs.first, pairs.end);

  cudaGridDependencySynchronize();
  stamp(1);
  const SlotEntry entry(call, token, min(lane, per_token - 1));
  if (64 * stream.thread() < layer.hidden) asm volatile("prefetch.global.L2 [%0];" ::"l"(row + 64 * stream.thread()));
  const Slot of_lane(layer, call, entry);
  const unsigned live = __ballot_sync(kWholeWarp, lane < per_token && of_lane.expert >= 0);
  if (live == 0) return;
  for (int* planned : {&rank, &pairs.first, &pairs.end}) *planned = __shfl_sync(kWholeWarp, *planned, __popc(live) - 1);
  const int column = __ffs(__ballot_sync(kWholeWarp, __popc(live << (31 - lane)) > rank)) - 1;
  const int expert = __shfl_sync(kWholeWarp, of_lane.expert, column), output = pairs.first + stream.thread();

  float gains[2], halves[2][1] = {};
  for (int which : {0, 1}) {
    const Matrices& of = layer.matrices[which];
    gains[which] = global_scale_of(of, expert);
    if (of.bias && output < pairs.end) halves[which][0] = of.bias[expert * layer.intermediate + output];
  }
  stream.load_inputs(row);
  stamp(2);
  stream.start(lane < 2 ? expert : -1, pairs);
  stamp(3);
  stream.multiply(Decoder::kGain * __shfl_sync(kWholeWarp, of_lane.input_weight, column), false, [&](int pairs_left) {
    if (pairs_left <= (call.schedule.flags & 255) * cut.teams) cudaTriggerProgrammaticLaunchCompletion();
  });

  stamp(5);
  __syncthreads();
  if (output >= pairs.end) return;
  const float2 sums = stream.total();
  stamp(6);
  halves[0][0] += gains[0] * sums.x, halves[1][0] += gains[1] * sums.y;
  activate(layer.activation, halves[0], halves[1]);
  activated[(token * per_token + column) * layer.intermediate + output] = pack(Decoder::kType, halves[0][0], 0.f);
  dump(call, 0);
}

// Writes some of a row of `out`: the weighted sum of the projections of `terms` consecutive slots, whose rows count as
// one long one. Only the activated rows come from the launch before, which has itself waited for everything else.
template <class Decoder>
__global__ void __launch_bounds__(kStreamThreads, 2)
    vector_down(const __grid_constant__ Layer layer, const __grid_constant__ Call call, const __grid_constant__ Cut cut,
                const uint16_t* activated, int terms) {
  const Matrices& down = layer.matrices[2];
  const int per_token = slots_per_token(layer, call), token = blockIdx.y * terms / per_token;
  const int first_column = blockIdx.y * terms % per_token, lane = threadIdx.x % 32;
  const Pairs pairs = share_of(layer.hidden / 2, blockIdx.x, gridDim.x);
  stamp(0);
  cudaTriggerProgrammaticLaunchCompletion();
  RowStream<Decoder, true> stream(layer, cut, layer.intermediate);
  const int output = pairs.first + stream.thread();

  float2 bias{};
  for (int first = 0; first < terms; first += cut.runs) {
    const SlotEntry entry(call, token, first_column + min(first + lane, terms - 1));
    stream.make_ring(first > 0);
    const Slot slot(layer, call, entry);
    const int expert = lane < min(cut.runs, terms - first) ? slot.expert : -1;
    const float global_scale = global_scale_of(down, max(expert, 0));
    stream.start(expert, pairs);
    stamp(1);
    for (int run = 0; down.bias && run < cut.runs; ++run) {
      const int of_run = __shfl_sync(kWholeWarp, expert, run);
      const float weight = __shfl_sync(kWholeWarp, slot.output_weight, run);
      if (of_run < 0 || output >= pairs.end) continue;
      const float* two = down.bias + of_run * layer.hidden + 2 * output;
      bias.x += weight * two[0], bias.y += weight * two[1];
    }
    const float weight = __shfl_sync(kWholeWarp, Decoder::kGain * global_scale * slot.output_weight, stream.run());
    const uint16_t* row = activated + (blockIdx.y * terms + min(first + stream.run(), terms - 1)) * layer.intermediate;
    cudaGridDependencySynchronize();
    stamp(2);
    stream.load_inputs(row);
    stamp(3);
    stream.multiply(weight, first > 0, [](int) {});
  }

  stamp(5);
  __syncthreads();
  if (output >= pairs.end) return;
  const float2 sums = stream.total();
  stamp(6);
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
    const Cut up = RowStream<Decoder, false>::cut_for(layer_.matrices[0], layer_.hidden, 2, kGateUpBytes, call_.schedule.flags >> 8);
    const int up_blocks = max(layer_.processors / call_.tokens, per_token_ * blocks(layer_.intermediate, up.most_pairs()));
    launch(vector_gate_up<Decoder>, dim3(up_blocks, call_.tokens), up.threads(), kGateUpBytes, layer_, call_, up, activated_);

    using Down = RowStream<Decoder, true>;
    const int terms = call_.combine ? per_token_ : 1, out_rows = call_.tokens * per_token_ / terms;
    const int passes = blocks(terms, kMostPieces / Down::pieces(layer_.intermediate));
    const Cut down = Down::cut_for(layer_.matrices[2], layer_.intermediate, blocks(terms, passes), kDownBytes, call_.schedule.flags >> 8);
    const int down_blocks = max(layer_.processors / out_rows, blocks(layer_.hidden / 2, down.most_pairs()));
    launch(vector_down<Decoder>, dim3(down_blocks, out_rows), down.threads(), kDownBytes, layer_, call_, down, activated_, terms);
  }

 private:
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
