/* FP4, FP8 and bfloat16 packed straight into pairs of bfloat16, and their product with AVX-512 BF16, for
 * avx512.c.
 *
 * Both forms have a band for each 32 rows, and in it 2 KiB for each 32 steps of depth, so that a product
 * reads both from start to end. A left slab has 64 bytes for each row, and a right one 128 for each pair. */
#pragma once

#include "cpu/isa/bf16.h"
#include "cpu/vector/blocks.h"
#include "cpu/vector/fp4.h"

enum { BAND_DEPTH = 512, BAND = 32, SLAB_BYTES = BAND * 64 };
_Static_assert(2 * BAND_DEPTH <= FV_CODED_ROW_BYTES, "a packed row has room");

INLINE int64_t band_bytes(int depth) { return fv_ceil_div(depth, 32) * SLAB_BYTES; }

/* 32 codes of FP8, or `count` and then zeros. A code's bits in their places in a float16 are the same number
 * for E5M2, and 1/256 of it for E4M3, subnormal or not. */
INLINE void decode_fp8(int32_t dtype, floats to[2], const uint8_t *codes, int count) {
    const __m512i wide =
        _mm512_cvtepi8_epi16(count >= 32 ? _mm256_loadu_si256((const void *)codes)
                                         : _mm256_maskz_loadu_epi8((1u << count) - 1, codes));
    __m512i bits = _mm512_slli_epi16(wide, 8);
    if (dtype == FV_FLOAT8_E4M3) {
        /* The top bit of the exponent is set for NaN alone, as the carry out of the other seven. */
        const words shifted = (words)_mm512_slli_epi16(wide, 7) & 0xbf80bf80;
        bits = (__m512i)(shifted | ((shifted + 0x00800080) & 0x40004000));
    }
    const float factor = dtype == FV_FLOAT8_E4M3 ? 256.0f : 1.0f;
    to[0] = (floats)_mm512_cvtph_ps(_mm512_castsi512_si256(bits)) * factor;
    to[1] = (floats)_mm512_cvtph_ps(_mm512_extracti64x4_epi64(bits, 1)) * factor;
}

/* 32 values as bfloat16, or `count` and then zeros. Each half has its scale. */
INLINE floats expand_run(int32_t dtype, const uint8_t *codes, int count, float first, float second) {
    floats values[2];
    if (dtype != FV_FLOAT4_E2M1X2) {
        decode_fp8(dtype, values, codes, count);
        return (floats)_mm512_cvtne2ps_pbh(values[1] * second, values[0] * first);
    }
    /* A code picks the high half of a float, from the sixteen values under its scale. */
    const floats all = {0, 0.5f, 1, 1.5f, 2, 3, 4, 6, -0.0f, -0.5f, -1, -1.5f, -2, -3, -4, -6};
    const words tables = 0x00010001 + 0x00200020 * (words){0, 0, 0, 0, 0, 0, 0, 0, 1, 1, 1, 1, 1, 1, 1, 1};
    const __mmask16 live = count >= 32 ? 0xffff : (1u << count / 2) - 1;
    const words pairs = (words)_mm512_cvtepu8_epi32(_mm_maskz_loadu_epi8(live, codes));
    const words picks = ((pairs << 1 | pairs << 13) & 0x001e001e) | tables;
    return (floats)_mm512_permutex2var_epi16((__m512i)(all * first), (__m512i)picks, (__m512i)(all * second));
}

/* A piece of a matrix. */
typedef struct {
    const fv_scaled_matrix *m;
    int64_t first, k;
    int rows, depth;
} band_source;

typedef floats slab[SLAB_BYTES / sizeof(floats)];

/* A slab in its other form. */
INLINE void transpose_slab(floats *to, const slab from, bool to_right) {
    for (int half = 0; half < 2; half++) {
        floats square[16];
        UNROLL for (int i = 0; i < 16; i++) { square[i] = from[to_right ? 16 * half + i : 2 * i + half]; }
        if (to_right)
            store_transposed((fv_block){(float *)to, 16, BAND, BAND}, 0, 16 * half, square);
        else
            store_transposed((fv_block){(float *)to, BAND, 16, 16}, 16 * half, 0, square);
    }
}

INLINE floats load_first_bfloat16s(const uint8_t *from, int count) {
    return count >= 32 ? load(from) : (floats)_mm512_maskz_loadu_epi16((1u << count) - 1, from);
}

/* Asks for a line that a later band will read. It may lie past the matrix. */
INLINE void prefetch_past(const uint8_t *data, int64_t bytes) {
    __builtin_prefetch((const void *)((uintptr_t)data + (uintptr_t)bytes), 0, 2);
}

