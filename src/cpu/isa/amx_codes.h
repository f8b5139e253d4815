/* The product of FP4, FP8 or bfloat16 on AMX, from the forms of bf16_codes.h, for avx512.c. */
#pragma once

#include "cpu/isa/amx.h"
#include "cpu/isa/bf16_codes.h"

KERNEL void multiply_amx_bands(fv_block product, const void *left, int first_row, const void *right,
                               int depth, bool add, fv_destination to) {
    configure_tiles();
    for (int i = 0; i < product.rows; i += BAND) {
        const fv_factor rows = {(const char *)left + (first_row + i) / BAND * band_bytes(depth), 64,
                                SLAB_BYTES, 0};
        const fv_block sums = fv_row_sums(product, i, BAND, add, to);
        const fv_destination own = fv_destination_at(to, i, 0);
        for (int j = 0; j < product.columns; j += BAND) {
            const fv_factor columns = {(const char *)right + j / BAND * band_bytes(depth), 4, SLAB_BYTES, 0};
            fv_prefetch_destination(own, sums.rows, j, BAND);
            amx_microkernel(sums.rows > 16, product.columns - j > 16, sums.data + j, product.pitch, rows,
                            columns, depth, add);
        }
        deliver_in_pairs(own, sums);
    }
    _tile_release();
}

static const fv_coded_gemm amx_coded_gemm = {pack_left_bands, pack_right_bands, multiply_amx_bands,
                                             BAND_DEPTH,      16 * BAND,        2 * BAND_DEPTH};
