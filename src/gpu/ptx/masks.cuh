/* Masks for pairs of 16-bit numbers. */
#pragma once

#include "gpu/ptx/launch.cuh"

/* The top bits of the two bytes in a half of a word, each repeated 16 times. */
FV_DEVICE uint32_t fv_spread_top_bits(uint32_t word, int half) {
    uint32_t halves;
    asm("prmt.b32 %0, %1, 0, %2;" : "=r"(halves) : "r"(word), "r"(0x9988 + 0x2222 * half));
    return halves;
}
