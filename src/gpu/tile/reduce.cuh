/* Sums and maxima over neighbouring lanes. Every lane gets its group's result. */
#pragma once

#include "gpu/ptx/launch.cuh"

template <int LANES, typename T>
FV_DEVICE T fv_lane_sum(T x) {
#pragma unroll
    for (int step = 1; step < LANES; step *= 2) x += __shfl_xor_sync(~0u, x, step);
    return x;
}

template <int LANES>
FV_DEVICE float fv_lane_max(float x) {
#pragma unroll
    for (int step = 1; step < LANES; step *= 2) x = fmaxf(x, __shfl_xor_sync(~0u, x, step));
    return x;
}

/* Adds two pairs of sums in lanes that lie STEP apart. The lower lane gets the first sum, and the upper lane
 * the second. */
template <int STEP = 1>
FV_DEVICE float fv_sum_lane_pair(float2 sums, bool upper = threadIdx.x & STEP) {
    return (upper ? sums.y : sums.x) + __shfl_xor_sync(~0u, upper ? sums.x : sums.y, STEP);
}

/* The same for four sums and four lanes. */
template <int STEP>
FV_DEVICE float fv_spread_sums(const float (&x)[4]) {
    float even = fv_sum_lane_pair<2 * STEP>(make_float2(x[0], x[2]));
    return fv_sum_lane_pair<STEP>(make_float2(even, fv_sum_lane_pair<2 * STEP>(make_float2(x[1], x[3]))));
}

/* The four lanes of a quad share their rows of an accumulator. */
FV_DEVICE float fv_quad_sum(float x) { return fv_lane_sum<4>(x); }

FV_DEVICE float fv_quad_max(float x) { return fv_lane_max<4>(x); }
