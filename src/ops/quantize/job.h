/* What the operators that quantise, dequantise, measure or transform blocks share on every back end.
 *
 * Work goes by tiles of 128 rows by 64 values, laid over the quantised tensor. An expert is padded to whole
 * tiles there, so a tile belongs to one expert. What is left after the last expert counts as one more, with
 * no tokens. */
#pragma once

#include "core/backend.h"
#include "foveal/quantize.h"
#include "rules/scaled_matrix.h"

enum { FV_TILE_ROWS = FV_SCALE_TILE_ROWS, FV_TILE_VALUES = 64 };

typedef struct {
    int64_t tokens, padded; /* where an expert ends in x, and in the quantised tensor */
} fv_expert_end;

typedef struct {
    fv_unquantized plain;
    fv_quantized coded;
    fv_tensor amax;         /* if present, the tiles' maxima go here and nothing is quantised */
    fv_tensor transformed;  /* if present, the tiles go here and nothing is quantised */
    fv_tensor encode_scale; /* optional */
    fv_expert_end *ends;
    int64_t experts; /* 0 without ends */
    int64_t length;  /* Kq */
    int64_t unit;    /* experts are padded to a multiple of this */
    int64_t row_tiles, k_tiles;
} fv_tile_job;

static inline fv_tensor fv_swap_axes(fv_tensor t) {
    const fv_tensor given = t;
    for (int axis = 1; axis < 3; axis++) {
        t.shape[axis] = given.shape[3 - axis];
        t.stride[axis] = given.stride[3 - axis];
    }
    return t;
}

static inline fv_tile_job fv_start_tile_job(const fv_unquantized *plain, const fv_quantized *coded,
                                            fv_arena *arena) {
    fv_tile_job job;
    memset(&job, 0, sizeof job);
    job.plain = *plain;
    job.experts = fv_present(&plain->ends) ? plain->ends.shape[0] : 0;
    job.ends = (fv_expert_end *)fv_arena_take(arena, job.experts * (int64_t)sizeof(fv_expert_end));
    job.unit = FV_TILE_VALUES;
    job.length = plain->x.shape[2] + job.experts * (job.unit - 1);
    if (coded) {
        job.coded = *coded;
        job.unit = FV_SCALE_TILE_COLUMNS * coded->block_length;
        job.length = coded->data.shape[2] * fv_values_per_element(coded->data.dtype);
    }
    job.row_tiles = fv_ceil_div(plain->x.shape[1], FV_TILE_ROWS);
    job.k_tiles = fv_round_up(job.length, job.unit) / FV_TILE_VALUES;
    return job;
}

FV_RULE int64_t fv_tile_count(const fv_tile_job *job) {
    return job->plain.x.shape[0] * job->row_tiles * job->k_tiles;
}

/* An expert's end, from its predecessor's and its offset, which may be anything. Tokens that do not fit are
 * left to no expert. */
FV_RULE fv_expert_end fv_next_end(const fv_tile_job *job, fv_expert_end last, int64_t offset) {
    fv_expert_end end;
    end.tokens = fv_clamp(offset, last.tokens, job->plain.x.shape[2]);
    const int64_t padded = (end.tokens - last.tokens + job->unit - 1) & -job->unit;
    end.padded = fv_min(last.padded + padded, job->length);
    end.tokens = fv_min(end.tokens, last.tokens + end.padded - last.padded);
    return end;
}

/* Whether neighbours along k lie closer in memory than neighbours across rows. */
FV_RULE bool fv_k_major(const fv_tensor *t) { return t->stride[2] == 1 || t->stride[1] != 1; }

typedef struct {
    int64_t batch, expert, row;
    int64_t first;                /* the tile's first value in x */
    int64_t k;                    /* and in `matrix` */
    int rows, values;             /* those that x has */
    int coded_values;             /* those that `matrix` has */
    int scale_rows, scale_values; /* those that it has scales for, with their padding */
    fv_scaled_matrix matrix;      /* the expert's */
} fv_value_tile;

/* Fills in the quantised side of a tile that spans `rows` by `values`. Its expert lies from `begin` to `end`.
 */
