/* Adds a tile's product, which has a row for each column of dk and a column for each entry, into the sums. */
#pragma once

#include "gpu/sums/fixed_point.cuh"
#include "ops/slot_scores_backward/gpu_list.cuh"
#include "ops/slot_scores_backward/gpu_sums.cuh"

/* Readers need a barrier after it. */
FV_DEVICE void list_scales(key_list *list, int count, const fv_key_sums *sums) {
#pragma unroll 8
    for (int at = (int)threadIdx.x; at < fv_round_up(count, 16); at += FV_WARPGROUP)
        list->scales[at] = fv_key_scale(sums, list->keys[at]);
}

/* Half of a tile's product waits in shared memory, a row for each entry in the order of fv_dk_place. So a
 * warp adds to one key at a time, and its lanes to neighbouring addresses. */
enum { STAGED_ENTRIES = FV_TILE_ROWS / 2, DK_ROW_BYTES = FV_INDEX_DIM * sizeof(float) };

/* Each run's rows have their chunks in another order, to spread a quad's stores over the banks. */
FV_DEVICE int staged_byte(int entry, int byte) { return entry * DK_ROW_BYTES + (byte ^ entry / 4 % 4 * 32); }

FV_DEVICE void stage_half(char *staging, const float (&dk)[2][32], int half, float factor) {
    char *own = staging + staged_byte(4 * (fv_lane() % 4), 16 * (int)(threadIdx.x / 4));
#pragma unroll
    for (int i = 0; i < 8; i++) {
        int e = 16 * half + i / 2 * 4 + i % 2;
        *(float4 *)(own + (e % 16 / 8 * 16 + place_in_run(e)) * DK_ROW_BYTES) =
            make_float4(dk[0][e] * factor, dk[0][e + 2] * factor, dk[1][e] * factor, dk[1][e + 2] * factor);
    }
}

/* A lane's first Value in a key's sums. */
template <typename Value>
FV_DEVICE Value *own_sum(const fv_key_sums *sums, int32_t key) {
    return (Value *)(sums->rows + (uint64_t)(uint32_t)key * FV_INDEX_DIM) + fv_lane();
}

/* A lane's i-th Value in the run of four staged rows from `entry` on. */
template <typename Value>
FV_DEVICE Value staged(const char *staging, int entry, int i) {
    return ((const Value *)(staging + staged_byte(entry, fv_lane() * (int)sizeof(Value))))[32 * i];
}

template <bool HOPPER>
FV_DEVICE void add_floats(const fv_key_sums *sums, const char *staging, int entry, const int32_t *run_keys) {
    run_of<int32_t> keys = *(const run_of<int32_t> *)run_keys;
    if constexpr (HOPPER) {
        float4 v[4];
#pragma unroll
        for (int i = 0; i < 4; i++) v[i] = staged<float4>(staging, entry, i);
#pragma unroll
        for (int i = 0; i < 4; i++)
            fv_add4((float *)own_sum<float4>(sums, keys.at[i]), v[i].x, v[i].y, v[i].z, v[i].w);
    } else {
        float v[16];
#pragma unroll
        for (int i = 0; i < 16; i++) v[i] = staged<float>(staging, entry, i);
#pragma unroll
        for (int i = 0; i < 16; i++) atomicAdd(own_sum<float>(sums, keys.at[i / 4]) + i % 4 * 32, v[i]);
    }
}

FV_DEVICE void add_integers(const fv_key_sums *sums, const char *staging, int entry, const int32_t *run_keys,
                            const float *run_scales) {
    run_of<int32_t> keys = *(const run_of<int32_t> *)run_keys;
    run_of<float> scales = *(const run_of<float> *)run_scales;
    float2 v[8];
#pragma unroll
    for (int i = 0; i < 8; i++) v[i] = staged<float2>(staging, entry, i);
    uint32_t misfits = 0;
#pragma unroll
    for (int i = 0; i < 8; i++) {
        uint32_t excess = 0;
        fv_word word = fv_small_word(scales.at[i / 2], v[i].x, v[i].y, &excess);
        if (!fv_fits(scales.at[i / 2], excess)) word = 0, misfits |= 1 << i;
        fv_add_word(own_sum<fv_word>(sums, keys.at[i / 2]) + i % 2 * 32, word);
    }
#pragma unroll 1
    for (; misfits; misfits &= misfits - 1) {
        int i = __ffs((int)misfits) - 1;
        int32_t key = run_keys[i / 2];
        float2 pair = staged<float2>(staging, entry, i);
        fv_add_large(sums, key, run_scales[i / 2], own_sum<fv_word>(sums, key) + i % 2 * 32, pair.x, pair.y);
    }
}

/* The tile is of the list's entries from `first` on. No warp may still be using `staging`. */
template <bool HOPPER>
FV_DEVICE void add_tile(const fv_key_sums *sums, bool repeatable, const float (&dk)[2][32], float factor,
                        const key_list *list, int first, int count, char *staging) {
#pragma unroll
    for (int half = 0; half < 2; half++, first += STAGED_ENTRIES) {
        if (half) __syncthreads();
        stage_half(staging, dk, half, factor);
        __syncthreads();
#pragma unroll
        for (int run = 0; run < 2; run++) {
            int entry = 16 * run + 4 * fv_warp_in_group(), at = first + entry;
            if (at >= count) break;
            if (repeatable)
                add_integers(sums, staging, entry, &list->keys[at], &list->scales[at]);
            else
                add_floats<HOPPER>(sums, staging, entry, &list->keys[at]);
        }
    }
}
