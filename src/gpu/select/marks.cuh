/* Ranks by bitmap: a marked bit's place is the number of marks before it. */
#pragma once

#include "gpu/select/team.cuh"

/* Of one word. `bit` counts modulo 32. */
FV_DEVICE int fv_marks_below(uint32_t marks, uint32_t bit) { return __popc(marks & ((1u << bit % 32) - 1)); }

/* A whole block numbers a bitmap's marks from `count` on, and gets the new count. Each thread takes
 * `own_words` neighbouring words: it reads marks_of(n), and calls set_before(n, the number of the word's
 * first mark). `totals` is in shared memory. Readers need a barrier after it. */
template <int WARPS, typename Marks, typename SetBefore>
FV_DEVICE int fv_number_marks(int32_t (&totals)[WARPS], int own_words, int count, Marks marks_of,
                              SetBefore set_before) {
    int first = (int)threadIdx.x * own_words, own_warp = (int)(threadIdx.x / 32 % WARPS), own = 0;
#pragma unroll 4
    for (int i = 0; i < own_words; i++) own += __popc(marks_of(first + i));
    fv_sums lanes = fv_warp_sums((uint32_t)own);
    if (threadIdx.x % 32 == 0) totals[own_warp] = (int32_t)lanes.total;
    __syncthreads();
    uint32_t before = (uint32_t)count + lanes.before;
#pragma unroll
    for (int warp = 0; warp < WARPS; warp++) {
        count += totals[warp];
        if (warp < own_warp) before += totals[warp];
    }
#pragma unroll 4
    for (int i = 0; i < own_words; i++) set_before(first + i, before), before += __popc(marks_of(first + i));
    return count;
}
