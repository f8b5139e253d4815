/* The emulation of src/gpu/ptx/masks.cuh. */
#pragma once

#include "gpu/ptx/launch.cuh"

FV_DEVICE uint32_t fv_spread_top_bits(uint32_t word, int half) {
    return (word >> (16 * half + 7) & 1) * 0xffff | (word >> (16 * half + 15) & 1) * 0xffff0000;
}