/* From data that are contiguous along k. The last row stands in for missing ones, whose sums are not used. */
INLINE void pack_along(int32_t dtype, char *to, band_source s, bool right) {
    const fv_scaled_matrix *m = s.m;
    const bool scaled = dtype != FV_BFLOAT16,
               short_blocks = dtype == FV_FLOAT4_E2M1X2 && m->block_length == 16;
    const int64_t bytes = fv_dtype_bytes(dtype), row_bytes = m->row_stride * bytes;
    const int64_t run_bytes = 32 * bytes / fv_values_per_element(dtype), first_run = s.k / 32 * run_bytes,
                  end_run = first_run + fv_ceil_div(s.depth, 32) * run_bytes;
    const int shift = short_blocks ? 4 : 5;
    float scale_values[256];
    if (scaled) decode_scales(scale_values, m->scale_dtype);
    for (int band = 0; band < s.rows; band += BAND) {
        const uint8_t *codes[BAND], *scales[BAND];
        for (int i = 0; i < BAND; i++) {
            const int64_t row = s.first + fv_min(band + i, s.rows - 1);
            codes[i] = m->data + row * row_bytes;
            if (scaled) scales[i] = fv_scale_at(m, row, s.k >> shift);
        }
        /* The next band is asked for in the order of its memory. */
        int64_t ahead_row = BAND * row_bytes, ahead_run = first_run;
        for (int j = 0; j < s.depth; j += 32, to += SLAB_BYTES) {
            const int64_t run = first_run + j / 32 * run_bytes;
            const int64_t scale = fv_blocked_offset(0, j >> shift, 0);
            const int count = s.depth - j, second = short_blocks && count > 16;
            slab passing;
            floats *left = right ? passing : (floats *)to;
            for (int i = 0; i < BAND; i++) {
                prefetch_past(codes[0], ahead_row + ahead_run);
                ahead_run += run_bytes;
                if (ahead_run == end_run) ahead_row += row_bytes, ahead_run = first_run;
                left[i] = scaled ? expand_run(dtype, codes[i] + run, count, scale_values[scales[i][scale]],
                                              scale_values[scales[i][scale + second]])
                                 : load_first_bfloat16s(codes[i] + run, count);
            }
            if (right) transpose_slab((floats *)to, passing, true);
        }
    }
}

/* From bfloat16 that is contiguous across its rows. */
INLINE void pack_across(char *to, band_source s, bool right) {
    const int64_t line_bytes = 2 * s.m->k_stride;
    for (int j = 0; j < s.depth; j += 32) {
        for (int band = 0; band < s.rows; band += BAND) {
            const uint8_t *corner = s.m->data + (s.k + j) * line_bytes + 2 * (s.first + band);
            slab passing;
            floats *own = (floats *)(to + band / BAND * band_bytes(s.depth) + j / 32 * SLAB_BYTES);
            floats *pairs = right ? own : passing;
            for (int i = 0; i < 32; i += 2) {
                floats lines[2] = {0};
                UNROLL for (int n = 0; n < 2; n++) {
                    if (j + i + n >= s.depth) continue;
                    prefetch_past(corner, (BAND + i + n) * line_bytes);
                    lines[n] = load_first_bfloat16s(corner + (i + n) * line_bytes, s.rows - band);
                }
                pairs[i] = pair_rows(lines[0], lines[1], 0);
                pairs[i + 1] = pair_rows(lines[0], lines[1], 1);
            }
            if (!right) transpose_slab(own, passing, false);
        }
    }
}

INLINE void pack_bands(char *to, band_source s, bool right) {
    if (s.m->dtype == FV_FLOAT4_E2M1X2)
        pack_along(FV_FLOAT4_E2M1X2, to, s, right);
    else if (s.m->dtype == FV_FLOAT8_E4M3)
        pack_along(FV_FLOAT8_E4M3, to, s, right);
    else if (s.m->dtype == FV_FLOAT8_E5M2)
        pack_along(FV_FLOAT8_E5M2, to, s, right);
    else if (s.m->k_stride == 1)
        pack_along(FV_BFLOAT16, to, s, right);
    else
        pack_across(to, s, right);
}

KERNEL void pack_left_bands(void *to, const fv_scaled_matrix *m, int64_t first, int rows, int64_t k,
                            int depth) {
    pack_bands(to, (band_source){m, first, k, rows, depth}, false);
}

KERNEL void pack_right_bands(void *to, const fv_scaled_matrix *m, int64_t first, int rows, int64_t k,
                             int depth) {
    pack_bands(to, (band_source){m, first, k, rows, depth}, true);
}

KERNEL void multiply_paired_bands(fv_block product, const void *left, int first_row, const void *right,
                                  int depth, bool add, fv_destination to) {
    for (int i = 0; i < product.rows; i += PAIRED_ROWS) {
        const fv_factor rows = {(const char *)left + (first_row + i) / BAND * band_bytes(depth) +
                                    i % BAND * 64,
                                64, SLAB_BYTES, 0};
        const fv_block sums = fv_row_sums(product, i, PAIRED_ROWS, add, to);
        const fv_destination own = fv_destination_at(to, i, 0);
        for (int j = 0; j < product.columns; j += BAND) {
            const fv_factor columns = {(const char *)right + j / BAND * band_bytes(depth), 4, SLAB_BYTES, 0};
            fv_prefetch_destination(own, sums.rows, j, BAND);
            multiply_pairs_at(sums, 0, j, rows, columns, depth, add);
        }
        deliver_in_pairs(own, sums);
    }
}

static const fv_coded_gemm paired_coded_gemm = {pack_left_bands, pack_right_bands, multiply_paired_bands,
                                                BAND_DEPTH,      4 * BAND,         2 * BAND_DEPTH};
