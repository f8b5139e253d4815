/* Hopper's pass by query where the mass is given, for 32 heads or fewer. A block is one warpgroup, and takes
 * every so many groups. It sweeps each token (sm90_sweep.cuh), and then makes the loss and the records
 * without the keys.
 *
 * Each step waits for the last, so several blocks share a multiprocessor.
 *
 * Shared    q 8 KiB and keys[4] 64 KiB; later the weighted q 16 KiB and the bitmap 46 KiB */
#include "ops/slot_scores_backward/sm90_bitmap.cuh"
#include "ops/slot_scores_backward/sm90_sweep.cuh"
#include "ops/slot_scores_backward/sm90_weighted_q.cuh"

enum { MARKED_SLOTS = 16, PLACED_SLOTS = 8 }; /* by a thread at once */

struct token_state {
    fv_row_norms norms;
    int32_t length; /* after its sweep, 0 if it has no loss */
    float factor;   /* its row's times the scale, and later that of its records' gradients */
};

struct listing_shared {
    char weighted_q[PANELS][FV_PANEL_BYTES];
    key_bitmap map;
    float losses[2][4];
    uint32_t peaks[4];
    int32_t counts[4];
};

struct mass_shared {
    union {
        sweep_shared sweep;
        listing_shared listing;
    };
    token_state tokens[2];
    float weights[FV_TILE_ROWS];
};
static_assert(SWEEPING_BLOCKS * (sizeof(mass_shared) + 1024) <= 228 * 1024, "must share a multiprocessor");

struct mass_params {
    row_groups groups;
    record_batch batch;
    mass_pass pass;
};

FV_DEVICE token_slots slots_of_half(const mass_params *p, const mass_shared *sh, row_group g, int half) {
    return {g.a, token_of(g, half), half < 2 ? fv_uniform(sh->tokens[half].length) : 0,
            sh->weights + half * HEADS, p->pass.findings + ((int64_t)blockIdx.x * 2 + half) * p->pass.width};
}

/* ---- The sweeps ---- */

FV_DEVICE void prefetch_slots(const fv_slot_scores_backward_args *a, int token) {
    constexpr int LINE_SLOTS = 32;
    int slot = (int)threadIdx.x % 64 * LINE_SLOTS;
    if (slot < a->d_scores.shape[1])
        fv_prefetch(own_half() ? (const void *)(mass_of(a, token) + slot) : ids_of(a, token) + slot);
}

FV_DEVICE void prefetch_token(const fv_slot_scores_backward_args *a, int token) {
    if (token >= a->in.q.shape[0]) return;
    fv_prefetch_heads(&a->in.q, {token, 0, (int)a->in.q.shape[1]});
    prefetch_slots(a, token);
}

/* One of the numbers that a group's sweeps start from: a weight in the first two warps, then a length, and
 * then a factor. So the warps wait for them side by side. */
FV_DEVICE uint32_t read_start(row_group g) {
    const fv_slot_inputs *in = &g.a->in;
    int thread = (int)threadIdx.x, token = token_of(g, thread < FV_TILE_ROWS ? thread / HEADS : thread % 2);
    if (token >= in->q.shape[0]) return 0;
    if (thread >= 96) return __float_as_uint(factor_of(g, thread % 2));
    if (thread >= FV_TILE_ROWS) return fv_row_length(&in->lengths, token, in->indices.shape[1]);
    int head = head_of(g, thread);
    return head < 0 ? 0
                    : __float_as_uint(fv_load_float(&in->weights, token * in->weights.stride[0] +
                                                                      head * in->weights.stride[1]));
}

/* It ends in a barrier. */
FV_DEVICE void store_start(mass_shared *sh, uint32_t number) {
    uint32_t thread = threadIdx.x;
    if (thread < FV_TILE_ROWS) sh->weights[thread] = __uint_as_float(number);
    if (thread - 64 < 2) sh->tokens[thread % 2].length = (int32_t)number;
    if (thread - 96 < 2) sh->tokens[thread % 2].factor = __uint_as_float(number);
    __syncthreads();
}

