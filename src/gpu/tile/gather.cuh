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

FV_DEVICE int fv_lane() { return (int)(threadIdx.x % 32); }
FV_DEVICE int fv_warp_in_group() { return (int)(threadIdx.x / 32 % 4); }

/* Goes through a shuffle so that the compiler knows it to be the same across a warp. */
FV_DEVICE int fv_uniform(int value) { return __shfl_sync(~0u, value, 0); }

FV_DEVICE int fv_gather_row(int i) { return (int)(threadIdx.x % FV_WARPGROUP / 8) + 16 * i; }
FV_DEVICE int fv_gather_chunk() { return (int)(threadIdx.x % 8); }

/* Where this thread's chunk of its i-th row goes. */
FV_DEVICE uint32_t fv_gather_target(uint32_t panel, int i) {
    return panel + fv_swizzle(fv_gather_row(0), fv_gather_chunk()) + i * 16 * FV_PANEL_ROW_BYTES;
}

/* Copies PANELS panels of row `row` of a matrix as this thread's i-th row. A negative row gives zeros. */
template <int PANELS>
FV_DEVICE void fv_gather(uint32_t panels, int i, const char *matrix, uint32_t row_bytes, int32_t row) {
    const char *from =
        matrix + (uint64_t)(uint32_t)max(row, 0) * row_bytes + fv_gather_chunk() * FV_CHUNK_BYTES;
#pragma unroll
    for (int p = 0; p < PANELS; p++)
        fv_copy_async(fv_gather_target(panels + p * FV_PANEL_BYTES, i), from + p * FV_PANEL_ROW_BYTES,
                      row >= 0);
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

/* Copies PANELS panels of a head block, from `column` on. Heads that it lacks become zeros. */
template <int PANELS>
FV_DEVICE void fv_gather_heads(uint32_t panels, const fv_tensor *t, fv_head_block block, int column) {
    const char *rows = fv_head_rows(t, block) + 2 * column;
#pragma unroll 1
    for (int i = 0; i < FV_GATHER_ROWS; i++) {
        int head = fv_gather_row(i);
        fv_gather<PANELS>(panels, i, rows, fv_head_bytes(t), head < block.count ? head : -1);
    }
}

/* Brings a head block into L2. */
FV_DEVICE void fv_prefetch_heads(const fv_tensor *t, fv_head_block block) {
    int head = (int)(threadIdx.x % FV_WARPGROUP);
    if (head < block.count)
        fv_bulk_prefetch(fv_head_rows(t, block) + (uint64_t)head * fv_head_bytes(t),
                         2 * (uint32_t)t->shape[2]);
}
