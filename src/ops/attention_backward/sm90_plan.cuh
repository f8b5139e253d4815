/* How a call's tokens are given to thread blocks, and its workspace. See sm90.cu. */
#pragma once

#include "ops/attention_backward/sm90_lists.cuh"

struct counters {
    alignas(128) int32_t tickets;
    int32_t nonfinite;
    alignas(128) uint32_t steps;
    alignas(128) fv_word tally;
};

struct backward_plan {
    backward_params single, merged; /* the second has no blocks unless tokens may share them */
    counters *cleared;
    size_t cleared_bytes;
};

static backward_params with_bands(backward_params p, int band_shift, counters *c, const fv_device *device) {
    const fv_attention_inputs *in = &p.a.in;
    p.band_shift = band_shift, p.tally = &c->tally;
    int64_t blocks = fv_ceil_div(in->q.shape[0] << band_shift, BANDS);
    /* With multiprocessors idle, the adds do not bind. Repeatable sums need the room that partners trade in.
     */
    bool partners = !p.a.deterministic && tokens_per_block(&p) == 1 && blocks >= device->processors &&
                    device->processors > 1;
    p.cluster = partners ? 2 : 1;
    if (!partners_split_token(&p) && !can_list(&p)) p.cluster = 1;
    blocks = fv_round_up(blocks, p.cluster);
    p.queue = {&c->tickets, (int32_t)fv_min(blocks, device->processors & -p.cluster), (int32_t)blocks};
    int64_t tile_bytes = FV_TILE_ROWS * in->q.shape[2] * (int64_t)(sizeof(float) + sizeof(uint16_t));
    p.pace = plan_pace(&c->steps, p.queue.first, p.queue.end, fv_most_slots(in), tokens_per_block(&p),
                       (float)tile_bytes / (float)device->cache_bytes);
    return p;
}

static backward_plan plan(const fv_attention_backward_args *a, const fv_device *device, fv_arena *arena) {
    int64_t heads = a->in.q.shape[1];
    fv_arena_take(arena, SPARE_ROWS * a->in.q.shape[2] * sizeof(float)); /* the sums come next */
    backward_params p = {{}, {}, {}, *a, fv_take_gradient_sums(arena, a, 2 * fv_blocks_per_token(heads))};
    p.list_room = (int32_t)fv_min(fv_round_up(fv_most_slots(&a->in), FV_TILE_ROWS), MOST_SORTED);
    if (a->deterministic)
        p.large_pairs = (uint32_t *)fv_arena_take(arena, device->processors * FV_MAX_DIM *
                                                             sizeof(uint16_t[FV_TILE_ROWS]));
    size_t before = arena->used;
    counters *c = (counters *)fv_arena_take(arena, sizeof(counters));
    /* Smaller sums stay in L2 beside kv, in whatever order they are added to. */
    if (p.sums.keys.elements * (int64_t)sizeof(float) > device->cache_bytes / 2)
        p.laps = (int32_t *)fv_arena_take(arena, fv_key_count(&a->in) * (int64_t)sizeof(int32_t));
    backward_plan plan = {{}, {}, c, arena->used - before};

    backward_params *listed = NULL;
    /* The most tokens to a block that leave each multiprocessor a few. */
    for (int band_shift = 1; band_shift >= 0 && heads <= BAND_ROWS << band_shift; band_shift--) {
        backward_params merged = with_bands(p, band_shift, c, device);
        if (merged.queue.end <= 4 * device->processors || !can_list(&merged)) break;
        plan.merged = merged, listed = &plan.merged;
        plan.merged.nonfinite = &c->nonfinite;
    }
    /* A list of several tokens has no room for their slots. In float16, p can underflow where the mass may
     * not. */
    if (!listed && a->in.q.dtype == FV_BFLOAT16 && fv_present(&a->mass) && a->mass.shape[1] < LISTED_PLACE)
        p.mass = (float *)a->mass.data;
    plan.single = with_bands(p, heads > FV_TILE_ROWS ? 3 : 2, c, device);
    plan.single.nonfinite = plan.merged.nonfinite;
    bool needs_order = p.laps && plan.single.pace.last && fv_present(&a->in.indices);
    if (!listed && (needs_order || lists_together(&plan.single) > 1) && can_list(&plan.single))
        listed = &plan.single;
    if (listed) listed->list_lengths = (int32_t *)fv_arena_take(arena, listed->queue.end * sizeof(int32_t));
    if (listed && listed->queue.end && !a->deterministic) {
        listed->vectors_to_clear = p.sums.keys.elements * (int64_t)sizeof(float) / (int64_t)sizeof(uint4);
        plan.single.sums.keys.cleared_bytes = 0;
    }
    return plan;
}
