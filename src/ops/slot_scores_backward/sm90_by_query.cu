/* Hopper's pass by query: dq, d_weights, and the records of sm90_records.cuh. A block is one warpgroup and
 * takes a group, whose q stays in registers. It lists the group's keys, and goes over them in tiles of 64:
 *
 *     dots = q * keys'        u = d_score where dots > 0        dq += u * keys
 *
 * Each step waits for the last, so several blocks share a multiprocessor.
 *
 * Shared    q 16 KiB, reused for the weighted q; keys[3] 48 KiB, reused for the bitmap and dq; the list 6 KiB
 * Numerics  u is rounded to 16 bits, after a power of two for each token. It has a second part, of
 *           what that leaves out: see gpu/tile/remainder.cuh. */
#include <float.h>

#include "gpu/ptx/math.cuh"
#include "ops/slot_scores_backward/sm90_union.cuh"
#include "ops/slot_scores_backward/sm90_weighted_q.cuh"

enum { STAGES = 3, AHEAD = STAGES - 1, LIST_STAGES = 8, RESIDENT_BLOCKS = 3 };

struct query_shared {
    char q[PANELS][FV_PANEL_BYTES];
    union {
        char keys[STAGES][PANELS][FV_PANEL_BYTES];
        key_bitmap bitmap;
    };
    list_tile list[LIST_STAGES];
    uint2 positive[2][FV_TILE_ROWS + 4]; /* a gap after every 16 spreads a warp's stores over the banks */
    alignas(8) uint16_t shortfalls[2][2][FV_TILE_ROWS]; /* for two tiles, and for each half */
    union_state lister;
    uint32_t peaks[4]; /* of the weighted q */
    float weights[FV_TILE_ROWS];
    float4 scales; /* for each half: what undoes the gradients' boost, and the weighted q's */
};
static_assert(RESIDENT_BLOCKS * (sizeof(query_shared) + 1024) <= 228 * 1024, "must share a multiprocessor");

struct query_params {
    row_groups groups;
    record_batch batch;
};

/* The token of the list that a half has its gradients from. */
template <int TOKENS>
FV_DEVICE int listed_token(int half) {
    return TOKENS == 2 ? half : 0;
}

/* Where a thread's copies and stores go. They are kept in registers, as working them out takes longer than
 * using them. */
struct own_places {
    const char *k;     /* its chunk of key 0 */
    uint32_t keys;     /* its chunk in a stage, of the first of the four rows that make a run of entries */
    uint32_t positive; /* its byte of the first entry of its run */
};

FV_DEVICE own_places find_places(const fv_tensor *k) {
    int run = (int)threadIdx.x / 8, lane = fv_lane();
    int byte = 4 * own_half() + lane / 4 % 2 * 2 + fv_warp_in_group() % 2;
    return {(const char *)k->data + fv_kept(fv_gather_chunk() * FV_CHUNK_BYTES),
            fv_kept(fv_swizzle(run / 4 * 16 + run % 4 * 2, fv_gather_chunk())),
            fv_kept((lane / 8 * 17 + lane % 4 * 4) * sizeof(uint2) + byte)};
}

FV_DEVICE void load_list(query_shared *sh, const key_record *list, uint32_t tile, uint32_t tiles) {
    if (tile < tiles && threadIdx.x < sizeof(list_tile) / FV_CHUNK_BYTES)
        fv_copy_async(fv_shared_address(&sh->list[tile % LIST_STAGES]) + threadIdx.x * FV_CHUNK_BYTES,
                      list + (tile * FV_TILE_ROWS + threadIdx.x), true);
}

FV_DEVICE run_of<uint32_t> keys_to_load(const query_shared *sh, uint32_t tile) {
    return ((const run_of<uint32_t> *)sh->list[tile % LIST_STAGES].keys)[threadIdx.x / 8];
}

