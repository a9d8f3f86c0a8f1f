// Every library has three C functions: check, gate_up and down. Each returns null, or what went wrong.
#pragma once

#include <cuda_runtime.h>

#define MOE_EXPORT extern "C" __attribute__((visibility("default"))) const char*

namespace moe {

inline const char* failure(cudaError_t status) { return status == cudaSuccess ? nullptr : cudaGetErrorString(status); }

// Fails where the driver is too old for the compiler.
template <class Kernel>
const char* check_kernel(Kernel kernel) {
  cudaFuncAttributes attributes;
  return failure(cudaFuncGetAttributes(&attributes, kernel));
}

}  // namespace moe
