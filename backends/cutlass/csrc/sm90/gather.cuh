// Scales that a kernel can't read where they lie are copied into the scratch, anew on every call.
#pragma once

#include "../host.cuh"
#include "slots.cuh"

namespace moe {

// What a kernel asks of the scales. Aligned rows are contiguous and at multiples of 16 bytes, as TMA needs them, and
// those of gate and up have one type.
enum class ScaleLayout { any, fp32, aligned_rows };

constexpr int kGatherThreads = 512, kMaxScannedSlots = 2048;

CUTE_HOST_DEVICE int bytes_of(Dtype type) {
  return type == Dtype::fp32 ? 4 : type == Dtype::bf16 || type == Dtype::fp16 ? 2 : 1;
}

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
CUTE_DEVICE void gather_rows(const Projection& from, const View& to, int expert) {
  constexpr int kItems = 16 / sizeof(Item);
  const int per_row = to.row_bytes / 16, chunks = from.scale_rows * per_row;
  for (int chunk = blockIdx.x * kGatherThreads + threadIdx.x; chunk < chunks; chunk += gridDim.x * kGatherThreads) {
    const uint8_t* row = row_of(from.scales, expert, chunk / per_row);
    alignas(16) Item items[kItems];
    CUTE_UNROLL
    for (int i = 0; i < kItems; ++i) {
      const int column = min(chunk % per_row * kItems + i, from.scale_columns - 1);
      const uint8_t* at = advanced(row, column, from.scales.column_bytes);
      if constexpr (sizeof(Item) == 4) items[i] = load_float(from.scales.type, at);
      if constexpr (sizeof(Item) < 4) items[i] = *reinterpret_cast<const Item*>(at);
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
    const Projection& from = given.projections[projection];
    const View& to = readable.projections[projection].scales;
    if (to.data == from.scales.data) continue;
    if (bytes_of(to.type) == 1) gather_rows<uint8_t>(from, to, expert);
    if (bytes_of(to.type) == 2) gather_rows<uint16_t>(from, to, expert);
    if (bytes_of(to.type) == 4) gather_rows<float>(from, to, expert);
  }
  cudaGridDependencySynchronize();
}

// Plans the copies that a layer needs, and holds the layer that reads them in place of the given scales.
class ScaleGather {
 public:
  ScaleGather(const Layer& given, ScaleLayout layout, Arena& arena) : readable(given), given_(given) {
    const bool halves_differ = given.projections[0].scales.type != given.projections[1].scales.type;
    for (int projection = 0; projection < 3 && layout != ScaleLayout::any; ++projection) {
      Projection& of = readable.projections[projection];
      View& scales = of.scales;
      const Dtype type = layout == ScaleLayout::fp32 || (halves_differ && projection < 2) ? Dtype::fp32 : scales.type;
      const uint32_t item = bytes_of(type), row_bytes = cdiv(of.scale_columns * item, 16) * 16;
      const bool is_aligned = (uintptr_t(scales.data) | scales.expert_bytes | scales.row_bytes) % 16 == 0 &&
                              scales.column_bytes == item && scales.row_bytes > 0 && scales.expert_bytes > 0;
      if (!scales.data || (type == scales.type && (is_aligned || layout == ScaleLayout::fp32))) continue;
      const int64_t expert_bytes = int64_t(of.scale_rows) * row_bytes;
      scales = {arena.take<uint8_t>(expert_count(given) * expert_bytes), expert_bytes, row_bytes, item, type};
      max_chunks_ = max(max_chunks_, int(expert_bytes / 16));
    }
  }

  void start(Launcher& launch, const Call& call) const {
    if (max_chunks_ == 0) return;
    const int rows = min(call.tokens * slots_per_token(given_, call), expert_count(given_));
    const dim3 grid(min(cdiv(4 * given_.num_sms, rows), cdiv(max_chunks_, kGatherThreads)), rows);
    launch(gather_scales, grid, kGatherThreads, 0, given_, readable, call);
  }

  Layer readable;

 private:
  const Layer& given_;
  int max_chunks_ = 0;  // of 16 bytes, in one expert's projection
};

}  // namespace moe
