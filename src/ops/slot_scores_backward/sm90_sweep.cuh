/* A warpgroup goes over the slots of a token of 32 heads or fewer, in tiles of 64, and gathers each key once:
 *
 *     dots = keys * q'        score = sum of weight * relu(dots)        sums += (u where dots > 0)' * keys
 *
 * u has two kinds (sm90_guess.cuh), and so the sums have 64 rows. A warp has 16 slots' dots, but needs all
 * slots' u for its rows. So u and the signs go through shared memory, and the next tile's dots are weighed
 * while the tensor cores add this one's. */
#pragma once

#include "gpu/ptx/masks.cuh"
#include "gpu/ptx/relu.cuh"
#include "gpu/tile/gate.cuh"
#include "ops/slot_scores_backward/sm90_guess.cuh"

enum {
    HEADS = HALF_ROWS,
    KEY_STAGES = 4,
    AHEAD = KEY_STAGES - 1,
    LISTS = 3,
    STAGE_BYTES = PANELS * FV_PANEL_BYTES
};

/* A tile's slots, in the order in which a lane of a quad needs 16 of them. */
struct alignas(16) weighed_tile {
    uint16_t u[2][FV_TILE_ROWS];
    uint8_t positive[4][FV_TILE_ROWS]; /* byte w of a slot's bits is warp w's */
};

/* What a turn of the sweep needs of the slots. They come through shared memory, as a load into registers
 * would hold up every later wait of its warp. */
struct alignas(16) slot_list {
    uint32_t ids[FV_TILE_ROWS]; /* of the tile to gather */
    float masses[FV_TILE_ROWS]; /* of the tile to weigh */
};

struct sweep_shared {
    char q[PANELS][HEADS * FV_PANEL_ROW_BYTES];
    char keys[KEY_STAGES][PANELS][FV_PANEL_BYTES]; /* the last stage also takes dq */
    weighed_tile weighed[2];
    slot_list lists[LISTS];
    warp_shares shares;
};

/* Its ids are int32, and they and its mass are contiguous. */
struct token_slots {
    const fv_slot_scores_backward_args *a;
    int token, length;
    const float *weights; /* in shared memory */
    uint2 *findings;      /* in global memory, for each slot: its score, and its bits as a record has them */
};

FV_DEVICE const uint32_t *ids_of(const fv_slot_scores_backward_args *a, int token) {
    return (const uint32_t *)a->in.indices.data + token * a->in.indices.stride[0];
}

FV_DEVICE const float *mass_of(const fv_slot_scores_backward_args *a, int token) {
    return (const float *)a->d_scores.data + token * a->d_scores.stride[0];
}

FV_DEVICE bool is_key(const fv_tensor *k, uint32_t id) { return id < (uint32_t)k->shape[0]; }

FV_DEVICE int own_slot() { return fv_fragment_row(fv_lane() % 2); }

/* Where a slot lies in a list, so that a thread's rows to gather are a run. */
FV_DEVICE int list_place(int slot) { return slot % 16 * 4 + slot / 16; }

/* Kept in registers, as working them out takes longer than using them. */
struct own_places {
    const char *k;    /* the thread's chunk of key 0 */
    uint32_t chunk;   /* and its place in the first of its rows of a stage */
    uint32_t listed;  /* its slot's */
    uint32_t weighed; /* its slot's in a weighed_tile, where lanes 2 and 3 of a quad have the next row */
};

FV_DEVICE own_places find_places(const fv_tensor *k) {
    uint64_t first = (uint64_t)k->data + (uint64_t)fv_gather_chunk() * FV_CHUNK_BYTES;
    int lane = fv_lane(), weighed = lane / 8 * 16 + 4 * fv_warp_in_group() + lane % 2 * 2 + lane / 4 % 2;
    return {(const char *)((uint64_t)fv_kept((uint32_t)(first >> 32)) << 32 | fv_kept((uint32_t)first)),
            fv_kept(fv_swizzle(fv_gather_row(0), fv_gather_chunk())), fv_kept(list_place(own_slot())),
            fv_kept(lane / 2 % 2 * FV_TILE_ROWS + weighed)};
}

FV_DEVICE void gather_keys(const fv_tensor *k, const own_places &own, uint32_t stage,
                           const run_of<uint32_t> &ids) {
    fv_row_sources rows;
#pragma unroll
    for (int i = 0; i < FV_GATHER_ROWS; i++) {
        rows.from[i] = own.k + (uint64_t)ids.at[i] * (uint32_t)(2 * k->stride[0]);
        rows.live[i] = is_key(k, ids.at[i]);
    }
    fv_gather_to<0, PANELS, false>(stage + own.chunk, rows);
}

/* Brings a thread's word of each list: an id in the first two warps, and a mass in the others. */
struct list_feeder {
    const uint32_t *from;
    int left;
    uint32_t word;
};

