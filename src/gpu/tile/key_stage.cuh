/* How Hopper's attention kernels get their tiles of 64 keys, and the products that both take over them.
 *
 * Dead slots become zeros. A row with no live slot sends one tile of zeros, so the warps that use tiles have
 * no special case. */
#pragma once

#include "gpu/ptx/wgmma.cuh"
#include "gpu/tile/pipeline.cuh"
#include "gpu/tile/tile_walk.cuh"

enum {
    FV_VALUE_DIM = 512,
    FV_VALUE_PANELS = FV_VALUE_DIM / FV_PANEL_COLUMNS,
    FV_KEY_TILE_BYTES = FV_MAX_DIM / FV_PANEL_COLUMNS * FV_PANEL_BYTES,
    FV_NO_BLOCK = -1,   /* as a tile's `next`: the thread block has no more work */
    FV_SAME_BLOCK = -2, /* this head block has more tiles */
    FV_WINDOW_TILE = -1
};

/* Whether the kernels need no padding for this shape. */
static inline bool fv_fills_key_stage(const fv_attention_inputs *in, const fv_tensor *out) {
    return (in->q.shape[2] == 512 || in->q.shape[2] == 576) && out->shape[2] == FV_VALUE_DIM;
}

/* Ticket n is head block first + n, while that is below `end`. With no counter there are no tickets. */
struct fv_block_queue {
    int32_t *counter;
    int32_t first, end;
};

FV_DEVICE int32_t fv_queued_block(const fv_block_queue *queue, int32_t ticket) {
    return ticket < queue->end - queue->first ? queue->first + ticket : FV_NO_BLOCK;
}

/* Starts  d (+)= heads * tile^T  over panels [FIRST, END). Panel 0 overwrites d. */
template <int TYPE, int FIRST, int END>
FV_DEVICE void fv_start_product(float (&d)[32], uint32_t heads, uint32_t tile) {
    fv_wgmma_fence();
#pragma unroll
    for (int k = 4 * FIRST; k < 4 * END; k++) {
        uint32_t offset = k / 4 * FV_PANEL_BYTES + k % 4 * 32;
        fv_wgmma<TYPE, 64, false, false>(d, fv_descriptor_advance(fv_descriptor(heads), offset),
                                         fv_descriptor_advance(fv_descriptor(tile), offset), k > 0);
    }
    fv_wgmma_commit();
}

/* Step k of a tile's columns, from `panel` on, as the b operand of a product that sums over its keys. */
FV_DEVICE uint64_t fv_key_step(uint32_t tile, int panel, int k) {
    return fv_descriptor_advance(fv_descriptor(tile, FV_PANEL_BYTES),
                                 panel * FV_PANEL_BYTES + 16 * k * FV_PANEL_ROW_BYTES);
}
