/* Walks over a row's slots, 64 to a tile, and skips tiles that have no live one. Lane l of each warp looks at
 * slots l and l + 32 of a tile. */
#pragma once

#include "gpu/tile/gather.cuh"
#include "gpu/tile/slot_reads.cuh"

struct fv_tile_walk {
    fv_row_slots slots;
    int32_t token, tile;
    int32_t keys[2]; /* numbered across both pools */
    uint64_t live;
    uint2 ahead[2]; /* the ids of tile + 1, still on their way */
};

static_assert((int)FV_TILE_ROWS == (int)FV_POOL_SLOTS, "a tile is of one pool");

FV_DEVICE bool fv_walk_in_window(const fv_tile_walk *walk) {
    return walk->tile * FV_TILE_ROWS >= walk->slots.pool_end;
}

FV_DEVICE void fv_walk_request(fv_tile_walk *walk, const fv_attention_inputs *in) {
    int32_t first = (walk->tile + 1) * FV_TILE_ROWS;
    if (first >= fv_listed_slots(in, walk->slots)) {
#pragma unroll
        for (int i = 0; i < 2; i++)
            walk->ahead[i] = make_uint2(fv_implied_key(walk->slots, first + 32 * i + fv_lane()), 0);
        return;
    }
#pragma unroll
    for (int i = 0; i < 2; i++) {
        int32_t slot = first + 32 * i + fv_lane();
        walk->ahead[i] = fv_request_id(&in->indices, walk->token, slot, slot < walk->slots.pool_end);
    }
}

/* A bit for each of a tile's slots, from every lane's two. */
FV_DEVICE uint64_t fv_slots_where(bool first, bool second) {
    return (uint64_t)__ballot_sync(~0u, second) << 32 | __ballot_sync(~0u, first);
}

/* Moves to the next tile that has a live slot. Where there is none, `live` is 0. */
FV_DEVICE void fv_walk_advance(fv_tile_walk *walk, const fv_attention_inputs *in) {
    do {
        walk->tile++;
        int64_t keys = fv_walk_in_window(walk) ? FV_MAX_EXTENT : in->kv.shape[0];
#pragma unroll
        for (int i = 0; i < 2; i++) walk->keys[i] = fv_requested_key(walk->ahead[i], keys);
        walk->live = fv_slots_where(walk->keys[0] >= 0, walk->keys[1] >= 0);
        fv_walk_request(walk, in);
    } while (!walk->live && (walk->tile + 1) * FV_TILE_ROWS < walk->slots.end);
}

/* No slot of kv outside `live` may be live. */
FV_DEVICE fv_tile_walk fv_walk_start(const fv_attention_inputs *in, int32_t token, fv_range live) {
    fv_attention_inputs cut = *in;
    cut.indices.shape[1] = live.end;
    fv_row_slots slots = fv_slots_of(&cut, token);
    fv_tile_walk walk;
    walk.slots = {fv_uniform(slots.pool_end), fv_uniform(slots.end), fv_uniform(slots.pool_shift),
                  fv_uniform(slots.window_shift)};
    walk.token = token, walk.tile = fv_uniform((int)((uint32_t)live.start / FV_TILE_ROWS)) - 1;
    fv_walk_request(&walk, in);
    fv_walk_advance(&walk, in);
    return walk;
}

struct fv_pool {
    const char *data;
    uint32_t row_bytes;
    int32_t first; /* the key that its row 0 is */
};

FV_DEVICE fv_pool fv_pool_of(const fv_attention_inputs *in, int32_t key) {
    bool window = fv_is_window_key(in, key);
    return {(const char *)(window ? in->window_kv.data : in->kv.data),
            2 * (uint32_t)(window ? in->window_kv.stride[0] : in->kv.stride[0]),
            window ? (int32_t)in->kv.shape[0] : 0};
}

/* The rows that a tile's keys name. The first slot of a window's tile is live, so it tells the pool. */
FV_DEVICE fv_row_sources fv_key_sources(const int32_t (&keys)[2], const fv_attention_inputs *in) {
    fv_pool pool = fv_pool_of(in, fv_uniform(keys[0]));
    fv_row_sources rows;
#pragma unroll
    for (int i = 0; i < FV_GATHER_ROWS; i++)
        fv_set_source(&rows, i, pool.data, pool.row_bytes,
                      __shfl_sync(~0u, keys[i / 2], fv_gather_row(i % 2)) - pool.first);
    return rows;
}