template <int TYPE>
FV_DEVICE void sweep_group(const mass_params *p, mass_shared *sh, row_group g) {
#pragma unroll 1
    for (int half = 0; half < 2 && token_of(g, half) < g.a->in.q.shape[0]; half++) {
        token_slots t = slots_of_half(p, sh, g, half);
        auto meanwhile = [&] {
            if (half)
                prefetch_slots(g.a, t.token - 1), prefetch_slots(g.a, t.token);
            else
                prefetch_token(g.a, t.token + 1);
        };
        fv_row_norms norms = sweep_token<TYPE>(t, &sh->sweep, sh->tokens[half].factor, meanwhile);
        if (threadIdx.x == 0)
            sh->tokens[half].norms = norms, sh->tokens[half].length = norms.per_mass != 0 ? t.length : 0;
        __syncthreads();
    }
}

/* ---- The records ---- */

/* Returns whether this thread saw a token name a key twice. */
FV_DEVICE bool mark_keys(const mass_shared *sh, row_group g, key_bitmap *map, key_window w) {
    uint32_t repeats = 0;
    const int lengths[2] = {sh->tokens[0].length, sh->tokens[1].length};
#pragma unroll 1
    for (int first = (int)threadIdx.x; first < max(lengths[0], lengths[1]);
         first += MARKED_SLOTS * FV_WARPGROUP) {
        uint32_t own[2][MARKED_SLOTS];
#pragma unroll
        for (int half = 0; half < 2; half++) {
            const uint32_t *ids = ids_of(g.a, token_of(g, half)) + first;
#pragma unroll
            for (int i = 0; i < MARKED_SLOTS; i++)
                own[half][i] = i * FV_WARPGROUP < lengths[half] - first ? __ldg(ids + i * FV_WARPGROUP) : ~0u;
        }
#pragma unroll
        for (int half = 0; half < 2; half++) {
#pragma unroll
            for (uint32_t id : own[half]) repeats |= mark_key(map, w, half, id, is_key(&g.a->in.k, id));
        }
    }
    return repeats;
}

/* Every STEP-th slot of a token from `first` on. Nothing waits for the reads until they are used. */
template <int COUNT>
struct found_slots {
    uint32_t ids[COUNT];
    float masses[COUNT];
    uint2 findings[COUNT];
};

template <int COUNT, int STEP>
FV_DEVICE found_slots<COUNT> request_slots(const token_slots &t, int first) {
    found_slots<COUNT> own;
    const uint32_t *ids = ids_of(t.a, t.token) + first;
    const float *masses = mass_of(t.a, t.token) + first;
#pragma unroll
    for (int i = 0; i < COUNT; i++) {
        bool wanted = i * STEP < t.length - first;
        own.ids[i] = wanted ? __ldcs(ids + i * STEP) : ~0u;
        own.masses[i] = wanted ? __ldcs(masses + i * STEP) : 0.0f;
        own.findings[i] = wanted ? __ldcg(t.findings + first + i * STEP) : make_uint2(0, 0);
    }
    return own;
}

/* fv_key_divergence with the hardware's own exp and log, in a sixth of the instructions. */
template <int COUNT>
FV_DEVICE fv_divergence divergence_of(const fv_tensor *k, const fv_row_norms &row,
                                      const found_slots<COUNT> &own, int i) {
    float y = own.masses[i] * row.per_mass,
          log_p = (__uint_as_float(own.findings[i].x) - row.top) - row.log_sum;
    return {is_key(k, own.ids[i]) && y != 0 ? y * (__logf(y) - log_p) : 0.0f, exp_of(log_p) - y};
}

/* One warp adds up each key's gradients, in the order of their slots. */
FV_DEVICE void add_up_repeats(const token_slots &t, const fv_row_norms &norms, const key_bitmap *map,
                              key_window w, float *totals) {
    const fv_tensor *k = &t.a->in.k;
#pragma unroll 1
    for (int first = 0; first < t.length; first += 4 * 32) {
        found_slots<4> own = request_slots<4, 32>(t, first + fv_lane());
#pragma unroll
        for (int i = 0; i < 4; i++) {
            float gradient = divergence_of(k, norms, own, i).gradient;
            in_order_of_lanes(map, w, is_key(k, own.ids[i]) ? own.ids[i] : ~0u,
                              [&](int place) { atomicAdd(totals + place, gradient); });
        }
    }
}

