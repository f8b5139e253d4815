/* What the attention operators share. A task is one query and a group of its heads. It walks the query's live
 * keys a tile at a time, and no head's result depends on the others in its group. */
#pragma once

#include "cpu/parallel.h"
#include "cpu/tile.h"
#include "rules/slots.h"

typedef struct {
    const fv_attention_inputs *in;
    const fv_kernels *kernels;
    const fv_gemm *gemm;
    int heads, dim, value_dim;
    int tile_keys;           /* the most that a tile can hold in this call */
    int group_heads, groups; /* the heads of a task, and the tasks of a query */
    int workers;
    float sink[FV_MAX_HEADS];
} fv_attention_job;

/* Divides the work. Reads no tensor's data. */
fv_attention_job fv_plan_attention(const fv_attention_inputs *in, const fv_tensor *out,
                                   const fv_device *device);

void fv_widen_sink(const fv_kernels *kernels, float *to, const fv_attention_inputs *in);

typedef struct {
    int64_t row;
    int first_head, heads;
    int lanes; /* the heads, padded to whole vectors */
    fv_row_slots slots;
    int32_t slot; /* how far the walk over them has come */
} fv_attention_task;

fv_attention_task fv_start_attention_task(const fv_attention_job *job, int64_t task);

/* Loads the task's next live keys, all of one pool, and writes their numbers. Gives their count: 0 at the
 * end. */
int fv_next_keys(const fv_attention_job *job, fv_attention_task *task, fv_tile *tile, int32_t *ids);

/* A row for each slot of a query. */
static inline fv_block fv_take_slot_block(fv_arena *arena, const fv_attention_job *job, int heads) {
    int slots = (int)fv_most_slots(job->in), lanes = (int)fv_round_up(heads, job->kernels->lanes);
    return (fv_block){fv_arena_take(arena, fv_round_up(slots, 16) * lanes * (int64_t)sizeof(float)), slots,
                      lanes, lanes};
}

/* The task's heads of a [T,H,columns] tensor. */
static inline fv_rows fv_task_rows(const fv_attention_task *task, const fv_tensor *t) {
    const void *first = fv_element(t, task->row * t->stride[0] + task->first_head * t->stride[1]);
    return (fv_rows){first, t->dtype, task->heads, (int)t->shape[2], t->stride[1], NULL};
}
