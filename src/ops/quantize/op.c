#include <inttypes.h>

#include "core/dispatch.h"
#include "ops/quantize/job.h"

#define FP4 FV_TYPE(FV_FLOAT4_E2M1X2)
#define CODES (FP4 | FV_TYPE(FV_FLOAT8_E4M3) | FV_TYPE(FV_FLOAT8_E5M2))

/* As fv_check_tensor, but an output may be of either major. */
static void check_matrices(fv_check *check, const char *name, fv_tensor *t, const char *shape, unsigned types,
                           unsigned flags) {
    fv_check_tensor(check, name, t, shape, types, FV_INPUT);
    if (check->status != FV_OK || !(flags & FV_OUTPUT)) return;
    const fv_tensor other = fv_swap_axes(*t);
    if (!fv_is_contiguous(t) && fv_is_contiguous(&other) && t->dtype != FV_FLOAT4_E2M1X2)
        *t = fv_swap_axes(fv_contiguous(t->data, (fv_dtype)t->dtype, t->device, 3, other.shape));
    else
        fv_check_tensor(check, name, t, shape, types, FV_OUTPUT);
}

static void check_signs(fv_check *check, const char *name, int32_t signs) {
    fv_check_that(check, signs >= 0 && signs <= 0xffff, "%s must have 16 bits, got %d", name, signs);
}

static void check_tile_count(fv_check *check, const fv_unquantized *plain, const fv_quantized *coded) {
    if (check->status != FV_OK) return;
    fv_arena arena = {NULL, 0};
    const fv_tile_job job = fv_start_tile_job(plain, coded, &arena);
    fv_check_that(check, (double)plain->x.shape[0] * (double)(job.row_tiles * job.k_tiles) <= INT32_MAX,
                  "x must have fewer than 2^31 tiles of 128 by 64 values");
}

static void check_unquantized(fv_check *check, fv_unquantized *p, unsigned flags) {
    check_matrices(check, "x", &p->x, "B, R, K", FV_FLOATS, flags);
    fv_check_tensor(check, "ends", &p->ends, "E", FV_INTEGERS, FV_OPTIONAL);
    if (fv_present(&p->ends)) fv_check_axis(check, "E", 0, FV_MAX_EXPERTS, 1);
    check_signs(check, "hadamard_signs", p->hadamard_signs);
    fv_check_that(check, p->hadamard || !p->hadamard_signs, "hadamard_signs needs hadamard");
}

/* A float32 tensor [B,R,E], any of whose extents may be 1. */
static void check_shared(fv_check *check, const char *name, fv_tensor *t, const fv_unquantized *p,
                         unsigned flags) {
    fv_check_tensor(check, name, t, "B or 1, R or 1, E or 1", FV_TYPE(FV_FLOAT32), flags);
    if (check->status != FV_OK || !fv_present(t)) return;
    const int64_t whole[] = {p->x.shape[0], p->x.shape[1], fv_present(&p->ends) ? p->ends.shape[0] : 1};
    for (int axis = 0; axis < 3; axis++)
        fv_check_that(check, t->shape[axis] == 1 || t->shape[axis] == whole[axis],
                      "axis %d of %s must have extent 1 or %" PRId64 " as in %s, got %" PRId64, axis, name,
                      whole[axis], axis < 2 ? "x" : "ends", t->shape[axis]);
}

static void check_length(fv_check *check, const fv_unquantized *p, int64_t length, int block) {
    const int64_t step = fv_present(&p->ends) ? FV_SCALE_TILE_COLUMNS * block
                         : p->hadamard        ? FV_HADAMARD_LENGTH
                                              : 1;
    const int64_t least = fv_present(&p->ends) ? 0 : p->x.shape[2];
    fv_check_that(check, length >= least && length <= FV_MAX_EXTENT,
                  "data must have from %" PRId64 " to %d values in a row, got %" PRId64, least, FV_MAX_EXTENT,
                  length);
    fv_check_that(check, length % step == 0,
                  "with %s, data must have a multiple of %" PRId64 " values in a row, got %" PRId64,
                  fv_present(&p->ends) ? "ends" : "hadamard", step, length);
}