/* Starts to copy a tile's keys, and the list's tile that is as far ahead again. */
FV_DEVICE void load_ahead(const fv_tensor *k, query_shared *sh, const own_places &own, const key_record *list,
                          const run_of<uint32_t> &keys, uint32_t tile, uint32_t tiles) {
    if (tile < tiles) {
        uint32_t stage = fv_shared_address(sh->keys[tile % STAGES]);
#pragma unroll
        for (int i = 0; i < 4; i++)
            fv_copy_panels<0, PANELS, false>(
                stage + (own.keys ^ i % 2 * FV_CHUNK_BYTES) + (i / 2 * 8 + i % 2) * FV_PANEL_ROW_BYTES,
                own.k + (uint64_t)keys.at[i] * (uint32_t)(2 * k->stride[0]), true);
    }
    load_list(sh, list, tile + AHEAD, tiles);
    fv_copy_commit();
}

/* Leaves the weighted q in q's place, and sends it on. */
template <int TYPE, int TOKENS>
FV_DEVICE void write_weighted_q(const query_params *p, query_shared *sh, const fv_fragment (&q)[PANELS],
                                const float (&weights)[2]) {
    float scale = weigh_queries<TYPE, TOKENS>(sh->q, sh->peaks, q, weights);
    if (threadIdx.x % 64 == 0)
        ((float2 *)&sh->scales)[own_half()] = make_float2(
            power_of_two(-gradient_shift(&p->groups, &sh->lister, listed_token<TOKENS>(own_half()))), scale);
    if (fv_lane() % 4 < 2)
        sh->weights[fv_fragment_row(fv_lane() % 2)] = fv_lane() % 2 ? weights[1] : weights[0];
    __syncthreads();
    if (threadIdx.x == 0) send_weighted_q(&p->batch, (int)blockIdx.x, sh->q);
}

/* Exchanges a word's fields of BITS with the lane that is 4 * BITS away: the lower lane's odd ones for the
 * upper lane's even ones. */
template <int BITS>
FV_DEVICE uint32_t exchange_fields(uint32_t word) {
    constexpr uint32_t EVEN = UINT32_MAX / ((1u << BITS) + 1);
    bool upper = fv_lane() & 4 * BITS;
    uint32_t kept = upper ? ~EVEN : EVEN, other = __shfl_xor_sync(~0u, word, 4 * BITS);
    return (word & kept) | (__funnelshift_l(other, other, upper ? 32 - BITS : BITS) & ~kept);
}

/* After two exchanges a lane has one run, and a byte of each of its entries' bits. */
FV_DEVICE void store_positive(uint8_t *first, uint32_t positive) {
    positive = exchange_fields<2>(exchange_fields<4>(positive));
#pragma unroll
    for (int place = 0; place < 4; place++) first[place * sizeof(uint2)] = (uint8_t)(positive >> 8 * place);
}

template <int TOKENS>
FV_DEVICE void write_records(const query_shared *sh, key_record *records, uint32_t tile) {
    uint32_t entry = threadIdx.x - FV_TILE_ROWS;
    if (entry >= FV_TILE_ROWS) return;
    const list_tile *list = &sh->list[tile % LIST_STAGES];
    uint2 positive = sh->positive[tile % 2][entry + entry / 16];
    float4 scales = sh->scales;
    float first = list->gradients[0][entry], second = list->gradients[TOKENS - 1][entry];
    uint32_t key = list->keys[entry];
    if (first == 0) positive.x = 0, scales.y = 0;
    if (second == 0) positive.y = 0, scales.w = 0;
    key_record r = make_record(positive, first * scales.x * scales.y, second * scales.z * scales.w, key);
    __stcs((uint4 *)&records[tile * FV_TILE_ROWS + entry], record_words(r));
}

/* What rounding leaves out of each gradient of a tile, as a share of what it keeps. All heads have the same,
 * so u's second part takes only a multiplication. */
template <int TYPE, int TOKENS>
FV_DEVICE void find_shortfalls(query_shared *sh, uint32_t tile) {
    uint32_t entry = threadIdx.x % FV_TILE_ROWS;
    float gradient = sh->list[tile % LIST_STAGES].gradients[listed_token<TOKENS>(own_half())][entry];
    float kept = fv_unpack<TYPE>(fv_pack<TYPE>(0, gradient)).y;
    float share = fabsf(kept) >= FLT_MIN ? (gradient - kept) * fv_reciprocal(kept) : 0.0f;
    sh->shortfalls[tile % 2][own_half()][entry] = (uint16_t)fv_pack<TYPE>(share, 0);
}

