/* The indexer's backward at given slots. A block is one warpgroup, and takes 64 rows of q: one token's heads
 * or, with 32 heads or fewer, two neighbouring tokens'. It goes over their keys in tiles of 64:
 *
 *     dots = q * keys'        u = weight * d_score where dots > 0        dq += u * keys        dk' = q' * u
 *
 * The adds into dk bind it, and several blocks share a multiprocessor so that one is always adding.
 *
 * Shared    q 16 KiB, reused for dq; keys[2] 32 KiB, reused for dk; u 8 KiB; the list 18 KiB
 * Numerics  u is rounded to 16 bits, after a power of two has brought the block's largest near 2^15. For dq
 *           it has a second part, of what that leaves out. */
#pragma once

#include "gpu/ptx/sync.cuh"
#include "gpu/tile/remainder.cuh"
#include "gpu/tile/warp_product.cuh"
#include "ops/slot_scores_backward/gpu_adds.cuh"

enum { RESIDENT_BLOCKS = 3 };

struct backward_shared {
    char q[PANELS][FV_PANEL_BYTES];
    char keys[2][PANELS][FV_PANEL_BYTES];
    char u[FV_PANEL_BYTES];
    key_list list;
    uint32_t peaks[3][4]; /* of each half's d_scores, and of u: one from each warp */
};
static_assert(RESIDENT_BLOCKS * (sizeof(backward_shared) + 1024) <= 228 * 1024,
              "must share a Hopper multiprocessor");

struct backward_params {
    row_groups groups;
    fv_key_sums sums;
    int32_t wave; /* the blocks that run at once, if they are to keep in step. Otherwise 0 */
};

FV_DEVICE own_slots read_half(const backward_params *p, int first, int half, int length) {
    return read_slots<OWN_SLOTS>(&p->groups.a, token_of(own_group(&p->groups), half),
                                 p->groups.two_tokens ? first : first + half * HALF_SLOTS, length);
}

FV_DEVICE int window_step(const backward_params *p) {
    return p->groups.two_tokens ? HALF_SLOTS : WINDOW_SLOTS;
}

/* Finds each half's largest d_score. A half whose peak is 0 takes no part, and its q is never read. */
FV_DEVICE void measure_halves(const backward_params *p, backward_shared *sh, const int (&lengths)[2]) {
    uint32_t peaks[2] = {};
#pragma unroll 2
    for (int first = 0; first < max(lengths[0], lengths[1]); first += window_step(p)) {
#pragma unroll
        for (int half = 0; half < 2; half++) {
            own_slots own = read_half(p, first, half, lengths[half]);
#pragma unroll
            for (int i = 0; i < OWN_SLOTS; i++)
                if (own.keys[i] != FV_DEAD) peaks[half] = max(peaks[half], magnitude(own.gradients[i]));
        }
    }
    if (!p->groups.two_tokens) peaks[0] = peaks[1] = max(peaks[0], peaks[1]);
    offer_peak(sh->peaks[0], peaks[0]), offer_peak(sh->peaks[1], peaks[1]);
    __syncthreads();
}

/* A thread's share of the block's rows. */
struct row_state {
    float dq[PANELS][32], weights[2], d_weights[2], unboost;
};

/* Whether all that this thread copied of q is finite. */
template <int TYPE>
FV_DEVICE bool has_finite_queries(const backward_shared *sh) {
    fv_copy_commit();
    fv_copy_wait<0>();
    uint32_t zeros = 0;
#pragma unroll
    for (int i = 0; i < PANELS * FV_GATHER_ROWS; i++) {
        uint4 c =
            *(const uint4 *)&sh->q[i % PANELS][fv_swizzle(fv_gather_row(i / PANELS), fv_gather_chunk())];
        const uint32_t pairs[4] = {c.x, c.y, c.z, c.w};
#pragma unroll
        for (uint32_t pair : pairs) zeros = fv_fma_pairs<TYPE>(pair, 0, zeros);
    }
    return !zeros;
}

