/* What the parts of Hopper's backward hand to each other. See sm90.cu. */
#pragma once

#include "gpu/tile/key_feed.cuh"
#include "ops/attention_backward/gpu_sums.cuh"

enum {
    /* The query pass stores each tile of slots as two swizzled panels, [slot][head]: ds, then p. */
    WEIGHT_TILE_BYTES = 2 * FV_PANEL_BYTES,
    /* Before a head block's tiles come its residuals (fv_ds_residual), negated, in q's type and with no
       boost. */
    RESIDUAL_BYTES = 2 * FV_TILE_ROWS,
    /* Longer rows are merged and sorted in windows of this many slots. */
    WINDOW_SLOTS = 2048,
    NO_SLOT = 0xffff,
    /* Keys that are this many ranges apart share a list. */
    MAX_RANGES = 64
};

/* A key that one or both head blocks of a pair attend to, and the slot of the window that names it in each.
 */
struct alignas(8) key_entry {
    int32_t key;
    uint32_t slots; /* the first block's in the low half; NO_SLOT for none */
};

/* The entries of one window of one pair whose keys lie in one range. */
struct alignas(16) key_item {
    int32_t group; /* pair * windows + window */
    int32_t first, count;
    int32_t users; /* bit b: block b of the pair is among them */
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
    chunk queries, keys; /* what each pass works on in this round */
    int64_t block_bytes; /* of a head block's weights */
    key_entry *entries;  /* [groups][group_entries] */
    key_item *items;     /* [ranges][groups] */
    round_counters *counters, *next_counters;
    int32_t windows, groups, group_entries;
    int32_t range_shift, ranges; /* a key's range is (key >> range_shift) % MAX_RANGES */
    int32_t key_pass_blocks;     /* thread blocks that start with the key pass */
    bool slices_together;        /* an item's two wide slices run at the same time */
    int32_t policy;
};
