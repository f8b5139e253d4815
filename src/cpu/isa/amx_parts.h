/* The tile GEMM in float32 on AMX, for avx512.c.
 *
 * A float32 is the exact sum of three bfloat16 parts. Of the nine products of two numbers' parts, the six
 * largest give float32's accuracy. AMX takes subnormals for zero, so numbers under 2^-103 keep fewer bits.
 *
 * The forms are those of bf16.h, with the three parts of each 32 steps of depth one after another. A right
 * factor lies in panels of 16 columns, so it can be skipped only by multiples of 16. */
#pragma once

#include "cpu/isa/amx.h"

enum { PARTS = 3, PART_PAIRS = 16, TILE_BYTES = 1024 };

/* Each part is the upper half of its lanes. */
typedef struct {
    floats at[PARTS];
} parts;

INLINE floats upper_half(floats x) { return (floats)((words)x & 0xffff0000u); }

/* The 16 numbers from column j of a row, or zeros past its end. An infinity's lesser parts are NaN. */
INLINE parts load_parts(const char *row, int64_t j, int columns) {
    /* Scaling by 1 moves a signalling NaN's mark into its first part. */
    const floats x =
        row && j < columns ? (floats)_mm512_scalef_ps(load(row + 4 * j), (floats){0}) : (floats){0};
    const floats rest = x - upper_half(x);
    return (parts){{x, rest, rest - upper_half(rest)}};
}

/* Pairs of a part: of neighbours among 32 numbers in a row, or of the numbers in two rows. */
INLINE floats pair_along(floats first, floats second) {
    const ints even = (ints){0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15} * 4 + 1;
    return (floats)_mm512_permutex2var_epi16((__m512i)first, (__m512i)(even | (even + 2) << 16),
                                             (__m512i)second);
}

INLINE floats pair_across(floats even, floats odd) {
    return (floats)((words)even >> 16 | (words)upper_half(odd));
}

INLINE fv_factor take_left_parts(fv_arena *arena, int rows, int depth) {
    fv_factor left = as_left(fv_take_block(arena, rows, (int)fv_ceil_div(depth, 32) * PARTS * PART_PAIRS));
    left.depth_step *= PARTS;
    return left;
}

INLINE fv_factor take_right_parts(fv_arena *arena, int depth, int columns) {
    const int64_t step = (int64_t)PARTS * TILE_BYTES, panel = fv_ceil_div(depth, 32) * step;
    return (fv_factor){fv_arena_take(arena, panel * fv_ceil_div(columns, 16)), panel / 16, step, 0};
}

/* The tile register's worth from row i of a left factor, or column i of a right one, at a step of depth. */
INLINE fv_block left_part(fv_factor left, int i, int step, int64_t part) {
    float *first = (float *)(fv_skip(left, i).data + step / 32 * left.depth_step);
    return (fv_block){first + part * PART_PAIRS, 16, 16, left.step / 4};
}

INLINE fv_block right_part(fv_factor right, int i, int step, int64_t part) {
    return (fv_block){(float *)(fv_skip(right, i).data + step / 32 * right.depth_step + part * TILE_BYTES),
                      16, 16, 16};
}

/* Makes both forms that keep the rows' order in one pass, since the rows may be gathered from far away. */
INLINE void split_straight(fv_tile *tile, fv_arena *arena, fv_rows source) {
    const bool wants_left = tile->roles & FV_LEFT, wants_right = tile->roles & FV_RIGHT;
    const int rows = wants_right ? (int)fv_round_up(source.rows, 32) : source.rows, columns = source.columns;
    const fv_factor left = tile->left = take_left_parts(arena, wants_left ? rows : 0, columns);
    const fv_factor right = tile->right =
        take_right_parts(arena, wants_right ? rows : 0, (int)fv_round_up(columns, 32));
    for (int i = 0; i < rows; i += 2) {
        const char *even = row_or_null(&source, i), *odd = row_or_null(&source, i + 1);
        fv_prefetch_ahead(&source, i);
        fv_prefetch_ahead(&source, i + 1);
        for (int j = 0; j < columns; j += 32) {
            const parts x[2][2] = {{load_parts(even, j, columns), load_parts(even, j + 16, columns)},
                                   {load_parts(odd, j, columns), load_parts(odd, j + 16, columns)}};
            UNROLL for (int p = 0; p < PARTS; p++) {
                UNROLL for (int n = 0; n < 2; n++) {
                    if (wants_left)
                        store(left_part(left, i + n, j, p).data, pair_along(x[n][0].at[p], x[n][1].at[p]));
                    if (wants_right)
                        store(fv_block_row(right_part(right, j + 16 * n, i, p), i % 32 / 2),
                              pair_across(x[0][n].at[p], x[1][n].at[p]));
                }
            }
        }
    }
}

