/* The key warps' products. They go through a tile's rows of dkv in strips of columns. See sm90_keys.cuh. */
#pragma once

#include "ops/attention_backward/sm90_columns.cuh"

enum { STRIP_COLUMNS = 32, VALUE_STRIPS = FV_VALUE_DIM / STRIP_COLUMNS };

/* A warp's 16 keys by 64 heads. */
struct key_weights {
    fv_fragment ds, p;
};

/* What a thread works out once for a row, and whether its tile is the last. */
struct key_lane {
    uint32_t weights; /* its part of ds */
    uint32_t chunk;   /* 16 bytes for each thread before it */
    bool ends_sweep;
};

/* Of a thread's two keys in a tile. The other is 8 on. */
FV_DEVICE uint32_t first_key_of(const key_lane &lane) {
    uint32_t thread = lane.chunk / FV_CHUNK_BYTES;
    return thread / 32 * BAND_ROWS + thread / 4 % 8;
}

/* The steps of p are left out past the values. `of_values` is a constant, as `strip` need not be. */
template <int TYPE>
FV_DEVICE void start_strip(float (&d)[16], uint32_t strip, const key_weights &weights, bool of_values) {
    uint32_t column = strip / 2 * FV_PANEL_BYTES + strip % 2 * 2 * STRIP_COLUMNS;
    fv_wgmma_fence();
#pragma unroll
    for (int k = 0; k < 8; k++) {
        if (k >= 4 && !of_values) break;
        fv_wgmma_from_registers<TYPE, STRIP_COLUMNS, true>(
            d, (k < 4 ? weights.ds : weights.p).step[k % 4],
            fv_descriptor_advance(fv_key_step(k < 4 ? OPERAND(q) : OPERAND(dout), 0, k % 4), column), k > 0);
    }
    fv_wgmma_commit();
}

template <int TYPE, bool REPEATABLE>
FV_DEVICE void start_second_dq(float (&dq)[PART_PANELS * 32]) {
    constexpr int N = DQ_WIDTH<REPEATABLE>;
#pragma unroll
    for (int first = 0; first < 256; first += N) {
#pragma unroll
        for (int k = 0; k < 4; k++)
            fv_wgmma<TYPE, N, false, true>(
                *(float(*)[N / 2])(dq + first / 2), fv_descriptor_advance(fv_descriptor(OPERAND(ds)), 32 * k),
                fv_key_step(OPERAND(kv), PART_PANELS + first / FV_PANEL_COLUMNS, k), true);
    }
    fv_wgmma_commit();
}

/* Once that product has ended. */
FV_DEVICE void leave_tile(float (&dq)[PART_PANELS * 32], backward_shared *sh) {
    fv_wgmma_pin(dq);
    fv_pipe_release(&sh->part[1]);
}

/* Follows each of a tile's STRIPS equal steps, once its products have ended. */
template <int D, int STRIPS>
FV_DEVICE void end_strip(const backward_params *params, backward_shared *sh, const key_lane &lane,
                         int strip) {
    bool counts = false;
#pragma unroll
    for (int part = 1; part < HEAD_PARTS; part++)
        if ((strip + 1) * (D / STRIPS) == head_part_start(part) * FV_PANEL_COLUMNS && lane.ends_sweep)
            fv_pipe_release(&sh->heads[part - 1]);
#pragma unroll
    for (int part = 1; part <= TILE_PARTS; part++) counts |= strip + 1 == part * STRIPS / TILE_PARTS;
    if (counts && lane.chunk < FV_CHUNK_BYTES)
        count_steps(&params->pace, TILE_STEPS / TILE_PARTS, lane.chunk);
}
