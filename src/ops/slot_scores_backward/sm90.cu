/* Hopper's two ways to the indexer's gradients. Where the slots are a large enough share of the keys, a pass
 * by query leaves records, and a pass by key sums dk on the chip. Otherwise one kernel adds into L2.
 * With 32 heads or fewer, the pass by query can also start from the mass. */
#include "ops/slot_scores_backward/gpu.cuh"
#include "ops/slot_scores_backward/sm90_records.cuh"

enum { MOST_BATCH_BYTES = 1 << 30, BATCH_CACHES = 20, MOST_SLOTS = (1 << 15) - 1 };

/* Below these, adds into L2 are faster where neighbours share most of their keys. */
enum { LEAST_VISIT = 96, LEAST_VISIT_FROM_MASS = 80 };

static int64_t group_slots(const row_groups *g) { return g->a.in.indices.shape[1] * (g->two_tokens ? 2 : 1); }

/* A group's visit to a range has a fixed cost, which enough records must share. Rows are taken to be the last
 * of a causal sequence. */
static bool sums_by_key(const row_groups *g, int least_visit) {
    const fv_slot_inputs *in = &g->a.in;
    int64_t keys = in->k.shape[0], seen = keys - fv_min(in->q.shape[0], keys) / 2;
    if (keys == 0 || count_groups(g) == 0 || in->indices.shape[1] > MOST_SLOTS) return false;
    return group_slots(g) * fv_min(seen, RANGE_KEYS) >= least_visit * seen;
}

struct two_passes {
    record_batch batch;
    slice_sums sums;
    size_t summary_bytes, sums_bytes;
};

