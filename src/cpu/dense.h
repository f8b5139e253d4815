/* Dot products of neighbouring queries' heads with their ranges of keys: a run of queries by a tile of keys
 * at a time, with a lane for each key. */
#pragma once

#include "cpu/parallel.h"
#include "cpu/tile.h"
#include "rules/ranges.h"

enum {
    FV_RUN_HEADS = 256, /* rows of q in a run: they stay in the L2 cache */
    FV_RUN_QUERIES = 64,
    FV_DENSE_TILE_KEYS = 128
};

#define FV_ALL_KEYS ((fv_range){0, FV_MAX_EXTENT})

typedef struct {
    const fv_tensor *q; /* [T,H,D] */
    const fv_kernels *kernels;
    const fv_gemm *gemm;
    int heads, dim, most_queries;
    fv_tile queries, keys;
    fv_block dots;
    char *copy; /* of a run's rows of q, where they are not evenly spaced */
} fv_dense;

/* Consecutive queries, none of them empty, each of which shares keys with those before it. So every key in
 * `keys` is some query's, and what padding holds gets into no product. */
typedef struct {
    int32_t first, count;
    fv_range keys;
    fv_range ranges[FV_RUN_QUERIES];
} fv_run;

/* The most queries in a run. */
int fv_run_queries(const fv_tensor *q);

/* The roles are those beyond FV_LEFT for the queries and FV_RIGHT_T for the keys. */
fv_dense fv_take_dense(fv_arena *arena, const fv_tensor *q, unsigned query_roles, unsigned key_roles);

/* Moves on to the next run before query `end`, with ranges cut to `within`. False when there is none. The
 * first starts from a run of no queries. */
bool fv_next_run(fv_run *run, const fv_dense *dense, const fv_ranges *ranges, int32_t end, fv_range within);

void fv_load_run(fv_dense *dense, const fv_run *run);
void fv_load_keys(fv_dense *dense, const fv_tensor *pool, fv_range keys);

/* Where a run's products go: a row for each head, and the keys padded to whole vectors. */
static inline fv_block fv_run_dots(const fv_dense *dense, const fv_run *run, fv_range keys) {
    return fv_corner(dense->dots, run->count * dense->heads,
                     (int)fv_round_up(keys.end - keys.start, dense->kernels->lanes));
}

/* The loaded run by the loaded keys. */
fv_block fv_multiply_run(const fv_dense *dense, const fv_run *run, fv_range keys);

/* The tile of a run's keys that starts at `first`. It ends at the same key whichever queries share the run.
 */
static inline fv_range fv_tile_of(const fv_run *run, int32_t first) {
    return fv_overlap(run->keys, (fv_range){first, (first / FV_DENSE_TILE_KEYS + 1) * FV_DENSE_TILE_KEYS});
}

/* The rows of the run's query i. */
static inline fv_block fv_query_part(const fv_dense *dense, fv_block block, int i) {
    return fv_part(block, i * dense->heads, 0, dense->heads, block.columns);
}
