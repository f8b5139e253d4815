/* Arithmetic that CUDA C has no exact spelling for. */
#pragma once

#include "gpu/ptx/launch.cuh"

/* 2^x within 2 ulp, in one instruction. Results below 2^-126 become 0. */
FV_DEVICE float fv_exp2(float x) {
    float y;
    asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(y) : "f"(x));
    return y;
}

/* 1 / x within 1 ulp, likewise. */
FV_DEVICE float fv_reciprocal(float x) {
    float y;
    asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(y) : "f"(x));
    return y;
}

/* Bytes `first` and `first + 2` of a word, each extended with its sign to 16 bits. */
FV_DEVICE uint32_t fv_extend_bytes(uint32_t word, int first) {
    uint32_t halves;
    asm("prmt.b32 %0, %1, 0, %2;" : "=r"(halves) : "r"(word), "r"(0xa280 + 0x1111 * first));
    return halves;
}
