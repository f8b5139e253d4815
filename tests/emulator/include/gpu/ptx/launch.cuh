/* The emulation of src/gpu/ptx/launch.cuh. */
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_runtime.h>

#include "core/backend.h"
#include "gpu/runtime.h"
#include "intrinsics.h"

#define FV_DEVICE static inline
#define FV_KERNEL(threads, blocks_per_processor) static void
#define FV_PARAMS(type) const type

template <typename Params>
static fv_status fv_launch(void (*kernel)(Params), int64_t blocks, int threads, size_t shared_bytes,
                           const fv_call *call, const Params &params, FV_SITE, int cluster = 1) {
    static_assert(sizeof params <= 4096, "a kernel's parameters take 4 KiB at most");
    auto body = [&] { kernel(params); };
    return emu::launch([](const void *erased) { (*(const decltype(body) *)erased)(); }, &body, blocks,
                       cluster, threads, shared_bytes, call->device, site);
}

constexpr uint32_t FV_RESERVED_SHARED = 1024;

FV_DEVICE char *fv_shared_memory() { return emu::shared_memory(); }
FV_DEVICE char *fv_fixed_shared_memory() { return emu::shared_memory(); }
FV_DEVICE uint32_t fv_shared_address(const void *pointer, FV_SITE) {
    return emu::shared_address(pointer, site);
}
