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

KERNEL void narrow(void *to, int32_t dtype, const float *from, float factor, int64_t count) {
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