template <int TYPE>
FV_DEVICE fv_fragment remainders_of(const fv_fragment &u, const uint16_t *shortfalls) {
    fv_fragment f;
#pragma unroll
    for (int run = 0; run < 4; run++) {
        uint2 four = ((const uint2 *)shortfalls)[4 * run + fv_lane() % 4];
#pragma unroll
        for (int e = 0; e < 4; e++)
            f.step[run][e] = fv_fma_pairs<TYPE>(u.step[run][e], e < 2 ? four.x : four.y, 0);
    }
    return f;
}

/* A thread's share of the group's rows. */
struct row_state {
    fv_fragment q[PANELS];
    float dq[PANELS][32], d_weights[2];
};

/* The first AHEAD tiles' copies have been started. */
template <int TYPE, int TOKENS>
FV_DEVICE void sweep_tiles(const query_params *p, query_shared *sh, const own_places &own, key_record *list,
                           uint32_t tiles, row_state *s) {
    if (tiles > 0) find_shortfalls<TYPE, TOKENS>(sh, 0);
#pragma unroll 1
    for (uint32_t tile = 0; tile < tiles; tile++) {
        uint32_t keys = fv_shared_address(sh->keys[tile % STAGES]);
        fv_copy_wait<AHEAD - 1>();
        __syncthreads(); /* and every warp is done with the last tile */
        run_of<uint32_t> coming = keys_to_load(sh, tile + AHEAD);
        float dots[32];
        fv_wgmma_fence();
#pragma unroll
        for (int k = 0; k < 4 * PANELS; k++)
            fv_wgmma_from_registers<TYPE, FV_TILE_ROWS, false>(
                dots, s->q[k / 4].step[k % 4],
                fv_descriptor_advance(fv_descriptor(keys), k / 4 * FV_PANEL_BYTES + k % 4 * 32), k > 0);
        fv_wgmma_commit();
        load_ahead(&p->groups.a.in.k, sh, own, list, coming, tile + AHEAD, tiles);
        if (tile + 1 < tiles) find_shortfalls<TYPE, TOKENS>(sh, tile + 1);
        fv_wgmma_wait<0>();
        fv_wgmma_pin(dots);
        uint32_t positive = differentiate(
            dots, sh->list[tile % LIST_STAGES].gradients[listed_token<TOKENS>(own_half())], s->d_weights);
        fv_fragment u = fv_round_fragment<TYPE>(dots);
        fv_fragment remainders = remainders_of<TYPE>(u, sh->shortfalls[tile % 2][own_half()]);
        fv_wgmma_fence();
        start_dq<TYPE>(s->dq, u, keys);
        start_dq<TYPE>(s->dq, remainders, keys);
        fv_wgmma_commit();
        store_positive((uint8_t *)sh->positive[tile % 2] + own.positive, positive);
        if (tile > 0) write_records<TOKENS>(sh, list, tile - 1);
        fv_wgmma_wait<0>();
#pragma unroll
        for (int i = 0; i < PANELS; i++) fv_wgmma_pin(s->dq[i]);
    }
    __syncthreads();
    if (tiles > 0) write_records<TOKENS>(sh, list, tiles - 1);
}

/* Brings the first slots and the weights of a block that is to start soon into L2. */
template <int TOKENS>
FV_DEVICE void prefetch_slots(const query_params *p) {
    constexpr int LINE_SLOTS = 32, BLOCKS_AHEAD = 64;
    const fv_slot_scores_backward_args *a = &p->groups.a;
    int token = token_of(own_group(&p->groups), own_half()) + TOKENS * BLOCKS_AHEAD,
        slot = threadIdx.x % 64 * LINE_SLOTS;
    if (token >= a->in.q.shape[0] || slot >= a->d_scores.shape[1]) return;
    fv_prefetch(fv_id_address(&a->in.indices, token, slot));
    fv_prefetch((const float *)a->d_scores.data + token * a->d_scores.stride[0] +
                slot * a->d_scores.stride[1]);
    const fv_tensor *w = &a->in.weights;
    if (slot == 0) fv_prefetch((const char *)w->data + token * w->stride[0] * fv_dtype_bytes(w->dtype));
}

