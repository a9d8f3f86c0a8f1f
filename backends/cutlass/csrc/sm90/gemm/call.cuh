// The host's side of a grouped call: its scratch, and its launches.
#pragma once

#include "../../host.cuh"
#include "../gather.cuh"
#include "combine.cuh"
#include "kernel.cuh"
#include "sort.cuh"

namespace moe {

// Describes [experts, outputs, width] bytes to TMA, which copies a box of them, and zeros past an edge.
inline bool encode_map(CUtensorMap& map, const View& view, int experts, int outputs, int width, cuuint32_t box_rows,
                       cuuint32_t box_width, CUtensorMapL2promotion promotion) {
  static const auto encode = [] {  // found at run time, so that linking needs no driver
    void* function = nullptr;
    cudaGetDriverEntryPointByVersion("cuTensorMapEncodeTiled", &function, 12000, cudaEnableDefault);
    return reinterpret_cast<decltype(&cuTensorMapEncodeTiled)>(function);
  }();
  const cuuint64_t sizes[] = {cuuint64_t(width), cuuint64_t(outputs), cuuint64_t(experts)};
  const cuuint64_t strides[] = {view.row_bytes, cuuint64_t(view.expert_bytes)};
  const cuuint32_t box[] = {box_width, box_rows, 1}, dense[] = {1, 1, 1};
  const auto swizzle = box_width == kPanelWidth ? CU_TENSOR_MAP_SWIZZLE_128B : CU_TENSOR_MAP_SWIZZLE_NONE;
  return encode &&
         encode(&map, CU_TENSOR_MAP_DATA_TYPE_UINT8, 3, const_cast<uint8_t*>(view.data), sizes, strides, box, dense,
                CU_TENSOR_MAP_INTERLEAVE_NONE, swizzle, promotion, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE) == CUDA_SUCCESS;
}

template <class Weights>
class GroupedCall {
 public:
  GroupedCall(const Layer& layer, const Call& call, Arena& arena) : gather_(layer, call, arena), call_(call) {
    const int experts = expert_count(layer), slots = call.tokens * slots_per_token(layer, call);
    const Schedule& schedule = call.schedule;
    params_.layer = layer_, params_.call = call;
    params_.stage_bytes = Storage::stage_bytes(schedule.block_m);
    params_.stages = min(Storage::kMaxStages, int(sizeof(Storage::stages)) / params_.stage_bytes);

    const int counters = 2 * (experts + 1) + schedule.n_splits;  // two jobs' tiles_done, and each split's tiles_taken
    params_.routing = {arena.take<Totals>(1),
                       arena.take<ExpertRows>(slots / schedule.block_m + experts),
                       arena.take<int>(slots),
                       call.weight_on_input ? arena.take<float>(slots) : nullptr,
                       call.kept ? arena.take<int>(slots) : nullptr,
                       arena.take<Term>(slots),
                       arena.take<int>(counters),
                       counters};

    auto& [gate_up, down] = params_.gemms;
    hidden_ = converted(arena, call.hidden, call.tokens, layer.hidden, layer.input_scales[0]);
    activated_ = converted(arena, nullptr, slots, layer.intermediate, layer.input_scales[1]);
    if (!Inputs::kConverted) activated_.to = arena.take<uint8_t>(slots * int64_t(row_bytes(layer.intermediate)));
    gate_up = reading(hidden_, layer.intermediate), down = reading(activated_, layer.hidden);
    gate_up.evicts_first = caching_of(1).evicts_first, down.evicts_first = caching_of(2).evicts_first;

    if (!kConvertsRows<Weights>) {  // a step's scales of a tile's rows lie side by side
      params_.activated = {activated_.to, activated_.scales, down.input_bytes / Inputs::kValueBytes, slots};
      down.scale_row_stride = 1, down.scale_step_stride = slots;
    } else {
      params_.activated = {arena.take<float>(int64_t(slots) * layer.intermediate), nullptr, layer.intermediate};
      activated_.from = params_.activated.rows, params_.conversion = activated_;
    }

    split_blocks_ = cdiv(cdiv(layer.hidden, kBlockN), schedule.n_splits);
    params_.down_rows = {arena.take<uint16_t>(int64_t(split_blocks_) * slots * kBlockN), split_blocks_ * kBlockN};
  }

  void start(Launcher& launch) {
    launch_sort<Inputs>(launch, layer_, call_, params_.routing, hidden_);
    gather_.start(launch, call_);
    // Only after a launch has a new thread the context that this needs.
    if (!launch.failed && !(describe(0) && describe(1) && describe(2))) launch.failed = "TMA refused the weights";

    int* counters = params_.routing.counters;
    Progress last{};
    auto add = [&](JobName name, int n_blocks) {
      Job& job = params_.jobs[name];
      job.cover(0, n_blocks), job.awaited = last, job.tiles_done = counters;
      last = {counters, n_blocks}, counters += expert_count(layer_) + 1;
    };
    const bool is_gated = layer_.activation.gated;
    add(is_gated ? kGateUp : kUp, cdiv(layer_.intermediate, is_gated ? Weights::kHalfN : 2 * Weights::kHalfN));
    if (kConvertsRows<Weights>) add(kConversion, kConversionBlocks);
    params_.jobs[kDown].awaited = last;

    const int n_blocks = cdiv(layer_.hidden, kBlockN), terms = call_.combine ? slots_per_token(layer_, call_) : 1;
    for (int first = 0; first < n_blocks; first += split_blocks_) {
      const int count = min(split_blocks_, n_blocks - first);
      params_.jobs[kDown].cover(first * kTilesPerBlockN, count * kTilesPerBlockN);
      params_.down_rows.first_n_block = first, params_.tiles_taken = counters++;
      params_.cluster_size = can_pair() ? kPair : 1;
      launch.in_clusters(params_.cluster_size, grouped_gemm<Weights>, Storage::kBlocksPerSm * layer_.num_sms,
                         3 * kWarpgroup, sizeof(Storage), params_);
      launch_combine(launch, {params_.down_rows, params_.routing.terms, static_cast<uint16_t*>(call_.out),
                              activated_.rows / terms, layer_.hidden, terms, count});
      for (Job& job : params_.jobs) job = {};  // later launches have only down's next split
    }
  }

