/* Adds a tile's rows to float32 sums. See sm90_keys.cuh.
 *
 * A quad holds a strip's line of one key, but adds only half as much at once. So it trades halves with the
 * next quad, and the two share their two keys in each half of the warp's rows. */
#pragma once

#include "ops/attention_backward/sm90_strips.cuh"

/* Where that puts each pair of columns; see fv_finish_key_sums. */
#define FLOAT_ORDER 0xfdb9eca875316420ull

FV_DEVICE void add_float_strip(float *const (&rows)[4], int column, const float (&d)[16], bool odd,
                               bool live) {
    float lines[4][4];
#pragma unroll
    for (int e = 0; e < 8; e++) {
        int i = e / 4, at = e % 4 / 2 * 4 + 2 * i + e % 2;
        float traded = __shfl_xor_sync(~0u, odd ? d[at] : d[at + 8], 4);
        lines[2 * i][e % 4] = odd ? traded : d[at], lines[2 * i + 1][e % 4] = odd ? d[at + 8] : traded;
    }
#pragma unroll
    for (int n = 0; n < 4; n++)
        fv_add4(rows[n] + column, lines[n][0], lines[n][1], lines[n][2], lines[n][3], live);
    /* Or the compiler moves the adds behind the next product. */
    __syncwarp();
}

template <int TYPE, int D, bool NARROW>
FV_DEVICE void add_float_tile(const backward_params *params, backward_shared *sh, tile_order *order,
                              const key_lane &lane, const key_weights &weights,
                              float (&dq)[PART_PANELS * 32]) {
    constexpr int STRIPS = D / STRIP_COLUMNS;
    float *rows[4], *sums = params->sums.keys.rows + lane.chunk / FV_CHUNK_BYTES % 8 * 4;
#pragma unroll
    for (int n = 0; n < 4; n++)
        rows[n] =
            row_of_sums<D, NARROW>(params, sums, order->keys[(first_key_of(lane) & ~1) + n / 2 * 8 + n % 2]);
    fv_pipe_release(&order->pipe);

    /* dq's product goes behind the first two strips, so that there are adds to make meanwhile. */
    float d[2][16];
    start_strip<TYPE>(d[0], 0, weights, true);
#pragma unroll
    for (int strip = 0; strip < STRIPS; strip++) {
        if (strip + 1 < STRIPS)
            start_strip<TYPE>(d[(strip + 1) % 2], strip + 1, weights, strip + 1 < VALUE_STRIPS);
        if (strip == 0) start_second_dq<TYPE, false>(dq);
        if (strip < 2)
            fv_wgmma_wait<2>();
        else if (strip + 1 < STRIPS)
            fv_wgmma_wait<1>();
        else
            fv_wgmma_wait<0>();
        if (strip == 2) leave_tile(dq, sh);
        fv_wgmma_pin(d[strip % 2]);
        bool odd = lane.chunk / FV_CHUNK_BYTES & 4;
        int column = strip % 2 * STRIP_COLUMNS;
        if (panel_has<NARROW>(params, strip / 2, column))
            add_float_strip(rows, panel_start<NARROW>(params, strip / 2) + column, d[strip % 2], odd,
                            panel_has<NARROW>(params, strip / 2, column + odd * STRIP_COLUMNS / 2));
        end_strip<D, STRIPS>(params, sh, lane, strip);
    }
}
