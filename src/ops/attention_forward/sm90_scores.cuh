/* The warpgroups that make the scores and their softmax. See sm90.cu. */
#pragma once

#include <float.h>

#include "gpu/ptx/math.cuh"
#include "ops/attention_forward/prefix.h"
#include "ops/attention_forward/sm90_state.cuh"
#include "rules/order.h"
#include "rules/softmax.h"

/* The largest of this thread's scores in row i. */
FV_DEVICE float own_top(const float (&s)[32], int i) {
    float even = s[2 * i], odd = s[2 * i + 1];
#pragma unroll
    for (int j = 1; j < 8; j++) even = fmaxf(even, s[4 * j + 2 * i]), odd = fmaxf(odd, s[4 * j + 2 * i + 1]);
    return fmaxf(even, odd);
}

/* Moves a row's maximum up if it must. Returns the factor for what has been summed so far. */
FV_DEVICE float raise_max(float *max, float own) {
    float top = fv_quad_max(own), old = *max;
    if (top > old + MAX_SLACK) *max = top;
    return fv_exp2(old - *max);
}

/* Turns row i of the scores into p, and returns this thread's sum of them. */
FV_DEVICE float exponentiate(float (&s)[32], int i, float max) {
    float sum = 0;
#pragma unroll
    for (int j = 0; j < 16; j++) {
        float *p = &s[j / 2 * 4 + 2 * i + j % 2];
        sum += *p = fv_exp2(*p - max);
    }
    return sum;
}

/* The head that a lane finishes: lanes 0 and 1 of a quad take its two. */
FV_DEVICE int finished_head() { return fv_fragment_row(fv_lane() % 2); }

FV_DEVICE float of_finished_head(float2 pair) { return fv_lane() % 2 ? pair.y : pair.x; }

FV_DEVICE void write_statistic(const fv_tensor *to, fv_head_block block, float value) {
    if (fv_lane() % 4 < 2 && finished_head() < block.count)
        ((float *)to->data)[block.token * to->stride[0] + block.first + finished_head()] = value;
}

/* The sum so far and the lse of the head that this lane finishes. */
FV_DEVICE float2 sum_and_lse(float2 max, float2 sums) {
    float sum = of_finished_head(make_float2(fv_quad_sum(sums.x), fv_quad_sum(sums.y)));
    return make_float2(sum, (of_finished_head(max) + log2f(sum)) * FV_LN_2);
}

/* Writes a quad's statistics, and turns its sinks into the factors that finish its out. */
FV_DEVICE void finish_rows(const fv_attention_forward_args *a, fv_head_block block, float2 max, float2 sums,
                           float2 *finish) {
    float2 row = sum_and_lse(max, sums);
    write_statistic(&a->lse, block, fv_outer_lse(row.y, a->positive_empty));
    float *own = (float *)finish + fv_lane() % 2;
    if (fv_lane() % 4 < 2) *own = fv_output_factor(row.x, row.y, *own);
}

/* prefix_lse is written at the prefix's last tile or, if it has none, at the row's first. */
enum { PREFIX_NOT_DUE, PREFIX_ENDS, PREFIX_EMPTY };

FV_DEVICE int prefix_at(const fv_attention_forward_args *a, const fv_tile_note *note, int32_t next_tile,
                        bool first) {
    uint32_t tiles = (uint32_t)a->prefix / FV_TILE_ROWS;
    if ((uint32_t)note->tile >= tiles) return first && tiles ? PREFIX_EMPTY : PREFIX_NOT_DUE;
    return note->next == FV_SAME_BLOCK && (uint32_t)next_tile < tiles ? PREFIX_NOT_DUE : PREFIX_ENDS;
}

/* Writes a quad's max_logits, and clears its ranks for the next row. */
FV_DEVICE void finish_top(const fv_attention_forward_args *a, fv_head_block block, uint32_t *ranks) {
    __syncwarp();
    if (fv_lane() % 4 < 2) {
        if (fv_present(&a->max_logits))
            write_statistic(&a->max_logits, block, fv_rank_score(ranks[fv_lane() % 2]) * FV_LN_2);
        ranks[fv_lane() % 2] = 0;
    }
    __syncwarp();
}

