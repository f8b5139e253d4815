#include "cpu/select.h"

#include <string.h>

/* Leaves room, within the promised 256 MiB, for alignment. */
#define MOST_BYTES ((int64_t)255 << 20)

fv_score_grid fv_divide_scores(int64_t rows, int64_t keys, int most_block_rows, int workers) {
    const int64_t least_part_keys = 2048;
    fv_score_grid grid = {rows, (int)fv_clamp(rows / workers, 1, most_block_rows), 1, workers};
    if (rows > 0 && rows < workers) grid.parts = (int)fv_clamp(keys / least_part_keys, 1, workers / rows);
    grid.workers = (int)fv_min(workers, fv_score_task_count(&grid));
    return grid;
}

int64_t fv_score_task_count(const fv_score_grid *grid) {
    return fv_ceil_div(grid->rows, grid->block_rows) * grid->parts;
}

fv_score_task fv_score_task_at(const fv_score_grid *grid, int64_t index) {
    /* Last rows first: in a causal sequence they are the longest, so the short ones even out the finish. */
    int64_t block = fv_ceil_div(grid->rows, grid->block_rows) - 1 - index / grid->parts;
    int64_t first_row = block * grid->block_rows;
    return (fv_score_task){first_row, (int)fv_min(grid->block_rows, grid->rows - first_row),
                           (int)(index % grid->parts), grid->parts};
}

fv_range fv_part_of_range(const fv_score_task *task, fv_range keys) {
    int64_t length = keys.end - keys.start;
    return (fv_range){keys.start + (int32_t)(length * task->part / task->parts),
                      keys.start + (int32_t)(length * (task->part + 1) / task->parts)};
}

typedef struct {
    const fv_score_producer *producer;
    const fv_selection *out;
    const fv_kernels *kernels;
    fv_score_grid grid;
    int keep, capacity;
    fv_pieces scratch, lists; /* for each worker; a block split into parts has lists for each task */
} select_job;

typedef struct {
    const select_job *job;
    fv_candidates rows[FV_MAX_BLOCK_ROWS];
} block_lists;

static block_lists *take_lists(fv_arena *arena, const select_job *job, int rows) {
    block_lists *lists = fv_arena_take(arena, sizeof *lists);
    int64_t bytes = (job->capacity + FV_CANDIDATE_BATCH) * (int64_t)sizeof(float);
    for (int i = 0; i < rows; i++) {
        fv_candidates list = {.cutoff = -1};
        list.ranks = fv_arena_take(arena, bytes);
        list.ids = fv_arena_take(arena, bytes);
        list.scores = fv_arena_take(arena, bytes);
        if (lists) lists->rows[i] = list;
    }
    if (lists) lists->job = job;
    return lists;
}

static size_t lists_bytes(const select_job *job, int rows) {
    fv_arena arena = {NULL, 0};
    take_lists(&arena, job, rows);
    return arena.used;
}

static void trim(const select_job *job, fv_candidates *list) {
    if (list->count > job->keep) job->kernels->keep_best(list, job->keep);
}

static void take_scores(void *state, int row, int32_t first_key, const float *scores, int count) {
    block_lists *lists = state;
    fv_candidates *list = &lists->rows[row];
    if (list->count + count > lists->job->capacity) trim(lists->job, list);
    lists->job->kernels->admit(list, scores, count, first_key);
}

static void write_row(const select_job *job, int64_t row, const fv_candidates *list) {
    ((int32_t *)job->out->lengths.data)[row] = list->count;
    int32_t *ids = (int32_t *)job->out->indices.data + row * job->keep;
    memcpy(ids, list->ids, (size_t)list->count * sizeof *ids);
    for (int i = list->count; i < job->keep; i++) ids[i] = FV_DEAD;
    if (!fv_present(&job->out->scores)) return;
    float *scores = (float *)job->out->scores.data + row * job->keep;
    memcpy(scores, list->scores, (size_t)list->count * sizeof *scores);
    for (int i = list->count; i < job->keep; i++) scores[i] = -INFINITY;
}

static void select_block(const void *context, int worker, int64_t index) {
    const select_job *job = context;
    fv_score_task task = fv_score_task_at(&job->grid, index);
    fv_arena arena = fv_piece(job->lists, task.parts > 1 ? index : worker);
    block_lists *lists = take_lists(&arena, job, task.rows);
    job->producer->produce(job->producer->state, fv_piece(job->scratch, worker), &task,
                           (fv_score_consumer){take_scores, lists});
    for (int i = 0; i < task.rows; i++) {
        trim(job, &lists->rows[i]);
        if (task.parts == 1) write_row(job, task.first_row + i, &lists->rows[i]);
    }
}

/* A block that is split has one row. */
static fv_candidates *list_of_part(const select_job *job, int64_t index) {
    return ((block_lists *)fv_piece(job->lists, index).base)->rows;
}

static void merge_parts(const void *context, int worker, int64_t block) {
    (void)worker;
    const select_job *job = context;
    int64_t first = block * job->grid.parts;
    fv_candidates *all = list_of_part(job, first);
    for (int part = 1; part < job->grid.parts; part++) {
        const fv_candidates *more = list_of_part(job, first + part);
        for (int i = 0; i < more->count; i++) {
            all->ranks[all->count] = more->ranks[i];
            all->ids[all->count] = more->ids[i];
            all->scores[all->count] = more->scores[i];
            all->count += more->ranks[i] > all->cutoff;
        }
        trim(job, all);
    }
    write_row(job, fv_score_task_at(&job->grid, first).first_row, all);
}

static select_job plan(const fv_score_producer *producer, const fv_selection *out, const fv_device *device,
                       fv_arena *arena) {
    select_job job = {producer, out, fv_cpu_kernels(), .keep = (int)out->indices.shape[1]};
    job.capacity = 2 * job.keep + FV_CANDIDATE_BATCH;
    int64_t rows = out->indices.shape[0];
    double cycles = (double)rows * ((double)producer->keys * producer->cycles_per_score + job.capacity);
    int64_t most_workers =
        MOST_BYTES / (int64_t)(producer->scratch_bytes + lists_bytes(&job, producer->most_block_rows));
    int workers = (int)fv_min(fv_worker_count(device, cycles), most_workers);
    job.grid = fv_divide_scores(rows, producer->keys, producer->most_block_rows, workers);
    job.scratch = fv_take_pieces(arena, job.grid.workers, producer->scratch_bytes);
    job.lists = fv_take_pieces(arena, job.grid.workers, lists_bytes(&job, job.grid.block_rows));
    return job;
}

size_t fv_select_bytes(const fv_score_producer *producer, const fv_selection *out, const fv_device *device) {
    fv_arena arena = {NULL, 0};
    plan(producer, out, device, &arena);
    return arena.used;
}

void fv_select(const fv_score_producer *producer, const fv_selection *out, const fv_call *call) {
    select_job job = plan(producer, out, &call->device, &(fv_arena){call->work, 0});
    if (job.keep == 0) {
        for (int64_t row = 0; row < job.grid.rows; row++) ((int32_t *)out->lengths.data)[row] = 0;
        return;
    }
    fv_run_tasks(select_block, &job, fv_score_task_count(&job.grid), job.grid.workers);
    if (job.grid.parts > 1) fv_run_tasks(merge_parts, &job, job.grid.rows, job.grid.workers);
}
