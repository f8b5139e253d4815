/* A warpgroup lists the keys that a group names, each once and in ascending order, whatever the order of the
 * slots.
 *
 * The list lies where the group's records will, a tile in the room of that tile's records. */
#pragma once

#include "gpu/select/list.cuh"
#include "ops/slot_scores_backward/sm90_bitmap.cuh"

struct alignas(16) list_tile {
    int32_t keys[FV_TILE_ROWS];       /* filled up with a key of the list, and no gradient */
    float gradients[2][FV_TILE_ROWS]; /* of each token, times its boost */
};

static_assert(sizeof(list_tile) <= FV_TILE_ROWS * sizeof(key_record), "must fit in the records' room");

enum { RUN_SLOTS = 4, RUN = RUN_SLOTS * FV_WARPGROUP, HELD_RUNS = 4 };

struct union_state {
    uint32_t peaks[2][4]; /* of each token's d_scores */
    uint32_t last_keys[4];
    int32_t counts[4];
};

/* Even a key that fills every slot keeps its sum within float16. */
FV_DEVICE int gradient_shift(const row_groups *g, const union_state *u, int token) {
    return shift_for(peak_of(u->peaks[token]), 14 - 32 + __clz((int)g->a.in.indices.shape[1]));
}

/* A thread's share of some runs of slots. Rows that are no longer than that are read only once. */
template <int TOKENS>
struct held_slots {
    slots_of<RUN_SLOTS> runs[HELD_RUNS][TOKENS];
};

/* The usual layout takes a third of the instructions, and all of its reads fly together. */
template <int TOKENS>
FV_DEVICE void read_runs(held_slots<TOKENS> *held, const row_groups *g, int first, const int (&lengths)[2]) {
    const fv_tensor *ids = &g->a.in.indices, *gradients = &g->a.d_scores;
    bool usual = ids->dtype == FV_INT32 && ids->stride[1] == 1 && gradients->stride[1] == 1;
#pragma unroll
    for (int t = 0; t < TOKENS; t++) {
        int token = token_of(own_group(g), t), own = first + (int)threadIdx.x;
        if (!usual) {
#pragma unroll
            for (int r = 0; r < HELD_RUNS; r++)
                held->runs[r][t] = read_slots<RUN_SLOTS>(&g->a, token, first + r * RUN, lengths[t]);
            continue;
        }
        const int32_t *keys = (const int32_t *)ids->data + token * ids->stride[0] + own;
        const float *values = (const float *)gradients->data + token * gradients->stride[0] + own;
#pragma unroll
        for (int i = 0; i < HELD_RUNS * RUN_SLOTS; i++) {
            slots_of<RUN_SLOTS> *run = &held->runs[i / RUN_SLOTS][t];
            bool wanted = i * FV_WARPGROUP < lengths[t] - own;
            run->keys[i % RUN_SLOTS] = wanted ? __ldcs(keys + i * FV_WARPGROUP) : FV_DEAD;
            run->gradients[i % RUN_SLOTS] = wanted ? __ldcs(values + i * FV_WARPGROUP) : 0.0f;
        }
    }
}

/* Returns whether a token names a key twice. The last runs stay in `held`. */
template <int TOKENS>
FV_DEVICE bool mark_keys(const row_groups *g, key_bitmap *map, union_state *u, key_window w,
                         const int (&lengths)[2], held_slots<TOKENS> *held) {
    clear_marks(map, w);
    uint32_t peaks[TOKENS] = {}, repeats = 0, last_key = 0, keys = (uint32_t)g->a.in.k.shape[0];
    int longest = max(lengths[0], lengths[1]), first = 0;
    do {
        read_runs(held, g, first, lengths);
#pragma unroll
        for (int r = 0; r < HELD_RUNS; r++) {
            if (first + r * RUN >= longest) break;
#pragma unroll
            for (int e = 0; e < TOKENS * RUN_SLOTS; e++) {
                int t = e / RUN_SLOTS;
                uint32_t key = held->runs[r][t].keys[e % RUN_SLOTS];
                uint32_t size = magnitude(held->runs[r][t].gradients[e % RUN_SLOTS]);
                bool live = key < keys && size;
                if (live) peaks[t] = max(peaks[t], size), last_key = key;
                repeats |= mark_key(map, w, t, key, live);
            }
        }
    } while ((first += HELD_RUNS * RUN) < longest);
#pragma unroll
    for (int t = 0; t < TOKENS; t++) offer_peak(u->peaks[t], peaks[t]);
    offer_peak(u->last_keys, last_key);
    return __syncthreads_or((int)(repeats != 0));
}

