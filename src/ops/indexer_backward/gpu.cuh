/* The indexer's backward on a GPU, all but the matrix products. gpu_plan.cuh divides the work.
 *
 * dq and dk are one computation with its operands in each other's places. A block holds a tile, and for each
 * tile that it streams past:
 *
 *     x = held * streamed'        u = x > 0 ? coefficient : 0        sums += u * streamed
 *
 *                   coefficient             then
 *     queries held  d_scores                dq = scale * weight * sums;  d_weight = scale * q . sums
 *     keys held     d_scores * weight       dk += scale * sums
 *
 * With queries held, u has a second part, of what rounding leaves out of the first.
 *
 * Rows that no range asks for are loaded as zeros, so nothing that they hold reaches a sum. */
#pragma once

#include "gpu/tile/fragment.cuh"
#include "gpu/tile/gate.cuh"
#include "gpu/tile/ranges.cuh"
#include "gpu/tile/remainder.cuh"
#include "ops/indexer_backward/gpu_plan.cuh"

enum { PANELS = FV_INDEX_DIM / FV_PANEL_COLUMNS, TILE_QUERIES = FV_DENSE_ROWS / FV_LEAST_TILE_HEADS };

/* A tile, and the coefficients of its step. */
struct alignas(1024) stage {
    char rows[PANELS][FV_DENSE_PANEL_BYTES];
    float d_scores[TILE_QUERIES][FV_DENSE_ROWS];
    float weights[FV_DENSE_ROWS]; /* of a tile of queries */
};

/* A block's part of an item. */
struct piece {
    bool keys_held;
    int held, streamed; /* the first query or key of the held tile, and of the next streamed one */
    int steps;
    int first_block, last_block; /* that have a part in the item */
};

/* What is left of a block's share of the line. */
struct share_walk {
    int64_t next, end, share;
};

FV_DEVICE share_walk start_walk(const fv_backward_plan &p) {
    int64_t total = p.begins[p.items], share = fv_max(fv_ceil_div(total, p.blocks), FV_LEAST_SHARE);
    return {blockIdx.x * share, fv_min((blockIdx.x + 1) * share, total), share};
}

FV_DEVICE int stream_stride(const fv_backward_plan &p, const piece &c) {
    return c.keys_held ? FV_DENSE_ROWS >> p.shift : FV_DENSE_ROWS;
}

/* A whole warp calls this, while the walk has not ended. */
FV_DEVICE piece next_piece(const fv_backward_plan &p, share_walk &w) {
    /* The last item that begins at or before this point, which passes over those of no length. */
    int item = 0;
    for (int count = p.items, stride; count > 1;) {
        stride = (count + 31) / 32;
        int probe = fv_lane() * stride;
        int passed =
            (__popc(__ballot_sync(~0u, probe < count && p.begins[item + probe] <= w.next)) - 1) * stride;
        item += passed, count = min(stride, count - passed);
    }
    int64_t begin = p.begins[item], end = p.begins[item + 1], stop = fv_min(end, w.end);
    piece c;
    c.keys_held = item >= p.query_tiles;
    auto steps_to = [&](int64_t place) {
        uint32_t cost = (uint32_t)fv_max(place - begin - FV_ITEM_OVERHEAD, 0);
        return (int)(c.keys_held ? cost / FV_KEY_STEP : cost / FV_QUERY_STEP);
    };
    int first = steps_to(w.next);
    c.steps = steps_to(stop) - first;
    int queries = FV_DENSE_ROWS >> p.shift, start = p.spans[item].start;
    c.held = c.keys_held ? (item - p.query_tiles) * FV_DENSE_ROWS : item * queries;
    c.streamed = c.keys_held ? (start + first) * queries : start + first * FV_DENSE_ROWS;
    c.first_block = begin == w.next ? (int)blockIdx.x : (int)(begin / w.share);
    c.last_block = end == stop ? (int)blockIdx.x : (int)((end - 1) / w.share);
    w.next = stop;
    return c;
}

/* ---- Loads. Four warps fill a stage, 32 rows and 32 keys' coefficients each. One of them does all this in
 * the time of a step, so there are few instructions, and no load waits for another. ---- */

FV_DEVICE int loader() { return (int)threadIdx.x % FV_DENSE_ROWS; }

