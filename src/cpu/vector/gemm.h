/* The tile GEMM in float32. The microkernel broadcasts the left factor's elements, so that one may have any
 * strides, and keeps 6 rows of WIDE vectors in registers. Every element is summed in a fixed order. */
#pragma once

#include "cpu/vector/rows.h"

/* Keeps a strip of the right factor, WIDE vectors across, within the L1 cache. */
enum { DEPTH_BLOCK = 24 * 1024 / (WIDE * sizeof(floats)) };

INLINE void load_plain(int32_t dtype, fv_block to, fv_rows source) {
    source.dtype = dtype;
    for (int i = 0; i < to.rows; i++) {
        fv_prefetch_ahead(&source, i);
        const char *from = fv_row(&source, i);
        for (int j = 0; j < to.columns; j += LANES) store(fv_block_row(to, i) + j, load_as(dtype, from, j));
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
        tile->right_t = (fv_factor){(const char *)block.data, size, block.pitch * size, 0};
    }
    if (tile->roles == FV_RIGHT_T) return;
    if (source.dtype != FV_FLOAT32 || source.ids || tile->roles & FV_RIGHT) {
        fv_block block = fv_take_block(&arena, source.rows, source.columns);
        WITH_CONSTANT_TYPE(source.dtype, load_plain, block, source);
        source = fv_block_rows(block);
    }
    tile->left = (fv_factor){source.data, source.stride * size, size, 0};
    tile->left_t = tile->right = (fv_factor){source.data, size, source.stride * size, 0};
}

INLINE void load_folded(int fold, fv_tile *tile, fv_rows source) {
    float *folded = (float *)tile->memory, row[FV_MAX_DIM];
    for (int i = 0; i < LANES / fold; i++) {
        if (i < source.rows) widen(row, fv_row(&source, i), source.dtype, source.columns, 1);
        for (int k = 0; k < source.columns / fold; k++)
            memcpy(folded + k * LANES + i * fold, row + k * fold, (size_t)fold * sizeof *row);
    }
    tile->right_t = (fv_factor){tile->memory, 0, sizeof(floats), fold};
}

/* A product with few columns would leave most lanes idle, so they take further steps of depth. */
KERNEL void load_tile_folding(fv_tile *tile, fv_rows source) {
    if (tile->roles != FV_RIGHT_T)
        load_tile(tile, source);
    else if (source.rows <= LANES / 4)
        load_folded(4, tile, source);
    else
        load_folded(2, tile, source);
}

/* A strip of the product, and the part of the sum that goes into it. */
typedef struct {
    fv_block product;
    fv_factor left, right;
    int depth;
    bool add;
} strip;

INLINE void microkernel(int rows, int64_t vectors, int fold, const strip *s, int first_row) {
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
            floats x = repeat((const float *)(left + r * s->left.step), fold);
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
            for (int lanes = fold; lanes > 1; lanes /= 2) sums[r][v] = add_pairs(sums[r][v]);
            float *at = product + r * pitch + v * LANES;
            store(at, add ? load(at) + sums[r][v] : sums[r][v]);
        }
    }
}

INLINE void multiply_strip(int vectors, int fold, const strip *s) {
    /* Narrow strips take more rows, to have enough sums in flight. */
    const int most = vectors == WIDE ? 6 : 8;
    int row = 0, rows = s->product.rows;
    for (; rows - row >= most && rows - row != most + 2; row += most)
        microkernel(most, vectors, fold, s, row);
    for (; rows - row >= 4; row += 4) microkernel(4, vectors, fold, s, row);
    for (; rows - row >= 2; row += 2) microkernel(2, vectors, fold, s, row);
    if (row < rows) microkernel(1, vectors, fold, s, row);
}

KERNEL void multiply(fv_block product, fv_factor left, fv_factor right, int depth, bool add) {
    if (right.fold) {
        left.depth_step *= right.fold;
        depth /= right.fold;
    }
    int block = depth <= DEPTH_BLOCK ? depth : (int)fv_ceil_div(depth, fv_ceil_div(depth, DEPTH_BLOCK));
    for (int k = 0; k < depth; k += block) {
        strip s = {product, left, right, (int)fv_min(block, depth - k), add || k > 0};
        s.left.data += k * left.depth_step;
        s.right.data += k * right.depth_step;
        for (int rest = product.columns / LANES; rest > 0;) {
            int64_t vectors = rest >= WIDE ? WIDE : rest >= WIDE / 2 ? WIDE / 2 : 1;
            if (right.fold == 4)
                multiply_strip(1, 4, &s);
            else if (right.fold == 2)
                multiply_strip(1, 2, &s);
            else if (vectors == WIDE)
                multiply_strip(WIDE, 1, &s);
            else if (vectors == 1)
                multiply_strip(1, 1, &s);
            else
                multiply_strip(WIDE / 2, 1, &s);
            s.product.data += vectors * LANES;
            s.right = fv_skip(s.right, vectors * LANES);
            rest -= (int)vectors;
        }
    }
}

enum { TILE_KEYS = 96 };
static const fv_gemm float32_gemm = {load_tile, multiply, FV_FLOAT32, TILE_KEYS};
static const fv_gemm folding_gemm = {load_tile_folding, multiply, FV_FLOAT32, TILE_KEYS};
