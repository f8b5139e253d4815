/* Quantisation on the CPU. A task is a tile. */
#include "cpu/parallel.h"
#include "cpu/tile.h"
#include "ops/quantize/steps.h"

_Static_assert((int)FV_STRIP == FV_TILE_ROWS && (int)FV_STRIP_VALUES == FV_TILE_VALUES,
               "a tile is one strip");

typedef struct {
    const fv_tile_job *job;
    const fv_kernels *kernels;
} context;

/* A tile's values in either order. */
typedef struct {
    _Alignas(FV_CACHE_LINE) float by_k[FV_TILE_VALUES][FV_TILE_ROWS];
    float by_row[FV_TILE_ROWS][FV_TILE_VALUES];
    bool k_major; /* which of the two holds them */
} tile_values;

static fv_block block_of(tile_values *v, bool k_major) {
    return k_major ? (fv_block){v->by_row[0], FV_TILE_ROWS, FV_TILE_VALUES, FV_TILE_VALUES}
                   : (fv_block){v->by_k[0], FV_TILE_VALUES, FV_TILE_ROWS, FV_TILE_ROWS};
}

static void reorder(const fv_kernels *kernels, tile_values *v, bool k_major) {
    if (v->k_major != k_major)
        kernels->transpose(block_of(v, k_major), fv_block_rows(block_of(v, v->k_major)));
    v->k_major = k_major;
}

/* The part of a tile that a tensor has, as lines along its contiguous axis. */
static fv_rows lines_of(const fv_tensor *x, const fv_value_tile *t) {
    const void *corner =
        fv_element(x, t->batch * x->stride[0] + t->row * x->stride[1] + t->first * x->stride[2]);
    return fv_k_major(x) ? (fv_rows){corner, x->dtype, t->rows, t->values, x->stride[1], NULL}
                         : (fv_rows){corner, x->dtype, t->values, t->rows, x->stride[2], NULL};
}

/* Leaves the values in by_k, with zeros outside the tensor. */
static void load_values(const fv_kernels *kernels, tile_values *v, const fv_tensor *x,
                        const fv_value_tile *t) {
    const fv_rows lines = lines_of(x, t);
    const bool whole = t->rows == FV_TILE_ROWS && t->values == FV_TILE_VALUES;
    const int64_t step = x->stride[fv_k_major(x) ? 2 : 1],
                  bytes = lines.columns * (int64_t)fv_dtype_bytes(x->dtype);
    if (whole && step == 1 && fv_k_major(x)) {
        /* The tile that follows starts where this one's rows end. */
        for (int i = 0; i < lines.rows; i++) fv_prefetch(fv_row(&lines, i) + bytes, bytes);
        v->k_major = false;
        kernels->transpose(block_of(v, false), lines);
        return;
    }
    v->k_major = fv_k_major(x);
    const fv_block to = block_of(v, v->k_major);
    if (!whole) memset(to.data, 0, sizeof v->by_k);
    for (int i = 0; i < lines.rows; i++) {
        fv_prefetch(fv_row(&lines, i) + bytes, bytes);
        kernels->widen(fv_block_row(to, i), fv_row(&lines, i), x->dtype, lines.columns, step);
    }
    reorder(kernels, v, false);
}

static void store_values(const fv_kernels *kernels, tile_values *v, const fv_tensor *x,
                         const fv_value_tile *t) {
    const fv_rows lines = lines_of(x, t);
    reorder(kernels, v, fv_k_major(x));
    for (int i = 0; i < lines.rows; i++)
        fv_narrow_any(kernels, (void *)fv_row(&lines, i), x->dtype, fv_block_row(block_of(v, v->k_major), i),
                      1.0f, lines.columns);
}

static void transform(const context *c, tile_values *v, bool inverse, bool round) {
    reorder(c->kernels, v, false);
    for (int k = 0; k < FV_TILE_VALUES; k += FV_HADAMARD_LENGTH)
        c->kernels->hadamard(v->by_k + k, (uint32_t)c->job->plain.hadamard_signs, inverse, round);
}

static void record_amax(const context *c, tile_values *v, const fv_value_tile *t) {
    const fv_tensor *amax = &c->job->amax;
    uint32_t largest[FV_TILE_ROWS];
    c->kernels->largest(largest, v->by_k, FV_TILE_VALUES);
    for (int row = 0; row < t->rows; row++)
        fv_raise_amax((float *)amax->data + fv_shared_offset(amax, t, row), largest[row]);
}

static void store_codes(const fv_coded_strip *strip, const fv_value_tile *t) {
    const fv_scaled_matrix m = t->matrix;
    const int length = m.block_length, bytes = t->coded_values / fv_values_per_element(m.dtype);
    const int rows = t->rows;
    for (int block = 0; block * length < t->scale_values; block++) {
        uint8_t *top = fv_scale_at(&m, t->row, t->k / length + block);
        for (int row = 0; row < t->scale_rows; row++)
            top[m.plain_scales ? row * m.scale_columns : fv_blocked_offset(row, 0, 0)] =
                (uint8_t)strip->scales[block][row];
    }
    uint8_t *corner = fv_codes_at(&m, t->row, t->k);
    const int words = m.k_stride == 1 ? bytes / 4 : 0;
    for (int row = 0; row < rows; row++)
        for (int64_t i = 0; i < words; i++)
            memcpy(corner + row * m.row_stride + 4 * i, &strip->words[i][row], 4);
    for (int i = 4 * words; i < bytes; i++)
        for (int row = 0; row < rows; row++)
            corner[row * m.row_stride + i * m.k_stride] = (uint8_t)(strip->words[i / 4][row] >> i % 4 * 8);
}