/* The first list has the ids of tile AHEAD and the masses of tile 1. */
FV_DEVICE list_feeder start_feeder(const token_slots &t) {
    int slot = (int)threadIdx.x % FV_TILE_ROWS, first = slot + (own_half() ? 1 : AHEAD) * FV_TILE_ROWS;
    const uint32_t *row = own_half() ? (const uint32_t *)mass_of(t.a, t.token) : ids_of(t.a, t.token);
    return {row + first, t.length - first, fv_kept(own_half() * FV_TILE_ROWS + list_place(slot))};
}

FV_DEVICE void feed_list(list_feeder *f, slot_list *list) {
    uint32_t *word = (uint32_t *)list + f->word;
    if (f->left > 0)
        fv_copy_word_async(fv_shared_address(word), f->from, true);
    else
        *word = ~0u;
    f->from += FV_TILE_ROWS, f->left -= FV_TILE_ROWS;
}

template <int TYPE>
FV_DEVICE void start_dots(float (&dots)[HEADS / 2], uint32_t keys, uint32_t q) {
    fv_wgmma_fence();
#pragma unroll
    for (int k = 0; k < 4 * PANELS; k++)
        fv_wgmma<TYPE, HEADS, false, false>(
            dots, fv_descriptor_advance(fv_descriptor(keys), k / 4 * FV_PANEL_BYTES + k % 4 * 32),
            fv_descriptor_advance(fv_descriptor(q), k / 4 * HEADS * FV_PANEL_ROW_BYTES + k % 4 * 32), k > 0);
    fv_wgmma_commit();
}

/* What a thread needs of a weighed_tile. */
struct own_weights {
    run_of<uint32_t> bytes, pairs[2][2];
};

FV_DEVICE own_weights read_weights(const weighed_tile *tile) {
    int c = fv_lane() % 4;
    own_weights own = {((const run_of<uint32_t> *)tile->positive[fv_warp_in_group()])[c]};
#pragma unroll
    for (int i = 0; i < 4; i++)
        own.pairs[i % 2][i / 2] = ((const run_of<uint32_t> *)tile->u[i % 2])[2 * c + i / 2];
    return own;
}

/* Rows r and r + 8 of a warp's sums are for bit r of its byte, which is this head's. */
FV_DEVICE int head_of_row(int r) {
    return fv_warp_in_group() % 2 * 16 + r % 2 * 8 + r / 2 * 2 + fv_warp_in_group() / 2;
}

template <int TYPE>
FV_DEVICE void start_sums(running_sums *s, const own_weights &own, uint32_t keys) {
    fv_fragment u;
#pragma unroll
    for (int e = 0; e < 16; e++)
        u.step[e / 4][e % 4] = fv_spread_top_bits(own.bytes.at[e / 4] << (7 - fv_lane() / 4), e / 2 % 2) &
                               own.pairs[e % 2][e / 8].at[e / 2 % 4];
    fv_wgmma_fence();
    start_dq<TYPE>((float(&)[PANELS][32])s->sums, u, keys);
    fv_wgmma_commit();
}

FV_DEVICE void await_sums(running_sums *s) { fv_wgmma_wait<0>(), fv_wgmma_pin(s->sums); }

FV_DEVICE float own_score(const float (&dots)[HEADS / 2], const float (&weights)[HEADS / 4]) {
    float sums[2] = {};
#pragma unroll
    for (int e = 0; e < HEADS / 2; e++)
        sums[e / 2 % 2] = fmaf(weights[e / 4 * 2 + e % 2], fv_relu(dots[e]), sums[e / 2 % 2]);
    float sum = fv_sum_lane_pair(make_float2(sums[0], sums[1]));
    return sum + __shfl_xor_sync(~0u, sum, 2);
}

FV_DEVICE uint32_t own_positive(const float (&dots)[HEADS / 2]) {
    uint32_t words[2] = {};
#pragma unroll
    for (int e = 0; e < 8; e++)
        words[e % 2] |= fv_positive_halves(dots[2 * e], dots[2 * e + 1]) & 0x10001u
                                                                               << (e / 4 * 8 + e / 2 % 2);
    bool odd = fv_lane() % 2;
    uint32_t shift = fv_lane() % 4 * 2, word = (odd ? words[1] : words[0]) << shift;
    word |= __shfl_xor_sync(~0u, (odd ? words[0] : words[1]) << shift, 1);
    return word | __shfl_xor_sync(~0u, word, 2);
}

FV_DEVICE void store_u(weighed_tile *tile, uint32_t place, uint32_t u) {
    ((uint16_t *)tile->u)[place] = (uint16_t)(place < FV_TILE_ROWS ? u : u >> 16);
}

