/* The indexer's activation. */
#pragma once

#include "gpu/ptx/launch.cuh"

/* Unlike fmaxf(x, 0), this keeps a NaN. */
FV_DEVICE float fv_relu(float x) {
    float y;
    asm("max.NaN.f32 %0, %1, 0f00000000;" : "=f"(y) : "f"(x));
    return y;
}
