#include "ops/indexer_backward/gpu_plan.cuh"

#include "gpu/tile/number.cuh"
#include "gpu/tile/ranges.cuh"

enum { THREADS = 1024, WARPS = THREADS / 32, SCAN_COLUMNS = 4096 };

/* The tiles of keys that a tile of queries touches. */
FV_DEVICE fv_range touched_by(const fv_backward_plan &p, int tile) {
    if (tile < 0 || tile >= p.query_tiles || fv_is_empty(p.spans[tile])) return {0, 0};
    return {p.spans[tile].start / FV_DENSE_ROWS, (p.spans[tile].end + FV_DENSE_ROWS - 1) / FV_DENSE_ROWS};
}

/* Takes each lane's tile of queries into the spans of `keys`, which a whole warp does for one lane at a time.
 */
FV_DEVICE void widen_spans(const fv_backward_plan &p, int first_tile, fv_range keys) {
    for (uint32_t lanes = __ballot_sync(~0u, !fv_is_empty(keys)); lanes; lanes &= lanes - 1) {
        int lane = __ffs((int)lanes) - 1;
        fv_range tiles = fv_range_of_lane(keys, lane);
        for (int i = tiles.start + fv_lane(); i < tiles.end; i += 32) {
            atomicMin(&p.spans[p.query_tiles + i].start, first_tile + lane);
            atomicMax(&p.spans[p.query_tiles + i].end, first_tile + lane + 1);
        }
    }
}

FV_DEVICE void find_spans(const fv_backward_plan &p) {
    int queries = FV_DENSE_ROWS >> p.shift;
    for (int item = (int)threadIdx.x; item < p.items; item += THREADS)
        p.spans[item] =
            item < p.query_tiles ? fv_rows_hull(&p.ranges, item * queries, queries) : fv_range{INT32_MAX, 0};
    __syncthreads();
    for (int first = (int)threadIdx.x / 32 * 32; first < p.query_tiles; first += THREADS) {
        /* A tile of queries is the first or the last to see some keys only if a neighbour does not see them.
         */
        fv_range own = touched_by(p, first + fv_lane());
        fv_range both =
            fv_overlap(touched_by(p, first + fv_lane() - 1), touched_by(p, first + fv_lane() + 1));
        if (fv_is_empty(both)) both = {0, 0};
        widen_spans(p, first, fv_overlap(own, {0, both.start}));
        widen_spans(p, first, fv_overlap(own, {both.end, INT32_MAX}));
    }
    __syncthreads();
}

/* A tile of queries with no keys still has zeros to write. */
FV_DEVICE int64_t cost_of(const fv_backward_plan &p, int item) {
    if (item >= p.items) return 0;
    int start = __ldcg(&p.spans[item].start), end = __ldcg(&p.spans[item].end);
    if (item < p.query_tiles)
        return FV_ITEM_OVERHEAD + FV_QUERY_STEP * fv_ceil_div(end - start, FV_DENSE_ROWS);
    return start < end ? FV_ITEM_OVERHEAD + FV_KEY_STEP * (int64_t)(end - start) : 0;
}

FV_DEVICE int64_t sum_to_lane(int64_t x) {
#pragma unroll
    for (int step = 1; step < 32; step *= 2) {
        int64_t before = __shfl_up_sync(~0u, x, step);
        if (fv_lane() >= step) x += before;
    }
    return x;
}

FV_KERNEL(THREADS, 1) plan_items(FV_PARAMS(fv_backward_plan) p) {
    for (int i = (int)threadIdx.x; i < p.blocks * FV_SUMMING_WARPS; i += THREADS) p.arrivals[i] = 0;
    if (threadIdx.x < 2) p.largest[threadIdx.x] = 0;
    find_spans(p);
    int64_t *warp_sums = (int64_t *)fv_shared_memory(), total = 0;
    int warp = (int)threadIdx.x / 32;
    for (int first = 0; first <= p.items; first += THREADS) {
        int item = first + (int)threadIdx.x;
        int64_t cost = cost_of(p, item), in_warp = sum_to_lane(cost);
        if (fv_lane() == 31) warp_sums[warp] = in_warp;
        __syncthreads();
        int64_t warps = sum_to_lane(warp_sums[fv_lane()]);
        int64_t before = total + __shfl_sync(~0u, warps, warp) - warp_sums[warp];
        if (item <= p.items) p.begins[item] = before + in_warp - cost;
        total += __shfl_sync(~0u, warps, WARPS - 1);
        __syncthreads();
    }
}

/* The bits of a finite number's size, which order as the sizes do; 0 for any other. */
FV_DEVICE uint32_t size_bits(float x) { return fabsf(x) < INFINITY ? __float_as_uint(fabsf(x)) : 0; }

