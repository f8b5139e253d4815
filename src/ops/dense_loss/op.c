/* The dense loss on any device: its pieces, through their public calls, on a chunk of rows at a time. */
#include <inttypes.h>

#include "core/dispatch.h"
#include "core/inputs.h"
#include "foveal/dense_loss.h"
#include "foveal/loss.h"
#include "ops/dense_loss/rows.h"

enum {
    DEFAULT_SCRATCH = 224 << 20, /* the pieces' own workspaces bring it to under 256 MiB */
    CPU_SCRATCH = 64 << 20,      /* there the pieces need more, and a chunk costs little to start */
    LEAST_CHUNK = 64,            /* rows; with fewer, reading the keys would take longer than the products */
    LSE_ROWS = 8192              /* the lse needs no matrix, so it takes more rows at a time */
};

typedef struct {
    fv_dense_indexer_loss_args a;
    const fv_call *call; /* NULL while only the workspace is sized */
    int64_t max_keys, width, chunk_rows, block_rows;
    void *mass, *scores, *lse, *lengths;
    void *work;        /* the pieces' own, which comes last */
    size_t work_bytes; /* the most that those sized so far need */
} loss_job;

/* Runs a piece, or makes room for it. */
#define PIECE(name, job, args)                                                                               \
    do {                                                                                                     \
        fv_plan needs = {0};                                                                                 \
        FV_TRY((job)->call ? name(args, (job)->work, FV_PLANNED_BYTES, (job)->call->stream)                  \
                           : name##_plan(args, &needs));                                                     \
        if (needs.workspace_bytes > (job)->work_bytes) (job)->work_bytes = needs.workspace_bytes;            \
    } while (0)

static fv_tensor rows_of(fv_tensor t, int64_t first, int64_t count) {
    if (!fv_present(&t)) return t;
    t.data = (void *)((uintptr_t)t.data + (uintptr_t)(first * t.stride[0] * fv_dtype_bytes(t.dtype)));
    t.shape[0] = count;
    return t;
}

/* The call for some of its rows. */
static fv_dense_indexer_loss_args part_of(fv_dense_indexer_loss_args a, int64_t first, int64_t most) {
    int64_t count = fv_min(most, a.in.q.shape[0] - first);
    fv_tensor *by_row[] = {&a.in.q,           &a.in.starts, &a.in.ends, &a.in.window_starts,
                           &a.in.window_ends, &a.index_q,   &a.weights, &a.lse,
                           &a.mass,           &a.loss,      &a.dq,      &a.d_weights};
    for (size_t i = 0; i < sizeof by_row / sizeof(fv_tensor *); i++)
        *by_row[i] = rows_of(*by_row[i], first, count);
    a.accumulate = a.accumulate || first > 0;
    return a;
}

static fv_tensor scratch_matrix(void *data, const fv_tensor *q, int64_t columns) {
    return fv_contiguous(data, FV_FLOAT32, q->device, 2, (const int64_t[]){q->shape[0], columns});
}

static fv_status run_chunk(loss_job *job, const fv_dense_indexer_loss_args *a, fv_tensor lengths) {
    fv_tensor mass = a->mass, scores = scratch_matrix(job->scores, &a->in.q, job->width);
    if (!fv_present(&mass)) {
        mass = scratch_matrix(job->mass, &a->in.q, job->width);
        fv_dense_mass_args target = {sizeof target, a->in, a->lse, mass, .local = 1, .ranges_only = 1};
        PIECE(fv_dense_mass, job, &target);
    }
    fv_indexer_inputs in = {.q = a->index_q,
                            .k = a->index_k,
                            .weights = a->weights,
                            .starts = a->in.starts,
                            .ends = a->in.ends,
                            .scale = a->index_scale};
    fv_indexer_scores_args prediction = {sizeof prediction, in, scores, .local = 1, .ranges_only = 1};
    PIECE(fv_indexer_scores, job, &prediction);

    fv_indexer_loss_args divergence = {sizeof divergence, scores, mass, .lengths = lengths, .loss = a->loss};
    if (fv_present(&a->dq)) divergence.d_scores = scores;
    PIECE(fv_indexer_loss, job, &divergence);
    if (!fv_present(&a->dq)) return FV_OK;

    if (a->gradient_scale != 0) in.scale *= a->gradient_scale;
    fv_indexer_scores_backward_args gradients = {sizeof gradients, in,         scores,       a->dq, a->dk,
                                                 a->d_weights,     .local = 1, a->accumulate};
    PIECE(fv_indexer_scores_backward, job, &gradients);
    return FV_OK;
}

static fv_status measure_rows(const loss_job *job, const fv_attention_inputs *in, void *lengths, void *loss) {
    fv_row_job rows = {fv_pool_ranges(in, FV_MAX_EXTENT), (int32_t)job->max_keys, lengths, loss};
    if (!job->call) return FV_OK;
    if (in->q.device != FV_CPU) return fv_gpu_measure_rows(&rows, job->call);
    for (int32_t row = 0; row < rows.ranges.rows; row++) fv_measure_row(&rows, row);
    return FV_OK;
}

/* Where the part after the one at `first` starts. Only the first and the last need to be sized. */
static int64_t next_part(const loss_job *job, int64_t first, int64_t step, int64_t rows) {
    return job->call ? first + step : fv_max(first + step, (rows - 1) / step * step);
}

static fv_status run_block(loss_job *job, fv_dense_indexer_loss_args a) {
    int64_t rows = a.in.q.shape[0], first = 0;
    /* The CPU's mass is faster when it finds its own. */
    if (!fv_present(&a.lse) && !fv_present(&a.mass) && a.in.q.device != FV_CPU) {
        a.lse = scratch_matrix(job->lse, &a.in.q, a.in.q.shape[1]);
        fv_dense_lse_args denominators = {sizeof denominators, a.in, a.lse};
        PIECE(fv_dense_lse, job, &denominators);
    }
    fv_tensor lengths = fv_contiguous(job->lengths, FV_INT32, a.in.q.device, 1, &rows);
    FV_TRY(measure_rows(job, &a.in, job->lengths, NULL));
    do {
        fv_dense_indexer_loss_args chunk = part_of(a, first, job->chunk_rows);
        FV_TRY(run_chunk(job, &chunk, rows_of(lengths, first, chunk.in.q.shape[0])));
    } while ((first = next_part(job, first, job->chunk_rows, rows)) < rows);
    return FV_OK;
}

/* A call of no rows still has one chunk, which clears dk. */
static fv_status run_blocks(loss_job *job) {
    int64_t rows = job->a.in.q.shape[0], first = 0;
    do {
        FV_TRY(run_block(job, part_of(job->a, first, job->block_rows)));
    } while ((first = next_part(job, first, job->block_rows, rows)) < rows);
    return job->max_keys < job->a.in.kv.shape[0] ? measure_rows(job, &job->a.in, NULL, job->a.loss.data)
                                                 : FV_OK;
}

static void choose_sizes(loss_job *job) {
    const fv_dense_indexer_loss_args *a = &job->a;
    int64_t keys = a->in.kv.shape[0], rows = fv_max(a->in.q.shape[0], 1);
    job->max_keys = a->max_keys ? fv_min(a->max_keys, keys) : keys;
    job->width = fv_round_up(job->max_keys, 4); /* for aligned rows */
    if (fv_present(&a->mass))
        job->width = a->mass.shape[1], job->max_keys = fv_min(job->max_keys, job->width);

    int64_t matrices = fv_present(&a->mass) ? 1 : 2;
    size_t row_bytes = sizeof(float) * (size_t)(matrices * job->width + a->in.q.shape[1] + 1);
    size_t usual = a->in.q.device == FV_CPU ? CPU_SCRATCH : DEFAULT_SCRATCH;
    size_t fitting = (a->scratch_limit ? a->scratch_limit : usual) / row_bytes;
    int64_t chunk =
        fv_max(fitting < (size_t)rows ? (int64_t)fitting : rows, a->scratch_limit ? 1 : LEAST_CHUNK);
    /* Whole tiles of queries in all but the last. */
    job->chunk_rows = chunk >= rows ? rows : chunk > 16 ? chunk / 16 * 16 : chunk;
    job->block_rows = fv_min(fv_max(LSE_ROWS / job->chunk_rows, 1) * job->chunk_rows, rows);
}

static loss_job plan(const void *args, fv_arena *arena) {
    loss_job job = {.a = *(const fv_dense_indexer_loss_args *)args};
    fv_dense_indexer_loss_args *a = &job.a;
    if (!a->in.window) a->in.window_kv = (fv_tensor){0}; /* as it was before the checks */
    /* The pieces get copies of inputs whose rows are not dense, so they make none of their own. */
    fv_tensor *rows[] = {&a->in.q, &a->in.kv, &a->in.window_kv, &a->index_q, &a->index_k};
    for (size_t i = 0; i < sizeof rows / sizeof(fv_tensor *); i++)
        if (fv_present(rows[i]) && !fv_has_dense_rows(rows[i]))
            *rows[i] = fv_contiguous(arena->base, (fv_dtype)rows[i]->dtype, rows[i]->device, rows[i]->ndim,
                                     rows[i]->shape);

    choose_sizes(&job);
    const int64_t word = 4;
    job.mass = fv_arena_take(arena, fv_present(&a->mass) ? 0 : word * job.chunk_rows * job.width);
    job.scores = fv_arena_take(arena, word * job.chunk_rows * job.width);
    job.lse = fv_arena_take(arena, word * job.block_rows * a->in.q.shape[1]);
    job.lengths = fv_arena_take(arena, word * job.block_rows);
    job.work = fv_arena_take(arena, 0);
    return job;
}

static size_t workspace(const void *args, const fv_device *device) {
    (void)device;
    /* The pieces' checks want an aligned address other than NULL, and never read it. */
    fv_arena arena = {(char *)FV_WORK_ALIGNMENT, 0};
    loss_job job = plan(args, &arena);
    /* A piece that refuses its plan refuses to run too, and says why then. */
    (void)run_blocks(&job);
    fv_arena_take(&arena, (int64_t)job.work_bytes);
    return arena.used;
}

static fv_status run(const void *args, const fv_call *call) {
    loss_job job = plan(args, &(fv_arena){call->work, 0});
    job.call = call;
    return run_blocks(&job);
}

static const fv_impl any_device = {FV_BACKEND_CPU | FV_BACKEND_SM80 | FV_BACKEND_SM90, NULL, workspace, run};

static void check_dense_indexer_loss(fv_check *check, void *args) {
    fv_dense_indexer_loss_args *a = args;
    unsigned float32 = FV_TYPE(FV_FLOAT32);
    fv_check_dense_attention(check, &a->in);
    fv_check_index_tensors(check, &a->index_q, &a->index_k, &a->weights);
    fv_check_that(check, isfinite(a->index_scale * a->gradient_scale),
                  "index_scale, gradient_scale and their product must be finite, got %g and %g",
                  (double)a->index_scale, (double)a->gradient_scale);
    fv_check_tensor(check, "lse", &a->lse, "T, H", float32, FV_OPTIONAL);
    fv_check_tensor(check, "mass", &a->mass, "T, W", float32, FV_OPTIONAL);
    fv_check_that(check, a->max_keys >= 0, "max_keys must not be negative, got %" PRId64, a->max_keys);
    fv_check_tensor(check, "loss", &a->loss, "T", float32, FV_OUTPUT);
    if (fv_present(&a->dq) || fv_present(&a->dk) || fv_present(&a->d_weights))
        fv_check_indexer_gradients(check, &a->index_q, &a->dq, &a->dk, &a->d_weights);
}

static const fv_op dense_indexer_loss = {
    "dense_indexer_loss", sizeof(fv_dense_indexer_loss_args), check_dense_indexer_loss, {&any_device}};

fv_status fv_dense_indexer_loss_plan(const fv_dense_indexer_loss_args *args, fv_plan *plan) {
    return fv_plan_op(&dense_indexer_loss, args, plan);
}

fv_status fv_dense_indexer_loss(const fv_dense_indexer_loss_args *args, void *work, size_t bytes,
                                void *stream) {
    return fv_run_op(&dense_indexer_loss, args, work, bytes, stream);
}
