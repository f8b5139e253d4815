/* Exact selection from scores that arrive in the order of their ids. docs/selection.md explains the design.
 *
 * A team appends each score that reaches the cut-off to a list, which therefore stays in the order of ids.
 * When the list is full, and at the end, it is pruned to the best `keep`, and the cut-off rises. */
#pragma once

#include "gpu/select/step.cuh"
#include "rules/order.h"

/* A guess at the cut-off comes from one score in this many. A prime, so as not to keep step with a period in
 * the data. */
enum { FV_SAMPLE_STRIDE = 47 };

typedef struct __align__(8) {
    float score;
    int32_t id;
}
fv_candidate;

/* Room for a step after pruning, and for what a guess lets through. */
FV_RULE int fv_list_capacity(int topk, int step) {
    return (int)fv_round_up(topk + fv_max(step, topk + 2048), 4);
}

/* Which of the samples, counted from the best, is the guess. The number of samples among a row's best `topk`
 * is about Poisson, and reaches this for fewer than one row in a million. */
FV_RULE int fv_guess_place(int topk) {
    float mean = (float)topk / FV_SAMPLE_STRIDE;
    return (int)(mean + 4.75f * sqrtf(mean)) + 6;
}

/* Pruning reads CHUNKS chunks of the list at a time, and counts into 4 * CHUNKS bins for each thread. */
template <int WARPS, int CHUNKS>
struct fv_selector {
    fv_team<WARPS> team;
    fv_candidate *list; /* in global or shared memory, on a 16-byte boundary */
    uint32_t *bins;     /* shared memory, on a 16-byte boundary; free between calls */
    int capacity, keep, count;
    uint32_t cutoff; /* the lowest rank that gets in */
};

template <int WARPS, int CHUNKS>
FV_DEVICE void fv_selector_reset(fv_selector<WARPS, CHUNKS> &s, int keep, uint32_t cutoff) {
    s.keep = keep, s.count = 0, s.cutoff = cutoff;
}

/* Reads this thread's candidates in the step of the list at `base`, and returns which of them exist. */
template <int WARPS, int CHUNKS>
FV_DEVICE uint32_t fv_selector_read(const fv_selector<WARPS, CHUNKS> &s, int base,
                                    fv_candidate (&read)[4 * CHUNKS]) {
    int first = base + fv_step_start<CHUNKS>(s.team);
#pragma unroll
    for (int i = 0; i < 4 * CHUNKS; i += 2) {
        uint4 two = *(const uint4 *)(s.list + min(first + fv_step_offset(i), (s.count - 1) & ~1));
        read[i] = {__uint_as_float(two.x), (int32_t)two.y};
        read[i + 1] = {__uint_as_float(two.z), (int32_t)two.w};
    }
    return fv_step_mask<CHUNKS>(first, {0, s.count});
}

/* The ranks from `low` to `high` include the worst candidate to be kept. `wanted` of the `held` candidates
 * that have them are kept, with all those above. */
typedef struct {
    uint32_t low, high;
    int wanted, held;
} fv_bracket;

template <int WARPS, int CHUNKS>
FV_DEVICE fv_bracket fv_bracket_all(fv_selector<WARPS, CHUNKS> &s) {
    uint32_t low = UINT32_MAX, high = 0;
    for (int base = 0; base < s.count; base += 128 * CHUNKS * WARPS) {
        fv_candidate read[4 * CHUNKS];
        uint32_t mask = fv_selector_read(s, base, read);
#pragma unroll
        for (int i = 0; i < 4 * CHUNKS; i++) {
            uint32_t rank = fv_score_rank(read[i].score);
            if (mask >> i & 1) low = min(low, rank), high = max(high, rank);
        }
    }
    low = ~fv_team_max(s.team, ~low);
    return {low, fv_team_max(s.team, high), s.keep, s.count};
}

