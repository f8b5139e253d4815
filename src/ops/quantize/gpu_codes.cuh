/* fv_encode and fv_decode for a word of codes at a time, in fewer instructions. Only a NaN's code differs. */
#pragma once

#include <cuda_fp8.h>

#include "gpu/tile/number.cuh"
#include "rules/blocks.h"

template <int TYPE>
constexpr int CODES_IN_WORD = TYPE == FV_FLOAT4_E2M1X2 ? 8 : 4;

template <int TYPE>
constexpr __nv_fp8_interpretation_t FP8_KIND = TYPE == FV_FLOAT8_E4M3 ? __NV_E4M3 : __NV_E5M2;

/* As a function of the magnitude m, an E2M1 code is min(2 m, m + 2, m / 2 + 4), rounded, while m is below 7.
 * Adding 2^23 rounds each of those once, and leaves it in the low bits. */
FV_DEVICE uint32_t encode_nibbles(const float *values) {
    constexpr float WHOLE = 0x1p23f;
    uint32_t magnitudes = 0, signs = 0;
#pragma unroll
    for (int i = 7; i >= 0; i--) {
        const float x = values[i], m = fabsf(x);
        const uint32_t low = min(fv_bits_of(fmaf(m, 2.0f, WHOLE)), fv_bits_of(m + (WHOLE + 2)));
        const uint32_t code = min(low, fv_bits_of(fmaf(m, 0.5f, WHOLE + 4)));
        magnitudes = 16 * magnitudes + code;
        signs = __funnelshift_l(fv_bits_of(x), signs, 4);
    }
    return (magnitudes - 0x11u * fv_bits_of(WHOLE)) | (signs & 0x88888888u);
}

template <int TYPE>
FV_DEVICE uint32_t encode_pair(float low, float high) {
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ < 890 /* which lacks the instruction */
    return fv_encode(TYPE, low) | fv_encode(TYPE, high) << 8;
#else
    return __nv_cvt_float2_to_fp8x2(make_float2(low, high), __NV_SATFINITE, FP8_KIND<TYPE>);
#endif
}

/* fv_scale_block for E4M3. A code's bits, in their places in a float32, are its value times 2^-120. */
FV_DEVICE fv_block_scale scale_nvfp4_block(fv_encoding encoding, float amax) {
    const uint32_t code = encode_pair<FV_FLOAT8_E4M3>(fminf(fabsf(amax * encoding.to_scale), 448.0f), 0.0f);
    return fv_use_scale(FV_FLOAT8_E4M3, encoding, amax, code, __fmul_rn(fv_float_of(code << 20), 0x1p120f));
}

/* `amax` is at least each value's magnitude, or NaN. Few blocks have an E2M1 code that saturates. */
template <int TYPE, int COUNT>
FV_DEVICE void encode_words(uint32_t *words, float (&values)[COUNT], float amax, float multiplier) {
#pragma unroll
    for (float &x : values) x = __fmul_rn(x, multiplier);
    if (TYPE == FV_FLOAT4_E2M1X2 && __builtin_expect(!(fabsf(amax * multiplier) < 7.0f), 0)) {
#pragma unroll
        for (float &x : values) x = copysignf(fminf(fabsf(x), 6.0f), x);
    }
#pragma unroll
    for (int i = 0; i < COUNT / CODES_IN_WORD<TYPE>; i++) {
        const float *x = values + i * CODES_IN_WORD<TYPE>;
        if constexpr (TYPE == FV_FLOAT4_E2M1X2)
            words[i] = encode_nibbles(x);
        else
            words[i] = encode_pair<TYPE>(x[0], x[1]) | encode_pair<TYPE>(x[2], x[3]) << 16;
    }
}

template <int TYPE>
FV_DEVICE void decode_word(float *values, uint32_t word) {
    if constexpr (TYPE == FV_FLOAT4_E2M1X2) {
        /* A code's sign and magnitude, in their places in a float32, are its value times 2^-126. */
#pragma unroll
        for (int i = 0; i < 8; i++)
            values[i] =
                fv_float_of((uint32_t)((int32_t)(word << (28 - 4 * i)) >> 6) & 0x81c00000u) * 0x1p126f;
    } else {
#pragma unroll
        for (int i = 0; i < 4; i += 2) {
            const float2 pair = __half22float2(
                __nv_cvt_fp8x2_to_halfraw2((__nv_fp8x2_storage_t)(word >> 8 * i), FP8_KIND<TYPE>));
            values[i] = pair.x, values[i + 1] = pair.y;
        }
    }
}