/* The word of the list that has an entry's key. Its gradients are one and two tiles' rows on. */
FV_DEVICE uint32_t *entry_word(key_record *list, uint32_t at) {
    return (uint32_t *)list + (at + at / FV_TILE_ROWS * 3 * FV_TILE_ROWS);
}

template <int TOKENS>
FV_DEVICE void place_keys(const row_groups *g, const key_bitmap *map, const union_state *u, key_window w,
                          const int (&lengths)[2], held_slots<TOKENS> *held, key_record *list) {
    const float boosts[2] = {power_of_two(gradient_shift(g, u, 0)),
                             power_of_two(gradient_shift(g, u, TOKENS - 1))};
    int longest = max(lengths[0], lengths[1]);
    uint32_t width = min(window_keys(w), (uint32_t)g->a.in.k.shape[0] - w.first);
#pragma unroll 1
    for (int first = max(longest - 1, 0) & -(HELD_RUNS * RUN);; read_runs(held, g, first, lengths)) {
#pragma unroll
        for (int r = 0; r < HELD_RUNS; r++) {
            if (first + r * RUN >= longest) break;
            uint32_t places[TOKENS * RUN_SLOTS];
#pragma unroll
            for (int e = 0; e < TOKENS * RUN_SLOTS; e++)
                places[e] = place_of(
                    map, min(bit_of(w, held->runs[r][e / RUN_SLOTS].keys[e % RUN_SLOTS]), width - 1));
#pragma unroll
            for (int e = 0; e < TOKENS * RUN_SLOTS; e++) {
                int t = e / RUN_SLOTS, key = held->runs[r][t].keys[e % RUN_SLOTS];
                float gradient = held->runs[r][t].gradients[e % RUN_SLOTS];
                uint32_t *to = entry_word(list, places[e]), live = bit_of(w, key) < width && gradient != 0;
                fv_store_if(live, to, 0, key);
                fv_store_if(live, to, (1 + t) * sizeof(float[FV_TILE_ROWS]),
                            __float_as_uint(gradient * boosts[t]));
            }
        }
        first -= HELD_RUNS * RUN;
        if (first < 0) return;
    }
}

/* The same where keys repeat. One warp takes a token, and adds its gradients in the order of their slots. */
FV_DEVICE void add_up_keys(const row_groups *g, const key_bitmap *map, const union_state *u, key_window w,
                           int token, int length, key_record *list) {
    float boost = power_of_two(gradient_shift(g, u, token));
#pragma unroll 1
    for (int first = 0; first < length; first += 4 * 32) {
        slots_of<4> own = read_slots<4>(&g->a, token_of(own_group(g), token), first, length, 32);
#pragma unroll
        for (int i = 0; i < 4; i++)
            in_order_of_lanes(map, w, own.keys[i], [&](int place) {
                uint32_t *to = entry_word(list, place);
                to[0] = own.keys[i];
                atomicAdd((float *)to + (1 + token) * FV_TILE_ROWS, own.gradients[i] * boost);
            });
    }
}

/* Returns the number of entries, after a barrier. */
template <int TOKENS>
FV_DEVICE int make_union(const row_groups *g, const record_batch *b, key_bitmap *map, union_state *u,
                         const int (&lengths)[2], key_record *list) {
    int count = 0, keys = (int)g->a.in.k.shape[0];
    key_window w = window_for(0, keys);
    for (; w.first < keys; w.first += (int32_t)window_keys(w)) {
        held_slots<TOKENS> held;
        bool repeats = mark_keys<TOKENS>(g, map, u, w, lengths, &held);
        int start = count;
        count = count_keys(map, u->counts, w, count);
        for (int at = start + (int)threadIdx.x; at < fv_round_up(count, FV_TILE_ROWS); at += FV_WARPGROUP) {
            uint32_t *to = entry_word(list, at);
            if (at >= count) to[0] = peak_of(u->last_keys);
#pragma unroll
            for (int t = 1; t <= TOKENS; t++) to[t * FV_TILE_ROWS] = 0;
        }
        __syncthreads();
        int warp = fv_warp_in_group();
        if (!repeats)
            place_keys<TOKENS>(g, map, u, w, lengths, &held, list);
        else if (warp < TOKENS)
            add_up_keys(g, map, u, w, warp, warp ? lengths[1] : lengths[0], list);
        write_starts(b, (int)blockIdx.x, map, w);
        if (threadIdx.x == 0) b->starts[(int64_t)b->ranges * b->groups + blockIdx.x] = count;
        __syncthreads();
    }
    return count;
}
