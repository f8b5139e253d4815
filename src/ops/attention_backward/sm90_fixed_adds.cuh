/* The key warps' part in repeatable sums: they hand a tile's strips to sm90_adders.cuh. See sm90_keys.cuh.
 *
 * The adders take small numbers only. A thread that has any other for a key of a strip hands zeros over, and
 * sets its numbers aside in global memory. At the tile's end its warp adds those, a key at a time. */
#pragma once

#include "ops/attention_backward/sm90_adders.cuh"

/* Twice, in bfloat16: the scale, and the size below which a number is small before it is scaled. */
struct key_scale {
    uint32_t factor, limit;
};

FV_DEVICE key_scale read_scale(float scale) {
    int exponent = (int)(__float_as_uint(scale) >> 23), shift = fv_scale_shift(scale);
    int limit = scale == 0 ? 255 : shift ? min(max(253 + shift - exponent, 0), 255) : 0;
    return {(uint32_t)exponent * 0x800080, (uint32_t)limit * 0x800080};
}

/* Of a thread's key i. False for a NaN. */
FV_DEVICE bool all_below(const uint32_t (&pairs)[8], int i, uint32_t limit) {
    __nv_bfloat162 most = __habs2(fv_pair<FV_BFLOAT16>(pairs[i]));
#pragma unroll
    for (int n = i + 2; n < 8; n += 2) most = __hmax2_nan(most, __habs2(fv_pair<FV_BFLOAT16>(pairs[n])));
    return __hblt2(most, fv_pair<FV_BFLOAT16>(limit));
}

/* A thread's room, for its 8 pairs of each strip. `chunk` is as in key_lane. */
template <int D>
FV_DEVICE uint32_t *set_aside(const backward_params *p, uint32_t chunk) {
    constexpr int PAIRS = D / STRIP_COLUMNS * 8;
    return fv_row_here<PAIRS * sizeof(uint32_t) / FV_CHUNK_BYTES>(
        p->large_pairs, (int32_t)(blockIdx.x * FV_WARPGROUP * FV_CHUNK_BYTES + chunk));
}

/* `large` has a bit for each strip in which the thread set aside its part of its key i. */
template <int D, bool NARROW>
FV_DEVICE void add_large_numbers(const backward_params *p, const tile_order *order, uint32_t thread, int i,
                                 uint32_t large) {
    constexpr int OWN = D / 64;
    uint32_t lane = thread % 32;
    __syncwarp();
    for (uint32_t lanes = __ballot_sync(~0u, large); lanes;) {
        uint32_t quad = (__ffs((int)lanes) - 1) / 4, slot = thread / 32 * BAND_ROWS + 8 * i + quad;
        /* The lane takes every 32nd pair of the row, which one thread made. */
        uint32_t owner = 4 * quad + lane % 4, strips = __shfl_sync(~0u, large, (int)owner) >> lane / 16;
        lanes &= ~(15u << 4 * quad);
        int32_t key = order->keys[slot];
        float scale = order->scales[slot];
        if (key < 0) continue;
        fv_word *words = (fv_word *)(p->sums.keys.rows + (int64_t)key * row_columns<D, NARROW>(p)) + lane;
        const uint32_t *from = set_aside<D>(p, (thread - lane + owner) * FV_CHUNK_BYTES) + lane / 4 * 2 + i;
        float2 pairs[OWN];
#pragma unroll
        for (int n = 0; n < OWN; n++)
            pairs[n] = fv_unpack<FV_BFLOAT16>(strips >> 2 * n & 1 ? from[16 * n] : 0);
        if constexpr (NARROW) {
#pragma unroll
            for (int n = 0; n < OWN; n++)
                if (panel_has<NARROW>(p, n, 2 * (int)lane))
                    fv_add_large(&p->sums.keys, key, scale, words + panel_start<NARROW>(p, n) / 2, pairs[n].x,
                                 pairs[n].y);
        } else {
            fv_word first[OWN];
            fv_split_large(&p->sums.keys, key, scale, words, 32, pairs, first);
#pragma unroll
            for (int n = 0; n < OWN; n++) fv_add_word(words + 32 * n, first[n]);
        }
    }
    __syncwarp();
}

