/* The tile GEMM in pairs of bfloat16 with AVX-512 BF16, for avx512.c.
 *
 * 64 bytes of a left factor are 32 steps of depth for one row. Those of a right factor are two steps of depth
 * for 16 columns, as adjacent pairs. Depth is padded to 32 with zeros in both. */
#pragma once

#include "cpu/vector/rows.h"

#undef TARGET
#define TARGET __attribute__((target(AVX512_FEATURES ",avx512bf16")))

/* A form is a block of 32-bit pairs. Its depth_step leads 32 steps on. */
INLINE fv_factor as_left(fv_block form) {
    return (fv_factor){(const char *)form.data, 4 * form.pitch, 64, 0};
}
INLINE fv_factor as_right(fv_block form) {
    return (fv_factor){(const char *)form.data, 4, 64 * form.pitch, 0};
}

/* The 32 numbers from column j of a row, with zeros past its end. A missing row is NULL. */
INLINE floats load_bfloat16s(int32_t dtype, const char *row, int64_t j, int columns) {
    if (!row) return (floats){0};
    bool whole = j + 32 <= columns;
    if (dtype == FV_BFLOAT16)
        return whole ? load(row + 2 * j) : (floats)_mm512_maskz_loadu_epi16(0xffff, row + 2 * j);
    floats high = whole ? load_as(dtype, row, j + 16) : (floats){0};
    return (floats)_mm512_cvtne2ps_pbh(high, load_as(dtype, row, j));
}

INLINE const char *row_or_null(const fv_rows *source, int i) {
    return i < source->rows ? fv_row(source, i) : NULL;
}

/* Pairs the 16-bit numbers of two rows: those of their first half, or of their second. */
INLINE floats pair_rows(floats even, floats odd, int half) {
    const ints column = (ints){0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15} + 16 * half;
    ints order = column | (column + 32) << 16;
    return (floats)_mm512_permutex2var_epi16((__m512i)even, (__m512i)order, (__m512i)odd);
}

/* Makes both forms that keep the rows' order in one pass, since the rows may be gathered from far away. */
INLINE void load_straight(int32_t dtype, fv_tile *tile, fv_arena *arena, fv_rows source) {
    const bool wants_left = tile->roles & FV_LEFT, wants_right = tile->roles & FV_RIGHT;
    int rows = wants_right ? (int)fv_round_up(source.rows, 32) : source.rows;
    fv_block left = fv_take_block(arena, rows, source.columns / 2);
    fv_block right = fv_take_block(arena, rows / 2, (int)fv_round_up(source.columns, 32));
    for (int i = 0; i < rows; i += 2) {
        const char *even_row = row_or_null(&source, i), *odd_row = row_or_null(&source, i + 1);
        fv_prefetch_ahead(&source, i);
        fv_prefetch_ahead(&source, i + 1);
        for (int j = 0; j < source.columns; j += 32) {
            floats even = load_bfloat16s(dtype, even_row, j, source.columns);
            floats odd = load_bfloat16s(dtype, odd_row, j, source.columns);
            if (wants_left) {
                store(fv_block_row(left, i) + j / 2, even);
                store(fv_block_row(left, i + 1) + j / 2, odd);
            }
            if (wants_right) {
                store(fv_block_row(right, i / 2) + j, pair_rows(even, odd, 0));
                store(fv_block_row(right, i / 2) + j + 16, pair_rows(even, odd, 1));
            }
        }
    }
    tile->left = as_left(left);
    tile->right = as_right(right);
}

INLINE void load_left_t(int32_t dtype, fv_tile *tile, fv_arena *arena, fv_rows source) {
    fv_block form = fv_take_block(arena, source.columns, (source.rows + 1) / 2);
    for (int i = 0; i < source.rows; i += 32) {
        for (int j = 0; j < source.columns; j += 16) {
            floats square[16];
            UNROLL for (int r = 0; r < 16; r++) {
                square[r] =
                    pair_rows(load_bfloat16s(dtype, row_or_null(&source, i + 2 * r), j, j + 16),
                              load_bfloat16s(dtype, row_or_null(&source, i + 2 * r + 1), j, j + 16), 0);
            }
            store_transposed(form, j, i / 2, square);
        }
    }
    tile->left_t = as_left(form);
}

INLINE void load_right_t(int32_t dtype, fv_tile *tile, fv_arena *arena, fv_rows source) {
    fv_block form = fv_take_block(arena, source.columns / 2, source.rows);
    for (int i = 0; i < source.rows; i += 16) {
        const char *rows[16];
        for (int r = 0; r < 16; r++) rows[r] = row_or_null(&source, i + r);
        for (int j = 0; j < source.columns; j += 32) {
            floats square[16];
            UNROLL for (int r = 0; r < 16; r++) {
                square[r] = load_bfloat16s(dtype, rows[r], j, source.columns);
            }
            store_transposed(form, j / 2, i, square);
        }
    }
    tile->right_t = as_right(form);
}

INLINE void load_forms(int32_t dtype, fv_tile *tile, fv_rows source) {
    fv_arena arena = {tile->memory, 0};
    source.dtype = dtype;
    if (tile->roles & (FV_LEFT | FV_RIGHT)) load_straight(dtype, tile, &arena, source);
    if (tile->roles & FV_LEFT_T) load_left_t(dtype, tile, &arena, source);
    if (tile->roles & FV_RIGHT_T) load_right_t(dtype, tile, &arena, source);
}

