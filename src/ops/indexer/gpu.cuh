/* The indexer on a GPU, all but the matrix products. One kernel gives the plain scores or selects from them,
 * so the two agree bit for bit.
 *
 * Blocks are persistent, and take the items of gpu_plan.cuh. A block sweeps an item's keys a step at a time:
 * a back end's scorer leaves each query's sums over heads in shared memory, and the query's team takes them
 * from there.
 *
 * A back end's file defines `scorer` and the functions declared below. */
#pragma once

#include "gpu/ptx/relu.cuh"
#include "gpu/tile/reduce.cuh"
#include "ops/indexer/gpu_plan.cuh"

/* Keys from `first`, a multiple of 4, to `end`. If `sampled`, key i stands for i * FV_SAMPLE_STRIDE. */
struct index_sweep {
    int first, end;
    bool sampled;
};

/* Has the constants QUERIES and WARPS (of a team), and the members `team`, `query` (the team's number) and
 * `lead` (how many keys before a sweep the team's first step starts). A team's scratch holds a step of
 * floats: its sums. If the constant SHARES is 2, those SHARE_SUMS further on are yet to be added. */
template <int TYPE, int HEADS>
struct scorer;

/* The whole block calls each of these. */
template <int TYPE, int HEADS>
FV_DEVICE void scorer_load_queries(scorer<TYPE, HEADS> &e, const fv_indexer_inputs &in, int64_t first_row);
/* Follows a barrier of the whole block. */
template <int TYPE, int HEADS>
FV_DEVICE void scorer_begin(scorer<TYPE, HEADS> &e, const index_sweep &sweep);
/* Writes the sums for the sweep's next step, which starts at `base`. */
template <int TYPE, int HEADS>
FV_DEVICE void scorer_step(scorer<TYPE, HEADS> &e, const index_sweep &sweep, int base);
/* A barrier between those who write a team's sums and the team. */
template <int TYPE, int HEADS>
FV_DEVICE void scorer_sync(const scorer<TYPE, HEADS> &e);

/* The scale is taken in here, once for all keys. */
FV_DEVICE float head_weight(const fv_indexer_inputs &in, int64_t row, int64_t head) {
    return in.scale * fv_load_float(&in.weights, row * in.weights.stride[0] + head * in.weights.stride[1]);
}

template <int COUNT>
FV_DEVICE float2 sum_first_heads(const float (&dots)[2 * COUNT], const float (&weights)[COUNT], int heads) {
    float sums[4] = {};
#pragma unroll
    for (int n = 0; n < 2 * COUNT; n++) {
        int i = n / 4 * 4 + n % 2 * 2 + n / 2 % 2; /* a head's two keys together */
        int head = i / 4 * 2 + i % 2;
        if (head < heads) sums[i % 4] = fmaf(weights[head], fv_relu(dots[i]), sums[i % 4]);
    }
    return make_float2(sums[0] + sums[1], sums[2] + sums[3]);
}

/* The weighted sums over a thread's heads, for its two keys. dots[4 * j + 2 * i + c] is key i by head 2 * j +
 * c. Heads after the first `heads` are padding, with zeros for q and weight. */
template <int TYPE, int COUNT>
FV_DEVICE float2 sum_heads(const float (&dots)[2 * COUNT], const float (&weights)[COUNT], int heads) {
    float2 sums = sum_first_heads(dots, weights, COUNT);
    /* An infinite key turns the padding into NaN. E4M3 has no infinity. */
    if (TYPE != FV_FLOAT8_E4M3 && __builtin_expect(isnan(sums.x + sums.y), 0))
        sums = sum_first_heads(dots, weights, heads);
    return sums;
}

FV_DEVICE fv_range sampled_range(fv_range range) {
    return {(range.start + FV_SAMPLE_STRIDE - 1) / FV_SAMPLE_STRIDE,
            (range.end + FV_SAMPLE_STRIDE - 1) / FV_SAMPLE_STRIDE};
}

/* The key that column 0 of a row of the matrix stands for. */
FV_DEVICE int origin_of(const index_job &job, int row) {
    return job.local && row < job.in.q.shape[0] ? fv_load_bound(&job.in.starts, row, 0, job.in.k.shape[0])
                                                : 0;
}

/* `to` is where this thread's first score belongs. */
FV_DEVICE void store_scores(float *to, const float (&scores)[FV_STEP_VALUES], uint32_t mask) {
    if (mask == (1u << FV_STEP_VALUES) - 1 && (uintptr_t)to % 16 == 0) {
#pragma unroll
        for (int i = 0; i < FV_STEP_VALUES; i += 4)
            *(float4 *)(to + fv_step_offset(i)) =
                make_float4(scores[i], scores[i + 1], scores[i + 2], scores[i + 3]);
        return;
    }
#pragma unroll
    for (int i = 0; i < FV_STEP_VALUES; i++)
        if (mask >> i & 1) to[fv_step_offset(i)] = scores[i];
}

