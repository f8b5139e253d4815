/* The lists of partners that have a token each. See sm90_lists.cuh.
 *
 * The keys that they share get tiles of their own, at the same places in both lists. Each kind of tile
 * ascends by itself. */
#pragma once

#include "ops/attention_backward/sm90_places.cuh"

/* Partners that have fewer of their keys in common gain less than listing costs. */
enum { LEAST_COMMON = LIST_THREADS / 8 };

/* The second token's place for the same key as this one of the first's. */
FV_DEVICE uint32_t twin_of(uint32_t place) { return place ^ 1; }

/* Marks the keys that both tokens have. Of a key that one repeats, only its last place counts. */
FV_DEVICE void mark_common_keys(const place_table &t, int keys) {
    constexpr int BATCH = 4;
    for (int n = (int)threadIdx.x; n < 2 * t.stride / 32; n += LIST_THREADS) t.marks[n].bits = 0;
    __syncthreads();
    for (int first = (int)threadIdx.x; first - fv_lane() < keys; first += BATCH * LIST_THREADS) {
        uint32_t twins[BATCH];
        const uint32_t *found[BATCH];
#pragma unroll
        for (int i = 0; i < BATCH; i++) {
            int at = first + i * LIST_THREADS;
            bool counts = at < keys && (at + 1 == keys || t.places[at + 1] != t.places[at]);
            twins[i] = twin_of(counts ? t.places[at] : UNUSED_PLACE);
        }
        bisect(found, t.places + t.stride, t.stride, twins);
#pragma unroll
        for (int i = 0; i < BATCH; i++) {
            int at = first + i * LIST_THREADS, twin = (int)(found[i] - t.places);
            bool common = *found[i] == twins[i];
            if (common) atomicOr(&t.marks[twin >> 5].bits, 1u << (twin & 31));
            if (at < t.stride) mark_place(t, at, common);
        }
    }
}

/* Judges two ascending rows by a sample of the first one's `slots`. Keys that are listed apart stray from the
 * timetable, so sharing does not pay where L2 is short of room already. */
FV_DEVICE bool sharing_pays(const backward_params *p, const place_table &t, int slots) {
    const uint32_t place = t.places[threadIdx.x * slots / LIST_THREADS], *other = t.places + t.stride;
    int sampled = __syncthreads_count(place != UNUSED_PLACE),
        common = __syncthreads_count(other[last_up_to(other, t.stride, twin_of(place))] == twin_of(place));
    float keys = (float)slots * (float)sampled / LIST_THREADS, own = 1 - (float)common / (float)sampled;
    float fresh = fminf(own, (float)p->a.in.kv.shape[0] / (keys * (float)p->queue.first));
    return common * LIST_THREADS > LEAST_COMMON * sampled &&
           (!p->laps || fresh * p->pace.load < CROWDED_LOAD);
}

/* Sharing never takes more tiles: common keys that would fill only part of one may go with each list's own.
 */
FV_DEVICE int32_t shared_tiles_of(int32_t common, int32_t most_keys) {
    int32_t shared = tiles_for(common);
    return shared + tiles_for(most_keys - common) == tiles_for(most_keys) ? shared : common / FV_TILE_ROWS;
}

/* Where the n-th entry of some tiles goes, when they are spread evenly among others. */
FV_DEVICE int32_t spread(int32_t n, int32_t tiles, int32_t others, bool wins_ties) {
    int32_t tile = n / FV_TILE_ROWS;
    /* The half keeps the quotient clear of whole numbers. */
    float twice = (float)((2 * tile + 1) * others + tiles - wins_ties) + 0.5f;
    return n + (int32_t)__fdividef(twice, (float)(2 * tiles)) * FV_TILE_ROWS;
}

/* Each token's places ascend. Half of the threads take each. */
FV_DEVICE void write_pair(const backward_params *p, int32_t index, const place_table &t) {
    constexpr int THREADS = LIST_THREADS / 2;
    int member = (int)threadIdx.x / THREADS, thread = (int)threadIdx.x % THREADS, first = member * t.stride;
    const pool_sizes own = sizes_of_pools(p, t.places + first, t.stride),
                     other = sizes_of_pools(p, t.places + (first ^ t.stride), t.stride);
    int32_t *list = list_of(p, index + member);
    start_list(p, index + member, own, thread, THREADS);
    mark_common_keys(t, member ? other.of[0] + other.of[1] : own.of[0] + own.of[1]);
    count_marks(t, 2 * t.stride);

    /* Partners wait for each other at a shared tile and at a row's end, so they must take the same steps. */
    bool alike = true;
    for (int pool = 0; pool < 2; pool++) alike &= tiles_for(own.of[pool]) == tiles_for(other.of[pool]);
#pragma unroll
    for (int pool = 0; pool < 2; pool++) {
        int32_t keys = own.of[pool], earlier = marks_before(t, first), tiles = tiles_for(keys);
        int32_t shared_tiles =
            alike ? shared_tiles_of(marks_before(t, first + keys) - earlier, max(keys, other.of[pool])) : 0;
        for (int i = thread; i < keys; i += THREADS) {
            int32_t common = min(marks_before(t, first + i) - earlier, shared_tiles * FV_TILE_ROWS);
            bool shared = is_marked(t, first + i) && common < shared_tiles * FV_TILE_ROWS;
            int32_t of_kind = shared ? shared_tiles : tiles - shared_tiles;
            write_entry(p, list, spread(shared ? common : i - common, of_kind, tiles - of_kind, shared), t,
                        first + i, shared * SHARED_ENTRY | ALL_BANDS, pool);
        }
        first += keys, list += tiles * FV_TILE_ROWS;
    }
}