INLINE void split_left_t(fv_tile *tile, fv_arena *arena, fv_rows source) {
    const fv_factor left = tile->left_t = take_left_parts(arena, source.columns, source.rows);
    for (int i = 0; i < source.rows; i += 32) {
        for (int j = 0; j < source.columns; j += 16) {
            floats squares[PARTS][16];
            UNROLL for (int r = 0; r < 16; r++) {
                const parts even = load_parts(row_or_null(&source, i + 2 * r), j, source.columns);
                const parts odd = load_parts(row_or_null(&source, i + 2 * r + 1), j, source.columns);
                UNROLL for (int p = 0; p < PARTS; p++) { squares[p][r] = pair_across(even.at[p], odd.at[p]); }
            }
            for (int p = 0; p < PARTS; p++) store_transposed(left_part(left, j, i, p), 0, 0, squares[p]);
        }
    }
}

INLINE void split_right_t(fv_tile *tile, fv_arena *arena, fv_rows source) {
    const fv_factor right = tile->right_t = take_right_parts(arena, source.columns, source.rows);
    for (int i = 0; i < source.rows; i += 16) {
        const char *rows[16];
        for (int r = 0; r < 16; r++) rows[r] = row_or_null(&source, i + r);
        for (int j = 0; j < source.columns; j += 32) {
            floats squares[PARTS][16];
            UNROLL for (int r = 0; r < 16; r++) {
                const parts first = load_parts(rows[r], j, source.columns),
                            second = load_parts(rows[r], j + 16, source.columns);
                UNROLL for (int p = 0; p < PARTS; p++) {
                    squares[p][r] = pair_along(first.at[p], second.at[p]);
                }
            }
            for (int p = 0; p < PARTS; p++) store_transposed(right_part(right, i, j, p), 0, 0, squares[p]);
        }
    }
}

/* The source is float32. */
KERNEL void load_split_tile(fv_tile *tile, fv_rows source) {
    fv_arena arena = {tile->memory, 0};
    source.dtype = FV_FLOAT32;
    if (tile->roles & (FV_LEFT | FV_RIGHT)) split_straight(tile, &arena, source);
    if (tile->roles & FV_LEFT_T) split_left_t(tile, &arena, source);
    if (tile->roles & FV_RIGHT_T) split_right_t(tile, &arena, source);
}

/* Up to 32 rows by 32 columns of a product, in the registers of amx_microkernel. */
typedef struct {
    fv_factor left, right;
    int depth;
    bool tall, wide;
} patch;

INLINE void fetch_left(patch p, int step, int part) {
    _tile_loadd(4, left_part(p.left, 0, step, part).data, p.left.step);
    if (p.tall) _tile_loadd(5, left_part(p.left, 16, step, part).data, p.left.step);
}

INLINE void fetch_right(patch p, int step, int part) {
    _tile_loadd(6, right_part(p.right, 0, step, part).data, 64L);
    if (p.wide) _tile_loadd(7, right_part(p.right, 16, step, part).data, 64L);
}

