/* The mass: each slot's p, summed over the heads. The score warps make it while they wait for the next tile.
 *
 * It starts as zeros. Where a token has two blocks, both add to it, and the order of two addends does not
 * show. Otherwise it is stored, since an add that misses L2 holds up all that follow it. */
#pragma once

#include "ops/attention_backward/sm90_places.cuh"

/* Also releases the tile's second part, which holds p. */
FV_DEVICE void add_mass(const backward_params *p, backward_shared *sh, int32_t index, int32_t first_place) {
    fv_barrier_sync(AMONG_SCORES, FV_WARPGROUP);
    fv_fragment weights = fv_load_fragment<true>(fv_shared_address(sh->ds) + P_OFFSET +
                                                 fv_fragment_offset<true>(fv_warp_in_group()));
    release_for_bulk_copy(&sh->part[1]);
    float sums[2] = {};
#pragma unroll
    for (int e = 0; e < 16; e++) {
        float2 pair = fv_unpack<FV_BFLOAT16>(weights.step[e / 4][e % 4]);
        sums[e % 2] += pair.x + pair.y;
    }
    bool odd = fv_lane() % 2;
    float sum = fv_sum_lane_pair(make_float2(sums[0], sums[1]), odd);
    sum += __shfl_xor_sync(~0u, sum, 2);
    /* Dead slots have none. */
    if (first_place != NO_MASS && fv_lane() % 4 < 2 && sum > 0) {
        int32_t place = first_place + fv_fragment_row(odd);
        int32_t slot = place >= LISTED_PLACE ? slots_of_list(p, index)[place - LISTED_PLACE] : place;
        float *to = p->mass + band_start(p, index, 0).token * p->a.mass.shape[1] + slot;
        if (1 << p->band_shift > BANDS)
            atomicAdd(to, sum);
        else
            __stcs(to, sum);
    }
    __syncwarp();
}
