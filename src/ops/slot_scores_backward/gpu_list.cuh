/* A warpgroup lists the keys that a window of slots gives a gradient.
 *
 * A window has two halves. They are the same slots of two neighbouring tokens, or one run of slots of a
 * single token. A key that both tokens name becomes one entry, and so one add into dk. That is found by
 * bisection, so only ascending ids gain; any others give a list that is longer but as right. The list depends
 * on the inputs alone. */
#pragma once

#include "gpu/select/marks.cuh"
#include "ops/slot_scores_backward/gpu_rows.cuh"

enum { OWN_SLOTS = 4, HALF_SLOTS = OWN_SLOTS * FV_WARPGROUP, WINDOW_SLOTS = 2 * HALF_SLOTS };

struct alignas(16) key_list {
    /* Whole tiles. The last is filled up with a key of the list and no gradient. */
    int32_t keys[WINDOW_SLOTS];
    float gradients[2][WINDOW_SLOTS]; /* for the first 32 rows of q, and for the others */
    float scales[WINDOW_SLOTS];       /* of repeatable sums */
    int32_t claims[HALF_SLOTS];       /* the first slot of the second half that has each entry's key */
    int32_t counts[OWN_SLOTS][4];
};

typedef slots_of<OWN_SLOTS> own_slots;

/* Appends the live slots in order, for the rows of q in the set `halves`. Returns the new count. */
FV_DEVICE int append_slots(key_list *list, int count, const own_slots &own, unsigned halves) {
    uint32_t live[OWN_SLOTS];
#pragma unroll
    for (int i = 0; i < OWN_SLOTS; i++) {
        live[i] = __ballot_sync(~0u, own.keys[i] != FV_DEAD);
        if (fv_lane() == 0) list->counts[i][fv_warp_in_group()] = __popc(live[i]);
    }
    __syncthreads();
#pragma unroll
    for (int i = 0; i < OWN_SLOTS; i++) {
        int at = count + fv_marks_below(live[i], fv_lane());
#pragma unroll
        for (int warp = 0; warp < 4; warp++) {
            count += list->counts[i][warp];
            if (warp < fv_warp_in_group()) at += list->counts[i][warp];
        }
        if (own.keys[i] == FV_DEAD) continue;
        list->keys[at] = own.keys[i];
#pragma unroll
        for (int h = 0; h < 2; h++) list->gradients[h][at] = halves >> h & 1 ? own.gradients[i] : 0.0f;
    }
    __syncthreads();
    return count;
}

/* Moves the gradients of slots whose keys are listed into those entries, and leaves the slots dead. */
FV_DEVICE void join_slots(key_list *list, int count, own_slots *own) {
    int at[OWN_SLOTS] = {};
    for (int step = HALF_SLOTS / 2; step; step /= 2) {
#pragma unroll
        for (int i = 0; i < OWN_SLOTS; i++) {
            int probe = min(at[i] + step, count - 1);
            if (list->keys[probe] <= own->keys[i]) at[i] = probe;
        }
    }
#pragma unroll
    for (int i = 0; i < OWN_SLOTS; i++)
        if (list->keys[at[i]] == own->keys[i])
            atomicMin(&list->claims[at[i]], i * FV_WARPGROUP + (int)threadIdx.x);
    __syncthreads();
#pragma unroll
    for (int i = 0; i < OWN_SLOTS; i++)
        if (list->claims[at[i]] == i * FV_WARPGROUP + (int)threadIdx.x)
            list->gradients[1][at[i]] = own->gradients[i], own->keys[i] = FV_DEAD;
}

/* Returns the number of entries. The old list may be in use until this is called. */
FV_DEVICE int make_list(key_list *list, const own_slots &first, own_slots second, bool two_tokens) {
#pragma unroll
    for (int i = 0; i < OWN_SLOTS; i++) list->claims[i * FV_WARPGROUP + threadIdx.x] = HALF_SLOTS;
    int count = append_slots(list, 0, first, two_tokens ? 1 : 3);
    if (two_tokens && count) join_slots(list, count, &second);
    count = append_slots(list, count, second, two_tokens ? 2 : 3);
    int at = count + (int)threadIdx.x;
    if (at < fv_round_up(count, FV_TILE_ROWS))
        list->keys[at] = list->keys[at % count], list->gradients[0][at] = list->gradients[1][at] = 0.0f;
    __syncthreads();
    return count;
}
