/* The tile GEMM in float32. The microkernel broadcasts the left factor's elements, so that one may have any
 * strides, and keeps 6 rows of WIDE vectors in registers. Every element is summed in order of depth. */
#pragma once

#include "cpu/vector/rows.h"

/* Keeps a strip of the right factor, WIDE vectors across, within the L1 cache. */
enum { DEPTH_BLOCK = 24 * 1024 / (WIDE * sizeof(floats)) };

INLINE void load_plain(int32_t dtype, fv_block to, const fv_rows *source) {
    for (int i = 0; i < to.rows; i++) {
        fv_prefetch_ahead(source, i);
        widen_as(dtype, fv_block_row(to, i), fv_row(source, i), to.columns, 1);
    }
}

INLINE void load_transposed(int32_t dtype, fv_block to, const fv_rows *source) {
    for (int i = 0; i < to.columns; i += LANES) {
        /* The last row stands in for missing ones, whose products nobody reads. */
        const char *rows[LANES];
        for (int r = 0; r < LANES; r++) rows[r] = fv_row(source, (int)fv_min(i + r, to.columns - 1));
        for (int j = 0; j < to.rows; j += LANES) {
            floats square[LANES];
            UNROLL for (int r = 0; r < LANES; r++) { square[r] = load_as(dtype, rows[r], j); }
            store_transposed(to, j, i, square);
        }
    }
}

KERNEL void load_tile(fv_tile *tile, fv_rows source) {
    const int64_t size = sizeof(float);
    fv_arena arena = {tile->memory, 0};
    if (tile->roles & FV_RIGHT_T) {
        fv_block block = fv_take_block(&arena, source.columns, source.rows);
        WITH_CONSTANT_TYPE(source.dtype, load_transposed, block, &source);
        tile->right_t = (fv_factor){(const char *)block.data, size, block.pitch * size};
    }
    if (tile->roles == FV_RIGHT_T) return;
    if (source.dtype != FV_FLOAT32 || source.ids || tile->roles & FV_RIGHT) {
        fv_block block = fv_take_block(&arena, source.rows, source.columns);
        WITH_CONSTANT_TYPE(source.dtype, load_plain, block, &source);
        source = fv_block_rows(block);
    }
    tile->left = (fv_factor){source.data, source.stride * size, size};
    tile->left_t = tile->right = (fv_factor){source.data, size, source.stride * size};
}

/* A strip of the product, and the part of the sum that goes into it. */
typedef struct {
    fv_block product;
    fv_factor left, right;
    int depth;
    bool add;
} strip;

INLINE void microkernel(int rows, int64_t vectors, const strip *s, int first_row) {
    float *product = fv_block_row(s->product, first_row);
    const int64_t pitch = s->product.pitch;
    floats sums[8][WIDE];
    UNROLL for (int r = 0; r < rows; r++) {
        UNROLL for (int64_t v = 0; v < vectors; v++) { sums[r][v] = (floats){0}; }
    }
    const char *left = fv_skip(s->left, first_row).data, *right = s->right.data;
    _Pragma("GCC unroll 4") for (int k = s->depth; k > 0; k--) {
        floats across[WIDE];
        UNROLL for (int64_t v = 0; v < vectors; v++) { across[v] = load((const float *)right + v * LANES); }
        UNROLL for (int r = 0; r < rows; r++) {
            floats x = splat(*(const float *)(left + r * s->left.step));
            UNROLL for (int64_t v = 0; v < vectors; v++) {
                sums[r][v] = multiply_add(x, across[v], sums[r][v]);
            }
        }
        left += s->left.depth_step;
        right += s->right.depth_step;
    }
    const bool add = s->add;
    UNROLL for (int r = 0; r < rows; r++) {
        UNROLL for (int64_t v = 0; v < vectors; v++) {
            float *at = product + r * pitch + v * LANES;
            store(at, add ? load(at) + sums[r][v] : sums[r][v]);
        }
    }
}

INLINE void multiply_strip(int vectors, const strip *s) {
    /* Narrow strips take more rows, to have enough sums in flight. */
    const int most = vectors == WIDE ? 6 : 8;
    int row = 0, rows = s->product.rows;
    for (; rows - row >= most && rows - row != most + 2; row += most) microkernel(most, vectors, s, row);
    for (; rows - row >= 4; row += 4) microkernel(4, vectors, s, row);
    for (; rows - row >= 2; row += 2) microkernel(2, vectors, s, row);
    if (row < rows) microkernel(1, vectors, s, row);
}

KERNEL void multiply(fv_block product, fv_factor left, fv_factor right, int depth, bool add) {
    int block = (int)fv_ceil_div(depth, fv_ceil_div(depth, DEPTH_BLOCK));
    for (int k = 0; k < depth; k += block) {
        strip s = {product, left, right, (int)fv_min(block, depth - k), add || k > 0};
        s.left.data += k * left.depth_step;
        s.right.data += k * right.depth_step;
        for (int rest = product.columns / LANES; rest > 0;) {
            int64_t vectors = rest >= WIDE ? WIDE : rest >= 2 ? 2 : 1;
            if (vectors == WIDE)
                multiply_strip(WIDE, &s);
            else if (WIDE > 2 && vectors == 2)
                multiply_strip(2, &s);
            else
                multiply_strip(1, &s);
            s.product.data += vectors * LANES;
            s.right = fv_skip(s.right, vectors * LANES);
            rest -= (int)vectors;
        }
    }
}

static const fv_gemm float32_gemm = {load_tile, multiply, FV_FLOAT32, 96};
