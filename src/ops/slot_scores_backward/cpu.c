/* Queries go in chunks, each in two passes:
 *
 *     by query   dq, d_weights, and a record of what each slot adds to dk
 *     by key     each task owns some rows of dk, and adds the chunk's records to them in order
 *
 * So dk is summed in order of query and slot, whatever the threads are. */
#include <string.h>

#include "cpu/parallel.h"
#include "cpu/slots.h"
#include "cpu/sums.h"
#include "foveal/loss.h"

/* A worker's share of a chunk's records: enough to pay for the two barriers, and likely still in cache. */
enum { RECORD_BYTES_PER_WORKER = 1 << 20, TILE_KEYS = 96 };

typedef struct {
    const fv_slot_scores_backward_args *args;
    const fv_kernels *kernels;
    const fv_gemm *gemm;
    int heads, workers;
    float *dk;
    fv_pieces scratch, records; /* for each worker; for each query of the chunk */
    int64_t first_row, rows;    /* the chunk */
} backward_job;

typedef struct {
    fv_tile q, k, d_dots, remainders;
    fv_block dots; /* [keys, heads], and then their gradient */
    fv_block dq;
} scratch;

typedef struct {
    int32_t *count, *keys;
    fv_block dk; /* a row for each key */
} query_record;

static scratch take_scratch(fv_arena *arena, const backward_job *job) {
    int lanes = (int)fv_round_up(job->heads, job->kernels->lanes);
    scratch s;
    s.q = fv_take_tile(arena, job->heads, FV_INDEX_DIM, FV_RIGHT | FV_RIGHT_T);
    s.k = fv_take_tile(arena, TILE_KEYS, FV_INDEX_DIM, FV_LEFT | FV_RIGHT);
    s.d_dots = fv_take_tile(arena, TILE_KEYS, lanes, FV_LEFT | FV_LEFT_T);
    s.remainders = fv_take_tile(arena, TILE_KEYS, lanes, FV_LEFT_T);
    s.dots = fv_take_block(arena, TILE_KEYS, lanes);
    s.dq = fv_take_block(arena, job->heads, FV_INDEX_DIM);
    return s;
}

static query_record take_record(fv_arena *arena, const backward_job *job) {
    int slots = (int)job->args->in.indices.shape[1];
    query_record record;
    record.count = fv_arena_take(arena, sizeof *record.count);
    record.keys = fv_arena_take(arena, slots * (int64_t)sizeof *record.keys);
    record.dk = fv_take_block(arena, slots + 16, FV_INDEX_DIM); /* a product may write past its rows */
    return record;
}

static query_record record_of(const backward_job *job, int64_t i) {
    fv_arena arena = fv_piece(job->records, i);
    return take_record(&arena, job);
}

/* Keeps the batch's slots that have a gradient, and gives those gradients. */
static void keep_gradients(const fv_tensor *d_scores, fv_slot_walk *walk, float *gradients) {
    int kept = 0;
    for (int n = 0; n < walk->count; n++) {
        gradients[kept] = fv_load_float32(d_scores, walk->row, walk->slots[n]);
        walk->keys[kept] = walk->keys[n];
        kept += gradients[kept] != 0;
    }
    walk->count = kept;
}

