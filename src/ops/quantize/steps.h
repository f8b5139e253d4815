/* The operators as sequences of steps. A back end defines the steps, and takes its fv_impls from here.
 */
#pragma once

#include "ops/quantize/job.h"

static fv_status zero(void *data, size_t bytes, const fv_call *call);
/* Fills job->ends, and `padded_ends` unless it is NULL. */
static fv_status find_ends(const fv_tile_job *job, int32_t *padded_ends, const fv_call *call);
static fv_status set_global_scales(const fv_global_job *job, const fv_call *call);
/* From x to the job's amax, or else to its transformed tensor, or else to its quantised one. An optional
 * second job does the same with x's axes swapped. */
static fv_status encode_tiles(const fv_tile_job *job, const fv_tile_job *swapped, const fv_call *call);
static fv_status decode_tiles(const fv_tile_job *job, const fv_call *call);

static size_t bytes_of(const fv_tensor *t) {
    return (size_t)(fv_element_count(t) * fv_dtype_bytes(t->dtype));
}

static size_t ends_bytes(const fv_unquantized *plain) {
    fv_arena arena = {NULL, 0};
    fv_start_tile_job(plain, NULL, &arena);
    return arena.used;
}

static size_t amax_workspace(const void *args, const fv_device *device) {
    (void)device;
    return ends_bytes(&((const fv_amax_args *)args)->in);
}

static fv_status run_amax(const void *arguments, const fv_call *call) {
    const fv_amax_args *args = (const fv_amax_args *)arguments;
    fv_arena arena = {call->work, 0};
    fv_tile_job job = fv_start_tile_job(&args->in, NULL, &arena);
    if (job.experts) FV_TRY(find_ends(&job, NULL, call));
    job.amax = args->amax;
    FV_TRY(zero(job.amax.data, bytes_of(&job.amax), call));
    return encode_tiles(&job, NULL, call);
}

/* With a global scale, the encode scales that go with it lie in the workspace. */
static fv_tile_job start_encoding(const fv_unquantized *plain, const fv_quantized *coded,
                                  const fv_tensor *encode_scale, fv_arena *arena) {
    fv_tile_job job = fv_start_tile_job(plain, coded, arena);
    job.encode_scale = *encode_scale;
    if (!fv_present(&coded->global_scale)) return job;
    job.encode_scale = coded->global_scale;
    job.encode_scale.data = fv_arena_take(arena, (int64_t)bytes_of(&coded->global_scale));
    return job;
}

/* For one job or two, and the caller's encode scale. */
static fv_status encode(fv_tile_job *jobs, int count, const fv_tensor *given, const fv_tensor *padded_ends,
                        const fv_call *call) {
    if (jobs->experts)
        FV_TRY(find_ends(jobs, fv_present(padded_ends) ? (int32_t *)padded_ends->data : NULL, call));
    fv_tile_job measures[2];
    fv_global_job scales = {*given, {NULL, NULL}, {NULL, NULL}, {0, 0}};
    int scaled = 0;
    for (const fv_tile_job *job = jobs; job < jobs + count; job++) {
        if (!fv_present(&job->coded.global_scale)) continue;
        measures[scaled] = *job, measures[scaled].amax = job->encode_scale;
        scales.encode[scaled] = (float *)job->encode_scale.data;
        scales.global[scaled] = (float *)job->coded.global_scale.data;
        scales.counts[scaled++] = fv_element_count(&job->encode_scale);
    }
    if (scaled && !fv_present(given)) {
        /* They follow each other in the workspace. */
        const int64_t floats = scales.encode[scaled - 1] - scales.encode[0] + scales.counts[scaled - 1];
        FV_TRY(zero(scales.encode[0], (size_t)floats * sizeof(float), call));
        FV_TRY(encode_tiles(measures, scaled == 2 ? measures + 1 : NULL, call));
    }
    FV_TRY(set_global_scales(&scales, call));
    return encode_tiles(jobs, count == 2 ? jobs + 1 : NULL, call);
}

static size_t quantize_workspace(const void *arguments, const fv_device *device) {
    (void)device;
    const fv_quantize_args *args = (const fv_quantize_args *)arguments;
    fv_arena arena = {NULL, 0};
    start_encoding(&args->in, &args->out, &args->encode_scale, &arena);
    return arena.used;
}

static fv_status run_quantize(const void *arguments, const fv_call *call) {
    const fv_quantize_args *args = (const fv_quantize_args *)arguments;
    fv_arena arena = {call->work, 0};
    fv_tile_job job = start_encoding(&args->in, &args->out, &args->encode_scale, &arena);
    return encode(&job, 1, &args->encode_scale, &args->padded_ends, call);
}

static size_t start_twice(const fv_quantize_twice_args *args, fv_tile_job *jobs, char *work) {
    fv_arena arena = {work, 0};
    fv_unquantized swapped;
    memset(&swapped, 0, sizeof swapped);
    swapped.x = fv_swap_axes(args->in.x);
    jobs[0] = start_encoding(&args->in, &args->out, &args->encode_scale, &arena);
    jobs[1] = start_encoding(&swapped, &args->swapped, &args->encode_scale, &arena);
    return arena.used;
}

static size_t twice_workspace(const void *args, const fv_device *device) {
    (void)device;
    fv_tile_job jobs[2];
    return start_twice((const fv_quantize_twice_args *)args, jobs, NULL);
}

static fv_status run_twice(const void *arguments, const fv_call *call) {
    const fv_quantize_twice_args *args = (const fv_quantize_twice_args *)arguments;
    fv_tile_job jobs[2];
    start_twice(args, jobs, call->work);
    return encode(jobs, 2, &args->encode_scale, &args->padded_ends, call);
}

static size_t dequantize_workspace(const void *args, const fv_device *device) {
    (void)device;
    return ends_bytes(&((const fv_dequantize_args *)args)->out);
}

static fv_status run_dequantize(const void *arguments, const fv_call *call) {
    const fv_dequantize_args *args = (const fv_dequantize_args *)arguments;
    fv_arena arena = {call->work, 0};
    const fv_tile_job job = fv_start_tile_job(&args->out, &args->in, &arena);
    if (job.experts) FV_TRY(find_ends(&job, NULL, call));
    /* No tile covers the tokens that belong to no expert. */
    if (fv_present(&args->out.ends)) FV_TRY(zero(args->out.x.data, bytes_of(&args->out.x), call));
    return decode_tiles(&job, call);
}

static fv_status run_hadamard_transform(const void *arguments, const fv_call *call) {
    const fv_hadamard_transform_args *args = (const fv_hadamard_transform_args *)arguments;
    fv_unquantized in;
    memset(&in, 0, sizeof in);
    in.x = args->x;
    in.hadamard = 1;
    in.hadamard_signs = args->signs;
    fv_arena arena = {NULL, 0};
    fv_tile_job job = fv_start_tile_job(&in, NULL, &arena);
    job.transformed = args->out;
    return encode_tiles(&job, NULL, call);
}

#define FV_QUANTIZE_IMPLS(device, backends, refusal)                                                         \
    FV_IMPL fv_amax_##device = {backends, refusal, amax_workspace, run_amax};                                \
    FV_IMPL fv_quantize_##device = {backends, refusal, quantize_workspace, run_quantize};                    \
    FV_IMPL fv_quantize_twice_##device = {backends, refusal, twice_workspace, run_twice};                    \
    FV_IMPL fv_dequantize_##device = {backends, refusal, dequantize_workspace, run_dequantize};              \
    FV_IMPL fv_hadamard_transform_##device = {backends, refusal, NULL, run_hadamard_transform}
