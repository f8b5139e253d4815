/* The warpgroup that makes each tile's p and ds. See sm90.cu. */
#pragma once

#include "gpu/ptx/math.cuh"
#include "ops/attention_backward/sm90_mass.cuh"
#include "ops/attention_backward/sm90_mend.cuh"
#include "ops/attention_backward/sm90_row_end.cuh"
#include "ops/attention_backward/sm90_row_start.cuh"

struct score_sums {
    float dq[PART_PANELS * 32];
    last_columns last;
    head_sums heads;
};

/* Starts  d += f * (the tile's columns from `panel` on). */
template <int TYPE, int N>
FV_DEVICE void start_dq(float (&d)[N / 2], const fv_fragment &f, uint32_t tile, int panel) {
#pragma unroll
    for (int k = 0; k < 4; k++)
        fv_wgmma_from_registers<TYPE, N, true>(d, f.step[k], fv_key_step(tile, panel, k), true);
}

/* Adds p * k past the values to the mean, with d as room. Rounding to nearest would lose a long row's later
 * tiles, so the bits that are cut off afterwards start from a fraction that moves with the tile's place in
 * the row. */
template <int TYPE>
FV_DEVICE void add_to_mean(uint32_t (&mean)[16], float (&d)[32], const fv_fragment &weights, uint32_t tile,
                           const tile_order *order) {
    uint32_t dither = (order->nth + 1) * 0x9e3779b9;
#pragma unroll
    for (int e = 0; e < 32; e++)
        d[e] = __uint_as_float(__byte_perm(mean[e / 2], dither, e % 2 ? 0x3276 : 0x1076));
    fv_wgmma_fence();
    start_dq<TYPE, 64>(d, weights, tile, FV_VALUE_PANELS);
    fv_wgmma_commit();
    fv_wgmma_wait<0>();
    fv_wgmma_pin(d);
#pragma unroll
    for (int e = 0; e < 16; e++)
        mean[e] = __byte_perm(__float_as_uint(d[2 * e]), __float_as_uint(d[2 * e + 1]), 0x7632);
}

