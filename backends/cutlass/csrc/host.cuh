// What the host code of every library uses. A library's C functions return null, or what went wrong.
#pragma once

#include <cuda_runtime.h>

#include <cstdint>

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

// Starts kernels, each set up while the one before it drains, and remembers the first failure.
// So a kernel calls cudaGridDependencySynchronize before it reads what the last one wrote. It may read older data
// sooner, if that one lets it start only after its own wait.
struct Launcher {
  cudaStream_t stream;
  const char* failed = nullptr;

  template <class... Parameters, class... Arguments>
  void operator()(void (*kernel)(Parameters...), dim3 grid, dim3 threads, int shared_bytes, const Arguments&... given) {
    in_clusters(1, kernel, grid, threads, shared_bytes, given...);
  }

  template <class... Parameters, class... Arguments>
  void in_clusters(unsigned size, void (*kernel)(Parameters...), dim3 grid, dim3 threads, int shared_bytes,
                   const Arguments&... given) {
    if (shared_bytes > 32 * 1024) {  // threads share a kernel's limit, so the sort's must not vary with the layer
      note(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, max(shared_bytes, 96 * 1024)));
    }
    cudaLaunchAttribute attributes[] = {{cudaLaunchAttributeProgrammaticStreamSerialization},
                                        {cudaLaunchAttributeClusterDimension}};
    attributes[0].val.programmaticStreamSerializationAllowed = 1;
    attributes[1].val.clusterDim = {size, 1, 1};
    const cudaLaunchConfig_t config{grid, threads, size_t(shared_bytes), stream, attributes, size > 1 ? 2u : 1u};
    if (!failed) note(cudaLaunchKernelEx(&config, kernel, given...));
  }

  void note(cudaError_t status) {
    if (!failed && status != cudaSuccess) failed = cudaGetErrorString(status);
  }
};

}  // namespace moe
