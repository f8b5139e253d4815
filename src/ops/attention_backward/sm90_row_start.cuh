/* What is worked out for each head while a row's first tile is on its way. See sm90.cu. */
#pragma once

#include "gpu/ptx/mma.cuh"
#include "ops/attention_backward/sm90_columns.cuh"
#include "rules/softmax.h"

/* A dot product of each quad's numbers, on the diagonals of two products. */
struct quad_dot {
    float d[2][4];
};

template <int TYPE>
FV_DEVICE void add_to_dot(quad_dot *dot, uint4 x, uint4 y) {
    fv_mma<TYPE>(dot->d[0], {x.x, x.y, x.z, x.w}, y.x, y.z);
    fv_mma<TYPE>(dot->d[1], {x.x, x.y, x.z, x.w}, y.y, y.w);
}

FV_DEVICE float dot_of(const quad_dot &dot) {
    int quad = fv_lane() / 4;
    return __shfl_sync(~0u, quad % 2 ? dot.d[0][1] + dot.d[1][3] : dot.d[0][0] + dot.d[1][2], quad / 2, 4);
}

/* A thread's c-th vector of the n-th of its two rows. */
FV_DEVICE uint4 own_vector(const char *panels, int n, int c) {
    return *(const uint4 *)(panels + c / 2 * FV_PANEL_BYTES +
                            fv_swizzle(fv_fragment_row(n), c % 2 * 4 + fv_lane() % 4));
}

/* Finds delta = dout . out and the other terms, and adds to d_sink. A quad has its two rows of
 * a fragment, and its first two lanes finish one each. */
template <int TYPE>
FV_DEVICE void find_terms(const backward_params *p, backward_shared *sh, fv_head_block band, int32_t blocks,
                          uint32_t use) {
    constexpr int VECTORS = 2 * FV_VALUE_PANELS;
    const fv_attention_backward_args *a = &p->a;
    int i = fv_lane() % 2, head = fv_fragment_row(i),
        present = band.first + present_row(band, head % BAND_ROWS);
    float lse =
        __ldg((const float *)a->lse.data + band.token * a->lse.stride[0] + present * a->lse.stride[1]);
    float sink = fv_load_float_or(&a->in.sink, present, -INFINITY);
    uint4 out[2][VECTORS];
#pragma unroll
    for (int half = 0; half < PARTS; half++) {
        fv_pipe_await(&sh->part[0], use + half);
#pragma unroll
        for (int e = 0; e < VECTORS; e++)
            out[e % 2][half * VECTORS / 2 + e / 2] = own_vector(sh->kv, e % 2, e / 2);
        release_for_bulk_copy(&sh->part[0]);
    }
    /* A head that the block lacks counts as an empty row. */
    lse = head % BAND_ROWS < band.count ? fv_inner_lse(lse) : -INFINITY;
    fv_shares shares = fv_softmax_shares(lse, sink);
    float offset = shares.keys > 0 ? lse * FV_LOG2_E - log2f(shares.keys) : INFINITY;

    quad_dot dots[2] = {};
#pragma unroll
    for (int e = 0; e < 2 * VECTORS; e++) {
        int n = e % 2, c = e / 2;
#pragma unroll
        for (int part = 0; part < HEAD_PARTS; part++)
            if (e == 4 * head_part_start(part)) fv_pipe_await(&sh->heads[part], blocks);
        add_to_dot<TYPE>(&dots[n], out[n][c], own_vector(sh->dout, n, c));
    }
    const float deltas[2] = {dot_of(dots[0]), dot_of(dots[1])};
    /* An empty row's dout may hold anything. */
    float delta = lse == -INFINITY ? 0 : i ? deltas[1] : deltas[0];
    if (fv_lane() % 4 < 2) {
        sh->terms[head] = {offset, delta * a->in.scale};
        sh->shares[head] = make_float2(shares.keys, shares.sink);
    }

    __syncwarp();
    if (fv_lane() % 4 < 2 && shares.sink > 0) fv_add_d_sink(&p->sums, present, -delta * shares.sink);
}
