/* Scratch for the tile GEMM, and views of tensors and scratch as its inputs. */
#pragma once

#include "cpu/kernels.h"

#define FV_CACHE_LINE 64

/* An odd number of cache lines, so that a column's elements spread over all of the cache's sets. */
static inline int64_t fv_pitch_bytes(int64_t row_bytes) {
    return (fv_ceil_div(row_bytes, FV_CACHE_LINE) | 1) * FV_CACHE_LINE;
}

static inline fv_block fv_take_block(fv_arena *arena, int rows, int columns) {
    int64_t pitch_bytes = fv_pitch_bytes(columns * (int64_t)sizeof(float));
    return (fv_block){fv_arena_take(arena, fv_round_up(rows, 16) * pitch_bytes), rows, columns,
                      pitch_bytes / (int64_t)sizeof(float)};
}

/* Room for two float32 forms, or for three 16-bit parts in each role, however a GEMM pads them. */
static inline fv_tile fv_take_tile(fv_arena *arena, int rows, int columns, unsigned roles) {
    int64_t each = fv_max(8, 6 * (int64_t)__builtin_popcount(roles));
    int64_t bytes = (fv_round_up(rows, 32) + 32) * (fv_round_up(columns, 32) + 32) * each;
    return (fv_tile){.memory = fv_arena_take(arena, bytes), .roles = roles};
}

static inline const fv_gemm *fv_gemm_for(const fv_kernels *kernels, int32_t dtype) {
    bool exact = dtype == FV_BFLOAT16 || dtype == FV_FLOAT8_E4M3;
    return exact && kernels->bf16_gemm ? kernels->bf16_gemm : kernels->gemm;
}

/* For products in which each number loaded meets enough others to pay for splitting it. */
static inline const fv_gemm *fv_gemm_for_many(const fv_kernels *kernels, int32_t dtype) {
    return dtype == FV_FLOAT32 && kernels->split_gemm ? kernels->split_gemm : fv_gemm_for(kernels, dtype);
}

/* For one token's heads against its own keys. The choice does not depend on the number of tokens. */
static inline const fv_gemm *fv_gemm_for_token(const fv_kernels *kernels, const fv_tensor *q) {
    const bool many = q->shape[1] >= 64 && q->shape[2] >= 256;
    return many ? fv_gemm_for_many(kernels, q->dtype) : fv_gemm_for(kernels, q->dtype);
}

static inline void *fv_element(const fv_tensor *t, int64_t offset) {
    return (char *)t->data + offset * fv_dtype_bytes(t->dtype);
}

static inline const char *fv_row(const fv_rows *rows, int i) {
    return (const char *)rows->data +
           (rows->ids ? rows->ids[i] : i) * rows->stride * fv_dtype_bytes(rows->dtype);
}

static inline float *fv_block_row(fv_block block, int64_t i) { return block.data + i * block.pitch; }

static inline fv_block fv_part(fv_block block, int first_row, int first_column, int rows, int columns) {
    return (fv_block){fv_block_row(block, first_row) + first_column, rows, columns, block.pitch};
}

static inline fv_block fv_corner(fv_block block, int rows, int columns) {
    return fv_part(block, 0, 0, rows, columns);
}

static inline fv_rows fv_block_rows(fv_block block) {
    return (fv_rows){block.data, FV_FLOAT32, block.rows, block.columns, block.pitch, NULL};
}

/* The factor without its first `count` rows (left) or columns (right). */
static inline fv_factor fv_skip(fv_factor factor, int64_t count) {
    factor.data += count * factor.step;
    return factor;
}

/* `narrow` of any count. `from` has whole vectors. */
static inline void fv_narrow_any(const fv_kernels *kernels, void *to, int32_t dtype, const float *from,
                                 float factor, int64_t count) {
    const int64_t whole = count & -FV_MAX_LANES, bytes = fv_dtype_bytes(dtype);
    kernels->narrow(to, dtype, from, factor, whole);
    if (whole == count) return;
    float rest[FV_MAX_LANES];
    kernels->narrow(rest, dtype, from + whole, factor, FV_MAX_LANES);
    memcpy((char *)to + whole * bytes, rest, (size_t)((count - whole) * bytes));
}

/* Asks for memory in the L2 cache. GCC takes a function that only prefetches for one with no effect, and
 * drops its calls unless it is inlined first. */
static inline __attribute__((always_inline)) void fv_prefetch(const void *data, int64_t bytes) {
    for (int64_t at = 0; at < bytes; at += FV_CACHE_LINE) __builtin_prefetch((const char *)data + at, 0, 2);
}

/* Gathered rows defeat the hardware's prefetcher, so a loop over them asks for later ones itself. Rows of a
 * few lines need no help: out-of-order execution reaches several of them at once. */
static inline __attribute__((always_inline)) void fv_prefetch_ahead(const fv_rows *rows, int i) {
    enum { AHEAD = 4 };
    int bytes = rows->columns * fv_dtype_bytes(rows->dtype);
    if (rows->ids && bytes > 4 * FV_CACHE_LINE && i + AHEAD < rows->rows)
        fv_prefetch(fv_row(rows, i + AHEAD), bytes);
}

static inline fv_destination fv_destination_at(fv_destination to, int row, int column) {
    if (!to.data) return to;
    to.data += row * to.row_bytes + column * fv_dtype_bytes(to.dtype);
    to.columns -= column;
    return to;
}

/* Where some rows of a product are summed. Those that are delivered at once take the same place every time,
 * in the L1 cache. */
static inline fv_block fv_row_sums(fv_block product, int row, int most_rows, bool add, fv_destination to) {
    return fv_part(product, to.data && !add ? 0 : row, 0, (int)fv_min(most_rows, product.rows - row),
                   product.columns);
}

/* A few lines between one microkernel and the next arrive while the multipliers are busy. */
static inline __attribute__((always_inline)) void fv_prefetch_destination(fv_destination to, int rows,
                                                                          int column, int columns) {
    const int64_t bytes = fv_dtype_bytes(to.dtype);
    for (int i = 0; to.data && i < rows; i++)
        fv_prefetch(to.data + i * to.row_bytes + column * bytes, columns * bytes);
}