/* Copies the first or the second 16 of a warp's rows. Those whose bit in `live` is clear become zeros. */
FV_DEVICE void copy_rows(stage *to, int half, const char *first, uint32_t row_bytes, uint32_t live) {
    int row = fv_lane() / 8;
    const char *from = first + (uint64_t)row * row_bytes + fv_gather_chunk() * FV_CHUNK_BYTES;
    uint32_t band = fv_shared_address(to->rows) + (loader() / 32 * 32 + 16 * half) * FV_PANEL_ROW_BYTES;
    live >>= 16 * half + row;
#pragma unroll
    for (int i = 0; i < 16; i += 4, from += 4 * (uint64_t)row_bytes) {
#pragma unroll
        for (int panel = 0; panel < PANELS; panel++)
            fv_copy_async(band + panel * FV_DENSE_PANEL_BYTES + fv_swizzle(row + i, fv_gather_chunk()),
                          from + panel * FV_PANEL_ROW_BYTES, live >> i & 1);
    }
}

/* The bits of those among this warp's keys that are in a range. */
FV_DEVICE uint32_t key_bits(fv_range range, int first_key) {
    int first = first_key + loader() / 32 * 32;
    uint64_t all = ~0u;
    return (uint32_t)(all << min(max(range.start - first, 0), 32) &
                      ~(all << min(max(range.end - first, 0), 32)));
}

FV_DEVICE void load_keys(const fv_backward_plan &p, stage *to, int first_key, uint32_t live) {
    uint32_t row_bytes = 2 * (uint32_t)p.a.in.k.stride[0];
    const char *first =
        (const char *)p.a.in.k.data + (uint64_t)(uint32_t)(first_key + loader() / 32 * 32) * row_bytes;
#pragma unroll
    for (int half = 0; half < 2; half++)
        copy_rows(to, half, first + (uint64_t)row_bytes * 16 * half, row_bytes, live);
}

/* Lane i has the range of a tile's query i. */
FV_DEVICE fv_range tile_ranges(const fv_backward_plan &p, int first_query) {
    return fv_range_at(&p.ranges, fv_lane() < FV_DENSE_ROWS >> p.shift ? first_query + fv_lane() : INT32_MAX);
}

/* The bits of row `loader`'s weight, in its own type: converting it would wait for it. */
FV_DEVICE uint32_t read_weight(const fv_backward_plan &p, int first_query) {
    const fv_tensor &w = p.a.in.weights;
    int query = min(first_query + (loader() >> p.shift), p.ranges.rows - 1);
    int64_t at =
        query * w.stride[0] + min(loader() & ((1 << p.shift) - 1), (int)w.shape[1] - 1) * w.stride[1];
    return w.dtype == FV_FLOAT32 ? ((const uint32_t *)w.data)[at] : ((const uint16_t *)w.data)[at];
}

/* Loads the heads and the weights of those queries that see some of `keys`. */
FV_DEVICE void load_queries(const fv_backward_plan &p, stage *to, int first_query, uint32_t weight,
                            fv_range ranges, fv_range keys) {
    const fv_tensor &q = p.a.in.q;
    int last_head = (1 << p.shift) - 1;
    uint32_t seeing = __ballot_sync(~0u, !fv_is_empty(fv_overlap(ranges, keys)));
    bool own = (seeing >> (loader() >> p.shift) & 1) && (loader() & last_head) < (int)q.shape[1];
    uint32_t live = __ballot_sync(~0u, own);
#pragma unroll
    for (int half = 0; half < 2; half++) {
        int row = loader() / 32 * 32 + 16 * half;
        copy_rows(to, half, fv_head_rows(&q, {first_query + (row >> p.shift), row & last_head}),
                  fv_head_bytes(&q), live);
    }
    to->weights[loader()] = own ? fv_float_of_bits(weight, p.a.in.weights.dtype) : 0.0f;
}

/* Gives the bits of those among this warp's keys that some query sees. */
FV_DEVICE uint32_t load_d_scores(const fv_backward_plan &p, stage *to, int first_query, fv_range ranges,
                                 int first_key) {
    const fv_tensor &d = p.a.d_scores;
    uint32_t seen = key_bits(ranges, first_key);
    int64_t origin = fv_matrix_offset(&d, p.a.local, first_query + fv_lane(), ranges, 0);
    const float *own = (const float *)d.data + (first_key + loader()) * d.stride[1];
#pragma unroll 2
    for (int i = 0; i < FV_DENSE_ROWS >> p.shift; i++)
        fv_copy_word_async(fv_shared_address(&to->d_scores[i][loader()]), own + __shfl_sync(~0u, origin, i),
                           __shfl_sync(~0u, seen, i) >> fv_lane() & 1);
    return __reduce_or_sync(~0u, seen);
}

