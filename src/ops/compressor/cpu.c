/* The compressor on the CPU. A task takes a strip of channels through a chunk of consecutive entries, and
 * sums its own part of d_bias. Chunks depend on shapes alone, so every thread count gives the same bits. */
#include <string.h>

#include "cpu/parallel.h"
#include "cpu/tile.h"
#include "rules/pooling.h"

enum { MAX_STRIP = 512, STRIP_FLOATS = 32768, MAX_CHUNKS = 64, LEAST_CHUNK = 4, TASK_TOKENS = 1024 };

typedef struct {
    const fv_compressor_inputs *in;
    const fv_tensor *entries;                    /* the output, or in the backward its gradient */
    const fv_compressor_backward_args *backward; /* NULL in the forward */
    const fv_kernels *kernels;
    fv_pool_window window;
    int strip, strips, workers;
    int64_t chunk, chunks;
    fv_pieces scratch;
    float *sums; /* [chunks, window rows, d] */
} job;

typedef struct {
    fv_block gates, values, bias;
    float *entry, *d_entry;
} scratch;

static scratch take_scratch(fv_arena *arena, const job *j) {
    scratch s;
    s.gates = fv_take_block(arena, j->window.rows, j->strip);
    s.values = fv_take_block(arena, j->window.rows, j->strip);
    s.bias = fv_take_block(arena, j->window.rows, j->strip);
    s.entry = fv_arena_take(arena, j->strip * (int64_t)sizeof(float));
    s.d_entry = fv_arena_take(arena, j->strip * (int64_t)sizeof(float));
    return s;
}

static job plan_job(const fv_compressor_inputs *in, const fv_tensor *entries,
                    const fv_compressor_backward_args *backward, const fv_device *device, fv_arena *arena) {
    job j = {in, entries, backward, fv_cpu_kernels(), .window = fv_pool_window_of(in)};
    j.strip = (int)fv_min(fv_round_up(STRIP_FLOATS / j.window.rows, FV_MAX_LANES), MAX_STRIP);
    j.strips = (int)fv_ceil_div(j.window.width, j.strip);
    j.chunk = fv_max(fv_ceil_div(entries->shape[0], MAX_CHUNKS), LEAST_CHUNK);
    j.chunks = fv_ceil_div(entries->shape[0], j.chunk);
    j.workers = fv_worker_count(device, 2.0 * (double)fv_element_count(&in->values));
    fv_arena one = {NULL, 0};
    take_scratch(&one, &j);
    j.scratch = fv_take_pieces(arena, j.workers, one.used);
    if (backward)
        j.sums = fv_arena_take(arena, j.chunks * fv_element_count(&in->bias) * (int64_t)sizeof(float));
    return j;
}

static void *at(const fv_tensor *t, int64_t row, int64_t column) {
    return fv_element(t, row * t->stride[0] + column * t->stride[1]);
}

static void read_row(const job *j, float *to, const fv_tensor *t, int64_t row, int column, int count) {
    enum { AHEAD = 4 };
    /* The hardware's prefetcher does not follow a strip from row to row. */
    if (count < t->shape[1] && t->stride[1] == 1 && row + AHEAD < t->shape[0])
        fv_prefetch(at(t, row + AHEAD, column), count * (int64_t)fv_dtype_bytes(t->dtype));
    j->kernels->widen(to, at(t, row, column), t->dtype, count, t->stride[1]);
}

static void write_row(const job *j, const fv_tensor *t, int64_t row, int column, const float *from,
                      int count) {
    j->kernels->narrow(at(t, row, column), t->dtype, from, 1.0f, count);
}

/* `sums` is the task's part of d_bias, a strip that starts at `channel`. */
static void take_entry(const job *j, scratch s, fv_block sums, int channel, int32_t entry, fv_pooled pooled) {
    int first = pooled.first_row, rows = j->window.rows - first, count = sums.columns;
    for (int k = first; k < j->window.rows; k++) {
        int column = fv_pool_column(j->window, k) + channel;
        read_row(j, fv_block_row(s.gates, k), &j->in->gates, pooled.first_token + k, column, count);
        read_row(j, fv_block_row(s.values, k), &j->in->values, pooled.first_token + k, column, count);
    }
    fv_block gates = fv_part(s.gates, first, 0, rows, count),
             values = fv_part(s.values, first, 0, rows, count);
    j->kernels->pool(s.entry, gates, fv_part(s.bias, first, 0, rows, count), values);
    if (!j->backward) {
        write_row(j, j->entries, entry, channel, s.entry, count);
        return;
    }
    read_row(j, s.d_entry, j->entries, entry, channel, count);
    j->kernels->pool_gradient(gates, values, fv_part(sums, first, 0, rows, count), s.entry, s.d_entry);
    for (int k = first; k < j->window.rows; k++) {
        int column = fv_pool_column(j->window, k) + channel;
        write_row(j, &j->backward->d_gates, pooled.first_token + k, column, fv_block_row(s.gates, k), count);
        write_row(j, &j->backward->d_values, pooled.first_token + k, column, fv_block_row(s.values, k),
                  count);
    }
}

