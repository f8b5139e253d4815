/* The product of fp4.h with VNNI's sums of four bytes, for avx512.c. Multipliers are what the processor has
 * fewest of, and a block takes five multiplications here for seven there, since the two scales meet without
 * one:
 *
 * - A column's sum starts from the bits of an anchor, a float whose last place is worth the sign and power of
 *   two of its scale. Taking the anchor away again leaves the sum as a float, times those.
 * - The rest of its scale is one of a few factors, which the anchor's last four bits name. They pick from a
 *   table of the row's scale times each. */
#pragma once

#include "cpu/isa/bf16.h"
#include "cpu/vector/fp4.h"

#undef TARGET
#define TARGET __attribute__((target(AVX512_FEATURES ",avx512bf16,avx512vnni")))

/* The factors are E4M3's eight mantissas, a power of two for scales too large for an anchor, and zero. */
enum { LARGE_FACTOR = 8, ZERO_FACTOR = 9, ANCHOR_SHIFT = 23 - 2 };

typedef struct {
    floats tables[1 + 256]; /* for a block of zeros, and then for each code of a scale */
    fp4_row rows[];         /* the bits of a scale are the offset of its table */
} vnni_left;

_Static_assert(sizeof(vnni_left) <= 32 * sizeof(fp4_row), "the tables have room");

KERNEL void pack_vnni_left(void *to, const fv_scaled_matrix *m, int64_t first, int rows, int64_t k,
                           int depth) {
    const floats factors = {1, 1.125f, 1.25f, 1.375f, 1.5f, 1.625f, 1.75f, 1.875f, 1 << ANCHOR_SHIFT};
    vnni_left *left = to;
    float scale_values[256], offsets[256];
    decode_scales(scale_values, m->scale_dtype);
    left->tables[0] = (floats){0};
    for (uint32_t code = 0; code < 256; code++) {
        left->tables[1 + code] = factors * scale_values[code];
        offsets[code] = fv_float_of((1 + code) * (uint32_t)sizeof(floats));
    }
    pack_fp4_rows(left->rows, m, offsets, first, rows, k, depth);
}

/* The scale becomes the anchor, and the correction the bits that a sum starts from. */
KERNEL void set_anchor(fp4_columns *c, floats scale, ints excess) {
    const words none = {0}, bits = (words)scale, magnitude = bits & 0x7fffffff, power = bits & 0xff800000;
    /* E8M0's least scale is subnormal: its exponent is right, and its mantissa is no factor. */
    const words factor = choose(magnitude < 1u << 23, none, bits >> 20 & 7);
    words anchor = choose(magnitude >= (255u - ANCHOR_SHIFT) << 23, power | LARGE_FACTOR,
                          (power + (ANCHOR_SHIFT << 23)) | factor);
    anchor = choose(magnitude == 0, (words)splat(1.0f) | ZERO_FACTOR, anchor);
    anchor = choose(magnitude > 0x7f800000, (words)splat(NAN), anchor) | 1u << 22;
    c->scale = (floats)anchor;
    c->correction = (floats)(anchor - (words)excess);
}

KERNEL void pack_vnni_right(void *to, const fv_scaled_matrix *m, int64_t first, int rows, int64_t k,
                            int depth) {
    pack_fp4_columns(set_anchor, to, m, first, rows, k, depth);
}

INLINE void vnni_microkernel(int rows, int vectors, float *product, int64_t pitch, const floats *tables,
                             const fp4_row *left, const fp4_columns *right, int64_t blocks, bool add) {
    floats sums[FP4_ROWS][2];
    UNROLL for (int r = 0; r < rows; r++) {
        UNROLL for (int64_t v = 0; v < vectors; v++) {
            sums[r][v] = add ? load(product + r * pitch + v * LANES) : (floats){0};
        }
    }
    for (int64_t block = 0; block < blocks; block++) {
        __m512i dots[FP4_ROWS][2];
        UNROLL for (int j = 0; j < 4; j++) {
            UNROLL for (int r = 0; r < rows; r++) {
                const __m512i x = _mm512_set1_epi32((int)left[r].codes[j % 2][2 * block + j / 2]);
                UNROLL for (int v = 0; v < vectors; v++) {
                    dots[r][v] =
                        _mm512_dpbusd_epi32(j ? dots[r][v] : (__m512i)right[v * blocks + block].correction, x,
                                            (__m512i)right[v * blocks + block].codes[j]);
                }
            }
        }
        UNROLL for (int r = 0; r < rows; r++) {
            const floats table = load((const char *)tables + fv_bits_of(left[r].scales[block]));
            UNROLL for (int v = 0; v < vectors; v++) {
                const floats anchor = right[v * blocks + block].scale;
                sums[r][v] = multiply_add((floats)dots[r][v] - anchor,
                                          _mm512_permutexvar_ps((__m512i)anchor, table), sums[r][v]);
            }
        }
    }
    UNROLL for (int r = 0; r < rows; r++) {
        UNROLL for (int64_t v = 0; v < vectors; v++) { store(product + r * pitch + v * LANES, sums[r][v]); }
    }
}

KERNEL void multiply_vnni(fv_block product, const void *left, int first_row, const void *right, int depth,
                          bool add, fv_destination to) {
    const vnni_left *packed = left;
    const int64_t blocks = fv_ceil_div(depth, FP4_BLOCK);
    for (int i = 0, count; i < product.rows; i += count) {
        const fp4_row *rows = packed->rows + first_row + i;
        count = product.rows - i >= FP4_ROWS ? FP4_ROWS : 1;
        const fv_block sums = fv_row_sums(product, i, count, add, to);
        const fv_destination own = fv_destination_at(to, i, 0);
        for (int j = 0; j < product.columns; j += 2 * LANES) {
            const fp4_columns *columns = (const fp4_columns *)right + j / LANES * blocks;
            float *at = sums.data + j;
            const bool wide = product.columns - j > LANES;
            fv_prefetch_destination(own, count, j, 2 * LANES);
            if (count == FP4_ROWS && wide)
                vnni_microkernel(FP4_ROWS, 2, at, product.pitch, packed->tables, rows, columns, blocks, add);
            else if (count == FP4_ROWS)
                vnni_microkernel(FP4_ROWS, 1, at, product.pitch, packed->tables, rows, columns, blocks, add);
            else if (wide)
                vnni_microkernel(1, 2, at, product.pitch, packed->tables, rows, columns, blocks, add);
            else
                vnni_microkernel(1, 1, at, product.pitch, packed->tables, rows, columns, blocks, add);
        }
        deliver_in_pairs(own, sums);
    }
}

static const fv_coded_gemm vnni_fp4_gemm = {pack_vnni_left, pack_vnni_right, multiply_vnni,
                                            FP4_DEPTH,      16 * FP4_ROWS,   sizeof(fp4_row)};
