/* Moves a warp's 16 x 64 share of a wgmma accumulator between registers and shared memory. */
#pragma once

#include "gpu/ptx/matrix.cuh"
#include "gpu/tile/gather.cuh"
#include "gpu/tile/number.cuh"
#include "gpu/tile/reduce.cuh"

/* 16 rows by 64 columns of 16-bit numbers: the a operands of four wgmma steps. */
struct fv_fragment {
    uint32_t step[4][4];
};

/* A thread holds rows fv_fragment_row(0) and (1). Its accumulator element e lies in row e / 2 % 2. */
FV_DEVICE int fv_fragment_row(int i) { return 16 * fv_warp_in_group() + fv_lane() / 4 + 8 * i; }

/* Puts `value` in each column whose bit in `live` is clear. */
FV_DEVICE void fv_mask_columns(float (&d)[32], uint64_t live, float value, int lane = fv_lane()) {
    if (live == ~0ull) return;
    live >>= 2 * (lane % 4);
#pragma unroll
    for (int e = 0; e < 32; e++)
        if (!(live >> (e / 4 * 8 + e % 2) & 1)) d[e] = value;
}

template <int TYPE>
FV_DEVICE fv_fragment fv_round_fragment(const float *d) {
    fv_fragment f;
#pragma unroll
    for (int e = 0; e < 16; e++) f.step[e / 4][e % 4] = fv_pack<TYPE>(d[2 * e], d[2 * e + 1]);
    return f;
}

/* A fragment is rows 16 * band and on of a panel or, transposed, those columns. This is where in the panel a
 * thread's part starts. Panels that wgmma does not read may have their rows PITCH bytes apart. */
template <bool TRANSPOSE, int PITCH = FV_PANEL_ROW_BYTES>
FV_DEVICE uint32_t fv_fragment_offset(int band) {
    int row = fv_lane() % 8, half = fv_lane() / 8 % 2, side = fv_lane() / 16;
    if constexpr (TRANSPOSE)
        return 8 * side * PITCH + fv_swizzle<PITCH>(row, 2 * band + half);
    else
        return (16 * band + 8 * half) * PITCH + fv_swizzle<PITCH>(row, side);
}

template <bool TRANSPOSE, int PITCH>
FV_DEVICE uint32_t fv_fragment_step(uint32_t start, int step) {
    return TRANSPOSE ? start + 16 * step * PITCH : start ^ 2 * step * FV_CHUNK_BYTES;
}

template <bool TRANSPOSE, int PITCH = FV_PANEL_ROW_BYTES>
FV_DEVICE void fv_store_fragment(uint32_t start, const fv_fragment &f) {
#pragma unroll
    for (int k = 0; k < 4; k++)
        fv_store_matrices<TRANSPOSE>(fv_fragment_step<TRANSPOSE, PITCH>(start, k), f.step[k]);
}

template <bool TRANSPOSE, int PITCH = FV_PANEL_ROW_BYTES>
FV_DEVICE fv_fragment fv_load_fragment(uint32_t start) {
    fv_fragment f;
#pragma unroll
    for (int k = 0; k < 4; k++)
        fv_load_matrices<TRANSPOSE>(f.step[k], fv_fragment_step<TRANSPOSE, PITCH>(start, k));
    return f;
}
