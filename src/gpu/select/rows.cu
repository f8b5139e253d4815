/* Selection from rows of scores in memory. A block is one team, owns one part of a row, and keeps its list in
 * shared memory. It reads a sample, then the part once, and once more if the guess was too high. */
#include "gpu/select/rows.h"

#include "gpu/select/selector.cuh"

enum { WARPS = 8, THREADS = 32 * WARPS, STEP = WARPS * FV_WARP_STEP };

struct rows_params {
    fv_tensor scores, starts, ends;
    const int32_t *names; /* in a merge: the id of each score, FV_DEAD where there is none */
    fv_split split;
    bool needs_scores;
    bool lowers, restores; /* for `signed_zeros`: the scores that come in, and those that go out */
    int capacity, guess_place;
};

struct rows_shared {
    uint32_t bins[FV_LIST_STEP], words[2 * WARPS];
    /* The list follows. */
};

/* Offers the numbers of a strand that lie in the range. Number i has the id i + origin. */
FV_DEVICE void offer_range(fv_selector<WARPS> &s, const fv_strand &from, fv_range range, int origin,
                           const int32_t *names, bool lowers) {
    int start = fv_step_start<FV_STEP_CHUNKS>(s.team);
    uint32_t bits[FV_STEP_VALUES] = {}, mask = 0;
    /* Each turn loads the next step while it offers this one. */
    for (int base = -STEP; base < range.end; base += STEP) {
        float scores[FV_STEP_VALUES];
        fv_step_floats(scores, bits, from.dtype);
        uint32_t offered = mask;
        int first = base + start;
        mask = fv_step_mask<FV_STEP_CHUNKS>(first + STEP, range);
        fv_step_load(bits, from, first + STEP, mask);
        if (base < 0) continue;
        /* Most rows soon have a cut-off that no negative score reaches. */
        if (lowers && s.cutoff <= fv_score_rank(0.0f)) {
#pragma unroll
            for (float &score : scores) score = fv_lowered_score(score);
        }
        if (names) {
            /* Only -inf can be a part's padding. */
            uint32_t lowest = offered & ~fv_mask_reaching(scores, fv_score_rank(-INFINITY) + 1);
            for (; lowest; lowest &= lowest - 1) {
                int i = __ffs((int)lowest) - 1;
                if (names[first + origin + fv_step_offset(i)] == FV_DEAD) offered ^= 1u << i;
            }
        }
        fv_selector_offer(s, scores, first + origin, offered);
    }
}

FV_DEVICE void restore_scores(const fv_selection &out, int64_t row) {
    __syncthreads();
    float *scores = (float *)out.scores.data + row * out.scores.shape[1];
    int count = ((const int32_t *)out.lengths.data)[row];
#pragma unroll 1
    for (int i = (int)threadIdx.x; i < count; i += THREADS) scores[i] = fv_restored_score(scores[i]);
}

template <int TYPE, bool MERGE>
FV_KERNEL(THREADS, MERGE ? 2 : 3)
select_rows(FV_PARAMS(rows_params) p) {
    rows_shared *shared = (rows_shared *)fv_shared_memory();
    fv_team<WARPS> team = {(int)threadIdx.x, shared->bins, 1, shared->words, 0};
    fv_selector<WARPS> s = fv_selector_over(team, (float *)(shared + 1), p.capacity, p.capacity);
    int topk = (int)p.split.out.indices.shape[1], part = (int)blockIdx.x % p.split.parts;
    int64_t row = blockIdx.x / p.split.parts;
    fv_range whole = fv_row_range(&p.starts, &p.ends, row, p.scores.shape[1]);
    fv_range range = fv_range_part(whole, part, p.split.parts);
    if (topk == 0) return fv_selection_pad(s.team, p.split.out, blockIdx.x, 0);
    if (whole.end - whole.start <= topk && !p.needs_scores)
        return fv_selection_all(s.team, p.split.out, blockIdx.x, range);

    /* Number the scores from an aligned address, at most 3 elements before the first. */
    int bytes = fv_dtype_bytes(TYPE), length = range.end - range.start;
    int64_t stride = p.scores.stride[1];
    const char *data =
        (const char *)p.scores.data + (row * p.scores.stride[0] + range.start * stride) * bytes;
    int skipped = stride == 1 ? (int)((uintptr_t)data >> bytes / 2 & 3) : 0;
    const int32_t *names = MERGE ? p.names + row * p.scores.shape[1] : NULL;

    /* Memory comes in sectors anyway, so the samples are whole chunks. */
    bool sampling = length > p.capacity;
    uint32_t guess = 0;
    for (;;) {
        fv_strand from = fv_make_strand(data - (ptrdiff_t)skipped * bytes, TYPE, stride,
                                        sampling ? 4 * FV_SAMPLE_STRIDE : 4);
        int end = sampling ? length / (4 * FV_SAMPLE_STRIDE) * 4 : skipped + length;
        fv_selector_reset(s, sampling ? p.guess_place : topk, guess);
        offer_range(s, from, {skipped, end}, range.start - skipped, sampling ? NULL : names,
                    !MERGE && p.lowers);
        fv_bracket best = fv_selector_best(s);
        if (!sampling && !(guess && fv_selector_starved(s, length))) {
            fv_selector_write(s, best, p.split.out, blockIdx.x, names);
            /* No negative score was kept if the worst is above zero. */
            if (p.restores && best.low < fv_score_rank(0.0f)) restore_scores(p.split.out, blockIdx.x);
            return;
        }
        guess = sampling ? best.low : 0;
        sampling = false;
    }
}

