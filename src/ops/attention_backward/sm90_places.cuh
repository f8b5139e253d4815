/* The keys of a few tokens, sorted together in shared memory. See sm90_lists.cuh. */
#pragma once

#include "ops/attention_backward/sm90_state.cuh"

enum { LIST_THREADS = 256, LIST_WARPS = LIST_THREADS / 32, MOST_SORTED = 16384 };

enum {
    /* An entry is a key, whether its tile is shared, then a bit for each band that attends to it. */
    ENTRY_SHIFT = BANDS + 1,
    SHARED_ENTRY = 1 << BANDS,
    ALL_BANDS = SHARED_ENTRY - 1
};

/* What is sorted is a key, then which of the tokens has it. */
#define UNUSED_PLACE 0xffffffffu
enum { MEMBER_BITS = 2 };

/* The places that a token gets, for rows of up to this many slots. */
FV_RULE int64_t places_for(int64_t slots) {
    int64_t places = LIST_THREADS;
    while (places < slots) places *= 2;
    return places;
}

/* A list lies in its block's rows of dq. With the mass, each entry's slot follows it. */
FV_DEVICE int32_t *list_of(const backward_params *p, int32_t index) {
    return (int32_t *)fv_head_rows(&p->a.dq, band_at(p, index, 0));
}

FV_DEVICE uint16_t *slots_of_list(const backward_params *p, int32_t index) {
    return (uint16_t *)(list_of(p, index) + p->list_room);
}

FV_DEVICE fv_row_slots member_slots(const fv_attention_inputs *in, int32_t token) {
    return token < in->q.shape[0] ? fv_slots_of(in, token) : fv_row_slots{};
}

/* Leaves out the gap before the window. */
FV_DEVICE void read_member(uint32_t *places, int stride, const fv_attention_inputs *in, int32_t token,
                           int member) {
    fv_row_slots slots = member_slots(in, token);
    int listed = fv_listed_slots(in, slots), gap = fv_window_start(slots.pool_end) - slots.pool_end;
    for (int first = (int)threadIdx.x; first < stride; first += 4 * LIST_THREADS) {
        int32_t keys[4];
        fv_read_slot_keys(keys, &in->indices, token, first, LIST_THREADS, listed, in->kv.shape[0]);
#pragma unroll
        for (int i = 0; i < 4; i++) {
            int at = first + i * LIST_THREADS;
            int32_t key = at < listed ? keys[i] : fv_implied_key(slots, at < slots.pool_end ? at : at + gap);
            if (at < stride)
                places[at] = key == FV_DEAD ? UNUSED_PLACE : (uint32_t)key << MEMBER_BITS | member;
        }
    }
}

/* A bitonic sort of places that already ascend in runs of `run`. Any `slots` move with them. */
FV_DEVICE void sort_places(uint32_t *places, uint16_t *slots, int count, int run) {
    for (; run < count; run *= 2)
        for (int step = run; step; step /= 2) {
#pragma unroll 4
            for (int pair = (int)threadIdx.x; pair < count / 2; pair += LIST_THREADS) {
                int low = 2 * pair - (pair & (step - 1)), high = low ^ (step == run ? 2 * step - 1 : step);
                uint32_t x = places[low], y = places[high];
                if (x <= y) continue;
                places[low] = y, places[high] = x;
                if (!slots) continue;
                uint16_t slot = slots[low];
                slots[low] = slots[high], slots[high] = slot;
            }
            __syncthreads();
        }
}

/* Whether a place goes into the same entry as the one before. A token that names a key twice needs two. */
FV_DEVICE bool joins(uint32_t before, uint32_t place) {
    return place != before && (place ^ before) >> MEMBER_BITS == 0;
}

/* The entry that starts at this place, or FV_DEAD. */
FV_DEVICE int32_t entry_at(const uint32_t *places, int count, int at, int tokens) {
    uint32_t place = places[at], bands = BANDS / tokens, bits = 0;
    if (place == UNUSED_PLACE || (at && joins(places[at - 1], place))) return FV_DEAD;
    for (;; place = places[at]) {
        bits |= ((1u << bands) - 1) << place % (1 << MEMBER_BITS) * bands;
        at++;
        if (at == count || !joins(place, places[at])) break;
    }
    return (int32_t)(place >> MEMBER_BITS << ENTRY_SHIFT | bits);
}
