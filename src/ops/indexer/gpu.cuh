/* The indexer on a GPU, all but the matrix products. One kernel gives the plain scores or selects from them,
 * so the two agree bit for bit.
 *
 * Blocks are persistent. An item of work is a group of consecutive queries, one for each team of the block,
 * and one part of their keys. The block sweeps the keys a step at a time: a back end's scorer leaves each
 * query's sums over heads in shared memory, and the query's team takes them from there.
 *
 * A back end's file defines `scorer` and the functions declared below. */
#pragma once

#include "gpu/ptx/relu.cuh"
#include "gpu/select/rows.h"
#include "gpu/select/selector.cuh"

struct index_job {
    fv_indexer_inputs in;
    fv_strand key_scales[2]; /* of all keys, and of the samples */
    float *matrix;           /* the plain scores; NULL when selecting */
    fv_split split;
    int groups, items;
    int unscored; /* a row with at most this many keys needs no scores */
    int topk, capacity, guess_place;
    char *lists; /* one for each team of each block */
    int *taken;  /* counts the items taken after each block's first; NULL if there are no more */
};

/* Keys from `first`, a multiple of 4, to `end`. If `sampled`, key i stands for i * FV_SAMPLE_STRIDE. */
struct index_sweep {
    int first, end;
    bool sampled;
};

/* Has the constants QUERIES and WARPS (of a team), and the members `team` and `query` (the team's number). A
 * team's scratch holds a step of floats: its sums. */
template <int TYPE, int HEADS>
struct scorer;

/* The whole block calls each of these. */
template <int TYPE, int HEADS>
FV_DEVICE void scorer_load_queries(scorer<TYPE, HEADS> &e, const fv_indexer_inputs &in, int64_t first_row);
/* Follows a barrier of the whole block. */
template <int TYPE, int HEADS>
FV_DEVICE void scorer_begin(scorer<TYPE, HEADS> &e, const index_sweep &sweep);
/* Writes the sums for the sweep's next step, which starts at `base`. */
template <int TYPE, int HEADS>
FV_DEVICE void scorer_step(scorer<TYPE, HEADS> &e, const index_sweep &sweep, int base);
/* A barrier between those who write a team's sums and the team. */
template <int TYPE, int HEADS>
FV_DEVICE void scorer_sync(const scorer<TYPE, HEADS> &e);

template <int COUNT>
FV_DEVICE float2 sum_first_heads(const float (&dots)[2 * COUNT], const float (&weights)[COUNT], int heads) {
    float sums[4] = {};
#pragma unroll
    for (int i = 0; i < 2 * COUNT; i++) {
        int head = i / 4 * 2 + i % 2;
        if (head < heads) sums[i % 4] = fmaf(weights[head], fv_relu(dots[i]), sums[i % 4]);
    }
    return make_float2(sums[0] + sums[1], sums[2] + sums[3]);
}

/* The weighted sums over a thread's heads, for its two keys. dots[4 * j + 2 * i + c] is key i by head 2 * j +
 * c. Heads after the first `heads` are padding, with zeros for q and weight. */
template <int TYPE, int COUNT>
FV_DEVICE float2 sum_heads(const float (&dots)[2 * COUNT], const float (&weights)[COUNT], int heads) {
    float2 sums = sum_first_heads(dots, weights, COUNT);
    /* An infinite key turns the padding into NaN. E4M3 has no infinity. */
    if (TYPE != FV_FLOAT8_E4M3 && __builtin_expect(isnan(sums.x + sums.y), 0))
        sums = sum_first_heads(dots, weights, heads);
    return sums;
}

/* Adds the sums of two neighbouring lanes. The even lane gets the first key's, and the odd lane the second's.
 */
FV_DEVICE float sum_lane_pair(float2 sums) {
    bool odd = threadIdx.x % 2;
    return (odd ? sums.y : sums.x) + __shfl_xor_sync(FV_ALL_LANES, odd ? sums.x : sums.y, 1);
}