KERNEL void load_paired_tile(fv_tile *tile, fv_rows source) {
    WITH_CONSTANT_TYPE(source.dtype, load_forms, tile, source);
}

/* Whether the instruction rounds these as `narrow` does. It flushes subnormals and keeps a NaN's sign. */
INLINE bool rounds_alike(floats low, floats high) {
    enum { NAN_OR_SUBNORMAL = 0xa1 };
    return _kortestz_mask16_u8(_mm512_fpclass_ps_mask(low, NAN_OR_SUBNORMAL),
                               _mm512_fpclass_ps_mask(high, NAN_OR_SUBNORMAL));
}

/* Stores or adds runs of 32 as bfloat16, for as long as the instruction will do. Returns how many numbers. */
INLINE int64_t narrow_runs(uint16_t *to, const float *from, float factor, int64_t count, bool accumulate) {
    int64_t i = 0;
    for (; i + 32 <= count; i += 32) {
        floats low = load(from + i) * factor, high = load(from + i + LANES) * factor;
        if (!rounds_alike(low, high)) break;
        if (accumulate) {
            const floats rounded = (floats)_mm512_cvtne2ps_pbh(high, low);
            low = load_as(FV_BFLOAT16, (const char *)&rounded, 0) + load_as(FV_BFLOAT16, (const char *)to, i);
            high = load_as(FV_BFLOAT16, (const char *)&rounded, LANES) +
                   load_as(FV_BFLOAT16, (const char *)to, i + LANES);
            if (!rounds_alike(low, high)) break;
        }
        store(to + i, (floats)_mm512_cvtne2ps_pbh(high, low));
    }
    return i;
}

KERNEL void narrow_in_pairs(void *to, int32_t dtype, const float *from, float factor, int64_t count) {
    const int64_t done = dtype == FV_BFLOAT16 ? narrow_runs(to, from, factor, count, false) : 0;
    if (done < count) narrow((uint16_t *)to + done, dtype, from + done, factor, count - done);
}

/* A faster deliver_rows, with the same bits. */
INLINE void deliver_in_pairs(fv_destination to, fv_block sums) {
    if (!to.data || to.dtype != FV_BFLOAT16) {
        deliver_rows(to, sums);
        return;
    }
    const int columns = (int)fv_min(to.columns, sums.columns);
    for (int i = 0; i < sums.rows; i++, to.data += to.row_bytes) {
        const int done =
            (int)narrow_runs((uint16_t *)to.data, fv_block_row(sums, i), to.scale, columns, to.accumulate);
        if (done < columns)
            deliver(fv_destination_at(to, 0, done), fv_part(sums, i, done, 1, columns - done));
    }
}

enum { PAIRED_ROWS = 8 };

INLINE void paired_microkernel(int vectors, float *product, int64_t pitch, fv_factor left, fv_factor right,
                               int depth, bool add) {
    floats sums[PAIRED_ROWS][2];
    UNROLL for (int r = 0; r < PAIRED_ROWS; r++) {
        UNROLL for (int64_t v = 0; v < vectors; v++) {
            sums[r][v] = add ? load(product + r * pitch + v * LANES) : (floats){0};
        }
    }
    for (int k = 0; k < depth; k += 32, left.data += left.depth_step) {
        _Pragma("GCC unroll 4") for (int pair = 0; pair < 16; pair++, right.data += right.depth_step / 16) {
            UNROLL for (int r = 0; r < PAIRED_ROWS; r++) {
                const floats x = repeat((const float *)fv_skip(left, r).data + pair, 1);
                UNROLL for (int64_t v = 0; v < vectors; v++) {
                    sums[r][v] = _mm512_dpbf16_ps(sums[r][v], (__m512bh)x,
                                                  (__m512bh)load(fv_skip(right, v * LANES).data));
                }
            }
        }
    }
    UNROLL for (int r = 0; r < PAIRED_ROWS; r++) {
        UNROLL for (int64_t v = 0; v < vectors; v++) { store(product + r * pitch + v * LANES, sums[r][v]); }
    }
}

/* PAIRED_ROWS by up to 32 columns, from product[i, j]. */
INLINE void multiply_pairs_at(fv_block product, int i, int j, fv_factor rows, fv_factor columns, int depth,
                              bool add) {
    float *at = fv_block_row(product, i) + j;
    if (product.columns - j > LANES)
        paired_microkernel(2, at, product.pitch, rows, columns, depth, add);
    else
        paired_microkernel(1, at, product.pitch, rows, columns, depth, add);
}

KERNEL void multiply_pairs(fv_block product, fv_factor left, fv_factor right, int depth, bool add) {
    right.step = sizeof(float);
    for (int i = 0; i < product.rows; i += PAIRED_ROWS)
        for (int j = 0; j < product.columns; j += 2 * LANES)
            multiply_pairs_at(product, i, j, fv_skip(left, i), fv_skip(right, j), depth, add);
}

static const fv_gemm paired_gemm = {load_paired_tile, multiply_pairs, FV_BFLOAT16, FV_MAX_TILE_KEYS};
