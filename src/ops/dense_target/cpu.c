/* The dense lse and mass on the CPU. A task is at most as many queries as a run may have, and fewer
 * if that gives each worker as many tasks. No row's bits depend on the others in its task.
 *
 * Here a product costs far more than storing it. So a mass that must find its own lse keeps as many tiles of
 * products as there is room for, and multiplies only the others again. */
#include <float.h>
#include <string.h>

#include "cpu/attention.h"
#include "cpu/dense.h"
#include "foveal/dense_loss.h"
#include "rules/softmax.h"

enum { MOST_KEPT_BYTES = 96 << 20 }; /* by all workers together */

typedef struct {
    const void *args;
    const fv_attention_inputs *in;
    int queries, workers;
    int64_t tasks, kept_tiles;
    fv_pieces scratch, kept; /* kept_tiles blocks of products for each worker */
    float sink[FV_MAX_HEADS];
} target_job;

typedef struct {
    const target_job *job;
    int worker;
    fv_dense dense;
    float *own_dots;
    int32_t first, end;                         /* queries */
    float max[FV_RUN_HEADS], sum[FV_RUN_HEADS]; /* of each of their heads, so far */
} target_task;

static target_job plan(const void *args, const fv_attention_inputs *in, int64_t keys_to_keep,
                       const fv_device *device, fv_arena *arena) {
    target_job job = {.args = args, .in = in};
    const int64_t rows = fv_max(in->q.shape[0], 1);
    double cycles = (double)fv_element_count(&in->q) * (double)fv_most_slots(in) / 32;
    job.workers = (int)fv_min(rows, fv_worker_count(device, cycles));
    int64_t turns = fv_ceil_div(rows, (int64_t)job.workers * fv_run_queries(&in->q));
    job.queries = (int)fv_ceil_div(rows, turns * job.workers);
    job.tasks = fv_ceil_div(in->q.shape[0], job.queries);
    job.workers = (int)fv_clamp(job.tasks, 1, job.workers);
    fv_arena one = {NULL, 0}, tile = {NULL, 0};
    fv_block dots = fv_take_dense(&one, &in->q, 0, 0).dots;
    job.scratch = fv_take_pieces(arena, job.workers, one.used);
    fv_take_block(&tile, dots.rows, dots.columns);
    job.kept_tiles = fv_min(fv_ceil_div(keys_to_keep, FV_DENSE_TILE_KEYS),
                            MOST_KEPT_BYTES / job.workers / (int64_t)tile.used);
    job.kept = fv_take_pieces(arena, job.workers * job.kept_tiles, tile.used);
    return job;
}

/* From the last queries to the first, since in a causal sequence the last are the longest. */
static target_task start_task(const target_job *job, int worker, int64_t index) {
    fv_arena arena = fv_piece(job->scratch, worker);
    target_task task = {job, worker, .dense = fv_take_dense(&arena, &job->in->q, 0, 0)};
    task.own_dots = task.dense.dots.data;
    task.first = (int32_t)(job->tasks - 1 - index) * job->queries;
    task.end = (int32_t)fv_min(task.first + job->queries, job->in->q.shape[0]);
    for (int i = 0; i < FV_RUN_HEADS; i++) task.max[i] = -FLT_MAX;
    return task;
}

/* The loaded run by one of its tiles. `again` follows a pass over the same run. */
static fv_block products(target_task *task, const fv_tensor *pool, const fv_run *run, fv_range tile,
                         bool again) {
    const target_job *job = task->job;
    fv_dense *d = &task->dense;
    int64_t number = tile.start / FV_DENSE_TILE_KEYS - run->keys.start / FV_DENSE_TILE_KEYS;
    bool kept = number < job->kept_tiles;
    d->dots.data =
        kept ? (float *)fv_piece(job->kept, task->worker * job->kept_tiles + number).base : task->own_dots;
    if (kept && again) return fv_run_dots(d, run, tile);
    fv_load_keys(d, pool, tile);
    return fv_multiply_run(d, run, tile);
}

/* Takes the loaded run's keys into the running maximum and sum of its heads. */
static void add_run(target_task *task, const fv_tensor *pool, const fv_run *run) {
    const fv_dense *d = &task->dense;
    for (fv_range tile = {0, run->keys.start}; !fv_is_empty(tile = fv_tile_of(run, tile.end));) {
        fv_block dots = products(task, pool, run, tile, false);
        for (int row = 0, at = (run->first - task->first) * d->heads; row < dots.rows; row++, at++) {
            fv_range own = fv_overlap(run->ranges[row / d->heads], tile);
            if (!fv_is_empty(own))
                d->kernels->add_exponentials(fv_block_row(dots, row) + (own.start - tile.start),
                                             own.end - own.start, task->job->in->scale, &task->max[at],
                                             &task->sum[at]);
        }
    }
}

static void add_pool(target_task *task, const fv_tensor *pool, fv_ranges ranges) {
    for (fv_run run = {.first = task->first};
         fv_next_run(&run, &task->dense, &ranges, task->end, FV_ALL_KEYS);) {
        fv_load_run(&task->dense, &run);
        add_run(task, pool, &run);
    }
}

