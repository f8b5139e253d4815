/* A group is the 64 rows of q that a warpgroup takes: one token's heads or, with 32 heads or fewer, those of
 * two neighbouring tokens, one in each half. */
#pragma once

#include "foveal/loss.h"
#include "gpu/tile/panel_product.cuh"
#include "gpu/tile/slot_reads.cuh"

enum { PANELS = FV_INDEX_DIM / FV_PANEL_COLUMNS, HALF_ROWS = FV_TILE_ROWS / 2 };

/* Sets of halves. */
enum { FIRST_HALF = 1, SECOND_HALF = 2, BOTH_HALVES = 3 };

struct row_groups {
    fv_slot_scores_backward_args a;
    bool two_tokens;
    int32_t first; /* of a launch */
};

static inline row_groups groups_of(const fv_slot_scores_backward_args *a) {
    return {*a, a->in.q.shape[1] <= HALF_ROWS, 0};
}

static inline int64_t count_groups(const row_groups *g) {
    return fv_ceil_div(g->a.in.q.shape[0], g->two_tokens ? 2 : 1);
}

struct row_group {
    const fv_slot_scores_backward_args *a;
    bool two_tokens;
    int32_t index;
};

/* For a launch that has a block for each group. */
FV_DEVICE row_group own_group(const row_groups *g) {
    return {&g->a, g->two_tokens, g->first + (int32_t)blockIdx.x};
}

FV_DEVICE int token_of(row_group g, int half) { return g.two_tokens ? 2 * g.index + half : g.index; }

/* The head in a row, or -1 where there is none. */
FV_DEVICE int head_of(row_group g, int row) {
    int head = g.two_tokens ? row % HALF_ROWS : row;
    return head < g.a->in.q.shape[1] && token_of(g, row / HALF_ROWS) < g.a->in.q.shape[0] ? head : -1;
}

FV_DEVICE int own_half() { return fv_warp_in_group() / 2; }

FV_DEVICE float factor_of(row_group g, int half) {
    int token = token_of(g, half);
    return token < g.a->in.q.shape[0] ? fv_row_factor(&g.a->factors, token) * g.a->in.scale : 0.0f;
}

FV_DEVICE int length_of(row_group g, int half) {
    const fv_slot_inputs *in = &g.a->in;
    return factor_of(g, half) == 0 ? 0 : fv_row_length(&in->lengths, token_of(g, half), in->indices.shape[1]);
}

/* The weight of a thread's i-th row, times its token's factor. */
FV_DEVICE float weight_of(row_group g, int i) {
    const fv_tensor *t = &g.a->in.weights;
    int head = head_of(g, fv_fragment_row(i));
    if (head < 0) return 0.0f;
    return factor_of(g, own_half()) *
           fv_load_float(t, token_of(g, own_half()) * t->stride[0] + head * t->stride[1]);
}

/* Starts to copy q into two panels. Halves that are not in the set become zeros. */
FV_DEVICE void load_queries(row_group g, char *panels, unsigned halves) {
    const fv_tensor *q = &g.a->in.q;
    fv_row_sources rows;
#pragma unroll
    for (int i = 0; i < FV_GATHER_ROWS; i++) {
        int head = halves >> i / 2 & 1 ? head_of(g, fv_gather_row(i)) : -1;
        fv_set_source(&rows, i, fv_head_rows(q, {head < 0 ? 0 : token_of(g, i / 2), 0, 0}), fv_head_bytes(q),
                      head);
    }
    fv_gather<0, PANELS, true>(fv_shared_address(panels), rows);
}

/* Magnitudes are ordered like their bits, with NaN last. */
FV_DEVICE uint32_t magnitude(float x) { return __float_as_uint(x) & 0x7fffffff; }

FV_DEVICE void offer_peak(uint32_t (&peaks)[4], uint32_t own) {
    own = __reduce_max_sync(~0u, own);
    if (fv_lane() == 0) peaks[fv_warp_in_group()] = own;
}

FV_DEVICE uint32_t peak_of(const uint32_t (&peaks)[4]) {
    return max(max(peaks[0], peaks[1]), max(peaks[2], peaks[3]));
}

/* The power of two that gives a magnitude the exponent `top`, within limits. */
FV_DEVICE int shift_for(uint32_t peak, int top) { return min(max(top + 127 - (int)(peak >> 23), -100), 100); }

FV_DEVICE float power_of_two(int exponent) { return __uint_as_float((uint32_t)(127 + exponent) << 23); }

/* The entry of a tile that is its row `row` of keys. In this order a lane's columns of a product are a run of
 * four entries out of every 16: element e of an accumulator is of run e / 8, at this place in it. */
FV_DEVICE int entry_of(int row) { return row / 16 * 16 + row % 8 / 2 * 4 + row % 16 / 8 * 2 + row % 2; }
FV_DEVICE int place_in_run(int e) { return e % 8 / 4 * 2 + e % 2; }

