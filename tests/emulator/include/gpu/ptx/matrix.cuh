/* The emulation of src/gpu/ptx/matrix.cuh. */
#pragma once

#include "gpu/ptx/launch.cuh"

template <bool TRANSPOSE>
FV_DEVICE void fv_load_matrices(uint32_t (&r)[4], uint32_t row, FV_SITE) {
    emu::move_matrices(r, 4, row, TRANSPOSE, false, site);
}

template <bool TRANSPOSE>
FV_DEVICE void fv_store_matrices(uint32_t row, const uint32_t (&r)[4], FV_SITE) {
    emu::move_matrices(const_cast<uint32_t *>(r), 4, row, TRANSPOSE, true, site);
}
