// A persistent grouped GEMM for Hopper. One warpgroup loads and two multiply; `Weights` supplies what depends on
// the format:
//   kStepBytes, kStages   the bytes of a weight row in one step, and the steps in flight
//   kScalesEachStep       whether an input row has a scale for each step, or only one
//   Scales                a half's weight scales for one step
//   find_scales           the ScalePiece of them that a lane fetches for the first step, or null
//   with_shape            picks the shape of the sums from a tile's rows
//   multiply              adds one step to the sums
#pragma once

#include <cuda.h>
#include <cutlass/arch/reg_reconfig.h>

#include "../interface.cuh"
#include "load.cuh"
#include "store.cuh"

namespace moe {

struct Parameters {
  CUtensorMap maps[2];
  Gemm gemm;
};

// wgmma sums fp8 products with fewer bits than fp32, so it starts from zero at every step.
template <class Mma, class Left, class Right, class Products>
CUTE_DEVICE void start_products(Mma mma, const Left& left, const Right& right, Products& products) {
  using namespace cute;
  warpgroup_fence_operand(products);
  warpgroup_arrive();
  CUTE_UNROLL
  for (int k = 0; k < size<2>(left); ++k) {
    mma.accumulate_ = k == 0 ? GMMA::ScaleOut::Zero : GMMA::ScaleOut::One;
    gemm(mma, left(_, _, k), right(_, _, k), products);
  }
  warpgroup_commit_batch();
}

template <class Products>
CUTE_DEVICE void await_products(Products& products) {
  cute::warpgroup_wait<0>();
  cute::warpgroup_fence_operand(products);
}

template <class Weights, Projection kProjection>
CUTE_DEVICE void multiply_tiles(const Gemm& gemm, Shared<Weights>& shared, int warpgroup) {
  Ring<Weights> ring(shared);
  const int steps = blocks(gemm.width, kStep);
  while (true) {
    ring.wait_until_full();
    const int rows = __shfl_sync(kWholeWarp, ring.notes().tile.rows, 0);  // tells the compiler that it is uniform
    if (rows == 0) return;

    Weights::template with_shape<kProjection>(rows, [&](auto sums) __attribute__((always_inline)) {
      sums.warpgroup = warpgroup;
      CUTE_NO_UNROLL
      for (int left = steps;;) {
        Weights::multiply(gemm, ring.operands(), ring.notes(), sums);
        if (--left == 0) break;
        ring.pass_emptied();
        ring.wait_until_full();
      }
      if constexpr (!Weights::kScalesEachStep) {
        CUTE_UNROLL
        for (int i = 0; i < sums.kValues; ++i) {
          const float scale = ring.notes().input_scales[sums.row(i)];
          sums.values[0][i] *= scale, sums.values[1][i] *= scale;
        }
      }
      const Tile tile = ring.notes().tile;  // read only now: the loop has no registers to spare
      ring.pass_emptied();
      store_tile<Weights, kProjection>(gemm, tile, sums, shared.staging);
    });
  }
}

template <class Weights, Projection kProjection>
__global__ void __launch_bounds__(3 * kWarpgroup, 1) grouped_gemm(const __grid_constant__ Parameters parameters) {
  extern __shared__ __align__(1024) uint8_t memory[];
  auto& shared = *reinterpret_cast<Shared<Weights>*>(memory);
  if (threadIdx.x == 0) {
    for (const CUtensorMap& map : parameters.maps) cute::prefetch_tma_descriptor(&map);
    shared.initialize();
  }
  __syncthreads();
  cudaGridDependencySynchronize();

  const int warpgroup = __shfl_sync(kWholeWarp, threadIdx.x / kWarpgroup, 0);
  if (warpgroup == 0) {
    cutlass::arch::warpgroup_reg_dealloc<40>();
    load_tiles<Weights, kProjection>(parameters.gemm, parameters.maps, shared);
  } else {
    cutlass::arch::warpgroup_reg_alloc<232>();
    multiply_tiles<Weights, kProjection>(parameters.gemm, shared, warpgroup - 1);
  }
}

// The weights as bytes. TMA fills what lies past an edge with zeros.
template <class Weights>
bool describe_weights(const Gemm& gemm, const Matrices& matrices, CUtensorMap& map) {
  static const auto encode = [] {  // found at run time, so that linking needs no driver
    void* function = nullptr;
    cudaGetDriverEntryPointByVersion("cuTensorMapEncodeTiled", &function, 12000, cudaEnableDefault);
    return reinterpret_cast<decltype(&cuTensorMapEncodeTiled)>(function);
  }();
  const cuuint64_t sizes[] = {cuuint64_t(gemm.width) * Weights::kStepBytes / kStep, cuuint64_t(gemm.outputs),
                              cuuint64_t(gemm.experts)};
  const cuuint64_t strides[] = {cuuint64_t(matrices.row_bytes), cuuint64_t(matrices.expert_bytes)};
  const cuuint32_t box[] = {Weights::kStepBytes, kHalf, 1}, dense[] = {1, 1, 1};
  const auto swizzle = Weights::kStepBytes == 128 ? CU_TENSOR_MAP_SWIZZLE_128B : CU_TENSOR_MAP_SWIZZLE_64B;
  return encode && encode(&map, CU_TENSOR_MAP_DATA_TYPE_UINT8, 3, const_cast<uint8_t*>(matrices.data), sizes, strides,
                          box, dense, CU_TENSOR_MAP_INTERLEAVE_NONE, swizzle, CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
                          CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE) == CUDA_SUCCESS;
}

template <class Weights, Projection kProjection>
const char* launch(const Gemm& gemm, int processors, cudaStream_t stream) {
  constexpr auto kernel = grouped_gemm<Weights, kProjection>;
  constexpr int kSharedBytes = sizeof(Shared<Weights>);
  static_assert(kSharedBytes <= 227 * 1024);
  const cudaError_t status = cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, kSharedBytes);
  if (status != cudaSuccess) return failure(status);

  Parameters parameters{{}, gemm};
  for (int half = 0; half < 2; ++half) {
    if (!describe_weights<Weights>(gemm, gemm.halves[half], parameters.maps[half])) return "TMA refused the weights";
  }
  cudaLaunchAttribute overlap{};
  overlap.id = cudaLaunchAttributeProgrammaticStreamSerialization;
  overlap.val.programmaticStreamSerializationAllowed = 1;
  const cudaLaunchConfig_t config{dim3(processors), dim3(3 * kWarpgroup), kSharedBytes, stream, &overlap, 1};
  return failure(cudaLaunchKernelEx(&config, kernel, parameters));
}

}  // namespace moe

#define MOE_EXPORT_GEMMS(Weights)                                                                     \
  MOE_EXPORT check() { return moe::check_kernel(moe::grouped_gemm<Weights, moe::Projection::down>); } \
  MOE_EXPORT gate_up(const moe::Gemm* gemm, int processors, cudaStream_t stream) {                    \
    return moe::launch<Weights, moe::Projection::gate_up>(*gemm, processors, stream);                 \
  }                                                                                                   \
  MOE_EXPORT down(const moe::Gemm* gemm, int processors, cudaStream_t stream) {                       \
    return moe::launch<Weights, moe::Projection::down>(*gemm, processors, stream);                    \
  }
