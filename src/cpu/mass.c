#include "cpu/mass.h"

#include <string.h>

#include "cpu/slots.h"
#include "rules/softmax.h"

typedef struct {
    const fv_attention_mass_args *args;
    const fv_kernels *kernels;
    const fv_gemm *gemm;
    int workers;
    fv_pieces scratch;
    float sink[FV_MAX_HEADS];
} mass_job;

typedef struct {
    fv_tile q, kv;
    fv_block terms; /* [keys, heads] */
} scratch;

static scratch take_scratch(fv_arena *arena, const mass_job *job) {
    int heads = (int)job->args->in.q.shape[1], dim = (int)job->args->in.q.shape[2];
    scratch s;
    s.q = fv_take_tile(arena, heads, dim, FV_RIGHT_T);
    s.kv = fv_take_tile(arena, job->gemm->tile_keys, dim, FV_LEFT);
    s.terms = fv_take_block(arena, job->gemm->tile_keys, (int)fv_round_up(heads, job->kernels->lanes));
    return s;
}

/* What turns a row's dot products into its mass. */
typedef struct {
    const fv_kernels *kernels;
    float *mass, scale;
    fv_slot_walk walk;
    fv_running_softmax softmax;
    float factors[FV_MAX_HEADS];
} weigher;

static void start_row(weigher *w, const fv_kernels *kernels, const fv_attention_mass_args *args,
                      const float *sink, int64_t row) {
    const fv_attention_inputs *in = &args->in;
    *w = (weigher){kernels, fv_element(&args->mass, row * in->indices.shape[1]), .scale = in->scale};
    memset(w->mass, 0, (size_t)in->indices.shape[1] * sizeof *w->mass);
    /* The softmax starts from lse as its maximum, which then moves only where that lse is too low. */
    fv_widen_row(kernels, w->softmax.max, &args->lse, row);
    for (int h = 0; h < in->q.shape[1]; h++) {
        fv_mass_terms terms = fv_head_mass(w->softmax.max[h], sink[h]);
        w->softmax.max[h] = terms.shift, w->factors[h] = terms.factor;
    }
    fv_start_slots(&w->walk, &in->indices, &in->lengths, &in->kv, row);
}

/* `dots` has a row for each slot of the walk's batch, and is overwritten. */
static void weigh_batch(weigher *w, fv_block dots) {
    w->kernels->softmax(dots, w->scale, &w->softmax);
    for (int h = 0; h < dots.columns; h++)
        if (w->factors[h] != 0) w->factors[h] /= w->softmax.rescale[h];
    for (int n = 0; n < dots.rows; n++)
        w->mass[w->walk.slots[n]] = w->kernels->dot(fv_block_row(dots, n), w->factors, dots.columns);
}

static void weigh_row(const void *context, int worker, int64_t row) {
    const mass_job *job = context;
    const fv_tensor *q = &job->args->in.q;
    fv_arena arena = fv_piece(job->scratch, worker);
    scratch s = take_scratch(&arena, job);
    weigher w;
    start_row(&w, job->kernels, job->args, job->sink, row);
    job->gemm->load(&s.q, fv_token_rows(q, row));
    while (fv_next_slots(&w.walk, s.terms.rows)) {
        fv_block dots = fv_corner(s.terms, w.walk.count, s.terms.columns);
        job->gemm->load(&s.kv, fv_slot_rows(&w.walk));
        job->gemm->multiply(dots, s.kv.left, s.q.right_t, (int)q->shape[2], false);
        weigh_batch(&w, dots);
    }
}

void fv_cpu_mass_of_dots(const fv_attention_job *job, const fv_attention_mass_args *args, int64_t row,
                         fv_block dots) {
    weigher w;
    start_row(&w, job->kernels, args, job->sink, row);
    for (int done = 0; fv_next_slots(&w.walk, job->gemm->tile_keys); done += w.walk.count)
        weigh_batch(&w, fv_part(dots, done, 0, w.walk.count, dots.columns));
}

static mass_job plan(const fv_attention_mass_args *args, const fv_device *device, fv_arena *arena) {
    const fv_tensor *q = &args->in.q;
    mass_job job = {.args = args, .kernels = fv_cpu_kernels()};
    job.gemm = fv_gemm_for_token(job.kernels, q);
    job.workers = fv_worker_count(device, (double)fv_element_count(q) * (double)args->mass.shape[1] / 16);
    fv_arena one = {NULL, 0};
    take_scratch(&one, &job);
    job.scratch = fv_take_pieces(arena, job.workers, one.used);
    return job;
}

size_t fv_cpu_mass_workspace(const void *attention_mass_args, const fv_device *device) {
    fv_arena arena = {NULL, 0};
    plan(attention_mass_args, device, &arena);
    return arena.used;
}

fv_status fv_cpu_mass(const void *attention_mass_args, const fv_call *call) {
    mass_job job = plan(attention_mass_args, &call->device, &(fv_arena){call->work, 0});
    fv_widen_sink(job.kernels, job.sink, &job.args->in);
    if (job.args->mass.shape[1]) fv_run_tasks(weigh_row, &job, job.args->mass.shape[0], job.workers);
    return FV_OK;
}
