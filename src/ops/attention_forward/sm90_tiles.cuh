/* How tiles reach Hopper's forward. A tile travels in PARTS parts of its columns, so that products start
 * before it has all landed and refilling starts before they end. */
#pragma once

#include "gpu/tile/key_stage.cuh"

/* Comes with a tile's first part. */
struct alignas(16) fv_tile_note {
    uint64_t live; /* a bit for each slot */
    int32_t tile;  /* its slots start at 64 * tile; FV_WINDOW_TILE past those of kv */
    int32_t next;  /* the head block of the next tile, FV_NO_BLOCK or FV_SAME_BLOCK */
};

template <int PARTS>
struct fv_key_stage {
    fv_tile_note note[2]; /* by use % 2, so that one can be written before the stage is free */
    fv_pipe part[PARTS];
};

/* Where a part starts. The last one also has the panel past the values, if there is one. Parts past an
 * instance's panels are not sent. */
template <int PARTS, int PANELS>
FV_DEVICE constexpr int fv_part_panel(int part) {
    int panel = part * FV_VALUE_PANELS / PARTS;
    return part < PARTS && panel < PANELS ? panel : PANELS;
}

/* Writes the note of the walk's tile and moves on. After a row's last tile it draws the next head block.
 * Returns the note's `next`. */
FV_DEVICE int32_t fv_take_tile(fv_tile_note *note, fv_tile_walk *walk, const fv_attention_inputs *in,
                               const fv_block_queue *queue, fv_tickets *tickets) {
    bool writer = threadIdx.x % FV_WARPGROUP == 0;
    if (writer) note->live = walk->live, note->tile = fv_walk_in_window(walk) ? FV_WINDOW_TILE : walk->tile;
    int32_t next = FV_SAME_BLOCK;
    fv_walk_advance(walk, in);
    if (!walk->live)
        next = queue->counter ? fv_queued_block(queue, fv_draw_ticket(tickets, queue->counter)) : FV_NO_BLOCK;
    if (writer) note->next = next;
    return next;
}

/* The columns of q and kv that an instance takes. Those past `dim` become zeros, unless it is EXACT. If it is
 * SWAPPED, the first panel changes places with the one past the values. */
enum { FV_EXACT, FV_PADDED, FV_SWAPPED };

template <int FIRST, int END, int COLUMNS, bool ONCE = false>
FV_DEVICE void fv_gather_columns(uint32_t tile, const fv_row_sources &rows, int dim) {
    if constexpr (COLUMNS != FV_EXACT) {
        uint32_t target = tile + fv_swizzle(fv_gather_row(0), fv_gather_chunk());
#pragma unroll
        for (int p = FIRST; p < END; p++) {
            bool swapped = COLUMNS == FV_SWAPPED && p % FV_VALUE_PANELS == 0;
            int column = (swapped ? FV_VALUE_PANELS - p : p) * FV_PANEL_COLUMNS;
            bool inside = 8 * fv_gather_chunk() < dim - column;
#pragma unroll
            for (int i = 0; i < FV_GATHER_ROWS; i++)
                fv_copy_async(target + p * FV_PANEL_BYTES + 16 * i * FV_PANEL_ROW_BYTES,
                              rows.from[i] + 2 * column, rows.live[i] && inside);
        }
    } else {
        fv_gather<FIRST, END, ONCE>(tile, rows);
    }
}

/* Sends a tile's parts from PART on. */
template <int PANELS, int COLUMNS, int PARTS, int PART = 0>
FV_DEVICE void fv_send_tile(fv_key_stage<PARTS> *stage, uint32_t use, uint32_t tile,
                            const fv_row_sources &rows, int dim) {
    fv_pipe_reserve(&stage->part[PART], use);
    fv_gather_columns<fv_part_panel<PARTS, PANELS>(PART), fv_part_panel<PARTS, PANELS>(PART + 1), COLUMNS>(
        tile, rows, dim);
    fv_pipe_send(&stage->part[PART]);
    if constexpr (PART == 0) fv_pipe_post(&stage->part[0]);
    if constexpr (fv_part_panel<PARTS, PANELS>(PART + 1) < PANELS)
        fv_send_tile<PANELS, COLUMNS, PARTS, PART + 1>(stage, use, tile, rows, dim);
}

/* Starts the scores' product over a stage's parts, each as it lands. The caller has waited for part 0. */
template <int TYPE, int PANELS, int PARTS, int PART = 0>
FV_DEVICE void fv_start_scores(float (&d)[32], fv_key_stage<PARTS> *stage, uint32_t use, uint32_t heads,
                               uint32_t tile) {
    if constexpr (PART > 0) fv_pipe_await(&stage->part[PART], use);
    fv_start_product<TYPE, fv_part_panel<PARTS, PANELS>(PART), fv_part_panel<PARTS, PANELS>(PART + 1)>(
        d, heads, tile);
    if constexpr (fv_part_panel<PARTS, PANELS>(PART + 1) < PANELS)
        fv_start_scores<TYPE, PANELS, PARTS, PART + 1>(d, stage, use, heads, tile);
}