/* Loads q, and the weights with the factor and the boost in them. Returns false if there are two tokens, and
 * any of those or of their d_scores is not finite. */
template <int TYPE>
FV_DEVICE bool load_rows(const backward_params *p, backward_shared *sh, row_state *s) {
    load_queries(own_group(&p->groups), sh->q[0], !!peak_of(sh->peaks[0]) + 2 * !!peak_of(sh->peaks[1]));
    float peak = __uint_as_float(peak_of(sh->peaks[own_half()]));
#pragma unroll
    for (int i = 0; i < 2; i++) s->weights[i] = peak != 0 ? weight_of(own_group(&p->groups), i) : 0.0f;
    uint32_t largest = max(magnitude(s->weights[0] * peak), magnitude(s->weights[1] * peak));
    bool finite = largest < magnitude(INFINITY);
    offer_peak(sh->peaks[2], finite ? largest : 0);
    bool spoiled = __syncthreads_or(p->groups.two_tokens && !(has_finite_queries<TYPE>(sh) && finite));
    int shift = shift_for(peak_of(sh->peaks[2]), 14);
#pragma unroll
    for (int i = 0; i < 2; i++) s->weights[i] *= power_of_two(shift);
    s->unboost = power_of_two(-shift);
    return !spoiled;
}

FV_DEVICE void load_keys(const fv_tensor *k, backward_shared *sh, int tile) {
    fv_row_sources rows;
#pragma unroll
    for (int i = 0; i < FV_GATHER_ROWS; i++) {
        uint32_t key = sh->list.keys[tile * FV_TILE_ROWS + entry_of(fv_gather_row(0)) + 16 * i];
        fv_set_source(&rows, i, (const char *)k->data, (uint32_t)(2 * k->stride[0]),
                      (int32_t)(key & INT32_MAX));
    }
    fv_gather<0, PANELS>(fv_shared_address(sh->keys[tile % 2]), rows);
    fv_copy_commit();
}

template <int TYPE, bool HOPPER>
FV_DEVICE void add_to_dq(float (&dq)[PANELS][32], const float (&u)[32], const fv_fragment &rounded,
                         uint32_t keys) {
    if constexpr (HOPPER) {
        fv_wgmma_fence();
        start_dq<TYPE>(dq, rounded, keys);
        fv_fragment remainders = fv_fragment_remainders<TYPE>(u, rounded);
        fv_wgmma_fence();
        start_dq<TYPE>(dq, remainders, keys);
    } else {
        fv_warp_mix<TYPE>((float(&)[16][4])dq, rounded, keys, FV_PANEL_BYTES);
        fv_warp_mix<TYPE>((float(&)[16][4])dq, fv_fragment_remainders<TYPE>(u, rounded), keys,
                          FV_PANEL_BYTES);
    }
    fv_end_products<HOPPER>();
#pragma unroll
    for (int i = 0; i < PANELS; i++) fv_wgmma_pin(dq[i]);
}

