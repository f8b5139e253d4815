/* The derivative of relu, as a mask for a pair of 16-bit numbers. */
#pragma once

#include "gpu/tile/number.cuh"

/* Ones in each half of a word whose number is positive, as far as its leading 16 bits show. */
FV_DEVICE uint32_t fv_positive_halves(float low, float high) {
    uint32_t leading = __byte_perm(__float_as_uint(low), __float_as_uint(high), 0x7632);
    return __hgt2_mask(fv_pair<FV_BFLOAT16>(leading), fv_pair<FV_BFLOAT16>(0));
}
