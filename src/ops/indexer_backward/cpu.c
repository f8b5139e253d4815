/* The indexer's backward on the CPU. A task sums dq for some queries, or dk for a tile of keys, so no two add
 * to the same place, and the bits do not depend on the number of threads. With x = q . k:
 *
 *     queries    sums = (x > 0 ? d_scores : 0) * k
 *                dq = scale * weight * sums        d_weight = scale * q . sums
 *     keys       dk += scale * (x > 0 ? d_scores * weight : 0)' * q */
#include <string.h>

#include "cpu/dense.h"
#include "cpu/slots.h"
#include "foveal/dense_loss.h"

typedef struct {
    const fv_indexer_scores_backward_args *args;
    fv_ranges ranges;
    int queries, workers;
    int64_t key_tasks, tasks;
    fv_pieces scratch;
} backward_job;

typedef struct {
    fv_dense dense;
    fv_tile gated;
    fv_block sums;
} scratch;

static scratch take_scratch(fv_arena *arena, const fv_tensor *q, bool by_key) {
    scratch s = {.dense = fv_take_dense(arena, q, by_key ? FV_RIGHT : 0, by_key ? 0 : FV_RIGHT)};
    s.gated = fv_take_tile(arena, s.dense.dots.rows, FV_DENSE_TILE_KEYS, by_key ? FV_LEFT_T : FV_LEFT);
    s.sums = fv_take_block(arena, (int)fv_max(s.dense.dots.rows, FV_DENSE_TILE_KEYS), FV_INDEX_DIM);
    return s;
}

/* Multiplies the loaded run by the loaded tile of keys, and loads the gated coefficients. It returns them. */
static fv_block load_gated(const backward_job *job, scratch *s, const fv_run *run, fv_range tile,
                           bool weighted) {
    const fv_indexer_scores_backward_args *args = job->args;
    const fv_dense *d = &s->dense;
    fv_block dots = fv_multiply_run(d, run, tile);
    for (int i = 0; i < run->count; i++) {
        int32_t row = run->first + i;
        fv_range own = fv_overlap(run->ranges[i], tile);
        float d_scores[FV_DENSE_TILE_KEYS + FV_MAX_LANES] = {0}, weights[FV_MAX_INDEX_HEADS];
        if (!fv_is_empty(own)) {
            int64_t at = fv_matrix_offset(&args->d_scores, args->local, row, fv_range_at(&job->ranges, row),
                                          own.start);
            d->kernels->widen(d_scores + (own.start - tile.start), fv_element(&args->d_scores, at),
                              FV_FLOAT32, own.end - own.start, args->d_scores.stride[1]);
        }
        if (weighted) fv_widen_row(d->kernels, weights, &args->in.weights, row);
        d->kernels->gate_heads(fv_query_part(d, dots, i), d_scores, weighted ? weights : NULL);
    }
    d->gemm->load(&s->gated, fv_block_rows(dots));
    return dots;
}

static void store_dq(const backward_job *job, const fv_kernels *kernels, int64_t row, fv_block sums) {
    const fv_indexer_scores_backward_args *args = job->args;
    const fv_tensor *q = &args->in.q;
    float weights[FV_MAX_INDEX_HEADS], head[FV_INDEX_DIM];
    fv_widen_row(kernels, weights, &args->in.weights, row);
    for (int h = 0; h < sums.rows; h++) {
        int64_t at = row * sums.rows + h;
        kernels->widen(head, fv_element(q, row * q->stride[0] + h * q->stride[1]), q->dtype, FV_INDEX_DIM, 1);
        ((float *)args->d_weights.data)[at] =
            args->in.scale * kernels->dot(head, fv_block_row(sums, h), FV_INDEX_DIM);
        kernels->narrow(fv_element(&args->dq, at * FV_INDEX_DIM), args->dq.dtype, fv_block_row(sums, h),
                        args->in.scale * weights[h], FV_INDEX_DIM);
    }
}

static void clear_rows(const fv_tensor *t, int64_t first, int64_t end) {
    memset(fv_element(t, first * t->stride[0]), 0,
           (size_t)((end - first) * t->stride[0] * fv_dtype_bytes(t->dtype)));
}

