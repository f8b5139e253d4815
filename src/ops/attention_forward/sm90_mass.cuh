/* The mass, from the p that Hopper's forward makes anyway.
 *
 * A head's weight in the sum is known only at its row's end. So each tile's p goes into a ring of records in
 * global memory, one ring for each thread block, and is added up `lag` tiles later, when any row is over. The
 * score warps do both while they wait for their next tile. */
#pragma once

#include "gpu/ptx/math.cuh"
#include "gpu/tile/fragment.cuh"
#include "gpu/tile/key_stage.cuh"

enum {
    QUADS = FV_WARPGROUP / 4, /* each has two heads */
    /* What a score warp did after one tile's arrival, the others have seen by the second of their tiles
       after. */
    SETTLING_TILES = 4,
    MOST_LAG = 2 * FV_MAX_TOPK / FV_TILE_ROWS
};

struct alignas(128) mass_record {
    uint4 p[4][FV_WARPGROUP]; /* each thread's fragment */
    float2 max[QUADS];        /* that p is relative to */
    int2 slots;               /* their token, and their tile in its row */
    /* Of the row, not the tile, that has this place in the ring: each head's last max, and its factor. */
    alignas(128) float2 last[QUADS][2];
};

/* In shared memory: for each record, the place that has its row's `last`. */
typedef uint8_t ring_rows[MOST_LAG + SETTLING_TILES];

struct mass_rings {
    mass_record *records;
    uint32_t lag, size; /* even, so that a record stays with one warpgroup. 0 if there are no rings */
};

/* Rows too long for rings get their mass afterwards. */
static inline mass_rings take_rings(fv_arena *arena, const fv_attention_inputs *in, int64_t blocks) {
    int64_t lag = fv_max(2 * fv_ceil_div(fv_most_slots(in), 2 * (int64_t)FV_TILE_ROWS), SETTLING_TILES);
    if (lag > MOST_LAG) return {};
    int64_t size = lag + SETTLING_TILES;
    return {(mass_record *)fv_arena_take(arena, blocks * size * (int64_t)sizeof(mass_record)), (uint32_t)lag,
            (uint32_t)size};
}

/* Places count round a ring. `steps` is at most its size. */
FV_DEVICE uint32_t place_after(const mass_rings *rings, uint32_t place, uint32_t steps) {
    return min(place + steps, place + steps - rings->size);
}

FV_DEVICE mass_record *record_at(const mass_rings *rings, uint32_t place) {
    return rings->records + (blockIdx.x * rings->size + place);
}

FV_DEVICE void fill_record(const mass_rings *rings, uint32_t place, uint32_t thread, const fv_fragment &p,
                           float2 max, int2 slots) {
    mass_record *record = record_at(rings, place);
#pragma unroll
    for (int k = 0; k < 4; k++)
        __stcs(&record->p[k][thread], make_uint4(p.step[k][0], p.step[k][1], p.step[k][2], p.step[k][3]));
    if (thread % 4 == 0) record->max[thread / 4] = max;
    if (thread == 0) record->slots = slots;
}

/* Lanes 0 and 1 of a quad bring its two heads' max, and have written their `factors`. */
FV_DEVICE void close_row(const mass_rings *rings, uint32_t row_place, uint32_t thread, float max,
                         const float2 *factors, bool has_head) {
    if (thread % 4 < 2)
        record_at(rings, row_place)->last[thread / 4][thread % 2] =
            make_float2(max, has_head ? ((const float *)&factors[thread / 4])[thread % 2] : 0.0f);
}

/* A thread's share of a record. A warp has 16 slots. */
struct record_share {
    uint4 p[4];
    float2 max;
    float4 last;
    int2 slots;
};