FV_DEVICE void hand_over(backward_shared *sh, const tile_order *order, const key_lane &lane, int strip,
                         const uint32_t (&pairs)[8]) {
    fv_barrier_sync(SLOT_FREE + strip % 2, 2 * FV_WARPGROUP);
    if (strip == 0 && lane.chunk == 0) sh->adding = (int32_t)(order - sh->order);
#pragma unroll
    for (int half = 0; half < 2; half++)
        *(uint4 *)(sh->strips + lane.chunk + chunk_offset(strip, half)) =
            make_uint4(pairs[4 * half], pairs[4 * half + 1], pairs[4 * half + 2], pairs[4 * half + 3]);
    fv_barrier_arrive(SLOT_FULL + strip % 2, 2 * FV_WARPGROUP);
}

template <int TYPE, int D, bool NARROW>
FV_DEVICE void add_fixed_tile(const backward_params *params, backward_shared *sh, tile_order *order,
                              const key_lane &lane, const key_weights &weights,
                              float (&dq)[PART_PANELS * 32]) {
    constexpr int STRIPS = D / STRIP_COLUMNS;
    uint32_t first_key = first_key_of(lane);
    const key_scale scales[2] = {read_scale(order->scales[first_key]),
                                 read_scale(order->scales[first_key + 8])};
    uint32_t large[2] = {};
    float d[16];
    /* The adders still have two strips of the last tile, and the next tile waits for this product. */
    fv_wgmma_fence();
    start_second_dq<TYPE, true>(dq);
    start_strip<TYPE>(d, 0, weights, true);
#pragma unroll
    for (int strip = 0; strip < STRIPS; strip++) {
        fv_wgmma_wait<0>();
        if (strip == 0) leave_tile(dq, sh);
        fv_wgmma_pin(d);
        uint32_t pairs[8];
#pragma unroll
        for (int n = 0; n < 8; n++) pairs[n] = fv_pack<FV_BFLOAT16>(d[2 * n], d[2 * n + 1]);
        if (strip + 1 < STRIPS) start_strip<TYPE>(d, strip + 1, weights, strip + 1 < VALUE_STRIPS);
        if (panel_has<NARROW>(params, strip / 2, 0)) {
            const bool small[2] = {all_below(pairs, 0, scales[0].limit),
                                   all_below(pairs, 1, scales[1].limit)};
            if (!(small[0] && small[1])) {
                uint32_t *to = set_aside<D>(params, lane.chunk) + 8 * strip;
#pragma unroll
                for (int n = 0; n < 8; n++) to[n] = pairs[n], pairs[n] = small[n % 2] ? pairs[n] : 0;
                for (int i = 0; i < 2; i++) large[i] |= (uint32_t)!small[i] << strip;
            }
#pragma unroll
            for (int n = 0; n < 8; n++)
                pairs[n] = fv_fma_pairs<FV_BFLOAT16>(pairs[n], scales[n % 2].factor, 0);
            hand_over(sh, order, lane, strip, pairs);
        }
        end_strip<D, STRIPS>(params, sh, lane, strip);
    }
#pragma unroll 1
    for (int i = 0; i < 2 && __any_sync(~0u, large[0] | large[1]); i++)
        add_large_numbers<D, NARROW>(params, order, fv_kept(lane.chunk) / FV_CHUNK_BYTES, i,
                                     i ? large[1] : large[0]);
    fv_pipe_release(&order->pipe);
}

FV_DEVICE void dismiss_adders(backward_shared *sh) {
    for (int slot = 0; slot < 2; slot++) fv_barrier_sync(SLOT_FREE + slot, 2 * FV_WARPGROUP);
    if (threadIdx.x % FV_WARPGROUP == 0) sh->adding = NO_MORE_TILES;
    fv_barrier_arrive(SLOT_FULL, 2 * FV_WARPGROUP);
}