static void sum_dq(const backward_job *job, scratch *s, int32_t first) {
    fv_dense *d = &s->dense;
    int32_t end = (int32_t)fv_min(first + job->queries, job->ranges.rows);
    clear_rows(&job->args->dq, first, end);
    clear_rows(&job->args->d_weights, first, end);
    for (fv_run run = {.first = first}; fv_next_run(&run, d, &job->ranges, end, FV_ALL_KEYS);) {
        fv_load_run(d, &run);
        fv_block sums = fv_corner(s->sums, run.count * d->heads, FV_INDEX_DIM);
        for (fv_range tile = {0, run.keys.start}; !fv_is_empty(tile = fv_tile_of(&run, tile.end));) {
            fv_load_keys(d, &job->args->in.k, tile);
            fv_block gated = load_gated(job, s, &run, tile, false);
            d->gemm->multiply(sums, s->gated.left, d->keys.right, tile.end - tile.start,
                              tile.start > run.keys.start);
            if (d->gemm->dtype == FV_BFLOAT16) { /* or a mean that the keys share would not cancel */
                d->kernels->keep_remainders(gated);
                d->gemm->load(&s->gated, fv_block_rows(gated));
                d->gemm->multiply(sums, s->gated.left, d->keys.right, tile.end - tile.start, true);
            }
        }
        for (int i = 0; i < run.count; i++)
            store_dq(job, d->kernels, run.first + i, fv_query_part(d, sums, i));
    }
}

static void sum_dk(const backward_job *job, scratch *s, int32_t first) {
    const fv_indexer_scores_backward_args *args = job->args;
    fv_dense *d = &s->dense;
    fv_range tile = {first, (int32_t)fv_min(first + FV_DENSE_TILE_KEYS, job->ranges.keys)};
    fv_block sums = fv_corner(s->sums, tile.end - tile.start, FV_INDEX_DIM);
    if (!args->accumulate) clear_rows(&args->dk, tile.start, tile.end);
    bool started = false;
    for (fv_run run = {0}; fv_next_run(&run, d, &job->ranges, job->ranges.rows, tile); started = true) {
        if (!started) fv_load_keys(d, &args->in.k, tile);
        fv_load_run(d, &run);
        load_gated(job, s, &run, tile, true);
        d->gemm->multiply(sums, s->gated.left_t, d->queries.right, run.count * d->heads, started);
    }
    for (int j = 0; started && j < sums.rows; j++)
        d->kernels->add_scaled(fv_element(&args->dk, (int64_t)(first + j) * FV_INDEX_DIM),
                               fv_block_row(sums, j), args->in.scale, FV_INDEX_DIM);
}

/* In a causal sequence the first keys and the last queries take longest, so they go first. */
static void run_task(const void *context, int worker, int64_t index) {
    const backward_job *job = context;
    fv_arena arena = fv_piece(job->scratch, worker);
    scratch s = take_scratch(&arena, &job->args->in.q, index < job->key_tasks);
    if (index < job->key_tasks)
        sum_dk(job, &s, (int32_t)index * FV_DENSE_TILE_KEYS);
    else
        sum_dq(job, &s, (int32_t)(job->tasks - 1 - index) * job->queries);
}

/* A short call takes fewer than a run may have, so that more threads can share it. */
static int task_queries(const fv_tensor *q) {
    enum { TASKS = 16, LEAST_HEADS = 64 };
    return (int)fv_min(fv_max(q->shape[0] / TASKS, fv_ceil_div(LEAST_HEADS, q->shape[1])), fv_run_queries(q));
}

static backward_job plan(const fv_indexer_scores_backward_args *args, const fv_device *device,
                         fv_arena *arena) {
    const fv_indexer_inputs *in = &args->in;
    backward_job job = {.args = args,
                        .ranges =
                            fv_ranges_in(&in->q, &in->k, &in->starts, &in->ends, args->d_scores.shape[1]),
                        .queries = task_queries(&in->q),
                        .key_tasks = fv_ceil_div(in->k.shape[0], FV_DENSE_TILE_KEYS)};
    job.tasks = job.key_tasks + fv_ceil_div(in->q.shape[0], job.queries);
    double cycles = (double)fv_element_count(&in->q) * (double)args->d_scores.shape[1] / 8;
    job.workers = (int)fv_min(fv_worker_count(device, cycles), job.tasks);
    fv_arena by_query = {NULL, 0}, by_key = {NULL, 0};
    take_scratch(&by_query, &in->q, false);
    take_scratch(&by_key, &in->q, true);
    job.scratch =
        fv_take_pieces(arena, job.workers, by_key.used > by_query.used ? by_key.used : by_query.used);
    return job;
}

static size_t workspace(const void *args, const fv_device *device) {
    fv_arena arena = {NULL, 0};
    plan(args, device, &arena);
    return arena.used;
}

static fv_status run(const void *args, const fv_call *call) {
    backward_job job = plan(args, &call->device, &(fv_arena){call->work, 0});
    fv_run_tasks(run_task, &job, job.tasks, job.workers);
    return FV_OK;
}

FV_IMPL fv_indexer_scores_backward_cpu = {FV_BACKEND_CPU, fv_cpu_refusal, workspace, run};