/* Spreads the bracket over the bins, best first, and narrows it to one of them. */
template <int WARPS, int CHUNKS>
FV_DEVICE void fv_bracket_narrow(fv_selector<WARPS, CHUNKS> &s, fv_bracket &b) {
    constexpr int STEP = 128 * CHUNKS * WARPS;
    uint32_t width = b.high - b.low;
    int shift = 32 - __clz((int)(width / STEP));
    uint4 *own = (uint4 *)s.bins + s.team.thread * CHUNKS;
#pragma unroll
    for (int c = 0; c < CHUNKS; c++) own[c] = make_uint4(0, 0, 0, 0);
    fv_team_sync(s.team);
    for (int base = 0; base < s.count; base += STEP) {
        fv_candidate read[4 * CHUNKS];
        uint32_t mask = fv_selector_read(s, base, read);
#pragma unroll
        for (int i = 0; i < 4 * CHUNKS; i++) {
            uint32_t depth = b.high - fv_score_rank(read[i].score);
            if (mask >> i & 1 && depth <= width) atomicAdd(s.bins + (depth >> shift), 1u);
        }
    }
    fv_team_sync(s.team);

    uint32_t counts[4 * CHUNKS], sum = 0;
#pragma unroll
    for (int c = 0; c < CHUNKS; c++) {
        uint4 four = own[c];
        counts[4 * c] = four.x, counts[4 * c + 1] = four.y;
        counts[4 * c + 2] = four.z, counts[4 * c + 3] = four.w;
        sum += four.x + four.y + four.z + four.w;
    }
    fv_sums lanes = fv_warp_sums(sum);
    uint32_t wanted = (uint32_t)b.wanted - lanes.before - fv_team_sums(s.team, lanes.total).before;
    uint32_t bin = 0, found = 0;
#pragma unroll
    for (int i = 0; i < 4 * CHUNKS; i++) {
        if (wanted - 1 < counts[i]) bin = 4 * CHUNKS * s.team.thread + i, found = wanted << 16 | counts[i];
        wanted -= counts[i];
    }
    found = fv_team_max(s.team, found);
    b.high -= fv_team_max(s.team, bin) << shift;
    b.low = b.high - min(b.high - b.low, (1u << shift) - 1);
    b.wanted = (int)(found >> 16), b.held = (int)(found & 0xffff);
}

