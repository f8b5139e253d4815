/* The mma.sync backward's workspace, and its order of launches. */
#include "ops/attention_backward/sm80.cuh"

#include "ops/attention_backward/gpu_mass.cuh"
#include "rules/slots.h"

/* The first chunk, which is as large as any. */
static fv_sm80_chunk lay_out(const fv_attention_backward_args *a, const fv_device *device, fv_arena *arena) {
    fv_sm80_chunk chunk = {*a};
    int64_t heads = a->in.q.shape[1];
    chunk.bands = (int32_t)fv_ceil_div(heads, FV_RECORD_HEADS);
    chunk.tiles = (int32_t)fv_ceil_div(fv_most_slots(&a->in), FV_RECORD_SLOTS);
    int64_t record_bytes = (int64_t)sizeof(fv_record) * chunk.tiles * chunk.bands;
    int64_t term_bytes = heads * (int64_t)sizeof(float);
    chunk.sums = fv_take_gradient_sums(arena, a, 1);
    /* What the sums take beyond two copies counts against the limit, as does rounding to the alignment. */
    size_t copies = 2 * sizeof(float) * (size_t)chunk.sums.keys.elements;
    size_t taken = (arena->used > copies ? arena->used - copies : 0) + 3 * (size_t)FV_WORK_ALIGNMENT;
    size_t fit = a->scratch_limit > taken ? (a->scratch_limit - taken) / (record_bytes + term_bytes) : 0;
    int64_t tokens = a->in.q.shape[0], most = fv_min(fv_max((int64_t)fit, 1), tokens);
    /* Chunks of about one size, in whole waves of blocks where that fits. */
    int64_t even = tokens ? fv_ceil_div(tokens, fv_ceil_div(tokens, most)) : 0;
    chunk.tokens = (int32_t)fv_min(fv_round_up(even, device->processors), most);
    chunk.records = (fv_record *)fv_arena_take(arena, chunk.tokens * record_bytes);
    chunk.residuals = (float *)fv_arena_take(arena, chunk.tokens * term_bytes);
    return chunk;
}

static size_t workspace(const void *args, const fv_device *device) {
    fv_arena arena = {};
    lay_out((const fv_attention_backward_args *)args, device, &arena);
    return arena.used;
}

static fv_status run(const void *args, const fv_call *call) {
    const auto *a = (const fv_attention_backward_args *)args;
    fv_arena arena = {call->work, 0};
    fv_sm80_chunk chunk = lay_out(a, &call->device, &arena);
    int64_t tokens = a->in.q.shape[0];
    int32_t most = chunk.tokens;
    for (int round = 0; round < chunk.sums.keys.rounds; round++) {
        FV_TRY(fv_start_gradient_round(a, &chunk.sums, round, call));
        for (chunk.first_token = 0; chunk.first_token < tokens; chunk.first_token += chunk.tokens) {
            chunk.tokens = (int32_t)fv_min(most, tokens - chunk.first_token);
            FV_TRY(fv_sm80_make_dq(&chunk, call));
            FV_TRY(fv_sm80_add_dkv(&chunk, call));
        }
    }
    FV_TRY(fv_mass_from_lse(a, call));
    return fv_finish_gradient_sums(a, &chunk.sums, FV_PLAIN_ORDER, call);
}

FV_IMPL fv_attention_backward_sm80 = {FV_BACKEND_SM80, NULL, workspace, run};