FV_RULE void fv_locate_codes(const fv_tile_job *job, fv_value_tile *t, int64_t begin, int64_t end, int rows,
                             int values) {
    const fv_tensor *data = &job->coded.data, *scales = &job->coded.scales;
    const int packing = data->dtype == FV_FLOAT4_E2M1X2, blocking = job->coded.block_length == 16 ? 4 : 5;
    const int64_t width = end - begin, skipped = begin >> packing;
    const bool ragged = job->coded.ragged, plain = job->coded.plain_scales;
    fv_scaled_matrix *m = &t->matrix;
    m->dtype = data->dtype;
    m->data = (uint8_t *)data->data + t->batch * data->stride[0] +
              skipped * (ragged ? job->plain.x.shape[1] : data->stride[2]);
    m->row_stride = ragged ? width >> packing : data->stride[1];
    m->k_stride = data->stride[2];
    m->scale_dtype = scales->dtype;
    m->block_length = job->coded.block_length;
    m->plain_scales = plain;
    m->scale_columns = plain ? scales->shape[2] : (width + (1 << blocking) - 1) >> blocking;
    m->scales = (uint8_t *)scales->data + t->batch * scales->stride[0] +
                (begin >> blocking) * (plain ? 1 : scales->shape[1]);
    t->coded_values = (int)fv_clamp(width - t->k, 0, values);
    t->scale_rows = (int)fv_clamp(scales->shape[1] - t->row, 0, rows);
    t->scale_values =
        plain ? t->coded_values : (int)fv_clamp(((width + job->unit - 1) & -job->unit) - t->k, 0, values);
}

/* Tiles that follow each other are neighbours in x's memory. */
FV_RULE fv_value_tile fv_find_tile(const fv_tile_job *job, uint32_t index) {
    const fv_tensor *x = &job->plain.x;
    const uint32_t row_tiles = (uint32_t)job->row_tiles, k_tiles = (uint32_t)job->k_tiles;
    const uint32_t inner = fv_k_major(x) ? k_tiles : row_tiles, within = index % (row_tiles * k_tiles);
    const int64_t place = (int64_t)(fv_k_major(x) ? within % inner : within / inner) * FV_TILE_VALUES;
    fv_value_tile t;
    t.batch = index / (row_tiles * k_tiles);
    t.row = (int64_t)(fv_k_major(x) ? within / inner : within % inner) * FV_TILE_ROWS;
    t.rows = (int)fv_min(x->shape[1] - t.row, FV_TILE_ROWS);

    int expert = 0;
    for (int high = (int)job->experts; expert < high;) {
        const int middle = (expert + high) / 2;
        if (job->ends[middle].padded <= place)
            expert = middle + 1;
        else
            high = middle;
    }
    fv_expert_end begin = {0, 0}, end = {fv_present(&job->plain.ends) ? 0 : x->shape[2], job->length};
    if (expert > 0) begin = job->ends[expert - 1];
    if (expert < job->experts) end = job->ends[expert];
    t.expert = expert;
    t.k = place - begin.padded;
    t.first = begin.tokens + t.k;
    t.values = (int)fv_clamp(end.tokens - t.first, 0, FV_TILE_VALUES);
    fv_locate_codes(job, &t, begin.padded, end.padded, FV_TILE_ROWS, FV_TILE_VALUES);
    return t;
}

/* Where a row of a tile has its entry in a [B,R,E] tensor, whose extents of 1 are shared. */
FV_RULE int64_t fv_shared_offset(const fv_tensor *t, const fv_value_tile *tile, int row) {
    return fv_min(tile->batch, t->shape[0] - 1) * t->stride[0] +
           fv_min(tile->row + row, t->shape[1] - 1) * t->stride[1] +
           fv_min(tile->expert, t->shape[2] - 1) * t->stride[2];
}

/* That entry of an optional float32 tensor. */
FV_RULE float fv_shared_scale(const fv_tensor *t, const fv_value_tile *tile, int row) {
    return fv_present(t) && tile->values ? ((const float *)t->data)[fv_shared_offset(t, tile, row)] : 1.0f;
}

/* The global scales of one or two results, and the encode scales that go with them. */
typedef struct {
    fv_tensor given;  /* optional */
    float *encode[2]; /* each holds the amax at first, unless they are given */
    float *global[2];
    int64_t counts[2];
} fv_global_job;

/* `i` counts through both. */
FV_RULE void fv_set_global_scale(const fv_global_job *job, int64_t i) {
    const int second = i >= job->counts[0];
    if (second) i -= job->counts[0];
    const float g = fv_present(&job->given)
                        ? ((const float *)job->given.data)[fv_element_offset(&job->given, i)]
                        : fv_nvfp4_encode_scale(job->encode[second][i]);
    job->encode[second][i] = g;
    job->global[second][i] = 1.0f / g;
}