static void encode_tile(const void *arguments, int worker, int64_t index) {
    (void)worker;
    const context *c = arguments;
    const fv_tile_job *job = c->job;
    const fv_value_tile t = fv_find_tile(job, (uint32_t)index);
    tile_values v;
    load_values(c->kernels, &v, &job->plain.x, &t);
    if (job->plain.hadamard) transform(c, &v, false, !fv_present(&job->transformed));
    if (fv_present(&job->amax)) {
        if (t.values) record_amax(c, &v, &t);
    } else if (fv_present(&job->transformed)) {
        store_values(c->kernels, &v, &job->transformed, &t);
    } else {
        float encode_scales[FV_TILE_ROWS];
        for (int row = 0; row < FV_TILE_ROWS; row++)
            encode_scales[row] = fv_shared_scale(&job->encode_scale, &t, row);
        fv_coded_strip strip;
        c->kernels->encode(&strip, v.by_k, encode_scales, &t.matrix);
        store_codes(&strip, &t);
    }
}

static void apply_global_scales(const context *c, tile_values *v, const fv_value_tile *t) {
    float scales[FV_TILE_ROWS];
    for (int row = 0; row < FV_TILE_ROWS; row++)
        scales[row] = fv_shared_scale(&c->job->coded.global_scale, t, row);
    for (int row = 0; v->k_major && row < FV_TILE_ROWS; row++)
        c->kernels->narrow(v->by_row[row], FV_FLOAT32, v->by_row[row], scales[row], FV_TILE_VALUES);
    for (int k = 0; !v->k_major && k < FV_TILE_VALUES; k++)
        for (int row = 0; row < FV_TILE_ROWS; row++) v->by_k[k][row] *= scales[row];
}

static void decode_tile(const void *arguments, int worker, int64_t index) {
    (void)worker;
    const context *c = arguments;
    const fv_tile_job *job = c->job;
    const fv_value_tile t = fv_find_tile(job, (uint32_t)index);
    if (!t.values) return;
    tile_values v;
    v.k_major = !fv_expands_transposed(&t.matrix);
    const fv_block all = block_of(&v, v.k_major);
    if (t.rows < FV_TILE_ROWS || t.coded_values < FV_TILE_VALUES) memset(all.data, 0, sizeof v.by_k);
    c->kernels->expand(v.k_major ? fv_corner(all, t.rows, t.coded_values)
                                 : fv_corner(all, t.coded_values, t.rows),
                       &t.matrix, t.row, t.k);
    if (fv_present(&job->coded.global_scale)) apply_global_scales(c, &v, &t);
    if (job->plain.hadamard) transform(c, &v, true, false);
    store_values(c->kernels, &v, &job->plain.x, &t);
}

static fv_status run_tiles(fv_task *task, const fv_tile_job *job, const fv_call *call) {
    const int64_t tiles = fv_tile_count(job);
    fv_run_tasks(task, &(context){job, fv_cpu_kernels()}, tiles,
                 fv_worker_count(&call->device, (double)tiles * FV_TILE_ROWS * FV_TILE_VALUES));
    return FV_OK;
}

static fv_status encode_tiles(const fv_tile_job *job, const fv_tile_job *swapped, const fv_call *call) {
    FV_TRY(run_tiles(encode_tile, job, call));
    return swapped ? run_tiles(encode_tile, swapped, call) : FV_OK;
}

static fv_status decode_tiles(const fv_tile_job *job, const fv_call *call) {
    return run_tiles(decode_tile, job, call);
}

static fv_status zero(void *data, size_t bytes, const fv_call *call) {
    (void)call;
    if (bytes) memset(data, 0, bytes);
    return FV_OK;
}

static fv_status find_ends(const fv_tile_job *job, int32_t *padded_ends, const fv_call *call) {
    (void)call;
    fv_expert_end end = {0, 0};
    for (int64_t e = 0; e < job->experts; e++) {
        job->ends[e] = end = fv_next_end(job, end, fv_load_bound(&job->plain.ends, e, 0, FV_MAX_EXTENT));
        if (padded_ends) padded_ends[e] = (int32_t)end.padded;
    }
    return FV_OK;
}

static fv_status set_global_scales(const fv_global_job *job, const fv_call *call) {
    (void)call;
    for (int64_t i = 0; i < job->counts[0] + job->counts[1]; i++) fv_set_global_scale(job, i);
    return FV_OK;
}

FV_QUANTIZE_IMPLS(cpu, FV_BACKEND_CPU, fv_cpu_refusal);
