/* Sparse attention forward on the CPU: an online softmax over tiles of live keys. */
#include <float.h>
#include <string.h>

#include "cpu/attention.h"
#include "cpu/mass.h"
#include "ops/attention_forward/mass.h"
#include "ops/attention_forward/prefix.h"
#include "rules/softmax.h"

typedef struct {
    fv_attention_job base;
    const fv_attention_forward_args *args;
    bool keeps_dots; /* and makes the mass from them: a task is then all groups of a query */
    fv_pieces scratch;
} forward_job;

typedef struct {
    fv_tile q, kv, p;
    fv_block scores; /* [keys, heads] */
    fv_block out;    /* [heads, d_v], not yet normalised */
    fv_block dots;   /* [live keys, all heads] of the query; no rows unless they are kept */
    int keys;        /* so far */
} scratch;

static scratch take_scratch(fv_arena *arena, const forward_job *forward) {
    const fv_attention_job *job = &forward->base;
    scratch s = {0};
    s.q = fv_take_tile(arena, job->group_heads, job->dim, FV_RIGHT_T);
    s.kv = fv_take_tile(arena, job->tile_keys, job->dim, FV_LEFT | FV_RIGHT);
    s.p = fv_take_tile(arena, job->tile_keys, job->group_heads, FV_LEFT_T);
    s.scores = fv_take_block(arena, job->tile_keys, job->group_heads);
    s.out = fv_take_block(arena, job->group_heads, job->value_dim);
    if (forward->keeps_dots) s.dots = fv_take_slot_block(arena, job, job->heads);
    return s;
}

static float lse_of(const fv_running_softmax *softmax, int h) {
    return softmax->sum[h] == 0 ? -INFINITY : softmax->max[h] + logf(softmax->sum[h]);
}

static void write_prefix_lse(const forward_job *job, const fv_attention_task *task,
                             const fv_running_softmax *softmax) {
    float *heads = (float *)job->args->prefix_lse.data + task->row * job->base.heads + task->first_head;
    for (int h = 0; h < task->heads; h++) heads[h] = fv_prefix_lse(job->args, task->row, lse_of(softmax, h));
}

static void write_results(const forward_job *job, const fv_attention_task *task, fv_block sums,
                          const fv_running_softmax *softmax) {
    const fv_tensor *out = &job->args->out;
    for (int h = 0; h < task->heads; h++) {
        int64_t at = task->row * job->base.heads + task->first_head + h;
        float sum = softmax->sum[h], lse = lse_of(softmax, h);
        ((float *)job->args->lse.data)[at] = fv_outer_lse(lse, job->args->positive_empty);
        if (fv_present(&job->args->max_logits))
            ((float *)job->args->max_logits.data)[at] = sum == 0 ? -INFINITY : softmax->max[h];
        void *row = fv_element(out, at * sums.columns);
        float factor = fv_output_factor(sum, lse, job->base.sink[task->first_head + h]);
        if (factor == 0)
            memset(row, 0, (size_t)sums.columns * (size_t)fv_dtype_bytes(out->dtype));
        else
            job->base.kernels->narrow(row, out->dtype, fv_block_row(sums, h), factor, sums.columns);
    }
}

/* Adds the keys up to the end of the task's slots. `started`, like the result, says whether any has been. */
static bool add_keys(const fv_attention_job *base, fv_attention_task *task, scratch *s,
                     fv_running_softmax *softmax, bool started) {
    const fv_gemm *gemm = base->gemm;
    fv_block out = fv_corner(s->out, task->heads, base->value_dim);
    int32_t ids[FV_MAX_TILE_KEYS];
    for (int keys; (keys = fv_next_keys(base, task, &s->kv, ids)) > 0; started = true) {
        if (!started) gemm->load(&s->q, fv_task_rows(task, &base->in->q));
        fv_block scores = fv_corner(s->scores, keys, task->lanes);
        gemm->multiply(scores, s->kv.left, s->q.right_t, base->dim, false);
        for (int n = 0; s->dots.rows && n < keys; n++)
            memcpy(fv_block_row(s->dots, s->keys++) + task->first_head, fv_block_row(scores, n),
                   (size_t)task->lanes * sizeof(float));
        base->kernels->softmax(scores, base->in->scale, softmax);
        for (int h = 0; started && h < task->heads; h++) {
            float *row = fv_block_row(out, h), rescale = softmax->rescale[h];
            if (rescale != 1) base->kernels->narrow(row, FV_FLOAT32, row, rescale, out.columns);
        }
        gemm->load(&s->p, fv_block_rows(scores));
        gemm->multiply(out, s->p.left_t, s->kv.right, keys, started);
    }
    return started;
}