/* A warp takes SCAN_COLUMNS of a row at a time. */
FV_KERNEL(THREADS, 1) find_largest(FV_PARAMS(fv_backward_plan) p) {
    const fv_tensor &d = p.a.d_scores, &weights = p.a.in.weights;
    int64_t pieces = fv_ceil_div(d.shape[1], SCAN_COLUMNS);
    uint32_t largest[2] = {};
    for (int64_t i = (int64_t)blockIdx.x * WARPS + threadIdx.x / 32; i < d.shape[0] * pieces;
         i += (int64_t)gridDim.x * WARPS) {
        int row = (int)(i % d.shape[0]);
        fv_range range = fv_range_at(&p.ranges, row);
        int64_t first = range.start + i / d.shape[0] * SCAN_COLUMNS;
        if (first >= range.end) continue;
        uint32_t score = 0, weight = 0;
#pragma unroll 8
        for (int j = (int)first + fv_lane(); j < (int)fv_min(first + SCAN_COLUMNS, range.end); j += 32)
            score = max(score,
                        size_bits(((const float *)d.data)[fv_matrix_offset(&d, p.a.local, row, range, j)]));
        for (int h = fv_lane(); h < weights.shape[1]; h += 32)
            weight = max(weight,
                         size_bits(fv_load_float(&weights, row * weights.stride[0] + h * weights.stride[1])));
        weight = __reduce_max_sync(~0u, weight);
        largest[0] = max(largest[0], score);
        largest[1] = max(largest[1], size_bits(__uint_as_float(score) * __uint_as_float(weight)));
    }
    for (int i = 0; i < 2; i++) {
        largest[i] = __reduce_max_sync(~0u, largest[i]);
        if (fv_lane() == 0 && largest[i]) atomicMax(&p.largest[i], largest[i]);
    }
}

static fv_backward_plan lay_out(const fv_indexer_scores_backward_args *a, const fv_device *device,
                                fv_arena *arena) {
    const fv_indexer_inputs &in = a->in;
    fv_backward_plan p = {*a, fv_ranges_in(&in.q, &in.k, &in.starts, &in.ends, a->d_scores.shape[1])};
    p.shift = fv_head_shift(in.q.shape[1], FV_LEAST_TILE_HEADS);
    int64_t query_tiles = fv_ceil_div(in.q.shape[0], FV_DENSE_ROWS >> p.shift);
    int64_t key_tiles = fv_ceil_div(in.k.shape[0], FV_DENSE_ROWS);
    p.query_tiles = (int)query_tiles, p.items = (int)(query_tiles + key_tiles);
    int64_t most_cost =
        (FV_QUERY_STEP + FV_KEY_STEP) * query_tiles * key_tiles + (int64_t)FV_ITEM_OVERHEAD * p.items;
    p.blocks = (int)fv_min(fv_ceil_div(most_cost, FV_LEAST_SHARE), device->processors);
    p.spans = (fv_range *)fv_arena_take(arena, p.items * (int64_t)sizeof *p.spans);
    p.begins = (int64_t *)fv_arena_take(arena, (p.items + 1) * (int64_t)sizeof *p.begins);
    p.shares =
        (float4 *)fv_arena_take(arena, (int64_t)sizeof(float) * 2 * p.blocks * FV_DENSE_ROWS * FV_INDEX_DIM);
    p.arrivals = (uint32_t *)fv_arena_take(arena, (int64_t)sizeof *p.arrivals * p.blocks * FV_SUMMING_WARPS);
    p.largest = (uint32_t *)fv_arena_take(arena, 2 * sizeof *p.largest);
    return p;
}

size_t fv_backward_workspace(const void *args, const fv_device *device) {
    fv_arena arena = {NULL, 0};
    lay_out((const fv_indexer_scores_backward_args *)args, device, &arena);
    return arena.used;
}

fv_status fv_plan_backward(const fv_indexer_scores_backward_args *args, const fv_call *call,
                           fv_backward_plan *plan) {
    fv_arena arena = {call->work, 0};
    *plan = lay_out(args, &call->device, &arena);
    if (!args->accumulate)
        FV_TRY(fv_gpu_zero(args->dk.data, fv_element_count(&args->dk) * sizeof(float), call));
    FV_TRY(fv_launch(plan_items, 1, THREADS, WARPS * sizeof(int64_t), call, *plan));
    return args->in.q.dtype == FV_FLOAT16 ? fv_launch(find_largest, plan->blocks, THREADS, 0, call, *plan)
                                          : FV_OK;
}
