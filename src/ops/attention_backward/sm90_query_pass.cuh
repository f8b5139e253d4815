/* The backward's pass by query: makes dq and d_sink, and stores p and ds for the key pass.
 *
 * Warps     0-3   load q, dout and tiles of 64 keys (key_feed.cuh); after a row's last tile, its out. They
 * store a tile's weights once the next one's loads, which share the path to L2, are on their way 4-7   s = q
 * k^T and p;       columns 256-511 of dq += ds k;  mean += p k past column 511 8-11  dp = dout v^T and ds;
 * the other columns of dq Shared    q 72 KiB, dout 64 KiB, one tile 72 KiB, and the tile's weights 16 KiB
 * Barriers  S_STARTED   4-7 -> 8-11: dp's second half goes behind s, so that it runs while p is worked out
 *           P_WRITTEN   4-7 -> 8-11
 *           DS_WRITTEN  8-11 -> 4-7
 *           STORED      0-3 -> 4-7: the last tile's weights have been read */
#pragma once

#include "gpu/ptx/math.cuh"
#include "gpu/tile/fragment.cuh"
#include "ops/attention_backward/sm90_round.cuh"
#include "rules/softmax.h"

enum {
    S_STARTED = FV_TICKET_BARRIER + 1,
    P_WRITTEN,
    DS_WRITTEN,
    STORED,
    BOTH_GROUPS,
    MATH_THREADS = 2 * FV_WARPGROUP
};

/* A group's number is also its half of the value columns. ds is ready first where it is made, and those
 * columns are the next tile's first. */
enum {
    DS_GROUP = 0,
    P_GROUP = 1,
    PARTS = 4,
    GROUP_PANELS = FV_VALUE_PANELS / 2,
    P_OFFSET = FV_PANEL_ROW_BYTES
};

struct query_pass_tiles {
    char q[FV_KEY_TILE_BYTES];
    char dout[FV_VALUE_PANELS * FV_PANEL_BYTES];
    char kv[FV_KEY_TILE_BYTES];
    char weights[WEIGHT_TILE_BYTES]; /* at a row's end: staging for dq, then a panel for the keys' mean */
};

struct query_pass_state {
    fv_key_stage<PARTS> stage;
    fv_pipe heads;
    fv_tickets tickets;
    float offset[FV_TILE_ROWS]; /* p = 2^(scaled score - offset) */
    float delta[FV_TILE_ROWS];
    float residual[FV_TILE_ROWS]; /* before the row's tiles, that of a sum of 0 */
};

FV_DEVICE void query_pass_init(query_pass_state *state) {
    fv_pipe_init(&state->heads, 2, false);
    for (int part = 0; part < PARTS; part++) fv_pipe_init(&state->stage.part[part], 2, part == 0);
}

FV_DEVICE fv_head_block block_at(const round_params *p, int32_t index) {
    return fv_head_block_at(index, (int)p->a.in.q.shape[1]);
}

FV_DEVICE char *stored_block(const round_params *p, int32_t index) {
    return p->queries.weights + (index - p->queries.first) * p->block_bytes;
}

/* Stores the weights of the tile that came before the one just sent. The math warps freed it after writing
 * them. */
FV_DEVICE void store_weights(const round_params *p, query_pass_tiles *sh, int32_t index,
                             const fv_tile_note *note) {
    if (threadIdx.x == 0 && note->live) {
        fv_fence_async_shared();
        fv_bulk_store(stored_block(p, index) + RESIDUAL_BYTES + (int64_t)note->tile * WEIGHT_TILE_BYTES,
                      fv_shared_address(sh->weights), WEIGHT_TILE_BYTES);
        fv_bulk_commit();
        fv_bulk_wait_read<0>();
    }
    fv_barrier_arrive(STORED, MATH_THREADS);
}

/* Buffers are filled in the order in which the math warps want them: the last row's out comes between q and
 * dout. */
