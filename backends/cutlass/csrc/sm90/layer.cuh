// The host's side of a call: its scratch, and its launches.
#pragma once

#include "../interface.cuh"
#include "combine.cuh"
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
    const int down_columns = blocks(layer.hidden, 2 * kHalf), slab_columns = blocks(down_columns, call.schedule.slabs);
    const int counters = experts + 2 + call.schedule.slabs;  // warps_done, and tiles_taken for each launch
    work_.layer = layer, work_.type = call.type, work_.tile_rows = call.schedule.tile_rows;
    work_.stage_bytes = Shared<Weights>::stage_bytes(work_.tile_rows);
    work_.stages = min(Shared<Weights>::kMostStages, int(sizeof(Shared<Weights>::stages)) / work_.stage_bytes);
    work_.order = {arena.take<int>(experts + 1),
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

    gate_up.columns = blocks(layer.intermediate, kHalf);
    if (Inputs::kScaling == Scaling::by_row) {  // no tile sees a whole row, so quantizing takes a pass of its own
      activated_.from = gate_up.out = arena.take<float>(int64_t(slots) * layer.intermediate);
      gate_up.out_width = layer.intermediate;
    } else {  // a step's scales of a tile's rows lie side by side
      gate_up.out = activated_.to, gate_up.out_scales = activated_.scales;
      gate_up.out_width = down.input_bytes / Inputs::kValueBytes;
      down.scale_row_stride = 1, down.scale_step_stride = gate_up.out_scale_stride = slots;
    }
    down.out_width = min(slab_columns * 2 * kHalf, layer.hidden);
    down.out = arena.take<uint16_t>(int64_t(slots) * down.out_width);
  }

  void start(Launcher& launch) {
    auto& [gate_up, down] = work_.gemms;
    work_.tiles_taken = work_.order.counters + expert_count(layer_) + 1;
    launch_sort<Inputs>(launch, layer_, call_, work_.order, hidden_);
    // Only after a launch has a new thread the context that this needs.
    if (!launch.failed && !(describe(0) && describe(1) && describe(2))) launch.failed = "TMA refused the weights";

    if constexpr (Inputs::kScaling == Scaling::by_row) {
      multiply(launch);
      const int* live_rows = work_.order.bounds + expert_count(layer_);
      launch(convert_rows<Inputs>, activated_.rows, kInputThreads, 0, activated_, live_rows);
    }
    for (int first = 0; first < layer_.hidden; first += down.out_width) {
      const int width = min(down.out_width, layer_.hidden - first);
      down.first_column = first / (2 * kHalf), down.columns = blocks(width, 2 * kHalf);
      multiply(launch);
      const int terms = call_.combine ? slots_per_token(layer_, call_) : 1;
      launch_combine(launch, call_.type,
                     {work_.order.terms, static_cast<uint4*>(down.out), static_cast<uint4*>(call_.out) + first / 8,
                      down.out_width / 8, layer_.hidden / 8, width / 8, activated_.rows / terms, terms});
    }
  }

 private:
  using Inputs = typename Weights::Inputs;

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

  static Gemm reading(const Conversion& inputs, int outputs) {
    Gemm gemm{inputs.to, inputs.scales};
    gemm.input_bytes = row_bytes(inputs.width);
    gemm.scale_row_stride = scales_per_row(inputs.width), gemm.scale_step_stride = 1;
    gemm.outputs = outputs, gemm.width = inputs.width, gemm.steps = blocks(inputs.width, Weights::kStep);
    return gemm;
  }

  bool describe(int matrix) {
    const Matrices& of = layer_.matrices[matrix];
    const cuuint64_t width = work_.gemms[matrix / 2].width, outputs = work_.gemms[matrix / 2].outputs;
    const cuuint64_t experts = expert_count(layer_), groups = blocks(width, 1 << of.scale_shift);
    const ByteRows weights{of.data,
                           {width * Weights::kStepBytes / Weights::kStep, outputs, experts},
                           {of.row_bytes, cuuint64_t(of.expert_bytes)},
                           Shared<Weights>::kWeightRowBytes};
    const ByteRows scales{of.scales,
                          {groups * of.scale_input_bytes, outputs, experts},
                          {of.scale_output_bytes, cuuint64_t(of.scale_expert_bytes)},
                          Weights::kScaleWindow};
    return weights.describe(work_.maps[matrix], CU_TENSOR_MAP_L2_PROMOTION_L2_256B) &&
           (Weights::kScaleWindow == 0 ||
            scales.describe(work_.scale_maps[matrix], CU_TENSOR_MAP_L2_PROMOTION_L2_128B));
  }

  // Launches the columns that are still to do.
  void multiply(Launcher& launch) {
    constexpr int kResidents = Shared<Weights>::kResidents, kBytes = sizeof(Shared<Weights>);
    static_assert(kResidents * (kBytes + 1024) <= 228 * 1024);
    auto& [gate_up, down] = work_.gemms;
    work_.warps_done = gate_up.columns && down.columns ? work_.order.counters : nullptr;
    launch(grouped_gemm<Weights>, kResidents * layer_.processors, 3 * kWarpgroup, kBytes, work_);
    gate_up.columns = 0;
    ++work_.tiles_taken;
  }

  const Layer& layer_;
  const Call& call_;
  Work work_{};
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