template <int TYPE, int D, int EXTRA>
FV_DEVICE void run_scores(const fv_attention_forward_args *a, const mass_rings *rings, forward_shared *sh,
                          int group) {
    uint32_t thread = fv_kept(threadIdx.x % FV_WARPGROUP),
             p_offset = fv_kept(fv_fragment_offset<false>(fv_warp_in_group()));
    for (uint32_t n = group, place = group;; n += STAGES) {
        /* The shuffle hides that the stage is constant: there are no registers for addresses hoisted out of
         * here. */
        uint32_t stage = fv_uniform((int)n) & 1, use = n / STAGES, tile = fv_shared_address(sh->kv[stage]);
        fv_pipe_await(&sh->stage[stage].part[0], use);
        tile_owner owner = sh->owner[stage][use % 2];
        int32_t next = sh->stage[stage].note[use % 2].next;
        owner = {fv_uniform(owner.index), fv_uniform(owner.place)};
        next = fv_uniform(next);
        if (owner.index == FV_NO_BLOCK) return;

        float s[32], sink = 0;
        /* Only with the last head block known to be over does the parity of q's barrier name this one. */
        if (!(owner.place & 1)) await_p(sh, n - 1);
        fv_pipe_await(&sh->heads, owner.place >> 1);
        fv_start_scores<TYPE, D / FV_PANEL_COLUMNS>(s, &sh->stage[stage], use, fv_shared_address(sh->q),
                                                    tile);
        fv_head_block block = block_at(a, owner.index);
        if (next != FV_SAME_BLOCK)
            sink =
                fv_load_float_or(&a->in.sink, block.first + min(finished_head(), block.count - 1), -INFINITY);
        uint64_t live = sh->stage[stage].note[use % 2].live;
        int prefix = EXTRA != STATISTICS ? PREFIX_NOT_DUE
                                         : prefix_at(a, &sh->stage[stage].note[use % 2],
                                                     sh->next_tile[stage][use % 2], !(owner.place & 1));
        fv_wgmma_wait<0>();
        fv_wgmma_pin(s);
        if (next != FV_SAME_BLOCK && thread % 4 < 2)
            ((float *)&sh->finish[stage][thread / 4])[thread % 2] = sink;
#pragma unroll
        for (int e = 0; e < 32; e++) s[e] = __fmul_rn(s[e], a->in.scale * FV_LOG2_E);
        fv_mask_columns(s, live, -INFINITY);
        float2 top = make_float2(own_top(s, 0), own_top(s, 1));
        if (EXTRA == STATISTICS) { /* Unlike shuffles, these hold nothing up. */
            atomicMax(&sh->top[thread / 4][0], fv_score_rank(top.x));
            atomicMax(&sh->top[thread / 4][1], fv_score_rank(top.y));
        }

        await_p(sh, n - 1);
        float2 max = make_float2(-FLT_MAX, -FLT_MAX), sum = make_float2(0, 0), rescale = make_float2(1, 1);
        if (owner.place & 1) max = sh->max[thread / 4], sum = sh->sum[thread];
        if (next != FV_SAME_BLOCK) fv_pipe_release(&sh->heads);
        if (__any_sync(~0u, top.x > max.x + MAX_SLACK || top.y > max.y + MAX_SLACK))
            rescale = make_float2(raise_max(&max.x, top.x), raise_max(&max.y, top.y));
        __syncwarp(); /* every lane has read the old maximum */
        if (thread % 4 == 0) sh->max[thread / 4] = max, sh->rescale[stage][thread / 4] = rescale;
        sum = make_float2(__fmul_rn(sum.x, rescale.x), __fmul_rn(sum.y, rescale.y));
        sum.x += exponentiate(s, 0, max.x), sum.y += exponentiate(s, 1, max.y);
        fv_fragment p = fv_round_fragment<TYPE>(s);
        /* Every warp has read the panel that p replaces. */
        if constexpr (D > FV_VALUE_DIM) fv_barrier_sync(SCORE_BARRIERS + (int)stage, FV_WARPGROUP);
        fv_store_fragment<false>(tile + P_OFFSET + p_offset, p);
        sh->sum[thread] = sum;
        /* Read back, as there are no registers to keep it in. */
        if (EXTRA == MASS) __syncwarp(), max = sh->max[thread / 4];
        int2 slots = make_int2(block.token, EXTRA == MASS ? sh->stage[stage].note[use % 2].tile : 0);
        if (next != FV_SAME_BLOCK) finish_rows(a, block, max, sum, &sh->finish[stage][thread / 4]);
        if (EXTRA == STATISTICS && next != FV_SAME_BLOCK) finish_top(a, block, sh->top[thread / 4]);
        if (EXTRA == MASS && next != FV_SAME_BLOCK)
            close_row(rings, owner.place >> 1, fv_kept(thread), of_finished_head(max), sh->finish[stage],
                      finished_head() < block.count);
        fv_fence_async_shared();
        fv_arrive(&sh->p_full[stage]);
        if (prefix != PREFIX_NOT_DUE) {
            float lse = prefix == PREFIX_ENDS ? sum_and_lse(max, sum).y : -INFINITY;
            write_statistic(&a->prefix_lse, block, fv_prefix_lse(a, block.token, lse));
        }
        if (EXTRA == MASS) {
            turn_ring<TYPE>(&a->mass, rings, sh->rows, n, place, fv_kept(thread), p, max, slots,
                            owner.place >> 1);
            place = place_after(rings, place, STAGES);
        }
        if (next == FV_NO_BLOCK) return;
    }
}
