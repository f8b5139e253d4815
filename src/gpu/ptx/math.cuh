/* Arithmetic that CUDA C has no exact spelling for. */
#pragma once

#include "gpu/ptx/launch.cuh"

/* 2^x within 2 ulp, in one instruction. Results below 2^-126 become 0. */
FV_DEVICE float fv_exp2(float x) {
    float y;
    asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(y) : "f"(x));
    return y;
}
