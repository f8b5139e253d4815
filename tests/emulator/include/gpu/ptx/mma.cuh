/* The emulation of src/gpu/ptx/mma.cuh. */
#pragma once

#include "gpu/ptx/launch.cuh"

template <int TYPE>
FV_DEVICE void fv_mma(float (&d)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1, FV_SITE) {
    emu::mma(TYPE, d, a, b0, b1, site);
}
