/* A warpgroup copies 64 rows from global memory into swizzled panels. Thread t copies chunk t % 8 of each
 * panel for rows t / 8 + 16 * i, so eight lanes read 128 contiguous bytes. */
#pragma once

#include "gpu/ptx/copy.cuh"
#include "gpu/tile/swizzle.cuh"

enum {
    FV_WARPGROUP = 128,
    FV_TILE_ROWS = 64,
    FV_PANEL_COLUMNS = 64,
    FV_PANEL_BYTES = FV_TILE_ROWS * FV_PANEL_ROW_BYTES,
    FV_GATHER_ROWS = 4 /* for each thread */
};

/* A kernel that has no registers to keep what follows from these two defines this as fv_thread_here(). */
#ifndef FV_THREAD
#define FV_THREAD threadIdx.x
#endif

FV_DEVICE int fv_lane() { return (int)(FV_THREAD % 32); }
FV_DEVICE int fv_warp_in_group() { return (int)(FV_THREAD / 32 % 4); }

/* Goes through a shuffle so that the compiler knows it to be the same across a warp. */
FV_DEVICE int fv_uniform(int value) { return __shfl_sync(~0u, value, 0); }

/* Hides where a value came from. The compiler then keeps it in a register rather than read the thread's index
 * again in a loop, which queues behind every access to memory. */
FV_DEVICE uint32_t fv_kept(uint32_t value) { return __shfl_sync(~0u, value, fv_lane()); }

/* Zero, unknown to the compiler. A loop that changes some values this many times never runs, but makes the
 * compiler finish them before it, where it would otherwise put their arithmetic off. */
FV_DEVICE uint32_t fv_never() { return gridDim.y - 1; }

FV_DEVICE int fv_gather_row(int i) { return (int)(threadIdx.x % FV_WARPGROUP / 8) + 16 * i; }
FV_DEVICE int fv_gather_chunk() { return (int)(threadIdx.x % 8); }

/* Where a thread's chunks come from. A row that is not live gives zeros. Addresses are worked out before a
 * buffer is waited for, since the wait's end is when the copies are wanted. */
struct fv_row_sources {
    const char *from[FV_GATHER_ROWS];
    bool live[FV_GATHER_ROWS];
};

/* Makes row `row` of a matrix this thread's i-th. A negative row is not live. */
FV_DEVICE void fv_set_source(fv_row_sources *rows, int i, const char *matrix, uint32_t row_bytes,
                             int32_t row) {
    rows->from[i] = matrix + fv_gather_chunk() * FV_CHUNK_BYTES + (uint64_t)(uint32_t)max(row, 0) * row_bytes;
    rows->live[i] = row >= 0;
}

/* Copies a chunk of one row in panels [FIRST, END). ONCE keeps it from pushing others out of L2. */
template <int FIRST, int END, bool ONCE>
FV_DEVICE void fv_copy_panels(uint32_t to, const char *from, bool live) {
#pragma unroll
    for (int p = FIRST; p < END; p++) {
        if constexpr (ONCE)
            fv_copy_async_once(to + p * FV_PANEL_BYTES, from + p * FV_PANEL_ROW_BYTES, live);
        else
            fv_copy_async(to + p * FV_PANEL_BYTES, from + p * FV_PANEL_ROW_BYTES, live);
    }
}

/* The same for all of a thread's rows. `target` is where its first chunk of panel 0 goes. */
template <int FIRST, int END, bool ONCE>
FV_DEVICE void fv_gather_to(uint32_t target, const fv_row_sources &rows) {
#pragma unroll
    for (int i = 0; i < FV_GATHER_ROWS; i++)
        fv_copy_panels<FIRST, END, ONCE>(target + 16 * i * FV_PANEL_ROW_BYTES, rows.from[i], rows.live[i]);
}

template <int FIRST, int END, bool ONCE = false>
FV_DEVICE void fv_gather(uint32_t tile, const fv_row_sources &rows) {
    fv_gather_to<FIRST, END, ONCE>(tile + fv_swizzle(fv_gather_row(0), fv_gather_chunk()), rows);
}

/* Up to 64 heads of one token: what the tensor cores take as the rows of a product. */
struct fv_head_block {
    int32_t token, first, count;
};

FV_RULE int fv_blocks_per_token(int64_t heads) { return (int)fv_ceil_div(heads, FV_TILE_ROWS); }

FV_DEVICE fv_head_block fv_head_block_at(int32_t index, int heads) {
    static_assert(FV_MAX_HEADS <= 2 * FV_TILE_ROWS, "a token has one or two head blocks");
    int shift = heads > FV_TILE_ROWS;
    int first = (index & shift) * FV_TILE_ROWS;
    return {index >> shift, first, min(heads - first, (int)FV_TILE_ROWS)};
}

/* The block's first row in a [T,H,*] tensor of 16-bit numbers. */
FV_DEVICE char *fv_head_rows(const fv_tensor *t, fv_head_block block) {
    return (char *)t->data + 2 * (block.token * t->stride[0] + block.first * t->stride[1]);
}

FV_DEVICE uint32_t fv_head_bytes(const fv_tensor *t) { return (uint32_t)(2 * t->stride[1]); }

/* A head block's rows, from `column` on. Heads that it lacks are not live. */
FV_DEVICE fv_row_sources fv_head_sources(const fv_tensor *t, fv_head_block block, int column = 0) {
    fv_row_sources rows;
#pragma unroll
    for (int i = 0; i < FV_GATHER_ROWS; i++)
        fv_set_source(&rows, i, fv_head_rows(t, block) + 2 * column, fv_head_bytes(t),
                      fv_gather_row(i) < block.count ? fv_gather_row(i) : -1);
    return rows;
}

/* Brings a head block into L2, with one request where it is contiguous. A thread takes a head. */
FV_DEVICE void fv_prefetch_heads(const fv_tensor *t, fv_head_block block,
                                 int head = (int)(threadIdx.x % FV_WARPGROUP)) {
    int together = t->stride[1] == t->shape[2] ? block.count : 1;
    if (head * together < block.count)
        fv_bulk_prefetch(fv_head_rows(t, {block.token, block.first + head, together}),
                         2 * together * (uint32_t)t->shape[2]);
}
