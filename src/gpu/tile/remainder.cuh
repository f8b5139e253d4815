/* What rounding to 16 bits leaves out, as a second operand.
 *
 * A row's gradients add up to zero, so a mean that the keys share drops out of their product with the keys.
 * Their rounding errors do not, and would bring it back. A second product, of these, takes it out again. */
#pragma once

#include "gpu/tile/fragment.cuh"

template <int TYPE>
FV_DEVICE uint32_t fv_pack_remainders(float low, float high, uint32_t rounded) {
    float2 kept = fv_unpack<TYPE>(rounded);
    return fv_pack<TYPE>(low - kept.x, high - kept.y);
}

template <int TYPE>
FV_DEVICE fv_fragment fv_fragment_remainders(const float *d, const fv_fragment &rounded) {
    fv_fragment f;
#pragma unroll
    for (int e = 0; e < 16; e++)
        f.step[e / 4][e % 4] = fv_pack_remainders<TYPE>(d[2 * e], d[2 * e + 1], rounded.step[e / 4][e % 4]);
    return f;
}