static void by_query(const void *context, int worker, int64_t i) {
    const backward_job *job = context;
    const fv_slot_scores_backward_args *a = job->args;
    const fv_kernels *kernels = job->kernels;
    const fv_gemm *gemm = job->gemm;
    fv_arena arena = fv_piece(job->scratch, worker);
    scratch s = take_scratch(&arena, job);
    query_record record = record_of(job, i);
    int64_t row = job->first_row + i;
    float factor = fv_row_factor(&a->factors, row) * a->in.scale;

    float weights[FV_MAX_INDEX_HEADS], d_weights[FV_MAX_INDEX_HEADS] = {0}, gradients[TILE_KEYS];
    fv_widen_row(kernels, weights, &a->in.weights, row);
    kernels->narrow(weights, FV_FLOAT32, weights, factor, s.dots.columns);
    gemm->load(&s.q, fv_token_rows(&a->in.q, row));
    fv_slot_walk walk;
    fv_start_slots(&walk, &a->in.indices, &a->in.lengths, &a->in.k, row);
    int count = 0;
    for (; factor != 0 && fv_next_slots(&walk, TILE_KEYS); count += walk.count) {
        keep_gradients(&a->d_scores, &walk, gradients);
        if (!walk.count) continue;
        fv_block dots = fv_corner(s.dots, walk.count, s.dots.columns);
        gemm->load(&s.k, fv_slot_rows(&walk));
        gemm->multiply(dots, s.k.left, s.q.right_t, FV_INDEX_DIM, false);
        kernels->relu_gradient(dots, gradients, weights, d_weights);
        gemm->load(&s.d_dots, fv_block_rows(dots));
        gemm->multiply(s.dq, s.d_dots.left_t, s.k.right, walk.count, count > 0);
        gemm->multiply(fv_part(record.dk, count, 0, walk.count, FV_INDEX_DIM), s.d_dots.left, s.q.right,
                       job->heads, false);
        if (gemm->dtype == FV_BFLOAT16) { /* or a mean that the keys share would not cancel in dq */
            kernels->keep_remainders(dots);
            gemm->load(&s.remainders, fv_block_rows(dots));
            gemm->multiply(s.dq, s.remainders.left_t, s.k.right, walk.count, true);
        }
        memcpy(record.keys + count, walk.keys, (size_t)walk.count * sizeof *walk.keys);
    }
    *record.count = count;

    for (int h = 0; h < job->heads; h++) {
        if (!count) memset(fv_block_row(s.dq, h), 0, FV_INDEX_DIM * sizeof(float));
        kernels->narrow(fv_element(&a->dq, (row * job->heads + h) * FV_INDEX_DIM), a->dq.dtype,
                        fv_block_row(s.dq, h), 1, FV_INDEX_DIM);
    }
    float rounded[FV_MAX_INDEX_HEADS]; /* `narrow` writes whole vectors */
    kernels->narrow(rounded, a->d_weights.dtype, d_weights, count ? factor : 1, s.dots.columns);
    memcpy(fv_element(&a->d_weights, row * job->heads), rounded,
           (size_t)job->heads * (size_t)fv_dtype_bytes(a->d_weights.dtype));
}

static void by_key(const void *context, int worker, int64_t group) {
    (void)worker;
    const backward_job *job = context;
    for (int64_t i = 0; i < job->rows; i++) {
        query_record record = record_of(job, i);
        for (int n = 0; n < *record.count; n++)
            if (fv_key_group(record.keys[n], job->workers) == group)
                job->kernels->add_scaled(job->dk + record.keys[n] * (int64_t)FV_INDEX_DIM,
                                         fv_block_row(record.dk, n), 1, FV_INDEX_DIM);
    }
}

static backward_job plan(const fv_slot_scores_backward_args *args, const fv_device *device, fv_arena *arena) {
    const fv_tensor *q = &args->in.q;
    backward_job job = {.args = args, .kernels = fv_cpu_kernels(), .heads = (int)q->shape[1]};
    job.gemm = fv_gemm_for(job.kernels, q->dtype);
    job.workers = fv_worker_count(device, (double)fv_element_count(q) * (double)args->d_scores.shape[1] / 4);
    fv_arena one = {NULL, 0}, record = {NULL, 0};
    take_scratch(&one, &job);
    take_record(&record, &job);
    job.rows = fv_min(job.workers * fv_ceil_div(RECORD_BYTES_PER_WORKER, (int64_t)record.used), q->shape[0]);
    job.scratch = fv_take_pieces(arena, job.workers, one.used);
    job.records = fv_take_pieces(arena, job.rows, record.used);
    job.dk = fv_take_sums(arena, &args->dk);
    return job;
}

static size_t workspace(const void *args, const fv_device *device) {
    fv_arena arena = {NULL, 0};
    plan(args, device, &arena);
    return arena.used;
}

static fv_status run(const void *args, const fv_call *call) {
    backward_job job = plan(args, &call->device, &(fv_arena){call->work, 0});
    int64_t rows = job.args->in.q.shape[0];
    fv_clear_sums(job.dk, fv_element_count(&job.args->dk), &call->device);
    for (; job.first_row < rows; job.first_row += job.rows) {
        job.rows = fv_min(job.rows, rows - job.first_row);
        fv_run_tasks(by_query, &job, job.rows, job.workers);
        fv_run_tasks(by_key, &job, job.workers, job.workers);
    }
    fv_round_sums(job.dk, &job.args->dk, &call->device);
    return FV_OK;
}

FV_IMPL fv_slot_scores_backward_cpu = {FV_BACKEND_CPU, fv_cpu_refusal, workspace, run};
