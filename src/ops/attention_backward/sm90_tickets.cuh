/* Draws head blocks, for a thread block and any partner that it has. See sm90.cu. */
#pragma once

#include "ops/attention_backward/sm90_state.cuh"

/* For the warp that orders the tiles, as the thread block's n-th row ends. Rank 0 draws for both.
 * The whole warp waits: where one lane did, the others overwrote the uniform register that held its barrier.
 */
FV_DEVICE int32_t draw_block(const backward_params *p, backward_shared *sh, uint32_t n) {
    uint32_t full = fv_shared_address(&sh->ticket_pipe.full);
    if (own_rank(p) == 0) {
        int32_t ticket = fv_uniform(fv_lane() ? 0 : atomicAdd(p->queue.counter, p->cluster));
        if (p->cluster > 1) {
            fv_pipe_reserve(&sh->ticket_pipe, n);
            __syncwarp();
            if (fv_lane() == 0) fv_cluster_send(1, fv_shared_address(&sh->ticket), ticket + 1, full);
        }
        return fv_queued_block(&p->queue, ticket);
    }
    if (fv_lane() == 0) fv_mbarrier_arrive_expect(full, sizeof sh->ticket);
    __syncwarp();
    fv_pipe_await(&sh->ticket_pipe, n);
    int32_t next = fv_queued_block(&p->queue, fv_uniform(sh->ticket));
    /* After the last, rank 0 may have ended. */
    if (fv_lane() == 0 && next != FV_NO_BLOCK)
        fv_cluster_arrive(0, fv_shared_address(&sh->ticket_pipe.empty));
    return next;
}
