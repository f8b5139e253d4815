/* Kernel launches and shared memory. A kernel takes one struct, and all of its shared memory is dynamic. */
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_runtime.h>

#include "core/backend.h"
#include "gpu/runtime.h"

#define FV_DEVICE static __device__ __forceinline__
#define FV_KERNEL(threads, blocks_per_processor)                                                             \
    static __global__ __launch_bounds__(threads, blocks_per_processor) void
/* A kernel's parameter. Its address may be taken without a copy to local memory. */
#define FV_PARAMS(type) const __grid_constant__ type

/* Allowing shared memory takes a tenth of a launch's time, so a thread does not repeat it for the kernel that
 * it last launched from a file. That launch is tried again if it fails: the context may be a new one. */
static inline fv_status fv_launch_kernel(const void *kernel, const cudaLaunchConfig_t &config,
                                         const fv_call *call, const void *params) {
    static thread_local struct {
        const void *kernel;
        int device;
        size_t shared_bytes;
    } last;
    void *arguments[] = {(void *)params};
    const size_t shared_bytes = config.dynamicSmemBytes;
    bool allowed =
        last.kernel == kernel && last.device == call->device.index && last.shared_bytes == shared_bytes;
    if (allowed && cudaLaunchKernelExC(&config, kernel, arguments) == cudaSuccess) return FV_OK;
    /* Always to the same limit, so that two threads launching one kernel cannot lower it for each other. */
    if (shared_bytes > 48 * 1024)
        FV_TRY(fv_cuda_status(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize,
                                                   call->device.shared_bytes)));
    last = {kernel, call->device.index, shared_bytes};
    return fv_cuda_status(cudaLaunchKernelExC(&config, kernel, arguments));
}

/* A grid of no blocks does nothing. */
template <typename Params>
static fv_status fv_launch(void (*kernel)(Params), int64_t blocks, int threads, size_t shared_bytes,
                           const fv_call *call, const Params &params) {
    if (blocks == 0) return FV_OK;
    if (blocks > INT32_MAX) return fv_cuda_status(cudaErrorInvalidConfiguration);
    cudaLaunchConfig_t config = {dim3((unsigned)blocks), dim3((unsigned)threads), shared_bytes,
                                 (cudaStream_t)call->stream};
    return fv_launch_kernel((const void *)kernel, config, call, &params);
}

/* The block's shared memory, aligned to 1024 bytes. */
FV_DEVICE char *fv_shared_memory() {
    extern __shared__ __align__(1024) char fv_dynamic_shared[];
    return fv_dynamic_shared;
}

/* What Hopper keeps for itself, before a block's shared memory. */
constexpr uint32_t FV_RESERVED_SHARED = 1024;

/* fv_shared_memory on Hopper, in a block that is not of a cluster, as a constant. Addresses and wgmma
 * descriptors then take no registers. */
FV_DEVICE char *fv_fixed_shared_memory() {
    if (__cvta_generic_to_shared(fv_shared_memory()) != FV_RESERVED_SHARED) __trap();
    return (char *)__cvta_shared_to_generic(FV_RESERVED_SHARED);
}

/* The 32-bit address that the instructions in this folder take for shared memory. */
FV_DEVICE uint32_t fv_shared_address(const void *pointer) {
    return (uint32_t)__cvta_generic_to_shared(pointer);
}
