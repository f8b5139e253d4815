/* The warpgroup that adds  ds^T q + p^T dout  into each tile's rows of the sums. See sm90.cu.
 *
 * The path to L2 moves whole 128-byte lines best, so lanes trade their numbers before they add them, unless
 * the tile is shared. The adds keep the multiprocessor's memory queue full, and every trip through it takes
 * hundreds of cycles. A tile's weights and addresses are therefore read once, into registers. */
#pragma once

#include "ops/attention_backward/sm90_fixed_adds.cuh"
#include "ops/attention_backward/sm90_float_adds.cuh"
#include "ops/attention_backward/sm90_row_end.cuh"
#include "ops/attention_backward/sm90_shared_adds.cuh"

/* Takes the thread block's n-th tile, and counts it if it is shared. Returns its order's `next`. */
template <int TYPE, int D, bool NARROW, bool REPEATABLE>
FV_DEVICE int32_t add_tile(const backward_params *p, backward_shared *sh, uint32_t n, uint32_t *shared_tiles,
                           key_lane lane, float (&dq)[PART_PANELS * 32]) {
    tile_order *order = &sh->order[n % 2];
    fv_mbarrier_wait(fv_shared_address(&order->ready), n / 2 % 2);
    key_weights weights = {fv_load_fragment<true>(lane.weights),
                           fv_load_fragment<true>(lane.weights + P_OFFSET)};
    int32_t next = order->next, kind = order->kind;
    /* Adds zero. Or what follows from the chunk would be worked out once for the row, and spilled. */
    lane.chunk += kind & -TILE_KINDS;
    lane.ends_sweep = next != FV_SAME_BLOCK;
    if (__any_sync(~0u, kind == EMPTY_TILE)) {
        fv_pipe_release(&order->pipe);
        fv_pipe_release(&sh->part[1]);
        for (int part = 0; lane.ends_sweep && part < HEAD_PARTS - 1; part++)
            fv_pipe_release(&sh->heads[part]);
        if (lane.chunk == 0) count_steps(&p->pace, TILE_STEPS);
    } else if constexpr (REPEATABLE) {
        add_fixed_tile<TYPE, D, NARROW>(p, sh, order, lane, weights, dq);
    } else if (__any_sync(~0u, kind == SHARED_TILE)) {
        add_shared_tile<TYPE, D, NARROW>(p, sh, order, lane, *shared_tiles, weights, dq);
        ++*shared_tiles;
    } else {
        add_float_tile<TYPE, D, NARROW>(p, sh, order, lane, weights, dq);
    }
    return fv_uniform(next);
}

template <int TYPE, int D, bool NARROW, bool REPEATABLE>
FV_DEVICE void run_keys(const backward_params *p, backward_shared *sh) {
    uint32_t tiles = 0, shared_tiles = 0, sweeps = 0;
    for (int32_t index = (int32_t)blockIdx.x, blocks = 0, next; index != FV_NO_BLOCK;
         index = next, blocks++) {
        /* The tile's barrier would do. But without this ptxas takes the counters out of uniform registers. */
        fv_pipe_await(&sh->heads[0], blocks);
        key_lane lane = {};
        lane.weights = fv_kept(fv_shared_address(sh->ds) + fv_fragment_offset<true>(fv_warp_in_group()));
        lane.chunk = fv_kept(threadIdx.x % FV_WARPGROUP * FV_CHUNK_BYTES);
        float dq[PART_PANELS * 32] = {};
        for (bool mending = false;; mending = true) {
            do next = add_tile<TYPE, D, NARROW, REPEATABLE>(p, sh, tiles++, &shared_tiles, lane, dq);
            while (next == FV_SAME_BLOCK);
            fv_pipe_release(&sh->heads[HEAD_PARTS - 1]);
            if (!must_mend(p, sh, sweeps++, mending)) break;
            pass_over_out<1>(sh, tiles + sweeps - 1);
        }
        finish_dq<TYPE, D, NARROW, 1>(p, sh, band_at(p, index, fv_warp_in_group()), tiles + sweeps - 1, dq,
                                      NULL);
    }
    if (REPEATABLE) dismiss_adders(sh);
}