template <int TYPE, bool HOPPER>
FV_DEVICE void run_list(const backward_params *p, backward_shared *sh, int count, bool repeatable, bool adds,
                        row_state *s) {
    uint32_t q = fv_shared_address(sh->q), u = fv_shared_address(sh->u);
    load_keys(&p->groups.a.in.k, sh, 0);
    if (repeatable) list_scales(&sh->list, count, &p->sums);
    for (int tile = 0, first = 0; first < count; tile++, first += FV_TILE_ROWS) {
        uint32_t keys = fv_shared_address(sh->keys[tile % 2]);
        fv_copy_wait<0>();
        __syncthreads(); /* and every warp is done with u and the other stage */
        if (first + FV_TILE_ROWS < count) load_keys(&p->groups.a.in.k, sh, tile + 1);

        float dots[32];
        fv_begin_products<HOPPER>();
#pragma unroll
        for (int i = 0; i < PANELS; i++)
            fv_panel_product<TYPE, HOPPER, false, false>(dots, q + i * FV_PANEL_BYTES,
                                                         keys + i * FV_PANEL_BYTES, i > 0);
        fv_end_products<HOPPER>();
        fv_wgmma_pin(dots);
        differentiate(dots, &sh->list.gradients[own_half()][first], s->d_weights);
#pragma unroll
        for (int e = 0; e < 32; e++) dots[e] *= s->weights[e / 2 % 2];
        fv_fragment rounded = fv_round_fragment<TYPE>(dots);
        fv_store_band<HOPPER>(sh->u, rounded);
        if constexpr (HOPPER) fv_fence_async_shared();
        add_to_dq<TYPE, HOPPER>(s->dq, dots, rounded, keys);
        __syncthreads(); /* u is whole, and the keys are done with */
        if (!adds) continue;

        float dk[PANELS][32];
        fv_begin_products<HOPPER>();
#pragma unroll
        for (int i = 0; i < PANELS; i++)
            fv_panel_product<TYPE, HOPPER, true, true>(dk[i], q + i * FV_PANEL_BYTES, u, false);
        fv_end_products<HOPPER>();
#pragma unroll
        for (int i = 0; i < PANELS; i++) fv_wgmma_pin(dk[i]);
        add_tile<HOPPER>(&p->sums, repeatable, dk, s->unboost, &sh->list, first, count,
                         sh->keys[tile % 2][0]);
    }
}

template <int TYPE, bool HOPPER>
FV_DEVICE void finish_rows(const backward_params *p, backward_shared *sh, row_state *s, unsigned halves) {
    bool active = peak_of(sh->peaks[own_half()]);
#pragma unroll
    for (int e = 0; e < PANELS * 32; e++)
        s->dq[e / 32][e % 32] = active ? s->dq[e / 32][e % 32] * s->unboost : 0.0f;
#pragma unroll
    for (int i = 0; i < 2; i++)
        s->d_weights[i] = active ? s->d_weights[i] * factor_of(own_group(&p->groups), own_half()) : 0.0f;
    __syncthreads(); /* every warp is done with q */
    write_rows<TYPE, HOPPER>(own_group(&p->groups), sh->q, s->dq, s->d_weights, halves);
}

/* The slot at which a block starts its round of a row. With ascending ids, blocks that are at the same slots
 * add to the same part of dk, which then stays in L2. Blocks start at a steady rate, so a block's place in
 * its wave tells how far the others have come. The first wave waits, to start at that rate too. */
FV_DEVICE int join_wave(const backward_params *p, int length) {
    constexpr float MICROSECONDS_PER_SLOT = 0.044f; /* a little less than a wave's adds take */
    if (!p->wave) return 0;
    float behind = (float)(blockIdx.x % p->wave) / (float)p->wave * (float)length;
    if ((int)blockIdx.x < p->wave)
#pragma unroll 1
        for (int turns = (int)(behind * MICROSECONDS_PER_SLOT) * (p->groups.two_tokens ? 2 : 1); turns > 0;
             turns--)
            __nanosleep(1000);
    int start = ((int)behind + HALF_SLOTS / 2) / HALF_SLOTS * HALF_SLOTS;
    return start < length ? start : 0;
}

template <int TYPE, bool HOPPER>
FV_DEVICE void run_slots(const backward_params *p, backward_shared *sh, const int (&lengths)[2],
                         bool repeatable, bool adds, row_state *s) {
    int longest = max(lengths[0], lengths[1]), start = join_wave(p, longest);
    for (int first = start, end = longest; first < end;) {
        own_slots halves[2] = {read_half(p, first, 0, min(lengths[0], end)),
                               read_half(p, first, 1, min(lengths[1], end))};
        int count = fv_uniform(make_list(&sh->list, halves[0], halves[1], p->groups.two_tokens));
        if (count) run_list<TYPE, HOPPER>(p, sh, count, repeatable, adds, s);
        first += window_step(p);
        if (first >= longest && end == longest) first = 0, end = start;
    }
}

