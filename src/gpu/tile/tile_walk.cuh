/* Walks over a row's slots, 64 to a tile, and skips tiles that have no live one. Lane l of each warp looks at
 * slots l and l + 32 of a tile. */
#pragma once

#include "gpu/tile/gather.cuh"
#include "rules/slots.h"

struct fv_tile_walk {
    int32_t token, length, tile;
    int32_t keys[2];
    uint64_t live;
    uint2 ahead[2]; /* the ids of tile + 1, still on their way */
};

/* Unlike fv_slot_id, this needs no instruction after the load, so the warp does not stall on it. A negative
 * int32 id comes out above every key. */
FV_DEVICE void fv_walk_request(fv_tile_walk *walk, const fv_tensor *indices) {
    int words = indices->dtype == FV_INT64 ? 2 : 1;
#pragma unroll
    for (int i = 0; i < 2; i++) {
        int32_t slot = (walk->tile + 1) * FV_TILE_ROWS + 32 * i + fv_lane();
        const uint32_t *id = (const uint32_t *)indices->data +
                             words * (walk->token * indices->stride[0] + slot * indices->stride[1]);
        walk->ahead[i] = make_uint2(~0u, 0);
        if (slot < walk->length) walk->ahead[i].x = __ldg(id);
        if (slot < walk->length && words == 2) walk->ahead[i].y = __ldg(id + 1);
    }
}

/* Moves to the next tile that has a live slot. Where there is none, `live` is 0. */
FV_DEVICE void fv_walk_advance(fv_tile_walk *walk, const fv_attention_inputs *in) {
    do {
#pragma unroll
        for (int i = 0; i < 2; i++)
            walk->keys[i] =
                fv_live_key((int64_t)((uint64_t)walk->ahead[i].y << 32 | walk->ahead[i].x), in->kv.shape[0]);
        walk->live =
            (uint64_t)__ballot_sync(~0u, walk->keys[1] >= 0) << 32 | __ballot_sync(~0u, walk->keys[0] >= 0);
        walk->tile++;
        fv_walk_request(walk, &in->indices);
    } while (!walk->live && (walk->tile + 1) * FV_TILE_ROWS < walk->length);
}

FV_DEVICE fv_tile_walk fv_walk_start(const fv_attention_inputs *in, int32_t token) {
    fv_tile_walk walk;
    walk.token = token;
    walk.length = fv_uniform(fv_row_length(&in->lengths, token, in->indices.shape[1]));
    walk.tile = -1;
    fv_walk_request(&walk, &in->indices);
    fv_walk_advance(&walk, in);
    return walk;
}

/* The rows of kv that a tile's keys name. */
FV_DEVICE fv_row_sources fv_key_sources(const int32_t (&keys)[2], const fv_tensor *kv) {
    fv_row_sources rows;
#pragma unroll
    for (int i = 0; i < FV_GATHER_ROWS; i++)
        fv_set_source(&rows, i, (const char *)kv->data, (uint32_t)(2 * kv->stride[0]),
                      __shfl_sync(~0u, keys[i / 2], fv_gather_row(i % 2)));
    return rows;
}
