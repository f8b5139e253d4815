/* The backward's pass by query: makes dq and d_sink, and stores p and ds, the weights, for the key pass.
 *
 * Warps     0-3   load q, dout, tiles of 64 keys and, after a row's last tile, its out; store the weights
 *           4-7   s = q k^T and p;       columns 256-511 of dq += ds k;  mean += p k past column 511
 *           8-11  dp = dout v^T and ds;  the other columns of dq
 * Shared    q 72 KiB, dout 64 KiB, one tile 72 KiB, and the tile's weights 16 KiB
 * Barriers  S_STARTED   4-7 -> 8-11: dp's second half goes behind s, so that it runs while p is worked out
 *           P_WRITTEN   4-7 -> 8-11
 *           DS_WRITTEN  8-11 -> 4-7
 *           STORED      0-3 -> 4-7: the last tile's weights have been read */
#pragma once

#include "gpu/ptx/math.cuh"
#include "ops/attention_backward/sm90_query_row.cuh"

/* Starts  d += f * (the tile's columns from `panel` on). */
template <int TYPE, int N>
FV_DEVICE void start_key_product(float (&d)[N / 2], const fv_fragment &f, uint32_t tile, int panel) {
    fv_wgmma_fence();
#pragma unroll
    for (int k = 0; k < 4; k++)
        fv_wgmma_from_registers<TYPE, N, true>(d, f.step[k], fv_key_step(tile, panel, k), true);
    fv_wgmma_commit();
}

/* Waits for the scores that have been started, and returns the tile's note. */
FV_DEVICE fv_tile_note finish_scores(float (&d)[32], query_pass_state *state, uint32_t use) {
    fv_tile_note note = state->stage.note[use % 2];
    note.next = fv_uniform(note.next);
    fv_wgmma_wait<0>();
    fv_wgmma_pin(d);
    if (note.next != FV_SAME_BLOCK) fv_pipe_release(&state->heads);
    return note;
}

template <int D>
FV_DEVICE void pin_sums(query_sums *sums) {
    fv_wgmma_pin(sums->dq[0]);
    fv_wgmma_pin(sums->dq[1]);
    if constexpr (D > FV_VALUE_DIM) fv_wgmma_pin(sums->last);
}

/* P_GROUP's part of a tile. Returns the note's `next`. */
template <int TYPE, int D>
FV_DEVICE int32_t make_p(const round_params *p, query_pass_tiles *sh, query_pass_state *state, uint32_t use,
                         uint32_t weights, const float (&offset)[2], float boost, query_sums *sums) {
    uint32_t tile = fv_shared_address(sh->kv);
    fv_pipe *part = state->stage.part;
    float s[32];
    fv_pipe_await(&part[0], use);
    fv_start_scores<TYPE, D / FV_PANEL_COLUMNS>(s, &state->stage, use, fv_shared_address(sh->q), tile);
    fv_barrier_arrive(S_STARTED, MATH_THREADS);
    fv_tile_note note = finish_scores(s, state, use);
#pragma unroll
    for (int e = 0; e < 32; e++)
        s[e] = __saturatef(fv_exp2(fmaf(s[e], p->a.in.scale * FV_LOG2_E, -offset[e / 2 % 2]))) * boost;
    fv_mask_columns(s, note.live, 0);
    fv_fragment f = fv_round_fragment<TYPE>(s);
    fv_barrier_sync(STORED, MATH_THREADS);
    fv_store_fragment<true, SLOT_BYTES>(weights + P_OFFSET, f);
    fv_barrier_arrive(P_WRITTEN, MATH_THREADS);
    if constexpr (D > FV_VALUE_DIM) start_key_product<TYPE, 64>(sums->last, f, tile, FV_VALUE_PANELS);
    fv_pipe_release(&part[0]);
    fv_pipe_release(&part[1]);
    fv_wgmma_wait<0>();

    fv_barrier_sync(DS_WRITTEN, MATH_THREADS);
    f = fv_load_fragment<true, SLOT_BYTES>(weights);
    start_key_product<TYPE, 128>(sums->dq[0], f, tile, GROUP_PANELS);
    start_key_product<TYPE, 128>(sums->dq[1], f, tile, GROUP_PANELS + 2);
    fv_wgmma_wait<1>();
    fv_pipe_release(&part[2]);
    fv_wgmma_wait<0>();
    fv_pipe_release(&part[3]);
    pin_sums<D>(sums);
    return note.next;
}

