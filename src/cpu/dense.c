#include "cpu/dense.h"

#include <string.h>

_Static_assert(FV_RUN_HEADS >= FV_MAX_HEADS, "a run holds a query");

int fv_run_queries(const fv_tensor *q) {
    return (int)fv_clamp(q->shape[0], 1, fv_min(FV_RUN_HEADS / q->shape[1], FV_RUN_QUERIES));
}

static bool evenly_spaced(const fv_tensor *q) { return q->stride[0] == q->shape[1] * q->stride[1]; }

fv_dense fv_take_dense(fv_arena *arena, const fv_tensor *q, unsigned query_roles, unsigned key_roles) {
    fv_dense d = {.q = q, .kernels = fv_cpu_kernels(), .heads = (int)q->shape[1], .dim = (int)q->shape[2]};
    d.gemm = fv_gemm_for_many(d.kernels, q->dtype);
    d.most_queries = fv_run_queries(q);
    int rows = d.most_queries * d.heads;
    d.queries = fv_take_tile(arena, rows, d.dim, FV_LEFT | query_roles);
    d.keys = fv_take_tile(arena, FV_DENSE_TILE_KEYS, d.dim, FV_RIGHT_T | key_roles);
    /* A range that starts inside a row may be read in whole vectors. */
    d.dots = fv_take_block(arena, rows, FV_DENSE_TILE_KEYS + FV_MAX_LANES);
    d.copy = fv_arena_take(arena, (int64_t)rows * d.dim * fv_dtype_bytes(q->dtype));
    return d;
}

bool fv_next_run(fv_run *run, const fv_dense *dense, const fv_ranges *ranges, int32_t end, fv_range within) {
    run->first += run->count;
    run->count = 0, run->keys = (fv_range){0, 0};
    while (run->first + run->count < end && run->count < dense->most_queries) {
        fv_range own = fv_overlap(fv_range_at(ranges, run->first + run->count), within);
        if (run->count > 0 && fv_is_empty(fv_overlap(own, run->keys))) break;
        if (fv_is_empty(own)) {
            run->first++;
        } else {
            run->ranges[run->count++] = own;
            run->keys = fv_hull(run->keys, own);
        }
    }
    return run->count > 0;
}

void fv_load_run(fv_dense *dense, const fv_run *run) {
    const fv_tensor *q = dense->q;
    fv_rows rows = {fv_element(q, run->first * q->stride[0]),
                    q->dtype,
                    run->count * dense->heads,
                    dense->dim,
                    q->stride[1],
                    NULL};
    if (!evenly_spaced(q)) {
        size_t bytes = (size_t)dense->dim * (size_t)fv_dtype_bytes(q->dtype);
        char *next = dense->copy;
        for (int64_t t = run->first; t < run->first + run->count; t++)
            for (int h = 0; h < dense->heads; h++, next += bytes)
                memcpy(next, fv_element(q, t * q->stride[0] + h * q->stride[1]), bytes);
        rows.data = dense->copy, rows.stride = dense->dim;
    }
    dense->gemm->load(&dense->queries, rows);
}

void fv_load_keys(fv_dense *dense, const fv_tensor *pool, fv_range keys) {
    dense->gemm->load(&dense->keys, (fv_rows){fv_element(pool, keys.start * pool->stride[0]), pool->dtype,
                                              keys.end - keys.start, dense->dim, pool->stride[0], NULL});
}

fv_block fv_multiply_run(const fv_dense *dense, const fv_run *run, fv_range keys) {
    fv_block dots = fv_run_dots(dense, run, keys);
    dense->gemm->multiply(dots, dense->queries.left, dense->keys.right_t, dense->dim, false);
    return dots;
}
