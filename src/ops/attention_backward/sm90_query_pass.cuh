/* The backward's pass by query: makes dq and d_sink, and stores p and ds for the key pass.
 *
 * Warps     0-3   load q, dout and tiles of 64 keys (key_feed.cuh)
 *           4-7   s = q k^T and p;       256 columns of dq += ds k;  mean += p k over the last 64 columns
 *           8-11  dp = dout v^T and ds;  256 columns of dq += ds k;  the last 64 columns of dq
 * Shared    q 72 KiB, dout 64 KiB, one tile 72 KiB, and a panel each for ds and p
 * Barriers  P_WRITTEN   4-7 -> 8-11
 *           DS_WRITTEN  8-11 -> 4-7, whose first thread then stores both panels
 *           STORED      among 4-7: that store has read the panels */
#pragma once

#include "gpu/ptx/math.cuh"
#include "gpu/tile/fragment.cuh"
#include "ops/attention_backward/sm90_round.cuh"
#include "rules/softmax.h"

enum { P_WRITTEN = FV_TICKET_BARRIER + 1, DS_WRITTEN, STORED, BOTH_GROUPS, MATH_THREADS = 2 * FV_WARPGROUP };
enum { P_GROUP = 0, DS_GROUP = 1 };

struct query_pass_tiles {
    char q[FV_KEY_TILE_BYTES];
    char dout[FV_VALUE_PANELS * FV_PANEL_BYTES];
    char kv[FV_KEY_TILE_BYTES];
    char ds[FV_PANEL_BYTES], p[FV_PANEL_BYTES]; /* at a row's end: staging for dq, and the keys' mean */
};

struct query_pass_state {
    fv_key_feed<1> feed;
    float delta[FV_TILE_ROWS], residual[FV_TILE_ROWS];
};

template <int TYPE>
FV_DEVICE float dot_vectors(uint4 x, uint4 y) {
    const uint32_t xs[4] = {x.x, x.y, x.z, x.w}, ys[4] = {y.x, y.y, y.z, y.w};
    float sum = 0;
#pragma unroll
    for (int e = 0; e < 4; e++) {
        float2 a = fv_unpack<TYPE>(xs[e]), b = fv_unpack<TYPE>(ys[e]);
        sum = fmaf(a.y, b.y, fmaf(a.x, b.x, sum));
    }
    return sum;
}

/* delta = dout . out. A warp takes eight heads, and eight lanes share each. */
template <int TYPE>
FV_DEVICE void find_deltas(const fv_attention_backward_args *a, fv_head_block block, int group,
                           float *delta) {
    uint4 out[2][FV_VALUE_PANELS], dout[2][FV_VALUE_PANELS];
    int first = 32 * group + 8 * fv_warp_in_group() + fv_lane() / 8;
#pragma unroll
    for (int i = 0; i < 2; i++) {
        uint64_t head = min(first + 4 * i, block.count - 1);
        const uint4 *out_row = (const uint4 *)(fv_head_rows(&a->out, block) + head * fv_head_bytes(&a->out));
        const uint4 *dout_row =
            (const uint4 *)(fv_head_rows(&a->dout, block) + head * fv_head_bytes(&a->dout));
#pragma unroll
        for (int c = 0; c < FV_VALUE_PANELS; c++) {
            out[i][c] = __ldg(out_row + 8 * c + fv_lane() % 8);
            dout[i][c] = __ldg(dout_row + 8 * c + fv_lane() % 8);
        }
    }
#pragma unroll
    for (int i = 0; i < 2; i++) {
        float sum = 0;
#pragma unroll
        for (int c = 0; c < FV_VALUE_PANELS; c++) sum += dot_vectors<TYPE>(out[i][c], dout[i][c]);
        sum = fv_quad_sum(sum + __shfl_xor_sync(~0u, sum, 4));
        if (fv_lane() % 8 == 0) delta[first + 4 * i] = sum;
    }
}

/* A head that the block lacks counts as an empty row. */
FV_DEVICE float load_lse(const fv_attention_backward_args *a, fv_head_block block, int row) {
    if (row >= block.count) return -INFINITY;
    return (
        (const float *)a->lse.data)[block.token * a->lse.stride[0] + (block.first + row) * a->lse.stride[1]];
}

FV_DEVICE fv_shares load_shares(const fv_attention_backward_args *a, fv_head_block block, int row,
                                float lse) {
    return fv_softmax_shares(
        lse, fv_load_float_or(&a->in.sink, block.first + min(row, block.count - 1), -INFINITY));
}