/* The order first frees a register of the factor that is fetched next. */
INLINE void multiply_fetched(patch p, bool left_next) {
    _tile_dpbf16ps(0, 4, 6);
    if (p.wide && left_next) _tile_dpbf16ps(1, 4, 7);
    if (p.tall) _tile_dpbf16ps(2, 5, 6);
    if (p.wide && !left_next) _tile_dpbf16ps(1, 4, 7);
    if (p.tall && p.wide) _tile_dpbf16ps(3, 5, 7);
}

/* Of all six products of parts, or of the first parts' alone. Each shares a part with the one before. */
INLINE void sum_patch(floats sums[32][2], patch p, bool all) {
    _tile_zero(0);
    _tile_zero(1);
    _tile_zero(2);
    _tile_zero(3);
    for (int k = 0; k < p.depth; k += 32) {
        if (all) {
            fetch_left(p, k, 2), fetch_right(p, k, 0), multiply_fetched(p, true);
            fetch_left(p, k, 1), multiply_fetched(p, false);
            fetch_right(p, k, 1), multiply_fetched(p, true);
            fetch_left(p, k, 0), multiply_fetched(p, false);
            fetch_right(p, k, 2), multiply_fetched(p, false);
        } else {
            fetch_left(p, k, 0);
        }
        fetch_right(p, k, 0), multiply_fetched(p, true);
    }
    /* GCC does not know that tile stores write to memory. */
    __asm__ volatile("" : : "r"(sums) : "memory");
    _tile_stored(0, &sums[0][0], sizeof *sums);
    if (p.wide) _tile_stored(1, &sums[0][1], sizeof *sums);
    if (p.tall) _tile_stored(2, &sums[16][0], sizeof *sums);
    if (p.tall && p.wide) _tile_stored(3, &sums[16][1], sizeof *sums);
    __asm__ volatile("" : : "r"(sums) : "memory");
}

/* An infinite factor makes its sums NaN. The first parts alone tell which of them are infinite in truth. */
KERNEL __attribute__((noinline)) void restore_infinities(floats sums[32][2], int rows, patch p) {
    enum { INFINITE = 0x18, NOT_A_NUMBER = 0x81 };
    floats rough[32][2];
    sum_patch(rough, p, false);
    for (int i = 0; i < rows; i++) {
        for (int v = 0; v <= p.wide; v++) {
            const __mmask16 lost = _mm512_fpclass_ps_mask(sums[i][v], NOT_A_NUMBER) &
                                   _mm512_fpclass_ps_mask(rough[i][v], INFINITE);
            sums[i][v] = _mm512_mask_mov_ps(sums[i][v], lost, rough[i][v]);
        }
    }
}

INLINE void multiply_patch(fv_block product, patch p, bool add) {
    floats sums[32][2];
    sum_patch(sums, p, true);
    __mmask16 numbers = 0xffff;
    for (int i = 0; i < product.rows; i++)
        numbers &= _mm512_cmp_ps_mask(sums[i][0], sums[i][p.wide], _CMP_ORD_Q);
    if (numbers != 0xffff) restore_infinities(sums, product.rows, p);
    for (int i = 0; i < product.rows; i++) {
        for (int64_t v = 0; v <= p.wide; v++) {
            float *at = fv_block_row(product, i) + v * LANES;
            store(at, add ? load(at) + sums[i][v] : sums[i][v]);
        }
    }
}

KERNEL void multiply_split(fv_block product, fv_factor left, fv_factor right, int depth, bool add) {
    configure_tiles();
    for (int j = 0; j < product.columns; j += 32) {
        for (int i = 0; i < product.rows; i += 32) {
            const fv_block part = fv_part(product, i, j, (int)fv_min(product.rows - i, 32), 32);
            const patch p = {fv_skip(left, i), fv_skip(right, j), depth, part.rows > 16,
                             product.columns - j > 16};
            if (p.tall && p.wide) /* as constants */
                multiply_patch(part, (patch){p.left, p.right, depth, true, true}, add);
            else
                multiply_patch(part, p, add);
        }
    }
    _tile_release();
}

static const fv_gemm split_gemm = {load_split_tile, multiply_split, FV_FLOAT32, TILE_KEYS};
