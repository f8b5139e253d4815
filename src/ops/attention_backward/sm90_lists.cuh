/* Lists a block's keys in ascending order, which the timetable of sm90_pace.cuh counts on. Where the block
 * has several tokens, a key that they share is listed once. Where partners have a token each, the keys that
 * they share get tiles of their own, at the same places in both lists. Each kind of tile then ascends by
 * itself.
 *
 * A list takes no workspace: it lies in the block's rows of dq, which are written last. As in a row of slots,
 * the window's keys start a new tile. */
#pragma once

#include "ops/attention_backward/sm90_places.cuh"

enum {
    NOT_LISTED = -1,
    /* One token's row is good enough as it is if it has a few ascending runs. */
    MOST_DESCENTS = 4,
    /* Partners that have fewer of their keys in common gain less than listing costs. */
    LEAST_COMMON = LIST_THREADS / 8
};

/* The blocks that are listed together: partners, if they have different tokens. */
FV_RULE int lists_together(const backward_params *p) { return partners_split_token(p) ? 1 : p->cluster; }

FV_RULE int members_of(const backward_params *p) { return tokens_per_block(p) * lists_together(p); }

static inline int64_t entry_bytes(const backward_params *p) {
    return sizeof(int32_t) + (p->mass ? sizeof(uint16_t) : 0);
}

/* A token's last block has the fewest heads. */
static inline bool can_list(const backward_params *p) {
    const fv_attention_inputs *in = &p->a.in;
    int64_t room = ((in->q.shape[1] - 1) % FV_TILE_ROWS + 1) * in->q.shape[2] * 2;
    return p->list_room * entry_bytes(p) <= room &&
           members_of(p) * places_for(fv_most_slots(in)) <= MOST_SORTED &&
           fv_key_count(in) <= INT32_MAX >> ENTRY_SHIFT;
}

/* Judges two ascending rows by a sample of the first one's `slots`. Keys that are listed apart stray from the
 * timetable, so sharing does not pay where L2 is short of room already. */
FV_DEVICE bool sharing_pays(const backward_params *p, const uint32_t *places, int stride, int slots) {
    uint32_t key = places[threadIdx.x * slots / LIST_THREADS] >> MEMBER_BITS;
    const uint32_t *found = places + stride;
    for (int step = stride / 2; step; step /= 2)
        if (found[step] >> MEMBER_BITS <= key) found += step;
    bool live = key != UNUSED_PLACE >> MEMBER_BITS;
    int sampled = __syncthreads_count(live),
        common = __syncthreads_count(live && *found >> MEMBER_BITS == key);
    float keys = (float)slots * (float)sampled / LIST_THREADS, own = 1 - (float)common / (float)sampled;
    float fresh = fminf(own, (float)p->a.in.kv.shape[0] / (keys * (float)p->queue.first));
    return common * LIST_THREADS > LEAST_COMMON * sampled &&
           (!p->laps || fresh * p->pace.load < CROWDED_LOAD);
}

/* Entries that are the first list's alone, the second's alone, and both's. */
enum { OF_BOTH = 2, KINDS };

struct entry_counts {
    int32_t of[KINDS];
};

/* KINDS if it is none. */
FV_DEVICE int kind_of(int32_t entry, int lists) {
    if (entry == FV_DEAD) return KINDS;
    return lists == 1 ? 0 : (entry & 1) + (entry >> (BANDS - 1) & 1) * 2 - 1;
}

FV_DEVICE int32_t tiles_for(int32_t entries) { return (entries + FV_TILE_ROWS - 1) / FV_TILE_ROWS; }
FV_DEVICE int32_t tiles_in(const entry_counts &all, int list) {
    return tiles_for(all.of[list] + all.of[OF_BOTH]);
}

/* Sharing never takes more tiles: common keys that would fill only part of one may go with each list's own.
 */