template <int D>
FV_DEVICE void feed_query_pass(const round_params *p, query_pass_tiles *sh, query_pass_state *state,
                               const fv_block_queue *queue, int32_t index) {
    const fv_attention_backward_args *a = &p->a;
    uint32_t tile = fv_shared_address(sh->kv), use = 0;

    for (int32_t blocks = 0, previous = FV_NO_BLOCK;; blocks++) {
        fv_tile_walk walk;

        if (previous != FV_NO_BLOCK) fv_prefetch_heads(&a->out, block_at(p, previous));
        if (index != FV_NO_BLOCK) {
            fv_prefetch_heads(&a->in.q, block_at(p, index));
            fv_prefetch_heads(&a->dout, block_at(p, index));
            fv_prefetch_heads(&a->out, block_at(p, index));
            walk = fv_walk_start(&a->in, block_at(p, index).token);
            fv_pipe_reserve(&state->heads, blocks);
            fv_gather<0, D / FV_PANEL_COLUMNS>(fv_shared_address(sh->q),
                                               fv_head_sources(&a->in.q, block_at(p, index)));
        }
        if (previous != FV_NO_BLOCK) {
            fv_send_tile<FV_VALUE_PANELS>(&state->stage, use++, tile,
                                          fv_head_sources(&a->out, block_at(p, previous)));
            store_weights(p, sh, previous, &state->stage.note[use % 2]);
        }
        if (index == FV_NO_BLOCK) break;
        fv_gather<0, FV_VALUE_PANELS>(fv_shared_address(sh->dout),
                                      fv_head_sources(&a->dout, block_at(p, index)));
        fv_pipe_send(&state->heads);

        previous = index;
        /* No weights come before a row's first tile. */
        if (threadIdx.x == 0) state->stage.note[(use + 1) % 2].live = 0;
        do {
            const int32_t keys[2] = {walk.keys[0], walk.keys[1]};
            index = fv_take_tile(&state->stage.note[use % 2], &walk, &a->in, queue, &state->tickets);
            fv_send_tile<D / FV_PANEL_COLUMNS>(&state->stage, use++, tile, fv_key_sources(keys, &a->in.kv));
            store_weights(p, sh, previous, &state->stage.note[use % 2]);
        } while (index == FV_SAME_BLOCK);
    }
    fv_pipe_drain();
}

/* ---- Before a row's tiles ---- */

/* What a thread reads from global memory for two heads. A warp takes eight, and eight lanes share each. */
struct row_inputs {
    uint4 out[2][FV_VALUE_PANELS];
    float lse[2];
};

FV_DEVICE int input_head(int group, int i) {
    return 32 * group + 8 * fv_warp_in_group() + 4 * i + fv_lane() / 8;
}

FV_DEVICE row_inputs request_inputs(const fv_attention_backward_args *a, fv_head_block block, int group) {
    row_inputs in;
#pragma unroll
    for (int i = 0; i < 2; i++) {
        int head = min(input_head(group, i), block.count - 1);
        const uint4 *out =
            (const uint4 *)(fv_head_rows(&a->out, block) + (uint64_t)head * fv_head_bytes(&a->out));
#pragma unroll
        for (int c = 0; c < FV_VALUE_PANELS; c++) in.out[i][c] = __ldg(out + 8 * c + fv_lane() % 8);
        in.lse[i] = __ldg((const float *)a->lse.data + block.token * a->lse.stride[0] +
                          (block.first + head) * a->lse.stride[1]);
    }
    return in;
}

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

/* Finds delta = dout . out and the other values of each head, and adds to d_sink. */
template <int TYPE>
FV_DEVICE void start_row(const round_params *p, query_pass_tiles *sh, query_pass_state *state,
                         fv_head_block block, int group, const row_inputs &in, float boost) {
    int i = fv_lane() % 2, head = input_head(group, i);
    float sink = fv_load_float_or(&p->a.in.sink, block.first + min(head, block.count - 1), -INFINITY),
          deltas[2] = {};
#pragma unroll
    for (int n = 0; n < 2; n++) {
#pragma unroll
        for (int c = 0; c < FV_VALUE_PANELS; c++)
            deltas[n] += dot_vectors<TYPE>(in.out[n][c],
                                           *(const uint4 *)(sh->dout + c * FV_PANEL_BYTES +
                                                            fv_swizzle(input_head(group, n), fv_lane() % 8)));
        deltas[n] = fv_quad_sum(deltas[n] + __shfl_xor_sync(~0u, deltas[n], 4));
    }
    if (fv_lane() % 8 >= 2) return;
    /* A head that the block lacks counts as an empty row, and an empty row's dout may hold anything. */
    float lse = head >= block.count ? -INFINITY : i ? in.lse[1] : in.lse[0];
    float delta = lse == -INFINITY ? 0 : i ? deltas[1] : deltas[0];
    fv_shares shares = fv_softmax_shares(lse, sink);
    state->offset[head] = shares.keys > 0 ? lse * FV_LOG2_E - log2f(shares.keys) : INFINITY;
    state->delta[head] = delta;
    state->residual[head] = fv_ds_residual(0, delta * p->a.in.scale * boost, shares.sink);
    if (shares.sink > 0 && fv_present(&p->a.d_sink))
        atomicAdd((float *)p->a.d_sink.data + block.first + head, -delta * shares.sink);
}

