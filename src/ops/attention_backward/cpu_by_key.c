/* The backward's second pass: adds a chunk's records to one part of dkv. */
#include "ops/attention_backward/cpu.h"

typedef struct {
    fv_tile q, dout, weights;
    fv_block sums; /* [keys, columns] */
} scratch;

static scratch take_scratch(fv_arena *arena, const fv_backward_job *job) {
    scratch s;
    s.q = fv_take_tile(arena, job->base.heads, job->slice_columns, FV_RIGHT);
    s.dout = fv_take_tile(arena, job->base.heads, job->slice_columns, FV_RIGHT);
    s.weights = fv_take_tile(arena, job->base.tile_keys, job->base.heads, FV_LEFT);
    s.sums = fv_take_block(arena, job->base.tile_keys, job->slice_columns);
    return s;
}

size_t fv_backward_by_key_bytes(const fv_backward_job *job) {
    fv_arena arena = {NULL, 0};
    take_scratch(&arena, job);
    return arena.used;
}

typedef struct {
    int key_group, first_column;
    int columns, value_columns; /* the second are those below d_v */
} part;

/* A multiplicative hash spreads windows and strides of ids evenly over the groups. */
static int group_of(int32_t key, int groups) {
    uint32_t hash = (uint32_t)key * 0x9e3779b9u;
    return (int)((uint64_t)hash * (uint64_t)groups >> 32);
}

static fv_rows slice_of(const fv_tensor *t, int64_t row, int first_column, int columns) {
    const void *first = fv_element(t, row * t->stride[0] + first_column);
    return (fv_rows){first, t->dtype, (int)t->shape[1], columns, t->stride[1], NULL};
}

static fv_rows some_rows(fv_block block, const int32_t *positions, int count) {
    return (fv_rows){block.data, FV_FLOAT32, count, block.columns, block.pitch, positions};
}

static void add_query(const fv_backward_job *job, const part *mine, scratch *s, int64_t row) {
    const fv_attention_job *base = &job->base;
    const fv_gemm *gemm = base->gemm;
    fv_query_record record = fv_record_of(job, row);
    const int32_t live = *record.count;
    for (int32_t next = 0, started = 0; next < live; started = 1) {
        int32_t positions[FV_MAX_TILE_KEYS], ids[FV_MAX_TILE_KEYS], count = 0;
        for (; next < live && count < base->tile_keys; next++) {
            positions[count] = next;
            ids[count] = record.ids[next];
            count += group_of(record.ids[next], job->key_groups) == mine->key_group;
        }
        if (count == 0) return;

        fv_block sums = fv_corner(s->sums, count, mine->columns);
        if (!started) gemm->load(&s->q, slice_of(&base->in->q, row, mine->first_column, mine->columns));
        gemm->load(&s->weights, some_rows(record.ds, positions, count));
        gemm->multiply(sums, s->weights.left, s->q.right, base->heads, false);
        if (mine->value_columns > 0) {
            if (!started)
                gemm->load(&s->dout,
                           slice_of(&job->args->dout, row, mine->first_column, mine->value_columns));
            gemm->load(&s->weights, some_rows(record.p, positions, count));
            gemm->multiply(fv_corner(sums, count, mine->value_columns), s->weights.left, s->dout.right,
                           base->heads, true);
        }
        base->kernels->scatter_add(job->dkv + mine->first_column, base->dim, ids, sums);
    }
}

void fv_backward_by_key(const void *context, int worker, int64_t index) {
    const fv_backward_job *job = context;
    fv_arena arena = fv_piece(job->scratch, worker);
    scratch s = take_scratch(&arena, job);
    part mine = {.key_group = (int)(index % job->key_groups),
                 .first_column = (int)(index / job->key_groups) * job->slice_columns};
    mine.columns = (int)fv_min(job->base.dim - mine.first_column, job->slice_columns);
    mine.value_columns = (int)fv_min(job->base.value_dim - mine.first_column, mine.columns);
    for (int64_t i = 0; i < job->rows; i++) add_query(job, &mine, &s, job->first_row + i);
}