FV_DEVICE fv_range sampled_range(fv_range range) {
    return {(range.start + FV_SAMPLE_STRIDE - 1) / FV_SAMPLE_STRIDE,
            (range.end + FV_SAMPLE_STRIDE - 1) / FV_SAMPLE_STRIDE};
}

/* `to` is where this thread's first score belongs. */
FV_DEVICE void store_scores(float *to, const float (&scores)[FV_STEP_VALUES], uint32_t mask) {
    if (mask == (1u << FV_STEP_VALUES) - 1 && (uintptr_t)to % 16 == 0) {
#pragma unroll
        for (int i = 0; i < FV_STEP_VALUES; i += 4)
            *(float4 *)(to + fv_step_offset(i)) =
                make_float4(scores[i], scores[i + 1], scores[i + 2], scores[i + 3]);
        return;
    }
#pragma unroll
    for (int i = 0; i < FV_STEP_VALUES; i++)
        if (mask >> i & 1) to[fv_step_offset(i)] = scores[i];
}

/* Scores the keys in `span`. This team stores or offers those in `range`. */
template <int TYPE, int HEADS, int WARPS>
FV_DEVICE void sweep_keys(const index_job &job, scorer<TYPE, HEADS> &e, fv_selector<WARPS> &s, int row,
                          fv_range span, fv_range range, bool sampled) {
    if (sampled) span = sampled_range(span), range = sampled_range(range);
    if (span.start == span.end) return;
    index_sweep sweep = {span.start & ~3, span.end, sampled};
    scorer_begin(e, sweep);
    const fv_tensor &k_scale = job.in.k_scale;
    for (int base = sweep.first; base < sweep.end; base += WARPS * FV_WARP_STEP) {
        scorer_step(e, sweep, base);
        int start = fv_step_start<FV_STEP_CHUNKS>(s.team), first = base + start;
        uint32_t mask = fv_step_mask<FV_STEP_CHUNKS>(first, range), bits[FV_STEP_VALUES] = {};
        if (fv_present(&k_scale)) fv_step_load(bits, job.key_scales[sampled], first, mask);
        scorer_sync(e);

        float scores[FV_STEP_VALUES];
        fv_read_chunks<FV_STEP_CHUNKS>(scores, (const float *)e.team.scratch + start);
        if (fv_present(&k_scale)) {
            float factors[FV_STEP_VALUES];
            fv_step_floats(factors, bits, k_scale.dtype);
#pragma unroll
            for (int i = 0; i < FV_STEP_VALUES; i++) scores[i] *= factors[i];
        }
#pragma unroll
        for (int i = 0; i < FV_STEP_VALUES; i++) scores[i] *= job.in.scale;
        if (job.matrix)
            store_scores(job.matrix + row * job.in.k.shape[0] + first, scores, mask);
        else
            fv_selector_offer(s, scores, first, mask);
        scorer_sync(e);
    }
}

/* Finishes the rows whose ranges make up `span`: a sample, the keys, and the keys again if a guess was too
 * high. `member` says whether this team's row is one of them. */
template <int TYPE, int HEADS, int WARPS>
FV_DEVICE void finish_span(const index_job &job, scorer<TYPE, HEADS> &e, fv_selector<WARPS> &s, int row,
                           int part, fv_range span, fv_range range, bool member) {
    span = fv_range_part(span, part, job.split.parts);
    range.start = max(range.start, span.start);
    range.end = member ? max(min(range.end, span.end), range.start) : range.start;
    bool sampling = __syncthreads_or(!job.matrix && range.end - range.start > job.capacity);
    uint32_t guess = 0;
    for (;;) {
        fv_selector_reset(s, sampling ? job.guess_place : job.topk, guess);
        sweep_keys(job, e, s, row, span, range, sampling);
        if (job.matrix) return;
        fv_bracket best = fv_selector_best(s);
        guess = sampling && range.end - range.start > job.capacity ? best.low : 0;
        if (!sampling && member && !fv_selector_starved(s, range.end - range.start)) {
            fv_selector_write(s, best, job.split.out, (int64_t)row * job.split.parts + part, NULL);
            member = false, range.end = range.start;
        }
        if (!__syncthreads_or(member)) return;
        sampling = false;
    }
}