FV_DEVICE record_share read_record(const mass_rings *rings, const ring_rows &rows, uint32_t place,
                                   uint32_t thread) {
    const mass_record *record = record_at(rings, place);
    uint32_t lane = thread % 32, quad = lane % 4 * 8 + lane / 4;
    record_share share;
#pragma unroll
    for (int band = 0; band < 4; band++) share.p[band] = __ldcs(&record->p[thread / 32][32 * band + lane]);
    share.max = record->max[quad];
    share.slots = record->slots;
    share.last = *(const float4 *)record_at(rings, rows[place])->last[quad];
    return share;
}

/* A token's two head blocks add to zeros, so their order has no effect. */
template <int TYPE>
FV_DEVICE void add_record(const fv_tensor *mass, const record_share &r, uint32_t thread) {
    float2 own = make_float2(fv_exp2(r.max.x - r.last.x) * r.last.y, fv_exp2(r.max.y - r.last.z) * r.last.w);
    float sums[4] = {};
#pragma unroll
    for (int band = 0; band < 4; band++) {
        const float weights[2] = {__shfl_sync(~0u, own.x, band, 4), __shfl_sync(~0u, own.y, band, 4)};
        const uint32_t pairs[4] = {r.p[band].x, r.p[band].y, r.p[band].z, r.p[band].w};
#pragma unroll
        for (int i = 0; i < 4; i++) {
            float2 pair = fv_unpack<TYPE>(pairs[i]);
            sums[i / 2 * 2] = fmaf(pair.x, weights[i % 2], sums[i / 2 * 2]);
            sums[i / 2 * 2 + 1] = fmaf(pair.y, weights[i % 2], sums[i / 2 * 2 + 1]);
        }
    }
    float sum = fv_spread_sums<4>(sums);
    sum += __shfl_xor_sync(~0u, sum, 16);
    uint32_t lane = thread % 32;
    int slot =
        r.slots.y * FV_TILE_ROWS + (int)(thread / 32 * 16 + lane / 8 * 8 + lane % 4 * 2 + lane / 4 % 2);
    if (lane < 16 && r.slots.y != FV_WINDOW_TILE && slot < mass->shape[1])
        atomicAdd((float *)mass->data + r.slots.x * mass->shape[1] + slot, sum);
}

FV_DEVICE void prefetch_record(const mass_rings *rings, uint32_t place, uint32_t thread) {
    if (thread == 0) fv_bulk_prefetch(record_at(rings, place), offsetof(mass_record, last));
}

/* Follows the thread block's n-th tile, which has this place. The reads go first, so that they are ahead of
 * the next gather. */
template <int TYPE>
FV_DEVICE void turn_ring(const fv_tensor *mass, const mass_rings *rings, ring_rows &rows, uint32_t n,
                         uint32_t place, uint32_t thread, const fv_fragment &p, float2 max, int2 slots,
                         uint32_t row_place) {
    uint32_t oldest = place_after(rings, place, SETTLING_TILES);
    record_share share = {};
    if (n >= rings->lag) share = read_record(rings, rows, oldest, thread);
    fill_record(rings, place, thread, p, max, slots);
    if (thread == 0) rows[place] = (uint8_t)row_place;
    /* The shuffle keeps this a branch of its own. Otherwise the stores sink below the wait for the reads. */
    if (!fv_uniform(n >= rings->lag)) return;
    prefetch_record(rings, place_after(rings, oldest, 2), thread);
    add_record<TYPE>(mass, share, thread);
}

/* For two warpgroups, after the thread block's last tile. */
template <int TYPE>
FV_DEVICE void empty_ring(const fv_tensor *mass, const mass_rings *rings, const ring_rows &rows,
                          uint32_t tiles, int group) {
    uint32_t first = tiles - min(tiles, rings->lag) + group, thread = threadIdx.x % FV_WARPGROUP;
    for (uint32_t n = first; n < tiles; n += 2) prefetch_record(rings, n % rings->size, thread);
#pragma unroll 4
    for (uint32_t n = first; n < tiles; n += 2)
        add_record<TYPE>(mass, read_record(rings, rows, n % rings->size, thread), thread);
}
