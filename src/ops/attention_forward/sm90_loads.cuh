/* The warpgroup that loads q and the tiles. See sm90.cu. */
#pragma once

#include "ops/attention_forward/sm90_state.cuh"
#include "ops/attention_forward/sm90_waves.cuh"

/* Rows of more tiles gain little from warm_row. With the mass, and keys far beyond L2, they lose. */
enum { MOST_WARMED_LAG = 20 };

/* Starting a walk takes several reads in turn, and each would wait behind the last gather. This brings them
 * all into L1 at once. It returns 0, which the caller must use. */
FV_DEVICE int32_t warm_row(const forward_params *p, int32_t token) {
    const fv_attention_inputs *in = &p->a.in;
    int thread = (int)threadIdx.x;
    const void *at = NULL;
    if (thread < 32 && fv_present(&in->indices) && 4 * thread < in->indices.shape[1])
        at = fv_id_address(&in->indices, token, 4 * thread);
    const fv_tensor *const bounds[] = {&in->lengths, &in->starts, &in->ends, &in->window_starts,
                                       &in->window_ends};
#pragma unroll
    for (int i = 0; i < 5; i++)
        if (thread == 32 * (1 + i % 3) + i && fv_present(bounds[i]))
            at = (const int32_t *)bounds[i]->data + bounds[i]->stride[0] * token * fv_id_words(bounds[i]);
    if (thread == FV_WARPGROUP - 1 && p->live) at = &p->live[token];
    return fv_uniform((int)((at ? __ldg((const uint32_t *)at) : 0) & fv_never()));
}

/* Sends the walk's tile as the thread block's n-th. Returns its note's `next`. */
template <int D, int COLUMNS>
FV_DEVICE int32_t send_tile(const forward_params *p, forward_shared *sh, fv_tile_walk *walk, uint32_t n,
                            tile_owner owner) {
    uint32_t stage = n % STAGES, use = n / STAGES;
    if (threadIdx.x == 0) sh->owner[stage][use % 2] = owner;
    const int32_t keys[2] = {walk->keys[0], walk->keys[1]};
    int32_t next = fv_take_tile(&sh->stage[stage].note[use % 2], walk, &p->a.in, &p->queue, &sh->tickets);
    if (threadIdx.x == 0) sh->next_tile[stage][use % 2] = walk->tile;
    fv_send_tile<D / FV_PANEL_COLUMNS, COLUMNS>(&sh->stage[stage], use, fv_shared_address(sh->kv[stage]),
                                                fv_key_sources(keys, &p->a.in), (int)p->a.in.q.shape[2]);
    return next;
}

template <int D, int EXTRA, int COLUMNS>
FV_DEVICE void run_loads(const forward_params *p, forward_shared *sh) {
    const fv_attention_inputs *in = &p->a.in;
    uint32_t tiles = 0;
    for (int32_t index = (int32_t)blockIdx.x, blocks = 0, next; index != FV_NO_BLOCK;
         index = next, blocks = (int32_t)place_after(&p->rings, blocks, 1)) {
        fv_prefetch_heads(&in->q, block_at(&p->a, index));
        if (p->rings.lag <= MOST_WARMED_LAG) index += warm_row(p, block_at(&p->a, index).token);
        int32_t token = block_at(&p->a, index).token;
        int2 live = p->live ? __ldg(&p->live[token]) : make_int2(0, (int)in->indices.shape[1]);
        fv_tile_walk walk = fv_walk_start(in, token, {live.x, live.y});
        fv_await_wave<EXTRA == MASS>(&p->queue, index, p->wave_polls);
        /* A stage falls free before q does, so q follows the first tile. */
        next = send_tile<D, COLUMNS>(p, sh, &walk, tiles++, {index, 2 * blocks});
        fv_pipe_reserve(&sh->heads, blocks);
        fv_gather_columns<0, D / FV_PANEL_COLUMNS, COLUMNS, true>(
            fv_shared_address(sh->q), fv_head_sources(&in->q, block_at(&p->a, index)), (int)in->q.shape[2]);
        fv_pipe_send(&sh->heads);
        while (next == FV_SAME_BLOCK)
            next = send_tile<D, COLUMNS>(p, sh, &walk, tiles++, {index, 2 * blocks + 1});
    }
    fv_pipe *pipe = &sh->stage[tiles % STAGES].part[0];
    if (threadIdx.x == 0) sh->owner[tiles % STAGES][tiles / STAGES % 2].index = FV_NO_BLOCK;
    fv_pipe_reserve(pipe, tiles / STAGES);
    fv_pipe_send(pipe);
    fv_pipe_post(pipe);
    fv_pipe_drain();
}