/* Writes some slots' halves of their records, and the other halves of those that are one token's alone. Slots
 * that repeat a key write the same, from `totals`. Returns their share of the loss. */
FV_DEVICE float place_keys(const fv_tensor *k, const found_slots<PLACED_SLOTS> &own, const token_state &token,
                           int half, const key_bitmap *map, key_window w, const float *totals,
                           key_record *records) {
    uint32_t width = min(window_keys(w), (uint32_t)k->shape[0] - w.first), second = -half;
    uint32_t places[PLACED_SLOTS], shared[PLACED_SLOTS];
    float gradients[PLACED_SLOTS], loss = 0;
#pragma unroll
    for (int i = 0; i < PLACED_SLOTS; i++) {
        fv_divergence d = divergence_of(k, token.norms, own, i);
        uint32_t bit = min(bit_of(w, own.ids[i]), width - 1);
        uint2 marks = map->words[bit / 32];
        gradients[i] = d.gradient, loss += d.loss;
        places[i] = place_of(map, bit), shared[i] = marks.x & marks.y & 1u << bit % 32;
    }
    if (totals) {
#pragma unroll
        for (int i = 0; i < PLACED_SLOTS; i++)
            if (bit_of(w, own.ids[i]) < width) gradients[i] = __ldcg(totals + places[i]);
    }
#pragma unroll
    for (int i = 0; i < PLACED_SLOTS; i++) {
        uint32_t gradient = token.factor == 0 ? 0 : __float_as_uint(gradients[i] * token.factor),
                 positive = own.findings[i].y;
        uint4 r = record_words(make_record(make_uint2(positive & ~second, positive & second),
                                           __uint_as_float(gradient & ~second),
                                           __uint_as_float(gradient & second), own.ids[i]));
        bool live = bit_of(w, own.ids[i]) < width;
        auto *to = (uint2 *)(records + places[i]);
        if (live && !shared[i]) __stcs((uint4 *)to, r);
        if (live && shared[i] && !half) __stcs(to, make_uint2(r.x, r.y));
        if (live && shared[i] && half) __stcs(to + 1, make_uint2(r.z, r.w));
    }
    return loss;
}

/* Places both tokens' slots a run at a time, and reads each run while the one before it is placed. */
FV_DEVICE void place_group(const mass_params *p, mass_shared *sh, row_group g, found_slots<PLACED_SLOTS> next,
                           const key_bitmap *map, key_window w, const float *totals, key_record *records) {
    constexpr int RUN = PLACED_SLOTS * FV_WARPGROUP;
    float loss = 0;
#pragma unroll 1
    for (int half = 0, first = 0; half < 2;) {
        const found_slots<PLACED_SLOTS> own = next;
        const token_state token = sh->tokens[half];
        bool last = first + RUN >= token.length;
        int coming = half + last;
        first = last ? 0 : first + RUN;
        next = request_slots<PLACED_SLOTS, FV_WARPGROUP>(slots_of_half(p, sh, g, coming),
                                                         first + (int)threadIdx.x);
        loss += place_keys(&g.a->in.k, own, token, half, map, w,
                           totals ? totals + half * p->batch.capacity : NULL, records);
        if (last) {
            loss = fv_lane_sum<32>(loss);
            if (fv_lane() == 0) sh->listing.losses[half][fv_warp_in_group()] = loss;
            loss = 0;
        }
        half = coming;
    }
}

/* q is in `panels`. Readers of the tokens' factors need a barrier after it. */
template <int TYPE>
FV_DEVICE void make_weighted_q(mass_shared *sh, char (*panels)[FV_PANEL_BYTES]) {
    float factor = sh->tokens[own_half()].factor;
    const float weights[2] = {sh->weights[fv_fragment_row(0)] * factor,
                              sh->weights[fv_fragment_row(1)] * factor};
    fv_fragment q[PANELS];
    load_own_queries(q, panels);
    float scale = weigh_queries<TYPE, 2>(panels, sh->listing.peaks, q, weights);
    if (threadIdx.x % 64 == 0 && factor != 0) sh->tokens[own_half()].factor = scale;
}

