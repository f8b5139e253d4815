/* How the GPU's indexer divides a call into items of work, and its workspace.
 *
 * An item is a group of consecutive queries, one for each team of a block, with all of their keys or one part
 * of them. Items run from the last rows to the first, since in a causal sequence the last are the longest. */
#pragma once

#include "gpu/select/rows.h"
#include "gpu/select/selector.cuh"

struct index_job {
    fv_indexer_inputs in;
    bool plain_scales;       /* k_scale is contiguous and aligned float32 */
    float *matrix;           /* the plain scores; NULL when selecting */
    int width;               /* the matrix's columns, and the most keys that a row has */
    bool local, ranges_only; /* as in fv_indexer_scores_args */
    fv_split splits[2];      /* of the whole groups, and of those that are cut */
    int whole_groups, cut_groups, items;
    int unscored; /* a row with at most this many keys needs no scores */
    int topk, capacity, guess_place;
    float *lists; /* one for each team of each block */
    int *taken;   /* counts the items taken after each block's first; NULL if there are no more */
};

/* A slab has the scores of as many lists as fit, and the next slab their ids. So one address serves both
 * stores. */
enum { SLAB_WORDS = 1 << 16 };

/* In words. */
FV_RULE int64_t list_start(int list, int capacity) {
    int in_slab = SLAB_WORDS / capacity;
    return (int64_t)(list / in_slab) * 2 * SLAB_WORDS + (int64_t)(list % in_slab) * capacity;
}

FV_DEVICE const fv_split &split_of(const index_job &job, int item) {
    return job.splits[item >= job.whole_groups];
}

FV_DEVICE int group_of(const index_job &job, int item) {
    return job.cut_groups - 1 - (item - job.whole_groups) / split_of(job, item).parts;
}

FV_DEVICE int part_of(const index_job &job, int item) {
    return (item - job.whole_groups) % split_of(job, item).parts;
}

/* The row of its split's output that an item writes for a query. */
FV_DEVICE int64_t output_row(const index_job &job, int item, int row) {
    return (int64_t)row * split_of(job, item).parts + part_of(job, item);
}

/* How a back end's kernel for a call divides the work. */
struct index_shape {
    int queries, warps; /* as in its scorer */
};

/* A selection's workspace, and the most of it for each use. A plan's `room` is what is left of the first. */
enum { MOST_BYTES = 255 << 20, LIST_BYTES = 180 << 20, PART_BYTES = 72 << 20, SCORE_BYTES = 192 << 20 };

struct index_plan {
    index_job job;
    int blocks;
    fv_selection merged; /* the rows of the groups that are cut */
};

/* Whole groups keep all blocks busy for some rounds. Those left over are cut into parts, if that ends sooner.
 * `out` is NULL for the plain scores. */
static index_plan plan_items(const fv_indexer_inputs *in, const fv_selection *out, index_shape shape,
                             int64_t blocks, int64_t part_bytes, fv_arena *arena) {
    index_plan plan = {};
    index_job &job = plan.job;
    job.in = *in;
    job.width = (int)in->k.shape[0];
    const fv_tensor &k_scale = in->k_scale;
    job.plain_scales = fv_present(&k_scale) && k_scale.dtype == FV_FLOAT32 && k_scale.stride[0] == 1 &&
                       (uintptr_t)k_scale.data % sizeof(float4) == 0;
    int64_t rows = in->q.shape[0], keys = in->k.shape[0], groups = fv_ceil_div(rows, shape.queries);
    int64_t cut = groups < 8 * blocks ? groups % blocks : 0;
    if (out) {
        plan.merged = *out;
        plan.merged.indices.shape[0] = fv_min(cut * shape.queries, rows);
        int64_t overhead = 1024 + out->indices.shape[1];
        int parts = fv_count_parts(cut, blocks, keys, overhead, fv_most_parts(&plan.merged, part_bytes));
        job.splits[0] = {1, *out};
        job.splits[1] = fv_split_rows(&plan.merged, parts, arena);
    } else {
        job.splits[0].parts = 1;
        job.splits[1].parts = fv_count_parts(cut, blocks, keys, 256, INT32_MAX);
    }
    job.cut_groups = (int)cut, job.whole_groups = (int)(groups - cut);
    job.items = job.whole_groups + job.cut_groups * job.splits[1].parts;
    plan.blocks = (int)fv_min(job.items, blocks);
    if (job.items > plan.blocks) job.taken = (int *)fv_arena_take(arena, sizeof(int));
    return plan;
}

static index_plan plan_scores(const fv_indexer_scores_args *a, index_shape shape, const fv_device *device,
                              fv_arena *arena) {
    index_plan plan = plan_items(&a->in, NULL, shape, device->processors, 0, arena);
    plan.job.matrix = (float *)a->scores.data, plan.job.width = (int)a->scores.shape[1];
    plan.job.local = a->local, plan.job.ranges_only = a->ranges_only;
    if (fv_element_count(&a->scores) == 0) plan.blocks = 0;
    return plan;
}

