/* A buffer in shared memory that one warpgroup fills and others use, over and over. `use` counts from 0. */
#pragma once

#include "gpu/ptx/sync.cuh"
#include "gpu/tile/gather.cuh"

struct fv_pipe {
    uint64_t full, empty;
};

FV_DEVICE void fv_warp_arrive(const uint64_t *barrier) {
    __syncwarp();
    if (fv_lane() == 0) fv_mbarrier_arrive(fv_shared_address(barrier));
}

/* A pipe `with_note` also carries ordinary stores, which each filling warp announces with fv_pipe_post. */
FV_DEVICE void fv_pipe_init(fv_pipe *pipe, int user_warps, bool with_note) {
    fv_mbarrier_init(fv_shared_address(&pipe->full), FV_WARPGROUP + (with_note ? 4 : 0));
    fv_mbarrier_init(fv_shared_address(&pipe->empty), user_warps);
}

FV_DEVICE void fv_pipe_reserve(fv_pipe *pipe, uint32_t use) {
    fv_mbarrier_wait(fv_shared_address(&pipe->empty), ~use & 1);
}

/* Follows a thread's copies. */
FV_DEVICE void fv_pipe_send(fv_pipe *pipe) { fv_copy_arrive(fv_shared_address(&pipe->full)); }
FV_DEVICE void fv_pipe_post(fv_pipe *pipe) { fv_warp_arrive(&pipe->full); }

FV_DEVICE void fv_pipe_await(fv_pipe *pipe, uint32_t use) {
    fv_mbarrier_wait(fv_shared_address(&pipe->full), use & 1);
#ifdef FENCE
    fv_fence_async_shared();
#endif
}

FV_DEVICE void fv_pipe_release(fv_pipe *pipe) { fv_warp_arrive(&pipe->empty); }

/* A warpgroup's way of drawing tickets from a counter in global memory. */
struct fv_tickets {
    int32_t drawn;
};

enum { FV_TICKET_BARRIER = 1 };

FV_DEVICE int32_t fv_draw_ticket(fv_tickets *tickets, int32_t *counter) {
    if (threadIdx.x % FV_WARPGROUP == 0) tickets->drawn = atomicAdd(counter, 1);
    fv_barrier_sync(FV_TICKET_BARRIER, FV_WARPGROUP);
    int32_t ticket = tickets->drawn;
    fv_barrier_sync(FV_TICKET_BARRIER, FV_WARPGROUP);
    return fv_uniform(ticket);
}
