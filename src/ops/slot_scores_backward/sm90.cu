/* Hopper's two ways to the indexer's gradients. Where the slots are a large enough share of the keys, a pass
 * by query leaves records, and a pass by key sums dk on the chip. Otherwise one kernel adds into L2. */
#include "ops/slot_scores_backward/gpu.cuh"
#include "ops/slot_scores_backward/sm90_records.cuh"

enum { MOST_BATCH_BYTES = 1 << 30, BATCH_CACHES = 20, MOST_SLOTS = 1 << 15, LEAST_VISIT = 96 };

static int64_t group_slots(const row_groups *g) { return g->a.in.indices.shape[1] * (g->two_tokens ? 2 : 1); }

/* A group's visit to a range has a fixed cost, which enough records must share. Rows are taken to be the last
 * of a causal sequence. */
static bool sums_by_key(const row_groups *g) {
    const fv_slot_inputs *in = &g->a.in;
    int64_t keys = in->k.shape[0], seen = keys - fv_min(in->q.shape[0], keys) / 2;
    if (keys == 0 || count_groups(g) == 0 || in->indices.shape[1] > MOST_SLOTS) return false;
    return group_slots(g) * fv_min(seen, RANGE_KEYS) >= LEAST_VISIT * seen;
}

struct two_passes {
    record_batch batch;
    slice_sums sums;
    size_t summary_bytes, sums_bytes;
};

static two_passes plan(const row_groups *g, const fv_device *device, fv_arena *arena) {
    int64_t keys = g->a.in.k.shape[0], ranges = fv_ceil_div(keys, RANGE_KEYS);
    int64_t capacity = fv_round_up(fv_min(group_slots(g), keys), FV_TILE_ROWS);
    int64_t record_bytes = capacity * (int64_t)sizeof(key_record), start_bytes = (ranges + 1) * 4;
    int64_t budget = fv_min(BATCH_CACHES * (int64_t)device->cache_bytes, MOST_BATCH_BYTES);
    int64_t most = fv_max(budget / (record_bytes + SLICES * SLICE_BYTES + start_bytes), 1);
    int64_t groups = fv_ceil_div(count_groups(g), fv_ceil_div(count_groups(g), most));
    int64_t copies =
        g->a.deterministic ? fv_min(fv_ceil_div(device->processors, ranges * SLICES), groups) : 1;

    two_passes p = {};
    p.batch.groups = (int32_t)groups, p.batch.ranges = (int32_t)ranges, p.batch.capacity = (int32_t)capacity;
    p.batch.records = (key_record *)fv_arena_take(arena, groups * record_bytes);
    p.batch.weighted_q = (char *)fv_arena_take(arena, groups * SLICES * SLICE_BYTES);
    p.batch.starts = (int32_t *)fv_arena_take(arena, groups * start_bytes);
    size_t before = arena->used;
    p.batch.summary =
        (batch_summary *)fv_arena_take(arena, (int64_t)(sizeof(batch_summary) + ranges * sizeof(span)));
    if (g->a.deterministic) p.sums.turns = (int32_t *)fv_arena_take(arena, copies * ranges * SLICES * 4);
    p.summary_bytes = arena->used - before;
    p.sums.keys = (int32_t)keys, p.sums.copies = (int32_t)copies;
    p.sums_bytes = (size_t)(copies * keys) * FV_INDEX_DIM * sizeof(float);
    p.sums.rows = (float *)fv_arena_take(arena, (int64_t)p.sums_bytes);
    return p;
}

static size_t either_workspace(const void *args, const fv_device *device) {
    row_groups g = groups_of((const fv_slot_scores_backward_args *)args);
    if (!sums_by_key(&g)) return workspace(args, device);
    fv_arena arena = {NULL, 0};
    plan(&g, device, &arena);
    return arena.used;
}

static fv_status run_either(const void *args, const fv_call *call) {
    row_groups g = groups_of((const fv_slot_scores_backward_args *)args);
    if (!sums_by_key(&g)) return run<true>(args, call);
    fv_arena arena = {call->work, 0};
    two_passes p = plan(&g, &call->device, &arena);
    FV_TRY(fv_gpu_zero(p.sums.rows, p.sums_bytes, call));
    for (; g.first < count_groups(&g); g.first += p.batch.groups) {
        p.batch.groups = (int32_t)fv_min(p.batch.groups, count_groups(&g) - g.first);
        FV_TRY(fv_gpu_zero(p.batch.summary, p.summary_bytes, call));
        FV_TRY(fv_record_groups(&g, &p.batch, call));
        FV_TRY(fv_add_records(&g, &p.batch, &p.sums, call));
    }
    return fv_finish_slices(&p.sums, &g.a.dk, call);
}

FV_IMPL fv_slot_scores_backward_sm90 = {FV_BACKEND_SM90, NULL, either_workspace, run_either};
