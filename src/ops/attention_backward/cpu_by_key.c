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

/* What one query adds to a part. */
typedef struct {
    fv_rows q, dout;
    fv_block p, ds;
    const int32_t *ids;
} share;

static fv_rows slice_of(const fv_tensor *t, int64_t row, int first_column, int columns) {
    const void *first = fv_element(t, row * t->stride[0] + (columns ? first_column : 0));
    return (fv_rows){first, t->dtype, (int)t->shape[1], columns, t->stride[1], NULL};
}

/* Also asks for its start in the cache. The records were written on other cores, and a share may be so small
 * that waiting for it would take longer than adding it. */
static share fetch_share(const fv_backward_job *job, const part *mine, int64_t row) {
    fv_query_record record = fv_record_of(job, row);
    int first = record.starts[mine->key_group], count = record.starts[mine->key_group + 1] - first;
    share next = {slice_of(&job->base.in->q, row, mine->first_column, mine->columns),
                  slice_of(&job->args->dout, row, mine->first_column, mine->value_columns),
                  fv_part(record.p, first, 0, count, record.p.columns),
                  fv_part(record.ds, first, 0, count, record.ds.columns), record.ids + first};
    if (count == 0 || job->base.workers == 1) return next;
    const int64_t most_bytes = 8192,
                  bytes = fv_min(count * next.p.pitch * (int64_t)sizeof(float), most_bytes);
    fv_prefetch(next.ids, sizeof *next.ids);
    fv_prefetch(next.p.data, bytes);
    fv_prefetch(next.ds.data, bytes);
    int64_t row_bytes = mine->columns * (int64_t)fv_dtype_bytes(next.q.dtype);
    for (int h = 0; h < next.q.rows && h * row_bytes < most_bytes; h++) {
        fv_prefetch(fv_row(&next.q, h), row_bytes);
        fv_prefetch(fv_row(&next.dout, h), mine->value_columns * (int64_t)fv_dtype_bytes(next.q.dtype));
    }
    return next;
}

static void add_share(const fv_backward_job *job, const part *mine, scratch *s, const share *from) {
    const fv_attention_job *base = &job->base;
    /* These sums run over the heads. With few, packing for a faster GEMM costs more than it saves. */
    const fv_gemm *gemm = base->heads <= 16 ? base->kernels->gemm : base->gemm;
    if (from->p.rows == 0) return;
    gemm->load(&s->q, from->q);
    if (mine->value_columns) gemm->load(&s->dout, from->dout);
    for (int first = 0; first < from->p.rows; first += base->tile_keys) {
        int count = (int)fv_min(from->p.rows - first, base->tile_keys);
        fv_block sums = fv_corner(s->sums, count, mine->columns);
        gemm->load(&s->weights, fv_block_rows(fv_part(from->ds, first, 0, count, from->ds.columns)));
        gemm->multiply(sums, s->weights.left, s->q.right, base->heads, false);
        if (mine->value_columns) {
            gemm->load(&s->weights, fv_block_rows(fv_part(from->p, first, 0, count, from->p.columns)));
            gemm->multiply(fv_corner(sums, count, mine->value_columns), s->weights.left, s->dout.right,
                           base->heads, true);
        }
        base->kernels->scatter_add(job->dkv + mine->first_column, base->dim, from->ids + first, sums);
    }
}

void fv_backward_by_key(const void *context, int worker, int64_t index) {
    const fv_backward_job *job = context;
    fv_arena arena = fv_piece(job->scratch, worker);
    scratch s = take_scratch(&arena, job);
    part mine = {.key_group = (int)(index % job->key_groups),
                 .first_column = (int)(index / job->key_groups) * job->slice_columns};
    mine.columns = (int)fv_min(job->base.dim - mine.first_column, job->slice_columns);
    mine.value_columns = (int)fv_clamp(job->base.value_dim - mine.first_column, 0, mine.columns);
    int64_t end = job->first_row + job->rows;
    share next = fetch_share(job, &mine, job->first_row);
    for (int64_t row = job->first_row; row < end; row++) {
        share current = next;
        if (row + 2 < end) fv_prefetch(fv_record_of(job, row + 2).starts + mine.key_group, sizeof(int32_t));
        if (row + 1 < end) next = fetch_share(job, &mine, row + 1);
        add_share(job, &mine, &s, &current);
    }
}