/* A key that is not finite spoils the rows of both tokens, whichever names it. Then each token has a turn of
 * its own, and a last turn, for the rows of neither, makes the records again. */
template <int TYPE, int TOKENS>
FV_KERNEL(FV_WARPGROUP, RESIDENT_BLOCKS)
record_groups(FV_PARAMS(query_params) p) {
    auto *sh = (query_shared *)fv_fixed_shared_memory();
    row_group g = own_group(&p.groups);
    key_record *list = p.batch.records + (int64_t)blockIdx.x * p.batch.capacity;
    load_queries(g, sh->q[0], BOTH_HALVES);
    fv_copy_commit();
    prefetch_slots<TOKENS>(&p);
    row_state s;
#pragma unroll 1
    for (unsigned halves = BOTH_HALVES;; halves--) {
        const int lengths[2] = {halves == SECOND_HALF ? 0 : length_of(g, 0),
                                halves == FIRST_HALF || TOKENS == 1 ? 0 : length_of(g, 1)};
        int count = make_union<TOKENS>(&p.groups, &p.batch, &sh->bitmap, &sh->lister, lengths, list);
        int tiles = (count + FV_TILE_ROWS - 1) / FV_TILE_ROWS;
        for (int tile = 0; tile < AHEAD; tile++) load_list(sh, list, tile, tiles);
        fv_copy_commit();
        float weights[2] = {weight_of(g, 0), weight_of(g, 1)};
        own_places own = find_places(&g.a->in.k);
        fv_copy_wait<0>();
        __syncthreads();
        for (int tile = 0; tile < AHEAD; tile++)
            load_ahead(&g.a->in.k, sh, own, list, keys_to_load(sh, tile), tile, tiles);
        if (halves == BOTH_HALVES) write_visits(&p.batch, (int)blockIdx.x, count);
        load_own_queries(s.q, sh->q);
        write_weighted_q<TYPE, TOKENS>(&p, sh, s.q, weights);
#pragma unroll
        for (int e = 0; e < PANELS * 32; e++) s.dq[e / 32][e % 32] = 0;
        s.d_weights[0] = s.d_weights[1] = 0;
        sweep_tiles<TYPE, TOKENS>(&p, sh, own, list, tiles, &s);
        if (threadIdx.x == 0) fv_bulk_wait_read<0>();

        int token = listed_token<TOKENS>(own_half());
        bool active = peak_of(sh->lister.peaks[token]);
        bool spoiled = TOKENS == 2 && halves == BOTH_HALVES && any_not_finite(s.d_weights, active);
        float unboost = ((const float2 *)&sh->scales)[own_half()].x;
#pragma unroll
        for (int i = 0; i < 2; i++) {
            weights[i] = sh->weights[fv_fragment_row(i)];
            s.d_weights[i] = active ? s.d_weights[i] * unboost * factor_of(g, own_half()) : 0.0f;
        }
#pragma unroll
        for (int e = 0; e < PANELS * 32; e++) {
            float *dq = &s.dq[e / 32][e % 32];
            *dq = active ? *dq * unboost * weights[e / 2 % 2] : 0.0f;
        }
        if (!halves) return;
        if (!spoiled) write_rows<TYPE, true>(g, sh->keys[0], s.dq, s.d_weights, halves);
        if (halves == BOTH_HALVES && !spoiled) return;
        __syncthreads();
        load_queries(g, sh->q[0], BOTH_HALVES);
        fv_copy_commit();
    }
}

fv_status fv_record_groups(const row_groups *g, const record_batch *batch, const fv_call *call) {
    static void (*const kernels[2][2])(query_params) = {
        {record_groups<FV_BFLOAT16, 1>, record_groups<FV_BFLOAT16, 2>},
        {record_groups<FV_FLOAT16, 1>, record_groups<FV_FLOAT16, 2>}};
    return fv_launch(kernels[g->a.in.q.dtype == FV_FLOAT16][g->two_tokens], batch->groups, FV_WARPGROUP,
                     sizeof(query_shared), call, query_params{*g, *batch});
}