/* Starts  d += f * (the tile's columns from `panel` on). */
template <int TYPE, int N>
FV_DEVICE void start_key_product(float (&d)[N / 2], const fv_fragment &f, uint32_t tile, int panel) {
#pragma unroll
    for (int k = 0; k < 4; k++)
        fv_wgmma_from_registers<TYPE, N, true>(d, f.step[k], fv_key_step(tile, panel, k), true);
    fv_wgmma_commit();
}

/* d = heads * tile^T over PANELS panels, as the tile's halves land. Returns the tile's note. */
template <int TYPE, int PANELS>
FV_DEVICE fv_tile_note score_tile(float (&d)[32], fv_key_feed<1> *feed, uint32_t use, uint32_t heads,
                                  uint32_t tile, bool lag) {
    fv_pipe_await(&feed->half[0][0], use);
    if (lag) fv_pipe_await(&feed->half[0][1], use);
    fv_wgmma_fence();
    fv_start_scores<TYPE, 0, FV_HALF_PANELS>(d, heads, tile);
    fv_wgmma_commit();
    if (!lag) fv_pipe_await(&feed->half[0][1], use);
    fv_wgmma_fence();
    fv_start_scores<TYPE, FV_HALF_PANELS, PANELS>(d, heads, tile);
    fv_wgmma_commit();
    fv_tile_note note = fv_read_note(&feed->note[0]);
    fv_wgmma_wait<0>();
    fv_wgmma_pin(d);
    if (note.next != FV_SAME_BLOCK) fv_pipe_release(&feed->heads);
    return note;
}

FV_DEVICE void await_store() {
    if (threadIdx.x % FV_WARPGROUP == 0) fv_bulk_wait_read<0>();
}

/* dq = (d - residual * mean) / boost for 64 columns; see fv_ds_residual. */
template <int TYPE>
FV_DEVICE void write_dq(const fv_tensor *dq, fv_head_block block, int panel, char *staging, float *d,
                        const fv_fragment &mean, const float (&residual)[2], float unboost) {
#pragma unroll
    for (int e = 0; e < 16; e++) {
        float2 m = fv_unpack<TYPE>(mean.step[e / 4][e % 4]);
        d[2 * e] = fmaf(-residual[e % 2], m.x, d[2 * e]) * unboost;
        d[2 * e + 1] = fmaf(-residual[e % 2], m.y, d[2 * e + 1]) * unboost;
    }
    fv_write_fragment(fv_head_rows(dq, block) + panel * FV_PANEL_ROW_BYTES, (int)fv_head_bytes(dq),
                      block.count, staging, fv_round_fragment<TYPE>(d));
}

FV_DEVICE fv_fragment load_out_fragment(const fv_tensor *out, fv_head_block block, int panel) {
    fv_fragment f;
#pragma unroll
    for (int e = 0; e < 16; e++) {
        const char *row = fv_head_rows(out, block) +
                          (uint64_t)min(fv_fragment_row(e % 2), block.count - 1) * fv_head_bytes(out);
        f.step[e / 4][e % 4] =
            __ldg((const uint32_t *)(row + panel * FV_PANEL_ROW_BYTES) + e / 2 * 4 + fv_lane() % 4);
    }
    return f;
}

/* What a math warpgroup sums over a row's tiles. */
struct query_sums {
    float dq[2][64];
    float last[32]; /* the last 64 columns: of the keys' mean in P_GROUP, of dq in DS_GROUP */
    float ds[2];    /* DS_GROUP only */
};

