/* Keeps the thread blocks at one place in their rows.
 *
 * Once the sums and kv outgrow L2, a key's row is there only if another multiprocessor has just used it. Ids
 * ascend, so that holds where all are at the same tile. But they should not all change rows at once, which
 * leaves the path to L2 idle. So there is a timetable, in which a tile takes one unit of time. Head blocks
 * start at even intervals, each with the tile that the others are at, and wrap round. A row that has more
 * or fewer tiles than the timetable is stretched to fit.
 *
 * Within a unit, thread blocks are due at different moments, so that their requests reach device memory
 * evenly.
 *
 * A counter of the steps that all have taken tells the time. A thread block that is early waits, but not for
 * long. The order of a row's tiles depends on the timetable alone, and no result on the waits. */
#pragma once

#include "gpu/tile/gather.cuh"

enum {
    TILE_PARTS = 3, /* the key warps count their steps this often */
    TILE_STEPS = 256 * TILE_PARTS,
    MOST_TILES = 4096,
    ROW_CHANGE = 1, /* the time that it takes */
    MOST_POLLS = 32
};

/* The slack is how early a tile may start. Less keeps more in L2, but leaves thread blocks waiting for each
 * other. So it goes by the load: the share of L2 that one unit of time fills with keys that are new in the
 * lap. */
#define FIRST_SLACK 1.0f
#define CROWDED_LOAD 0.15f /* which allows a slack of one unit */

FV_DEVICE float slack_at(float load) { return fminf(fmaxf(__fdividef(CROWDED_LOAD, load), 0.7f), 4); }

struct pace_params {
    uint32_t *steps;
    int32_t tiles;  /* what each head block counts as, whatever it has */
    int32_t least;  /* a row of fewer does not wait: it is of a document's start, and its keys fit L2 */
    int32_t period; /* its time, with the change of rows */
    int32_t last;   /* the last wave of head blocks starts here; none of it waits */
    float rate;     /* steps in a unit of time */
    float lead;     /* the counter reads rate * (time - lead) when a tile is due */
    float load;     /* if every key is new */
};

/* The tokens of a block are taken to share most of their keys. */
static inline pace_params plan_pace(uint32_t *steps, int32_t grid, int32_t blocks, int64_t slots, int tokens,
                                    float tile_load) {
    int64_t token_tiles = fv_clamp(fv_ceil_div(slots, FV_TILE_ROWS), 1, MOST_TILES);
    int32_t tiles = (int32_t)(token_tiles * (tokens + 2) / 3), period = tiles + ROW_CHANGE;
    return {steps,
            tiles,
            (int32_t)fv_ceil_div(3 * token_tiles, 4),
            period,
            tiles > 1 && blocks > 2 * grid ? blocks - grid : 0,
            (float)TILE_STEPS * (float)grid * (float)tiles / (float)period,
            (float)tiles / 2 - 0.5f,
            (float)grid * tile_load};
}

struct timetable_entry {
    int32_t first_tile;
    int32_t weight; /* the steps that each tile counts as */
    uint32_t lap;   /* counts the timetable's passes through a row's tiles, from 1 */
    uint32_t due;   /* the count at which the first tile is due; it wraps round */
};

FV_DEVICE timetable_entry look_up(const pace_params *pace, int32_t index, int32_t row_tiles) {
    if (!pace->last || !row_tiles) return {0, TILE_STEPS, 1, 0};
    uint32_t wave = index / gridDim.x, start = (index - wave * gridDim.x) * pace->period / gridDim.x;
    uint32_t shift = wave * ROW_CHANGE + start;
    int32_t weight = TILE_STEPS * pace->tiles / row_tiles;
    return {min((int32_t)(shift % pace->tiles) * TILE_STEPS / max(weight, 1), row_tiles - 1), weight,
            wave + shift / pace->tiles + 1,
            wave * gridDim.x * pace->tiles * TILE_STEPS +
                (int32_t)(pace->rate * ((float)start - pace->lead))};
}

/* For one lane. `zero` hides that the address is the same in all, or they would vote to share the add. */
FV_DEVICE void count_steps(const pace_params *pace, int32_t steps, uint32_t zero = 0) {
    atomicAdd(pace->steps + zero, (uint32_t)steps);
}

/* Waits until a row's `nth` tile may start. */
FV_DEVICE void keep_pace(const pace_params *pace, const timetable_entry &entry, int32_t nth, float slack) {
    /* Multiples of the golden ratio spread evenly. Partners get the same. */
    float moment = (float)((blockIdx.x >> 1) * 0x9e3779b9) * 0x1p-32f;
    uint32_t due =
        entry.due +
        (int32_t)(pace->rate * ((1.0f / TILE_STEPS) * (float)(nth * entry.weight) + moment - slack));
#pragma unroll 1
    for (int poll = 0; poll < MOST_POLLS && (int32_t)(due - *(volatile uint32_t *)pace->steps) > 0; poll++)
        __nanosleep(200);
}