/* Ends when the whole bracket is wanted or all of it ties, after at most four passes. Needs count > keep. */
template <int WARPS, int CHUNKS>
FV_DEVICE fv_bracket fv_bracket_find(fv_selector<WARPS, CHUNKS> &s) {
    fv_team_sync(s.team);
    fv_bracket b = fv_bracket_all(s);
    while (b.wanted < b.held && b.low < b.high) fv_bracket_narrow(s, b);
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

/* Keeps the best `keep` candidates, in place and in order. */
template <int WARPS, int CHUNKS>
FV_DEVICE void fv_selector_prune(fv_selector<WARPS, CHUNKS> &s) {
    if (s.count <= s.keep) return;
    fv_bracket b = fv_bracket_find(s);
    bool tied = b.wanted < b.held;
    int kept = 0;
    for (int base = 0; base < s.count; base += 128 * CHUNKS * WARPS) {
        fv_candidate read[4 * CHUNKS];
        uint32_t exist = fv_selector_read(s, base, read), mask = 0;
        float lowest = fv_rank_score(b.low);
#pragma unroll
        for (int i = 0; i < 4 * CHUNKS; i++)
            if (b.low == 0 || read[i].score >= lowest) mask |= 1u << i;
        mask &= exist;
        if (tied) {
            uint32_t ties = 0;
#pragma unroll
            for (int i = 0; i < 4 * CHUNKS; i++)
                if (fv_score_rank(read[i].score) == b.low) ties |= 1u << i;
            mask = (mask & ~ties) | fv_first_ties<CHUNKS>(s.team, ties & exist, b.wanted);
        }
        /* Numbering holds the team until all of it has read this step, and no write goes beyond the step. */
        int before[CHUNKS];
        int total = fv_step_number(s.team, mask, before);
        __syncwarp();
#pragma unroll
        for (int i = 0; i < 4 * CHUNKS; i++)
            if (mask >> i & 1) s.list[kept + before[i / 4]++] = read[i];
        kept += total;
    }
    /* A later score that only ties has a higher id, and loses. */
    s.count = kept, s.cutoff = b.low + 1;
}

/* Offers the masked scores of a step. This thread's first has the id `first`. */
template <int WARPS, int CHUNKS>
FV_DEVICE void fv_selector_offer(fv_selector<WARPS, CHUNKS> &s, const float (&scores)[FV_STEP_VALUES],
                                 int first, uint32_t mask) {
    int before[FV_STEP_CHUNKS], total;
    for (;;) {
        if (s.cutoff) {
            float lowest = fv_rank_score(s.cutoff);
#pragma unroll
            for (int i = 0; i < FV_STEP_VALUES; i++)
                if (!(scores[i] >= lowest)) mask &= ~(1u << i);
        }
        total = fv_step_number(s.team, mask, before);
        if (__builtin_expect(s.count + total <= s.capacity, 1)) break;
        fv_selector_prune(s);
        fv_team_sync(s.team);
    }
#pragma unroll
    for (int c = 0; c < FV_STEP_CHUNKS; c++) {
        int at = s.count + before[c];
#pragma unroll
        for (int i = 4 * c; i < 4 * c + 4; i++)
            if (mask >> i & 1) s.list[at++] = {scores[i], first + fv_step_offset(i)};
    }
    s.count += total;
}

/* After the samples have been offered and pruned to fv_guess_place: a cut-off for the whole row. */
template <int WARPS, int CHUNKS>
FV_DEVICE uint32_t fv_selector_guess(const fv_selector<WARPS, CHUNKS> &s) {
    return s.cutoff ? s.cutoff - 1 : 0;
}

/* Whether a guess let too few of the row's `length` scores in. The row must then be offered again. */
template <int WARPS, int CHUNKS>
FV_DEVICE bool fv_selector_starved(const fv_selector<WARPS, CHUNKS> &s, int length) {
    return s.count < min(s.keep, length);
}

/* Completes a row of the output whose first `count` slots are written. */
template <int WARPS>
FV_DEVICE void fv_selection_pad(const fv_team<WARPS> &team, const fv_selection &out, int64_t row, int count) {
    int64_t topk = out.indices.shape[1];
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
    for (int i = team.thread; i < count; i += 32 * WARPS) {
        int64_t slot = row * out.indices.shape[1] + i;
        ((int32_t *)out.indices.data)[slot] = range.start + i;
        /* A part's scores are read by the merge, which keeps these ids whatever they are. */
        if (fv_present(&out.scores)) ((float *)out.scores.data)[slot] = 0.0f;
    }
    fv_selection_pad(team, out, row, count);
}

/* Writes a pruned list as a row of the output. With `names`, id i stands for names[i]. */
template <int WARPS, int CHUNKS>
FV_DEVICE void fv_selector_write(const fv_selector<WARPS, CHUNKS> &s, const fv_selection &out, int64_t row,
                                 const int32_t *names) {
    constexpr int BATCH = 4 * CHUNKS;
    int64_t start = row * out.indices.shape[1];
    fv_team_sync(s.team);
    for (int base = s.team.thread; base < s.count; base += BATCH * 32 * WARPS) {
        fv_candidate read[BATCH];
#pragma unroll
        for (int i = 0; i < BATCH; i++) read[i] = s.list[min(base + i * 32 * WARPS, s.count - 1)];
#pragma unroll
        for (int i = 0; i < BATCH; i++) {
            int slot = base + i * 32 * WARPS;
            if (slot >= s.count) break;
            ((int32_t *)out.indices.data)[start + slot] = names ? names[read[i].id] : read[i].id;
            if (fv_present(&out.scores)) ((float *)out.scores.data)[start + slot] = read[i].score;
        }
    }
    fv_selection_pad(s.team, out, row, s.count);
}

/* Part `part` of `parts` nearly equal ones. */
FV_DEVICE fv_range fv_range_part(fv_range range, int part, int parts) {
    int length = range.end - range.start;
    int64_t size = ((length + parts - 1) / parts + 63) & ~63;
    return {range.start + (int)fv_min(part * size, length),
            range.start + (int)fv_min((part + 1) * size, length)};
}
