// The C functions of an sm90 library, which a format's .cu file completes with `dispatch`.
#pragma once

#include "../host.cuh"
#include "gemm/call.cuh"
#include "gemv/kernels.cuh"

namespace moe {

// Plans a call and starts it. With no launcher, it only takes from the arena.
template <class Kind>
void run_as(const Layer& layer, const Call& call, Arena& arena, Launcher* launch) {
  Kind planned(layer, call, arena);
  if (launch) planned.start(*launch);
}

// Runs the kind of call that the schedule asks for.
template <class Weights>
void run_scheduled(const Layer& layer, const Call& call, Arena& arena, Launcher* launch) {
  if (call.schedule.gemv) return run_as<GemvCall<DecoderOf<Dtype::fp16>>>(layer, call, arena, launch);
  run_as<GroupedCall<Weights>>(layer, call, arena, launch);
}

// Each library defines it, by choosing among its kinds of call.
void dispatch(const Layer& layer, const Call& call, Arena& arena, Launcher* launch);

}  // namespace moe

MOE_EXPORT check() { return moe::check_kernel(moe::combine); }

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
