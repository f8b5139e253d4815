/* A lane is a key, so the sum over heads crosses no lanes. A tile of keys is transposed once for a block of
 * queries. */
#include "ops/indexer/cpu_score.h"

#include <string.h>

#include "ops/indexer/mxfp8.h"

enum {
    TILE_KEYS = 128,
    BLOCK_HEADS = 512, /* rows of q in a block: they stay in the L2 cache */
    BATCH_HEADS = 96   /* rows of q in one product */
};
_Static_assert(TILE_KEYS <= FV_CANDIDATE_BATCH && BATCH_HEADS >= FV_MAX_INDEX_HEADS, "a batch must fit");

typedef struct {
    const fv_indexer_inputs *in;
    const fv_kernels *kernels;
    const fv_gemm *gemm;
    int heads;
    fv_tile q, k;
    fv_block dots, weights;
    char *queries; /* the rows of q of a block, evenly spaced whatever its strides */
    char *keys;    /* MXFP8 only: a tile, expanded */
    int32_t dtype; /* of `queries` */
    fv_range ranges[FV_MAX_BLOCK_ROWS];
} scorer;

static int block_rows(const fv_indexer_inputs *in) {
    return (int)fv_clamp(in->q.shape[0], 1, fv_min(BLOCK_HEADS / in->q.shape[1], FV_MAX_BLOCK_ROWS));
}

static scorer take_scorer(fv_arena *arena, const fv_indexer_inputs *in) {
    scorer s = {.in = in, .kernels = fv_cpu_kernels(), .heads = (int)in->q.shape[1]};
    s.dtype = fv_is_mxfp8(in) ? FV_BFLOAT16 : in->q.dtype;
    s.gemm = fv_gemm_for_many(s.kernels, s.dtype);
    int rows = block_rows(in);
    s.q = fv_take_tile(arena, rows * s.heads, FV_INDEX_DIM, FV_LEFT);
    s.k = fv_take_tile(arena, TILE_KEYS, FV_INDEX_DIM, FV_RIGHT_T);
    s.dots = fv_take_block(arena, BATCH_HEADS, TILE_KEYS);
    s.weights = fv_take_block(arena, rows, s.heads);
    s.queries = fv_arena_take(arena, (int64_t)rows * s.heads * FV_INDEX_DIM * fv_dtype_bytes(s.dtype));
    if (fv_is_mxfp8(in))
        s.keys = fv_arena_take(arena, (int64_t)TILE_KEYS * FV_INDEX_DIM * fv_dtype_bytes(s.dtype));
    return s;
}

/* A row of an MXFP8 q or k, in bfloat16. */
static void expand_row(const scorer *s, char *to, const fv_tensor *from, const fv_tensor *scales, int64_t row,
                       int head) {
    float numbers[FV_INDEX_DIM];
    s->kernels->widen(numbers, fv_index_row(from, row, head), from->dtype, FV_INDEX_DIM, 1);
    for (int c = 0; c < FV_INDEX_DIM; c += FV_INDEX_BLOCK)
        s->kernels->narrow((uint16_t *)to + c, FV_BFLOAT16, numbers + c,
                           fv_decode(FV_FLOAT8_E8M0, fv_index_scale(scales, row, head, c)), FV_INDEX_BLOCK);
}

static void load_keys(scorer *s, fv_range tile) {
    const fv_tensor *k = &s->in->k;
    fv_rows keys = {fv_element(k, tile.start * k->stride[0]),
                    s->dtype,
                    tile.end - tile.start,
                    FV_INDEX_DIM,
                    k->stride[0],
                    NULL};
    if (fv_is_mxfp8(s->in)) {
        keys.data = s->keys, keys.stride = FV_INDEX_DIM;
        for (int i = 0; i < keys.rows; i++)
            expand_row(s, (char *)fv_row(&keys, i), k, &s->in->k_block_scale, tile.start + i, 0);
    }
    s->gemm->load(&s->k, keys);
}

