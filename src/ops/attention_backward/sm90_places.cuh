/* The keys of a few tokens, sorted in shared memory, and what all lists are made with. See sm90_lists.cuh. */
#pragma once

#include "gpu/select/marks.cuh"
#include "ops/attention_backward/sm90_state.cuh"

enum { LIST_THREADS = 256, MOST_SORTED = 16384 };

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

/* Which of 32 places are marked, and how many before them are. */
struct alignas(8) place_marks {
    uint32_t bits;
    int32_t before;
};

typedef int32_t warp_totals[LIST_THREADS / 32]; /* first in shared memory */

struct place_table {
    uint32_t *places;
    place_marks *marks; /* one more follows the last places' */
    uint16_t *slots;    /* that the places came from; only with the mass */
    int stride;         /* from one token's places to the next one's */
};

FV_RULE size_t table_bytes(int64_t places, bool with_slots) {
    return sizeof(warp_totals) + places * (sizeof(uint32_t) + with_slots * sizeof(uint16_t)) +
           (places / 32 + 1) * sizeof(place_marks);
}

FV_DEVICE place_table table_in_shared_memory(int members, int stride, bool with_slots) {
    uint32_t *places = (uint32_t *)(fv_shared_memory() + sizeof(warp_totals));
    place_marks *marks = (place_marks *)(places + members * stride);
    return {places, marks, with_slots ? (uint16_t *)(marks + members * stride / 32 + 1) : NULL, stride};
}

FV_DEVICE int32_t tiles_for(int32_t entries) { return (entries + FV_TILE_ROWS - 1) / FV_TILE_ROWS; }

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

/* The threads are shared out among the tokens from `token` on. Leaves out the gap before the window. */
FV_DEVICE void read_members(const place_table &t, const fv_attention_inputs *in, int32_t token, int members) {
    constexpr int BATCH = 8;
    int threads = LIST_THREADS / members, member = (int)threadIdx.x / threads;
    fv_row_slots slots = member_slots(in, token + member);
    int listed = fv_listed_slots(in, slots), gap = fv_window_start(slots.pool_end) - slots.pool_end;
    for (int first = (int)threadIdx.x % threads; first < t.stride; first += BATCH * threads) {
        int32_t keys[BATCH];
        fv_read_slot_keys(keys, &in->indices, token + member, first, threads, listed, in->kv.shape[0]);
#pragma unroll
        for (int i = 0; i < BATCH; i++) {
            int at = first + i * threads;
            int32_t key = at < listed ? keys[i] : fv_implied_key(slots, at < slots.pool_end ? at : at + gap);
            if (at >= t.stride) continue;
            t.places[member * t.stride + at] =
                key == FV_DEAD ? UNUSED_PLACE : (uint32_t)key << MEMBER_BITS | member;
            if (t.slots) t.slots[member * t.stride + at] = (uint16_t)at;
        }
    }
}

/* A bitonic sort, from ascending runs of `run` places to runs of `length`. */
FV_DEVICE void sort_places(const place_table &t, int count, int run, int length) {
    for (; run < length; run *= 2)
        for (int step = run; step; step /= 2) {
#pragma unroll 4
            for (int pair = (int)threadIdx.x; pair < count / 2; pair += LIST_THREADS) {
                int low = 2 * pair - (pair & (step - 1)), high = low ^ (step == run ? 2 * step - 1 : step);
                uint32_t x = t.places[low], y = t.places[high];
                if (x <= y) continue;
                t.places[low] = y, t.places[high] = x;
                if (!t.slots) continue;
                uint16_t slot = t.slots[low];
                t.slots[low] = t.slots[high], t.slots[high] = slot;
            }
            __syncthreads();
        }
}

/* For each limit, the last place of an ascending run that holds no more than that, or else its first. */
template <int COUNT>
FV_DEVICE void bisect(const uint32_t *(&found)[COUNT], const uint32_t *run, int length,
                      const uint32_t (&limits)[COUNT]) {
#pragma unroll
    for (int i = 0; i < COUNT; i++) found[i] = run;
#pragma unroll 1
    for (int step = length / 2; step; step /= 2) {
#pragma unroll
        for (int i = 0; i < COUNT; i++)
            if (found[i][step] <= limits[i]) found[i] += step;
    }
}

FV_DEVICE int last_up_to(const uint32_t *run, int length, uint32_t limit) {
    const uint32_t *found[1];
    bisect(found, run, length, {limit});
    return (int)(found[0] - run);
}

/* Of kv, and of the window. */
struct pool_sizes {
    int32_t of[2];
};

FV_DEVICE pool_sizes sizes_of_pools(const backward_params *p, const uint32_t *run, int length) {
    uint32_t end = fv_lane() % 2 ? UNUSED_PLACE : (uint32_t)p->a.in.kv.shape[0] << MEMBER_BITS;
    int below = run[0] < end ? last_up_to(run, length, end - 1) + 1 : 0;
    int pool = __shfl_sync(~0u, below, 0);
    return {pool, __shfl_sync(~0u, below, 1) - pool};
}

/* For a warp that has 32 places in order. */
FV_DEVICE void mark_place(const place_table &t, int at, bool marked) {
    uint32_t bits = __ballot_sync(~0u, marked);
    if (fv_lane() == 0) t.marks[at / 32].bits = bits;
}

FV_DEVICE void count_marks(const place_table &t, int count) {
    __syncthreads();
    int words = count / 32;
    int total = fv_number_marks(
        *(warp_totals *)fv_shared_memory(), (words + LIST_THREADS - 1) / LIST_THREADS, 0,
        [&](int n) { return n < words ? t.marks[n].bits : 0; },
        [&](int n, uint32_t before) {
            if (n < words) t.marks[n].before = (int32_t)before;
        });
    if (threadIdx.x == 0) t.marks[words] = {0, total};
    __syncthreads();
}

FV_DEVICE bool is_marked(const place_table &t, int at) { return t.marks[at >> 5].bits >> (at & 31) & 1; }

FV_DEVICE int32_t marks_before(const place_table &t, int at) {
    place_marks marks = t.marks[at >> 5];
    return marks.before + fv_marks_below(marks.bits, at);
}

/* Fills a list of this many entries with dead ones. A barrier must come before the live ones. */
FV_DEVICE void start_list(const backward_params *p, int32_t index, pool_sizes entries, int thread,
                          int threads) {
    int32_t length = FV_TILE_ROWS * (tiles_for(entries.of[0]) + tiles_for(entries.of[1])),
            *list = list_of(p, index);
    if (thread == 0) p->list_lengths[index] = length;
    for (int n = thread; n < length / 4; n += threads)
        ((int4 *)list)[n] = make_int4(FV_DEAD, FV_DEAD, FV_DEAD, FV_DEAD);
}

/* Makes the key at a place the n-th of a pool's part of a list. */
FV_DEVICE void write_entry(const backward_params *p, int32_t *list, int32_t n, const place_table &t, int at,
                           uint32_t bits, bool of_window) {
    list[n] = (int32_t)(t.places[at] >> MEMBER_BITS << ENTRY_SHIFT | bits);
    if (t.slots && !of_window) ((uint16_t *)(list + p->list_room))[n] = t.slots[at];
}