/* ---- A tile ---- */

/* What a math warpgroup sums over a row's tiles. */
struct query_sums {
    float dq[2][64];
    float last[32];    /* past column 511: the keys' mean in P_GROUP, and dq in DS_GROUP */
    float residual[2]; /* DS_GROUP only: this thread's part */
};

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

/* ---- After a row's tiles ---- */

/* dq = (d - residual * mean) / boost for 64 columns; see fv_ds_residual. */
template <int TYPE>
FV_DEVICE fv_fragment corrected_dq(float *d, uint32_t mean_panel, const float (&residual)[2], float unboost) {
    fv_fragment mean = fv_load_fragment<false>(mean_panel + fv_fragment_offset<false>(fv_warp_in_group()));
#pragma unroll
    for (int e = 0; e < 16; e++) {
        float2 m = fv_unpack<TYPE>(mean.step[e / 4][e % 4]);
        d[2 * e] = fmaf(-residual[e % 2], m.x, d[2 * e]) * unboost;
        d[2 * e + 1] = fmaf(-residual[e % 2], m.y, d[2 * e + 1]) * unboost;
    }
    return fv_round_fragment<TYPE>(d);
}

/* A group's finished columns of dq: its half, and for DS_GROUP those past column 511. */
struct dq_panels {
    fv_fragment panel[GROUP_PANELS + 1];
};

/* The tile that `use` names holds the row's out, which is the keys' mean up to column 511. */
template <int TYPE, int D, int GROUP>
FV_DEVICE void finish_row(dq_panels *dq, query_pass_tiles *sh, query_pass_state *state, uint32_t use,
                          char *stored, float unboost, query_sums *sums) {
    uint32_t last_mean = fv_shared_address(sh->weights) + FV_PANEL_BYTES;
    if constexpr (GROUP == P_GROUP) {
        fv_barrier_sync(STORED, MATH_THREADS);
        if constexpr (D > FV_VALUE_DIM) {
#pragma unroll
            for (int e = 0; e < 32; e++) sums->last[e] *= unboost;
            fv_store_fragment<false>(last_mean + fv_fragment_offset<false>(fv_warp_in_group()),
                                     fv_round_fragment<TYPE>(sums->last));
        }
    } else {
        const float totals[2] = {fv_quad_sum(sums->residual[0]), fv_quad_sum(sums->residual[1])};
        if (fv_lane() % 4 < 2) {
            int head = fv_fragment_row(fv_lane() % 2);
            state->residual[head] += fv_lane() % 2 ? totals[1] : totals[0];
            ((uint16_t *)stored)[head] = (uint16_t)fv_pack<TYPE>(-state->residual[head] * unboost, 0);
        }
    }
    fv_barrier_sync(BOTH_GROUPS, MATH_THREADS);

    const float residual[2] = {state->residual[fv_fragment_row(0)], state->residual[fv_fragment_row(1)]};
    if constexpr (D > FV_VALUE_DIM && GROUP == DS_GROUP)
        dq->panel[GROUP_PANELS] = corrected_dq<TYPE>(sums->last, last_mean, residual, unboost);
#pragma unroll
    for (int part = 0; part < PARTS; part++) {
        fv_pipe_await(&state->stage.part[part], use);
        if (part / 2 == GROUP) {
#pragma unroll
            for (int n = 0; n < 2; n++)
                dq->panel[part % 2 * 2 + n] = corrected_dq<TYPE>(
                    sums->dq[part % 2] + 32 * n, fv_shared_address(sh->kv) + (2 * part + n) * FV_PANEL_BYTES,
                    residual, unboost);
        }
        fv_pipe_release(&state->stage.part[part]);
    }
    /* Both groups have read the residuals, which the next row overwrites. */
    fv_barrier_sync(BOTH_GROUPS, MATH_THREADS);
}

template <int D, int GROUP>
FV_DEVICE void write_dq(const fv_tensor *to, fv_head_block block, query_pass_tiles *sh, const dq_panels &dq) {
    char *staging = sh->weights + (4 * GROUP + fv_warp_in_group()) * FV_STAGING_BYTES;
#pragma unroll
    for (int n = 0; n < GROUP_PANELS + (D > FV_VALUE_DIM && GROUP == DS_GROUP); n++) {
        int panel = n < GROUP_PANELS ? GROUP * GROUP_PANELS + n : FV_VALUE_PANELS;
        fv_write_fragment(fv_head_rows(to, block) + panel * FV_PANEL_ROW_BYTES, 2 * D, block.count, staging,
                          dq.panel[n]);
    }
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
