/* The mma.sync backward's workspace and order of launches. */
#include "ops/attention_backward/sm80.cuh"

#include "gpu/tile/number.cuh"

enum { THREADS = 256 };

FV_KERNEL(THREADS, 1) add_sink_terms(FV_PARAMS(fv_sm80_chunk) chunk) {
    float sum = 0.0f;
    for (int64_t t = threadIdx.x; t < chunk.tokens; t += 32)
        sum += chunk.sink_terms[t * gridDim.x + blockIdx.x];
    for (int step = 1; step < 32; step *= 2) sum += __shfl_xor_sync(0xffffffff, sum, step);
    if (threadIdx.x == 0) ((float *)chunk.args.d_sink.data)[blockIdx.x] += sum;
}

FV_KERNEL(THREADS, 1) round_dkv(FV_PARAMS(fv_sm80_chunk) chunk) {
    const fv_tensor *dkv = &chunk.args.dkv;
    int64_t i = (int64_t)blockIdx.x * THREADS + threadIdx.x;
    if (i >= dkv->shape[0] * dkv->shape[1] / 2) return;
    float2 sum = ((const float2 *)chunk.dkv)[i];
    ((uint32_t *)dkv->data)[i] =
        dkv->dtype == FV_BFLOAT16 ? fv_pack<FV_BFLOAT16>(sum.x, sum.y) : fv_pack<FV_FLOAT16>(sum.x, sum.y);
}

/* The first chunk, which is as large as any. */
static fv_sm80_chunk lay_out(const fv_attention_backward_args *a, fv_arena *arena) {
    fv_sm80_chunk chunk = {*a};
    int64_t heads = a->in.q.shape[1];
    chunk.head_blocks = (int32_t)fv_ceil_div(heads, FV_RECORD_HEADS);
    chunk.tiles = (int32_t)fv_ceil_div(a->in.indices.shape[1], FV_RECORD_SLOTS);
    int64_t record_bytes = (int64_t)sizeof(fv_record) * chunk.tiles * chunk.head_blocks;
    size_t fit = a->scratch_limit / (record_bytes + heads * sizeof(float) + 1024);
    chunk.tokens = (int32_t)fv_min(fv_max((int64_t)fit, 1), a->in.q.shape[0]);
    chunk.records = (fv_record *)fv_arena_take(arena, chunk.tokens * record_bytes);
    if (fv_present(&a->d_sink))
        chunk.sink_terms = (float *)fv_arena_take(arena, chunk.tokens * heads * (int64_t)sizeof(float));
    chunk.dkv = (float *)(a->dkv.dtype == FV_FLOAT32
                              ? a->dkv.data
                              : fv_arena_take(arena, fv_element_count(&a->dkv) * (int64_t)sizeof(float)));
    return chunk;
}

static const char *refusal(const void *args, const fv_device *) {
    return ((const fv_attention_backward_args *)args)->deterministic ? "has no deterministic backward" : NULL;
}

static size_t workspace(const void *args, const fv_device *) {
    fv_arena arena = {};
    lay_out((const fv_attention_backward_args *)args, &arena);
    return arena.used;
}

static fv_status run(const void *args, const fv_call *call) {
    const auto *a = (const fv_attention_backward_args *)args;
    fv_arena arena = {call->work, 0};
    fv_sm80_chunk chunk = lay_out(a, &arena);
    int64_t tokens = a->in.q.shape[0], heads = a->in.q.shape[1], sums = fv_element_count(&a->dkv);
    FV_TRY(fv_gpu_zero(chunk.dkv, sums * sizeof(float), call));
    if (fv_present(&a->d_sink)) FV_TRY(fv_gpu_zero(a->d_sink.data, heads * sizeof(float), call));
    for (; chunk.first_token < tokens; chunk.first_token += chunk.tokens) {
        chunk.tokens = (int32_t)fv_min(chunk.tokens, tokens - chunk.first_token);
        FV_TRY(fv_sm80_make_dq(&chunk, call));
        FV_TRY(fv_sm80_add_dkv(&chunk, call));
        if (chunk.sink_terms) FV_TRY(fv_launch(add_sink_terms, heads, 32, 0, call, chunk));
    }
    return a->dkv.dtype == FV_FLOAT32
               ? FV_OK
               : fv_launch(round_dkv, fv_ceil_div(sums / 2, THREADS), THREADS, 0, call, chunk);
}

FV_IMPL fv_attention_backward_sm80 = {FV_BACKEND_SM80, refusal, workspace, run};