/* Hopper's has too few registers for both kinds of sums, so one without INTEGERS leaves those out.
 *
 * Two tokens go one after the other if a number is not finite, as zero times that would reach the other. A
 * key's shows only at the end. It does no harm to dk, so the tokens then go again without adds. */
template <int TYPE, bool HOPPER, bool INTEGERS>
FV_KERNEL(FV_WARPGROUP, HOPPER ? RESIDENT_BLOCKS : 2)
slot_scores_backward(FV_PARAMS(backward_params) p) {
    auto *sh = (backward_shared *)(HOPPER ? fv_fixed_shared_memory() : fv_shared_memory());
    if (fv_round_is_idle(&p.sums)) return;
    bool adds = true;
#pragma unroll 1
    for (unsigned halves = BOTH_HALVES;; halves--) {
        const int lengths[2] = {halves & FIRST_HALF ? length_of(own_group(&p.groups), 0) : 0,
                                halves & SECOND_HALF ? length_of(own_group(&p.groups), 1) : 0};
        measure_halves(&p, sh, lengths);
        row_state s = {};
        if (peak_of(sh->peaks[0]) || peak_of(sh->peaks[1])) {
            if (!load_rows<TYPE>(&p, sh, &s) && halves == BOTH_HALVES) continue;
            run_slots<TYPE, HOPPER>(&p, sh, lengths, INTEGERS && (HOPPER || fv_is_repeatable(&p.sums)), adds,
                                    &s);
        }
        if (p.groups.two_tokens && halves == BOTH_HALVES && any_not_finite(s.d_weights)) {
            adds = false;
            continue;
        }
        finish_rows<TYPE, HOPPER>(&p, sh, &s, halves);
        if (halves != SECOND_HALF) return;
    }
}

static size_t workspace(const void *args, const fv_device *) {
    fv_arena arena = {NULL, 0};
    fv_take_dk_sums(&arena, (const fv_slot_scores_backward_args *)args);
    return arena.used;
}

/* Keeping in step pays where k and the sums outgrow L2, and there are several waves. */
static int32_t wave_of(const fv_key_sums *sums, int64_t blocks, const fv_device *device) {
    int32_t wave = RESIDENT_BLOCKS * device->processors;
    bool large = sums->elements * (int64_t)(sizeof(float) + sizeof(uint16_t)) > device->cache_bytes;
    return large && blocks >= 3 * (int64_t)wave ? wave : 0;
}

template <bool HOPPER>
static fv_status run(const void *args, const fv_call *call) {
    static void (*const kernels[2][2])(backward_params) = {
        {slot_scores_backward<FV_BFLOAT16, HOPPER, !HOPPER>, slot_scores_backward<FV_BFLOAT16, HOPPER, true>},
        {slot_scores_backward<FV_FLOAT16, HOPPER, !HOPPER>, slot_scores_backward<FV_FLOAT16, HOPPER, true>}};
    const auto *a = (const fv_slot_scores_backward_args *)args;
    fv_arena arena = {call->work, 0};
    backward_params p = {groups_of(a), fv_take_dk_sums(&arena, a)};
    int64_t blocks = count_groups(&p.groups);
    if (HOPPER) p.wave = wave_of(&p.sums, blocks, &call->device);
    auto kernel = kernels[a->in.q.dtype == FV_FLOAT16][fv_is_repeatable(&p.sums)];
    for (int round = 0; round < p.sums.rounds; round++) {
        FV_TRY(fv_start_dk_round(&p.sums, a, round, call));
        FV_TRY(fv_launch(kernel, blocks, FV_WARPGROUP, sizeof(backward_shared), call, p));
    }
    return fv_finish_dk(&p.sums, &a->dk, call);
}
