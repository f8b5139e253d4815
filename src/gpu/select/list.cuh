/* A team's list of candidates, in the order of their ids: finding the best of them, and moving those. */
#pragma once

#include "gpu/ptx/copy.cuh"
#include "gpu/select/step.cuh"
#include "rules/order.h"

/* Scores and ids lie apart because the search reads only the scores. A team's step over a list has at most
 * this many entries, and a list's capacity is a multiple of it. */
enum { FV_LIST_STEP = 1024, FV_ENTRY_BYTES = 8 };

typedef struct {
    float *scores; /* in global or shared memory, on a 16-byte boundary */
    int32_t *ids;
    int count;
} fv_list;

/* The ranks from `low` to `high` include that of the worst entry to be kept. Of the `held` entries that have
 * them, the worst `dropped` are not kept. */
typedef struct {
    uint32_t low, high;
    int held, dropped;
} fv_bracket;

template <int CHUNKS, bool READ_ONLY = false, typename Number>
FV_DEVICE void fv_read_chunks(Number (&to)[4 * CHUNKS], const Number *first) {
#pragma unroll
    for (int i = 0; i < 4 * CHUNKS; i += 4) {
        const uint4 *from = (const uint4 *)(first + fv_step_offset(i));
        uint4 four = READ_ONLY ? __ldg(from) : *from;
        memcpy(&to[i], &four, sizeof four);
    }
}

/* One store to a condition, at an offset in bytes, is short enough to be predicated. More would get a branch.
 */
FV_DEVICE void fv_store_if(uint32_t chosen, void *to, uint32_t offset, uint32_t bits) {
    if (chosen) *(uint32_t *)((char *)to + offset) = bits;
}

/* Appends the masked entries of a step, which fv_step_number has numbered. */
template <bool WITH_SCORES, int CHUNKS>
FV_DEVICE void fv_list_append(const fv_list &to, const int (&before)[CHUNKS],
                              const int32_t (&ids)[4 * CHUNKS], const float (&scores)[4 * CHUNKS],
                              uint32_t mask) {
#pragma unroll
    for (int c = 0; c < CHUNKS; c++) {
        uint32_t offset = 4 * (uint32_t)(to.count + before[c]);
#pragma unroll
        for (int i = 4 * c; i < 4 * c + 4; i++) {
            if constexpr (WITH_SCORES)
                fv_store_if(mask & 1u << i, to.scores, offset, __float_as_uint(scores[i]));
            fv_store_if(mask & 1u << i, to.ids, offset, (uint32_t)ids[i]);
            if (mask & 1u << i) offset += 4;
        }
    }
}

/* The same for a list in global memory, and a step whose first id is `first`. */
template <int CHUNKS>
FV_DEVICE void fv_global_append(const fv_list &to, const int (&before)[CHUNKS], int first,
                                const float (&scores)[4 * CHUNKS], uint32_t mask) {
#pragma unroll
    for (int c = 0; c < CHUNKS; c++) {
        uint32_t at = (uint32_t)(to.count + before[c]);
#pragma unroll
        for (int i = 4 * c; i < 4 * c + 4; i++)
            fv_append_pair(mask & 1u << i, &at, to.scores, scores[i], to.ids, first + fv_step_offset(i));
    }
}

/* Which scores have at least this rank. */
template <int COUNT>
FV_DEVICE uint32_t fv_mask_reaching(const float (&scores)[COUNT], uint32_t rank) {
    float lowest = fv_rank_score(rank);
    uint32_t mask = 0;
#pragma unroll
    for (int i = 0; i < COUNT; i++) mask = fv_set_if_reaches(mask, 1u << i, scores[i], lowest);
    return rank ? mask : UINT32_MAX;
}

/* Counts the entries into bins of 2^shift ranks, from the bracket's low end, and narrows it to one bin. The
 * last bin takes all that is left. Entries outside the bracket land at or after its last bin, where they do
 * no harm. Where all scores are `positive`, their bits rise with their ranks. */
