/* The correction for delta's error, which the score warps measure over a row's tiles. See sm90.cu. */
#pragma once

#include "ops/attention_backward/sm90_state.cuh"

/* The share of a gradient that delta's error may have. The roundings add about 2.5e-3, at right angles. */
#define ALLOWED_ERROR 4e-3f
/* The same of the sum of |ds|. Where one key has most of the weight, its ds is only about half of that. */
#define ALLOWED_OF_DS 2.4e-3f

/* What a thread sums over its part of two heads' tiles, beside dq. */
struct head_sums {
    float ds[2], ds_magnitude[2], p_squares[2];
};

/* Of a head's row, for the two lanes of a quad that have it. In a NARROW kernel q's last columns may count
 * twice, which only makes a second sweep likelier. */
template <int TYPE>
FV_DEVICE float squared_norm(const char *matrix, int panels, int head) {
    /* Lanes that read together start in different banks. */
    int first = fv_lane() / 2 % 2 + (fv_lane() & 4) + fv_lane() % 2 * 2;
    float sum = 0;
#pragma unroll 1
    for (int panel = 0; panel < panels; panel++) {
#pragma unroll
        for (int chunk = 0; chunk < 8; chunk += 2) {
            uint4 x = *(const uint4 *)(matrix + panel * FV_PANEL_BYTES + head * FV_PANEL_ROW_BYTES +
                                       (chunk ^ first) * FV_CHUNK_BYTES);
            sum += fv_dot_vectors<TYPE>(x, x);
        }
    }
    return sum + __shfl_xor_sync(~0u, sum, 2);
}

FV_DEVICE bool any_in_group(backward_shared *sh, bool own) {
    bool in_warp = __any_sync(~0u, own);
    if (fv_lane() == 0) sh->votes[fv_warp_in_group()] = in_warp;
    fv_barrier_sync(AMONG_SCORES, FV_WARPGROUP);
    return __any_sync(~0u, sh->votes[fv_lane() % BANDS]);
}

/* Stores each head's residual, and after the first sweep what must_mend decides by.
 *
 * The residual is delta's error, and it puts residual * p * q into dkv, beside ds * q + p * dout. The excess
 * is that error squared, less what is allowed. */
template <int TYPE, int D>
FV_DEVICE void end_sweep(backward_shared *sh, head_sums *sums, float boost, uint32_t sweep, bool mending) {
    int i = fv_lane() % 2, head = fv_fragment_row(i);
    float totals[3];
#pragma unroll
    for (int n = 0; n < 3; n++) {
        const float *own = n == 0 ? sums->ds : n == 1 ? sums->ds_magnitude : sums->p_squares;
        const float both[2] = {fv_quad_sum(own[0]), fv_quad_sum(own[1])};
        totals[n] = i ? both[1] : both[0];
    }
    float2 shares = sh->shares[head];
    /* While mending, the terms hold the first residual in delta's place. */
    float residual = totals[0] - sh->terms[head].delta * boost * shares.y;
    __syncwarp();
    if (fv_lane() % 4 < 2) sh->residual[head] = residual;
    if (!mending) {
        double weight = totals[2], ds = shares.x > 0 ? __fdividef(ALLOWED_OF_DS * totals[1], shares.x) : 0;
        double beyond_ds = (double)residual * residual - ds * ds, allowed = ALLOWED_ERROR * boost, excess = 0;
        /* Most often every head's error is within what ds allows, and the norms can change nothing. */
        if (any_in_group(sh, beyond_ds > 0))
            excess = weight * (beyond_ds * squared_norm<TYPE>(sh->q, D / FV_PANEL_COLUMNS, head) -
                               allowed * allowed * squared_norm<TYPE>(sh->dout, FV_VALUE_PANELS, head));
        /* A repeated key weighs more than its slots' p squared tell. So each head must then pass alone. */
        if (sh->repeats) excess = fmax(excess, 0.0);
        excess += __shfl_xor_sync(~0u, excess, 1);
#pragma unroll
        for (int step = 4; step < 32; step *= 2) excess += __shfl_xor_sync(~0u, excess, step);
        if (fv_lane() == 0) sh->excess[fv_warp_in_group()] = excess;
    }
    fv_arrive(&sh->swept[sweep % 2]);
}

/* Sets the second sweep up to add  ds = -residual * p.  The sum of ds starts again, from the residual. */
FV_DEVICE void start_mending(backward_shared *sh, head_sums *sums, float boost) {
#pragma unroll
    for (int i = 0; i < 2; i++) sums->ds[i] = fv_lane() % 4 ? 0 : sh->residual[fv_fragment_row(i)];
    int head = fv_fragment_row(fv_lane() % 2);
    if (fv_lane() % 4 < 2) sh->terms[head].delta = __fdividef(sh->residual[head], boost);
    __syncwarp();
}