 private:
  using Inputs = typename Weights::Inputs;
  using Storage = SharedStorage<Weights>;
  static constexpr int kConversionBlocks = 4, kTilesPerBlockN = kHalfN / Weights::kHalfN;

  // With even counts of N blocks, a pair's tiles are of one job and expert. So they have equally many steps.
  bool can_pair() const {
    bool is_even = layer_.num_sms % kPair == 0;
    for (const Job& job : params_.jobs) is_even &= job.n_blocks % kPair == 0;
    return Weights::kPairs && call_.schedule.block_m == kBlockM && is_even;
  }

  static int row_bytes(int width) {
    return (Inputs::kConverted ? in_whole_groups(width) : width) * Inputs::kValueBytes;
  }

  static int scales_per_row(int width) {
    return Inputs::kScaling == Scaling::by_group ? cdiv(width, kGroupSize) : Inputs::kScaling == Scaling::by_row;
  }

  Conversion converted(Arena& arena, const void* from, int rows, int width, const View& scale) const {
    auto* to = Inputs::kConverted ? arena.take<uint8_t>(int64_t(rows) * row_bytes(width)) : (uint8_t*)from;
    return {from,
            rows,
            width,
            to,
            arena.take<float>(int64_t(rows) * scales_per_row(width)),
            call_.static_scales ? scale : View{}};
  }

  struct Caching {
    CUtensorMapL2promotion fetch;
    bool evicts_first;
  };

  // What L2 fetches of the weights beyond a stage's own bytes must stay until it is read, or it is fetched twice.
  Caching caching_of(int projection) const {
    const int bytes = weight_bytes(params_.gemms[projection / 2].width);
    // With exponents a row is two streams, and the two blocks of an SM leave L2 no room for more.
    if (kHasExponents && Storage::kBlocksPerSm > 1) return {CU_TENSOR_MAP_L2_PROMOTION_L2_128B, true};
    // Memory is a few percent faster if lines come in pairs.
    if (Weights::kLoadsFarAhead || bytes >= 2048) return {CU_TENSOR_MAP_L2_PROMOTION_L2_256B, Weights::kLoadsFarAhead};
    if (bytes % 128 == 0) return {CU_TENSOR_MAP_L2_PROMOTION_L2_128B, true};
    // Half lines are the least that memory gives. Only short tiles are bound by it. The others need L2 for their rows.
    const View& rows = layer_.projections[projection].weights;
    const bool shares_none = (uintptr_t(rows.data) | rows.row_bytes) % 64 == 0;
    return {CU_TENSOR_MAP_L2_PROMOTION_L2_64B, shares_none || Weights::kMaxRows > kShortBlockM};
  }

  static Gemm reading(const Conversion& inputs, int outputs) {
    Gemm gemm{inputs.to, inputs.scales};
    gemm.input_bytes = row_bytes(inputs.width);
    gemm.scale_row_stride = scales_per_row(inputs.width), gemm.scale_step_stride = 1;
    gemm.outputs = outputs, gemm.width = inputs.width, gemm.steps = cdiv(inputs.width, Weights::kBlockK);
    return gemm;
  }

  bool describe(int projection) {
    const Projection& of = layer_.projections[projection];
    const int width = params_.gemms[projection / 2].width, outputs = params_.gemms[projection / 2].outputs;
    auto encode = [&](Part part, const View& view, int bytes, int box_width, CUtensorMapL2promotion fetch) {
      return encode_map(params_.maps[part][projection], view, expert_count(layer_), outputs, bytes, Weights::kHalfN,
                        box_width, fetch);
    };
    auto encode_windows = [&](Part part, const View& view) {
      return !kGroupScales || !view.data ||
             encode(part, view, of.scale_columns * view.column_bytes, Weights::kWindow,
                    CU_TENSOR_MAP_L2_PROMOTION_L2_128B);
    };
    return encode(kWeights, of.weights, weight_bytes(width), Storage::kWeightRowBytes, caching_of(projection).fetch) &&
           encode_windows(kScales, of.scales) && encode_windows(kZeroPoints, of.zero_points);
  }

  const ScaleGather gather_;
  const Layer& layer_ = gather_.readable;
  const Call& call_;
  Params params_{};
  int split_blocks_;
  Conversion hidden_, activated_;
};

}  // namespace moe