/* Takes from `pending` the row that starts first and all rows that are joined to it by overlaps, and returns
 * the keys that they cover. Lane i has the range of row i. So no keys between rows' ranges are scored. */
FV_DEVICE fv_range take_span(fv_range range, uint32_t &pending) {
    bool waiting = pending >> threadIdx.x % 32 & 1;
    int start = (int)__reduce_min_sync(FV_ALL_LANES, waiting ? (uint32_t)range.start : UINT32_MAX);
    int end = start, reached;
    do {
        reached = end;
        end = (int)__reduce_max_sync(FV_ALL_LANES, waiting && range.start <= end ? (uint32_t)range.end : 0u);
    } while (end > reached);
    pending = __ballot_sync(FV_ALL_LANES, waiting && range.start > end);
    return {start, end};
}

FV_DEVICE fv_range range_of(const fv_indexer_inputs &in, int row) {
    return row < in.q.shape[0] ? fv_row_range(&in.starts, &in.ends, row, in.k.shape[0]) : fv_range{0, 0};
}

/* Writes what needs no scoring: the plain scores outside a row's range, or all of a short row's ids. */
template <int WARPS>
FV_DEVICE void write_unscored(const index_job &job, const fv_team<WARPS> &team, int row, int part) {
    fv_range range = range_of(job.in, row);
    if (job.matrix) {
        fv_range share = fv_range_part({0, (int)job.in.k.shape[0]}, part, job.split.parts);
        float *scores = job.matrix + row * job.in.k.shape[0];
#pragma unroll 1
        for (int j = share.start + team.thread; j < min(share.end, range.start); j += 32 * WARPS)
            scores[j] = -INFINITY;
#pragma unroll 1
        for (int j = max(share.start, range.end) + team.thread; j < share.end; j += 32 * WARPS)
            scores[j] = -INFINITY;
    } else if (range.end - range.start <= job.unscored) {
        if (part > 0 || job.topk == 0) range.end = range.start;
        fv_selection_all(team, job.split.out, (int64_t)row * job.split.parts + part, range);
    }
}

/* A kernel's body. `next` is a word of shared memory. */
template <int TYPE, int HEADS>
FV_DEVICE void index_items(const index_job &job, scorer<TYPE, HEADS> &e, int *next) {
    constexpr int QUERIES = scorer<TYPE, HEADS>::QUERIES, WARPS = scorer<TYPE, HEADS>::WARPS;
    int list = (int)blockIdx.x * QUERIES + e.query;
    fv_selector<WARPS> s =
        fv_selector_over(e.team, job.lists + (int64_t)list * job.capacity * FV_ENTRY_BYTES, job.capacity);
    int lane = (int)threadIdx.x % 32;
    for (int item = (int)blockIdx.x; item < job.items; item = *next) {
        /* Last rows first: in a causal sequence they are the longest. */
        int first_row = (job.groups - 1 - item / job.split.parts) * QUERIES, part = item % job.split.parts;
        int row = first_row + e.query;
        if (row < job.in.q.shape[0]) write_unscored(job, s.team, row, part);
        fv_range range = range_of(job.in, first_row + lane % QUERIES);
        uint32_t pending =
            __ballot_sync(FV_ALL_LANES, lane < QUERIES && range.end - range.start > job.unscored);
        if (pending) scorer_load_queries(e, job.in, first_row);
        while (pending) {
            uint32_t before = pending;
            fv_range span = take_span(range_of(job.in, first_row + lane % QUERIES), pending);
            finish_span(job, e, s, row, part, span, range_of(job.in, row), (before ^ pending) >> e.query & 1);
        }
        if (!job.taken) return;
        __syncthreads();
        if (threadIdx.x == 0) *next = (int)gridDim.x + atomicAdd(job.taken, 1);
        __syncthreads();
    }
}

