/* What the parts of Hopper's backward hand to each other. See sm90.cu. */
#pragma once

#include "gpu/tile/key_stage.cuh"
#include "ops/attention_backward/gpu_sums.cuh"

enum {
    /* The query pass stores a slot's weights as a swizzled panel row of ds by head, and then one of p. */
    SLOT_BYTES = 2 * FV_PANEL_ROW_BYTES,
    WEIGHT_TILE_BYTES = FV_TILE_ROWS * SLOT_BYTES,
    /* Before a head block's tiles come its residuals (fv_ds_residual), negated, in q's type and with no
       boost. */
    RESIDUAL_BYTES = 2 * FV_TILE_ROWS,
    /* Longer rows are merged and sorted in windows of this many slots. */
    WINDOW_SLOTS = 2048,
    NO_SLOT = 0xffff,
    /* The sums of 256 columns of this many keys take 16 MiB, which L2 keeps beside the streams through it. */
    RANGE_KEYS = 16384,
    /* Keys that are this many ranges apart count as one. */
    MAX_RANGES = 64,
    /* A group has one item in a range, or one for each of its blocks. */
    RANGE_LISTS = 2
};

/* An entry is a key that one or both head blocks of a pair attend to, and the slot of the window that names
 * it in each. An item is the entries of one window of one pair whose keys lie in one range, padded to whole
 * tiles. */
struct alignas(16) key_item {
    int32_t group; /* pair * windows + window */
    int32_t first;
    int16_t count;
    int16_t first_end,
        second_start; /* the first block has entries [0, first_end), the second [second_start, count) */
    int16_t column;   /* in a task: where its slice starts */
};

struct round_counters {
    int32_t block_tickets;
    int32_t item_tickets[MAX_RANGES], items[MAX_RANGES];
};

/* Consecutive head blocks, starting at an even one, and their stored ds and p. */
struct chunk {
    int32_t first, count;
    char *weights;
};

struct round_params {
    fv_attention_backward_args a;
    fv_gradient_sums sums;
    chunk queries, keys;   /* what each pass works on in this round */
    int64_t block_bytes;   /* of a head block's weights */
    int32_t *entry_keys;   /* [groups][group_entries] */
    uint32_t *entry_slots; /* the same: the first block's in the low half, NO_SLOT for none */
    key_item *items;       /* [ranges][RANGE_LISTS * groups] */
    round_counters *counters, *next_counters;
    int32_t windows, groups, group_entries;
    int32_t ranges;         /* a key's range is key / RANGE_KEYS % MAX_RANGES */
    uint32_t sum_row_bytes; /* as a constant, it would cost each add two more instructions */
};

FV_DEVICE key_item *range_items(const round_params *p, int range) {
    return p->items + (int64_t)range * RANGE_LISTS * p->groups;
}
