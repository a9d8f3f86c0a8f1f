// A library's C functions return null, or what went wrong. Every library has `check`.
#pragma once

#include <cuda_runtime.h>

#define MOE_VISIBLE extern "C" __attribute__((visibility("default")))
#define MOE_EXPORT MOE_VISIBLE const char*

namespace moe {

inline const char* failure(cudaError_t status) { return status == cudaSuccess ? nullptr : cudaGetErrorString(status); }

// Fails where the driver is too old for the compiler.
template <class Kernel>
const char* check_kernel(Kernel kernel) {
  cudaFuncAttributes attributes;
  return failure(cudaFuncGetAttributes(&attributes, kernel));
}

}  // namespace moe