template <typename Value>
struct alignas(16) run_of {
    Value at[4];
};

template <typename Value>
FV_DEVICE run_of<Value> load_run(const Value *tile, int run) {
    return ((const run_of<Value> *)tile)[4 * run + fv_lane() % 4];
}

/* Turns a tile's dots into its gradients where they are positive, and zeros elsewhere. Returns which were
 * positive: a byte for each place in a run, with two bits for each run, one for each of the thread's rows. */
FV_DEVICE uint32_t differentiate(float (&dots)[32], const float *gradients, float (&d_weights)[2]) {
    uint32_t positive = 0;
#pragma unroll
    for (int run = 0; run < 4; run++) {
        run_of<float> four = load_run(gradients, run);
#pragma unroll
        for (int e = 8 * run; e < 8 * run + 8; e++) {
            float dot = dots[e];
            if (dot > 0) positive |= 1u << (8 * place_in_run(e) + 2 * run + e / 2 % 2);
            dots[e] = dot > 0 ? four.at[place_in_run(e)] : 0.0f;
            d_weights[e / 2 % 2] = fmaf(dots[e], dot, d_weights[e / 2 % 2]);
        }
    }
    return positive;
}

/* A barrier. A key that is not finite always shows in d_weights. */
FV_DEVICE bool any_not_finite(const float (&d_weights)[2], bool counts = true) {
    return __syncthreads_or(counts && magnitude(d_weights[0] + d_weights[1]) >= magnitude(INFINITY));
}

/* Starts  dq += u * keys  on Hopper. */
template <int TYPE>
FV_DEVICE void start_dq(float (&dq)[PANELS][32], const fv_fragment &u, uint32_t keys) {
#pragma unroll
    for (int k = 0; k < 4; k++)
        fv_wgmma_from_registers<TYPE, FV_INDEX_DIM, true>(
            (float(&)[PANELS * 32]) dq, u.step[k],
            fv_descriptor_advance(fv_descriptor(keys, FV_PANEL_BYTES), 16 * k * FV_PANEL_ROW_BYTES), true);
}

/* Writes the rows of a set of halves. dq passes through two panels, which no warp may still be using.
 * `d_weights` are a thread's shares of its rows'. */
template <int TYPE, bool HOPPER>
FV_DEVICE void write_rows(row_group g, char (*panels)[FV_PANEL_BYTES], const float (&dq)[PANELS][32],
                          const float (&d_weights)[2], unsigned halves) {
    const fv_slot_scores_backward_args *a = g.a;
    int64_t heads = a->in.q.shape[1];
#pragma unroll
    for (int i = 0; i < PANELS; i++) fv_store_band<HOPPER>(panels[i], fv_round_fragment<TYPE>(dq[i]));
    __syncthreads();
#pragma unroll
    for (int i = 0; i < FV_GATHER_ROWS; i++) {
        int head = halves >> i / 2 & 1 ? head_of(g, fv_gather_row(i)) : -1;
        if (head < 0) continue;
        uint4 *row = (uint4 *)((uint16_t *)a->dq.data + (token_of(g, i / 2) * heads + head) * FV_INDEX_DIM);
#pragma unroll
        for (int panel = 0; panel < PANELS; panel++)
            row[8 * panel + fv_gather_chunk()] =
                *(const uint4 *)&panels[panel][fv_swizzle(fv_gather_row(i), fv_gather_chunk())];
    }
#pragma unroll
    for (int i = 0; i < 2; i++) {
        float sum = fv_quad_sum(d_weights[i]);
        int head = halves >> own_half() & 1 ? head_of(g, fv_fragment_row(i)) : -1;
        if (head >= 0 && fv_lane() % 4 == 0)
            fv_store_float(&a->d_weights, token_of(g, own_half()) * heads + head, sum);
    }
}

/* A thread's slots of a token: every FV_WARPGROUP-th, or every `step`-th. One with no gradient is dead. */
template <int COUNT>
struct slots_of {
    int32_t keys[COUNT];
    float gradients[COUNT];
};

template <int COUNT>
FV_DEVICE slots_of<COUNT> read_slots(const fv_slot_scores_backward_args *a, int token, int first, int length,
                                     int step = FV_WARPGROUP) {
    slots_of<COUNT> own;
    first += (int)threadIdx.x % step;
    fv_read_slot_floats(own.gradients, &a->d_scores, token, first, step, length, 0.0f);
    fv_read_slot_keys(own.keys, &a->in.indices, token, first, step, length, a->in.k.shape[0]);
#pragma unroll
    for (int i = 0; i < COUNT; i++)
        if (own.gradients[i] == 0) own.keys[i] = FV_DEAD;
    return own;
}
