/* The warp that asks L2 for the sums of a tile's keys, before the adds come. See sm90.cu.
 *
 * An add that misses L2 holds up all that follow it. Asking costs time too, so a key is asked for once in
 * each lap of the timetable, by the first thread block that meets it. How many keys are new sets the slack.
 */
#pragma once

#include "ops/attention_backward/sm90_state.cuh"

enum { NO_MORE_LAPS = -1 };

/* For the warp that orders the tiles. It returns once the order before has been read. */
FV_DEVICE void request_prefetch(tile_order *order, int32_t lap) {
    if (fv_lane() == 0) order->lap = lap;
    fv_barrier_sync(PREFETCH, 64);
}

/* All thread blocks count their slots in the low word of a tally, and the new keys among them in the high
 * one. */
struct load_gauge {
    fv_word last_tally;
    uint32_t fresh;
    float slack;
};

enum { REPORT_TILES = 8, REPORT_SLOTS = REPORT_TILES * FV_TILE_ROWS, LEAST_REPORTS = 64 };

FV_DEVICE void report_load(const backward_params *p, load_gauge *gauge) {
    fv_word tally = atomicAdd(p->tally, (fv_word)gauge->fresh << 32 | REPORT_SLOTS);
    uint32_t slots = (uint32_t)(tally - gauge->last_tally),
             fresh = (uint32_t)((tally - gauge->last_tally) >> 32);
    gauge->fresh = 0;
    if (slots < LEAST_REPORTS * REPORT_SLOTS) return;
    gauge->slack = slack_at(__fdividef(p->pace.load * (float)fresh, (float)slots));
    gauge->last_tally = tally;
}

FV_DEVICE void run_prefetches(const backward_params *p, backward_shared *sh) {
    uint32_t columns = p->sums.keys.columns;
    load_gauge gauge = {0, 0, FIRST_SLACK};
    for (uint32_t tiles = 0;; tiles++) {
        tile_order *order = &sh->order[tiles % 2];
        fv_barrier_sync(PREFETCH, 64);
        int32_t lap = fv_uniform(order->lap);
        if (lap == NO_MORE_LAPS) return;
        int32_t keys[2];
        int32_t last[2];
#pragma unroll
        for (int i = 0; i < 2; i++) {
            keys[i] =
                order->kind == SHARED_TILE && i == own_rank(p) ? FV_DEAD : order->keys[fv_lane() + 32 * i];
            last[i] = keys[i] < 0 ? lap : atomicExch(&p->laps[keys[i]], lap);
        }
#pragma unroll
        for (int i = 0; i < 2; i++) {
            gauge.fresh += __popc(__ballot_sync(~0u, last[i] != lap));
            if (last[i] == lap) continue;
            fv_bulk_prefetch(p->sums.keys.rows + (int64_t)keys[i] * columns, columns * sizeof(float));
        }
        if (fv_lane() == 0) {
            if (tiles % REPORT_TILES == REPORT_TILES - 1) report_load(p, &gauge);
            order->slack = gauge.slack;
        }
        __syncwarp();
    }
}
