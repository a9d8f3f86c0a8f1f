// The host's side of a call: its scratch, and its launches.
#pragma once

#include "../interface.cuh"
#include "grouped_gemm.cuh"

namespace moe {

// Hands out the scratch. With none, it only adds up the bytes.
struct Arena {
  void* start;
  int64_t used = 0;

  template <class T>
  T* take(int64_t count) {
    const uintptr_t address = reinterpret_cast<uintptr_t>(start) + used;
    used += (count * int64_t(sizeof(T)) + 255) / 256 * 256;
    return reinterpret_cast<T*>(address);
  }
};

// Rows of bytes, [experts, outputs, width], of which TMA copies `box_width` of a half. Past an edge it gives zeros.
struct ByteRows {
  const uint8_t* start;
  cuuint64_t sizes[3], strides[2];  // the width first
  cuuint32_t box_width;

  bool describe(CUtensorMap& map, CUtensorMapL2promotion promotion) const {
    static const auto encode = [] {  // found at run time, so that linking needs no driver
      void* function = nullptr;
      cudaGetDriverEntryPointByVersion("cuTensorMapEncodeTiled", &function, 12000, cudaEnableDefault);
      return reinterpret_cast<decltype(&cuTensorMapEncodeTiled)>(function);
    }();
    const cuuint32_t box[] = {box_width, kHalf, 1}, dense[] = {1, 1, 1};
    const auto swizzle = box_width == kPanelWidth ? CU_TENSOR_MAP_SWIZZLE_128B : CU_TENSOR_MAP_SWIZZLE_NONE;
    return encode &&
           encode(&map, CU_TENSOR_MAP_DATA_TYPE_UINT8, 3, const_cast<uint8_t*>(start), sizes, strides, box, dense,
                  CU_TENSOR_MAP_INTERLEAVE_NONE, swizzle, promotion, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE) == CUDA_SUCCESS;
  }
};

template <class Weights>
class GroupedCall {
 public:
  GroupedCall(const Layer& layer, const Call& call, Arena& arena) : layer_(layer), call_(call) {
    const int experts = expert_count(layer), slots = call.tokens * slots_per_token(layer, call);
    const Schedule& cut = call.schedule;
    work_.layer = layer, work_.call = call;
    work_.stage_bytes = Shared<Weights>::stage_bytes(cut.tile_rows);
    work_.stages = min(Shared<Weights>::kMostStages, int(sizeof(Shared<Weights>::stages)) / work_.stage_bytes);

    const int counters = 2 * (experts + 1) + cut.slabs;  // warps_done of two jobs, and tiles_taken of each launch
    work_.order = {arena.take<Totals>(1),
                   arena.take<Run>(slots / cut.tile_rows + experts),
                   arena.take<int>(slots),
                   call.weight_on_input ? arena.take<float>(slots) : nullptr,
                   arena.take<Term>(slots),
                   arena.take<int>(counters),
                   counters};

    auto& [gate_up, down] = work_.gemms;
    hidden_ = converted(arena, call.hidden, call.type, call.tokens, layer.hidden, call.static_hidden_scale);
    activated_ = converted(arena, nullptr, Number::fp32, slots, layer.intermediate, call.static_activated_scale);
    if (!Inputs::kConverted) activated_.to = arena.take<uint8_t>(slots * int64_t(row_bytes(layer.intermediate)));
    gate_up = reading(hidden_, layer.intermediate), down = reading(activated_, layer.hidden);

    if (!kConvertsRows<Weights>) {  // a step's scales of a tile's rows lie side by side
      work_.activated = {activated_.to, activated_.scales, down.input_bytes / Inputs::kValueBytes, slots};
      down.scale_row_stride = 1, down.scale_step_stride = slots;
    } else {
      work_.activated = {arena.take<float>(int64_t(slots) * layer.intermediate), nullptr, layer.intermediate};
      activated_.from = work_.activated.rows, work_.conversion = activated_;
    }

    slab_columns_ = blocks(blocks(layer.hidden, kColumn), cut.slabs);
    work_.down_rows = {arena.take<uint16_t>(int64_t(slab_columns_) * slots * kColumn), slab_columns_ * kColumn};
  }

  void start(Launcher& launch) {
    launch_sort<Inputs>(launch, layer_, call_, work_.order, hidden_);
    // Only after a launch has a new thread the context that this needs.
    if (!launch.failed && !(describe(0) && describe(1) && describe(2))) launch.failed = "TMA refused the weights";

    int* counters = work_.order.counters;
    Progress last{};
    auto add = [&](JobName name, int columns) {
      Job& job = work_.jobs[name];
      job.cover(0, columns), job.awaited = last, job.warps_done = counters;
      last = {counters, columns * kMultiplyingWarps}, counters += expert_count(layer_) + 1;
    };
    add(kGateUp, blocks(layer_.intermediate, kHalf));
    if (kConvertsRows<Weights>) add(kConversion, kConversionColumns);
    work_.jobs[kDown].awaited = last;

    const int columns = blocks(layer_.hidden, kColumn), terms = call_.combine ? slots_per_token(layer_, call_) : 1;
    for (int first = 0; first < columns; first += slab_columns_) {
      const int count = min(slab_columns_, columns - first);
      work_.jobs[kDown].cover(first, count), work_.down_rows.first_column = first, work_.tiles_taken = counters++;
      multiply(launch);
      launch_combine(launch, call_.type,
                     {work_.down_rows, work_.order.terms, static_cast<uint16_t*>(call_.out), activated_.rows / terms,
                      layer_.hidden, terms, count});
      for (Job& job : work_.jobs) job = {};  // later launches have only down's next slab
    }
  }

