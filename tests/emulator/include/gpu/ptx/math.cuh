/* The emulation of src/gpu/ptx/math.cuh. */
#pragma once

#include "gpu/ptx/launch.cuh"

FV_DEVICE float fv_exp2(float x) { return x < -126.0f ? 0.0f : exp2f(x); }

FV_DEVICE float fv_reciprocal(float x) { return fabsf(x) > 0x1p126f ? 0.0f * copysignf(1.0f, x) : 1.0f / x; }

FV_DEVICE uint32_t fv_extend_bytes(uint32_t word, int first) {
    return (uint16_t)(int8_t)(word >> 8 * first) | (uint32_t)(int8_t)(word >> (8 * first + 16)) << 16;
}
