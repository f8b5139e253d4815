/* Draws head blocks, for a thread block and any partner that it has. See sm90.cu. */
#pragma once

#include "gpu/tile/pair.cuh"
#include "ops/attention_backward/sm90_state.cuh"

/* For the warp that orders the tiles, as the thread block's n-th row ends. Rank 0 draws for both. */
FV_DEVICE int32_t draw_block(const backward_params *p, backward_shared *sh, uint32_t n) {
    int rank = own_rank(p);
    int32_t ticket = fv_uniform(rank || fv_lane() ? 0 : atomicAdd(p->queue.counter, p->cluster));
    if (p->cluster == 1) return fv_queued_block(&p->queue, ticket);
    if (rank == 0) fv_pipe_reserve(&sh->ticket_pipe, n);
    ticket = fv_pass_ticket(rank, ticket, &sh->ticket, &sh->ticket_pipe.full, n % 2);
    int32_t next = fv_queued_block(&p->queue, ticket + rank);
    /* After the last, rank 0 may have ended. */
    if (rank && fv_lane() == 0 && next != FV_NO_BLOCK)
        fv_cluster_arrive(0, fv_shared_address(&sh->ticket_pipe.empty));
    return next;
}
