/* Lists a block's keys in ascending order, which the timetable of sm90_pace.cuh counts on. Where the block
 * has several tokens, a key that they share is listed once. Partners that have a token each are listed
 * together (sm90_pairs.cuh).
 *
 * A list takes no workspace: it lies in the block's rows of dq, which are written last. As in a row of slots,
 * the window's keys start a new tile. */
#pragma once

#include "ops/attention_backward/sm90_pairs.cuh"

enum {
    NOT_LISTED = -1,
    /* One token's row is good enough as it is if it has a few ascending runs. */
    MOST_DESCENTS = 4
};

/* The blocks that are listed together: partners, if they have different tokens. */
FV_RULE int lists_together(const backward_params *p) { return partners_split_token(p) ? 1 : p->cluster; }

FV_RULE int members_of(const backward_params *p) { return tokens_per_block(p) * lists_together(p); }

/* A token's last block has the fewest heads. */
static inline bool can_list(const backward_params *p) {
    const fv_attention_inputs *in = &p->a.in;
    int64_t room = ((in->q.shape[1] - 1) % FV_TILE_ROWS + 1) * in->q.shape[2] * 2;
    int64_t entry_bytes = sizeof(int32_t) + (p->mass ? sizeof(uint16_t) : 0);
    return p->list_room * entry_bytes <= room &&
           members_of(p) * places_for(fv_most_slots(in)) <= MOST_SORTED &&
           fv_key_count(in) <= INT32_MAX >> ENTRY_SHIFT;
}

/* Whether a place goes into the same entry as the one before. A token that names a key twice needs two. */
FV_DEVICE bool joins(const uint32_t *places, int at) {
    return at && places[at] != places[at - 1] && (places[at] ^ places[at - 1]) >> MEMBER_BITS == 0;
}

/* The bands of the entry that starts at this place. */
FV_DEVICE uint32_t bands_at(const uint32_t *places, int count, int at, int tokens) {
    uint32_t bands = BANDS / tokens, bits = 0;
    do bits |= ((1u << bands) - 1) << places[at++] % (1 << MEMBER_BITS) * bands;
    while (at < count && joins(places, at));
    return bits;
}

/* The places of all the block's tokens ascend together. */
FV_DEVICE void write_list(const backward_params *p, int32_t index, const place_table &t, int tokens) {
    int count = tokens * t.stride, first = 0;
    for (int at = (int)threadIdx.x; at < count; at += LIST_THREADS) mark_place(t, at, !joins(t.places, at));
    count_marks(t, count);
    const pool_sizes places = sizes_of_pools(p, t.places, count);
    int32_t of_kv = marks_before(t, places.of[0]), *list = list_of(p, index);
    start_list(p, index, {of_kv, marks_before(t, places.of[0] + places.of[1]) - of_kv}, (int)threadIdx.x,
               LIST_THREADS);
    __syncthreads();
#pragma unroll
    for (int pool = 0; pool < 2; pool++) {
        for (int at = first + (int)threadIdx.x; at < first + places.of[pool]; at += LIST_THREADS)
            if (is_marked(t, at))
                write_entry(p, list, marks_before(t, at) - pool * of_kv, t, at,
                            bands_at(t.places, count, at, tokens), pool);
        first += places.of[pool], list += tiles_for(of_kv) * FV_TILE_ROWS;
    }
}

static inline size_t list_shared_bytes(const backward_params *p) {
    return table_bytes(members_of(p) * places_for(fv_most_slots(&p->a.in)), p->mass);
}

/* Listing leaves device memory idle, so this takes less time here than before it. */
FV_DEVICE void clear_sums(const backward_params *p) {
    for (int64_t n = (int64_t)blockIdx.x * LIST_THREADS + threadIdx.x; n < p->vectors_to_clear;
         n += (int64_t)gridDim.x * LIST_THREADS)
        ((uint4 *)p->sums.keys.rows)[n] = {};
}

FV_KERNEL(LIST_THREADS, 5) list_keys(FV_PARAMS(backward_params) p) {
    clear_sums(&p);
    if (is_idle(&p)) return;
    const fv_attention_inputs *in = &p.a.in;
    int lists = lists_together(&p), members = members_of(&p), slots = 0;
    int32_t index = (int32_t)blockIdx.x * lists, token = band_at(&p, index, 0).token;
    for (int member = 0; member < members; member++) slots = max(slots, member_slots(in, token + member).end);
    const place_table t = table_in_shared_memory(members, (int)places_for(slots), p.mass);
    int count = members * t.stride;
    read_members(t, in, token, members);
    __syncthreads();
    bool descends = false;
    for (int at = (int)threadIdx.x; at < count; at += LIST_THREADS)
        descends |= at & (t.stride - 1) && t.places[at - 1] > t.places[at];
    int descents = __syncthreads_count(descends);
    bool wanted = descents > MOST_DESCENTS * lists || (lists > 1 && sharing_pays(&p, t, slots));
    if (!wanted && tokens_per_block(&p) == 1) {
        if ((int)threadIdx.x < lists) p.list_lengths[index + threadIdx.x] = NOT_LISTED;
        return;
    }

    sort_places(t, count, descents ? 1 : t.stride, count / lists);
    if (lists > 1)
        write_pair(&p, index, t);
    else
        write_list(&p, index, t, members);
}