/* It also leaves what the block's next group starts from. */
template <int TYPE>
FV_DEVICE void write_records(const mass_params *p, mass_shared *sh, row_group g) {
    const record_batch *b = &p->batch;
    key_bitmap *map = &sh->listing.map;
    auto *panels = sh->listing.weighted_q;
    load_queries(g, panels[0], BOTH_HALVES), fv_copy_commit();
    uint32_t next_start = read_start({g.a, true, g.index + (int)gridDim.x});
    float *totals = p->pass.totals + (int64_t)blockIdx.x * 2 * b->capacity;
    int index = g.index - p->groups.first, count = 0, keys = (int)g.a->in.k.shape[0],
        warp = fv_warp_in_group();
    for (key_window w = window_for(0, keys); w.first < keys; w.first += (int32_t)window_keys(w)) {
        clear_marks(map, w);
        bool repeats = mark_keys(sh, g, map, w);
        auto first_run =
            request_slots<PLACED_SLOTS, FV_WARPGROUP>(slots_of_half(p, sh, g, 0), (int)threadIdx.x);
        fv_copy_wait<0>();
        repeats = __syncthreads_or(repeats);
        int start = count;
        count = count_keys(map, sh->listing.counts, w, count);
        if (w.first == 0) make_weighted_q<TYPE>(sh, panels);
        for (int at = start + (int)threadIdx.x; repeats && at < count; at += FV_WARPGROUP)
            totals[at] = totals[b->capacity + at] = 0;
        __syncthreads();
        if (w.first == 0 && threadIdx.x == 0) send_weighted_q(b, index, panels);
        if (repeats) {
            if (warp < 2)
                add_up_repeats(slots_of_half(p, sh, g, warp), sh->tokens[warp].norms, map, w,
                               totals + warp * b->capacity);
            __syncthreads();
        }
        prefetch_token(g.a, token_of(g, 0) + 2 * (int)gridDim.x);
        write_starts(b, index, map, w);
        if (threadIdx.x == 0) b->starts[(int64_t)b->ranges * b->groups + index] = count;
        place_group(p, sh, g, first_run, map, w, repeats ? totals : NULL,
                    b->records + (int64_t)index * b->capacity);
        fv_bulk_wait_read<0>();
        __syncthreads();
    }
    if (threadIdx.x < 2 && token_of(g, (int)threadIdx.x) < g.a->in.q.shape[0]) {
        const float *losses = sh->listing.losses[threadIdx.x];
        p->pass.loss[token_of(g, (int)threadIdx.x)] = (losses[0] + losses[1]) + (losses[2] + losses[3]);
    }
    write_visits(b, index, count);
    store_start(sh, next_start);
}

template <int TYPE>
FV_KERNEL(FV_WARPGROUP, SWEEPING_BLOCKS)
sweep_groups(FV_PARAMS(mass_params) p) {
    auto *sh = (mass_shared *)fv_fixed_shared_memory();
    row_group g = {&p.groups.a, true, p.groups.first + (int)blockIdx.x};
    store_start(sh, read_start(g));
#pragma unroll 1
    for (; g.index - p.groups.first < p.batch.groups; g.index += (int)gridDim.x) {
        sweep_group<TYPE>(&p, sh, g);
        write_records<TYPE>(&p, sh, g);
    }
}

fv_status fv_sweep_groups(const row_groups *g, const record_batch *batch, const mass_pass *pass,
                          const fv_call *call) {
    return fv_launch(g->a.in.q.dtype == FV_FLOAT16 ? sweep_groups<FV_FLOAT16> : sweep_groups<FV_BFLOAT16>,
                     fv_min(pass->blocks, batch->groups), FV_WARPGROUP, sizeof(mass_shared), call,
                     mass_params{*g, *batch, *pass});
}
