// The GEMV kernels run tiny batches in two launches, with no sort: each slot streams its weights past one row.
// A launch has one block to an SM and fills half of it, so down's first weights arrive while gate and up finish.
#pragma once

#include "../../host.cuh"
#include "../activation.cuh"
#include "../gather.cuh"
#include "../slots.cuh"
#include "row_stream.cuh"

namespace moe {

// When gate and up began, and how long their weights take to arrive if no slot is skipped. Down holds its first copies
// back until then, which would otherwise delay theirs. No result depends on it.
struct Pace {
  volatile unsigned* start;
  int nanoseconds;

  static CUTE_DEVICE unsigned now() {
    unsigned time;
    asm volatile("mov.u32 %0, %%globaltimer_lo;" : "=r"(time));
    return time;
  }

  CUTE_DEVICE void wait(unsigned started, int live_slots, int slots) const {
    constexpr int kLatency = 400;
    const unsigned duration = kLatency + nanoseconds / slots * live_slots;
    while (now() - started < duration) __nanosleep(200);
  }
};

// Returns the block's share of so many pairs of weight rows.
CUTE_DEVICE Pairs share_of(int pairs, int block, int block_count) {
  const int share = cdiv(pairs, block_count);
  return {block * share, min((block + 1) * share, pairs)};
}

// Writes some of the activated row of one of a token's slots.
template <class Decoder>
__global__ void __launch_bounds__(kStreamThreads, 2)
    gemv_gate_up(const __grid_constant__ Layer layer, const __grid_constant__ Call call,
                 const __grid_constant__ GemvConfig config, uint16_t* activated, const Pace pace) {
  const int per_token = slots_per_token(layer, call), token = blockIdx.y, lane = threadIdx.x % 32;
  const uint16_t* row = static_cast<const uint16_t*>(call.hidden) + token * layer.hidden;
  RowStream<Decoder, false> stream(layer, config, layer.hidden);
  stream.init_pipeline(false);

  // The blocks are shared out among the slots that are not skipped. While it waits, lane n plans for n + 1 of them.
  // Blocks that are left over repeat the first ones' work: on an idle SM, two blocks of down would land.
  const int blocks_per_slot = max(gridDim.x / (lane + 1), 1);
  int rank = blockIdx.x / blocks_per_slot % (lane + 1);
  Pairs pairs = share_of(config.pairs, blockIdx.x % blocks_per_slot, blocks_per_slot);
  keep(rank, pairs.first, pairs.end);

  cudaGridDependencySynchronize();
  if (blockIdx.x + blockIdx.y + stream.thread() == 0) *pace.start = pace.now();
  cudaTriggerProgrammaticLaunchCompletion();  // while every SM has room for just one block of down
  const SlotEntry entry(call, token, min(lane, per_token - 1));
  if (64 * stream.thread() < layer.hidden) asm volatile("prefetch.global.L2 [%0];" ::"l"(row + 64 * stream.thread()));
  const Slot of_lane(layer, call, entry);
  const unsigned live = __ballot_sync(kWholeWarp, lane < per_token && of_lane.expert >= 0);
  if (live == 0) return;
  for (int* planned : {&rank, &pairs.first, &pairs.end}) *planned = __shfl_sync(kWholeWarp, *planned, __popc(live) - 1);
  const int column = __ffs(__ballot_sync(kWholeWarp, __popc(live << (31 - lane)) > rank)) - 1;
  const int expert = __shfl_sync(kWholeWarp, of_lane.expert, column), output = pairs.first + stream.thread();

  float gains[2], halves[2];
  uint32_t biases[2] = {};
  for (int which : {0, 1}) {
    const Projection& of = layer.projections[which];
    gains[which] = global_scale_of(of, expert);
    if (!of.bias.data || output >= pairs.end) continue;
    biases[which] = load_bits(of.bias.type, row_of(of.bias, expert, output + which * config.second_row));
  }
  stream.load_inputs(row);
  stream.start(lane < 2 ? expert : -1, pairs);
  stream.multiply(Decoder::kGain * __shfl_sync(kWholeWarp, of_lane.input_weight, column), false);

  __syncthreads();
  if (output >= pairs.end) return;
  const float2 sums = stream.total();
  for (int which : {0, 1}) halves[which] = widened(layer.projections[which].bias.type, biases[which]);
  halves[0] += gains[0] * sums.x, halves[1] += gains[1] * sums.y;
  uint16_t* out = activated + (token * per_token + column) * layer.intermediate + output;
  if (layer.activation.gated) {
    float gate[] = {halves[0]}, up[] = {halves[1]};
    activate_gated(layer.activation, gate, up);
    *out = pack(gate[0], 0.f);
  } else {
    activate(layer.activation, halves);
    out[0] = pack(halves[0], 0.f), out[config.second_row] = pack(halves[1], 0.f);
  }
}

// Writes some of a row of `out`: the weighted sum of the projections of `terms` consecutive slots, whose rows count as
// one long one. Only the activated rows come from the launch before, which has itself waited for everything else.
template <class Decoder>
__global__ void __launch_bounds__(kStreamThreads, 2)
    gemv_down(const __grid_constant__ Layer layer, const __grid_constant__ Call call,
              const __grid_constant__ GemvConfig config, const uint16_t* activated, int terms, const Pace pace) {
  const Projection& down = layer.projections[2];
  const int per_token = slots_per_token(layer, call), token = blockIdx.y * terms / per_token;
  const int first_column = blockIdx.y * terms % per_token, lane = threadIdx.x % 32;
  const Pairs pairs = share_of(config.pairs, blockIdx.x, gridDim.x);
  cudaTriggerProgrammaticLaunchCompletion();
  RowStream<Decoder, true> stream(layer, config, layer.intermediate);
  const int output = pairs.first + stream.thread();

  float2 bias{};
  for (int first = 0; first < terms; first += config.segments) {
    const SlotEntry entry(call, token, first_column + min(first + lane, terms - 1));
    const unsigned started = *pace.start;
    stream.init_pipeline(first > 0);
    const Slot slot(layer, call, entry);
    const int expert = lane < min(config.segments, terms - first) ? slot.expert : -1;
    const float global_scale = global_scale_of(down, max(expert, 0));
    if (first == 0) pace.wait(started, __popc(__ballot_sync(kWholeWarp, lane < terms && slot.expert >= 0)), terms);
    stream.start(expert, pairs);
    for (int segment = 0; down.bias.data && segment < config.segments; ++segment) {
      const int of_segment = __shfl_sync(kWholeWarp, expert, segment);
      const float weight = __shfl_sync(kWholeWarp, slot.output_weight, segment);
      if (of_segment < 0 || output >= pairs.end) continue;
      bias.x += weight * load_float(down.bias.type, row_of(down.bias, of_segment, 2 * output));
      bias.y += weight * load_float(down.bias.type, row_of(down.bias, of_segment, 2 * output + 1));
    }
    const float weight = __shfl_sync(kWholeWarp, Decoder::kGain * global_scale * slot.output_weight, stream.segment());
    const uint16_t* row =
        activated + (blockIdx.y * terms + min(first + stream.segment(), terms - 1)) * layer.intermediate;
    cudaGridDependencySynchronize();
    stream.load_inputs(row);
    stream.multiply(weight, first > 0);
  }

  __syncthreads();
  if (output >= pairs.end) return;
  const float2 sums = stream.total();
  static_cast<uint32_t*>(call.out)[blockIdx.y * layer.hidden / 2 + output] = pack(sums.x + bias.x, sums.y + bias.y);
}

template <class Decoder>
class GemvCall {
 public:
  GemvCall(const Layer& layer, const Call& call, Arena& arena)
      : gather_(layer, call, arena),
        call_(call),
        per_token_(slots_per_token(layer, call)),
        activated_(arena.take<uint16_t>(int64_t(call.tokens) * per_token_ * layer.intermediate)),
        start_time_(arena.take<unsigned>(1)) {}