 private:
  using Inputs = typename Weights::Inputs;
  static constexpr int kConversionColumns = 4;

  static int row_bytes(int width) {
    return (Inputs::kConverted ? in_whole_groups(width) : width) * Inputs::kValueBytes;
  }

  static int scales_per_row(int width) {
    return Inputs::kScaling == Scaling::by_group ? blocks(width, kGroup) : Inputs::kScaling == Scaling::by_row;
  }

  static Conversion converted(Arena& arena, const void* from, Number type, int rows, int width, const float* scale) {
    auto* to = Inputs::kConverted ? arena.take<uint8_t>(int64_t(rows) * row_bytes(width)) : (uint8_t*)from;
    return {from, type, rows, width, to, arena.take<float>(int64_t(rows) * scales_per_row(width)), scale};
  }

  struct Caching {
    CUtensorMapL2promotion fetch;
    bool evicts_first;
  };

  // What L2 fetches of the weights beyond a stage's own bytes must stay until it is read, or it is fetched twice.
  static Caching caching_of(int width) {
    const int bytes = weight_bytes<Weights>(width);
    // Memory is a few percent faster if lines come in pairs.
    if (Weights::kLoadsFarAhead || bytes >= 2048) return {CU_TENSOR_MAP_L2_PROMOTION_L2_256B, Weights::kLoadsFarAhead};
    if (bytes % 128 == 0) return {CU_TENSOR_MAP_L2_PROMOTION_L2_128B, true};
    // Half lines are the least that memory gives. Tall tiles are not bound by it, and need L2 for their rows.
    return {CU_TENSOR_MAP_L2_PROMOTION_L2_64B, bytes % 64 == 0 || Weights::kMostRows > kShortRows};
  }

  static Gemm reading(const Conversion& inputs, int outputs) {
    Gemm gemm{inputs.to, inputs.scales};
    gemm.input_bytes = row_bytes(inputs.width);
    gemm.scale_row_stride = scales_per_row(inputs.width), gemm.scale_step_stride = 1;
    gemm.outputs = outputs, gemm.width = inputs.width, gemm.steps = blocks(inputs.width, Weights::kStep);
    gemm.evicts_first = caching_of(inputs.width).evicts_first;
    return gemm;
  }

  bool describe(int matrix) {
    const Matrices& of = layer_.matrices[matrix];
    const cuuint64_t width = work_.gemms[matrix / 2].width, outputs = work_.gemms[matrix / 2].outputs;
    const cuuint64_t experts = expert_count(layer_), groups = blocks(width, 1 << of.scale_shift);
    const ByteRows weights{of.data,
                           {weight_bytes<Weights>(width), outputs, experts},
                           {of.row_bytes, cuuint64_t(of.expert_bytes)},
                           Shared<Weights>::kWeightRowBytes};
    const ByteRows scales{of.scales,
                          {groups * of.scale_input_bytes, outputs, experts},
                          {of.scale_output_bytes, cuuint64_t(of.scale_expert_bytes)},
                          Weights::kScaleWindow};
    return weights.describe(work_.maps[matrix], caching_of(width).fetch) &&
           (Weights::kScaleWindow == 0 ||
            scales.describe(work_.scale_maps[matrix], CU_TENSOR_MAP_L2_PROMOTION_L2_128B));
  }

  void multiply(Launcher& launch) {
    constexpr int kResidents = Shared<Weights>::kResidents, kBytes = sizeof(Shared<Weights>);
    static_assert(kResidents * (kBytes + 1024) <= 228 * 1024);
    launch(grouped_gemm<Weights>, kResidents * layer_.processors, 3 * kWarpgroup, kBytes, work_);
  }

  const Layer& layer_;
  const Call& call_;
  Work work_{};
  int slab_columns_;
  Conversion hidden_, activated_;
};

// With no launcher, it only takes from the arena.
template <class Kind>
void run_as(const Layer& layer, const Call& call, Arena& arena, Launcher* launch) {
  Kind planned(layer, call, arena);
  if (launch) planned.start(*launch);
}

// Each library defines it, by choosing among its kinds of call.
void dispatch(const Layer& layer, const Call& call, Arena& arena, Launcher* launch);

}  // namespace moe

MOE_EXPORT check() { return moe::check_kernel(moe::combine<moe::Number::bf16>); }

MOE_VISIBLE int64_t scratch_bytes(const moe::Layer* layer, const moe::Call* call) {
  moe::Arena arena{nullptr};
  moe::dispatch(*layer, *call, arena, nullptr);
  return arena.used;
}

MOE_EXPORT run(const moe::Layer* layer, const moe::Call* call, cudaStream_t stream) {
  moe::Arena arena{call->scratch};
  moe::Launcher launch{stream};
  moe::dispatch(*layer, *call, arena, &launch);
  return launch.failed;
}