template <int TYPE, int D, int GROUP>
FV_DEVICE void finish_query(const round_params *p, query_pass_tiles *sh, query_pass_state *state,
                            fv_head_block block, char *weights, query_sums *sums) {
    const fv_attention_backward_args *a = &p->a;
    float boost = fv_boost(TYPE, &p->sums), unboost = 1.0f / boost;
    fv_fragment mean = load_out_fragment(&a->out, block, fv_share_panel(GROUP, 0));
    if constexpr (GROUP == P_GROUP) {
        await_store();
        if constexpr (D > FV_VALUE_DIM) {
#pragma unroll
            for (int e = 0; e < 32; e++) sums->last[e] *= unboost;
            fv_barrier_sync(STORED, FV_WARPGROUP);
            fv_store_fragment<false>(fv_shared_address(sh->p), fv_warp_in_group(),
                                     fv_round_fragment<TYPE>(sums->last));
        }
    } else {
#pragma unroll
        for (int i = 0; i < 2; i++) {
            int row = fv_fragment_row(i);
            float share = load_shares(a, block, row, load_lse(a, block, row)).sink,
                  sum = fv_quad_sum(sums->ds[i]);
            /* An empty row's delta may be NaN, from a dout that nothing was meant to read. */
            float delta = share > 0 ? state->delta[row] : 0;
            if (fv_lane() % 4 != 0) continue;
            state->residual[row] = fv_ds_residual(sum, delta * a->in.scale * boost, share);
            ((uint16_t *)weights)[row] = (uint16_t)fv_pack<TYPE>(-state->residual[row] * unboost, 0);
            if (share > 0 && fv_present(&a->d_sink))
                atomicAdd((float *)a->d_sink.data + block.first + row, -delta * share);
        }
    }
    fv_barrier_sync(BOTH_GROUPS, MATH_THREADS);

    const float residual[2] = {state->residual[fv_fragment_row(0)], state->residual[fv_fragment_row(1)]};
    char *staging = sh->ds + (4 * GROUP + fv_warp_in_group()) * FV_STAGING_BYTES;
#pragma unroll
    for (int n = 0; n < 4; n++) {
        fv_fragment now = mean;
        if (n < 3) mean = load_out_fragment(&a->out, block, fv_share_panel(GROUP, (n + 1) / 2) + (n + 1) % 2);
        write_dq<TYPE>(&a->dq, block, fv_share_panel(GROUP, n / 2) + n % 2, staging,
                       sums->dq[n / 2] + n % 2 * 32, now, residual, unboost);
    }
    if constexpr (D > FV_VALUE_DIM && GROUP == DS_GROUP)
        write_dq<TYPE>(&a->dq, block, FV_VALUE_PANELS, staging, sums->last,
                       fv_load_fragment<false>(fv_shared_address(sh->p), fv_warp_in_group()), residual,
                       unboost);
}

/* Starts and finishes this warpgroup's share of dq += ds k, and frees the tile. */
template <int TYPE, int D, int GROUP>
FV_DEVICE void add_to_dq(query_sums *sums, const fv_fragment &ds, fv_key_feed<1> *feed, uint32_t tile) {
    constexpr bool LAST = D > FV_VALUE_DIM && GROUP == DS_GROUP;
    fv_wgmma_fence();
    start_key_product<TYPE, 128>(sums->dq[0], ds, tile, fv_share_panel(GROUP, 0));
    start_key_product<TYPE, 128>(sums->dq[1], ds, tile, fv_share_panel(GROUP, 1));
    if constexpr (LAST) start_key_product<TYPE, 64>(sums->last, ds, tile, FV_VALUE_PANELS);
    fv_wgmma_wait<1 + LAST>();
    fv_pipe_release(&feed->half[0][0]);
    fv_wgmma_wait<0>();
    fv_pipe_release(&feed->half[0][1]);
    fv_wgmma_pin(sums->dq[0]);
    fv_wgmma_pin(sums->dq[1]);
    if constexpr (D > FV_VALUE_DIM) fv_wgmma_pin(sums->last);
}

/* P_GROUP's part of a tile. `offset` is what a row's scaled score is lowered by, in powers of two. */
template <int TYPE, int D>
FV_DEVICE int32_t make_p(const round_params *p, query_pass_tiles *sh, fv_key_feed<1> *feed, uint32_t use,
                         char *weights, const float (&offset)[2], float boost, query_sums *sums) {
    uint32_t tile = fv_shared_address(sh->kv);
    float s[32];
    fv_tile_note note =
        score_tile<TYPE, D / FV_PANEL_COLUMNS>(s, feed, use, fv_shared_address(sh->q), tile, false);
    await_store();
#pragma unroll
    for (int e = 0; e < 32; e++)
        s[e] = __saturatef(fv_exp2(fmaf(s[e], p->a.in.scale * FV_LOG2_E, -offset[e / 2 % 2]))) * boost;
    fv_mask_columns(s, note.live, 0);
    fv_fragment f = fv_round_fragment<TYPE>(s);
    fv_barrier_sync(STORED, FV_WARPGROUP);
    fv_store_fragment<true>(fv_shared_address(sh->p), fv_warp_in_group(), f);
    fv_fence_async_shared();
    fv_barrier_arrive(P_WRITTEN, MATH_THREADS);
    if constexpr (D > FV_VALUE_DIM) {
        fv_wgmma_fence();
        start_key_product<TYPE, 64>(sums->last, f, tile, FV_VALUE_PANELS);
        fv_wgmma_wait<0>();
    }

    fv_barrier_sync(DS_WRITTEN, MATH_THREADS);
    f = fv_load_fragment<true>(fv_shared_address(sh->ds), fv_warp_in_group());
    if (threadIdx.x % FV_WARPGROUP == 0 && note.live) {
        fv_bulk_store(weights + RESIDUAL_BYTES + (int64_t)note.tile * WEIGHT_TILE_BYTES,
                      fv_shared_address(sh->ds), WEIGHT_TILE_BYTES);
        fv_bulk_commit();
    }
    add_to_dq<TYPE, D, P_GROUP>(sums, f, feed, tile);
    return note.next;
}