/* Batches are whole waves of this many groups, where one fits. */
static two_passes plan(const row_groups *g, int64_t wave, const fv_device *device, fv_arena *arena) {
    int64_t keys = g->a.in.k.shape[0], ranges = fv_ceil_div(keys, RANGE_KEYS);
    int64_t capacity = fv_round_up(fv_min(group_slots(g), keys), FV_TILE_ROWS);
    int64_t record_bytes = capacity * (int64_t)sizeof(key_record), start_bytes = (ranges + 1) * 4;
    int64_t budget = fv_min(BATCH_CACHES * (int64_t)device->cache_bytes, MOST_BATCH_BYTES);
    int64_t most = fv_max(budget / (record_bytes + SLICES * SLICE_BYTES + start_bytes), 1);
    if (most >= wave) most = most / wave * wave;
    int64_t even = fv_ceil_div(count_groups(g), fv_ceil_div(count_groups(g), most));
    int64_t groups = fv_min(fv_min(fv_round_up(even, wave), most), count_groups(g));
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

static fv_status run_passes(row_groups g, two_passes p, const mass_pass *from_mass, const fv_call *call) {
    FV_TRY(fv_gpu_zero(p.sums.rows, p.sums_bytes, call));
    for (; g.first < count_groups(&g); g.first += p.batch.groups) {
        p.batch.groups = (int32_t)fv_min(p.batch.groups, count_groups(&g) - g.first);
        FV_TRY(fv_gpu_zero(p.batch.summary, p.summary_bytes, call));
        FV_TRY(from_mass ? fv_sweep_groups(&g, &p.batch, from_mass, call)
                         : fv_record_groups(&g, &p.batch, call));
        FV_TRY(fv_add_records(&g, &p.batch, &p.sums, call));
    }
    return fv_finish_slices(&p.sums, &g.a.dk, call);
}

static size_t either_workspace(const void *args, const fv_device *device) {
    row_groups g = groups_of((const fv_slot_scores_backward_args *)args);
    if (!sums_by_key(&g, LEAST_VISIT)) return workspace(args, device);
    fv_arena arena = {NULL, 0};
    plan(&g, 1, device, &arena);
    return arena.used;
}

static fv_status run_either(const void *args, const fv_call *call) {
    row_groups g = groups_of((const fv_slot_scores_backward_args *)args);
    if (!sums_by_key(&g, LEAST_VISIT)) return run<true>(args, call);
    fv_arena arena = {call->work, 0};
    return run_passes(g, plan(&g, 1, &call->device, &arena), NULL, call);
}

FV_IMPL fv_slot_scores_backward_sm90 = {FV_BACKEND_SM90, NULL, either_workspace, run_either};

/* ---- From the mass, which the groups have in place of d_scores ---- */

static row_groups groups_with_mass(const void *args) {
    const auto *a = (const fv_indexer_loss_backward_args *)args;
    fv_slot_scores_backward_args b = {sizeof b, a->in, a->mass,      a->factors,
                                      a->dq,    a->dk, a->d_weights, a->deterministic};
    return groups_of(&b);
}

static const char *refusal_of_mass(const void *args, const fv_device *) {
    row_groups g = groups_with_mass(args);
    return g.two_tokens && sums_by_key(&g, LEAST_VISIT_FROM_MASS) ? NULL : "takes this shape in steps";
}

static two_passes plan_from_mass(const row_groups *g, mass_pass *pass, const fv_device *device,
                                 fv_arena *arena) {
    int64_t wave = (int64_t)SWEEPING_BLOCKS * device->processors;
    two_passes p = plan(g, wave, device, arena);
    int64_t blocks = fv_min(p.batch.groups, wave),
            width = fv_round_up(g->a.in.indices.shape[1], FV_TILE_ROWS);
    pass->blocks = (int32_t)blocks, pass->width = (int32_t)width;
    pass->findings = (uint2 *)fv_arena_take(arena, 2 * blocks * width * (int64_t)sizeof(uint2));
    pass->totals = (float *)fv_arena_take(arena, 2 * blocks * p.batch.capacity * (int64_t)sizeof(float));
    return p;
}

struct packing {
    fv_tensor indices, mass;
    int32_t *ids;
    float *masses;
    int64_t keys;
};

enum { PACKING_THREADS = 256 };

FV_KERNEL(PACKING_THREADS, 1) pack_slots(FV_PARAMS(packing) p) {
    int64_t row = blockIdx.x;
    int width = (int)p.mass.shape[1];
    for (int slot = (int)threadIdx.x; slot < width; slot += PACKING_THREADS) {
        if (p.ids) p.ids[row * width + slot] = fv_listed_key(&p.indices, row, slot, width, p.keys);
        if (p.masses)
            p.masses[row * width + slot] =
                ((const float *)p.mass.data)[row * p.mass.stride[0] + slot * p.mass.stride[1]];
    }
}

/* The sweep takes int32 ids and contiguous rows. Others are replaced by copies, which the result tells how to
 * make. */
static packing plan_packing(fv_slot_scores_backward_args *a, fv_arena *arena) {
    packing p = {a->in.indices, a->d_scores, NULL, NULL, a->in.k.shape[0]};
    auto replace = [&](fv_tensor *t, fv_dtype dtype) {
        if (t->dtype == dtype && t->stride[1] == 1) return (void *)NULL;
        *t = fv_contiguous(fv_arena_take(arena, 4 * fv_element_count(t)), dtype, t->device, 2, p.mass.shape);
        return t->data;
    };
    p.ids = (int32_t *)replace(&a->in.indices, FV_INT32);
    p.masses = (float *)replace(&a->d_scores, FV_FLOAT32);
    return p;
}

static size_t workspace_from_mass(const void *args, const fv_device *device) {
    row_groups g = groups_with_mass(args);
    fv_arena arena = {NULL, 0};
    mass_pass pass;
    plan_packing(&g.a, &arena);
    plan_from_mass(&g, &pass, device, &arena);
    return arena.used;
}

static fv_status run_from_mass(const void *args, const fv_call *call) {
    row_groups g = groups_with_mass(args);
    fv_arena arena = {call->work, 0};
    mass_pass pass = {(float *)((const fv_indexer_loss_backward_args *)args)->loss.data};
    packing copies = plan_packing(&g.a, &arena);
    if (copies.ids || copies.masses)
        FV_TRY(fv_launch(pack_slots, g.a.in.q.shape[0], PACKING_THREADS, 0, call, copies));
    two_passes p = plan_from_mass(&g, &pass, &call->device, &arena);
    return run_passes(g, p, &pass, call);
}

FV_IMPL fv_indexer_loss_backward_sm90 = {FV_BACKEND_SM90, refusal_of_mass, workspace_from_mass,
                                         run_from_mass};