  void start(Launcher& launch) const {
    using Down = RowStream<Decoder, true>;
    const int terms = call_.combine ? per_token_ : 1, slots = call_.tokens * per_token_;
    const GemvConfig up = RowStream<Decoder, false>::config_for(layer_, layer_.hidden, 2);
    int passes = cdiv(terms, kMaxPieces / Down::pieces(layer_.intermediate));
    GemvConfig down;
    do {
      down = Down::config_for(layer_, layer_.intermediate, cdiv(terms, passes++));
    } while (down.producer_sets == 0);

    const dim3 up_grid = grid(per_token_ * cdiv(up.pairs, up.max_pairs()), call_.tokens);
    const dim3 down_grid = grid(cdiv(down.pairs, down.max_pairs()), slots / terms);
    const double up_bytes = 2. * slots * up.pairs * up.bytes_per_row();
    const Pace pace{start_time_, int(up_bytes / bytes_per_nanosecond())};
    gather_.start(launch, call_);
    launch(gemv_gate_up<Decoder>, up_grid, up.threads(), kStreamBytes, layer_, call_, up, activated_, pace);
    launch(gemv_down<Decoder>, down_grid, down.threads(), kStreamBytes, layer_, call_, down, activated_, terms, pace);
  }

 private:
  // Returns whole rounds of the SMs, with at least so many blocks for each row.
  dim3 grid(int least, int rows) const {
    const int share = max(layer_.num_sms / rows, 1);
    return dim3(cdiv(least, share) * share, rows);
  }

  static double bytes_per_nanosecond() {
    static const double rate = [] {  // of the first card that asks
      int device = 0, kilohertz = 0, bits = 0;
      cudaGetDevice(&device);
      cudaDeviceGetAttribute(&kilohertz, cudaDevAttrMemoryClockRate, device);
      cudaDeviceGetAttribute(&bits, cudaDevAttrGlobalMemoryBusWidth, device);
      constexpr double kShareOfPeak = 0.92;
      return kilohertz && bits ? kShareOfPeak * 2e-6 * kilohertz * bits / 8 : INFINITY;
    }();
    return rate;
  }

  const ScaleGather gather_;
  const Layer& layer_ = gather_.readable;
  const Call& call_;
  const int per_token_;
  uint16_t* const activated_;
  unsigned* const start_time_;
};

}  // namespace moe
