/* Conversions between float and the tensors' number types. */
#pragma once

#include <string.h>

#include "gpu/ptx/launch.cuh"

/* Rounds two floats to a pair of 16-bit numbers, the first in the low half. */
template <int TYPE>
FV_DEVICE uint32_t fv_pack(float low, float high) {
    if constexpr (TYPE == FV_BFLOAT16) {
        __nv_bfloat162_raw pair = __floats2bfloat162_rn(low, high);
        uint32_t bits;
        memcpy(&bits, &pair, sizeof bits);
        return bits;
    } else {
        __half2_raw pair = __floats2half2_rn(low, high);
        uint32_t bits;
        memcpy(&bits, &pair, sizeof bits);
        return bits;
    }
}

template <int TYPE>
FV_DEVICE float2 fv_unpack(uint32_t bits) {
    if constexpr (TYPE == FV_BFLOAT16) {
        return make_float2(__uint_as_float(bits << 16), __uint_as_float(bits & 0xffff0000u));
    } else {
        __half2_raw pair;
        memcpy((void *)&pair, &bits, sizeof bits);
        return __half22float2(pair);
    }
}

/* The element of a float32 or 16-bit tensor that lies `offset` elements from its start. */
FV_DEVICE float fv_load_float(const fv_tensor *t, int64_t offset) {
    if (t->dtype == FV_FLOAT32) return ((const float *)t->data)[offset];
    uint32_t bits = ((const uint16_t *)t->data)[offset];
    return t->dtype == FV_BFLOAT16 ? fv_unpack<FV_BFLOAT16>(bits).x : fv_unpack<FV_FLOAT16>(bits).x;
}

/* Entry `i` of an optional vector. */
FV_DEVICE float fv_load_float_or(const fv_tensor *t, int64_t i, float absent) {
    return fv_present(t) ? fv_load_float(t, i * t->stride[0]) : absent;
}
