/* Copies a stage of an operand, 64 values of each of a tile's rows, into shared memory with cp.async. What
 * lies outside the expert's matrix becomes zeros. In shared memory a stage is made of lines:
 *
 *     bfloat16         a row in each; swizzled panels
 *     FP4 and FP8      a row in each, 32 or 64 bytes; not swizzled
 *     transposed       128 bytes of rows in each, for one step along the sum; swizzled panels of 64 lines */
#pragma once

#include "ops/grouped_gemm/gpu.cuh"

enum { FV_RIGHT_STAGE_BYTES = FV_RIGHT_ROWS * FV_PANEL_ROW_BYTES };

FV_RULE constexpr int fv_left_data_bytes(int bits) { return FV_LEFT_ROWS * FV_STAGE_DEPTH / 8 * bits; }

/* A packed stage comes with a word of scales for each row, laid out as a tile of blocked scales. */
FV_RULE constexpr int fv_left_stage_bytes(int bits) {
    return fv_left_data_bytes(bits) + (bits < 16 ? FV_SCALE_TILE_BYTES : 0);
}

/* The part of an expert's matrix that a tile takes. */
struct fv_cut {
    int first_row, end_row, depth;
};

FV_DEVICE fv_cut fv_left_cut(const fv_product &p, const fv_tile &tile) {
    return {tile.left_row, p.left_layout.rows, tile.depth};
}

/* An expanded stage is whole: the expansion padded it, and shuffled it. */
FV_DEVICE fv_cut fv_right_cut(const fv_product &p, const fv_tile &tile) {
    return {tile.right_row, tile.right_row + tile.right_rows,
            fv_is_packed(&p) && tile.depth ? fv_stage_count(tile.depth) * FV_STAGE_DEPTH : tile.depth};
}

/* A thread's share of copying a cut. A lone warp issues an instruction every few clocks at best, so all that
 * is the same for every stage is worked out here. */
struct fv_cursor {
    const char *from; /* the thread's first 16 bytes of the next stage */
    int64_t pitch;
    int rows, depth; /* that are left, counted from those bytes */
    bool whole;      /* every 16 bytes are aligned, and either inside the matrix or outside it */
};

template <int BITS>
FV_DEVICE bool fv_crosses_rows(const fv_layout &layout) {
    return BITS > 4 && layout.transposed;
}

/* `thread` counts the threads that share the work. */
template <int BITS>
FV_DEVICE fv_cursor fv_start_cursor(fv_slab slab, const fv_layout &layout, fv_cut cut, int thread) {
    constexpr int VALUES = 128 / BITS, CHUNKS = FV_STAGE_DEPTH / VALUES;
    const bool across = fv_crosses_rows<BITS>(layout);
    const int row = cut.first_row + (across ? thread % 8 * VALUES : thread / CHUNKS),
              value = across ? thread / 8 : thread % CHUNKS * VALUES;
    const int64_t stored = fv_stored_row(row, layout.ups);
    return {slab.data +
                (across ? value * slab.pitch + stored * BITS / 8 : stored * slab.pitch + value * BITS / 8),
            slab.pitch, cut.end_row - row, cut.depth - value,
            (((uintptr_t)slab.data | (uintptr_t)slab.pitch) & 15) == 0 &&
                (across ? cut.end_row : cut.depth) % VALUES == 0};
}

/* `count` is the values from `from` on, in the direction in which they are contiguous. */
template <int BITS, bool WHOLE>
FV_DEVICE void fv_copy_chunk(char *to, const char *from, bool live, int count) {
    if constexpr (WHOLE) {
        fv_copy_async(fv_shared_address(to), from, live);
    } else {
        *(uint4 *)to = make_uint4(0, 0, 0, 0);
#pragma unroll 2
        for (int i = 0; live && i < min(count, 128 / BITS) * BITS / 8; i++) to[i] = from[i];
    }
}

template <int THREADS, int BITS, int ROWS, bool WHOLE>
FV_DEVICE void fv_copy_along_rows(char *to, fv_cursor c, int ups, int thread) {
    constexpr int CHUNKS = BITS / 2, LINES = THREADS / CHUNKS;
    const int rows = c.depth > 0 ? c.rows : 0;
    const uint32_t own = BITS == 16 ? fv_swizzle(thread / 8, thread % 8) : thread * FV_CHUNK_BYTES;
    /* From the last line before a run, or a pair of runs, to the first in it. */
    const int64_t step = LINES * c.pitch;
    const int64_t to_run =
        (fv_stored_row(FV_GLU_RUN, ups) - fv_stored_row(FV_GLU_RUN - LINES % 64, ups)) * c.pitch;
    const int64_t to_pair =
        (fv_stored_row(2 * FV_GLU_RUN, ups) - fv_stored_row(2 * FV_GLU_RUN - LINES % 128, ups)) * c.pitch;
#pragma unroll(WHOLE ? ROWS / LINES : 1)
    for (int line = 0; line < ROWS; line += LINES) {
        const uint32_t place = BITS == 16 ? own ^ line % 8 * FV_CHUNK_BYTES : own;
        fv_copy_chunk<BITS, WHOLE>(to + place + line * CHUNKS * FV_CHUNK_BYTES, c.from, line < rows, c.depth);
        c.from += (line + LINES) % FV_GLU_RUN ? step : (line + LINES) % (2 * FV_GLU_RUN) ? to_run : to_pair;
    }
}