FV_DEVICE void load_held(const fv_backward_plan &p, stage *to, const piece &c) {
    if (c.keys_held) return load_keys(p, to, c.held, key_bits({0, p.ranges.keys}, c.held));
    uint32_t weight = read_weight(p, c.held);
    load_queries(p, to, c.held, weight, tile_ranges(p, c.held), {0, INT32_MAX});
}

/* Loads the piece's next step. */
FV_DEVICE void load_streamed(const fv_backward_plan &p, stage *to, const piece &c) {
    int first_query = c.keys_held ? c.streamed : c.held, first_key = c.keys_held ? c.held : c.streamed;
    uint32_t weight = c.keys_held ? read_weight(p, first_query) : 0;
    fv_range ranges = tile_ranges(p, first_query);
    uint32_t seen = load_d_scores(p, to, first_query, ranges, first_key);
    if (c.keys_held)
        load_queries(p, to, first_query, weight, ranges, {first_key, first_key + FV_DENSE_ROWS});
    else
        load_keys(p, to, first_key, seen);
}

/* ---- Sums. The block's first 256 threads have 16 rows for each warp. ---- */

FV_DEVICE int own_warp() { return (int)threadIdx.x / 32; }
FV_DEVICE int own_row(int i) { return 16 * own_warp() + fv_lane() / 4 + 8 * i; }

struct held_rows {
    fv_fragment panels[PANELS];
    float weights[2]; /* if they are queries' */
    float boost;
};

/* float16 would lose coefficients that are as small as a long row's. So they carry a power of two, the
 * largest with which none overflows. */
template <int TYPE>
FV_DEVICE float boost_for(const fv_backward_plan &p, const piece &c) {
    if (TYPE != FV_FLOAT16) return 1;
    int exponent = (int)(p.largest[c.keys_held] >> 23) - 127;
    return __uint_as_float((uint32_t)(min(14 - exponent, 100) + 127) << 23);
}

template <int TYPE>
FV_DEVICE held_rows take_held(const fv_backward_plan &p, const stage *from, const piece &c) {
    held_rows held;
#pragma unroll
    for (int panel = 0; panel < PANELS; panel++)
        held.panels[panel] = fv_load_fragment<false>(fv_shared_address(from->rows[panel]) +
                                                     fv_fragment_offset<false>(own_warp()));
#pragma unroll
    for (int i = 0; i < 2; i++) held.weights[i] = c.keys_held ? 0 : from->weights[own_row(i)];
    held.boost = boost_for<TYPE>(p, c);
    return held;
}

/* Makes u where keys are held, as the left operand of a product. */
template <int TYPE>
FV_DEVICE void gate_keys(fv_fragment (&u)[2], const float (&x)[64], const stage *from, int shift,
                         float boost) {
    if (TYPE != FV_FLOAT16) boost = 1;
#pragma unroll
    for (int k = 0; k < 8; k++) {
        const float *d_scores = from->d_scores[16 * k >> shift];
        float d[2] = {d_scores[own_row(0)] * boost, d_scores[own_row(1)] * boost};
#pragma unroll
        for (int e = 0; e < 4; e++) {
            float2 weights = ((const float2 *)from->weights)[8 * k + e / 2 * 4 + fv_lane() % 4];
            const float *pair = &x[8 * k + 2 * e];
            u[k / 4].step[k % 4][e] = fv_pack<TYPE>(pair[0] > 0 ? d[e % 2] * weights.x : 0.0f,
                                                    pair[1] > 0 ? d[e % 2] * weights.y : 0.0f);
        }
    }
}

/* The same where queries are held, in two parts. */
template <int TYPE>
FV_DEVICE void gate_queries(fv_fragment (&u)[2], fv_fragment (&remainders)[2], const float (&x)[64],
                            const stage *from, int shift, float boost) {
    if (TYPE != FV_FLOAT16) boost = 1;
    const float2 *d_scores = (const float2 *)from->d_scores[16 * own_warp() >> shift];
#pragma unroll
    for (int j = 0; j < 16; j++) {
        float2 d = d_scores[4 * j + fv_lane() % 4];
        uint32_t rounded = fv_pack<TYPE>(d.x * boost, d.y * boost);
        uint32_t rest = fv_pack_remainders<TYPE>(d.x * boost, d.y * boost, rounded);
#pragma unroll
        for (int e = 2 * j; e < 2 * j + 2; e++) {
            uint32_t positive = fv_positive_halves(x[2 * e], x[2 * e + 1]);
            u[e / 16].step[e / 4 % 4][e % 4] = rounded & positive;
            remainders[e / 16].step[e / 4 % 4][e % 4] = rest & positive;
        }
    }
}

