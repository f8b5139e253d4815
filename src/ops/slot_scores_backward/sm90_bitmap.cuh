/* A warpgroup sorts a group's keys by marking them in a bitmap. A key's place among the records is the number
 * of keys that are marked before it. */
#pragma once

#include "gpu/select/marks.cuh"
#include "ops/slot_scores_backward/sm90_records.cuh"

/* A thread counts an odd number of neighbouring words, so that a warp's reads fall in different banks. */
enum { MOST_OWN_WORDS = 37, MAP_WORDS = MOST_OWN_WORDS * FV_WARPGROUP };

struct key_bitmap {
    uint2 words[MAP_WORDS]; /* 32 keys' bits for each token */
    uint16_t before[MAP_WORDS];
};

/* The keys that the bitmap stands for. */
struct key_window {
    int32_t first, own_words;
};

FV_DEVICE uint32_t window_keys(key_window w) { return (uint32_t)w.own_words * FV_WARPGROUP * 32; }

/* A key's bit in the window. That of a dead one, or of another window's, is past the end. */
FV_DEVICE uint32_t bit_of(key_window w, uint32_t key) { return key - (uint32_t)w.first; }

FV_DEVICE key_window window_for(int first, int end) {
    return {first, min(((end - first - 1) / (32 * FV_WARPGROUP) + 1) | 1, (int)MOST_OWN_WORDS)};
}

/* It ends in a barrier. */
FV_DEVICE void clear_marks(key_bitmap *map, key_window w) {
    for (int i = 0; i < w.own_words; i++) map->words[i * FV_WARPGROUP + threadIdx.x] = make_uint2(0, 0);
    __syncthreads();
}

/* Nonzero if the token had marked it already. With no branch, the atomics fly together. */
FV_DEVICE uint32_t mark_key(key_bitmap *map, key_window w, int token, uint32_t key, bool live) {
    uint32_t bit = bit_of(w, key), mask = 1u << bit % 32;
    if (!live || bit >= window_keys(w)) bit = 32 * threadIdx.x, mask = 0;
    return atomicOr((uint32_t *)&map->words[bit / 32] + token, mask) & mask;
}

/* The keys of either token. */
FV_DEVICE uint32_t marks_of(const key_bitmap *map, int word) {
    return map->words[word].x | map->words[word].y;
}

/* Numbers the marked keys from `count` on, and returns the new count. Readers need a barrier after it. */
FV_DEVICE int count_keys(key_bitmap *map, int32_t (&counts)[4], key_window w, int count) {
    return fv_uniform(fv_number_marks(
        counts, w.own_words, count, [&](int word) { return marks_of(map, word); },
        [&](int word, uint32_t before) { map->before[word] = (uint16_t)before; }));
}

FV_DEVICE int place_of(const key_bitmap *map, uint32_t bit) {
    uint32_t marks = marks_of(map, (int)(bit / 32));
    return map->before[bit / 32] + fv_marks_below(marks, bit);
}

/* Calls `visit` with the place of each lane's key. Lanes with the same key take turns. */
template <typename Visit>
FV_DEVICE void in_order_of_lanes(const key_bitmap *map, key_window w, uint32_t key, Visit visit) {
    uint32_t bit = bit_of(w, key);
    int turn = fv_marks_below(__match_any_sync(~0u, bit), fv_lane());
    for (turn = bit < window_keys(w) ? turn : -1; __any_sync(~0u, turn >= 0); turn--) {
        if (turn == 0) visit(place_of(map, bit));
        __syncwarp();
    }
}

/* Writes where the ranges that start in the window do so among a group's records. */
FV_DEVICE void write_starts(const record_batch *b, int group, const key_bitmap *map, key_window w) {
    static_assert(RANGE_KEYS % 32 == 0, "a range is whole words");
    for (int range = (w.first + RANGE_KEYS - 1) / RANGE_KEYS + (int)threadIdx.x;
         range < b->ranges && bit_of(w, range * RANGE_KEYS) < window_keys(w); range += FV_WARPGROUP)
        b->starts[(int64_t)range * b->groups + group] = map->before[bit_of(w, range * RANGE_KEYS) / 32];
}

/* Tells the pass by key where this group has records. */
FV_DEVICE void write_visits(const record_batch *b, int group, int count) {
    for (int first = 32 * fv_warp_in_group(); first < b->ranges; first += FV_WARPGROUP) {
        int range = first + fv_lane();
        const int32_t *start = b->starts + (int64_t)range * b->groups + group;
        bool visits = range < b->ranges && start[b->groups] > start[0];
        if (visits) widen(visitors(b, range), group, b->groups);
        uint32_t lanes = __ballot_sync(~0u, visits);
        if (!lanes || fv_lane() > 0) continue;
        atomicMax(&b->summary->ranges.before_end, b->ranges - (first + __ffs((int)lanes) - 1));
        atomicMax(&b->summary->ranges.end, first + 32 - __clz((int)lanes));
        fv_add_word(&b->summary->visits, __popc(lanes));
    }
    if (threadIdx.x == 0) fv_add_word(&b->summary->records, count);
}
