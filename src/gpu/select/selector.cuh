/* Exact selection from scores that arrive in the order of their ids. docs/selection.md explains the design.
 *
 * A team appends each score that reaches the cut-off to a list, which therefore stays in the order of ids.
 * When the list is full, and at the end, it is pruned to the best `keep`, and the cut-off rises. */
#pragma once

#include "gpu/select/list.cuh"

/* A guess at the cut-off comes from one score in this many. A prime, so as not to keep step with a period in
 * the data. */
enum { FV_SAMPLE_STRIDE = 47 };

/* Room for a step after pruning, and for what a guess lets through. */
FV_RULE int fv_list_capacity(int topk, int step) {
    return (int)fv_round_up(topk + fv_max(step, topk + 2048), FV_LIST_STEP);
}

/* Which of the samples, counted from the best, is the guess. The number of samples among a row's best `topk`
 * is about Poisson, and reaches this for fewer than one row in a million. */
FV_RULE int fv_guess_place(int topk) {
    float mean = (float)topk / FV_SAMPLE_STRIDE;
    return (int)(mean + 4.75f * sqrtf(mean)) + 6;
}

template <int WARPS>
struct fv_selector {
    fv_team<WARPS> team;
    fv_list list;
    int capacity, keep;
    uint32_t cutoff; /* the lowest rank that gets in; after a pruning, entries may have the one below */
};

/* The list's scores start at `memory`, and its ids `distance` words further on. */
template <int WARPS>
FV_DEVICE fv_selector<WARPS> fv_selector_over(const fv_team<WARPS> &team, float *memory, int distance,
                                              int capacity) {
    return {team, {memory, (int32_t *)memory + distance}, capacity};
}

template <int WARPS>
FV_DEVICE void fv_selector_reset(fv_selector<WARPS> &s, int keep, uint32_t cutoff) {
    s.keep = keep, s.list.count = 0, s.cutoff = cutoff;
}

/* No entry has a lower rank. */
template <int WARPS>
FV_DEVICE uint32_t fv_selector_floor(const fv_selector<WARPS> &s) {
    return max(s.cutoff, 1u) - 1;
}

/* The chunks in a step over the list, when registers are free and when a step of scores occupies them. */
FV_DEVICE constexpr int fv_wide_chunks(int warps) { return warps > 2 ? FV_LIST_STEP / 128 / warps : 4; }
FV_DEVICE constexpr int fv_narrow_chunks(int warps) { return (fv_wide_chunks(warps) + 1) / 2; }

/* Offers the masked scores of a step. This thread's first has the id `first`. GLOBAL is where the list lies.
 */
template <bool GLOBAL = false, int WARPS>
FV_DEVICE void fv_selector_offer(fv_selector<WARPS> &s, const float (&scores)[FV_STEP_VALUES], int first,
                                 uint32_t mask) {
    fv_list &list = s.list;
    int before[FV_STEP_CHUNKS], total;
    for (;;) {
        mask &= fv_mask_reaching(scores, s.cutoff);
        total = fv_step_number(s.team, mask, before);
        if (__builtin_expect(list.count + total <= s.capacity, 1)) break;
        constexpr int CHUNKS = fv_narrow_chunks(WARPS);
        fv_bracket best = fv_list_search<CHUNKS>(s.team, list, s.keep, fv_selector_floor(s));
        list.count = fv_list_move<CHUNKS>(s.team, list, best, list.ids, list.scores, NULL);
        /* A later score that only ties has a higher id, and loses. */
        s.cutoff = best.low + 1;
    }
    if constexpr (GLOBAL) {
        fv_global_append(list, before, first, scores, mask);
    } else {
        int32_t ids[FV_STEP_VALUES];
#pragma unroll
        for (int i = 0; i < FV_STEP_VALUES; i++) ids[i] = first + fv_step_offset(i);
        fv_list_append<true>(list, before, ids, scores, mask);
    }
    list.count += total;
}

/* Brackets the best `keep` of all that was offered. Its low end is the guess, if those were the samples. */
template <int WARPS>
FV_DEVICE fv_bracket fv_selector_best(fv_selector<WARPS> &s) {
    return fv_list_search<fv_wide_chunks(WARPS)>(s.team, s.list, s.keep, fv_selector_floor(s));
}

/* Whether a guess let too few of the row's `length` scores in. The row must then be offered again. */
template <int WARPS>
FV_DEVICE bool fv_selector_starved(const fv_selector<WARPS> &s, int length) {
    return s.list.count < min(s.keep, length);
}

/* Completes a row of the output whose first `count` slots are written. */
template <int WARPS>
FV_DEVICE void fv_selection_pad(const fv_team<WARPS> &team, const fv_selection &out, int64_t row, int count) {
    int64_t topk = out.indices.shape[1];
#pragma unroll 1
    for (int i = count + team.thread; i < topk; i += 32 * WARPS) {
        ((int32_t *)out.indices.data)[row * topk + i] = FV_DEAD;
        if (fv_present(&out.scores)) ((float *)out.scores.data)[row * topk + i] = -INFINITY;
    }
    if (team.thread == 0) ((int32_t *)out.lengths.data)[row] = count;
}

/* Selects a whole range, of at most topk ids, whose scores are not asked for. */
template <int WARPS>
FV_DEVICE void fv_selection_all(const fv_team<WARPS> &team, const fv_selection &out, int64_t row,
                                fv_range range) {
    int count = range.end - range.start;
#pragma unroll 1
    for (int i = team.thread; i < count; i += 32 * WARPS) {
        int64_t slot = row * out.indices.shape[1] + i;
        ((int32_t *)out.indices.data)[slot] = range.start + i;
        /* A part's scores are read by the merge, which keeps these ids whatever they are. */
        if (fv_present(&out.scores)) ((float *)out.scores.data)[slot] = 0.0f;
    }
    fv_selection_pad(team, out, row, count);
}

/* Writes the best as a row of the output. With `names`, id i stands for names[i]. */
template <int WARPS>
FV_DEVICE void fv_selector_write(fv_selector<WARPS> &s, fv_bracket best, const fv_selection &out, int64_t row,
                                 const int32_t *names) {
    int64_t start = row * out.indices.shape[1];
    float *scores = fv_present(&out.scores) ? (float *)out.scores.data + start : NULL;
    int count = fv_list_move<fv_wide_chunks(WARPS)>(s.team, s.list, best, (int32_t *)out.indices.data + start,
                                                    scores, names);
    fv_selection_pad(s.team, out, row, count);
}

/* Part `part` of `parts` nearly equal ones. */
FV_DEVICE fv_range fv_range_part(fv_range range, int part, int parts) {
    int length = range.end - range.start;
    int64_t size = ((length + parts - 1) / parts + 63) & ~63;
    return {range.start + (int)fv_min(part * size, length),
            range.start + (int)fv_min((part + 1) * size, length)};
}
