/* Sparse attention backward on the CPU. Queries go in chunks, each in two passes:
 *
 *     by query   dq, and a record of each query's live keys with their p and ds
 *     by key     each task owns a part of dkv, and adds the chunk's records to it in order
 *
 * An element of dkv is therefore summed in order of query and slot whatever the threads and chunks are, with
 * no atomics and no private copies. */
#pragma once

#include "cpu/attention.h"

typedef struct {
    fv_attention_job base;
    const fv_attention_backward_args *args;
    float *dkv;                 /* [N+Nw,D] sums */
    fv_pieces scratch, records; /* for each worker; for each query of the chunk */
    int64_t first_row, rows;    /* the chunk */
    int key_groups;             /* the parts of dkv: groups of rows ... */
    int slices, slice_columns;  /* ... times slices of columns */
} fv_backward_job;

#define FV_MAX_KEY_GROUPS 63 /* a record's table then fits in 256 bytes */

/* The live keys are sorted by group, and keep their order within one. */
typedef struct {
    int32_t *starts; /* [key groups + 1]: where each group's keys begin */
    int32_t *ids;
    float *d_sink;  /* [H] */
    fv_block p, ds; /* [live keys, H]; ds includes the scale */
} fv_query_record;

static inline fv_query_record fv_take_record(fv_arena *arena, const fv_attention_job *job) {
    fv_query_record record;
    record.starts = fv_arena_take(arena, (FV_MAX_KEY_GROUPS + 1) * sizeof(int32_t));
    record.ids = fv_arena_take(arena, fv_most_slots(job->in) * (int64_t)sizeof(int32_t));
    record.d_sink = fv_arena_take(arena, job->heads * (int64_t)sizeof(float));
    record.p = fv_take_slot_block(arena, job, job->heads);
    record.ds = fv_take_slot_block(arena, job, job->heads);
    return record;
}

static inline fv_query_record fv_record_of(const fv_backward_job *job, int64_t row) {
    fv_arena arena = fv_piece(job->records, row - job->first_row);
    return fv_take_record(&arena, &job->base);
}

/* Each pass's task, and the scratch that a worker needs for it. */
fv_task fv_backward_by_query, fv_backward_by_key;
size_t fv_backward_by_query_bytes(const fv_backward_job *job);
size_t fv_backward_by_key_bytes(const fv_backward_job *job);
