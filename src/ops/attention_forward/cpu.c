/* Sparse attention forward on the CPU: an online softmax over tiles of live keys. */
#include <float.h>
#include <string.h>

#include "cpu/attention.h"
#include "rules/softmax.h"

typedef struct {
    fv_attention_job base;
    const fv_attention_forward_args *args;
    fv_pieces scratch;
} forward_job;

typedef struct {
    fv_tile q, kv, p;
    fv_block scores; /* [keys, heads] */
    fv_block out;    /* [heads, d_v], not yet normalised */
} scratch;

static scratch take_scratch(fv_arena *arena, const fv_attention_job *job) {
    scratch s;
    s.q = fv_take_tile(arena, job->group_heads, job->dim, FV_RIGHT_T);
    s.kv = fv_take_tile(arena, job->tile_keys, job->dim, FV_LEFT | FV_RIGHT);
    s.p = fv_take_tile(arena, job->tile_keys, job->group_heads, FV_LEFT_T);
    s.scores = fv_take_block(arena, job->tile_keys, job->group_heads);
    s.out = fv_take_block(arena, job->group_heads, job->value_dim);
    return s;
}

static void write_results(const forward_job *job, const fv_attention_task *task, fv_block sums,
                          const fv_running_softmax *softmax) {
    const fv_tensor *out = &job->args->out;
    for (int h = 0; h < task->heads; h++) {
        int64_t at = task->row * job->base.heads + task->first_head + h;
        float sum = softmax->sum[h], lse = sum == 0 ? -INFINITY : softmax->max[h] + logf(sum);
        ((float *)job->args->lse.data)[at] = lse;
        void *row = fv_element(out, at * sums.columns);
        float factor = fv_output_factor(sum, lse, job->base.sink[task->first_head + h]);
        if (factor == 0)
            memset(row, 0, (size_t)sums.columns * (size_t)fv_dtype_bytes(out->dtype));
        else
            job->base.kernels->narrow(row, out->dtype, fv_block_row(sums, h), factor, sums.columns);
    }
}

static void attend(const void *context, int worker, int64_t index) {
    const forward_job *job = context;
    const fv_attention_job *base = &job->base;
    const fv_gemm *gemm = base->gemm;
    fv_arena arena = fv_piece(job->scratch, worker);
    scratch s = take_scratch(&arena, base);
    fv_attention_task task = fv_start_attention_task(base, index);
    fv_block out = fv_corner(s.out, task.heads, base->value_dim);

    fv_running_softmax softmax;
    for (int h = 0; h < FV_MAX_HEADS; h++) {
        softmax.max[h] = -FLT_MAX; /* finite, so that a score of -inf less the maximum is not NaN */
        softmax.sum[h] = 0;
    }
    int32_t ids[FV_MAX_TILE_KEYS];
    bool started = false;
    for (int keys; (keys = fv_next_keys(base, &task, &s.kv, ids)) > 0; started = true) {
        if (!started) gemm->load(&s.q, fv_task_rows(&task, &base->in->q));
        fv_block scores = fv_corner(s.scores, keys, task.lanes);
        gemm->multiply(scores, s.kv.left, s.q.right_t, base->dim, false);
        base->kernels->softmax(scores, base->in->scale, &softmax);
        for (int h = 0; started && h < task.heads; h++) {
            float *row = fv_block_row(out, h), rescale = softmax.rescale[h];
            if (rescale != 1) base->kernels->narrow(row, FV_FLOAT32, row, rescale, out.columns);
        }
        gemm->load(&s.p, fv_block_rows(scores));
        gemm->multiply(out, s.p.left_t, s.kv.right, keys, started);
    }
    write_results(job, &task, out, &softmax);
}

static forward_job plan(const fv_attention_forward_args *args, const fv_device *device, fv_arena *arena) {
    forward_job job = {.base = fv_plan_attention(&args->in, &args->out, device), .args = args};
    job.base.workers = (int)fv_min(job.base.workers, args->in.q.shape[0] * job.base.groups);
    fv_arena one = {NULL, 0};
    take_scratch(&one, &job.base);
    job.scratch = fv_take_pieces(arena, job.base.workers, one.used);
    return job;
}

static size_t workspace(const void *args, const fv_device *device) {
    fv_arena arena = {NULL, 0};
    plan(args, device, &arena);
    return arena.used;
}

static fv_status run(const void *args, const fv_call *call) {
    forward_job job = plan(args, &call->device, &(fv_arena){call->work, 0});
    fv_load_sink(&job.base);
    fv_run_tasks(attend, &job, job.base.in->q.shape[0] * job.base.groups, job.base.workers);
    return FV_OK;
}

FV_IMPL fv_attention_forward_cpu = {FV_BACKEND_CPU, fv_cpu_refusal, workspace, run};