FV_DEVICE void store_positive(weighed_tile *tile, uint32_t place, uint32_t positive) {
    uint32_t bytes = place < FV_TILE_ROWS ? positive : positive >> 8;
#pragma unroll
    for (int i = 0; i < 2; i++)
        ((uint8_t *)tile->positive)[place + 2 * i * FV_TILE_ROWS] = (uint8_t)(bytes >> 16 * i);
}

/* Starts the copies of the first tiles and lists. Returns a bit for each of those tiles: whether the thread's
 * slot is live. */
FV_DEVICE uint32_t start_sweep(const token_slots &t, sweep_shared *sh, const own_places &places,
                               list_feeder *feeder) {
    const fv_tensor *k = &t.a->in.k;
    const uint32_t *ids = ids_of(t.a, t.token);
    auto id_of = [&](int slot) { return slot < t.length ? __ldg(ids + slot) : ~0u; };
    run_of<uint32_t> gathered[AHEAD];
    uint32_t lives = 0;
#pragma unroll
    for (int tile = 0; tile < AHEAD; tile++) {
#pragma unroll
        for (int i = 0; i < FV_GATHER_ROWS; i++)
            gathered[tile].at[i] = id_of(tile * FV_TILE_ROWS + fv_gather_row(i));
        lives |= is_key(k, id_of(tile * FV_TILE_ROWS + own_slot())) << tile;
    }
    __syncwarp(); /* keeps the reads together, ahead of the copies */
#pragma unroll
    for (int tile = 0; tile < AHEAD; tile++) {
        if (tile > 0) feed_list(feeder, &sh->lists[tile - 1]);
        gather_keys(k, places, fv_shared_address(sh->keys[tile]), gathered[tile]);
        fv_copy_commit();
    }
    return lives;
}

/* The token has a slot, and the copy of its q has been committed. */
template <int TYPE>
FV_DEVICE void sweep_slots(const token_slots &t, running_sums *s, sweep_shared *sh, bool exact) {
    const fv_tensor *k = &t.a->in.k;
    const uint32_t q = fv_shared_address(sh->q), stages = fv_shared_address(sh->keys);
    float mass = own_slot() < t.length ? __ldg(mass_of(t.a, t.token) + own_slot()) : 0.0f;
    uint32_t *found = (uint32_t *)(t.findings + own_slot()) + fv_lane() / 2 % 2;
    const own_places places = find_places(k);
    list_feeder feeder = start_feeder(t);
    uint32_t lives = start_sweep(t, sh, places, &feeder);
    fv_copy_wait<AHEAD - 1>();
    __syncthreads();
    float dots[HEADS / 2], weights[HEADS / 4];
    start_dots<TYPE>(dots, stages, q);
#pragma unroll
    for (int i = 0; i < HEADS / 4; i++) weights[i] = t.weights[i / 2 * 8 + fv_lane() % 4 * 2 + i % 2];
    fv_wgmma_wait<0>();

    weighed_slot own;
    auto weigh = [&](weighed_tile *tile) {
        fv_wgmma_pin(dots);
        float score = own_score(dots, weights) * t.a->in.scale;
        uint32_t positive = own_positive(dots);
        own = {lives & 1 ? score : -INFINITY, lives & 1 ? mass : 0.0f};
        bool outweighs = weigh_slot<TYPE>(&own, s->g, exact);
        store_positive(tile, places.weighed, positive), store_u(tile, places.weighed, own.u);
        *found = places.weighed < FV_TILE_ROWS ? __float_as_uint(score) : positive;
        found += 2 * FV_TILE_ROWS;
        return outweighs;
    };
    bool outweighs = weigh(&sh->weighed[0]);
    const int last = (t.length - 1) / FV_TILE_ROWS;
    uint32_t list = 0;
    /* Returns false at the last tile. With the stage a constant, so are the products' descriptors. */
    auto turn = [&](int stage, int tiles_left) {
        fv_copy_wait<AHEAD - 2>();
        if (__builtin_expect(__syncthreads_or(outweighs), 0)) {
            adopt_guess(s, make_guess(s, own.score, own.mass, sh->shares.guesses));
            weigh_slot<TYPE>(&own, s->g, exact);
            store_u(&sh->weighed[stage % 2], places.weighed, own.u);
            __syncthreads();
        }
        if (!tiles_left) return false;
        run_of<uint32_t> coming = ((const run_of<uint32_t> *)sh->lists[list].ids)[threadIdx.x / 8];
        uint32_t id = sh->lists[list].ids[places.listed];
        mass = sh->lists[list].masses[places.listed];
        own_weights weighed = read_weights(&sh->weighed[stage % 2]);
        feed_list(&feeder, &sh->lists[list ? list - 1 : LISTS - 1]);
        list = list == LISTS - 1 ? 0 : list + 1;
        if (tiles_left >= AHEAD)
            gather_keys(k, places, stages + (stage + AHEAD) % KEY_STAGES * STAGE_BYTES, coming);
        fv_copy_commit();
        start_dots<TYPE>(dots, stages + (stage + 1) % KEY_STAGES * STAGE_BYTES, q);
        count_slot<TYPE>(s, own);
        lives = (lives | is_key(k, id) << AHEAD) >> 1;
        start_sums<TYPE>(s, weighed, stages + stage * STAGE_BYTES);
        fv_wgmma_wait<1>();
        outweighs = weigh(&sh->weighed[(stage + 1) % 2]);
        await_sums(s);
        return true;
    };
#pragma unroll 1
    for (int left = last; turn(0, left) && turn(1, left - 1) && turn(2, left - 2) && turn(3, left - 3);)
        left -= KEY_STAGES;
    start_sums<TYPE>(s, read_weights(&sh->weighed[last % 2]), stages + last % KEY_STAGES * STAGE_BYTES);
    count_slot<TYPE>(s, own);
    await_sums(s);
}

