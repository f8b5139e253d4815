/* Writes a packed right operand to the workspace as bfloat16, a warp for each band of 16 rows. */
#pragma once

#include "ops/grouped_gemm/gpu_packed.cuh"

enum { FV_BAND_ROWS = 16, FV_BAND_BYTES = FV_BAND_ROWS * FV_PANEL_ROW_BYTES };

FV_DEVICE char *fv_expanded_at(const fv_product &p, int stage, int row) {
    return p.expanded + stage * p.right_layout.advance + (int64_t)(row - p.first) * FV_PANEL_ROW_BYTES;
}

/* Writes a stage of the band's first `rows`. It passes through the warp's own FV_BAND_BYTES of shared memory,
 * so that every store fills whole cache lines. */
template <bool HOPPER, int BITS>
FV_DEVICE void fv_expand_band(const fv_decoder &decoder, const fv_codes<BITS> &codes, int rows, char *staging,
                              char *to) {
    const int lane = fv_lane();
#pragma unroll
    for (int step = 0; step < 4; step++) {
        uint32_t a[4];
        fv_decode_step(decoder, codes, step, a);
        if constexpr (HOPPER) {
            fv_store_matrices<false>(fv_shared_address(staging) + fv_swizzle(lane % 16, 2 * step + lane / 16),
                                     a);
        } else {
#pragma unroll
            for (int r = 0; r < 4; r++)
                *(uint32_t *)(staging + fv_swizzle(lane / 4 + r % 2 * 8, 2 * step + r / 2) + lane % 4 * 4) =
                    a[r];
        }
    }
    __syncwarp();
    uint4 chunks[4];
#pragma unroll
    for (int i = 0; i < 4; i++)
        chunks[i] = *(const uint4 *)(staging + fv_swizzle(lane / 8 + 4 * i, lane % 8));
#pragma unroll
    for (int i = 0; i < 4; i++)
        if (lane / 8 + 4 * i < rows) ((uint4 *)to)[32 * i + lane] = chunks[i];
    __syncwarp();
}
