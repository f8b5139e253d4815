#include "ops/attention_backward/cpu.h"

#include "cpu/mass.h"
#include "cpu/sums.h"

/* A worker's share of a chunk's records: enough to pay for the two barriers, and likely still in cache. */
#define RECORD_BYTES_PER_WORKER (2 << 20)

/* A task loads its slice of q and dout for every query, so it should find a fair number of keys there. When
 * there are too few for that, workers take slices of columns in place of groups of keys. */
static void divide_dkv(fv_backward_job *job) {
    const fv_attention_job *base = &job->base;
    int64_t most_groups = fv_clamp(fv_most_slots(base->in) / 48, 1, FV_MAX_KEY_GROUPS);
    int slices = 1;
    while (slices * 2 <= base->dim / 64 && slices * most_groups < base->workers) slices *= 2;
    job->slice_columns = (int)fv_round_up(fv_ceil_div(base->dim, slices), FV_MAX_LANES);
    job->slices = (int)fv_ceil_div(base->dim, job->slice_columns);
    job->key_groups = (int)fv_clamp(base->workers / job->slices, 1, FV_MAX_KEY_GROUPS);
}

static int64_t sum_count(const fv_backward_job *job) { return fv_key_count(job->base.in) * job->base.dim; }

static bool sums_in_place(const fv_attention_backward_args *args) {
    return args->dkv.dtype == FV_FLOAT32 && args->d_window_kv.shape[0] == 0;
}

static fv_backward_job plan(const fv_attention_backward_args *args, const fv_device *device,
                            fv_arena *arena) {
    fv_backward_job job = {.base = fv_plan_attention(&args->in, &args->out, device), .args = args};
    fv_attention_job *base = &job.base;
    fv_arena record = {NULL, 0};
    fv_take_record(&record, base);

    /* Dispatch adds up to FV_WORK_ALIGNMENT. */
    size_t limit = args->scratch_limit > FV_WORK_ALIGNMENT ? args->scratch_limit - FV_WORK_ALIGNMENT : 0;
    job.slice_columns = base->dim;
    size_t scratch_bytes =
        (size_t)fv_max((int64_t)fv_backward_by_query_bytes(&job), (int64_t)fv_backward_by_key_bytes(&job));
    base->workers = (int)fv_clamp((int64_t)(limit / (scratch_bytes + record.used)), 1, base->workers);
    divide_dkv(&job);
    size_t taken = (size_t)base->workers * scratch_bytes;
    int64_t room = limit > taken ? (int64_t)((limit - taken) / record.used) : 0;
    int64_t wanted = base->workers * fv_ceil_div(RECORD_BYTES_PER_WORKER, (int64_t)record.used);
    job.rows = fv_min(fv_clamp(room, 1, wanted), args->in.q.shape[0]);

    job.scratch = fv_take_pieces(arena, base->workers, scratch_bytes);
    job.records = fv_take_pieces(arena, job.rows, record.used);
    job.dkv =
        sums_in_place(args) ? args->dkv.data : fv_arena_take(arena, sum_count(&job) * (int64_t)sizeof(float));
    return job;
}

static fv_attention_mass_args mass_of(const fv_attention_backward_args *args) {
    return (fv_attention_mass_args){sizeof(fv_attention_mass_args), args->in, args->lse, args->mass};
}

static size_t workspace(const void *args, const fv_device *device) {
    fv_arena arena = {NULL, 0};
    plan(args, device, &arena);
    fv_attention_mass_args mass = mass_of(args);
    size_t later = fv_present(&mass.mass) ? fv_cpu_mass_workspace(&mass, device) : 0;
    return later > arena.used ? later : arena.used;
}

static fv_status run(const void *arguments, const fv_call *call) {
    const fv_attention_backward_args *args = arguments;
    fv_backward_job job = plan(args, &call->device, &(fv_arena){call->work, 0});
    const fv_attention_job *base = &job.base;
    fv_widen_sink(base->kernels, job.base.sink, &args->in);
    int64_t rows = args->in.q.shape[0];
    fv_clear_sums(job.dkv, sum_count(&job), &call->device);

    double d_sink[FV_MAX_HEADS] = {0};
    for (; job.first_row < rows; job.first_row += job.rows) {
        job.rows = fv_min(job.rows, rows - job.first_row);
        fv_run_tasks(fv_backward_by_query, &job, job.rows * base->groups, base->workers);
        fv_run_tasks(fv_backward_by_key, &job, (int64_t)job.key_groups * job.slices, base->workers);
        for (int64_t i = 0; fv_present(&args->d_sink) && i < job.rows; i++) {
            const float *terms = fv_record_of(&job, job.first_row + i).d_sink;
            for (int h = 0; h < base->heads; h++) d_sink[h] += terms[h];
        }
    }

    fv_round_sums(job.dkv, &args->dkv, &call->device);
    fv_round_sums(job.dkv + fv_element_count(&args->dkv), &args->d_window_kv, &call->device);
    for (int h = 0; fv_present(&args->d_sink) && h < base->heads; h++)
        ((float *)args->d_sink.data)[h] = (float)d_sink[h];
    fv_attention_mass_args mass = mass_of(args);
    return fv_present(&mass.mass) ? fv_cpu_mass(&mass, call) : FV_OK;
}

FV_IMPL fv_attention_backward_cpu = {FV_BACKEND_CPU, fv_cpu_refusal, workspace, run};
