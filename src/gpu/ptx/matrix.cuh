/* Moves four 8 x 8 matrices of 16-bit numbers between shared memory and a warp's registers. Lane l gives the
 * address of row l % 8 of matrix l / 8. In register i it holds elements 2 * (l % 4) and the next of row l / 4
 * of matrix i, or of its transpose. */
#pragma once

#include "gpu/ptx/launch.cuh"

template <bool TRANSPOSE>
FV_DEVICE void fv_load_matrices(uint32_t (&r)[4], uint32_t row) {
    if constexpr (TRANSPOSE)
        asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                     : "=r"(r[0]), "=r"(r[1]), "=r"(r[2]), "=r"(r[3])
                     : "r"(row)
                     : "memory");
    else
        asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                     : "=r"(r[0]), "=r"(r[1]), "=r"(r[2]), "=r"(r[3])
                     : "r"(row)
                     : "memory");
}

/* Hopper only. */
template <bool TRANSPOSE>
FV_DEVICE void fv_store_matrices(uint32_t row, const uint32_t (&r)[4]) {
    if constexpr (TRANSPOSE)
        asm volatile("stmatrix.sync.aligned.m8n8.x4.trans.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(row),
                     "r"(r[0]), "r"(r[1]), "r"(r[2]), "r"(r[3])
                     : "memory");
    else
        asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(row), "r"(r[0]),
                     "r"(r[1]), "r"(r[2]), "r"(r[3])
                     : "memory");
}
