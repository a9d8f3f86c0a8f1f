// Scales and zero points that a kernel can't read where they lie are copied into the scratch, anew on every call.
#pragma once

#include "../host.cuh"
#include "slots.cuh"

namespace moe {

constexpr int kGatherThreads = 512, kMaxScannedSlots = 2048;

CUTE_HOST_DEVICE int bytes_of(Dtype type) {
  return type == Dtype::fp32 ? 4 : type == Dtype::bf16 || type == Dtype::fp16 ? 2 : 1;
}

// Returns the rows of a copy, as a shift of the given ones. With group scales, each weight row needs its own.
CUTE_HOST_DEVICE int repeat_shift(const Projection& of) { return kGroupScales ? of.scale_row_shift : 0; }

// Returns the expert whose scales this block copies, or -1. The grid has a row for each slot or for each expert,
// whichever are fewer. A batch that is too long to scan is taken to use every expert.
CUTE_DEVICE int expert_to_gather(const Layer& layer, const Call& call) {
  const int per_token = slots_per_token(layer, call), slots = call.tokens * per_token;
  auto expert_of = [&](int slot) { return Slot(layer, call, {call, slot / per_token, slot % per_token}).expert; };
  if (slots < expert_count(layer)) return expert_of(blockIdx.y);
  bool is_used = slots > kMaxScannedSlots;
  for (int slot = threadIdx.x; slot < slots && !is_used; slot += kGatherThreads)
    is_used = expert_of(slot) == blockIdx.y;
  return __syncthreads_or(is_used) ? int(blockIdx.y) : -1;
}

// Fills the expert's rows of `to`, 16 bytes for each thread at a time. An Item of float widens any other float.
template <class Item>
CUTE_DEVICE void gather_rows(const Projection& of, const View& from, const View& to, int expert) {
  if (to.data == from.data) return;
  constexpr int kItems = 16 / sizeof(Item);
  const int per_row = to.row_bytes / 16, chunks = (of.scale_rows << repeat_shift(of)) * per_row;
  for (int chunk = blockIdx.x * kGatherThreads + threadIdx.x; chunk < chunks; chunk += gridDim.x * kGatherThreads) {
    const uint8_t* row = row_of(from, expert, chunk / per_row >> repeat_shift(of));
    alignas(16) Item items[kItems];
    CUTE_UNROLL
    for (int i = 0; i < kItems; ++i) {
      const int column = min(chunk % per_row * kItems + i, of.scale_columns - 1);
      const uint8_t* at = advanced(row, column, from.column_bytes);
      if constexpr (sizeof(Item) == 4) items[i] = load_float(from.type, at);
      if constexpr (sizeof(Item) < 4) items[i] = from.data ? *reinterpret_cast<const Item*>(at) : 0;
    }
    ((uint4*)row_of(to, expert))[chunk] = *reinterpret_cast<const uint4*>(items);
  }
}

// Before the GEMV kernels, it is a call's first launch. Otherwise it follows the sort, which has waited for all older
// work, and runs beside it. It then ends no sooner than the sort, so that the GEMM's wait covers both.
__global__ void __launch_bounds__(kGatherThreads)
    gather_scales(const __grid_constant__ Layer given, const __grid_constant__ Layer readable, const Call call) {
  call.schedule.gemv ? cudaGridDependencySynchronize() : cudaTriggerProgrammaticLaunchCompletion();
  const int expert = expert_to_gather(given, call);
  for (int projection = 0; projection < 3 && expert >= 0; ++projection) {
    const Projection &from = given.projections[projection], &to = readable.projections[projection];
    if (bytes_of(to.scales.type) == 1) gather_rows<uint8_t>(from, from.scales, to.scales, expert);
    if (bytes_of(to.scales.type) == 2) gather_rows<uint16_t>(from, from.scales, to.scales, expert);
    if (bytes_of(to.scales.type) == 4) gather_rows<float>(from, from.scales, to.scales, expert);
    if (kTakesZeroPoints) gather_rows<uint8_t>(from, from.zero_points, to.zero_points, expert);
  }
  cudaGridDependencySynchronize();
}

// Plans the copies that a layer needs, and holds the layer that reads them in place of the given scales.
// Group scales go by TMA, so their rows must be contiguous and start at multiples of 16 bytes, and those of gate and up
// must have one type. The grouped GEMM takes block scales in fp32. All others are read where they lie.
class ScaleGather {
 public:
  ScaleGather(const Layer& given, const Call& call, Arena& arena) : readable(given), given_(given) {
    const auto& [gate, up, down] = given.projections;
    for (int projection = 0; projection < 3; ++projection) {
      Projection& of = readable.projections[projection];
      if (kBlockScales && !call.schedule.gemv && of.scales.type != Dtype::fp32) plan(of, of.scales, Dtype::fp32, arena);
      if (!kGroupScales) continue;
      const Dtype type = group_scale_type(given, projection);
      if (type != of.scales.type || !is_aligned(of.scales) || repeat_shift(of) > 0) plan(of, of.scales, type, arena);
      const bool has_zero_points = gate.zero_points.data || up.zero_points.data || down.zero_points.data;
      if (has_zero_points && !is_aligned(of.zero_points)) plan(of, of.zero_points, Dtype::int8, arena);
    }
  }

  static Dtype group_scale_type(const Layer& layer, int projection) {
    const bool halves_differ = layer.projections[0].scales.type != layer.projections[1].scales.type;
    return halves_differ && projection < 2 ? Dtype::fp32 : layer.projections[projection].scales.type;
  }

  void start(Launcher& launch, const Call& call) const {
    if (max_chunks_ == 0) return;
    const int rows = min(call.tokens * slots_per_token(given_, call), expert_count(given_));
    const dim3 grid(min(cdiv(4 * given_.num_sms, rows), cdiv(max_chunks_, kGatherThreads)), rows);
    launch(gather_scales, grid, kGatherThreads, 0, given_, readable, call);
  }

  Layer readable;

 private:
  static bool is_aligned(const View& view) {
    return (uintptr_t(view.data) | view.expert_bytes | view.row_bytes) % 16 == 0 &&
           view.column_bytes == bytes_of(view.type) && view.row_bytes > 0 && view.expert_bytes > 0;
  }

  void plan(const Projection& of, View& view, Dtype type, Arena& arena) {
    const uint32_t item = bytes_of(type), row_bytes = cdiv(of.scale_columns * item, 16) * 16;
    const int64_t expert_bytes = int64_t(of.scale_rows << repeat_shift(of)) * row_bytes;
    view = {arena.take<uint8_t>(expert_count(given_) * expert_bytes), expert_bytes, row_bytes, item, type};
    max_chunks_ = max(max_chunks_, int(expert_bytes / 16));
  }

  const Layer& given_;
  int max_chunks_ = 0;  // of 16 bytes, in one expert's projection
};

}  // namespace moe