FV_DEVICE float4 *own_share(const fv_backward_plan &p, const piece &c, int block) {
    int64_t warp = (2 * block + (block == c.first_block)) * FV_SUMMING_WARPS + own_warp();
    return p.shares + warp * 16 * 32 + fv_lane();
}

/* Leaves a warp's sums for the item's other blocks. The last warp to do so adds them all up, in the blocks'
 * order, and returns true. */
FV_DEVICE bool gather_shares(const fv_backward_plan &p, const piece &c, float (&sums)[64]) {
    float4 *own = own_share(p, c, (int)blockIdx.x);
#pragma unroll
    for (int i = 0; i < 16; i++)
        __stcg(own + 32 * i, make_float4(sums[4 * i], sums[4 * i + 1], sums[4 * i + 2], sums[4 * i + 3]));
    __threadfence();
    __syncwarp();
    int earlier = 0;
    if (fv_lane() == 0)
        earlier = (int)atomicAdd(&p.arrivals[c.first_block * FV_SUMMING_WARPS + own_warp()], 1u);
    if (fv_uniform(earlier) < c.last_block - c.first_block) return false;
    __threadfence();
#pragma unroll
    for (int i = 0; i < 64; i++) sums[i] = 0;
#pragma unroll 1
    for (int block = c.first_block; block <= c.last_block; block++) {
        const float4 *other = own_share(p, c, block);
#pragma unroll
        for (int i = 0; i < 16; i++) {
            float4 x = __ldcg(other + 32 * i);
            sums[4 * i] += x.x, sums[4 * i + 1] += x.y, sums[4 * i + 2] += x.z, sums[4 * i + 3] += x.w;
        }
    }
    return true;
}

FV_DEVICE void add_dk(const fv_backward_plan &p, int key, int i, const float (&sums)[64], float scale) {
    if (key >= p.ranges.keys) return;
    float2 *row = (float2 *)p.a.dk.data + (int64_t)key * (FV_INDEX_DIM / 2) + fv_lane() % 4, old[16];
#pragma unroll
    for (int j = 0; j < 16; j++) old[j] = row[4 * j];
#pragma unroll
    for (int j = 0; j < 16; j++)
        row[4 * j] = make_float2(fmaf(sums[4 * j + 2 * i], scale, old[j].x),
                                 fmaf(sums[4 * j + 2 * i + 1], scale, old[j].y));
}

template <int TYPE>
FV_DEVICE void store_dq(const fv_backward_plan &p, const piece &c, const held_rows &held, int i,
                        const float (&sums)[64], float scale) {
    float dot = 0, factor = scale * held.weights[i];
#pragma unroll
    for (int j = 0; j < 16; j++) {
        float2 q = fv_unpack<TYPE>(held.panels[j / 8].step[j / 2 % 4][j % 2 * 2 + i]);
        dot = fmaf(q.x, sums[4 * j + 2 * i], fmaf(q.y, sums[4 * j + 2 * i + 1], dot));
    }
    dot = fv_quad_sum(dot);
    int query = c.held + (own_row(i) >> p.shift), head = own_row(i) & ((1 << p.shift) - 1);
    if (query >= p.ranges.rows || head >= p.a.dq.shape[1]) return;
    int64_t row = query * p.a.dq.shape[1] + head, first = row * (FV_INDEX_DIM / 2) + fv_lane() % 4;
    if (fv_lane() % 4 == 0) ((float *)p.a.d_weights.data)[row] = scale * dot;
#pragma unroll
    for (int j = 0; j < 16; j++) {
        float2 dq = make_float2(factor * sums[4 * j + 2 * i], factor * sums[4 * j + 2 * i + 1]);
        if (p.a.dq.dtype == FV_FLOAT32)
            ((float2 *)p.a.dq.data)[first + 4 * j] = dq;
        else
            ((uint32_t *)p.a.dq.data)[first + 4 * j] = fv_pack<TYPE>(dq.x, dq.y);
    }
}

template <int TYPE>
FV_DEVICE void finish_piece(const fv_backward_plan &p, const piece &c, const held_rows &held,
                            float (&sums)[64]) {
    if (c.first_block != c.last_block && !gather_shares(p, c, sums)) return;
    float scale = TYPE == FV_FLOAT16 ? p.a.in.scale / held.boost : p.a.in.scale;
#pragma unroll
    for (int i = 0; i < 2; i++) {
        if (c.keys_held)
            add_dk(p, c.held + own_row(i), i, sums, scale);
        else
            store_dq<TYPE>(p, c, held, i, sums, scale);
    }
}
