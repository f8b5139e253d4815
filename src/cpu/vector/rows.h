/* Conversions and other loops along rows. */
#pragma once

#include "cpu/vector/types.h"

INLINE floats load_e4m3(const void *from) {
    words bits = load_bytes(from), magnitude = bits & 0x7f;
    words value = (words)from_small_float(magnitude << 20, 7);
    return (floats)(choose(magnitude == 0x7f, (words)splat(NAN), value) | (bits & 0x80) << 24);
}

/* The vector that starts at element i. */
INLINE floats load_as(int32_t dtype, const char *from, int64_t i) {
    if (dtype == FV_BFLOAT16) return (floats)(load_halves(from + 2 * i) << 16);
    if (dtype == FV_FLOAT16) return load_float16(from + 2 * i);
    return dtype == FV_FLOAT32 ? load(from + 4 * i) : load_e4m3(from + i);
}

INLINE floats round_to_bfloat16(floats x) {
    words bits = (words)x, rounded = bits + 0x7fff + (bits >> 16 & 1);
    return (floats)(choose((ints)(bits & 0x7fffffff) > 0x7f800000, (words)splat(NAN), rounded) & 0xffff0000);
}

/* Calls an inline function with a constant type, so that its loop has no branch on it. */
#define WITH_CONSTANT_TYPE(dtype, function, ...)                                                             \
    ((dtype) == FV_BFLOAT16  ? function(FV_BFLOAT16, __VA_ARGS__)                                            \
     : (dtype) == FV_FLOAT16 ? function(FV_FLOAT16, __VA_ARGS__)                                             \
     : (dtype) == FV_FLOAT32 ? function(FV_FLOAT32, __VA_ARGS__)                                             \
                             : function(FV_FLOAT8_E4M3, __VA_ARGS__))

INLINE void widen_as(int32_t dtype, float *to, const char *from, int count, int64_t stride) {
    int64_t i = 0, bytes = fv_dtype_bytes(dtype);
    for (; stride == 1 && i + LANES <= count; i += LANES) store(to + i, load_as(dtype, from, i));
    for (; i < count; i += LANES) {
        char packed[sizeof(floats)] = {0};
        for (int lane = 0; lane < LANES && i + lane < count; lane++)
            memcpy(packed + lane * bytes, from + (i + lane) * stride * bytes, (size_t)bytes);
        store(to + i, load_as(dtype, packed, 0));
    }
}

KERNEL void widen(float *to, const void *from, int32_t dtype, int count, int64_t stride) {
    WITH_CONSTANT_TYPE(dtype, widen_as, to, from, count, stride);
}

INLINE void narrow_as(int32_t dtype, void *to, const float *from, float factor, int64_t count) {
    for (int64_t i = 0; i < count; i += LANES) {
        floats x = load(from + i) * factor;
        if (dtype == FV_FLOAT32) {
            store((float *)to + i, x);
            continue;
        }
        halves rounded = dtype == FV_FLOAT16
                             ? to_float16(x)
                             : __builtin_convertvector((words)round_to_bfloat16(x) >> 16, halves);
        memcpy((uint16_t *)to + i, &rounded, sizeof rounded);
    }
}

KERNEL void narrow(void *to, int32_t dtype, const float *from, float factor, int64_t count) {
    narrow_as(dtype, to, from, factor, count);
}

INLINE void deliver_vector(int32_t dtype, char *to, const float *sums, float scale, bool accumulate) {
    float total[LANES];
    if (accumulate) {
        narrow_as(dtype, total, sums, scale, LANES);
        store(total, load_as(dtype, (const char *)total, 0) + load_as(dtype, to, 0));
    }
    narrow_as(dtype, to, accumulate ? total : sums, accumulate ? 1.0f : scale, LANES);
}

INLINE void deliver_as(int32_t dtype, fv_destination to, fv_block sums) {
    const int64_t columns = fv_min(to.columns, sums.columns), whole = columns & -LANES;
    const int64_t bytes = fv_dtype_bytes(dtype), rest = (columns - whole) * bytes;
    for (int i = 0; i < sums.rows; i++, to.data += to.row_bytes) {
        const float *row = fv_block_row(sums, i);
        for (int64_t j = 0; j < whole; j += LANES)
            deliver_vector(dtype, to.data + j * bytes, row + j, to.scale, to.accumulate);
        if (!rest) continue;
        char last[sizeof(floats)] = {0};
        if (to.accumulate) memcpy(last, to.data + whole * bytes, (size_t)rest);
        deliver_vector(dtype, last, row + whole, to.scale, to.accumulate);
        memcpy(to.data + whole * bytes, last, (size_t)rest);
    }
}

/* `deliver` between microkernels, if there is a destination. */
INLINE void deliver_rows(fv_destination to, fv_block sums) {
    if (!to.data) return;
    if (to.dtype == FV_BFLOAT16)
        deliver_as(FV_BFLOAT16, to, sums);
    else if (to.dtype == FV_FLOAT16)
        deliver_as(FV_FLOAT16, to, sums);
    else
        deliver_as(FV_FLOAT32, to, sums);
}

KERNEL void deliver(fv_destination to, fv_block sums) { deliver_rows(to, sums); }

KERNEL void add_scaled(float *to, const float *from, float factor, int count) {
    for (int i = 0; i < count; i += LANES)
        store(to + i, multiply_add(load(from + i), splat(factor), load(to + i)));
}

KERNEL float dot(const float *a, const float *b, int count) {
    floats sums = {0};
    for (int i = 0; i < count; i += LANES) sums = multiply_add(load(a + i), load(b + i), sums);
    float sum = 0;
    for (int lane = 0; lane < LANES; lane++) sum += sums[lane];
    return sum;
}

KERNEL void scatter_add(float *to, int64_t stride, const int32_t *ids, fv_block from) {
    fv_rows targets = {to, FV_FLOAT32, from.rows, from.columns, stride, ids};
    for (int i = 0; i < from.rows; i++) {
        fv_prefetch_ahead(&targets, i);
        float *target = to + ids[i] * stride;
        const float *row = fv_block_row(from, i);
        for (int j = 0; j < from.columns; j += LANES) store(target + j, load(target + j) + load(row + j));
    }
}

KERNEL void keep_remainders(fv_block numbers) {
    for (int i = 0; i < numbers.rows; i++) {
        float *row = fv_block_row(numbers, i);
        for (int j = 0; j < numbers.columns; j += LANES)
            store(row + j, load(row + j) - round_to_bfloat16(load(row + j)));
    }
}