template <int THREADS, int BITS, int ROWS, bool WHOLE>
FV_DEVICE void fv_copy_across_rows(char *to, fv_cursor c, int ups, int thread) {
    constexpr int LINES = THREADS / 8, PANEL_ROWS = 8 * FV_PANEL_ROW_BYTES / BITS;
    const uint32_t own = fv_swizzle(thread / 8, thread % 8);
#pragma unroll(WHOLE ? ROWS / PANEL_ROWS : 1)
    for (int row = 0; row < ROWS; row += PANEL_ROWS, to += FV_PANEL_BYTES) {
        const char *from = c.from + fv_stored_row(row, ups) * BITS / 8;
        const int depth = row < c.rows ? c.depth : 0;
#pragma unroll(WHOLE ? FV_STAGE_DEPTH / LINES : 1)
        for (int line = 0; line < FV_STAGE_DEPTH; line += LINES, from += LINES * c.pitch) {

            fv_copy_chunk<BITS, WHOLE>(to + (own ^ line % 8 * FV_CHUNK_BYTES) + line * FV_PANEL_ROW_BYTES,
                                       from, line < depth, c.rows - row);
        }
    }
}

template <int BITS>
FV_DEVICE void fv_skip_stages(fv_cursor *c, const fv_layout &layout, int stages) {
    c->from += stages * (fv_crosses_rows<BITS>(layout) ? FV_STAGE_DEPTH * c->pitch : layout.advance);
    c->depth -= stages * FV_STAGE_DEPTH;
}

/* Copies the next stage. Unless the cursor is whole, that is by ordinary stores, and slow. */
template <int THREADS, int BITS, int ROWS>
FV_DEVICE void fv_copy_stage(char *to, fv_cursor *c, const fv_layout &layout, int thread) {
    const int ups = ROWS == FV_LEFT_ROWS ? layout.ups : 0;
    if (!fv_crosses_rows<BITS>(layout)) {
        if (c->whole)
            fv_copy_along_rows<THREADS, BITS, ROWS, true>(to, *c, ups, thread);
        else
            fv_copy_along_rows<THREADS, BITS, ROWS, false>(to, *c, ups, thread);
    } else if constexpr (BITS > 4 && ROWS >= FV_LEFT_ROWS) {
        if (c->whole)
            fv_copy_across_rows<THREADS, BITS, ROWS, true>(to, *c, ups, thread);
        else
            fv_copy_across_rows<THREADS, BITS, ROWS, false>(to, *c, ups, thread);
    }
    fv_skip_stages<BITS>(c, layout, 1);
}

/* Where the scales of a cut's row start, or NULL if it has none. */
FV_DEVICE const uint8_t *fv_row_scales(const uint8_t *scales, const fv_layout &layout, fv_cut cut, int line) {
    const int row = cut.first_row + line, blocks = (int)((uint32_t)(cut.depth + layout.block_length - 1) >>
                                                         (4 + layout.block_length / 32));
    return scales && row < cut.end_row && blocks > 0
               ? scales + fv_blocked_offset(fv_stored_row(row, layout.ups), 0, blocks)
               : NULL;
}

/* From a row's first scale to its word in a stage. A word holds four, so with blocks of 32 two stages share
 * it. */
template <int BITS>
FV_DEVICE int64_t fv_scale_distance(const fv_layout &layout, int stage) {
    return (int64_t)(stage >> (BITS == 8 ? 1 : layout.block_length / 32)) * FV_SCALE_TILE_BYTES;
}

FV_DEVICE uint32_t fv_scale_word(int line) { return (uint32_t)fv_blocked_offset(line % FV_LEFT_ROWS, 0, 0); }

template <int BITS>
FV_DEVICE void fv_copy_scales(char *to, const uint8_t *row_scales, const fv_layout &layout, int stage,
                              int line) {
    const uint8_t *from = row_scales ? row_scales + fv_scale_distance<BITS>(layout, stage) : NULL;
    fv_copy_word_async(fv_shared_address(to) + fv_scale_word(line), from, row_scales != NULL);
}