/* DS_GROUP's part of a tile. ds carries the softmax scale. */
template <int TYPE, int D>
FV_DEVICE int32_t make_ds(const round_params *p, query_pass_tiles *sh, query_pass_state *state, uint32_t use,
                          uint32_t weights, const float (&delta)[2], query_sums *sums) {
    constexpr bool LAST = D > FV_VALUE_DIM;
    uint32_t tile = fv_shared_address(sh->kv);
    fv_pipe *part = state->stage.part;
    float d[32];
    fv_pipe_await(&part[0], use);
    fv_start_scores<TYPE, FV_VALUE_PANELS, PARTS, 0, PARTS / 2>(d, &state->stage, use,
                                                                fv_shared_address(sh->dout), tile);
    fv_barrier_sync(S_STARTED, MATH_THREADS);
    fv_start_scores<TYPE, FV_VALUE_PANELS, PARTS, PARTS / 2>(d, &state->stage, use,
                                                             fv_shared_address(sh->dout), tile);
    fv_tile_note note = finish_scores(d, state, use);
#pragma unroll
    for (int e = 0; e < 32; e++) d[e] = (d[e] - delta[e / 2 % 2]) * p->a.in.scale;
    fv_mask_columns(d, note.live, 0);

    fv_barrier_sync(P_WRITTEN, MATH_THREADS);
    fv_fragment f = fv_load_fragment<true, SLOT_BYTES>(weights + P_OFFSET);
#pragma unroll
    for (int e = 0; e < 16; e++) {
        float2 weight = fv_unpack<TYPE>(f.step[e / 4][e % 4]);
        f.step[e / 4][e % 4] = fv_pack<TYPE>(weight.x * d[2 * e], weight.y * d[2 * e + 1]);
    }
    fv_store_fragment<true, SLOT_BYTES>(weights, f);
    fv_barrier_arrive(DS_WRITTEN, MATH_THREADS);

    start_key_product<TYPE, 128>(sums->dq[0], f, tile, 0);
    start_key_product<TYPE, 128>(sums->dq[1], f, tile, 2);
    fv_wgmma_wait<1>();
    fv_pipe_release(&part[0]);
    if constexpr (LAST) start_key_product<TYPE, 64>(sums->last, f, tile, FV_VALUE_PANELS);
    fv_wgmma_wait<LAST>();
    fv_pipe_release(&part[1]);
    fv_pipe_release(&part[2]);
    fv_wgmma_wait<0>();
    fv_pipe_release(&part[3]);
    pin_sums<D>(sums);
#pragma unroll
    for (int e = 0; e < 16; e++) {
        float2 rounded = fv_unpack<TYPE>(f.step[e / 4][e % 4]);
        sums->residual[e % 2] += rounded.x + rounded.y;
    }
    return note.next;
}

template <int TYPE, int D, int GROUP>
FV_DEVICE void run_query_pass(const round_params *p, query_pass_tiles *sh, query_pass_state *state,
                              int32_t index) {
    if (index == FV_NO_BLOCK) return;
    float boost = fv_boost(TYPE, &p->sums);
    row_inputs inputs = request_inputs(&p->a, block_at(p, index), GROUP);
    for (uint32_t blocks = 0, use = 0; index != FV_NO_BLOCK; blocks++) {
        fv_pipe_await(&state->heads, blocks);
        start_row<TYPE>(p, sh, state, block_at(p, index), GROUP, inputs, boost);
        fv_barrier_sync(BOTH_GROUPS, MATH_THREADS);
        const float *by_head = GROUP == P_GROUP ? state->offset : state->delta;
        const float by_row[2] = {by_head[fv_fragment_row(0)], by_head[fv_fragment_row(1)]};

        query_sums sums = {};
        uint32_t weights = fv_kept(fv_shared_address(sh->weights) +
                                   fv_fragment_offset<true, SLOT_BYTES>(fv_warp_in_group()));
        int32_t next;
        do {
            if constexpr (GROUP == P_GROUP)
                next = make_p<TYPE, D>(p, sh, state, use++, weights, by_row, boost, &sums);
            else
                next = make_ds<TYPE, D>(p, sh, state, use++, weights, by_row, &sums);
        } while (next == FV_SAME_BLOCK);

        dq_panels dq;
        finish_row<TYPE, D, GROUP>(&dq, sh, state, use++, stored_block(p, index), 1.0f / boost, &sums);
        inputs = request_inputs(&p->a, block_at(p, max(next, index)), GROUP);
        write_dq<D, GROUP>(&p->a.dq, block_at(p, index), sh, dq);
        index = next;
    }
}
