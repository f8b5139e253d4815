/* The emulation of src/gpu/ptx/append.cuh. */
#pragma once

#include "gpu/ptx/launch.cuh"

FV_DEVICE uint32_t fv_add_lane_below(uint32_t value, unsigned distance) {
    uint32_t below = __shfl_up_sync(~0u, value, distance);
    return threadIdx.x % 32 >= distance ? value + below : value;
}

FV_DEVICE uint32_t fv_set_if_reaches(uint32_t mask, uint32_t bits, float x, float y) {
    return x >= y ? mask | bits : mask;
}