/* ---- The host's side ---- */

/* How a back end's kernel for a call divides the work. */
struct index_shape {
    int queries, warps; /* as in its scorer */
};

struct index_plan {
    index_job job;
    int blocks;
};

static index_plan plan_items(const fv_indexer_inputs *in, index_shape shape, int64_t blocks, int64_t overhead,
                             int64_t most_parts, fv_arena *arena) {
    index_plan plan = {};
    index_job &job = plan.job;
    job.in = *in;
    for (int sampled = 0; sampled < 2; sampled++) {
        int64_t stride = in->k_scale.stride[0] * (sampled ? FV_SAMPLE_STRIDE : 1);
        job.key_scales[sampled] = fv_make_strand(in->k_scale.data, in->k_scale.dtype, stride, 4 * stride);
    }
    job.groups = (int)fv_ceil_div(in->q.shape[0], shape.queries);
    job.split.parts = fv_count_parts(job.groups, blocks, in->k.shape[0], overhead, most_parts);
    job.items = job.groups * job.split.parts;
    plan.blocks = (int)fv_min(job.items, blocks);
    if (job.items > plan.blocks) job.taken = (int *)fv_arena_take(arena, sizeof(int));
    return plan;
}

static index_plan plan_scores(const fv_indexer_scores_args *a, index_shape shape, const fv_device *device,
                              fv_arena *arena) {
    index_plan plan = plan_items(&a->in, shape, device->processors, 256, INT32_MAX, arena);
    plan.job.matrix = (float *)a->scores.data;
    if (fv_element_count(&a->scores) == 0) plan.blocks = 0;
    return plan;
}

static index_plan plan_topk(const fv_indexer_topk_args *a, index_shape shape, const fv_device *device,
                            fv_arena *arena) {
    int topk = (int)a->out.indices.shape[1], step = shape.warps * FV_WARP_STEP;
    /* A list that holds every key is never full. */
    int capacity = (int)fv_min(fv_list_capacity(topk, step), fv_round_up(a->in.k.shape[0] + 1, FV_LIST_STEP));
    int64_t block_bytes = (int64_t)FV_ENTRY_BYTES * shape.queries * capacity;
    int64_t blocks = fv_min(device->processors, (192 << 20) / block_bytes);
    index_plan plan = plan_items(&a->in, shape, blocks, 512 + topk / 2, fv_most_parts(&a->out), arena);
    index_job &job = plan.job;
    job.split = fv_split_rows(&a->out, job.split.parts, arena);
    job.unscored = topk == 0 ? INT32_MAX : fv_present(&a->out.scores) ? 0 : topk;
    job.topk = topk, job.capacity = capacity, job.guess_place = fv_guess_place(topk);
    job.lists = (char *)fv_arena_take(arena, plan.blocks * block_bytes);
    return plan;
}

/* The back end's file defines these two as well. */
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

static size_t topk_workspace(const void *args, const fv_device *device) {
    const fv_indexer_topk_args *a = (const fv_indexer_topk_args *)args;
    fv_arena arena = {NULL, 0};
    plan_topk(a, shape_for(&a->in), device, &arena);
    return arena.used;
}

static fv_status run_topk(const void *args, const fv_call *call) {
    const fv_indexer_topk_args *a = (const fv_indexer_topk_args *)args;
    fv_arena arena = {call->work, 0};
    index_plan plan = plan_topk(a, shape_for(&a->in), &call->device, &arena);
    FV_TRY(run_plan(plan, call));
    return fv_merge_parts(&plan.job.split, &a->out, call);
}