static void load_queries(scorer *s, const fv_score_task *task) {
    const fv_tensor *q = &s->in->q, *weights = &s->in->weights;
    size_t head_bytes = FV_INDEX_DIM * (size_t)fv_dtype_bytes(s->dtype);
    char *next = s->queries;
    for (int i = 0; i < task->rows; i++) {
        int64_t row = task->first_row + i;
        for (int h = 0; h < s->heads; h++, next += head_bytes) {
            if (fv_is_mxfp8(s->in))
                expand_row(s, next, q, &s->in->q_block_scale, row, h);
            else
                memcpy(next, fv_element(q, row * q->stride[0] + h * q->stride[1]), head_bytes);
        }
        s->kernels->widen(fv_block_row(s->weights, i), fv_element(weights, row * weights->stride[0]),
                          weights->dtype, s->heads, weights->stride[1]);
        s->ranges[i] = fv_row_range(&s->in->starts, &s->in->ends, row, s->in->k.shape[0]);
    }
    s->gemm->load(&s->q,
                  (fv_rows){s->queries, s->dtype, task->rows * s->heads, FV_INDEX_DIM, FV_INDEX_DIM, NULL});
}

static fv_range overlap(fv_range a, fv_range b) {
    return (fv_range){(int32_t)fv_max(a.start, b.start), (int32_t)fv_min(a.end, b.end)};
}

static bool is_empty(fv_range range) { return range.start >= range.end; }

/* From the first key to the last, within `keys`, that some row of the block scores. */
static fv_range wanted(const scorer *s, int rows, fv_range keys) {
    fv_range all = {keys.end, keys.start};
    for (int i = 0; i < rows; i++) {
        fv_range own = overlap(s->ranges[i], keys);
        if (!is_empty(own))
            all = (fv_range){(int32_t)fv_min(all.start, own.start), (int32_t)fv_max(all.end, own.end)};
    }
    return is_empty(all) ? (fv_range){keys.end, keys.end} : all;
}

static void score_tile(scorer *s, int rows, fv_range tile, fv_score_consumer to) {
    const fv_tensor *k_scale = &s->in->k_scale;
    int keys = tile.end - tile.start, lanes = (int)fv_round_up(keys, s->kernels->lanes);
    load_keys(s, tile);
    float key_scales[TILE_KEYS], scores[TILE_KEYS];
    if (fv_present(k_scale))
        s->kernels->widen(key_scales, fv_element(k_scale, tile.start * k_scale->stride[0]), k_scale->dtype,
                          keys, k_scale->stride[0]);

    for (int first = 0, end; first < rows; first = (int)fv_max(end, first + 1)) {
        /* A batch is a run of rows that all want some of this tile. */
        end = first;
        while (end < rows && (end + 1 - first) * s->heads <= BATCH_HEADS &&
               !is_empty(overlap(s->ranges[end], tile)))
            end++;
        if (end == first) continue;
        s->gemm->multiply(fv_corner(s->dots, (end - first) * s->heads, lanes),
                          fv_skip(s->q.left, (int64_t)first * s->heads), s->k.right_t, FV_INDEX_DIM, false);
        fv_block dots = fv_corner(s->dots, s->heads, lanes);
        for (int i = first; i < end; i++, dots.data = fv_block_row(dots, s->heads)) {
            s->kernels->weigh_heads(scores, dots, fv_block_row(s->weights, i),
                                    fv_present(k_scale) ? key_scales : NULL, s->in->scale);
            fv_range own = overlap(s->ranges[i], tile);
            to.take(to.state, i, own.start, scores + (own.start - tile.start), own.end - own.start);
        }
    }
}

static void produce(const void *state, fv_arena scratch, const fv_score_task *task, fv_score_consumer to) {
    scorer s = take_scorer(&scratch, state);
    load_queries(&s, task);
    fv_range rest = fv_part_of_range(task, wanted(&s, task->rows, (fv_range){0, (int32_t)s.in->k.shape[0]}));
    while (!is_empty(rest = wanted(&s, task->rows, rest))) {
        fv_range tile = overlap(rest, (fv_range){rest.start, rest.start + TILE_KEYS});
        score_tile(&s, task->rows, tile, to);
        rest.start = tile.end;
    }
}

fv_score_producer fv_index_score_producer(const fv_indexer_inputs *in) {
    fv_arena arena = {NULL, 0};
    take_scorer(&arena, in);
    return (fv_score_producer){.produce = produce,
                               .state = in,
                               .scratch_bytes = arena.used,
                               .most_block_rows = block_rows(in),
                               .keys = in->k.shape[0],
                               .cycles_per_score = (double)in->q.shape[1] * FV_INDEX_DIM / 16};
}
