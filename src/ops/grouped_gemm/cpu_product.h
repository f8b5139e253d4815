/* One block of a product on the CPU. Operands are expanded or packed a piece at a time, just before the tile
 * GEMM takes them, so no whole copy of either exists. An element's bits do not depend on the block that it
 * falls in. */
#pragma once

#include "cpu/parallel.h"
#include "cpu/tile.h"
#include "rules/experts.h"

/* A block has two panels of columns, which a GLU needs for its gates and its ups. */
enum { FV_PANEL = 128, FV_PANELS = 2, FV_BLOCK_COLUMNS = FV_PANELS * FV_PANEL };

typedef struct {
    int64_t first;
    int count;
} fv_span;

/* At most `most` from `first`, and none from `end` on. */
static inline fv_span fv_span_of(int64_t first, int most, int64_t end) {
    return (fv_span){first, (int)fv_clamp(end - first, 0, most)};
}

typedef struct {
    const fv_grouped_inputs *in;
    const fv_kernels *kernels;
    int workers;
    int block_rows;       /* fewer than the most when there would be too few tasks */
    int64_t *ends;        /* [E], clamped */
    int64_t *packed_rows; /* [workers]: the `rows_id` of what each has left packed */
    fv_pieces scratch;
} fv_product_job;

/* For `matrices` products of `rows` by `columns`, of `multiplications` in all. */
fv_product_job fv_plan_products(const fv_grouped_inputs *in, int64_t rows, int64_t columns,
                                double multiplications, const fv_device *device, fv_arena *arena);

/* Reads the ends. It comes before any product. */
void fv_start_products(const fv_product_job *job, int64_t tokens, int step);

static inline int64_t fv_begin_of(const fv_product_job *job, int64_t expert) {
    return expert ? job->ends[expert - 1] : 0;
}

typedef struct {
    fv_matrix a, b;
    int64_t depth;
    fv_span rows;              /* of a */
    fv_span panels[FV_PANELS]; /* rows of b. Panel i's sums start at column i * FV_PANEL */
    int64_t rows_id; /* not negative, and the same in the job's products that share `a` and `rows` */
} fv_block_product;

/* Gives the sums, without global scales, in the worker's scratch. With a destination they go there instead.
 */
fv_block fv_multiply_block(const fv_product_job *job, int worker, const fv_block_product *product,
                           fv_destination to);

/* Entry `i` of an optional vector of floats, or 1. */
float fv_factor_at(const fv_product_job *job, const fv_tensor *vector, int64_t i);

static inline float fv_global_scale(const fv_product_job *job, int64_t expert) {
    return fv_factor_at(job, &job->in->a.global_scale, expert) *
           fv_factor_at(job, &job->in->b.global_scale, expert);
}