static void take_chunk(const void *arguments, int worker, int64_t task) {
    const job *j = arguments;
    const fv_pool_window w = j->window;
    fv_arena arena = fv_piece(j->scratch, worker);
    scratch s = take_scratch(&arena, j);
    int64_t chunk = task / j->strips, entries = j->entries->shape[0];
    int channel = (int)(task % j->strips) * j->strip;
    fv_block sums = {NULL, w.rows, (int)fv_min(j->strip, w.width - channel), w.width};
    if (j->backward) sums.data = j->sums + chunk * w.rows * w.width + channel;
    for (int k = 0; k < w.rows; k++) {
        read_row(j, fv_block_row(s.bias, k), &j->in->bias, fv_pool_bias_row(w, k),
                 fv_pool_column(w, k) + channel, sums.columns);
        if (j->backward) memset(fv_block_row(sums, k), 0, (size_t)sums.columns * sizeof(float));
    }
    fv_pooled_blocks blocks = {0};
    for (int32_t entry = (int32_t)(chunk * j->chunk); entry < fv_min((chunk + 1) * j->chunk, entries);
         entry++) {
        if (entry >= blocks.same_until) blocks = fv_find_blocks(j->in, entries, entry, true);
        take_entry(j, s, sums, channel, entry, fv_pooled_into(w, blocks, entry));
    }
}

static void add_up_bias_row(const void *arguments, int worker, int64_t row) {
    (void)worker;
    const job *j = arguments;
    const fv_pool_window w = j->window;
    float *total =
        at(&j->backward->d_bias, fv_pool_bias_row(w, (int32_t)row), fv_pool_column(w, (int32_t)row));
    memset(total, 0, (size_t)w.width * sizeof(float));
    for (int64_t chunk = 0; chunk < j->chunks; chunk++)
        j->kernels->add_scaled(total, j->sums + (chunk * w.rows + row) * w.width, 1.0f, w.width);
}

static void clear_unused(const void *arguments, int worker, int64_t task) {
    (void)worker;
    const job *j = arguments;
    int64_t end = fv_min((task + 1) * TASK_TOKENS, j->in->values.shape[0]);
    fv_pooled_blocks blocks = {0};
    for (int32_t token = (int32_t)task * TASK_TOKENS; token < end; token++) {
        if (token >= blocks.same_until) blocks = fv_find_blocks(j->in, j->entries->shape[0], token, false);
        int bytes = fv_unused_columns(j->window, blocks, token) * fv_dtype_bytes(j->in->values.dtype);
        memset(at(&j->backward->d_values, token, 0), 0, (size_t)bytes);
        memset(at(&j->backward->d_gates, token, 0), 0, (size_t)bytes);
    }
}

static size_t forward_workspace(const void *args, const fv_device *device) {
    const fv_compressor_forward_args *a = args;
    fv_arena arena = {NULL, 0};
    plan_job(&a->in, &a->entries, NULL, device, &arena);
    return arena.used;
}

static fv_status forward(const void *args, const fv_call *call) {
    const fv_compressor_forward_args *a = args;
    fv_arena arena = {call->work, 0};
    job j = plan_job(&a->in, &a->entries, NULL, &call->device, &arena);
    fv_run_tasks(take_chunk, &j, j.chunks * j.strips, j.workers);
    return FV_OK;
}

static size_t backward_workspace(const void *args, const fv_device *device) {
    const fv_compressor_backward_args *a = args;
    fv_arena arena = {NULL, 0};
    plan_job(&a->in, &a->d_entries, a, device, &arena);
    return arena.used;
}

static fv_status backward(const void *args, const fv_call *call) {
    const fv_compressor_backward_args *a = args;
    fv_arena arena = {call->work, 0};
    job j = plan_job(&a->in, &a->d_entries, a, &call->device, &arena);
    fv_run_tasks(clear_unused, &j, fv_ceil_div(a->in.values.shape[0], TASK_TOKENS), j.workers);
    fv_run_tasks(take_chunk, &j, j.chunks * j.strips, j.workers);
    fv_run_tasks(add_up_bias_row, &j, j.window.rows, j.workers);
    return FV_OK;
}

FV_IMPL fv_compressor_forward_cpu = {FV_BACKEND_CPU, fv_cpu_refusal, forward_workspace, forward};
FV_IMPL fv_compressor_backward_cpu = {FV_BACKEND_CPU, fv_cpu_refusal, backward_workspace, backward};
