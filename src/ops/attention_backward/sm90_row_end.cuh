/* Finishes a row's dq:  (sum - residual * the keys' mean) / boost.  See fv_ds_residual, and sm90.cu.
 *
 * The mean is the row's out, which comes as one more tile. dq takes its place there, to be read back in whole
 * lines. A warp keeps to its own 16 rows. */
#pragma once

#include "ops/attention_backward/sm90_columns.cuh"

/* The columns past the values, which out lacks. */
struct last_columns {
    float dq[32];
    uint32_t mean[16]; /* the sum of p * k, in pairs of bfloat16 */
};

/* Element e of `mean` goes with d[2 * e] and the next. */
template <int TYPE>
FV_DEVICE void stage_dq(uint32_t place, float *d, const float2 (&mean)[16], const float (&residual)[2],
                        float unboost) {
#pragma unroll
    for (int e = 0; e < 16; e++) {
        d[2 * e] = fmaf(-residual[e % 2], mean[e].x, d[2 * e]) * unboost;
        d[2 * e + 1] = fmaf(-residual[e % 2], mean[e].y, d[2 * e + 1]) * unboost;
    }
    fv_store_fragment<false>(place, fv_round_fragment<TYPE>(d));
}

/* For a row that is swept again. */
template <int PART>
FV_DEVICE void pass_over_out(backward_shared *sh, uint32_t use) {
    for (int part = PART; part < PARTS; part++) fv_pipe_await(&sh->part[part], use);
    for (int part = PART; part < PARTS; part++) fv_pipe_release(&sh->part[part]);
}

/* `dq` has the columns of one part of the tile that `use` names. With part 0 go those past the values, in
 * `last`. */
template <int TYPE, int D, bool NARROW, int PART>
FV_DEVICE void finish_dq(const backward_params *p, backward_shared *sh, fv_head_block band, uint32_t use,
                         float *dq, last_columns *last) {
    constexpr int PANELS = PART_PANELS + (PART == 0 && D > FV_VALUE_DIM);
    auto panel = [](int n) { return n < PART_PANELS ? PART * PART_PANELS + n : FV_VALUE_PANELS; };
    float unboost = TYPE == FV_FLOAT16 ? *p->sums.unboost : 1.0f;
    const float residual[2] = {sh->residual[fv_fragment_row(0)], sh->residual[fv_fragment_row(1)]};
    uint32_t place = fv_shared_address(sh->kv) + fv_fragment_offset<false>(fv_warp_in_group());
    float2 mean[16];
    for (int part = PART; part < PARTS; part++) fv_pipe_await(&sh->part[part], use);
    if constexpr (PANELS > PART_PANELS) {
#pragma unroll
        for (int e = 0; e < 16; e++) {
            float2 sum = fv_unpack<FV_BFLOAT16>(last->mean[e]);
            mean[e] = make_float2(sum.x * unboost, sum.y * unboost);
        }
        stage_dq<TYPE>(place + FV_VALUE_PANELS * FV_PANEL_BYTES, last->dq, mean, residual, unboost);
    }
    fv_fragment out[PART_PANELS];
#pragma unroll
    for (int n = 0; n < PART_PANELS; n++) out[n] = fv_load_fragment<false>(place + panel(n) * FV_PANEL_BYTES);
#pragma unroll
    for (int n = 0; n < PART_PANELS; n++) {
#pragma unroll
        for (int e = 0; e < 16; e++) mean[e] = fv_unpack<TYPE>(out[n].step[e / 4][e % 4]);
        stage_dq<TYPE>(place + panel(n) * FV_PANEL_BYTES, dq + 32 * n, mean, residual, unboost);
    }
    __syncwarp();

    int first = fv_lane() / 8, chunk = fv_lane() % 8;
    uint4 lines[4][PANELS];
#pragma unroll
    for (int e = 0; e < 4 * PANELS; e++)
        lines[e / PANELS][e % PANELS] =
            *(const uint4 *)(sh->kv + panel(e % PANELS) * FV_PANEL_BYTES +
                             fv_swizzle(BAND_ROWS * fv_warp_in_group() + first + e / PANELS * 4, chunk));
    if (PART == 0) release_for_bulk_copy(&sh->part[0]);
    fv_pipe_release(&sh->part[1]);
    int pitch = row_columns<D, NARROW>(p) / 8;
    uint4 *to = (uint4 *)fv_head_rows(&p->a.dq, band) + first * pitch + chunk;
#pragma unroll
    for (int e = 0; e < 4 * PANELS; e++)
        if (first + e / PANELS * 4 < band.count && panel_has<NARROW>(p, panel(e % PANELS), chunk * 8))
            __stcs(&to[e / PANELS * 4 * pitch + panel_start<NARROW>(p, panel(e % PANELS)) / 8],
                   lines[e / PANELS][e % PANELS]);
}