/* Writes dq and d_weights. Of a head's sum, its weight has the gradient  q . sum,  and its q  weight * sum.
 */
template <int TYPE>
FV_DEVICE void write_token(const token_slots &t, const running_sums *s, sweep_shared *sh, const verdict &v,
                           float factor) {
    int heads = (int)t.a->in.q.shape[1], lane = fv_lane(), band = 8 * fv_warp_in_group(),
        head = head_of_row(lane / 4);
    int64_t first_row = (int64_t)t.token * heads;
    bool active = v.truth.per_masses != 0 && factor != 0;
    factor *= v.factor;
    float weight = t.weights[head] * factor, d_weight = 0;
    auto *staging = sh->keys[KEY_STAGES - 1];
#pragma unroll
    for (int j = 0; j < PANELS * 8; j++) {
        const float *kinds = &s->sums[4 * j];
        float2 sum =
            make_float2(fmaf(v.correction, kinds[2], kinds[0]), fmaf(v.correction, kinds[3], kinds[1]));
        float2 q = fv_unpack<TYPE>(*(const uint32_t *)&sh->q[j / 8][fv_swizzle(head, j % 8) + lane % 4 * 4]);
        d_weight = fmaf(q.y, sum.y, fmaf(q.x, sum.x, d_weight));
        *(uint32_t *)&staging[j / 8][fv_swizzle(band + lane / 4, j % 8) + lane % 4 * 4] =
            active ? fv_pack<TYPE>(sum.x * weight, sum.y * weight) : 0;
    }
    d_weight = fv_quad_sum(d_weight);
    if (head < heads && lane % 4 == 0)
        fv_store_float(&t.a->d_weights, first_row + head, active ? d_weight * factor : 0.0f);
    __syncwarp();
#pragma unroll
    for (int i = 0; i < 4; i++) {
        int row = 2 * i + lane / 16, chunk = lane % 16, to = head_of_row(row);
        uint4 eight = *(const uint4 *)&staging[chunk / 8][fv_swizzle(band + row, chunk % 8)];
        if (to < heads) __stcs((uint4 *)t.a->dq.data + (first_row + to) * (FV_INDEX_DIM / 8) + chunk, eight);
    }
}

FV_DEVICE void load_token(const fv_tensor *q, int token, sweep_shared *sh) {
    fv_row_sources rows = fv_head_sources(q, {token, 0, (int)q->shape[1]});
#pragma unroll
    for (int i = 0; i < PANELS * HEADS / 16; i++)
        fv_copy_async(fv_shared_address(sh->q[i % PANELS]) +
                          fv_swizzle(fv_gather_row(i / PANELS), fv_gather_chunk()),
                      rows.from[i / PANELS] + i % PANELS * FV_PANEL_ROW_BYTES, rows.live[i / PANELS]);
    fv_copy_commit();
}

/* Makes a token's dq, d_weights and findings. `factor` is its row's times the scale. It calls `meanwhile`
 * when the slots are done with, and needs a barrier on either side. */
template <int TYPE, typename Meanwhile>
FV_DEVICE fv_row_norms sweep_token(const token_slots &t, sweep_shared *sh, float factor,
                                   Meanwhile meanwhile) {
    load_token(&t.a->in.q, t.token, sh);
    guess start = NO_GUESS;
#pragma unroll 1
    for (bool exact = t.length <= FV_TILE_ROWS;; exact = true) {
        running_sums s = {};
        s.g = start;
        if (t.length) sweep_slots<TYPE>(t, &s, sh, exact);
        meanwhile();
        fv_copy_wait<0>();
        verdict v = judge_sweep(&s, exact, &sh->shares);
        start = v.truth;
        if (!fv_uniform(v.sound)) continue;
        write_token<TYPE>(t, &s, sh, v, factor);
        return {start.per_masses, start.top, logf(start.exps)};
    }
}
