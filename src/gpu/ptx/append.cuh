/* Steps of appending to a list, for which C takes half as many instructions again. */
#pragma once

#include "gpu/ptx/launch.cuh"

/* Adds the value of the lane `distance` below, where there is one. The whole warp calls it. */
FV_DEVICE uint32_t fv_add_lane_below(uint32_t value, unsigned distance) {
    asm volatile("{\n.reg .pred exists;\n.reg .b32 below;\n"
                 "shfl.sync.up.b32 below|exists, %0, %1, 0, 0xffffffff;\n@exists add.u32 %0, %0, below;\n}"
                 : "+r"(value)
                 : "r"(distance));
    return value;
}

/* Sets `bits` in the mask if x >= y. */
FV_DEVICE uint32_t fv_set_if_reaches(uint32_t mask, uint32_t bits, float x, float y) {
    asm("{\n.reg .pred reaches;\nsetp.ge.f32 reaches, %2, %3;\n@reaches or.b32 %0, %0, %1;\n}"
        : "+r"(mask)
        : "r"(bits), "f"(x), "f"(y));
    return mask;
}