#ifndef LAG
#define LAG false
#endif
/* DS_GROUP's part of a tile. ds carries the softmax scale. */
template <int TYPE, int D>
FV_DEVICE int32_t make_ds(const round_params *p, query_pass_tiles *sh, fv_key_feed<1> *feed, uint32_t use,
                          const float (&delta)[2], query_sums *sums) {
    uint32_t tile = fv_shared_address(sh->kv);
    float d[32];
    fv_tile_note note =
        score_tile<TYPE, FV_VALUE_PANELS>(d, feed, use, fv_shared_address(sh->dout), tile, LAG);
#pragma unroll
    for (int e = 0; e < 32; e++) d[e] = (d[e] - delta[e / 2 % 2]) * p->a.in.scale;
    fv_mask_columns(d, note.live, 0);
    fv_wgmma_pin(d);

    fv_barrier_sync(P_WRITTEN, MATH_THREADS);
    fv_fragment f = fv_load_fragment<true>(fv_shared_address(sh->p), fv_warp_in_group());
#pragma unroll
    for (int e = 0; e < 16; e++) {
        float2 weight = fv_unpack<TYPE>(f.step[e / 4][e % 4]);
        f.step[e / 4][e % 4] = fv_pack<TYPE>(weight.x * d[2 * e], weight.y * d[2 * e + 1]);
    }
    fv_store_fragment<true>(fv_shared_address(sh->ds), fv_warp_in_group(), f);
    fv_fence_async_shared();
    fv_barrier_arrive(DS_WRITTEN, MATH_THREADS);

    add_to_dq<TYPE, D, DS_GROUP>(sums, f, feed, tile);
#pragma unroll
    for (int e = 0; e < 16; e++) {
        float2 rounded = fv_unpack<TYPE>(f.step[e / 4][e % 4]);
        sums->ds[e % 2] += rounded.x + rounded.y;
    }
    return note.next;
}

template <int TYPE, int D, int GROUP>
FV_DEVICE void run_query_pass(const round_params *p, query_pass_tiles *sh, query_pass_state *state,
                              int32_t index) {
    for (uint32_t blocks = 0, tiles = 0; index != FV_NO_BLOCK; blocks++) {
        fv_head_block block = fv_head_block_at(index, (int)p->a.in.q.shape[1]);
        float per_row[2]; /* make_p's offset or make_ds's delta */
        if constexpr (GROUP == P_GROUP) {
#pragma unroll
            for (int i = 0; i < 2; i++) {
                float lse = load_lse(&p->a, block, fv_fragment_row(i));
                float share = load_shares(&p->a, block, fv_fragment_row(i), lse).keys;
                per_row[i] = share > 0 ? lse * FV_LOG2_E - log2f(share) : INFINITY;
            }
        }
        find_deltas<TYPE>(&p->a, block, GROUP, state->delta);
        fv_barrier_sync(BOTH_GROUPS, MATH_THREADS);
        if constexpr (GROUP == DS_GROUP)
            for (int i = 0; i < 2; i++) per_row[i] = state->delta[fv_fragment_row(i)];

        query_sums sums = {};
        char *weights = p->queries.weights + (index - p->queries.first) * p->block_bytes;
        float boost = fv_boost(TYPE, &p->sums);
        fv_pipe_await(&state->feed.heads, blocks);
        do {
            if constexpr (GROUP == P_GROUP)
                index = make_p<TYPE, D>(p, sh, &state->feed, tiles++, weights, per_row, boost, &sums);
            else
                index = make_ds<TYPE, D>(p, sh, &state->feed, tiles++, per_row, &sums);
        } while (index == FV_SAME_BLOCK);
        finish_query<TYPE, D, GROUP>(p, sh, state, block, weights, &sums);
    }
}