template <int CHUNKS, int WARPS>
FV_DEVICE void fv_bracket_narrow(fv_team<WARPS> &team, const fv_list &list, fv_bracket &b, int shift,
                                 bool positive) {
    constexpr uint32_t STEP = 128 * CHUNKS * WARPS, LAST_BIN = STEP - 1;
    uint32_t *bins = (uint32_t *)team.scratch;
    uint4 *own = (uint4 *)team.scratch + team.thread * CHUNKS;
#pragma unroll
    for (int c = 0; c < CHUNKS; c++) own[c] = make_uint4(0, 0, 0, 0);
    fv_team_sync(team);
    float next[4 * CHUNKS];
    const float *first = list.scores + fv_step_start<CHUNKS>(team);
    fv_read_chunks<CHUNKS>(next, first);
#pragma unroll 1
    for (int base = 0; base < list.count;) {
        uint32_t heights[4 * CHUNKS];
        if (positive) {
#pragma unroll
            for (int i = 0; i < 4 * CHUNKS; i++)
                heights[i] = __float_as_uint(next[i]) - (b.low - fv_score_rank(0.0f));
        } else {
#pragma unroll
            for (int i = 0; i < 4 * CHUNKS; i++) heights[i] = fv_score_rank(next[i]) - b.low;
        }
        base += STEP;
        if (base < list.count) fv_read_chunks<CHUNKS>(next, first + base);
#pragma unroll
        for (int i = 0; i < 4 * CHUNKS; i++) atomicAdd(bins + min(heights[i] >> shift, LAST_BIN), 1u);
    }
    fv_team_sync(team);

    uint32_t counts[4 * CHUNKS], sum = 0;
#pragma unroll
    for (int c = 0; c < CHUNKS; c++) {
        uint4 four = own[c];
        memcpy(&counts[4 * c], &four, sizeof four);
        sum += four.x + four.y + four.z + four.w;
    }
    fv_sums lanes = fv_warp_sums(sum);
    uint32_t dropped = (uint32_t)b.dropped - lanes.before - fv_team_sums(team, lanes.total).before;
    uint32_t bin = 0, found = 0;
#pragma unroll
    for (int i = 0; i < 4 * CHUNKS; i++) {
        if (dropped < counts[i]) bin = 4 * CHUNKS * team.thread + i, found = dropped << 16 | counts[i];
        dropped -= counts[i];
    }
    found = fv_team_max(team, found), bin = fv_team_max(team, bin);
    b.low += bin << shift;
    if (bin < LAST_BIN) b.high = b.low + min(b.high - b.low, (1u << shift) - 1);
    int below = b.dropped - (int)(found >> 16);
    b.held = min((int)(found & 0xffff), b.held - below), b.dropped -= below;
}

/* Brackets the best `keep` entries, until the whole bracket is kept or all of it ties. None has a rank
 * below `floor`. The team's scratch holds 4 * CHUNKS words for each thread. */
template <int CHUNKS, int WARPS>
FV_DEVICE fv_bracket fv_list_search(fv_team<WARPS> &team, const fv_list &list, int keep, uint32_t floor) {
    constexpr uint32_t STEP = 128 * CHUNKS * WARPS;
    static_assert(FV_LIST_STEP % STEP == 0, "a step would run past the list");
    /* Whole steps need no masks. NaN at the end loses to every entry. */
    int padded = (int)((list.count + STEP - 1) / STEP * STEP);
#pragma unroll 1
    for (int i = list.count + team.thread; i < padded; i += 32 * WARPS)
        list.scores[i] = NAN, list.ids[i] = FV_DEAD;
    fv_team_sync(team);
    int held = floor ? list.count : padded;
    fv_bracket b = {floor, fv_score_rank(INFINITY), held, list.count > keep ? held - keep : 0};
    /* Above a floor, the answer is nearly always within a factor of 4. */
    uint32_t likely = floor ? (1u << 24) - 1 : UINT32_MAX;
    for (; b.dropped > 0 && b.low < b.high; likely = UINT32_MAX)
        fv_bracket_narrow<CHUNKS>(team, list, b, 32 - __clz((int)(min(b.high - b.low, likely) / STEP)),
                                  floor > fv_score_rank(0.0f));
    return b;
}

/* Drops the ties of a step beyond the first `wanted`, and counts those that it has off `wanted`. */
template <int CHUNKS, int WARPS>
FV_DEVICE uint32_t fv_first_ties(fv_team<WARPS> &team, uint32_t ties, int &wanted) {
    int before[CHUNKS];
    int total = fv_step_number(team, ties, before);
#pragma unroll
    for (int i = 0; i < 4 * CHUNKS; i++)
        if (ties >> i & 1 && before[i / 4]++ >= wanted) ties ^= 1u << i;
    wanted -= total;
    return ties;
}

/* Writes the entries that a search chose, in order, and returns their number. `ids` and `scores` may be the
 * list's own, and `scores` may be NULL. With `names`, id i is written as names[i]. */
template <int CHUNKS, int WARPS>
FV_DEVICE int fv_list_move(fv_team<WARPS> &team, const fv_list &list, fv_bracket b, int32_t *ids,
                           float *scores, const int32_t *names) {
    int moved = 0, ties = b.held - b.dropped;
#pragma unroll 1
    for (int base = 0; base < list.count; base += 128 * CHUNKS * WARPS) {
        int first = base + fv_step_start<CHUNKS>(team), before[CHUNKS];
        float own_scores[4 * CHUNKS];
        int32_t own_ids[4 * CHUNKS];
        fv_read_chunks<CHUNKS>(own_scores, list.scores + first);
        fv_read_chunks<CHUNKS>(own_ids, list.ids + first);
        uint32_t mask = fv_step_mask<CHUNKS>(first, {0, list.count}) & fv_mask_reaching(own_scores, b.low);
        if (b.dropped > 0) {
            uint32_t above = mask & fv_mask_reaching(own_scores, b.low + 1);
            mask = above | fv_first_ties<CHUNKS>(team, mask & ~above, ties);
        }
        /* Numbering holds the team until all of it has read this step, and no write goes beyond the step. */
        int total = fv_step_number(team, mask, before);
        __syncwarp();
#pragma unroll
        for (int i = 0; i < 4 * CHUNKS; i++)
            if (names && mask >> i & 1) own_ids[i] = names[own_ids[i]];
        if (scores)
            fv_list_append<true>({scores, ids, moved}, before, own_ids, own_scores, mask);
        else
            fv_list_append<false>({NULL, ids, moved}, before, own_ids, own_scores, mask);
        moved += total;
    }
    return moved;
}