static void check_quantized(fv_check *check, fv_quantized *q, const fv_unquantized *p, unsigned flags) {
    check_matrices(check, "data", &q->data, "B, R, Kq", CODES, flags);
    const unsigned types =
        FV_TYPE(FV_FLOAT8_E8M0) | (fv_type_of(&q->data) & FP4 ? FV_TYPE(FV_FLOAT8_E4M3) : 0);
    fv_check_tensor(check, "scales", &q->scales, q->plain_scales ? "B, R, C" : "B, Rp, Cp", types, FV_OUTPUT);
    fv_check_block_length(check, &q->data, &q->scales, &q->block_length);
    check_shared(check, "global_scale", &q->global_scale, p, flags | FV_OPTIONAL);
    if (check->status != FV_OK) return;

    const int block = q->block_length;
    const int64_t length = q->data.shape[2] * fv_values_per_element(q->data.dtype),
                  blocks = fv_ceil_div(length, block);
    check_length(check, p, length, block);
    const int64_t rows = q->plain_scales ? p->x.shape[1] : fv_padded_scale_rows(p->x.shape[1]);
    const int64_t columns = q->plain_scales ? blocks : fv_padded_scale_columns(blocks);
    fv_check_that(check, q->scales.shape[1] == rows && q->scales.shape[2] == columns,
                  "scales must have %" PRId64 " rows and %" PRId64 " columns, got %" PRId64 " and %" PRId64,
                  rows, columns, q->scales.shape[1], q->scales.shape[2]);
    fv_check_that(check, !q->ragged || fv_is_contiguous(&q->data), "ragged data must be contiguous");
    if (q->ragged)
        q->data = fv_contiguous(q->data.data, (fv_dtype)q->data.dtype, q->data.device, 3, q->data.shape);
    check_tile_count(check, p, q);
}

FV_DECLARE_IMPL(fv_amax_gpu);
FV_DECLARE_IMPL(fv_amax_cpu);

static void check_amax(fv_check *check, void *args) {
    fv_amax_args *a = args;
    check_unquantized(check, &a->in, FV_INPUT);
    check_shared(check, "amax", &a->amax, &a->in, FV_OUTPUT);
    check_tile_count(check, &a->in, NULL);
}

static const fv_op amax = {"amax", sizeof(fv_amax_args), check_amax, {&fv_amax_gpu, &fv_amax_cpu}};

fv_status fv_amax_plan(const fv_amax_args *args, fv_plan *plan) { return fv_plan_op(&amax, args, plan); }

fv_status fv_amax(const fv_amax_args *args, void *work, size_t bytes, void *stream) {
    return fv_run_op(&amax, args, work, bytes, stream);
}

FV_DECLARE_IMPL(fv_quantize_by_row_gpu);
FV_DECLARE_IMPL(fv_quantize_gpu);
FV_DECLARE_IMPL(fv_quantize_cpu);

static void check_encoding(fv_check *check, fv_unquantized *in, fv_tensor *encode_scale, fv_quantized *out,
                           fv_tensor *padded_ends) {
    check_unquantized(check, in, FV_INPUT);
    check_quantized(check, out, in, FV_OUTPUT);
    check_shared(check, "encode_scale", encode_scale, in, FV_OPTIONAL);
    fv_check_that(check, fv_present(&in->ends) || !fv_present(padded_ends), "padded_ends needs ends");
    fv_check_tensor(check, "padded_ends", padded_ends, "E", FV_TYPE(FV_INT32), FV_OUTPUT | FV_OPTIONAL);
}

static void check_quantize(fv_check *check, void *args) {
    fv_quantize_args *a = args;
    check_encoding(check, &a->in, &a->encode_scale, &a->out, &a->padded_ends);
}

static const fv_op quantize = {"quantize",
                               sizeof(fv_quantize_args),
                               check_quantize,
                               {&fv_quantize_by_row_gpu, &fv_quantize_gpu, &fv_quantize_cpu}};

fv_status fv_quantize_plan(const fv_quantize_args *args, fv_plan *plan) {
    return fv_plan_op(&quantize, args, plan);
}

fv_status fv_quantize(const fv_quantize_args *args, void *work, size_t bytes, void *stream) {
    return fv_run_op(&quantize, args, work, bytes, stream);
}

FV_DECLARE_IMPL(fv_quantize_twice_gpu);
FV_DECLARE_IMPL(fv_quantize_twice_cpu);

