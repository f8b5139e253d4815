/* How a GPU divides the indexer's backward.
 *
 * An item is a tile of queries, whose dq is summed over tiles of keys, or a tile of keys, whose dk is summed
 * over tiles of queries. One tile by another is a step. Only the device knows how many steps an item has, so
 * a small kernel first lays all items end to end, and each block takes an equal share of that line. The
 * shares depend on the ranges and on the number of blocks alone, and so do the results' bits. */
#pragma once

#include "foveal/dense_loss.h"
#include "gpu/ptx/launch.cuh"
#include "rules/ranges.h"

enum {
    FV_KEY_STEP = 2,         /* the cost of a step where keys are held, in products */
    FV_QUERY_STEP = 3,       /* and where queries are */
    FV_ITEM_OVERHEAD = 4,    /* what an item costs besides its steps */
    FV_LEAST_SHARE = 12,     /* below this, adding up the shares costs more than sharing saves */
    FV_SUMMING_WARPS = 8,    /* in a block; each has 16 rows */
    FV_LEAST_TILE_HEADS = 16 /* so that a warp's rows, and 16 columns, are of one query */
};

struct fv_backward_plan {
    fv_indexer_scores_backward_args a;
    fv_ranges ranges;
    int shift; /* a query takes 1 << shift rows of a tile */
    int query_tiles, items, blocks;
    fv_range *spans; /* [items] the keys that a tile of queries sees, or the tiles that see a tile of keys */
    int64_t *begins; /* [items + 1] where each lies on the line */
    float4 *shares;  /* [blocks, 2] the sums of a block's first and last item, if others have a part in it */
    uint32_t *arrivals; /* [blocks, warps] at the item that begins last in a block's share */
    uint32_t *largest; /* float16 only: the bits of the largest d_scores, and of the largest times a weight */
};

size_t fv_backward_workspace(const void *args, const fv_device *device);

/* Queues all that comes before the products. */
fv_status fv_plan_backward(const fv_indexer_scores_backward_args *args, const fv_call *call,
                           fv_backward_plan *plan);