static fv_status launch(void (*kernel)(rows_params), rows_params &p, const fv_call *call) {
    int topk = (int)p.split.out.indices.shape[1];
    p.capacity = fv_list_capacity(topk, STEP);
    p.guess_place = fv_guess_place(topk);
    return fv_launch(kernel, p.scores.shape[0] * p.split.parts, THREADS,
                     sizeof(rows_shared) + (size_t)p.capacity * FV_ENTRY_BYTES, call, p);
}

static fv_status select_parts(const fv_topk_args *a, const fv_split *split, const fv_call *call) {
    rows_params p = {a->scores, a->starts, a->lengths, NULL, *split, fv_present(&a->out.scores)};
    p.lowers = a->signed_zeros;
    p.restores = p.lowers && p.needs_scores && split->parts == 1;
    if (a->scores.dtype == FV_FLOAT32) return launch(select_rows<FV_FLOAT32, false>, p, call);
    if (a->scores.dtype == FV_BFLOAT16) return launch(select_rows<FV_BFLOAT16, false>, p, call);
    return launch(select_rows<FV_FLOAT16, false>, p, call);
}

static fv_status merge(const fv_split *split, const fv_selection *out, bool lowered, const fv_call *call) {
    if (split->parts == 1) return FV_OK;
    int64_t shape[] = {out->indices.shape[0], split->parts * out->indices.shape[1]};
    fv_tensor scores = fv_contiguous(split->out.scores.data, FV_FLOAT32, call->device.index, 2, shape);
    rows_params p = {scores, {}, {}, (const int32_t *)split->out.indices.data, {1, *out}, true};
    p.restores = lowered && fv_present(&out->scores);
    return launch(select_rows<FV_FLOAT32, true>, p, call);
}

fv_status fv_merge_parts(const fv_split *split, const fv_selection *out, const fv_call *call) {
    return merge(split, out, false, call);
}

int fv_count_parts(int64_t items, int64_t at_once, int64_t keys, int64_t overhead, int64_t most) {
    int best = 1;
    double soonest = INFINITY;
    most = items < 4 * at_once ? fv_min(fv_min(most, at_once), keys / overhead) : 1;
    for (int parts = 1; parts <= most; parts++) {
        /* The merge reads every part's selection, at a small fraction of the cost of making it. */
        double merge = parts == 1 ? 0 : (double)overhead * (1 + parts / 16.0);
        int64_t part_cost = keys / parts + overhead;
        double time = (double)fv_ceil_div(items * parts, at_once) * (double)part_cost + merge;
        if (time < soonest) best = parts, soonest = time;
    }
    return best;
}

int64_t fv_most_parts(const fv_selection *out, int64_t bytes) {
    int64_t slots = fv_element_count(&out->indices);
    return slots ? bytes / FV_ENTRY_BYTES / (slots + out->indices.shape[0]) : 1;
}

fv_split fv_split_rows(const fv_selection *out, int parts, fv_arena *arena) {
    if (parts == 1) return {1, *out};
    int64_t shape[] = {out->indices.shape[0] * parts, out->indices.shape[1]};
    int32_t device = out->indices.device;
    fv_split split = {parts, {}};
    split.out.indices =
        fv_contiguous(fv_arena_take(arena, 4 * shape[0] * shape[1]), FV_INT32, device, 2, shape);
    split.out.scores =
        fv_contiguous(fv_arena_take(arena, 4 * shape[0] * shape[1]), FV_FLOAT32, device, 2, shape);
    split.out.lengths = fv_contiguous(fv_arena_take(arena, 4 * shape[0]), FV_INT32, device, 1, shape);
    return split;
}

static fv_split split_given(const fv_topk_args *a, const fv_device *device, fv_arena *arena) {
    /* Two blocks on each multiprocessor already use most of the memory's bandwidth. */
    int64_t overhead = 8192 + 4 * a->out.indices.shape[1];
    int parts = fv_count_parts(a->scores.shape[0], 2 * (int64_t)device->processors, a->scores.shape[1],
                               overhead, fv_most_parts(&a->out, FV_SELECT_PART_BYTES));
    return fv_split_rows(&a->out, parts, arena);
}

size_t fv_select_workspace(const void *args, const fv_device *device) {
    fv_arena arena = {NULL, 0};
    split_given((const fv_topk_args *)args, device, &arena);
    return arena.used;
}

fv_status fv_select(const void *args, const fv_call *call) {
    const fv_topk_args *a = (const fv_topk_args *)args;
    fv_arena arena = {call->work, 0};
    fv_split split = split_given(a, &call->device, &arena);
    FV_TRY(select_parts(a, &split, call));
    return merge(&split, &a->out, a->signed_zeros, call);
}
