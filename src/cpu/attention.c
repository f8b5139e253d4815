#include "cpu/attention.h"

fv_attention_job fv_plan_attention(const fv_attention_inputs *in, const fv_tensor *out,
                                   const fv_device *device) {
    fv_attention_job job = {.in = in,
                            .kernels = fv_cpu_kernels(),
                            .heads = (int)in->q.shape[1],
                            .dim = (int)in->q.shape[2],
                            .value_dim = (int)out->shape[2]};
    job.gemm = job.heads <= job.kernels->lanes / 2 ? job.kernels->folding_gemm
                                                   : fv_gemm_for_token(job.kernels, &in->q);
    int64_t rows = in->q.shape[0], slots = fv_most_slots(in);
    job.tile_keys = (int)fv_clamp(slots, 1, job.gemm->tile_keys);
    job.workers =
        fv_worker_count(device, (double)rows * (double)(slots + 16) * (job.heads + 8) * job.dim / 16);

    /* Up to 64 heads share a gather and still fit in the L2 cache. Fewer give idle threads something to do.
     */
    job.group_heads = 64;
    while (job.group_heads > FV_MAX_LANES && rows * fv_ceil_div(job.heads, job.group_heads) < job.workers)
        job.group_heads /= 2;
    job.group_heads = (int)fv_min(job.group_heads, fv_round_up(job.heads, FV_MAX_LANES));
    job.groups = (int)fv_ceil_div(job.heads, job.group_heads);
    return job;
}

void fv_widen_sink(const fv_kernels *kernels, float *to, const fv_attention_inputs *in) {
    if (fv_present(&in->sink))
        kernels->widen(to, in->sink.data, in->sink.dtype, (int)in->q.shape[1], in->sink.stride[0]);
    else
        for (int h = 0; h < in->q.shape[1]; h++) to[h] = -INFINITY;
}

fv_attention_task fv_start_attention_task(const fv_attention_job *job, int64_t task) {
    fv_attention_task t = {.row = task / job->groups,
                           .first_head = (int)(task % job->groups) * job->group_heads};
    t.heads = (int)fv_min(job->group_heads, job->heads - t.first_head);
    t.lanes = (int)fv_round_up(t.heads, job->kernels->lanes);
    t.slots = fv_slots_of(job->in, t.row);
    return t;
}

int fv_next_keys(const fv_attention_job *job, fv_attention_task *task, fv_tile *tile, int32_t *ids) {
    const fv_attention_inputs *in = job->in;
    int count = 0;
    int32_t slot = task->slot, pool_end = task->slots.pool_end;
    /* A tile is of one pool. */
    for (; slot < task->slots.end && count < job->tile_keys && !(count && slot == pool_end); slot++) {
        int32_t key = fv_slot_key(in, task->row, slot, task->slots);
        if (key != FV_DEAD) ids[count++] = key;
    }
    task->slot = slot;
    if (count == 0) return 0;
    fv_rows rows = {in->kv.data, in->kv.dtype, count, job->dim, in->kv.stride[0], ids};
    if (fv_is_window_key(in, ids[0])) {
        rows.stride = in->window_kv.stride[0], rows.ids = NULL; /* its keys are consecutive */
        rows.data = fv_element(&in->window_kv, (ids[0] - in->kv.shape[0]) * rows.stride);
    }
    job->gemm->load(tile, rows);
    return count;
}