static index_plan plan_topk(const fv_indexer_topk_args *a, index_shape shape, const fv_device *device,
                            int64_t room, fv_arena *arena) {
    int topk = (int)a->out.indices.shape[1], step = shape.warps * FV_WARP_STEP;
    /* A list that holds every key is never full. */
    int capacity = (int)fv_min(fv_list_capacity(topk, step), fv_round_up(a->in.k.shape[0] + 1, FV_LIST_STEP));
    int64_t slab_bytes = (int64_t)FV_ENTRY_BYTES * SLAB_WORDS, in_slab = SLAB_WORDS / capacity;
    int64_t blocks =
        fv_min(device->processors, fv_min(room, LIST_BYTES) / slab_bytes * in_slab / shape.queries);
    room -= fv_ceil_div(blocks * shape.queries, in_slab) * slab_bytes;
    index_plan plan = plan_items(&a->in, &a->out, shape, blocks, fv_min(room, PART_BYTES), arena);
    index_job &job = plan.job;
    job.unscored = topk == 0 ? INT32_MAX : fv_present(&a->out.scores) ? 0 : topk;
    job.topk = topk, job.capacity = capacity, job.guess_place = fv_guess_place(topk);
    int64_t words =
        plan.blocks ? list_start(plan.blocks * shape.queries - 1, capacity) + SLAB_WORDS + capacity : 0;
    job.lists = (float *)fv_arena_take(arena, words * (int64_t)sizeof(float));
    return plan;
}

/* A back end's file defines these two. */
static index_shape shape_for(const fv_indexer_inputs *in);
static fv_status launch_job(const index_job &job, int blocks, const fv_call *call);

static fv_status run_plan(const index_plan &plan, const fv_call *call) {
    if (plan.blocks == 0) return FV_OK;
    if (plan.job.taken) FV_TRY(fv_gpu_zero(plan.job.taken, sizeof(int), call));
    return launch_job(plan.job, plan.blocks, call);
}

static size_t scores_workspace(const void *args, const fv_device *device) {
    const fv_indexer_scores_args *a = (const fv_indexer_scores_args *)args;
    fv_arena arena = {NULL, 0};
    plan_scores(a, shape_for(&a->in), device, &arena);
    return arena.used;
}

static fv_status run_scores(const void *args, const fv_call *call) {
    const fv_indexer_scores_args *a = (const fv_indexer_scores_args *)args;
    fv_arena arena = {call->work, 0};
    return run_plan(plan_scores(a, shape_for(&a->in), &call->device, &arena), call);
}

/* With few rows every part keeps most of its keys, and the merge reads them all again. Storing the scores and
 * selecting from those is then faster, and gives the same bits. So it is with long lists, up to a round of
 * blocks. */
static bool stores_scores(const fv_indexer_topk_args *a, const fv_device *device, int64_t room) {
    enum { LEAST_KEYS = 1024, LONG_TOPK = 1024 };
    int64_t keys = a->in.k.shape[0], topk = a->out.indices.shape[1];
    int64_t most_scores = fv_min(room - FV_SELECT_PART_BYTES, SCORE_BYTES) / (int64_t)sizeof(float);
    if (topk == 0 || keys <= fv_max(LEAST_KEYS, topk) || a->in.q.shape[0] * keys > most_scores) return false;
    fv_arena arena = {NULL, 0};
    index_job job = plan_topk(a, shape_for(&a->in), device, room, &arena).job;
    if (2 * (job.whole_groups + job.cut_groups) > 3 * device->processors) return false;
    return topk > LONG_TOPK || job.splits[1].parts > 1 || 2 * job.items < device->processors;
}

struct two_calls {
    fv_indexer_scores_args scores;
    fv_topk_args topk;
};

static two_calls plan_two_calls(const fv_indexer_topk_args *a, fv_arena *arena) {
    int64_t shape[] = {a->in.q.shape[0], a->in.k.shape[0]};
    void *data = fv_arena_take(arena, shape[0] * shape[1] * (int64_t)sizeof(float));
    fv_tensor matrix = fv_contiguous(data, FV_FLOAT32, a->in.q.device, 2, shape);
    return {{sizeof(fv_indexer_scores_args), a->in, matrix, false, true},
            {sizeof(fv_topk_args), matrix, a->in.ends, a->out, a->in.starts}};
}

static size_t topk_workspace(const void *args, const fv_device *device, int64_t room) {
    const fv_indexer_topk_args *a = (const fv_indexer_topk_args *)args;
    fv_arena arena = {NULL, 0};
    if (stores_scores(a, device, room)) {
        two_calls calls = plan_two_calls(a, &arena);
        return arena.used + (size_t)fv_max((int64_t)scores_workspace(&calls.scores, device),
                                           (int64_t)fv_select_workspace(&calls.topk, device));
    }
    plan_topk(a, shape_for(&a->in), device, room, &arena);
    return arena.used;
}

static fv_status run_topk(const void *args, const fv_call *call, int64_t room) {
    const fv_indexer_topk_args *a = (const fv_indexer_topk_args *)args;
    fv_arena arena = {call->work, 0};
    if (stores_scores(a, &call->device, room)) {
        two_calls calls = plan_two_calls(a, &arena);
        fv_call rest = {call->device, call->stream, call->work + arena.used};
        FV_TRY(run_scores(&calls.scores, &rest));
        return fv_select(&calls.topk, &rest);
    }
    index_plan plan = plan_topk(a, shape_for(&a->in), &call->device, room, &arena);
    FV_TRY(run_plan(plan, call));
    return fv_merge_parts(&plan.job.splits[1], &plan.merged, call);
}