template <typename Bits>
FV_DEVICE void load_masked(uint32_t (&bits)[FV_STEP_VALUES], const void *data, int64_t stride, int first,
                           uint32_t mask) {
    const Bits *at = (const Bits *)data + first * stride;
#pragma unroll
    for (int i = 0; i < FV_STEP_VALUES; i++) {
        bits[i] = mask >> i & 1 ? __ldg(at) : 0;
        at += (fv_step_offset(i + 1) - fv_step_offset(i)) * stride;
    }
}

/* The masked keys' scales, of any type and stride. */
FV_DEVICE void load_factors(float (&factors)[FV_STEP_VALUES], const fv_tensor &k_scale, bool sampled,
                            int first, uint32_t mask) {
#pragma unroll
    for (int i = 0; i < FV_STEP_VALUES; i++) factors[i] = 1.0f;
    if (!fv_present(&k_scale)) return;
    int64_t stride = k_scale.stride[0] * (sampled ? FV_SAMPLE_STRIDE : 1);
    uint32_t bits[FV_STEP_VALUES];
    if (k_scale.dtype == FV_FLOAT32) {
        load_masked<uint32_t>(bits, k_scale.data, stride, first, mask);
        memcpy(factors, bits, sizeof bits);
        return;
    }
    load_masked<uint16_t>(bits, k_scale.data, stride, first, mask);
#pragma unroll
    for (int i = 0; i < FV_STEP_VALUES; i++) {
        float half = fv_unpack<FV_FLOAT16>(bits[i]).x, brain = fv_unpack<FV_BFLOAT16>(bits[i]).x;
        factors[i] = k_scale.dtype == FV_FLOAT16 ? half : brain;
    }
}

/* Scores the keys in `span`. This team stores or offers those in `range`. */
template <int TYPE, int HEADS, int WARPS>
FV_DEVICE void sweep_keys(const index_job &job, scorer<TYPE, HEADS> &e, fv_selector<WARPS> &s, int row,
                          fv_range span, fv_range range, bool sampled) {
    if (sampled) span = sampled_range(span), range = sampled_range(range);
    if (span.start == span.end) return;
    index_sweep sweep = {span.start & ~3, span.end, sampled};
    scorer_begin(e, sweep);
    const fv_tensor &k_scale = job.in.k_scale;
    bool plain_scales = job.plain_scales && !sampled;
    for (int base = sweep.first - e.lead; base < sweep.end; base += WARPS * FV_WARP_STEP) {
        scorer_step(e, sweep, base);
        int start = fv_step_start<FV_STEP_CHUNKS>(s.team), first = base + start;
        uint32_t mask = (1u << FV_STEP_VALUES) - 1;
        float scores[FV_STEP_VALUES], factors[FV_STEP_VALUES];
        bool inner =
            __all_sync(FV_ALL_LANES, base >= range.start && base + WARPS * FV_WARP_STEP <= range.end);
        if (__builtin_expect(plain_scales && inner, 1)) {
            fv_read_chunks<FV_STEP_CHUNKS, true>(factors, (const float *)k_scale.data + first);
        } else {
            if (!inner) mask = fv_step_mask<FV_STEP_CHUNKS>(first, range);
            load_factors(factors, k_scale, sampled, first, mask);
        }
        scorer_sync(e);
        fv_read_chunks<FV_STEP_CHUNKS>(scores, (const float *)e.team.scratch + start);
        if constexpr (scorer<TYPE, HEADS>::SHARES == 2) {
            float others[FV_STEP_VALUES];
            fv_read_chunks<FV_STEP_CHUNKS>(others, (const float *)e.team.scratch + e.SHARE_SUMS + start);
#pragma unroll
            for (int i = 0; i < FV_STEP_VALUES; i++) scores[i] += others[i];
        }
#pragma unroll
        for (int i = 0; i < FV_STEP_VALUES; i++) scores[i] *= factors[i];
        if (job.matrix)
            store_scores(job.matrix + (int64_t)row * job.width + (first - origin_of(job, row)), scores, mask);
        else
            fv_selector_offer<true>(s, scores, first, mask);
        scorer_sync(e);
    }
}

/* Finishes the rows whose ranges make up `span`: a sample, the keys, and the keys again if a guess was too
 * high. `member` says whether this team's row is one of them. */