static float lse_of(const target_task *task, int32_t query, int head) {
    int at = (query - task->first) * task->dense.heads + head;
    return task->max[at] + logf(task->sum[at]);
}

static void find_lse(const void *context, int worker, int64_t index) {
    const target_job *job = context;
    const fv_attention_inputs *in = job->in;
    target_task task = start_task(job, worker, index);
    add_pool(&task, &in->window_kv, fv_window_ranges(in));
    add_pool(&task, &in->kv, fv_pool_ranges(in, FV_MAX_EXTENT));
    float *lse = fv_element(&((const fv_dense_lse_args *)job->args)->lse, task.first * in->q.shape[1]);
    for (int32_t query = task.first; query < task.end; query++)
        for (int h = 0; h < task.dense.heads; h++) *lse++ = lse_of(&task, query, h);
}

static size_t lse_workspace(const void *args, const fv_device *device) {
    fv_arena arena = {NULL, 0};
    plan(args, &((const fv_dense_lse_args *)args)->in, 0, device, &arena);
    return arena.used;
}

static fv_status run_lse(const void *args, const fv_call *call) {
    target_job job =
        plan(args, &((const fv_dense_lse_args *)args)->in, 0, &call->device, &(fv_arena){call->work, 0});
    fv_run_tasks(find_lse, &job, job.tasks, job.workers);
    return FV_OK;
}

FV_IMPL fv_dense_lse_cpu = {FV_BACKEND_CPU, fv_cpu_refusal, lse_workspace, run_lse};

static void fill_outside(const fv_dense_mass_args *args, const fv_ranges *ranges, int32_t row) {
    fv_range inside = fv_matrix_columns(args->local, fv_range_at(ranges, row));
    float *to = fv_element(&args->mass, row * args->mass.stride[0]);
    for (int j = 0; j < inside.start; j++) to[j] = args->outside;
    for (int j = inside.end; j < args->mass.shape[1]; j++) to[j] = args->outside;
}

static void weigh_run(target_task *task, const fv_run *run) {
    const fv_dense_mass_args *args = task->job->args;
    const fv_dense *d = &task->dense;
    bool given = fv_present(&args->lse);
    fv_load_run(&task->dense, run);
    if (!given) add_run(task, &args->in.kv, run);
    fv_mass_terms terms[FV_RUN_HEADS] = {0}, *next = terms;
    for (int32_t query = run->first; query < run->first + run->count; query++)
        for (int h = 0; h < d->heads; h++)
            *next++ = fv_head_mass(given ? fv_load_float32(&args->lse, query, h) : lse_of(task, query, h),
                                   task->job->sink[h]);
    for (fv_range tile = {0, run->keys.start}; !fv_is_empty(tile = fv_tile_of(run, tile.end));) {
        fv_block dots = products(task, &args->in.kv, run, tile, !given);
        for (int i = 0; i < run->count; i++) {
            fv_range own = fv_overlap(fv_cut_range(run->ranges[i], args->mass.shape[1]), tile);
            if (fv_is_empty(own)) continue;
            float mass[FV_DENSE_TILE_KEYS] = {0};
            for (int row = i * d->heads; row < (i + 1) * d->heads; row++)
                d->kernels->add_mass(mass, fv_block_row(dots, row), dots.columns, args->in.scale,
                                     terms[row].shift, terms[row].factor);
            int64_t at =
                fv_matrix_offset(&args->mass, args->local, run->first + i, run->ranges[i], own.start);
            memcpy(fv_element(&args->mass, at), mass + (own.start - tile.start),
                   (size_t)(own.end - own.start) * sizeof *mass);
        }
    }
}

static void find_mass(const void *context, int worker, int64_t index) {
    const target_job *job = context;
    const fv_dense_mass_args *args = job->args;
    target_task task = start_task(job, worker, index);
    fv_ranges ranges = fv_pool_ranges(&args->in, args->mass.shape[1]);
    for (int32_t row = task.first; !args->ranges_only && row < task.end; row++)
        fill_outside(args, &ranges, row);
    if (!fv_present(&args->lse)) {
        add_pool(&task, &args->in.window_kv, fv_window_ranges(&args->in));
        ranges = fv_pool_ranges(&args->in, FV_MAX_EXTENT);
    }
    for (fv_run run = {.first = task.first}; fv_next_run(&run, &task.dense, &ranges, task.end, FV_ALL_KEYS);)
        weigh_run(&task, &run);
}

static target_job plan_mass(const fv_dense_mass_args *args, const fv_device *device, fv_arena *arena) {
    return plan(args, &args->in, fv_present(&args->lse) ? 0 : args->mass.shape[1], device, arena);
}

static size_t mass_workspace(const void *args, const fv_device *device) {
    fv_arena arena = {NULL, 0};
    plan_mass(args, device, &arena);
    return arena.used;
}

static fv_status run_mass(const void *args, const fv_call *call) {
    target_job job = plan_mass(args, &call->device, &(fv_arena){call->work, 0});
    fv_widen_sink(fv_cpu_kernels(), job.sink, job.in);
    fv_run_tasks(find_mass, &job, job.tasks, job.workers);
    return FV_OK;
}

FV_IMPL fv_dense_mass_cpu = {FV_BACKEND_CPU, fv_cpu_refusal, mass_workspace, run_mass};
