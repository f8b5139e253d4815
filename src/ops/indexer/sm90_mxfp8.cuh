/* MXFP8 on Hopper, whose tensor cores take no block scales. The keys are expanded into the workspace once,
 * and the queries a chunk at a time, each followed by the bfloat16 kernel. Other types go straight through.
 */
#pragma once

#include "ops/indexer/gpu_expand.cuh"
#include "ops/indexer/gpu_plan.cuh"

enum { EXPAND_THREADS = 256, ROW_THREADS = FV_INDEX_DIM / 8, CHUNK_ROUNDS = 2, MOST_EXPANDED_KEYS = 1 << 19 };

struct expansion {
    fv_tensor from, scales;
    uint4 *to;
    int64_t first_row, threads;
};

FV_KERNEL(EXPAND_THREADS, 1) expand_rows(FV_PARAMS(expansion) p) {
    unsigned thread = blockIdx.x * EXPAND_THREADS + threadIdx.x;
    if (thread >= p.threads) return;
    unsigned heads = p.from.ndim == 3 ? (unsigned)p.from.shape[1] : 1, channel = thread % ROW_THREADS * 8;
    int64_t row = p.first_row + thread / ROW_THREADS / heads, head = thread / ROW_THREADS % heads;
    p.to[thread] = expand_eight(*(const uint2 *)(fv_index_row(&p.from, row, head) + channel),
                                fv_index_scale(&p.scales, row, head, (int)channel));
}

static fv_status expand(const fv_tensor &to, const fv_tensor &from, const fv_tensor &scales,
                        int64_t first_row, const fv_call *call) {
    expansion p = {from, scales, (uint4 *)to.data, first_row, fv_element_count(&to) / 8};
    return fv_launch(expand_rows, fv_ceil_div(p.threads, EXPAND_THREADS), EXPAND_THREADS, 0, call, p);
}

static fv_tensor take_expanded(fv_arena *arena, fv_tensor like, int64_t rows) {
    like.shape[0] = rows;
    return fv_contiguous(fv_arena_take(arena, 2 * fv_element_count(&like)), FV_BFLOAT16, like.device,
                         like.ndim, like.shape);
}

static void keep_rows(fv_tensor *t, int64_t first, int64_t rows) {
    if (!fv_present(t)) return;
    t->data = (void *)((uintptr_t)t->data + first * t->stride[0] * fv_dtype_bytes(t->dtype));
    t->shape[0] = rows;
}

/* The arguments of either operator. They start alike. */
union index_args {
    fv_indexer_topk_args topk;
    fv_indexer_scores_args scores;
};

struct chunk_plan {
    fv_tensor q, k; /* expanded: a whole chunk of queries, and all keys */
    int64_t rows;
};

static chunk_plan plan_chunks(const fv_indexer_inputs *in, const fv_device *device, fv_arena *arena) {
    int64_t rows = fv_min((int64_t)CHUNK_ROUNDS * device->processors * shape_for(in).queries, in->q.shape[0]);
    return {take_expanded(arena, in->q, rows), take_expanded(arena, in->k, in->k.shape[0]), fv_max(rows, 1)};
}

/* The bfloat16 call for the chunk that starts at row `first`. */
template <bool SELECT>
static index_args chunk_call(const void *args, const chunk_plan &plan, int64_t first) {
    index_args a = {};
    memcpy(&a, args, SELECT ? sizeof a.topk : sizeof a.scores);
    fv_indexer_inputs &in = a.topk.in;
    int64_t rows = fv_min(plan.rows, in.q.shape[0] - first);
    in.q = plan.q, in.k = plan.k, in.q_block_scale = in.k_block_scale = {};
    in.q.shape[0] = rows;
    fv_tensor *by_row[] = {
        &in.weights,         &in.starts,        &in.ends, SELECT ? &a.topk.out.indices : &a.scores.scores,
        &a.topk.out.lengths, &a.topk.out.scores};
    for (int i = 0; i < (SELECT ? 6 : 4); i++) keep_rows(by_row[i], first, rows);
    return a;
}

template <bool SELECT>
static size_t any_workspace(const void *args, const fv_device *device) {
    const fv_indexer_inputs *in = &((const index_args *)args)->topk.in;
    fv_arena arena = {NULL, 0};
    auto workspace = [&](const void *a) {
        return SELECT ? topk_workspace(a, device, MOST_BYTES - (int64_t)arena.used)
                      : scores_workspace(a, device);
    };
    if (!fv_is_mxfp8(in)) return workspace(args);
    chunk_plan plan = plan_chunks(in, device, &arena);
    index_args whole = chunk_call<SELECT>(args, plan, 0);
    index_args rest = chunk_call<SELECT>(args, plan, in->q.shape[0] / plan.rows * plan.rows);
    return arena.used + (size_t)fv_max((int64_t)workspace(&whole), (int64_t)workspace(&rest));
}

/* The keys alone decide, so that any chunk of the queries gets the same back end, and the same bits. */
static const char *any_refusal(const void *args, const fv_device *) {
    const fv_indexer_inputs *in = &((const index_args *)args)->topk.in;
    bool too_large = fv_is_mxfp8(in) && in->k.shape[0] > MOST_EXPANDED_KEYS;
    return too_large ? "has no room to expand over 524,288 MXFP8 keys" : NULL;
}

template <bool SELECT>
static fv_status run_any(const void *args, const fv_call *call) {
    const fv_indexer_inputs *in = &((const index_args *)args)->topk.in;
    fv_arena arena = {call->work, 0};
    auto run = [&](const void *a, const fv_call *c) {
        return SELECT ? run_topk(a, c, MOST_BYTES - (int64_t)arena.used) : run_scores(a, c);
    };
    if (!fv_is_mxfp8(in)) return run(args, call);
    chunk_plan plan = plan_chunks(in, &call->device, &arena);
    fv_call rest = {call->device, call->stream, (char *)fv_arena_take(&arena, 0)};
    FV_TRY(expand(plan.k, in->k, in->k_block_scale, 0, call));
    for (int64_t first = 0; first < in->q.shape[0]; first += plan.rows) {
        index_args chunk = chunk_call<SELECT>(args, plan, first);
        FV_TRY(expand(chunk.topk.in.q, in->q, in->q_block_scale, first, call));
        FV_TRY(run(&chunk, &rest));
    }
    return FV_OK;
}