FV_DEVICE int32_t shared_tiles_of(const entry_counts &all) {
    int32_t shared = tiles_for(all.of[OF_BOTH]);
    bool fits = shared + tiles_for(max(all.of[0], all.of[1])) == tiles_in(all, 0);
    return fits ? shared : all.of[OF_BOTH] / FV_TILE_ROWS;
}

/* Where the n-th entry of some tiles goes, when they are spread evenly among others. */
FV_DEVICE int32_t spread(int32_t n, int32_t tiles, int32_t others, bool wins_ties) {
    uint32_t before = ((2 * (n / FV_TILE_ROWS) + 1) * others + tiles - wins_ties) / (2u * tiles);
    return n + (int32_t)before * FV_TILE_ROWS;
}

/* The sorted places. A warp takes a stretch of them. */
struct place_stretch {
    const uint32_t *places;
    const uint16_t *slots; /* that they came from, or NULL */
    int count, members, lists;
    int first, end; /* the lane's first, and the warp's end */
};

/* Of one pool: all its entries, the warp's, and those of the warps before. */
struct pool_counts {
    entry_counts all, before;
    bool any_own;
};

FV_DEVICE void count_entries(pool_counts (&pools)[2], const fv_attention_inputs *in, const place_stretch &s,
                             entry_counts (*by_warp)[LIST_WARPS]) {
    constexpr int BITS = 16;
    int warp = (int)threadIdx.x / 32;
    fv_word own[2] = {};
    for (int at = s.first; at < s.end; at += 32) {
        int32_t entry = entry_at(s.places, s.count, at, s.members);
        fv_word one = 1ull << BITS * kind_of(entry, s.lists);
        bool window = fv_is_window_key(in, entry >> ENTRY_SHIFT);
        own[0] += window ? 0 : one, own[1] += window ? one : 0;
    }
#pragma unroll
    for (int pool = 0; pool < 2; pool++) {
        fv_word sum = fv_lane_sum<32>(own[pool]);
        pools[pool].any_own = sum << BITS;
        if (fv_lane() < KINDS) by_warp[pool][warp].of[fv_lane()] = (uint16_t)(sum >> BITS * fv_lane());
    }
    __syncthreads();
#pragma unroll
    for (int e = 0; e < 2 * KINDS; e++) {
        int32_t n = fv_lane() < LIST_WARPS ? by_warp[e / KINDS][fv_lane()].of[e % KINDS] : 0;
        pools[e / KINDS].all.of[e % KINDS] = __reduce_add_sync(~0u, n);
        pools[e / KINDS].before.of[e % KINDS] = __reduce_add_sync(~0u, fv_lane() < warp ? n : 0);
    }
}

FV_DEVICE void write_entries(int32_t *const (&to)[2], const backward_params *p, const place_stretch &s,
                             bool of_window, const pool_counts &pool, int32_t shared_tiles) {
    const fv_attention_inputs *in = &p->a.in;
    entry_counts seen = pool.before;
    for (int at = s.first; pool.any_own && at < s.end; at += 32) {
        int32_t entry = entry_at(s.places, s.count, at, s.members);
        int kind = fv_is_window_key(in, entry >> ENTRY_SHIFT) == of_window ? kind_of(entry, s.lists) : KINDS;
        entry_counts rank = seen;
#pragma unroll
        for (int k = 0; k < KINDS; k++) {
            uint32_t lanes = __ballot_sync(~0u, kind == k);
            rank.of[k] += __popc(lanes & ((1u << fv_lane()) - 1)), seen.of[k] += __popc(lanes);
        }
        /* The common keys before this one that found no room in a shared tile. */
        int32_t spare = rank.of[OF_BOTH] - shared_tiles * FV_TILE_ROWS;
        bool shared = kind == OF_BOTH && spare < 0;
        if (s.lists > 1) entry |= shared * SHARED_ENTRY | ALL_BANDS;
#pragma unroll
        for (int list = 0; list < 2; list++) {
            if (kind != list && kind != OF_BOTH) continue;
            int32_t tiles = tiles_in(pool.all, list), alike = shared ? shared_tiles : tiles - shared_tiles;
            int32_t n = shared ? rank.of[OF_BOTH] : rank.of[list] + max(spare, 0);
            n = spread(n, alike, tiles - alike, shared);
            to[list][n] = entry;
            if (s.slots && !of_window)
                ((uint16_t *)(to[list] + p->list_room))[n] = s.slots[at + (kind == OF_BOTH ? list : 0)];
        }
    }
}

