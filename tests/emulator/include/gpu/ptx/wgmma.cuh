/* The emulation of src/gpu/ptx/wgmma.cuh. */
#pragma once

#include "gpu/ptx/launch.cuh"

FV_DEVICE void fv_wgmma_fence(FV_SITE) { emu::wgmma_fence(site); }
FV_DEVICE void fv_wgmma_commit(FV_SITE) { emu::wgmma_commit(site); }
template <int PENDING>
FV_DEVICE void fv_wgmma_wait(FV_SITE) {
    emu::wgmma_wait(PENDING, site);
}

template <int COUNT>
FV_DEVICE void fv_wgmma_pin(float (&)[COUNT]) {}

template <bool CLEAR, int COUNT>
FV_DEVICE void fv_wgmma_claim(float (&d)[COUNT]) {
    for (float &x : d) x = CLEAR ? 0.0f : NAN;
}

template <int TYPE, int N, bool TRANSPOSE_A, bool TRANSPOSE_B, int COUNT>
FV_DEVICE void fv_wgmma(float (&d)[COUNT], uint64_t a, uint64_t b, bool accumulate, FV_SITE) {
    emu::wgmma({TYPE, N, TRANSPOSE_A, TRANSPOSE_B, accumulate, a, b, nullptr, d}, site);
}

template <int TYPE, int N, bool TRANSPOSE_B>
FV_DEVICE void fv_wgmma_from_registers(float (&d)[N / 2], const uint32_t (&a)[4], uint64_t b, bool accumulate,
                                       FV_SITE) {
    emu::wgmma({TYPE, N, false, TRANSPOSE_B, accumulate, 0, b, a, d}, site);
}
