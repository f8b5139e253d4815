/* The emulation of src/gpu/ptx/cluster.cuh. */
#pragma once

#include "gpu/ptx/tensor_map.cuh"

template <typename Params>
static fv_status fv_launch_clusters(void (*kernel)(Params), int clusters, int cluster, int threads,
                                    size_t shared_bytes, const fv_call *call, const Params &params, FV_SITE) {
    return fv_launch(kernel, (int64_t)clusters * cluster, threads, shared_bytes, call, params, site, cluster);
}

/* Kernels run one after another, so a missing wait goes unseen. */
FV_DEVICE void fv_await_previous_kernel() {}
FV_DEVICE void fv_admit_next_kernel() {}

FV_DEVICE bool fv_elect(FV_SITE) { return __ballot_sync(~0u, 1, site) && threadIdx.x % 32 == 0; }

FV_DEVICE void fv_signal(int32_t *count, int32_t amount) { atomicAdd(count, amount); }
FV_DEVICE int32_t fv_signals(const int32_t *count) { return *count; }
FV_DEVICE void fv_fence_async_global() {}

FV_DEVICE void fv_cluster_sync(FV_SITE) { emu::cluster_sync(site); }
FV_DEVICE void fv_cluster_meet(FV_SITE) { emu::cluster_sync(site); }
FV_DEVICE void fv_cluster_arrive(int rank, uint32_t barrier, FV_SITE) {
    emu::cluster_arrive(rank, barrier, site);
}
FV_DEVICE void fv_cluster_send(int rank, uint32_t to, uint32_t word, uint32_t barrier, FV_SITE) {
    emu::cluster_send(rank, to, &word, sizeof word, barrier, site);
}
FV_DEVICE void fv_cluster_send_chunk(int rank, uint32_t to, uint4 chunk, uint32_t barrier, FV_SITE) {
    emu::cluster_send(rank, to, &chunk, sizeof chunk, barrier, site);
}

FV_DEVICE uint32_t fv_operand_address(size_t byte) { return fv_shared_address(fv_shared_memory() + byte); }
FV_DEVICE char *fv_operand_memory() { return fv_shared_memory(); }

FV_DEVICE void fv_stack_multicast(int blocks, uint32_t to, const fv_tensor_map *map, fv_stack_place at,
                                  uint32_t barrier, FV_SITE) {
    for (int rank = 0; rank < blocks; rank++)
        emu::tile_load(rank, to, fv_tile_to_load(map, at, site), barrier, site);
}

FV_DEVICE void fv_stack_multicast(int blocks, uint32_t to, const fv_tensor_map *map, fv_stack_place at,
                                  uint32_t barrier, uint64_t, FV_SITE) {
    fv_stack_multicast(blocks, to, map, at, barrier, site);
}