FV_DEVICE void write_lists(const backward_params *p, int32_t index, const place_stretch &s,
                           const pool_counts (&pools)[2]) {
    int32_t *to[2] = {list_of(p, index), list_of(p, index + s.lists - 1)};
#pragma unroll
    for (int list = 0; list < 2; list++) {
        int32_t length = FV_TILE_ROWS * (tiles_in(pools[0].all, list) + tiles_in(pools[1].all, list));
        if (threadIdx.x == 0 && list < s.lists) p->list_lengths[index + list] = length;
        for (int at = (int)threadIdx.x; at < length; at += LIST_THREADS) to[list][at] = FV_DEAD;
    }
    __syncthreads();
    /* Partners wait for each other at a shared tile and at a row's end, so they must take the same steps. */
    bool alike = true;
    for (const pool_counts &pool : pools) alike &= tiles_in(pool.all, 0) == tiles_in(pool.all, 1);
#pragma unroll
    for (int pool = 0; pool < 2; pool++) {
        write_entries(to, p, s, pool, pools[pool], alike ? shared_tiles_of(pools[pool].all) : 0);
        for (int list = 0; list < 2; list++) to[list] += FV_TILE_ROWS * tiles_in(pools[pool].all, list);
    }
}

static inline size_t list_shared_bytes(const backward_params *p) {
    return members_of(p) * places_for(fv_most_slots(&p->a.in)) * entry_bytes(p) +
           sizeof(entry_counts[2][LIST_WARPS]);
}

FV_KERNEL(LIST_THREADS, 6) list_keys(FV_PARAMS(backward_params) p) {
    if (is_idle(&p)) return;
    const fv_attention_inputs *in = &p.a.in;
    uint32_t *places = (uint32_t *)fv_shared_memory();
    int lists = lists_together(&p), members = members_of(&p), slots = 0;
    int32_t index = (int32_t)blockIdx.x * lists, token = band_at(&p, index, 0).token;
    for (int member = 0; member < members; member++) slots = max(slots, member_slots(in, token + member).end);
    int stride = (int)places_for(slots), count = members * stride;
    for (int member = 0; member < members; member++)
        read_member(places + member * stride, stride, in, token + member, member);
    __syncthreads();
    bool descends = false;
    for (int at = (int)threadIdx.x; at < count; at += LIST_THREADS)
        descends |= at & (stride - 1) && places[at - 1] > places[at];
    int descents = __syncthreads_count(descends);
    bool wanted = descents > MOST_DESCENTS * lists || (lists > 1 && sharing_pays(&p, places, stride, slots));
    if (!wanted && tokens_per_block(&p) == 1) {
        if ((int)threadIdx.x < lists) p.list_lengths[index + threadIdx.x] = NOT_LISTED;
        return;
    }

    auto by_warp = (entry_counts(*)[LIST_WARPS])(places + count);
    uint16_t *origins = p.mass ? (uint16_t *)(by_warp + 2) : NULL;
    if (origins) {
        for (int at = (int)threadIdx.x; at < count; at += LIST_THREADS)
            origins[at] = (uint16_t)(at & (stride - 1));
        __syncthreads();
    }
    sort_places(places, origins, count, descents ? 1 : stride);
    int stretch = count / LIST_WARPS, first = (int)threadIdx.x / 32 * stretch;
    place_stretch sorted = {places, origins, count, members, lists, first + fv_lane(), first + stretch};
    pool_counts pools[2];
    count_entries(pools, in, sorted, by_warp);
    write_lists(&p, index, sorted, pools);
}