/* Returns the order's `next`. `place` is where a thread's part of ds goes. */
template <int TYPE, int D, bool REPEATABLE>
FV_DEVICE int32_t score_tile(const backward_params *p, backward_shared *sh, int32_t index, uint32_t use,
                             tile_order *order, uint32_t place, uint32_t thread, float boost, bool mending,
                             score_sums *sums) {
    constexpr bool HAS_LAST = D > FV_VALUE_DIM;
    uint32_t tile = OPERAND(kv), p_place = place + P_OFFSET;
    const head_terms *terms = sh->terms + thread / 4 + thread / 32 * 8;
    float d[32];
    fv_pipe_await(&sh->part[0], use);
    fv_start_product<TYPE, 0, PART_PANELS>(d, OPERAND(q), tile);
    fv_pipe_await(&sh->part[1], use);
    fv_start_product<TYPE, PART_PANELS, D / FV_PANEL_COLUMNS>(d, OPERAND(q), tile);
    uint64_t live = order->live_in[thread / 32];
    const float offset[2] = {terms[0].offset, terms[8].offset};
    fv_wgmma_wait<0>();
    fv_wgmma_pin(d);
#pragma unroll
    for (int e = 0; e < 32; e++)
        d[e] = __saturatef(fv_exp2(fmaf(d[e], p->a.in.scale * FV_LOG2_E, -offset[e / 2 % 2]))) * boost;
    fv_mask_columns(d, live, 0, (int)(thread % 32));
    fv_fragment weights = fv_round_fragment<TYPE>(d), f;
    if constexpr (HAS_LAST) add_to_mean<TYPE>(sums->last.mean, d, weights, tile, order);

    fv_start_product<TYPE, 0, FV_VALUE_PANELS>(d, OPERAND(dout), tile);
    const float delta[2] = {terms[0].delta, terms[8].delta};
    if constexpr (!HAS_LAST) fv_store_fragment<false>(p_place, weights);
    fv_wgmma_wait<0>();
    fv_wgmma_pin(d);
    float gain = mending ? 0 : p->a.in.scale;
#pragma unroll
    for (int e = 0; e < 32; e++) d[e] = fmaf(d[e], gain, -delta[e / 2 % 2]);
    fv_mask_columns(d, live, 0, (int)(thread % 32));
#pragma unroll
    for (int e = 0; e < 16; e++) {
        float2 weight = fv_unpack<TYPE>(weights.step[e / 4][e % 4]);
        f.step[e / 4][e % 4] = fv_pack<TYPE>(weight.x * d[2 * e], weight.y * d[2 * e + 1]);
        float *squares = &sums->heads.p_squares[e % 2];
        *squares = fmaf(weight.y, weight.y, fmaf(weight.x, weight.x, *squares));
    }
    /* The next tile's loads wait for the key warps, who wait for this. So all else comes after it. */
    fv_store_fragment<false>(place, f);
    if constexpr (HAS_LAST) {
        fv_wgmma_fence();
        start_dq<TYPE, 64>(sums->last.dq, f, tile, FV_VALUE_PANELS);
        fv_wgmma_commit();
        fv_wgmma_wait<0>();
        fv_barrier_sync(AMONG_SCORES, FV_WARPGROUP);
        fv_store_fragment<false>(p_place, weights);
    }
    if (mending) {
        __syncwarp();
        fv_store_fragment<false>(p_place, {});
    }
    int32_t next = order->next, first_place = order->first_place;
    fv_fence_async_shared();
    fv_arrive(&order->ready);

    fv_wgmma_fence();
    constexpr int N = DQ_WIDTH<REPEATABLE>;
#pragma unroll
    for (int first = 0; first < 256; first += N)
        start_dq<TYPE, N>(*(float(*)[N / 2])(sums->dq + first / 2), f, tile, first / FV_PANEL_COLUMNS);
    fv_wgmma_commit();
#pragma unroll
    for (int e = 0; e < 16; e++) {
        float2 ds = fv_unpack<TYPE>(f.step[e / 4][e % 4]);
        sums->heads.ds[e % 2] += ds.x + ds.y;
        sums->heads.ds_magnitude[e % 2] += fabsf(ds.x) + fabsf(ds.y);
    }
    fv_wgmma_wait<0>();
    fv_wgmma_pin(sums->dq);
    if constexpr (HAS_LAST) fv_wgmma_pin(sums->last.dq);
    fv_pipe_release(&sh->part[0]);
    if (TYPE == FV_BFLOAT16 && p->mass)
        add_mass(p, sh, index, first_place);
    else
        fv_pipe_release(&sh->part[1]);
    return fv_uniform(next);
}

template <int TYPE, int D, bool NARROW, bool REPEATABLE>
FV_DEVICE void run_scores(const backward_params *p, backward_shared *sh) {
    float boost = fv_boost(TYPE, &p->sums);
    uint32_t tiles = 0, sweeps = 0;
    for (int32_t index = (int32_t)blockIdx.x, blocks = 0; index != FV_NO_BLOCK; blocks++) {
        find_terms<TYPE>(p, sh, band_at(p, index, fv_warp_in_group()), blocks, tiles + sweeps);

        score_sums sums = {};
        int32_t next;
        for (bool mending = false;; mending = true) {
            uint32_t place =
                fv_kept(fv_shared_address(sh->ds) + fv_fragment_offset<false>(fv_warp_in_group()));
            uint32_t thread = fv_kept(threadIdx.x % FV_WARPGROUP);
            do
                next = score_tile<TYPE, D, REPEATABLE>(p, sh, index, tiles + sweeps, &sh->order[tiles % 2],
                                                       place, thread, boost, mending, &sums),
                tiles++;
            while (next == FV_SAME_BLOCK);
            end_sweep<TYPE, D>(sh, &sums.heads, boost, sweeps, mending);
            if (!must_mend(p, sh, sweeps++, mending)) break;
            pass_over_out<0>(sh, tiles + sweeps - 1);
            start_mending(sh, &sums.heads, boost);
#pragma unroll
            for (uint32_t &pair : sums.last.mean) pair = 0;
        }

        finish_dq<TYPE, D, NARROW, 0>(p, sh, band_at(p, index, fv_warp_in_group()), tiles + sweeps - 1,
                                      sums.dq, &sums.last);
        index = next;
    }
}