static void check_quantize_twice(fv_check *check, void *args) {
    fv_quantize_twice_args *a = args;
    const fv_tensor *g = &a->encode_scale;
    check_encoding(check, &a->in, &a->encode_scale, &a->out, &a->padded_ends);
    fv_check_that(check, !fv_present(g) || (g->shape[1] == 1 && g->shape[2] == 1),
                  "encode_scale must have one entry for each matrix at most, got %" PRId64 " by %" PRId64,
                  g->shape[1], g->shape[2]);
    if (check->status != FV_OK) return;

    fv_check own = {0};
    fv_unquantized in = {.x = fv_swap_axes(a->in.x)};
    check_unquantized(&own, &in, FV_INPUT);
    check_quantized(&own, &a->swapped, &in, FV_OUTPUT);
    check->status = fv_in_context(own.status, "swapped");
    fv_check_that(check,
                  a->swapped.data.dtype == a->out.data.dtype &&
                      a->swapped.scales.dtype == a->out.scales.dtype &&
                      a->swapped.block_length == a->out.block_length,
                  "swapped must have the types and the block length of out");
    const fv_tensor *global = &a->swapped.global_scale;
    fv_check_that(check,
                  !fv_present(g) || !fv_present(global) ||
                      (global->shape[0] == g->shape[0] && global->shape[1] == 1),
                  "swapped's global_scale must have the shape of encode_scale");
}

static const fv_op quantize_twice = {"quantize_twice",
                                     sizeof(fv_quantize_twice_args),
                                     check_quantize_twice,
                                     {&fv_quantize_twice_gpu, &fv_quantize_twice_cpu}};

fv_status fv_quantize_twice_plan(const fv_quantize_twice_args *args, fv_plan *plan) {
    return fv_plan_op(&quantize_twice, args, plan);
}

fv_status fv_quantize_twice(const fv_quantize_twice_args *args, void *work, size_t bytes, void *stream) {
    return fv_run_op(&quantize_twice, args, work, bytes, stream);
}

FV_DECLARE_IMPL(fv_dequantize_gpu);
FV_DECLARE_IMPL(fv_dequantize_cpu);

static void check_dequantize(fv_check *check, void *args) {
    fv_dequantize_args *a = args;
    check_unquantized(check, &a->out, FV_OUTPUT);
    check_quantized(check, &a->in, &a->out, FV_INPUT);
}

static const fv_op dequantize = {
    "dequantize", sizeof(fv_dequantize_args), check_dequantize, {&fv_dequantize_gpu, &fv_dequantize_cpu}};

fv_status fv_dequantize_plan(const fv_dequantize_args *args, fv_plan *plan) {
    return fv_plan_op(&dequantize, args, plan);
}

fv_status fv_dequantize(const fv_dequantize_args *args, void *work, size_t bytes, void *stream) {
    return fv_run_op(&dequantize, args, work, bytes, stream);
}

FV_DECLARE_IMPL(fv_hadamard_transform_gpu);
FV_DECLARE_IMPL(fv_hadamard_transform_cpu);

static void check_hadamard_transform(fv_check *check, void *args) {
    fv_hadamard_transform_args *a = args;
    fv_check_tensor(check, "x", &a->x, "B, R, K", FV_FLOATS, FV_INPUT);
    fv_check_axis(check, "K", 0, FV_MAX_EXTENT, FV_HADAMARD_LENGTH);
    check_signs(check, "signs", a->signs);
    check_matrices(check, "out", &a->out, "B, R, K", FV_FLOATS, FV_OUTPUT);
    check_tile_count(check, &(fv_unquantized){.x = a->x}, NULL);
}

static const fv_op hadamard_transform = {"hadamard_transform",
                                         sizeof(fv_hadamard_transform_args),
                                         check_hadamard_transform,
                                         {&fv_hadamard_transform_gpu, &fv_hadamard_transform_cpu}};

fv_status fv_hadamard_transform_plan(const fv_hadamard_transform_args *args, fv_plan *plan) {
    return fv_plan_op(&hadamard_transform, args, plan);
}

fv_status fv_hadamard_transform(const fv_hadamard_transform_args *args, void *work, size_t bytes,
                                void *stream) {
    return fv_run_op(&hadamard_transform, args, work, bytes, stream);
}