static void attend(const void *context, int worker, int64_t index) {
    const forward_job *job = context;
    const fv_attention_job *base = &job->base;
    fv_arena arena = fv_piece(job->scratch, worker);
    scratch s = take_scratch(&arena, job);
    fv_attention_task task = fv_start_attention_task(base, index);
    fv_block out = fv_corner(s.out, task.heads, base->value_dim);

    fv_running_softmax softmax;
    for (int h = 0; h < FV_MAX_HEADS; h++) {
        softmax.max[h] = -FLT_MAX; /* finite, so that a score of -inf less the maximum is not NaN */
        softmax.sum[h] = 0;
    }
    bool started = false;
    if (job->args->prefix) {
        int32_t end = task.slots.end;
        task.slots.end = (int32_t)fv_min(end, job->args->prefix);
        started = add_keys(base, &task, &s, &softmax, false);
        write_prefix_lse(job, &task, &softmax);
        task.slots.end = end;
    }
    add_keys(base, &task, &s, &softmax, started);
    write_results(job, &task, out, &softmax);
}

static void attend_and_weigh(const void *context, int worker, int64_t row) {
    const forward_job *job = context;
    for (int group = 0; group < job->base.groups; group++)
        attend(job, worker, row * job->base.groups + group);
    fv_arena arena = fv_piece(job->scratch, worker);
    fv_attention_mass_args mass = fv_mass_after(job->args);
    fv_cpu_mass_of_dots(&job->base, &mass, row, take_scratch(&arena, job).dots);
}

static forward_job plan(const fv_attention_forward_args *args, const fv_device *device, fv_arena *arena) {
    forward_job job = {.base = fv_plan_attention(&args->in, &args->out, device), .args = args};
    job.base.workers = (int)fv_min(job.base.workers, args->in.q.shape[0] * job.base.groups);
    bool shares_queries = job.base.groups > 1 && args->in.q.shape[0] < job.base.workers;
    job.keeps_dots = fv_present(&args->mass) && args->mass.shape[1] > 0 && !shares_queries;
    fv_arena one = {NULL, 0};
    take_scratch(&one, &job);
    job.scratch = fv_take_pieces(arena, job.base.workers, one.used);
    return job;
}

static size_t workspace(const void *args, const fv_device *device) {
    fv_arena arena = {NULL, 0};
    if (plan(args, device, &arena).keeps_dots) return arena.used;
    fv_attention_mass_args mass = fv_mass_after(args);
    size_t later = fv_present(&mass.mass) ? fv_cpu_mass_workspace(&mass, device) : 0;
    return later > arena.used ? later : arena.used;
}

static fv_status run(const void *args, const fv_call *call) {
    forward_job job = plan(args, &call->device, &(fv_arena){call->work, 0});
    fv_widen_sink(job.base.kernels, job.base.sink, job.base.in);
    if (job.keeps_dots) {
        fv_run_tasks(attend_and_weigh, &job, job.base.in->q.shape[0], job.base.workers);
        return FV_OK;
    }
    fv_run_tasks(attend, &job, job.base.in->q.shape[0] * job.base.groups, job.base.workers);
    fv_attention_mass_args mass = fv_mass_after(args);
    return fv_present(&mass.mass) ? fv_cpu_mass(&mass, call) : FV_OK;
}

FV_IMPL fv_attention_forward_cpu = {FV_BACKEND_CPU, fv_cpu_refusal, workspace, run};
