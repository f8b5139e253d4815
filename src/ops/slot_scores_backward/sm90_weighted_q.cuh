/* The weighted q of sm90_records.cuh. It is rounded to 16 bits, after a power of two for each token. */
#pragma once

#include "gpu/ptx/sync.cuh"
#include "ops/slot_scores_backward/sm90_records.cuh"

FV_DEVICE void load_own_queries(fv_fragment (&q)[PANELS], const char (*panels)[FV_PANEL_BYTES]) {
#pragma unroll
    for (int i = 0; i < PANELS; i++)
        q[i] = fv_load_fragment<false>(fv_shared_address(panels[i]) +
                                       fv_fragment_offset<false>(fv_warp_in_group()));
}

/* Leaves it in `panels`, which may be where q was. Readers need a barrier after it. Returns what the
 * gradients of the thread's half must be multiplied by. A token where it is not finite gets zeros, which
 * cannot harm its neighbour's keys, and NaN for that. */
template <int TYPE, int TOKENS>
FV_DEVICE float weigh_queries(char (*panels)[FV_PANEL_BYTES], uint32_t (&peaks)[4],
                              const fv_fragment (&q)[PANELS], const float (&weights)[2]) {
    float weighted[PANELS][32];
    uint32_t peak = 0;
#pragma unroll
    for (int e = 0; e < PANELS * 16; e++) {
        float2 pair = fv_unpack<TYPE>(q[e / 16].step[e % 16 / 4][e % 4]);
        float *to = &weighted[e / 16][e % 16 * 2];
        to[0] = pair.x * weights[e % 2], to[1] = pair.y * weights[e % 2];
        peak = max(peak, max(magnitude(to[0]), magnitude(to[1])));
    }
    offer_peak(peaks, peak);
    __syncthreads(); /* and every warp has its q */
    peak = TOKENS == 1 ? peak_of(peaks) : max(peaks[2 * own_half()], peaks[2 * own_half() + 1]);
    bool finite = peak < magnitude(INFINITY);
    int shift = shift_for(peak, 14 - LOWER_BIT_SHIFT<FV_FLOAT16>);
#pragma unroll
    for (int i = 0; i < PANELS; i++) {
#pragma unroll
        for (int e = 0; e < 32; e++)
            weighted[i][e] =
                weighted[i][e] * power_of_two(shift) * power_of_two(e / 2 % 2 ? 0 : LOWER_BIT_SHIFT<TYPE>);
        fv_fragment rounded = fv_round_fragment<TYPE>(weighted[i]);
        fv_store_fragment<true>(fv_shared_address(panels[i]) + fv_fragment_offset<true>(fv_warp_in_group()),
                                finite ? rounded : fv_fragment{});
    }
    fv_fence_async_shared();
    return finite ? power_of_two(-shift - 1) : NAN; /* a set bit stands for 2 */
}

/* For one thread, which must wait for the copy before `panels` change. */
FV_DEVICE void send_weighted_q(const record_batch *b, int group, const char (*panels)[FV_PANEL_BYTES]) {
    constexpr size_t BYTES = (size_t)SLICES * SLICE_BYTES;
    fv_bulk_store(b->weighted_q + group * BYTES, fv_shared_address(panels), BYTES);
    fv_bulk_commit();
}