template <int TYPE, int HEADS, int WARPS>
FV_DEVICE void finish_span(const index_job &job, scorer<TYPE, HEADS> &e, fv_selector<WARPS> &s, int row,
                           int item, fv_range span, fv_range range, bool member) {
    span = fv_range_part(span, part_of(job, item), split_of(job, item).parts);
    range.start = max(range.start, span.start);
    range.end = member ? max(min(range.end, span.end), range.start) : range.start;
    bool sampling = __syncthreads_or(!job.matrix && range.end - range.start > job.capacity);
    uint32_t guess = 0;
    for (;;) {
        fv_selector_reset(s, sampling ? job.guess_place : job.topk, guess);
        sweep_keys(job, e, s, row, span, range, sampling);
        if (job.matrix) return;
        fv_bracket best = fv_selector_best(s);
        guess = sampling && range.end - range.start > job.capacity ? best.low : 0;
        if (!sampling && member && !fv_selector_starved(s, range.end - range.start)) {
            fv_selector_write(s, best, split_of(job, item).out, output_row(job, item, row), NULL);
            member = false, range.end = range.start;
        }
        if (!__syncthreads_or(member)) return;
        sampling = false;
    }
}

/* Takes from `pending` the row that starts first and all rows that are joined to it by overlaps, and returns
 * the keys that they cover. Lane i has the range of row i. So no keys between rows' ranges are scored. */
FV_DEVICE fv_range take_span(fv_range range, uint32_t &pending) {
    bool waiting = pending >> threadIdx.x % 32 & 1;
    int start = (int)__reduce_min_sync(FV_ALL_LANES, waiting ? (uint32_t)range.start : UINT32_MAX);
    int end = start, reached;
    do {
        reached = end;
        end = (int)__reduce_max_sync(FV_ALL_LANES, waiting && range.start <= end ? (uint32_t)range.end : 0u);
    } while (end > reached);
    pending = __ballot_sync(FV_ALL_LANES, waiting && range.start > end);
    return {start, end};
}

FV_DEVICE fv_range range_of(const index_job &job, int row) {
    const fv_indexer_inputs &in = job.in;
    if (row >= in.q.shape[0]) return {0, 0};
    return fv_cut_range(fv_row_range(&in.starts, &in.ends, row, in.k.shape[0]), job.width);
}

/* Writes what needs no scoring: the plain scores outside a row's range, or all of a short row's ids. */
template <int WARPS>
FV_DEVICE void write_unscored(const index_job &job, const fv_team<WARPS> &team, int row, int item) {
    int part = part_of(job, item);
    fv_range range = range_of(job, row);
    if (job.matrix) {
        if (job.ranges_only) return;
        if (job.local) range = {0, range.end - range.start};
        fv_range share = fv_range_part({0, job.width}, part, split_of(job, item).parts);
        float *scores = job.matrix + (int64_t)row * job.width;
#pragma unroll 1
        for (int j = share.start + team.thread; j < min(share.end, range.start); j += 32 * WARPS)
            scores[j] = -INFINITY;
#pragma unroll 1
        for (int j = max(share.start, range.end) + team.thread; j < share.end; j += 32 * WARPS)
            scores[j] = -INFINITY;
    } else if (range.end - range.start <= job.unscored) {
        if (part > 0 || job.topk == 0) range.end = range.start;
        fv_selection_all(team, split_of(job, item).out, output_row(job, item, row), range);
    }
}

/* A kernel's body. `next` is a word of shared memory. */
template <int TYPE, int HEADS>
FV_DEVICE void index_items(const index_job &job, scorer<TYPE, HEADS> &e, int *next) {
    constexpr int QUERIES = scorer<TYPE, HEADS>::QUERIES, WARPS = scorer<TYPE, HEADS>::WARPS;
    int lane = (int)threadIdx.x % 32;
    float *list = job.lists + list_start((int)blockIdx.x * QUERIES + e.query, max(job.capacity, 1));
    /* The shuffle keeps the address in registers of the thread's own, where a store needs it. */
    list = (float *)__shfl_sync(FV_ALL_LANES, (uintptr_t)list, lane);
    fv_selector<WARPS> s = fv_selector_over(e.team, list, SLAB_WORDS, job.capacity);
    for (int item = (int)blockIdx.x; item < job.items; item = *next) {
        int first_row = group_of(job, item) * QUERIES;
        int row = first_row + e.query;
        if (row < job.in.q.shape[0]) write_unscored(job, s.team, row, item);
        fv_range range = range_of(job, first_row + lane % QUERIES);
        uint32_t pending =
            __ballot_sync(FV_ALL_LANES, lane < QUERIES && range.end - range.start > job.unscored);
        if (pending) scorer_load_queries(e, job.in, first_row);
        while (pending) {
            uint32_t before = pending;
            fv_range span = take_span(range_of(job, first_row + lane % QUERIES), pending);
            finish_span(job, e, s, row, item, span, range_of(job, row), (before ^ pending) >> e.query & 1);
        }
        if (!job.taken) return;
        __syncthreads();
        if (threadIdx.x == 0) *next = (int)gridDim.x + atomicAdd(job.taken, 1);
        __syncthreads();
    }
}
